"""Making many small files ready at once, at a fraction of the cost of opening each.

It takes only the plain case. Whatever fails or changes meanwhile is left for an ordinary open.
"""

import contextlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import trio

from cachefs.cache.cache import Cache
from cachefs.cache.disk import DiskHung
from cachefs.cache.entry import HEAD_BYTES, READY, STORED, Entry, hash_of
from cachefs.cache.eviction import Claim
from cachefs.errors import CACHE_DISK_FAULTS, tolerate
from cachefs.model import Attrs, Who
from cachefs.native import whole_files
from cachefs.source.source import Source

MAX_FILES = 16
MAX_BYTES = 1 << 20
# The source sends a batch's files one after the other. In a group, most come from peers at once.
_SCALE_IN_A_GROUP = 3


@dataclass
class Item:
    """A file of one chunk."""

    path: bytes
    key: bytes  # its path in the ledger
    attrs: Attrs
    is_untouched: Callable[[], bool]  # it is still this version at this path, and not in use
    on_ready: Callable[[Entry], None]


class Batches:
    """Owns the limit on batches that are checked at once."""

    def __init__(self, source: Source, cache: Cache) -> None:
        self._source, self._catalog, self._records = source, cache.catalog, cache.records
        self._group, self._replicas = cache.group, cache.replicas
        # Checking stored files is mostly Python's work. More at once would only keep the job's
        # own requests waiting.
        self._checks = trio.CapacityLimiter(4)

    @property
    def scale(self) -> int:
        """How many times the usual size suits a batch that a job is about to read."""
        return _SCALE_IN_A_GROUP if self._group else 1

    async def take_stored(self, items: Sequence[Item]) -> list[Item]:
        """Make ready what the cache holds. Returns the items that it has never heard of."""
        records, catalog = self._records, self._catalog
        stored: list[tuple[Item, Entry]] = []
        absent: list[Item] = []

        def claim() -> list[Entry]:
            rows = records.ledger.by_paths([item.key for item in items])
            for item in items:
                if (row := rows.get(item.key)) is None:
                    absent.append(item)
                elif row.id not in records.claimed and (entry := records.entry_of(row, item.attrs)):
                    if records.index.revoke(row.id):
                        records.add_claim(entry)
                        stored.append((item, entry))
            return [entry for _, entry in stored]

        async with self._checks:
            items = [item for item in items if item.is_untouched()]
            with catalog.reserving([item.key for item in items]):
                await records.call_to_claim(claim)
                for _, entry in stored:
                    catalog.adopt(entry)
                with contextlib.suppress(DiskHung):
                    await self._verify([entry for _, entry in stored if entry.count(STORED)])
                self._finish(stored)
        return absent

    async def find_absent(self, items: Sequence[Item]) -> list[Item]:
        keys = [item.key for item in items]
        rows = await self._records.call(lambda: self._records.ledger.by_paths(keys))
        return [item for item in items if item.key not in rows]

    async def fetch(
        self, items: list[Item], who: Who, claim: Claim, prepare: Callable[[Entry], None]
    ) -> None:
        """`prepare` sees each new entry before it asks for room."""
        read = self._group.read_files if self._group else self._source.read_versions
        reads = await read(who, whole_files.read, [(item.path, item.attrs) for item in items])
        placed: list[tuple[Item, Entry, bytes]] = []
        with self._catalog.reserving([item.key for item in items]), trio.CancelScope(shield=True):
            for item, data in zip(items, reads, strict=True):
                if data and item.is_untouched():
                    prepare(entry := self._catalog.create(item.key, item.attrs))
                    if who:
                        entry.set_owner(who.uid)
                    if await self._replicas.admit_whole(entry, claim):
                        placed.append((item, entry, data))
                    else:
                        self._catalog.remove(entry)
            if placed:
                await self._store(placed)

    async def _verify(self, entries: list[Entry]) -> None:
        if not (files := [(entry.id, entry.attrs.size) for entry in entries]):
            return

        def read() -> list[tuple[int, bytes] | None]:
            reads = self._records.store.read_many(files)
            return [(hash_of(data), data[:HEAD_BYTES]) if data else None for data in reads]

        for entry, found in zip(entries, await self._records.disk.run(read), strict=True):
            if found and found[0] == entry.hashes[0]:
                entry.set_head(found[1])
                entry.set(0, READY, found[0])

    async def _store(self, placed: list[tuple[Item, Entry, bytes]]) -> None:
        store, digests = self._records.store, list[int | None]([None] * len(placed))
        files = [(entry.id, data) for _, entry, data in placed]

        def write() -> list[int | None]:
            written = zip(files, store.put_many(files), strict=True)
            return [hash_of(data) if done else None for (_, data), done in written]

        with tolerate(CACHE_DISK_FAULTS):
            digests = await self._records.disk.run(write)
        for (_, entry, data), digest in zip(placed, digests, strict=True):
            if digest is not None:
                entry.mark_created()
                entry.set_head(data)
                entry.set(0, READY, digest)
            else:
                self._catalog.remove(entry)
        self._finish([(item, entry) for item, entry, _ in placed])

    def _finish(self, loaded: list[tuple[Item, Entry]]) -> None:
        for item, entry in loaded:
            if not entry.gone and entry.count(READY) and item.is_untouched():
                item.on_ready(entry)
        self._catalog.close(*(entry for _, entry in loaded))
