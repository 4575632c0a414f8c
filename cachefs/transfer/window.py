"""One check of a file's stamps for a window of chunks, so that a stream costs the server few calls.

Such a chunk is written to the cache file when it arrives. It becomes ready only once a `stat` that
began after it was read shows the same version.
"""

from collections.abc import Container

import trio

from cachefs.cache.entry import Entry
from cachefs.file.open_file import OpenFile
from cachefs.inodes.states import State
from cachefs.logs import chore
from cachefs.model import CHUNK
from cachefs.transfer.loads import MAX_SHARING, OVERTAKING_BYTES, Load

_LONGEST_WAIT_SECONDS = 1.0
# The size doubles with each chunk in order, so a reader with this one has read five.
SIZE_OF_A_STREAM = 16


class _Waiting:
    def __init__(self) -> None:
        self.loads: list[Load] = []
        self.due, self.done = trio.Event(), trio.Event()
        self.was_checked = False


class Window:
    """Owns the stored chunks of one file that await a check, and how many of them may share it."""

    def __init__(self, file: OpenFile) -> None:
        self._file = file
        self.size = 1  # it grows while the reader goes in order
        self.fetching = 0  # the loads that are neither here yet nor finished
        self._last_miss = 0
        self._is_off = False  # a window was lost to a change
        self._waiting: _Waiting | None = None

    @property
    def is_open(self) -> bool:
        return not (self._is_off or self._file.writes.any) and self._file.state is State.STABLE

    def turn_off(self) -> None:
        self._is_off = True

    def count_fetch(self, step: int) -> None:
        self.fetching += step

    def note_miss(self, entry: Entry, offset: int, loading: Container[int]) -> None:
        index, start = divmod(offset, CHUNK)
        if not 0 <= self._last_miss - index <= 1:
            follows = index > 0 and (entry.is_ready(index - 1) or index - 1 in loading)
            in_order = follows and index > self._last_miss and start < OVERTAKING_BYTES
            self.size = min(2 * self.size, MAX_SHARING) if in_order else 1
            self._last_miss = index

    def check_if_due(self) -> None:
        if waiting := self._waiting:
            is_full = len(waiting.loads) >= min(load.sharing for load in waiting.loads)
            if is_full or not self.fetching:
                waiting.due.set()

    async def check(self, load: Load) -> bool:
        """Have the source's stamps noticed after now. The first who waits asks for all."""
        is_first = self._waiting is None
        waiting = self._waiting = self._waiting or _Waiting()
        waiting.loads.append(load)
        self.check_if_due()
        if not is_first:
            await waiting.done.wait()
        else:
            try:
                with trio.move_on_after(_LONGEST_WAIT_SECONDS):
                    await waiting.due.wait()
                self._waiting = None
                with chore("a check of a stream"):  # a fetch with a check of its own reports it
                    await self._ask(waiting)
            finally:
                self._waiting = None if self._waiting is waiting else self._waiting
                waiting.done.set()
        self._is_off |= not waiting.was_checked
        return waiting.was_checked

    async def _ask(self, waiting: _Waiting) -> None:
        file = self._file
        async with file.lock.shared():
            if reader := file.source.reader:
                await file.check.notice(await reader.stat(True))
                waiting.was_checked = True
