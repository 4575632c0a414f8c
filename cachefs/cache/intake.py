"""Taking small files into the cache a batch at a time, and making stored ones ready."""

import collections
import contextlib
import errno
from collections.abc import Callable, Sequence
from typing import NamedTuple

from cachetools import LRUCache

from cachefs.cache.cache import Cache
from cachefs.cache.disk import DiskHung
from cachefs.cache.entry import BLOCK, READY, Entry
from cachefs.cache.eviction import Claim
from cachefs.errors import os_error
from cachefs.model import Attrs
from cachefs.native import small_files
from cachefs.native.small_files import Body

_FILES_REMEMBERED = 256


class Newcomer(NamedTuple):
    """A file of at most one chunk, whose bytes are in memory."""

    entry: Entry  # a draft
    claim: Claim
    body: Body
    was_opened: bool = False  # by a job, so this is a use of its path
    is_same_use: bool = False  # as the last one on record


class Intake:
    """Finds room for a batch with few searches, and has one order write or read all its files."""

    def __init__(self, cache: Cache) -> None:
        self._catalog, self._records = cache.catalog, cache.records
        self._space, self._replicas = cache.space, cache.replicas
        # Of the latest files. The ledger has only two uses, and the present one is among them.
        self._third_last_uses = LRUCache[bytes, float](_FILES_REMEMBERED)

    async def take_in(self, newcomers: list[Newcomer]) -> None:
        """The caller closes the entries that exist afterwards, and are not gone."""
        await self.store(await self.admit(newcomers))

    async def admit(self, newcomers: list[Newcomer]) -> list[Newcomer]:
        """Returns those that have got room, and must be stored or removed. No bytes are needed."""
        entries, size = [each.entry for each in newcomers], _room_for(newcomers)
        if self._replicas.admit_all(entries, size):
            for entry in entries:
                self._catalog.enrol(entry)
            return newcomers
        if not self._space.spread and self._space.quota.fits(size):
            admitted = [each for each in newcomers if await self._admit(each, each.claim)]
        else:
            admitted = await self._admit_by_eviction(newcomers)
        if refused := [n.entry for n in newcomers if n.was_opened and n.entry.was_refused]:
            self._catalog.remember(refused)
        return admitted

    async def store(self, admitted: list[Newcomer]) -> None:
        try:
            if missing := await self._store(admitted):
                ids = [each.entry.id for each in missing]
                await self._records.disk.run(lambda: self._records.store.make_shards(ids))
                await self._store(missing)
        except OSError as error:
            self._catalog.report(error)
        for each in admitted:
            if not each.entry.exists:
                self._catalog.remove(each.entry)

    async def find_absent(self, keys: list[bytes]) -> set[bytes]:
        """Those that have no row. Raises `DiskHung`."""
        records = self._records

        def find() -> set[bytes]:
            if absent := set(keys) - records.ledger.by_paths(keys).keys():
                records.paths.read_on()
            return absent

        return await records.call(find)

    async def take_stored(
        self, files: dict[bytes, Attrs], on_ready: Callable[[bytes, Entry], None], checks_all: bool
    ) -> set[bytes]:
        """Make ready the versions that the cache holds. Returns the keys that have no row.

        With `checks_all` each is read, and not only those of an earlier run. Raises `DiskHung`.
        """
        records, catalog = self._records, self._catalog
        stored: list[Entry] = []
        absent: set[bytes] = set()

        def claim() -> list[Entry]:
            rows = records.ledger.by_paths(list(files))
            absent.update(files.keys() - rows.keys())
            if absent:
                records.paths.read_on()
            for key, row in rows.items():
                if row.id not in records.claimed and (entry := records.entry_of(row, files[key])):
                    if entry.is_complete and records.begin_claim(row.id):
                        records.add_claim(entry)
                        stored.append(entry)
            return stored

        with catalog.reserving(list(files)):
            await records.call_to_claim(claim)
            for entry in stored:
                catalog.adopt(entry)
            try:
                doubted = [entry for entry in stored if checks_all or not entry.is_whole]
                failed = await self._verify(doubted)
                for entry in stored:
                    if not entry.gone and entry not in failed:
                        on_ready(entry.path, entry)
            finally:
                catalog.close(*stored)
        return absent

    async def _admit(self, newcomer: Newcomer, claim: Claim) -> bool:
        if not await self._replicas.admit_whole(newcomer.entry, claim):
            newcomer.entry.note_refused()
            return False
        self._catalog.enrol(newcomer.entry)
        return True

    async def _admit_by_eviction(self, newcomers: list[Newcomer]) -> list[Newcomer]:
        if opened := [each for each in newcomers if each.was_opened]:
            keys = [each.entry.path for each in opened]
            with contextlib.suppress(DiskHung):
                histories = await self._records.call(lambda: self._records.histories(keys))
                for each, (priority, prior_use, last_use) in zip(opened, histories, strict=True):
                    uses, path = (prior_use, last_use), each.entry.path
                    if each.is_same_use:
                        uses = self._third_last_uses.get(path, 0.0), prior_use
                    self._third_last_uses[path] = uses[0]
                    self._catalog.recall_uses(each.entry, (priority, *uses))
        equals = collections.defaultdict[tuple[Claim, int, bool], list[Newcomer]](list)
        for each in newcomers:
            entry = each.entry
            equals[each.claim, entry.owner, self._replicas.owns(entry.path, 0)].append(each)
        admitted = []
        for (claim, _, is_owned), some in sorted(equals.items(), reverse=True):
            admitted += await self._admit_in_turn(some, claim, is_owned)
        return admitted

    async def _admit_in_turn(
        self, newcomers: list[Newcomer], claim: Claim, is_owned: bool
    ) -> list[Newcomer]:
        """Files of one claim. Where the strongest finds no victim, the others need not look."""
        newcomers.sort(key=lambda each: each.entry.third_last_use, reverse=True)
        admitted, weakest = [], newcomers[-1].entry
        # Room that is freed ahead would belong to no disk, and count against no user's share.
        is_pooled = not (self._space.spread or self._space.evictor.shares)
        may_scout = claim == Claim.MODEST and is_owned and is_pooled
        for place, each in enumerate(newcomers):
            was_short = not self._space.quota.fits(_room_for([each]))
            if not await self._admit(each, claim):
                claim = claim if each.entry.gone else Claim.FREE
                continue
            admitted.append(each)
            # As when a new dataset replaces an idle one. One search then frees room for the rest.
            if was_short and may_scout and claim != Claim.FREE:
                may_scout, rest = False, newcomers[place + 1 :]
                scout = self._catalog.draft(weakest.id, weakest.path, weakest.attrs)
                scout.resemble(weakest)
                await self._space.make_room(scout, _room_for(rest), claim)
                for other in rest:
                    if other.entry.priority == weakest.priority:
                        other.entry.rank(scout.priority)
        return admitted

    async def _store(self, newcomers: list[Newcomer]) -> list[Newcomer]:
        """Returns those whose shard is missing."""
        outcomes = await small_files.store([each.body for each in newcomers]) if newcomers else []
        missing = []
        for each, (error, digest, head) in zip(newcomers, outcomes, strict=True):
            if error == errno.ENOENT:
                missing.append(each)
            elif error:
                self._catalog.report(os_error(error))
            else:
                each.entry.fill(digest, head)
        return missing

    async def _verify(self, entries: list[Entry]) -> set[Entry]:
        """Returns those that are not as their rows say. An ordinary open finds out why."""
        bodies = [
            small_files.new_body(b"", e.attrs.pack(), e.attrs.size, 0, 0, e.id) for e in entries
        ]
        outcomes = await small_files.hash_stored(bodies) if entries else []
        failed = set()
        for entry, (error, digest, head) in zip(entries, outcomes, strict=True):
            if error or (entry.states and digest != entry.hashes[0]):
                failed.add(entry)
            elif entry.states:
                entry.set_head(head)
                if not entry.is_whole:
                    entry.set(0, READY, digest)
        return failed


def _room_for(newcomers: Sequence[Newcomer]) -> int:
    return sum(-(-each.entry.attrs.size // BLOCK) for each in newcomers) * BLOCK
