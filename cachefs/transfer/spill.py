"""Read-ahead into memory, for a reader that goes in order through chunks that have no room."""

import math

import trio
from cachetools import FIFOCache

from cachefs.cache.disk import Disk
from cachefs.cache.entry import ABSENT, Entry
from cachefs.file.open_file import OpenFile
from cachefs.inodes.states import RETIRED
from cachefs.model import CHUNK, Spawn, chunk_count
from cachefs.transfer.chunks import Chunks
from cachefs.transfer.loads import OVERTAKING_BYTES, Load

# In chunks: for one reader, and for all.
_AHEAD, _MOST = 2, 48
# A reader earns each chunk in memory by reading this much in order, which bounds what is wasted.
_RUN_A_CHUNK = 8 * CHUNK
_RUNS = 8


class SpillBudget:
    """Owns the count of all files' chunks in memory."""

    def __init__(self) -> None:
        self._taken = 0

    def take(self) -> bool:
        has_room = self._taken < _MOST
        self._taken += has_room
        return has_room

    def give_back(self) -> None:
        self._taken -= 1


class Spill:
    """Owns one file's chunks in memory."""

    def __init__(
        self, file: OpenFile, chunks: Chunks, budget: SpillBudget, disk: Disk, spawn: Spawn
    ) -> None:
        self._file, self._chunks, self._budget = file, chunks, budget
        self._disk, self._spawn = disk, spawn
        self.loads: dict[int, Load] = {}
        self._age = 0, 0
        self._runs: FIFOCache[int, float] = FIFOCache(_RUNS)  # their lengths, by where they end

    def load_for_read(self, offset: int, size: int) -> Load | None:
        """None for a read that is not in order, which should fetch just its own bytes."""
        file, index = self._file, offset // CHUNK
        if self._age != (age := (file.copy.epoch, file.check.mixtures)):
            self._age = age
            self.drop()
        entry = None if self._disk.hangs else file.cached
        if (count := self._chunks_earned(entry, offset, size)) and file.state not in RETIRED:
            end = min(index + count, chunk_count(file.attrs.size))
            self.drop(keep=range(index - 1, end + 1))
            for wanted in range(index, end):
                is_cached = entry and wanted < len(entry.states) and entry.is_ready(wanted)
                if wanted not in self.loads and not is_cached and self._budget.take():
                    self.loads[wanted] = load = Load()
                    self._spawn(self._load, wanted, load)
        return self.loads.get(index)

    def _chunks_earned(self, entry: Entry | None, offset: int, size: int) -> int:
        start = offset  # of the cached chunks that its reader may just have passed
        if entry and offset % CHUNK < OVERTAKING_BYTES:
            start = (entry.states.rfind(ABSENT, 0, offset // CHUNK) + 1) * CHUNK
        if not self._runs and not start and self._file.attrs.size > CHUNK:
            # Most likely a stream, which would else fetch its first chunks in small pieces.
            self._runs[offset + size] = math.inf
            return 1
        runs = self._runs.items()
        near = (
            n for end, n in runs if min(abs(end - offset), abs(end - start)) <= OVERTAKING_BYTES
        )
        self._runs[offset + size] = run = max(near, default=0) + size
        return int(min(1 + _AHEAD, run / _RUN_A_CHUNK))

    def drop(self, keep: range = range(0)) -> None:
        for index in [index for index in self.loads if index not in keep]:
            self.loads.pop(index).scope.cancel()
            self._budget.give_back()

    async def _load(self, index: int, load: Load) -> None:
        """It is cancelled before its file is closed."""
        try:
            with load.scope:
                await trio.lowlevel.checkpoint_if_cancelled()
                if (size := min(CHUNK, self._file.attrs.size - index * CHUNK)) > 0:
                    load.deliver(await self._chunks.fetch_unstored(index * CHUNK, size))
        except OSError as error:
            load.fail(error)
        if load.data is None and self.loads.get(index) is load:
            del self.loads[index]
            self._budget.give_back()
        load.finish()
