"""The package, put together."""

from cachefs.cache.cache import Cache
from cachefs.config import Config
from cachefs.file.open_file import OpenFile
from cachefs.model import Spawn
from cachefs.source.source import Source
from cachefs.transfer.allowance import Allowance
from cachefs.transfer.copy_updater import CopyUpdater
from cachefs.transfer.fetcher import Fetcher
from cachefs.transfer.origin import Origin
from cachefs.transfer.read_ahead import ReadAhead
from cachefs.transfer.stat_allowance import StatAllowance
from cachefs.transfer.traffic import Traffic
from cachefs.transfer.watch import Watches
from cachefs.transfer.write_delegator import WriteDelegator
from cachefs.transfer.write_through import WriteThrough


class Transfers:
    """Owns the limits that all files' transfers share, and the count of their traffic."""

    def __init__(
        self,
        config: Config,
        source: Source,
        cache: Cache,
        spawn: Spawn,
    ) -> None:
        self._source, self._cache, self._spawn = source, cache, spawn
        self.traffic = Traffic()
        self._allowance = Allowance(cache.space.quota, self.traffic, config.fills)
        self._watches = Watches(config.fast_path)
        self._delegates = config.fast_path

    def attach(
        self, file: OpenFile
    ) -> tuple[Fetcher, WriteThrough, WriteDelegator | None, CopyUpdater]:
        cache, spawn = self._cache, self._spawn
        origin = Origin(file, self._source, cache)
        read_ahead = ReadAhead(
            file, origin, self._source, cache, self._allowance, self._watches, spawn
        )
        fetcher = Fetcher(file, origin, read_ahead, cache, self.traffic)
        return fetcher, *self._attach_writers(file)

    def _attach_writers(
        self, file: OpenFile
    ) -> tuple[WriteThrough, WriteDelegator | None, CopyUpdater]:
        devices = self._source.devices
        updater, allowance = CopyUpdater(file, self._cache), StatAllowance(file, devices)
        through = WriteThrough(file, updater, allowance, self._cache.catalog)
        if not self._delegates:
            return through, None, updater
        return through, WriteDelegator(file, through, updater, allowance, self._spawn), updater
