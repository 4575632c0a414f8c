"""The package, put together."""

import trio

from cachefs.cache.cache import Cache
from cachefs.config import Config
from cachefs.inodes.expiry import Expiry
from cachefs.inodes.immutable import Immutable
from cachefs.inodes.invalidator import Invalidator
from cachefs.inodes.kernel import Kernel
from cachefs.inodes.own_changes import OwnChanges
from cachefs.inodes.paths import PathResolver
from cachefs.inodes.patterns import Patterns
from cachefs.inodes.table import InodeTable, NodeLog
from cachefs.model import Spawn
from cachefs.source.source import Source


class Inodes:
    """Owns the inode table, and the parts that say where its nodes are and whether still fresh."""

    def __init__(
        self,
        config: Config,
        source: Source,
        cache: Cache,
        kernel: Kernel,
        log: NodeLog,
        spawn: Spawn,
    ) -> None:
        roots = [bytes(config.mountpoint), *config.source_spellings]
        self.bypass, self.protect = Patterns(config.bypass, roots), Patterns(config.protect, roots)
        immutable = Immutable(Patterns(config.immutable, roots))
        self.kernel, self.own_changes = kernel, OwnChanges()
        self.table = table = InodeTable(source.first_attrs, cache, immutable, self.own_changes, log)
        self.paths = PathResolver(config, table, self.own_changes, source, cache, kernel, spawn)
        self.expiry = Expiry(config, table, immutable, cache.index, source)
        if not log.generation:  # the server has just shown the root
            table.root.vouch(now := trio.current_time(), now)
        self.invalidator = Invalidator(table, self.expiry, self.own_changes, kernel, spawn)
