"""The cache, put together."""

import functools
import os

from cachefs.cache.budget import Budget
from cachefs.cache.catalog import Catalog
from cachefs.cache.disk import Disk
from cachefs.cache.evictor import Evictor
from cachefs.cache.ledger import Ledger
from cachefs.cache.quota import Quota
from cachefs.cache.records import Records
from cachefs.cache.replicas import Replicas, owns
from cachefs.cache.roster import Note, Roster
from cachefs.cache.shares import Shares
from cachefs.cache.sharing import Sharing
from cachefs.cache.space import Space
from cachefs.cache.spread import Spread
from cachefs.cache.store import Store
from cachefs.cache.sweep import Sweep
from cachefs.cache.upkeep import Upkeep
from cachefs.config import MIN_CACHE_BYTES, Config
from cachefs.errors import UserError
from cachefs.journal import FdStore, Journal
from cachefs.native.index import Index
from cachefs.source.group import Group
from cachefs.source.source import Source


class Cache:
    """Owns the cache folder: its files, their database, and the room that they take."""

    def __init__(
        self,
        config: Config,
        source: Source,
        index: Index,
        journal: Journal,
        fd_store: FdStore,
        group: Group | None = None,
    ) -> None:
        """It blocks. Unless an earlier daemon had the mount, it may ask the source."""
        self.index, self.group = index, group
        self.store = store = _open(config, fd_store, bool(journal.generation))
        self.disk = Disk(index, store.has_hung_disk if isinstance(store, Spread) else bool)
        index.use_folder(store.data)
        self.records = records = Records(
            store, self.disk, index, source.devices.same_version, journal, config.shared
        )
        self.catalog = catalog = Catalog(records)
        if not journal.generation:
            _refuse_bare_mountpoint(source, records.ledger)
        sweep = Sweep(records)
        quota = Quota(catalog, records, sweep, *_limits(config, store.space()), len(config.peers))
        shares = None
        if records.owners and config.user_share != Config.user_share:
            shares = Shares(records, records.owners, quota, config.user_share)
        evictor = Evictor(records, catalog.clock, shares, functools.partial(owns, source, group))
        self.space = Space(catalog, records, quota, evictor, _sharing(config, records, quota))
        self.replicas = Replicas(source, group, catalog, self.space)
        self.upkeep = Upkeep(catalog, records, self.space, sweep)


def _open(config: Config, fd_store: FdStore, is_takeover: bool) -> Store:
    if disks := config.cache_disks:
        return Spread(config.cache_dir, disks, config.min_free, fd_store, is_takeover)
    return Store(config.cache_dir, fd_store)


def _sharing(config: Config, records: Records, quota: Quota) -> Sharing:
    roster = Roster(config.roster) if config.roster else None
    note = Note(str(config.cache_dir), str(config.source), str(config.mountpoint), config.budget)
    if roster and config.budget:
        return Budget(records, quota, roster, note)
    return Sharing(records, quota, roster, note)


def check_limits(config: Config) -> None:
    """Raises UserError if a cache could not have them. It does not open the cache."""
    if not config.cache_disks and config.cache_dir.exists():
        _limits(config, os.statvfs(config.cache_dir))


def _limits(config: Config, disk: os.statvfs_result) -> tuple[int, int]:
    """The cache's capacity, and the room to leave free. Several disks each see to their own."""
    disk_bytes = disk.f_blocks * disk.f_frsize
    if (capacity := config.cache_size.of(disk_bytes)) < MIN_CACHE_BYTES:
        raise UserError("--cache-size must come to at least 1M")
    return capacity, 0 if config.cache_disks else config.min_free.of(disk_bytes)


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
