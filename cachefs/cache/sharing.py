"""This cache among its user's other caches. It has a limit of its own; see also budget.py."""

import contextlib
import time
from collections.abc import AsyncIterator
from pathlib import Path
from typing import NamedTuple

import trio

from cachefs.cache.entry import Entry
from cachefs.cache.quota import Quota
from cachefs.cache.records import Records
from cachefs.cache.roster import Note, Roster
from cachefs.errors import CACHE_DISK_FAULTS, tolerate

_WRITE_SECONDS = 60.0


class Demand(NamedTuple):
    """Other caches want this one to shrink."""

    keep: int  # the bytes to shrink to
    outranked_before: float | None  # if given, only files last used before this must go


class Sharing:
    """Owns this cache's note in the roster, which `cachefs caches` shows."""

    def __init__(self, records: Records, quota: Quota, roster: Roster | None, note: Note) -> None:
        self._records, self._quota, self._roster, self._note = records, quota, roster, note
        self._pinned, self._next_write = 0, 0.0

    @property
    def folder_of_rivals(self) -> Path | None:
        """Where other caches write that they want room from this one."""
        return None

    async def keep_up(self) -> list[Demand]:
        """Called at the start, at each tick, and after the cache has shrunk for a demand."""
        if trio.current_time() >= self._next_write:
            self._next_write = trio.current_time() + _WRITE_SECONDS
            await self._records.disk.run(lambda: self._write_use(is_closed=False))
        return []

    async def extend(self, size: int) -> None:
        """Get `size` bytes more, as far as no mounted cache has to give them up."""

    def note_shortage(self, entry: Entry, size: int) -> None:
        """It got no room."""

    def note_displaced(self, entry: Entry, size: int, taken: dict[bytes, int]) -> None:
        """It got its room from files that are still wanted: so many bytes from each path."""

    def note_room(self, entry: Entry) -> None:
        """It found room that was free."""

    @contextlib.asynccontextmanager
    async def asking(self, size: int, outranks: float) -> AsyncIterator[None]:
        """Wait for the others to leave room for this much data, and keep it from them meanwhile.

        Their files that were last used before `outranks` make way.
        """
        yield

    def close(self) -> None:
        """Blocks."""
        self._pinned = self._records.ledger.totals().pinned
        self._write_use(is_closed=True)

    @property
    def _firm(self) -> int:
        return self._pinned + self._quota.overhead

    def _write_use(self, is_closed: bool) -> None:
        used = self._quota.used
        note = self._note._replace(is_closed=is_closed, allowance=used, used=used, wants=0)
        if self._roster:
            with tolerate(CACHE_DISK_FAULTS):
                self._roster.write(note._replace(firm=self._firm, written_at=time.time()))
