"""Room is reserved before it is used, and made by eviction."""

import errno
import functools
import os
from collections.abc import Callable

import trio

from cachefs.cache import eviction
from cachefs.cache.catalog import Catalog
from cachefs.cache.disk import DiskHung
from cachefs.cache.entry import RESERVED, Entry
from cachefs.cache.eviction import Claim
from cachefs.cache.evictor import Evictor
from cachefs.cache.quota import Quota
from cachefs.cache.records import Records
from cachefs.cache.sharing import Sharing
from cachefs.cache.spread import Spread
from cachefs.model import CHUNK

_SPARE_INODES = 8
_FREEING_SECONDS = 0.001


class Space:
    """Owns admission: which chunks get room, and which entries get a cache file."""

    def __init__(
        self, catalog: Catalog, records: Records, quota: Quota, evictor: Evictor, sharing: Sharing
    ) -> None:
        self._catalog, self._records = catalog, records
        self.quota, self.evictor, self.sharing = quota, evictor, sharing
        self.spread = records.store if isinstance(records.store, Spread) else None
        self._inodes_left = 0
        self._evicting = trio.Lock()
        self._creating: dict[int, trio.Event] = {}
        self.take_measure(records.store.space())

    @property
    def problem(self) -> str | None:
        if failure := self._failure:
            return failure
        if not self._has_inodes():
            return "the cache disk has no free inodes"
        if self.quota.limit_alone < min(self.quota.capacity, self.quota.used + 2 * CHUNK):
            apart = ", apart from --min-free" if self.quota.min_free else ""
            return f"the cache disk is full: no space left{apart}"
        return None

    @property
    def is_failing(self) -> bool:
        """A disk that is merely full still caches, by eviction."""
        is_useless = self.quota.limit_alone < min(self.quota.capacity, 2 * CHUNK)
        return bool(self._failure) or not self._has_inodes() or is_useless

    @property
    def _failure(self) -> str | None:
        return self._catalog.problem or (self.spread.problem if self.spread else None)

    async def measure(self) -> None:
        if spread := self.spread:
            spread.placement.begin_measures(lambda r: self._catalog.unwritten(spread.neighbours(r)))
        self.take_measure(await self._records.disk.run(self._records.store.space))

    def take_measure(self, disk: os.statvfs_result) -> None:
        self.quota.take_measure(disk)
        if self.spread:
            self.spread.placement.take_measures()
        inodes = disk.f_favail - _SPARE_INODES if disk.f_files else 2**62
        self._inodes_left = inodes - self.evictor.evictions

    async def reserve(self, entry: Entry, index: int, claim: Claim, count: int = 1) -> bool:
        """Get room for these chunks, and a file to put them in."""
        size, chunks = entry.attrs.size, range(index, index + count)
        if not await self.make_room(entry, sum(map(entry.room_needed, chunks)), claim):
            return False
        if entry.attrs.size != size:
            return False
        before = entry.states[index : index + count]
        self._set_states(entry, index, bytes([RESERVED]) * count)
        if await self.materialize(entry):
            return True
        self._set_states(entry, index, before)
        return False

    async def admit_whole(self, entry: Entry, claim: Claim) -> bool:
        """Get room for a new file of at most one chunk, which the caller then makes."""
        if not await self.make_room(entry, entry.room_needed(0) if entry.states else 0, claim):
            return False
        if not self._admit_file(entry):
            return False
        if entry.states:
            entry.set(0, RESERVED)
            self._catalog.recharge(entry)
        return True

    def admit_all(self, entries: list[Entry], size: int) -> bool:
        """The same for several that need `size` in all, if that much is free. It is all or none."""
        has_inodes = self._inodes_left + self.evictor.evictions >= len(entries)
        is_free = has_inodes and self.quota.is_counted and self.quota.fits(size)
        if not is_free or self.spread or self._catalog.problem:
            return False
        self._inodes_left -= len(entries)
        for entry in entries:
            self.sharing.note_room(entry)
            if entry.states:
                entry.set(0, RESERVED)
                self._catalog.recharge(entry)
        return True

    async def materialize(self, entry: Entry, data: bytes | None = None) -> bool:
        """Make its cache file. With `data` that holds all of it, and was admitted before."""
        while (creating := self._creating.get(entry.id)) is not None:
            await creating.wait()
        if entry.exists or entry.gone:
            return not entry.gone and data is None
        if data is not None or self._admit_file(entry):
            self._creating[entry.id] = trio.Event()
            store, size = self._records.store, entry.attrs.size
            try:
                await self._records.disk.run(
                    lambda: store.put(entry.id, data) if data else store.create(entry.id, size)
                )
                entry.mark_created()
            except OSError as error:
                if error.errno == errno.EFBIG and not data:
                    entry.note_too_large()
                else:
                    self._catalog.report(error)
                    self._catalog.remove(entry)
            finally:
                self._creating.pop(entry.id).set()
        return entry.exists and not entry.gone

    async def make_room(self, entry: Entry, size: int, claim: Claim) -> bool:
        """The room must be charged before the next await. If it is free, this does not wait."""
        made = (
            self.quota.is_counted
            and not self._catalog.problem
            and (not self.spread or await self._find_room_on_its_disk(entry, size, claim))
            and (not size or await self._find_room(entry, size, claim))
        )
        if not made and not entry.gone:
            entry.note_refused()
        return made and not entry.gone

    def check_invariants(self) -> None:
        """Blocks."""
        charged = self._records.run_now(lambda: (self._records.charged, self._records.count()))
        assert charged[0] == charged[1], f"charged and counted differ: {charged}"
        assert charged[0] <= self.quota.capacity, f"{charged[0]} charged, over the limit"
        for entry in self._catalog.active.values():
            assert entry.charge == entry.footprint(), f"{entry.path!r} is charged wrongly"
            assert not entry.exists or self._records.store.stat(entry.id), "an open file is gone"

    def _set_states(self, entry: Entry, first: int, states: bytes | bytearray) -> None:
        with entry.changing():
            for index, state in enumerate(states, first):
                entry.set(index, state)
        self._catalog.recharge(entry)

    def _has_inodes(self) -> bool:
        return self._inodes_left + self.evictor.evictions > 0

    def _admit_file(self, entry: Entry) -> bool:
        if not self._has_inodes() or self._catalog.problem or entry.gone or entry.is_too_large:
            return False
        self._inodes_left -= 1
        return True

    async def _find_room_on_its_disk(self, entry: Entry, size: int, claim: Claim) -> bool:
        assert self.spread
        room, records = self.spread.room_of(entry.id), self._records
        works = not (member := self.spread.member_of(entry.id)).problem
        if works and size and room.left < size and claim != Claim.FREE:
            async with self._evicting:
                while room.left < size and not entry.gone:
                    before, lack = records.freed, size - room.left
                    is_short = functools.partial(self._has_freed_less, before + lack)
                    among = self.spread.neighbours(room)
                    found = await self._search(entry, size, claim, is_short, among)
                    room.note_freed(records.freed - before)
                    if not found:
                        if claim == Claim.OPEN:
                            room.note_nothing_to_evict()
                        break
        if fits := works and (not size or room.left >= size):
            room.take(size)
        elif self.spread.placement.has_better_than(member, entry.attrs.size + size):
            # It starts anew on that other disk: now, or once its readers are done with it.
            is_of_use = entry.available() or entry.being_written
            (self._catalog.mark_outdated if is_of_use else self._catalog.remove)(entry)
        return fits

    def _has_freed_less(self, goal: int) -> bool:
        return self._records.freed < goal

    async def _find_room(self, entry: Entry, size: int, claim: Claim) -> bool:
        if not self.quota.fits(size):
            await self.sharing.extend(size)
        if self.quota.fits(size):
            self.sharing.note_room(entry)
            return True
        if not (found := await self._evict_for(entry, size, claim)):
            self.sharing.note_shortage(entry, size)
        return found

    async def _evict_for(self, entry: Entry, size: int, claim: Claim) -> bool:
        if claim == Claim.FREE or size > self.quota.limit:
            return False
        async with self._evicting:
            while not self.quota.fits(size):
                if entry.gone or self._records.disk.hangs:
                    return False
                if not self.quota.is_short(size):
                    await trio.sleep(_FREEING_SECONDS)
                    continue
                if not await self._search(entry, size, claim, lambda: self.quota.is_short(size)):
                    return False
        return True

    async def _search(
        self,
        entry: Entry,
        size: int,
        claim: Claim,
        is_short: Callable[[], bool],
        among: Callable[[int], bool] | None = None,
    ) -> bool:
        """Evict while room is short. Returns whether that was enough."""
        self._catalog.close_idle_entries()
        limit = self.quota.limit
        try:
            search = await self._records.call(
                lambda: self.evictor.make_room(entry, claim, limit, is_short, among)
            )
        except DiskHung:
            return False
        entry.rank(eviction.priority_after_search(entry, limit, search.outranked, search.displaced))
        if not search.outranked:
            self.sharing.note_displaced(entry, size, search.taken)
        return search.found_room
