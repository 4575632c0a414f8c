"""The file system, put together."""

import gc
import itertools
from typing import Protocol

import trio

from cachefs.access.access import Access
from cachefs.cache.cache import Cache
from cachefs.config import Config
from cachefs.file.files import Files
from cachefs.file.ports import FileLog
from cachefs.inodes.inodes import Inodes
from cachefs.inodes.kernel import Kernel
from cachefs.inodes.node import Directory
from cachefs.inodes.states import State
from cachefs.inodes.table import NodeLog
from cachefs.locks.locked_files import FastLocks, LockedFiles, LockLog
from cachefs.locks.locks import Locks
from cachefs.logs import chore
from cachefs.model import Spawn
from cachefs.namespace.namespace import Namespace
from cachefs.quirks.quirks import Quirks
from cachefs.source.source import Source
from cachefs.system import syscalls, ticks
from cachefs.transfer.guesses import Guesser
from cachefs.transfer.prefetch import Prefetcher
from cachefs.transfer.siblings import Siblings
from cachefs.transfer.small_files import SmallFiles
from cachefs.transfer.transfers import Transfers
from cachefs.vfs.attributes import Attributes
from cachefs.vfs.bulk import BulkFiles
from cachefs.vfs.cold_opens import ColdOpener
from cachefs.vfs.creating import Creator
from cachefs.vfs.estale_retry import EstaleRetry
from cachefs.vfs.io import Io
from cachefs.vfs.open_watch import OpenWatch
from cachefs.vfs.opening import Opener
from cachefs.vfs.preparing import Preparer
from cachefs.vfs.ranges import Ranges
from cachefs.vfs.statfs import Statfs

_TICK_SECONDS = 0.25
_PRUNE_TICKS, _TIDY_TICKS = 4, 20
_FEW_NODES = 4096
_PRUNE_KEPT_SECONDS = 3600.0


class Log(NodeLog, FileLog, LockLog, Protocol):
    """recovery/checkpoint.py implements it."""


class Vfs:
    """Owns one object of each package below, and the chores that no request asks for."""

    def __init__(
        self,
        config: Config,
        source: Source,
        cache: Cache,
        kernel: Kernel,
        fast_locks: FastLocks,
        log: Log,
        spawn: Spawn,
    ) -> None:
        self._config, self.source, self.cache = config, source, cache
        self.inodes = inodes = Inodes(config, source, cache, kernel, log, spawn)
        self.transfers = transfers = Transfers(config, source, cache, spawn)
        locked = LockedFiles(inodes.table.numbers, fast_locks, log)
        self.files = files = Files(inodes, source, cache, transfers, locked, log, spawn)
        self.access = access = Access(config, inodes, files, source, cache.index)
        self.namespace = names = Namespace(config, inodes, files, access, source, cache, spawn)
        small = SmallFiles(config, files, names.dentries, access.passes, transfers.traffic, spawn)
        self.small, self.prefetcher = small, Prefetcher(files, names.dentries, small)
        self._siblings = siblings = Siblings(files, names, small, spawn)
        guesser = Guesser(files, names.scanner, small, self.prefetcher, spawn, config.fills)
        self.cold_opener = ColdOpener(
            files, names.refresher, small, self.prefetcher, guesser, siblings, spawn
        )
        self.locks = Locks(config, locked, files, source, log, spawn)
        self.quirks = quirks = Quirks(files, names, access, self.locks, source)

        self.retry = retry = EstaleRetry(inodes, files, names.dentries, cache.index, source)
        preparer = Preparer(names, retry, siblings, transfers.traffic, cache, source.link)
        self.bulk = BulkFiles(config, files)
        self.opener = Opener(files, access, retry, preparer, quirks)
        self.creator = Creator(files, names, self.opener, self.bulk, quirks)
        self.io, self.ranges = Io(files, quirks, source, spawn), Ranges(files, quirks, source)
        self.attributes = Attributes(inodes, files, access, retry, source)
        self.statfs = Statfs(source, spawn)
        self.open_watch = OpenWatch(config, inodes, files, names.refresher, cache.index, source)

    async def run(self) -> None:
        async with trio.open_nursery() as nursery:
            nursery.start_soon(self.namespace.pin_audit.run)
            nursery.start_soon(self.namespace.prober.run, self._siblings.note_found)
            nursery.start_soon(self.open_watch.run)
            nursery.start_soon(self.small.run)
            nursery.start_soon(self.cold_opener.run)
            if self._config.protect and not self._config.read_only:
                nursery.start_soon(self._prune_kept)
            for tick in itertools.count():
                await ticks.tick(_TICK_SECONDS)
                if self.files.table.by_node or self.files.deferred.by_node:
                    ticks.stir()
                self.files.deferred.tick()
                self.files.closer.tick()
                self._count_fast_lookups()
                if tick % _PRUNE_TICKS == 0:
                    await self.inodes.table.prune()
                if tick % _TIDY_TICKS == 0:
                    self.inodes.paths.tick()
                    self._give_memory_back()

    async def finish_writes(self) -> None:
        """Before an unmount: what was written or fetched stays cached."""
        await self.small.settle()
        link = self.source.link
        for file in self.files.table.all():
            if file.writes.any and not link.problem and not file.lock.is_exclusive:
                await link.unless_away(file.writes.stamp)
                if file.state is not State.WRITING:
                    await file.writes.finish()

    def _count_fast_lookups(self) -> None:
        for number, hits, misses in self.cache.index.take_busy_folders():
            if isinstance(folder := self.inodes.table.nodes.get(number), Directory):
                who = self.files.table.opener_in(folder)
                self.namespace.scan_ahead.note_lookups(folder, who, hits)
                if misses:
                    self.namespace.pin_audit.suspect(folder)

    def _give_memory_back(self) -> None:
        # A full collection also empties Python's free lists, whose strays each hold a megabyte.
        # It takes long with many nodes.
        if self.inodes.table.has_shrunk() or len(self.inodes.table.nodes) < _FEW_NODES:
            gc.collect()
        syscalls.release_memory()

    async def _prune_kept(self) -> None:
        while True:
            with chore("pruning kept files"):
                await self.source.prune_kept(None)
            await trio.sleep(_PRUNE_KEPT_SECONDS)
