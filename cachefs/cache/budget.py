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
from pathlib import Path
from typing import NamedTuple

import trio
from cachetools import TTLCache

from cachefs import logs
from cachefs.cache import dormant, fair_share, folder
from cachefs.cache.disk import DiskHung
from cachefs.cache.entry import Entry
from cachefs.cache.quota import Quota
from cachefs.cache.records import Records
from cachefs.cache.roster import Note, Roster
from cachefs.cache.sharing import Demand, Sharing
from cachefs.config import DISK_BUDGET
from cachefs.errors import CACHE_DISK_FAULTS, UserError, cause, tolerate
from cachefs.system import mounts

_WANT_SECONDS = 5.0  # how long a shortage is remembered
_MAX_WANTED_FILES = 4096
_RESTART_SECONDS = 5.0  # a daemon that was killed may be about to come back to its open files
_RETRY_SECONDS = 60.0
_TRIM_SHARE = 64
_POLL_SECONDS = 0.1
_TIMEOUT_SECONDS = 2.0  # for the others to begin making way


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
    """Owns what is known of the other caches of the budget. All calls block."""

    def __init__(self, roster: Roster, own: Note) -> None:
        self._roster, self._own = roster, own
        self._disks: dict[str, str | None] = {}
        self._dead_since: dict[Note, float] = {}
        self._spent: TTLCache[str, bool] = TTLCache(4096, _RETRY_SECONDS)
        self.own_is_listed = False

    def survey(self) -> _Others:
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

    def _members(self) -> Iterator[tuple[Note, bool]]:
        notes = self._roster.notes()
        self.own_is_listed = any(note.folder == self._own.folder for note in notes)
        for note in notes:
            spans_disks = note.budget == self._own.budget != DISK_BUDGET
            if note.folder != self._own.folder and (
                spans_disks or self._is_on_our_disk(note.folder)
            ):
                try:
                    is_mounted = folder.is_mounted(note.folder)
                except (FileNotFoundError, NotADirectoryError):
                    self._roster.remove(note.folder)
                    continue
                except OSError as error:
                    if error.errno not in CACHE_DISK_FAULTS | {errno.ENOLCK}:
                        raise
                    is_mounted = True
                if note.budget == self._own.budget:
                    yield note, is_mounted

    def _is_on_our_disk(self, other: str) -> bool:
        """By the mount table, because another disk may hang."""
        for path in {other, self._own.folder} - self._disks.keys():
            disk = mounts.holding(os.fsencode(path))
            self._disks[path] = disk and disk.device
        return self._disks[other] == self._disks[self._own.folder]


class Budget(Sharing):
    """Owns this cache's allowance, and what it asks of the other caches of its budget."""

    _roster: Roster

    def __init__(self, records: Records, quota: Quota, roster: Roster, note: Note) -> None:
        super().__init__(records, quota, roster, note)
        self._neighbours = _Neighbours(roster, self._note)
        self._turn = trio.Lock()
        self._has_rivals = False
        # For each file that lacked room: the bytes that it lacks, and its third last use.
        self._lacking: TTLCache[bytes, tuple[int, float]]
        self._lacking = TTLCache(_MAX_WANTED_FILES, _WANT_SECONDS)
        self._used_when_short = 0
        self._asks: list[tuple[int, float]] = []
        quota.allow(0, quota.capacity, 0)

    @property
    def folder_of_rivals(self) -> Path:
        return self._roster.path

    async def keep_up(self) -> list[Demand]:
        self._pinned = (await self._records.call(self._records.ledger.totals)).pinned
        if not (divided := await self._settle()):
            return []
        return [Demand(divided.share, None), Demand(divided.leftover, divided.outranked_before)]

    async def extend(self, size: int) -> None:
        quota = self._quota
        if quota.usable < quota.limit:
            async with self._turn:
                before = -1
                while not quota.fits(size) and before < quota.usable < quota.limit:
                    before = quota.usable
                    await self._try_exchange(size)

    def note_shortage(self, entry: Entry, size: int) -> None:
        lack = max(size, entry.attrs.size - entry.available())
        self._lacking[entry.path] = lack, entry.third_last_use
        self._used_when_short = self._quota.used

    def note_displaced(self, entry: Entry, size: int, taken: dict[bytes, int]) -> None:
        """The lack passes to the victims, so that files which swap places count once."""
        for path, lost in taken.items():
            self._lacking[path] = self._lacking.get(path, (0,))[0] + lost, entry.third_last_use
        self._lacking.pop(entry.path, None)
        if (rest := entry.attrs.size - entry.available() - size) > 0:
            self._lacking[entry.path] = rest, entry.third_last_use
        self._used_when_short = self._quota.used + size

    def note_room(self, entry: Entry) -> None:
        if entry.path in self._lacking:  # for each new file, and `pop` costs far more
            self._lacking.pop(entry.path, None)

    @contextlib.asynccontextmanager
    async def asking(self, size: int, outranks: float) -> AsyncIterator[None]:
        quota = self._quota
        self._asks.append(ask := (size + size // _TRIM_SHARE + self._firm, outranks))
        try:
            best, deadline = -1, 0.0
            # The limit is as old as the last tick, and another cache may have started since.
            while await self._settle() and quota.limit < min(ask[0], quota.capacity):
                if quota.limit > best:
                    best, deadline = quota.limit, trio.current_time() + _TIMEOUT_SECONDS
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
        wants, used = min(wants, self._quota.capacity), self._quota.used
        return self._note._replace(used=used, firm=self._firm, wants=wants, outranks=outranks)

    async def _settle(self) -> fair_share.FairShare | None:
        async with self._turn:
            return await self._try_exchange(0)

    async def _try_exchange(self, size: int) -> fair_share.FairShare | None:
        """Bring the allowance in line with what is used and wanted, and `size` bytes more."""
        try:
            return await self._exchange(size)
        except DiskHung:
            pass
        except OSError as error:
            reason = f"the cache cannot grow without this list of caches: {cause(error)}"
            logs.fault(bytes(self._roster.path), reason)
            self._quota.allow(self._quota.allowance, self._quota.allowance, 0)
        return None

    async def _exchange(self, size: int) -> fair_share.FairShare:
        quota, run = self._quota, self._records.disk.run
        others = await run(self._neighbours.survey)
        while others.dormant and (lack := self._lack(size, others)) > 0:
            step = lack + quota.capacity // _TRIM_SHARE
            await run(functools.partial(self._neighbours.reclaim, others.dormant, step))
            quota.take_measure(await run(self._records.store.space))
            others = await run(self._neighbours.survey)
            if not size:
                break  # the next tick goes on
        own, spare = self._describe(), others.reclaimable

        def divide(held_by_others: int) -> fair_share.FairShare:
            total = min(quota.capacity - others.unmounted_bytes, quota.disk_limit + held_by_others)
            return fair_share.divide(total + spare, own, others.mounted)

        # A cache may have grown to its allowance since its note, which makes the disk look smaller.
        # So room is taken by the least that the others hold, and files are evicted by the most.
        divided = divide(sum(note.used for note in others.mounted))
        to_keep = divide(sum(max(note.used, note.allowance) for note in others.mounted))
        free, needed = divided.free - spare, max(own.used + size, own.wants)
        wanted = fair_share.allowance_for(own, needed, free, divided.is_contested)
        self._has_rivals = bool(others.mounted)
        # The room is given up before the note says so, and taken only after.
        self._quota.allow(min(self._quota.allowance, wanted), divided.free, spare)
        await self._publish(own._replace(allowance=max(wanted, own.used)))
        if wanted > max(self._quota.allowance, own.used):
            free = quota.capacity - (await run(self._neighbours.survey)).allowed
            self._quota.allow(min(wanted, free), divided.free, spare)
        else:
            self._quota.allow(wanted, divided.free, spare)
        return to_keep

    def _lack(self, size: int, others: _Others) -> int:
        quota = self._quota
        return quota.used + size - min(quota.capacity - others.allowed, quota.disk_limit)

    async def _publish(self, note: Note) -> None:
        if note != self._note or note.wants or not self._neighbours.own_is_listed:
            stamped = note._replace(written_at=time.time())
            await self._records.disk.run(lambda: self._roster.write(stamped))
            self._note = note
