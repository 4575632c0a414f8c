"""What the fetches of all files may spend: memory, the cache disk's time, and wasted bytes."""

import contextlib
import math
from collections.abc import Callable, Iterator
from typing import NamedTuple

import trio

from cachefs.cache.quota import Quota
from cachefs.model import CHUNK, NEVER, chunk_count
from cachefs.transfer.traffic import Traffic

_MOST_AHEAD = 128 * CHUNK
_MOST_UNSTORED = 48 * CHUNK
# A job waits this long for a cache disk that is behind, which may only have had a bad moment.
_LONGEST_WAIT_SECONDS = 2.0
_CAUGHT_UP_SECONDS = 5.0
# The link counts as idle once no job has waited for it for this long.
_IDLE_SECONDS = 0.5


class _Tolerance(NamedTuple):
    """For bytes that were fetched, and that nobody read."""

    share_of_cache: float
    most: float
    share_of_reads: float  # pays the debt off
    half_life_seconds: float  # and so does time


# In a full cache each such byte displaces one that may be read. In free room it only costs a fetch.
_IN_A_FULL_CACHE = _Tolerance(1 / 32, 64 * CHUNK, 0.05, 60.0)
_IN_FREE_ROOM = _Tolerance(1 / 16, math.inf, 0.05, 600.0)


class Memory:
    """Owns the count of bytes that are read ahead, and the queue of files that wait for some."""

    def __init__(self) -> None:
        self._taken = 0
        self._queue: dict[Callable[[], None], None] = {}
        self._holders: dict[object, int] = {}

    @property
    def share(self) -> int:
        """How much one stream may hold, so that there is some left for another."""
        return _MOST_AHEAD // (len(self._holders) + 1)

    def has_room(self, or_call: Callable[[], None]) -> bool:
        if self._taken >= _MOST_AHEAD:
            self._queue[or_call] = None
        return self._taken < _MOST_AHEAD

    def leave_queue(self, call: Callable[[], None]) -> None:
        self._queue.pop(call, None)

    def count(self, holder: object, size: int) -> None:
        self._taken += size
        if held := self._holders.pop(holder, 0) + size:
            self._holders[holder] = held

    def serve_queue(self) -> None:
        while self._queue and self._taken < _MOST_AHEAD:
            del self._queue[call := next(iter(self._queue))]
            call()


class Backlog:
    """Owns the count of fetched bytes that wait for the cache disk.

    A disk that stays slower than the source gets less to store, and holds no reader back.
    """

    def __init__(self) -> None:
        self._bytes = 0
        self._shrunk = trio.Event()
        self._behind_since = self._last_behind = NEVER

    @property
    def is_behind(self) -> bool:
        """Whether the disk has lately been too slow for what was fetched."""
        return trio.current_time() - self._last_behind < _CAUGHT_UP_SECONDS

    async def admit(self, is_patient: bool) -> bool:
        """Wait until there is room for more. False if that was given up."""
        while self._bytes >= _MOST_UNSTORED:
            if not self.is_behind:
                self._behind_since = trio.current_time()
            self._last_behind = trio.current_time()
            with trio.CancelScope() as scope:
                if not is_patient:
                    scope.deadline = self._behind_since + _LONGEST_WAIT_SECONDS
                await self._shrunk.wait()
            if scope.cancelled_caught:
                return False
        return True

    @contextlib.contextmanager
    def holding(self, size: int) -> Iterator[None]:
        self._bytes += size
        try:
            yield
        finally:
            self._bytes -= size
            self._shrunk.set()
            self._shrunk = trio.Event()


class Waste:
    """Owns a debt: bytes that were fetched for a file's readers, who closed it without them."""

    def __init__(self, quota: Quota, tolerance: _Tolerance) -> None:
        self._quota, self._tolerance = quota, tolerance
        self._debt, self._counted_at = 0.0, NEVER

    @property
    def is_too_much(self) -> bool:
        if not self._debt:
            return False
        self.add(0)
        share, most, *_ = self._tolerance
        return self._debt > min(share * self._quota.limit, most)

    def add(self, size: float) -> None:
        now = trio.current_time()
        left = self._debt * 0.5 ** ((now - self._counted_at) / self._tolerance.half_life_seconds)
        self._debt, self._counted_at = max(0.0, left + size), now

    def note_read(self, size: int) -> None:
        if self._debt:
            self.add(-self._tolerance.share_of_reads * size)


class Unread:
    """Owns how much of each chunk that was fetched for one file's readers they have yet to read."""

    def __init__(self) -> None:
        self._bytes: dict[int, int] = {}
        self.size = 0

    def expect(self, offset: int, size: int) -> None:
        for index, count in _by_chunk(offset, size):
            self._set(index, count)

    def forget(self, chunks: range) -> None:
        for index in chunks:
            self._set(index, 0)

    def note_read(self, offset: int, size: int) -> None:
        for index, count in _by_chunk(offset, size) if self.size else ():
            self._set(index, self._bytes.get(index, 0) - count)

    def write_off(self, waste: Waste) -> None:
        if self.size:
            waste.add(self.size)
            self._bytes, self.size = {}, 0

    def _set(self, index: int, count: int) -> None:
        self.size += max(0, count) - self._bytes.pop(index, 0)
        if count > 0:
            self._bytes[index] = count


def _by_chunk(offset: int, size: int) -> Iterator[tuple[int, int]]:
    end = offset + size
    for index in range(offset // CHUNK, chunk_count(end)):
        yield index, min(end, (index + 1) * CHUNK) - max(offset, index * CHUNK)


class Allowance:
    """Owns one of each of those, and when a chunk was last asked for."""

    def __init__(self, quota: Quota, traffic: Traffic, fills: bool) -> None:
        """Unless it `fills`, nothing is fetched ahead but for a reader that goes in order."""
        self.memory, self.backlog, self.traffic = Memory(), Backlog(), traffic
        self.waste, self.free_waste = Waste(quota, _IN_A_FULL_CACHE), Waste(quota, _IN_FREE_ROOM)
        self._fills, self._last_wanted = fills, NEVER

    @property
    def fills(self) -> bool:
        return self._fills and not self.free_waste.is_too_much

    @property
    def is_link_idle(self) -> bool:
        last_wait = max(self.traffic.last_wait, self._last_wanted)
        return trio.current_time() - last_wait > _IDLE_SECONDS

    def note_read(self, size: int) -> None:
        self.waste.note_read(size)
        self.free_waste.note_read(size)

    def note_wanted(self) -> None:
        self._last_wanted = trio.current_time()
