"""The parts of a daemon, put together. daemon.py gives them a life."""

import dataclasses
import os
import resource
import tempfile
from pathlib import Path

import trio

from cachefs.admin.face import Admin
from cachefs.cache import budget
from cachefs.cache.catalog import Catalog
from cachefs.cache.grants import Grants
from cachefs.cache.records import Records
from cachefs.cache.shares import Shares
from cachefs.cache.space import Space
from cachefs.cache.upkeep import Upkeep
from cachefs.config import MIN_CACHE_BYTES, Config
from cachefs.errors import UserError
from cachefs.fastpath.journal import NativeJournal
from cachefs.fastpath.native import Front, NativeGrants, NativeWholeFiles, list_folder, start_closer
from cachefs.file.node import Spawn
from cachefs.fs.vfs import Vfs
from cachefs.fuse.extras import Extras
from cachefs.fuse.guard import Guard
from cachefs.fuse.operations import Operations
from cachefs.fuse.relink import Relinker
from cachefs.fuse.session import Session
from cachefs.fuse.takeover import Takeover
from cachefs.journal import Custody, Journal
from cachefs.origin import scans
from cachefs.origin.clocks import Clocks
from cachefs.origin.closer import Closer
from cachefs.origin.descriptors import Descriptors
from cachefs.origin.link import Link
from cachefs.origin.paths import Paths
from cachefs.origin.protected import Protector
from cachefs.origin.source import Source
from cachefs.storage.disk import Disk
from cachefs.storage.ledger import Ledger
from cachefs.storage.owners import Owners
from cachefs.storage.store import Store

_MAX_ANCHORS = 4096
_MAX_DESCRIPTORS = 1 << 20


class Assembly:
    def __init__(self, config: Config, generation: int, custody: Custody, spawn: Spawn) -> None:
        """It blocks. With a `generation` above 0 there is a mount, and the source is not asked."""
        # A quarter of the descriptors is for calls in flight, so that at the limit only opens fail.
        descriptors = _raise_descriptor_limit()
        spare = min(descriptors // 4, 512) + 32
        self.native_descriptors = (descriptors - spare) // 8
        self.journal = journal = NativeJournal(generation, custody)
        descriptors -= spare + self.native_descriptors
        self.source = source = open_source(config, descriptors, journal, custody)
        self.front, native = Front(), NativeGrants() if config.fast_path else None
        self.grants = native or Grants()
        self.store = Store(config.cache_dir, custody, self.grants.note_changing)
        self.records = records = Records(
            self.store, Disk(self.grants), self.grants, source.devices.same_version, journal
        )
        self.catalog = catalog = Catalog(records)
        if not generation:
            _refuse_bare_mountpoint(source, records.ledger)
        space = Space(catalog, records, *_limits(config, self.store.space()))
        space.sharing = budget.for_mount(config, catalog, records, space)
        if config.shared:
            records.owners = Owners(records.ledger)
            if config.user_share != Config.user_share:
                space.evictor.shares = Shares(
                    records, records.owners, lambda: config.user_share.of(space.limit)
                )
        self.upkeep = Upkeep(catalog, records, space)
        self.session = session = Session(config, self.front, native, journal, custody)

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
            vfs, self.grants, guard, relinker, self.front.take_payload, journal, config.shared
        )
        self.extras = Extras(
            session.extras, session.reply, self.front, vfs, guard, session.request_timeout
        )
        self.takeover = Takeover(config, journal, session, vfs, source, self.grants)


def rehearse(config: Config) -> None:
    """Raises if this code could not serve a mount. It touches nothing of the running one."""
    if config.cache_dir.exists():
        _limits(config, os.statvfs(config.cache_dir))

    async def assemble(folder: Path) -> None:
        (folder / "source").mkdir()
        trial = Config(folder / "source", folder / "mount", folder / "cache")
        trial = dataclasses.replace(trial, fast_path=config.fast_path, ttl=config.ttl)
        await Assembly(trial, 0, Custody(), lambda task, *args: None).admin.totals()

    with tempfile.TemporaryDirectory(prefix="cachefs-check-") as folder:
        trio.run(assemble, Path(folder))


def open_source(
    config: Config,
    descriptors: int,
    journal: Journal = Journal(),  # noqa: B008
    custody: Custody = Custody(),  # noqa: B008
) -> Source:
    anchors = min(_MAX_ANCHORS, descriptors // 16)
    paths = Paths(bytes(config.source), anchors, journal, custody)
    return Source(
        paths,
        Link(paths, config.bandwidth, config.source_timeout),
        Descriptors(descriptors - anchors, journal, custody),
        Protector(paths, config.protect_count, config.protect_age),
        Clocks(journal),
        Closer(start_closer, custody),
        list_folder if config.fast_path else scans.list_unexamined,
    )


def _limits(config: Config, disk: os.statvfs_result) -> tuple[int, int]:
    """The cache's capacity, and the room to leave free."""
    disk_bytes = disk.f_blocks * disk.f_frsize
    if (capacity := config.cache_size.of(disk_bytes)) < MIN_CACHE_BYTES:
        raise UserError("--cache-size must come to at least 1M")
    return capacity, config.min_free.of(disk_bytes)


def _raise_descriptor_limit() -> int:
    hard = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    limit = min(hard, _MAX_DESCRIPTORS) if hard > 0 else _MAX_DESCRIPTORS
    resource.setrlimit(resource.RLIMIT_NOFILE, (limit, hard))
    return limit


def _refuse_bare_mountpoint(source: Source, ledger: Ledger) -> None:
    """An empty folder where a file system used to be is a NAS that is not mounted."""
    if not source.mount:
        return
    place, before = source.mount.path, ledger.note(source.path)
    lost_mount = before is not None and len(before) > len(place)
    if lost_mount and next(ledger.under(source.path), None) and not os.listdir(source.path):
        raise UserError(
            f"the source {os.fsdecode(source.path)} is empty, and nothing is mounted on "
            f"{os.fsdecode(before or b'')} any more; mount it first, or use another --cache-dir"
        )
    ledger.set_note(source.path, place)
