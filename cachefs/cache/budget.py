"""One size limit for several caches, each with its own daemon.

A cache takes no more room than its note in the roster allows. To take more it writes the larger
allowance first, and then reads the others': if two do so at once, at least one sees that the sum
is too large and steps back. A note outlives its daemon, so a killed one's room still counts.
"""

import contextlib
import errno
import functools
import os
import statistics
import time
from collections.abc import AsyncIterator, Iterator
from typing import NamedTuple

import trio
from cachetools import TTLCache

from cachefs import logs
from cachefs.cache import division, dormant
from cachefs.cache.catalog import Catalog
from cachefs.cache.disk import DiskHung
from cachefs.cache.entry import Entry
from cachefs.cache.records import Records
from cachefs.cache.roster import Note, Roster
from cachefs.cache.sharing import Sharing
from cachefs.cache.space import Space
from cachefs.config import DISK_BUDGET, Config
from cachefs.errors import CACHE_DISK_FAULTS, UserError, cause, tolerate
from cachefs.system import mounts

_WANT_SECONDS = 5.0  # how long a shortage is remembered
_MAX_WANTED_FILES = 4096
_RESTART_SECONDS = 5.0  # a daemon that was killed may be about to come back to its open files
_RETRY_SECONDS = 60.0
_TRIM_SHARE = 64
_SLICE_SECONDS = 0.02
_POLL_SECONDS = 0.1
_PATIENCE_SECONDS = 2.0  # for the others to begin making way


class _Others(NamedTuple):
    mounted: list[Note]
    dormant: list[Note]  # those that have room to give, the longest unused first
    unmounted_bytes: int

    @property
    def reclaimable(self) -> int:
        return sum(max(0, note.allowance - note.firm) for note in self.dormant)

    @property
    def allowed(self) -> int:
        return self.unmounted_bytes + sum(note.allowance for note in self.mounted)


class _Neighbours:
    """The other caches of the budget. All calls block."""

    def __init__(self, roster: Roster, own: Note) -> None:
        self._roster, self._own = roster, own
        self._disks: dict[str, str | None] = {}
        self._dead_since: dict[Note, float] = {}
        self._spent: TTLCache[str, bool] = TTLCache(4096, _RETRY_SECONDS)
        self._may_have_unlisted = own.budget == DISK_BUDGET
        self.own_is_listed = False

    def survey(self) -> _Others:
        if self._may_have_unlisted:
            self._may_have_unlisted = False
            self._adopt_unlisted()
        mounted, giving, unmounted_bytes, now = [], [], 0, time.monotonic()
        dead_since, self._dead_since = self._dead_since, {}
        for note, is_mounted in self._members():
            if is_mounted:
                is_current = time.time() - note.written_at < _WANT_SECONDS
                mounted.append(note if is_current else note._replace(wants=0))
                continue
            unmounted_bytes += note.allowance
            if not note.is_closed:
                self._dead_since[note] = since = dead_since.get(note, now)
                if now - since < _RESTART_SECONDS:
                    continue
            if note.allowance > note.firm and note.folder not in self._spent:
                giving.append(note)
        return _Others(mounted, sorted(giving, key=lambda note: note.written_at), unmounted_bytes)

    def reclaim(self, notes: list[Note], size: int) -> None:
        # A killed daemon's allowance may be mostly air, and measuring it costs no cached data.
        note = next((note for note in notes if not note.is_closed), notes[0])
        after = note
        with tolerate(CACHE_DISK_FAULTS), contextlib.suppress(UserError):
            after = dormant.trim(self._roster, note, size if note.is_closed else 0)
        if after.is_closed == note.is_closed and after.allowance >= note.allowance:
            self._spent[note.folder] = True

    def _adopt_unlisted(self) -> None:
        for folder in dormant.unlisted(self._roster, self._roster.notes()):
            with tolerate(CACHE_DISK_FAULTS), contextlib.suppress(UserError):
                if self._is_on_our_disk(folder) and not dormant.is_mounted(folder):
                    dormant.trim(self._roster, Note(folder, budget=DISK_BUDGET), 0)

    def _members(self) -> Iterator[tuple[Note, bool]]:
        notes = self._roster.notes()
        self.own_is_listed = any(note.folder == self._own.folder for note in notes)
        for note in notes:
            spans_disks = note.budget == self._own.budget != DISK_BUDGET
            if note.folder != self._own.folder and (
                spans_disks or self._is_on_our_disk(note.folder)
            ):
                try:
                    is_mounted = dormant.is_mounted(note.folder)
                except (FileNotFoundError, NotADirectoryError):
                    self._roster.remove(note.folder)
                    continue
                except OSError as error:
                    if error.errno not in CACHE_DISK_FAULTS | {errno.ENOLCK}:
                        raise
                    is_mounted = True
                if note.budget == self._own.budget:
                    yield note, is_mounted

    def _is_on_our_disk(self, folder: str) -> bool:
        """By the mount table, because another disk may hang."""
        for path in {folder, self._own.folder} - self._disks.keys():
            disk = mounts.holding(os.fsencode(path))
            self._disks[path] = disk and disk.device
        return self._disks[folder] == self._disks[self._own.folder]


def for_mount(config: Config, catalog: Catalog, records: Records, space: Space) -> Sharing:
    if not config.roster:
        return Sharing()
    kind = _Budget if config.budget else _Listed
    return kind(config, Roster(config.roster), catalog, records, space)


class _Listed(Sharing):
    """A cache with a limit of its own. Its note is only for `cachefs caches`."""

    def __init__(
        self, config: Config, roster: Roster, catalog: Catalog, records: Records, space: Space
    ) -> None:
        self._roster, self._catalog, self._records, self._space = roster, catalog, records, space
        self._note = Note(
            str(config.cache_dir), str(config.source), str(config.mountpoint), config.budget
        )
        self._pinned, self._next_write = 0, 0.0

    async def keep_up(self) -> None:
        if trio.current_time() >= self._next_write:
            self._next_write = trio.current_time() + _RETRY_SECONDS
            await self._records.disk.run(lambda: self._write_use(is_closed=False))

    def close(self) -> None:
        self._pinned = self._records.ledger.totals().pinned
        self._write_use(is_closed=True)

    @property
    def _firm(self) -> int:
        return self._pinned + self._space.used - self._catalog.charged

    def _write_use(self, is_closed: bool) -> None:
        used = self._space.used
        note = self._note._replace(is_closed=is_closed, allowance=used, used=used, wants=0)
        with tolerate(CACHE_DISK_FAULTS):
            self._roster.write(note._replace(firm=self._firm, written_at=time.time()))


class _Budget(_Listed):
    def __init__(
        self, config: Config, roster: Roster, catalog: Catalog, records: Records, space: Space
    ) -> None:
        super().__init__(config, roster, catalog, records, space)
        self._neighbours = _Neighbours(roster, self._note)
        self._turn = trio.Lock()
        self._has_rivals = False
        # For each file that lacked room: the bytes that it lacks, and its third last use.
        self._lacking: TTLCache[bytes, tuple[int, float]]
        self._lacking = TTLCache(_MAX_WANTED_FILES, _WANT_SECONDS)
        self._used_when_short = 0
        self._asks: list[tuple[int, float]] = []
        self.allowance, self.ceiling = 0, space.capacity

    async def keep_up(self) -> None:
        self._pinned = (await self._records.call(self._records.ledger.totals)).pinned
        if divided := await self._settle():
            await self._make_way(divided.share, None)
            await self._make_way(divided.leftover, divided.outranked_before)

    async def extend(self, size: int) -> None:
        space = self._space
        if space.granted < space.limit:
            async with self._turn:
                before = -1
                while not space.fits(size) and before < space.granted < space.limit:
                    before = space.granted
                    await self._try_exchange(size)

    def note_shortage(self, entry: Entry, size: int) -> None:
        lack = max(size, entry.attrs.size - entry.available())
        self._lacking[entry.path] = lack, entry.third_last_use
        self._used_when_short = self._space.used

    def note_loans(self, entry: Entry, size: int, loans: dict[bytes, int]) -> None:
        """The lack passes to the lenders, so that files which swap places count once."""
        for path, lent in loans.items():
            self._lacking[path] = self._lacking.get(path, (0,))[0] + lent, entry.third_last_use
        self._lacking.pop(entry.path, None)
        if (rest := entry.attrs.size - entry.available() - size) > 0:
            self._lacking[entry.path] = rest, entry.third_last_use
        self._used_when_short = self._space.used + size

    def note_room(self, entry: Entry) -> None:
        self._lacking.pop(entry.path, None)

    @contextlib.asynccontextmanager
    async def asking(self, size: int, outranks: float) -> AsyncIterator[None]:
        space = self._space
        self._asks.append(ask := (size + size // _TRIM_SHARE + self._firm, outranks))
        try:
            best, deadline = -1, 0.0
            # The limit is as old as the last tick, and another cache may have started since.
            while await self._settle() and space.limit < min(ask[0], space.capacity):
                if space.limit > best:
                    best, deadline = space.limit, trio.current_time() + _PATIENCE_SECONDS
                if not self._has_rivals or trio.current_time() > deadline:
                    break
                await trio.sleep(_POLL_SECONDS)
            yield
        finally:
            self._asks.remove(ask)

    def _describe(self) -> Note:
        """Our note as it should be now, apart from the allowance."""
        wishes = list(self._asks)
        if lacking := list(self._lacking.values()):
            total = self._used_when_short + sum(size for size, _ in lacking)
            wishes.append((total, statistics.median_low(use for _, use in lacking)))
        wants, outranks = max(wishes, default=(0, 0.0))
        wants, used = min(wants, self._space.capacity), self._space.used
        return self._note._replace(used=used, firm=self._firm, wants=wants, outranks=outranks)

    async def _settle(self) -> division.Division | None:
        async with self._turn:
            return await self._try_exchange(0)

    async def _try_exchange(self, size: int) -> division.Division | None:
        """Bring the allowance in line with what is used and wanted, and `size` bytes more."""
        try:
            return await self._exchange(size)
        except DiskHung:
            pass
        except OSError as error:
            reason = f"the cache cannot grow without this list of caches: {cause(error)}"
            logs.fault(bytes(self._roster.path), reason)
            self._set(self.allowance, self.allowance, 0)
        return None

    async def _exchange(self, size: int) -> division.Division:
        space, run = self._space, self._records.disk.run
        others = await run(self._neighbours.survey)
        while others.dormant and (lack := self._lack(size, others)) > 0:
            step = lack + space.capacity // _TRIM_SHARE
            await run(functools.partial(self._neighbours.reclaim, others.dormant, step))
            space.take_measure(await run(self._records.store.space))
            others = await run(self._neighbours.survey)
            if not size:
                break  # the next tick goes on
        own, spare = self._describe(), others.reclaimable

        def divide(held_by_others: int) -> division.Division:
            total = min(space.capacity - others.unmounted_bytes, space.disk_limit + held_by_others)
            return division.divide(total + spare, own, others.mounted)

        # A cache may have grown to its allowance since its note, which makes the disk look smaller.
        # So room is taken by the least that the others hold, and files are evicted by the most.
        divided = divide(sum(note.used for note in others.mounted))
        to_keep = divide(sum(max(note.used, note.allowance) for note in others.mounted))
        free, needed = divided.free - spare, max(own.used + size, own.wants)
        wanted = division.allowance_for(own, needed, free, divided.is_contested)
        self._has_rivals = bool(others.mounted)
        # The room is given up before the note says so, and taken only after.
        self._set(min(self.allowance, wanted), divided.free, spare)
        await self._publish(own._replace(allowance=max(wanted, own.used)))
        if wanted > max(self.allowance, own.used):
            free = space.capacity - (await run(self._neighbours.survey)).allowed
            self._set(min(wanted, free), divided.free, spare)
        else:
            self._set(wanted, divided.free, spare)
        return to_keep

    def _lack(self, size: int, others: _Others) -> int:
        space = self._space
        return space.used + size - min(space.capacity - others.allowed, space.disk_limit)

    def _set(self, allowance: int, ceiling: int, reclaimable: int) -> None:
        self.allowance, self.ceiling, self.reclaimable = allowance, ceiling, reclaimable
        self._space.renew_limit()

    async def _publish(self, note: Note) -> None:
        if note != self._note or note.wants or not self._neighbours.own_is_listed:
            stamped = note._replace(written_at=time.time())
            await self._records.disk.run(lambda: self._roster.write(stamped))
            self._note = note

    async def _make_way(self, keep: int, outranked_before: float | None) -> None:
        space = self._space

        def give() -> bool:
            return space.evictor.make_way(
                _SLICE_SECONDS, lambda: space.used > keep, outranked_before
            )

        if (before := space.used) > keep:
            space.close_idle_entries()
            while await self._records.call(give):
                await trio.sleep(0.001)
            if space.used < before:
                await self._settle()
