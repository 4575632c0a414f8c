"""The parts of a daemon, put together. daemon.py gives them a life."""

import dataclasses
import resource
import tempfile
from pathlib import Path

import trio

from cachefs.admin.admin import Admin
from cachefs.cache.cache import Cache, check_limits
from cachefs.config import Config
from cachefs.fuse.fuse import Fuse
from cachefs.fuse.session import Session
from cachefs.journal import FdStore
from cachefs.model import Spawn
from cachefs.native.index import Index, RelayingIndex
from cachefs.native.journal import NativeJournal
from cachefs.preload.lender import Lender
from cachefs.recovery.checkpoint import Checkpoint
from cachefs.recovery.continuity import Lineage
from cachefs.recovery.recovery import Recovery
from cachefs.source.source import Source
from cachefs.vfs.vfs import Vfs

_MAX_DESCRIPTORS = 1 << 20


class Assembly:
    """Owns one object of each package. Each is given only those that were made before it."""

    def __init__(self, config: Config, lineage: Lineage, fd_store: FdStore, spawn: Spawn) -> None:
        """It blocks. After the first generation there is a mount, and the source is not asked."""
        # A quarter of the descriptors is for calls in flight, so that at the limit only opens fail.
        descriptors = _raise_descriptor_limit()
        descriptors -= min(descriptors // 4, 512) + 32
        self.native_descriptors = descriptors // 8
        journal = NativeJournal(lineage.generation, fd_store)
        self.source = Source(config, descriptors - self.native_descriptors, journal, fd_store)
        index = Index() if config.fast_path else RelayingIndex()
        outbound = None
        if config.peers:
            from cachefs.peers.outbound import Outbound  # its import would slow every other mount

            outbound = Outbound(config, self.source, spawn)
        group = outbound.origin if outbound else None
        self.cache = Cache(config, self.source, index, journal, fd_store, group)
        self.session = session = Session(config, index, journal, fd_store, spawn)
        log = Checkpoint(journal)
        self.vfs = vfs = Vfs(
            config, self.source, self.cache, session, session.fast_path, log, spawn
        )
        self.recovery = Recovery(config, vfs, journal, session)
        self.fuse = Fuse(config, session, vfs, self.recovery, journal, spawn)
        self.peers = None
        if outbound:
            from cachefs.peers.node import Peers

            self.peers = Peers(config, vfs, outbound, spawn)
        self.lender = Lender(config, vfs, fd_store, spawn)
        self.admin = Admin(config, vfs, self.peers, session, journal, lineage, self.lender)


def rehearse(config: Config) -> None:
    """Raises if this code could not serve a mount. It touches nothing of the running one."""
    check_limits(config)

    async def assemble(folder: Path) -> None:
        (folder / "source").mkdir()
        trial = Config(folder / "source", folder / "mount", folder / "cache")
        trial = dataclasses.replace(trial, fast_path=config.fast_path, ttl=config.ttl)
        await Assembly(trial, Lineage(), FdStore(), lambda task, *args: None).admin.totals()

    with tempfile.TemporaryDirectory(prefix="cachefs-check-") as folder:
        trio.run(assemble, Path(folder))


def _raise_descriptor_limit() -> int:
    hard = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    limit = min(hard, _MAX_DESCRIPTORS) if hard > 0 else _MAX_DESCRIPTORS
    resource.setrlimit(resource.RLIMIT_NOFILE, (limit, hard))
    return limit
