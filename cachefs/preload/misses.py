"""Caching what a job has opened without waiting for the cache."""

import functools
import itertools

import trio

from cachefs.admin.warm import Warmer
from cachefs.cache.entry import stored_attrs
from cachefs.logs import chore
from cachefs.model import CHUNK
from cachefs.vfs.vfs import Vfs

Version = tuple[int, ...]  # as `Attrs.version`

# The others come again with the next epoch.
_MOST_WAITING = 100_000
_PATHS_A_BATCH = 128
_WORKERS = 4


class Misses:
    """Owns the files that wait for a fetch or a hash check, by their paths in the source."""

    def __init__(self, vfs: Vfs) -> None:
        self._records, self._catalog = vfs.cache.records, vfs.cache.catalog
        self._key_of, self._awaited = vfs.inodes.paths.key_of, vfs.cache.space.evictor.awaited
        self._prefetcher, self._warmer = vfs.prefetcher, Warmer(vfs)
        self._waiting: dict[bytes, tuple[Version, bool]] = {}  # and whether to fetch it
        self._large: dict[bytes, None] = {}  # the first is being loaded
        self._batches = 0
        self._arrived, self._large_arrived = trio.Event(), trio.Event()

    @property
    def is_idle(self) -> bool:
        """A large file takes too long to be waited for."""
        return not (self._waiting or self._batches)

    def add(self, path: bytes, version: Version, needs_fetch: bool) -> None:
        """Without `needs_fetch`, the mount has the job's handle, and fetches for it."""
        if len(self._waiting) < _MOST_WAITING:
            self._waiting[path] = version, needs_fetch
            self._arrived.set()

    async def run(self) -> None:
        async with trio.open_nursery() as nursery:
            nursery.start_soon(self._load_large)
            for _ in range(_WORKERS):
                nursery.start_soon(self._work)

    async def _work(self) -> None:
        while True:
            while not self._waiting:
                if self._arrived.is_set():
                    self._arrived = trio.Event()
                await self._arrived.wait()
            paths = list(itertools.islice(self._waiting, _PATHS_A_BATCH))
            batch = {path: self._waiting.pop(path) for path in paths}
            self._batches += 1
            with chore("a fetch behind a job"):
                await self._load(batch)
            self._batches -= 1
            await trio.lowlevel.checkpoint()

    async def _load(self, batch: dict[bytes, tuple[Version, bool]]) -> None:
        small = []
        for path in await self._records.call(functools.partial(self._offer_stored, batch)):
            if self._key_of(path) in self._awaited:  # an announced order is fetching it
                continue
            if batch[path][0][1] <= CHUNK:
                small.append(path)
            elif len(self._large) < _MOST_WAITING:
                self._large[path] = None
                self._large_arrived.set()
        if small:
            await self._warmer.warm(small, None, {})
            await self._records.call(lambda: None)  # which saves their rows

    def _offer_stored(self, batch: dict[bytes, tuple[Version, bool]]) -> list[bytes]:
        """Blocks. Returns the paths that need a fetch, or hashes that no reader can wait for."""
        records, unready = self._records, []
        rows = records.ledger.by_paths(list(map(self._key_of, batch)))
        for path, (version, needs_fetch) in batch.items():
            row = rows.get(self._key_of(path))
            if row and (attrs := stored_attrs(row)) and attrs.version == version:
                if not records.loans.offer_anew(row) and (needs_fetch or row.held == row.size):
                    unready.append(path)
            elif needs_fetch:
                unready.append(path)
        return unready

    async def _load_large(self) -> None:
        while True:
            await self._large_arrived.wait()
            self._large_arrived = trio.Event()
            while path := next(iter(self._large), b""):
                with chore("a fetch behind a job"):
                    await self._warmer.warm([path], None, {})
                del self._large[path]
