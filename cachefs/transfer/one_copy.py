"""Without passthrough, RAM would hold a file twice: the mount's pages, and its cache file's.

The mount's stay, since they are read with no request. The fast path drops the others as it reads,
but cannot drop those that a fill has just written.
"""

import trio

from cachefs.cache.cache import Cache
from cachefs.errors import CACHE_DISK_FAULTS, tolerate
from cachefs.file.open_file import OpenFile
from cachefs.model import CHUNK, Spawn

_LEAST_BYTES = 8 * CHUNK
_MOST_WAITING = 64


class OneCopy:
    """Owns the queue of cache files whose pages are to go."""

    def __init__(self, cache: Cache, spawn: Spawn) -> None:
        self._index, self._store, self._spawn = cache.index, cache.store, spawn
        self._waiting: set[int] = set()
        # Nobody waits for this, and it may take long on a healthy disk. So it is no call of `Disk`.
        self._lane = trio.CapacityLimiter(1)

    def note_filled(self, file: OpenFile) -> None:
        entry, is_doubled = file.cached, file.handles.readers and not self._index.passthrough
        if entry and is_doubled and entry.attrs.size >= _LEAST_BYTES and entry.is_whole:
            if entry.id not in self._waiting and len(self._waiting) < _MOST_WAITING:
                self._waiting.add(entry.id)
                self._spawn(self._drop, entry.id)

    async def _drop(self, file: int) -> None:
        with tolerate(CACHE_DISK_FAULTS):
            await trio.to_thread.run_sync(
                self._store.drop_pages, file, limiter=self._lane, abandon_on_cancel=True
            )
        self._waiting.remove(file)
