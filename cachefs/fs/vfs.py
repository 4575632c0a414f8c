"""The file system, put together. It runs with or without a mount."""

import contextlib
import gc
import itertools

import trio

from cachefs.cache.batch import WholeFiles
from cachefs.cache.context import Context
from cachefs.config import Config
from cachefs.fs.answers import Answers
from cachefs.fs.attributes import Attributes
from cachefs.fs.handles import Handles
from cachefs.fs.kernel import Kernel
from cachefs.fs.links import Links
from cachefs.fs.listing import Listings
from cachefs.fs.metadata import Metadata
from cachefs.fs.names import Names
from cachefs.fs.nodes import Directory, Node, Tree
from cachefs.fs.open_files import OpenFiles
from cachefs.fs.opening import Opener
from cachefs.fs.patterns import Patterns
from cachefs.fs.prefetch import Prefetcher
from cachefs.fs.rights import Rights
from cachefs.storage.kept import Keeper
from cachefs.system import syscalls

_TICK_SECONDS = 0.25
_TIDY_TICKS = 20
_FEW_NODES = 4096
_UNCLAIMED_SECONDS = 20.0
_PRUNE_KEPT_SECONDS = 3600.0


class Vfs:
    def __init__(
        self,
        config: Config,
        context: Context,
        kernel: Kernel,
        whole_files: WholeFiles | None = None,
    ) -> None:
        self.config, self.context, self.kernel = config, context, kernel
        source, roots = context.source, [bytes(config.mountpoint), *config.source_spellings]
        self.tree = Tree(source.tree.stat(b""), context.catalog.leases, self._dropped)
        self.files = OpenFiles(context, self.tree, kernel, native_opens=not config.shared)
        answers = Answers(source, config.ttl, config.source_timeout)
        bypass, protect = Patterns(config.bypass, roots), Patterns(config.protect, roots)
        self.metadata = Metadata(self.files, answers, bypass, config.ttl, config.shared)
        self.rights = Rights(self.metadata)
        self.listings = Listings(self.metadata, self.rights)
        self.prefetcher = Prefetcher(self.metadata, self.listings, whole_files)
        self.handles = Handles(self.metadata)
        self.opener = Opener(self.metadata, self.handles, self.prefetcher, self.rights)
        self.attributes = Attributes(self.metadata, self.handles, self.opener)
        self.keeper = Keeper(source.tree, config.protect_count, config.protect_age)
        self.names = Names(self.metadata, self.handles, self.opener, protect, self.keeper)
        self.links = Links(self.metadata, config)

    async def run(self) -> None:
        """The chores that no request asks for."""
        if self.config.protect and not self.config.read_only:
            self.context.nursery.start_soon(self._prune_kept)
        for tick in itertools.count():
            await trio.sleep(_TICK_SECONDS)
            self.files.tick()
            for number, lookups in self.context.catalog.leases.take_busy_folders():
                if isinstance(folder := self.tree.nodes.get(number), Directory):
                    self.listings.note_lookups(folder, None, lookups)
            if tick % 4 == 0:
                await self._drop_unclaimed()
            if tick % _TIDY_TICKS == 0:
                self._give_memory_back()

    async def finish_writes(self) -> None:
        """Before an unmount: what was written stays cached."""
        for file in self.files.all():
            content = file.content
            if not content.changes or self.context.source.problem or content.gate.changing:
                continue
            await self.metadata.answers.briefly(file.writing.stamp)
            if not content.unstamped:
                await file.writing.finish()

    async def _drop_unclaimed(self) -> None:
        tree = self.tree
        tree.expire_touches()
        cutoff = trio.current_time() - _UNCLAIMED_SECONDS
        for folder in [folder for folder, used in tree.unclaimed.items() if used < cutoff]:
            for _ in tree.prune(folder):
                await trio.lowlevel.checkpoint()
            await trio.lowlevel.checkpoint()

    def _give_memory_back(self) -> None:
        # A full collection also empties Python's free lists, whose strays each hold a megabyte.
        # It takes long with many nodes.
        if self.tree.compact() or len(self.tree.nodes) < _FEW_NODES:
            gc.collect()
        syscalls.release_memory()

    async def _prune_kept(self) -> None:
        while True:
            with contextlib.suppress(OSError):
                await self.context.source.ask(None, self.keeper.prune_all, b"")
            await trio.sleep(_PRUNE_KEPT_SECONDS)

    def _dropped(self, node: Node) -> None:
        catalog = self.context.catalog
        if (file := catalog.leases.state(node.id).file) and (when := catalog.leases.take_use(file)):
            catalog.note_past_uses({file: when})
        catalog.leases.forget(node.id)
        self.metadata.live.dropped(node)
        self.prefetcher.dropped(node)
