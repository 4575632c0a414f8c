"""The package, put together."""

from cachefs.cache.cache import Cache
from cachefs.config import Config
from cachefs.file.open_file import OpenFile
from cachefs.inodes.kernel import Kernel
from cachefs.model import Spawn
from cachefs.source.source import Source
from cachefs.transfer.backlog import BacklogBudget
from cachefs.transfer.batch import Batches
from cachefs.transfer.chunks import Chunks
from cachefs.transfer.copy_updater import CopyUpdater
from cachefs.transfer.fetcher import Fetcher
from cachefs.transfer.read_ahead import ReadAhead, Slots
from cachefs.transfer.spill import Spill, SpillBudget
from cachefs.transfer.traffic import Traffic
from cachefs.transfer.write_through import WriteThrough


class Transfers:
    """Owns the limits that all files' transfers share, and the count of their traffic."""

    def __init__(
        self,
        config: Config,
        source: Source,
        cache: Cache,
        kernel: Kernel,
        spawn: Spawn,
    ) -> None:
        self._source, self._cache, self._kernel, self._spawn = source, cache, kernel, spawn
        self.traffic = Traffic()
        self.batches = Batches(source, cache) if config.fast_path else None
        self._slots = Slots(self.traffic)
        self._spilled, self._backlogs = SpillBudget(), BacklogBudget()

    def attach(self, file: OpenFile) -> tuple[Fetcher, WriteThrough, CopyUpdater]:
        cache, spawn = self._cache, self._spawn
        chunks = Chunks(file, self._source, cache)
        read_ahead = ReadAhead(file, chunks, self._slots, cache, spawn)
        spill = Spill(file, chunks, self._spilled, cache.disk, spawn)
        updater = CopyUpdater(file, cache, self._backlogs, spawn)
        fetcher = Fetcher(file, chunks, read_ahead, spill, cache, self.traffic)
        return fetcher, WriteThrough(file, updater, cache.catalog, self._kernel, spawn), updater
