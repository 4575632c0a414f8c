"""In a group of nodes, what this node owns outranks its replicas of what others own.

Otherwise every node would fill up with the same files, and the group would hold no more than one
node does (CoorDL: Mohan et al., VLDB 2021).
"""

import trio

from cachefs.cache import eviction
from cachefs.cache.catalog import Catalog
from cachefs.cache.entry import STORED, Entry
from cachefs.cache.eviction import Claim
from cachefs.cache.ledger import PINNED
from cachefs.cache.space import Space
from cachefs.model import CHUNK, NEVER, relative_to
from cachefs.source.chunks import STRIPE_CHUNKS
from cachefs.source.group import Group
from cachefs.source.source import Source

_RECOUNT_SECONDS = 0.1
_FEW_FILES = 64


def owns(source: Source, group: Group | None, key: bytes, index: int) -> bool:
    """With no group, a node owns everything. Any thread may ask."""
    path = group and relative_to(key, source.path)
    return not (group and path) or group.owns(path, index)


class Replicas:
    """Files are known by their path in the ledger."""

    def __init__(self, source: Source, group: Group | None, catalog: Catalog, space: Space) -> None:
        self._source, self._catalog, self._space = source, catalog, space
        self._group = group
        self._open_bytes, self._counted_at = 0, NEVER

    def owns(self, key: bytes, index: int) -> bool:
        return owns(self._source, self._group, key, index)

    def owned_bytes(self, key: bytes, size: int) -> int:
        stripe = STRIPE_CHUNKS * CHUNK
        starts = range(0, size, stripe)
        return sum(min(stripe, size - at) for at in starts if self.owns(key, at // CHUNK))

    def foreign_bytes(self, entry: Entry) -> int:
        """Those of its available bytes that other nodes own."""
        held = (index for index, state in enumerate(entry.states) if state >= STORED)
        return sum(entry.length(index) for index in held if not self.owns(entry.path, index))

    def is_remote(self, key: bytes, index: int) -> bool:
        """Whether a chunk would be asked of a peer now."""
        group = self._group
        path = group and relative_to(key, self._source.path)
        return bool(group and path and group.is_remote(path, index))

    async def reserve(self, entry: Entry, index: int, claim: Claim, count: int = 1) -> bool:
        """The chunks must be of one stripe."""
        allowed = self._limit(entry, index, claim)
        return allowed is not None and await self._space.reserve(entry, index, allowed, count)

    async def admit_whole(self, entry: Entry, claim: Claim) -> bool:
        allowed = self._limit(entry, 0, claim)
        return allowed is not None and await self._space.admit_whole(entry, allowed)

    def admit_all(self, entries: list[Entry], size: int) -> bool:
        """Small files into free room, which a replica may take too."""
        if not self._space.admit_all(entries, size):
            return False
        for entry in entries if self._group else ():
            if self._is_replica(entry, 0):
                entry.rank(eviction.REPLICA)
        return True

    def _is_replica(self, entry: Entry, index: int) -> bool:
        is_exempt = entry.is_wanted_whole or entry.priority == PINNED or entry.being_written
        return not (is_exempt or self.owns(entry.path, index))

    def _limit(self, entry: Entry, index: int, claim: Claim) -> Claim | None:
        """How far a chunk may go for room. None if it must not be stored."""
        if not self._is_replica(entry, index):
            return claim
        if entry.attrs.size > CHUNK and self._is_crowded() and self.is_remote(entry.path, index):
            entry.note_refused()
            return None
        entry.rank(eviction.REPLICA)
        return min(claim, Claim.REPLICA)

    def _is_crowded(self) -> bool:
        """An open file gives no room back, so its replicas would shut out what we own of it."""
        active, now = self._catalog.active, trio.current_time()
        if len(active) <= _FEW_FILES or now - self._counted_at > _RECOUNT_SECONDS:
            self._open_bytes = sum(entry.attrs.size for entry in active.values())
            self._counted_at = now
        return self._open_bytes > self._space.quota.limit
