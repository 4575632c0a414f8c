"""Writes that the source has taken, and that its cache file takes later and together."""

import functools

import trio

from cachefs.cache.cache import Cache
from cachefs.cache.entry import RESERVED, WRITTEN, Entry
from cachefs.model import CHUNK, Piece

# A backlog goes to the cache disk when it is this old or this large.
_SECONDS, _BYTES = 0.05, 4 * CHUNK
# For all files. Past it, writers wait for the disk.
_MOST_BYTES = 32 * CHUNK
_BYTES_A_PIECE = 512  # what Python adds to it


class BacklogBudget:
    """Owns the count of the memory that all backlogs take."""

    def __init__(self) -> None:
        self._bytes = 0

    @property
    def is_spent(self) -> bool:
        return self._bytes > _MOST_BYTES

    def count(self, size: int) -> None:
        self._bytes += size


class Backlog:
    """Owns one file's pending pieces. Their chunks are RESERVED, so nobody can read them yet."""

    def __init__(self, entry: Entry, cache: Cache, budget: BacklogBudget) -> None:
        self.entry, self._cache, self._budget = entry, cache, budget
        # The chunks that lack nothing but its pieces, and how many batches had left at their last.
        self.chunks: dict[int, int] = {}
        self.is_awaited = False  # it takes no more, or a busy writer could keep it going for ever
        self.done = trio.Event()
        self._pieces: list[Piece] = []
        self._size: int | None = None  # what the cache file must grow to, if no piece does that
        self._cost = self._batches = 0
        self._due = trio.Event()

    def add(self, pieces: list[Piece], size: int | None) -> None:
        entry, cost = self.entry, 0
        for start, data in pieces:
            if entry.states[index := start // CHUNK] != RESERVED:
                entry.set(index, RESERVED)
            self.chunks[index] = self._batches
            cost += len(data) + _BYTES_A_PIECE
        self._pieces += pieces
        if size is not None or self._size is not None:
            self._size = entry.attrs.size
        self._cost += cost
        self._budget.count(cost)
        if self._cost >= _BYTES or self._budget.is_spent:
            self._due.set()

    def hurry(self) -> None:
        self.is_awaited = True
        self._due.set()

    async def work_off(self) -> None:
        try:
            while (self._pieces or self._size is not None) and not self.entry.gone:
                if not self.is_awaited:
                    with trio.move_on_after(_SECONDS):
                        await self._due.wait()
                    self._due = trio.Event()
                if not self.entry.gone:
                    await self._store_batch()
        finally:
            self._budget.count(-self._cost)

    async def _store_batch(self) -> None:
        entry, cost = self.entry, self._cost
        patch = functools.partial(self._cache.store.patch, entry.id, self._pieces, self._size)
        self._pieces, self._size, self._cost = [], None, 0
        self._batches += 1
        try:
            await self._cache.disk.run(patch)
        finally:
            self._budget.count(-cost)
        for index in [index for index, batch in self.chunks.items() if batch < self._batches]:
            del self.chunks[index]
            if entry.states[index] == RESERVED:
                entry.set(index, WRITTEN)
