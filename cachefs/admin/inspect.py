"""The commands that only look: status and ls."""

import contextlib
import functools
import itertools
import os
import stat
from collections.abc import Callable
from typing import NamedTuple, Protocol

import trio

from cachefs import meters
from cachefs.admin.continuity import Continuity
from cachefs.admin.report import Report
from cachefs.cache.catalog import Catalog
from cachefs.cache.disk import DiskHung
from cachefs.cache.entry import stored_attrs
from cachefs.cache.ledger import PINNED
from cachefs.cache.records import Records
from cachefs.cache.space import Space
from cachefs.config import Config
from cachefs.errors import about
from cachefs.file.handles import Handles
from cachefs.file.node import Directory, Node
from cachefs.file.open_file import OpenFiles
from cachefs.file.traffic import Traffic
from cachefs.fs.links import Links
from cachefs.fs.listing import Listings
from cachefs.fs.metadata import Metadata
from cachefs.fs.nodes import Tree
from cachefs.fs.places import Places
from cachefs.model import Attrs, Caller, Who, relative_to
from cachefs.source.devices import Devices
from cachefs.source.link import Link

_TYPES = {stat.S_IFREG: "file", stat.S_IFDIR: "folder", stat.S_IFLNK: "link"}
# After this long, status makes do with what it last heard from the cache disk.
_PATIENCE_SECONDS = 1.0


class _Stored(NamedTuple):
    files: int = 0
    held: int = 0
    pinned: int = 0  # by a pin, a handle or a mapping


class _Listed(NamedTuple):
    path: bytes
    key: bytes
    attrs: Attrs
    in_memory: tuple[int, bool] | None  # its entry's bytes, and whether it is open


class Group(Protocol):
    def counters(self) -> Report: ...

    def health(self) -> Report: ...


class _Alone:
    def counters(self) -> Report:
        return {"peer_bytes": 0, "served_bytes": 0}

    def health(self) -> Report:
        return {"peers": [], "peer_problem": None}


class Inspector:
    def __init__(
        self,
        config: Config,
        tree: Tree,
        places: Places,
        links: Links,
        listings: Listings,
        metadata: Metadata,
        files: OpenFiles,
        handles: Handles,
        traffic: Traffic,
        records: Records,
        catalog: Catalog,
        space: Space,
        link: Link,
        devices: Devices,
        read_path: Callable[[], tuple[str, str | None]],
    ) -> None:
        self._config, self._tree, self._places, self._links = config, tree, places, links
        self._listings, self._metadata, self._files = listings, metadata, files
        self._handles, self._traffic, self._records = handles, traffic, records
        self._catalog, self._space, self._link, self._read_path = catalog, space, link, read_path
        self._devices, self._stored = devices, _Stored()
        self._group: Group = _Alone()
        self.continuity = Continuity(records.journal, self._counters)

    def report_on(self, group: Group) -> None:
        self._group = group

    async def status(self, is_admin: bool, probe: bool = False) -> Report:
        """An idle mount learns of an outage only if it is told to `probe` the source."""
        if probe:
            await self._link.check()
        report = await self.totals()
        if is_admin:
            config, root = self._config, self._places.key_of(b"")
            pins = (relative_to(pin, root) for pin in sorted(self._catalog.pins.paths))
            report |= {
                "cache_dir": str(config.cache_dir),
                "log_file": config.log_file and str(config.log_file),
                "pins": [os.fsdecode(pin) for pin in pins if pin is not None],
            }
        return report

    async def totals(self) -> Report:
        """What any user may see."""
        config, space, link = self._config, self._space, self._link
        self._catalog.save_active()
        in_use = {file.entry.id for file in self._files.all() if file.users and file.entry}
        with trio.move_on_after(_PATIENCE_SECONDS), contextlib.suppress(DiskHung):
            self._stored = await self._records.call(lambda: self._count(in_use), may_leave=True)
        read_path, reason = self._read_path()
        return {
            "source": str(config.source),
            "mountpoint": str(config.mountpoint),
            "read_path": read_path,
            "read_path_reason": reason,
            "locks": "source" if self._devices.all_locks_reach_a_server() else "local",
            "links_past_cache": self._links.past_cache,
            "read_only": config.read_only,
            "shared": config.shared,
            "capacity_bytes": space.capacity,
            "cached_bytes": self._stored.held,
            "used_bytes": space.used,
            "cached_files": self._stored.files,
            "pinned_bytes": self._stored.pinned,
            "open_handles": len(self._handles) + len(self._records.index.open_files()),
            **self.continuity.report(),
            "nodes": len(self._tree.nodes),
            **self._group.health(),
            "source_problem": link.problem,
            "cache_problem": space.problem,
            "cache_is_failing": space.is_failing,
            "errors": meters.errors.report(only_failures=True),
            "job_problem": meters.errors.problem,
        }

    def _counters(self) -> Report:
        traffic, space, link = self._traffic, self._space, self._link
        native = self._records.index.counters()
        return {
            "hits": traffic.hits + native.hits,
            "hit_bytes": traffic.hit_bytes + native.hit_bytes,
            "misses": traffic.misses + native.misses,
            "miss_bytes": traffic.miss_bytes + native.miss_bytes,
            "passthrough_opens": native.passthrough_opens,
            "cached_opens": traffic.cached_opens + native.cached_opens,
            "cached_open_bytes": traffic.cached_open_bytes + native.cached_open_bytes,
            "roomless_reads": traffic.roomless_reads,
            "source_seconds": round(link.busy.seconds, 3),
            "source_bytes": link.bytes_read,
            "written_bytes": link.bytes_written,
            **self._group.counters(),
            "evictions": space.evictor.evictions,
            "own_errors": meters.errors.own,
        }

    async def ls(self, path: bytes, who: Who, is_admin: bool) -> list[Report]:
        with about(path):
            node = await self._links.resolve(path, who)
            if not isinstance(node, Directory):
                listed = [self._note(node, self._places.path(node))]
            else:
                with self._tree.holding(node):
                    listed = await self._list(node, who)
            self._catalog.save_active()
            entries = []
            for start in range(0, len(listed), 256):
                describe = functools.partial(self._describe, listed[start : start + 256], is_admin)
                entries += await self._records.call(describe)
        return sorted(entries, key=lambda entry: entry["path"])

    async def _list(self, folder: Directory, who: Who) -> list[_Listed]:
        listing, listed, offset = await self._listings.open(folder, Caller(who)), [], 0
        while batch := list(
            itertools.islice(await self._listings.entries(listing, offset, False), 256)
        ):
            offset = batch[-1][0]
            for _, name, found in batch:
                node = found if isinstance(found, Node) else None
                if not node:
                    with contextlib.suppress(PermissionError):
                        node = await self._metadata.lookup(folder, name, Caller(who))
                elif who:
                    # Listing a folder is no right to what is in it.
                    await self._metadata.lookup(folder, name, Caller(who))
                if node and node.parent:
                    listed.append(self._note(node, self._places.path(folder, name)))
            await trio.lowlevel.checkpoint()
        return listed

    def _note(self, node: Node, path: bytes) -> _Listed:
        file, in_memory = self._files.get(node), None
        if file and (entry := file.cached):
            in_memory = entry.held(), bool(file.users or self._files.native_opens(file))
        return _Listed(path, self._places.key(node), node.attrs, in_memory)

    # All that follows blocks, and needs the lock of `Records`.

    def _describe(self, listed: list[_Listed], is_admin: bool) -> list[Report]:
        records, reports = self._records, []
        open_files = set(records.index.open_files())
        for path, key, attrs, in_memory in listed:
            cached, use = 0, None
            if stat.S_ISDIR(attrs.mode):
                cached = records.ledger.held_under(key) if key else 0
            elif in_memory:
                cached, use = in_memory[0], "open" if in_memory[1] else None
            elif (row := records.ledger.by_path(key)) and (found := stored_attrs(row)):
                cached = row.held if records.same_version(found, attrs) else 0
                is_open = row.id in open_files
                use = "open" if is_open else "mapped" if records.may_be_mapped(row) else None
            # Which files other users have open is not everybody's business.
            reasons = "pin" if records.pins.covering(key) else None, use if is_admin else None
            reports.append(
                {
                    "path": os.fsdecode(path),
                    "type": _TYPES.get(stat.S_IFMT(attrs.mode), "other"),
                    "size": attrs.size,
                    "cached_bytes": cached,
                    "pinned_by": list(filter(None, reasons)),
                }
            )
        return reports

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
