"""Revalidating all of a busy folder's names in one go."""

from weakref import WeakKeyDictionary

import trio

from cachefs.config import Config
from cachefs.inodes.inodes import Inodes
from cachefs.inodes.node import Directory
from cachefs.logs import chore
from cachefs.model import NEVER, Spawn, Who
from cachefs.namespace.refresher import Refresher
from cachefs.namespace.scanner import BYTES_A_NAME, Scanner
from cachefs.source.link import Link

_MIN_LOOKUPS_TO_SCAN = 8
_MIN_NAMES_TO_TIME = 512
# A lookup keeps a reader waiting and a scan does not. And a slow reader makes few lookups, so
# without this weight it would never earn the scans that make it fast.
_LOOKUP_WEIGHT = 4
_MAX_SCANS = 8
_LONGEST_WINDOW_SECONDS = 60.0


class _Usage:
    def __init__(self) -> None:
        self.lookups = 0
        self.since = self.scanned = NEVER
        self.scanning = False
        self.scan_seconds = 0.0
        self.length = 0


class Rescans:
    """Owns how busy each folder is, and what a scan costs."""

    def __init__(
        self,
        config: Config,
        inodes: Inodes,
        scanner: Scanner,
        refresher: Refresher,
        link: Link,
        spawn: Spawn,
    ) -> None:
        self._table, self._expiry = inodes.table, inodes.expiry
        self._scanner, self._refresher = scanner, refresher
        self._link, self._spawn, self._ttl, self._shared = link, spawn, config.ttl, config.shared
        self._usage = WeakKeyDictionary[Directory, _Usage]()
        self._window = min(config.ttl, _LONGEST_WINDOW_SECONDS)
        self._entry_seconds = 30e-6  # what scanning one entry has cost lately
        self._scans = trio.CapacityLimiter(_MAX_SCANS)

    def note_lookups(self, folder: Directory, who: Who, count: int = 1) -> None:
        """Scan a folder in the background if that is cheaper than its names' own stats.

        An epoch outlasts the TTL, so each small file would otherwise cost a trip to the source.
        """
        if self._shared or not self._expiry.covers(folder):
            self._count(folder, who, count)

    def is_busy(self, folder: Directory) -> bool:
        """Whether scans keep its names fresh."""
        usage = self._usage.get(folder)
        return usage is not None and trio.current_time() - usage.scanned < self._window

    def note_asking(self, folder: Directory, who: Who) -> None:
        """In an immutable folder only the lookups count that reach the source."""
        if self._expiry.covers(folder) and not (self._shared or self._expiry.is_listed(folder)):
            self._count(folder, who, 1)

    def _count(self, folder: Directory, who: Who, count: int) -> None:
        now = trio.current_time()
        usage = self._usage.get(folder) or self._usage.setdefault(folder, _Usage())
        self._table.note_busy(folder)
        if now - usage.since > self._window:
            usage.lookups, usage.since = 0, now
        usage.lookups += count
        if usage.lookups < _MIN_LOOKUPS_TO_SCAN or usage.scanning:
            return
        # Starting early keeps the names fresh throughout.
        due = self._window - min(usage.scan_seconds + 0.1 * self._window, 0.5 * self._window)
        listed = NEVER if folder.listed is None or self._shared else folder.listed
        if now - usage.scanned < due or now - listed < due + (self._ttl - self._window):
            return
        length = max(usage.length or folder.attrs.size // BYTES_A_NAME, len(folder.children))
        saved = _LOOKUP_WEIGHT * usage.lookups * self._refresher.stat_seconds
        if saved > length * self._entry_seconds:
            usage.scanning = True
            self._spawn(self._rescan, folder, usage, who)

    async def _rescan(self, folder: Directory, usage: _Usage, who: Who) -> None:
        try:
            async with self._scans:
                usage.lookups = 0
                usage.since = usage.scanned = trio.current_time()
                if not self._link.problem:
                    with chore("a scan"):
                        await self._time_scan(folder, usage, who)
        finally:
            usage.scanning = False

    async def _time_scan(self, folder: Directory, usage: _Usage, who: Who) -> None:
        usage.length = len((await self._scanner.scan(folder, who)).names)
        usage.scan_seconds = trio.current_time() - usage.scanned
        if usage.length >= _MIN_NAMES_TO_TIME:
            each = usage.scan_seconds / usage.length / max(1, self._scans.borrowed_tokens)
            self._entry_seconds += (each - self._entry_seconds) / 4
