"""Sparing a job its first open of each cached file in an --immutable tree.

A new mount has not seen those files at their paths, so the library asks the source once for each.
A listing shows many at once. Each such open pays for a stretch of its folder's listing.
"""

import trio
from cachetools import LRUCache

from cachefs.errors import SOURCE_FAULTS, tolerate
from cachefs.inodes.patterns import Patterns
from cachefs.model import join
from cachefs.source.paths import Place
from cachefs.source.scans import Cursor
from cachefs.vfs.vfs import Vfs

_NAMES_AN_OPEN = 256
_MOST_FOLDERS = 100_000
_WORKERS = 8


class Immutables:
    """Owns the count of such opens in each folder, and the folders that wait to be listed."""

    def __init__(self, vfs: Vfs, patterns: Patterns) -> None:
        self._source, self._table, self._patterns = vfs.source, vfs.cache.index.shared, patterns
        self._opens = LRUCache[bytes, int](_MOST_FOLDERS)
        self._send, self._due = trio.open_memory_channel[tuple[bytes, int]](_MOST_FOLDERS)
        self._unfinished = 0

    @property
    def is_idle(self) -> bool:
        return not self._unfinished

    def note_open(self, path: bytes) -> None:
        """A listing starts from the top, so it is made only when the count has doubled."""
        folder = path.rpartition(b"/")[0]
        opens = self._opens[folder] = self._opens.get(folder, 0) + 1
        if opens > 1 and opens.bit_count() == 1 and self._unfinished < _MOST_FOLDERS:
            self._unfinished += 1
            self._send.send_nowait((folder, opens * _NAMES_AN_OPEN))

    async def run(self) -> None:
        async with trio.open_nursery() as nursery:
            for _ in range(_WORKERS):
                nursery.start_soon(self._work)

    async def _work(self) -> None:
        async for folder, names in self._due:
            with tolerate(SOURCE_FAULTS):
                await self._list(folder, names)
            self._unfinished -= 1

    async def _list(self, folder: bytes, most_names: int) -> None:
        [attrs], cursor = await self._source.stat_paths(None, [folder or b"."], False), Cursor()
        while attrs and not cursor.done and len(cursor.names) < most_names:
            page = await self._source.scan(None, Place(None, folder, attrs), cursor)
            await self._vouch([join(folder, name) for name, _ in page])

    async def _vouch(self, listed: list[bytes]) -> None:
        """The job may have changed a file since the listing. The client knows without a call."""
        table = self._table
        paths = [p for p in filter(self._patterns.match, listed) if table.needs_check(p, 0)]
        checks = list(map(table.begin_check, paths))
        found = await self._source.stat_paths(None, paths, False)
        for check, attrs in zip(checks, found, strict=True):
            # The library knows no device number but that of the source's root.
            if check and attrs and not attrs.dev:
                table.vouch(check, attrs.version)
