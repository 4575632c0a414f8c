"""One scan of a folder in place of a stat for each of its names."""

from cachefs.config import Config
from cachefs.inodes.inodes import Inodes
from cachefs.inodes.node import Directory, Name
from cachefs.model import Spawn, Who
from cachefs.namespace.refresher import Refresher
from cachefs.namespace.rescans import Rescans
from cachefs.namespace.revisits import Revisits
from cachefs.namespace.scanner import Scanner
from cachefs.source.source import Source


class ScanAhead:
    """Decides when a scan pays: for a busy folder, and for a job that comes back."""

    def __init__(
        self,
        config: Config,
        inodes: Inodes,
        scanner: Scanner,
        refresher: Refresher,
        source: Source,
        spawn: Spawn,
    ) -> None:
        self._rescans = Rescans(config, inodes, scanner, refresher, source.link, spawn)
        self._revisits = Revisits(config, inodes.expiry, scanner, source, spawn)

    def is_busy(self, folder: Directory) -> bool:
        return self._rescans.is_busy(folder)

    def note_lookups(self, folder: Directory, who: Who, count: int = 1) -> None:
        self._revisits.note_lookups(folder, count)
        self._rescans.note_lookups(folder, who, count)

    async def before_asking(self, at: Name, who: Who) -> None:
        """The source would have to be asked about this name."""
        self._rescans.note_asking(at[0], who)
        await self._revisits.before_lookup(at, who)

    async def before_listing(self, folder: Directory, who: Who) -> None:
        await self._revisits.before_listing(folder, who)

    async def after_miss(self, folder: Directory, who: Who) -> None:
        await self._revisits.after_miss(folder, who)
