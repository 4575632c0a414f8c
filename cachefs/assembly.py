"""The parts of a daemon, put together. daemon.py gives them a life."""

import dataclasses
import os
import resource
import tempfile
from pathlib import Path

import trio

from cachefs.admin.face import Admin
from cachefs.cache.cache import Cache, limits
from cachefs.config import Config
from cachefs.fs.vfs import Vfs
from cachefs.fuse.extras import Extras
from cachefs.fuse.guard import Guard
from cachefs.fuse.operations import Operations
from cachefs.fuse.relink import Relinker
from cachefs.fuse.session import Session
from cachefs.fuse.takeover import Takeover
from cachefs.journal import FdStore
from cachefs.model import Spawn
from cachefs.native.fast_path import FastPath, NativeWholeFiles
from cachefs.native.index import Index, RelayingIndex
from cachefs.native.journal import NativeJournal
from cachefs.source.source import Source

_MAX_DESCRIPTORS = 1 << 20


class Assembly:
    def __init__(self, config: Config, generation: int, fd_store: FdStore, spawn: Spawn) -> None:
        """It blocks. With a `generation` above 0 there is a mount, and the source is not asked."""
        # A quarter of the descriptors is for calls in flight, so that at the limit only opens fail.
        descriptors = _raise_descriptor_limit()
        spare = min(descriptors // 4, 512) + 32
        self.native_descriptors = (descriptors - spare) // 8
        self.journal = journal = NativeJournal(generation, fd_store)
        descriptors -= spare + self.native_descriptors
        self.source = source = Source(config, descriptors, journal, fd_store)
        self.front, native = FastPath(), Index() if config.fast_path else None
        self.index = native or RelayingIndex()
        self.cache = cache = Cache(config, source, self.index, journal, fd_store)
        self.store, self.upkeep, space = cache.store, cache.upkeep, cache.space
        self.records, self.catalog = records, catalog = cache.records, cache.catalog
        self.session = session = Session(config, self.front, native, journal, fd_store)

        below = source, records, catalog, space, session
        self.vfs = vfs = Vfs(config, *below, spawn, NativeWholeFiles() if native else None)
        self.admin = Admin(config, vfs, *below, lambda: session.read_path)
        self.peers = None
        if config.peers:
            from cachefs.peers.node import Peers

            self.peers = Peers(config, vfs, source, records, catalog, space, spawn)
            self.admin.report_on(self.peers)
        self.guard = guard = Guard(config.source_timeout, journal)
        if os.environ.get("CACHEFS_CHECK_INVARIANTS"):
            guard.after_request = vfs.check_invariants
        relinker = Relinker(bytes(config.mountpoint), vfs.places, spawn)
        self.operations = Operations(
            vfs, self.index, guard, relinker, self.front.take_payload, journal, config.shared
        )
        self.extras = Extras(
            session.extras, session.reply, self.front, vfs, guard, session.request_timeout
        )
        self.takeover = Takeover(config, journal, session, vfs, source, self.index)


def rehearse(config: Config) -> None:
    """Raises if this code could not serve a mount. It touches nothing of the running one."""
    if config.cache_dir.exists():
        limits(config, os.statvfs(config.cache_dir))

    async def assemble(folder: Path) -> None:
        (folder / "source").mkdir()
        trial = Config(folder / "source", folder / "mount", folder / "cache")
        trial = dataclasses.replace(trial, fast_path=config.fast_path, ttl=config.ttl)
        await Assembly(trial, 0, FdStore(), lambda task, *args: None).admin.totals()

    with tempfile.TemporaryDirectory(prefix="cachefs-check-") as folder:
        trio.run(assemble, Path(folder))


def _raise_descriptor_limit() -> int:
    hard = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    limit = min(hard, _MAX_DESCRIPTORS) if hard > 0 else _MAX_DESCRIPTORS
    resource.setrlimit(resource.RLIMIT_NOFILE, (limit, hard))
    return limit
