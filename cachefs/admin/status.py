"""cachefs status."""

import contextlib
import os
from typing import NamedTuple, Protocol

import trio

from cachefs import meters
from cachefs.admin.report import Report
from cachefs.cache.disk import DiskHung
from cachefs.cache.ledger import PINNED
from cachefs.config import Config
from cachefs.journal import Journal
from cachefs.model import relative_to
from cachefs.recovery.continuity import Continuity, Lineage
from cachefs.vfs.vfs import Vfs

# After this long, status makes do with what it last heard from the cache disk.
_PATIENCE_SECONDS = 1.0


class _Stored(NamedTuple):
    files: int = 0
    held: int = 0
    pinned: int = 0  # by a pin, a handle or a mapping


class Group(Protocol):
    def counters(self) -> Report: ...

    def health(self) -> Report: ...


class _Alone:
    def counters(self) -> Report:
        return {"peer_bytes": 0, "served_bytes": 0}

    def health(self) -> Report:
        return {"peers": [], "peer_problem": None}


class Library(Protocol):
    """What jobs have read without the mount."""

    def counters(self) -> Report: ...

    def paths(self) -> dict[str, list[str]]: ...


class Connection(Protocol):
    """To the kernel."""

    @property
    def read_path(self) -> tuple[str, str | None]: ...

    @property
    def problem(self) -> str | None: ...


class Status:
    """Gathers every package's figures, and owns the last count that the cache disk gave."""

    def __init__(
        self,
        config: Config,
        vfs: Vfs,
        group: Group | None,
        mount: Connection,
        journal: Journal,
        lineage: Lineage,
        library: Library,
    ) -> None:
        self._library = library
        self._config, self._vfs, self._group, self._mount = config, vfs, group or _Alone(), mount
        self._records, self._catalog = vfs.cache.records, vfs.cache.catalog
        self._space, self._link, self._stored = vfs.cache.space, vfs.source.link, _Stored()
        self._members = self._space.spread.members if self._space.spread else []
        self.continuity = Continuity(journal, lineage, self._counters)

    async def status(self, is_admin: bool, probe: bool = False) -> Report:
        """An idle mount learns of an outage only if it is told to `probe` the source."""
        if probe:
            await self._link.check()
        report = await self.totals()
        if is_admin:
            config, root = self._config, self._vfs.inodes.paths.key_of(b"")
            pins = (relative_to(pin, root) for pin in sorted(self._catalog.pins.paths))
            report |= {
                "cache_dir": str(config.cache_dir),
                "cache_dirs": list(map(str, config.cache_folders)),
                "settings": config.as_flags(),
                "log_file": config.log_file and str(config.log_file),
                "pins": [os.fsdecode(pin) for pin in pins if pin is not None],
                **self._library.paths(),
            }
            report["outside_paths"] += map(os.fsdecode, self._vfs.namespace.links.leading_out)
        return report

    async def totals(self) -> Report:
        """What any user may see."""
        config, space, link = self._config, self._space, self._link
        self._catalog.save_active()
        entries = (file.copy.entry for file in self._vfs.files.table.all() if file.users)
        in_use = {entry.id for entry in entries if entry}
        with trio.move_on_after(_PATIENCE_SECONDS), contextlib.suppress(DiskHung):
            self._stored = await self._records.call(lambda: self._count(in_use), may_leave=True)
        read_path, reason = self._mount.read_path
        counts = self.continuity.report() | self._library.counters()
        counts["cached_opens"] += counts["preload_opens"]
        counts["cached_open_bytes"] += counts["preload_open_bytes"]
        return {
            "source": str(config.source),
            "mountpoint": str(config.mountpoint),
            "read_path": read_path,
            "read_path_reason": reason,
            "locks": "source" if self._vfs.source.devices.all_locks_reach_a_server() else "local",
            "links_past_cache": self._vfs.namespace.links.past_cache,
            "read_only": config.read_only,
            "shared": config.shared,
            "capacity_bytes": space.quota.capacity,
            "cached_bytes": self._stored.held,
            "used_bytes": space.quota.used,
            "cached_files": self._stored.files,
            "pinned_bytes": self._stored.pinned,
            "open_handles": len(self._vfs.files.handles) + len(self._records.index.open_files()),
            **counts,
            "nodes": len(self._vfs.inodes.table.nodes),
            **self._group.health(),
            "source_problem": link.problem,
            "cache_problem": space.problem,
            "disk_problems": [f"{m.folder}: {m.problem}" for m in self._members if m.problem],
            "cache_is_failing": space.is_failing,
            "errors": meters.errors.report(only_failures=True),
            "job_problem": meters.errors.problem or self._mount.problem,
        }

    def _counters(self) -> Report:
        traffic, space, link = self._vfs.transfers.traffic, self._space, self._link
        native = self._records.index.counters()
        return {
            "hits": traffic.hits + native.hits,
            "hit_bytes": traffic.hit_bytes + native.hit_bytes,
            "misses": traffic.misses + native.misses,
            "miss_bytes": traffic.miss_bytes + native.miss_bytes,
            "passthrough_opens": native.passthrough_opens,
            "cached_opens": traffic.cached_opens + native.cached_opens,
            "cached_open_bytes": traffic.cached_open_bytes + native.cached_open_bytes,
            "cold_opens": traffic.cold_opens,
            "cold_open_bytes": traffic.cold_open_bytes,
            "roomless_reads": traffic.roomless_reads,
            "source_seconds": round(link.busy.seconds, 3),
            "source_bytes": link.bytes_read,
            "written_bytes": link.bytes_written,
            **self._group.counters(),
            "evictions": space.evictor.evictions,
            "own_errors": meters.errors.own,
        }

    # This blocks, and needs the lock of `Records`.

    def _count(self, in_use: set[int]) -> _Stored:
        records = self._records
        files, _, held, pinned = records.ledger.totals()
        unlisted = sum(row.charge for row in records.unlisted.values())
        in_use = in_use.union(records.index.open_files(), records.mapped_files())
        for file in in_use.union(list(records.claimed)):
            row, entry = records.ledger.by_id(file), records.claimed.get(file)
            size = row.held if row else 0
            if entry and entry.exists and not row:
                size = entry.held()
                files, held = files + 1, held + size
            if file in in_use and not (row and row.priority == PINNED):
                pinned += size
        return _Stored(files, held + unlisted, pinned + unlisted)
