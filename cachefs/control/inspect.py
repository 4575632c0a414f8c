"""The commands that only look: status and ls."""

import itertools
import os
import stat
from collections.abc import Callable

import trio

from cachefs.cache.catalog import stored_attrs
from cachefs.control.protocol import Message
from cachefs.control.request import Request, about
from cachefs.fs.nodes import Directory, Node
from cachefs.fs.vfs import Vfs
from cachefs.model import Who, relative_to
from cachefs.storage.ledger import PINNED

_TYPES = {stat.S_IFREG: "file", stat.S_IFDIR: "folder", stat.S_IFLNK: "link"}


class Inspector:
    def __init__(self, vfs: Vfs, read_path: Callable[[], tuple[str, str | None]]) -> None:
        self._vfs, self._read_path = vfs, read_path
        self._context, self._catalog = vfs.context, vfs.context.catalog

    async def status(self, request: Request) -> Message:
        report = self.totals()
        if request.is_admin:
            config, root = self._vfs.config, self._context.key(b"")
            pins = (relative_to(pin, root) for pin in sorted(self._catalog.pins.paths))
            report |= {
                "cache_dir": str(config.cache_dir),
                "log_file": config.log_file and str(config.log_file),
                "pins": [os.fsdecode(pin) for pin in pins if pin is not None],
            }
        return report

    def totals(self) -> Message:
        """What any user may see."""
        config, context, catalog = self._vfs.config, self._context, self._catalog
        catalog.save_active()
        totals, native, traffic = (
            catalog.ledger.totals(),
            catalog.leases.counters(),
            context.traffic,
        )
        active = [entry for entry in catalog.active.values() if entry.exists]
        unsaved = sum(entry.held() - (entry.row.held if entry.row else 0) for entry in active)
        doomed, opens = sum(catalog.doomed.values()), catalog.leases.open_files()
        read_path, reason = self._read_path()
        return {
            "source": str(config.source),
            "mountpoint": str(config.mountpoint),
            "pid": os.getpid(),
            "read_path": read_path,
            "read_path_reason": reason,
            "read_only": config.read_only,
            "shared": config.shared,
            "capacity_bytes": context.space.capacity,
            "cached_bytes": totals.held + unsaved + doomed,
            "used_bytes": context.space.used,
            "cached_files": totals.files + sum(not entry.row for entry in active),
            "pinned_bytes": totals.pinned + doomed + self._bytes_in_use(opens),
            "open_handles": len(self._vfs.handles) + len(opens),
            "hits": traffic.hits + native.hits,
            "hit_bytes": traffic.hit_bytes + native.hit_bytes,
            "misses": traffic.misses + native.misses,
            "miss_bytes": traffic.miss_bytes + native.miss_bytes,
            "passthrough_opens": native.passthrough_opens,
            "source_bytes": context.source.bytes_read,
            "written_bytes": context.source.bytes_written,
            "evictions": context.space.evictions,
            "nodes": len(self._vfs.tree.nodes),
            "source_problem": context.source.problem,
            "cache_problem": context.space.problem,
        }

    async def ls(self, request: Request) -> list[Message]:
        with about(request.path):
            node = await self._vfs.links.resolve(request.path, request.who)
            if not isinstance(node, Directory):
                return [self._describe(node, self._open_natively(), request.is_admin)]
            with self._vfs.tree.holding(node):
                return await self._list(node, request.who, request.is_admin)

    async def _list(self, folder: Directory, who: Who, is_admin: bool) -> list[Message]:
        listing = await self._vfs.listings.open(folder, who)
        self._catalog.save_active()
        entries, offset, open_files = [], 0, self._open_natively()
        while batch := list(itertools.islice(await listing.entries(offset, False), 256)):
            offset = batch[-1][0]
            for _, name, node in batch:
                if who and node.parent:
                    # Listing a folder is no right to what is in it.
                    await self._vfs.metadata.lookup(folder, name, who)
                if node.parent:
                    entries.append(self._describe(node, open_files, is_admin, (folder, name)))
                else:
                    self._vfs.tree.forget(node, 0)
            await trio.lowlevel.checkpoint()
        return sorted(entries, key=lambda entry: entry["path"])

    def _open_natively(self) -> set[int]:
        return set(self._catalog.leases.open_files())

    def _describe(
        self,
        node: Node,
        open_files: set[int],
        is_admin: bool,
        at: tuple[Directory, bytes] | None = None,
    ) -> Message:
        catalog, attrs = self._catalog, node.attrs
        path = self._vfs.tree.path(*at) if at else self._vfs.tree.path(node)
        key, cached = self._context.key(self._vfs.tree.path(node)), 0
        reasons = ["pin"] if catalog.pins.covering(key) else []
        if isinstance(node, Directory):
            cached = catalog.ledger.held_under(key)
        elif entry := catalog.find(key):
            cached = entry.held()
            reasons += ["open"] * (entry.is_open or entry.id in open_files)
        elif (row := catalog.ledger.by_path(key)) and (found := stored_attrs(row)):
            cached = row.held if self._context.source.tree.same_version(found, attrs) else 0
            if row.id in open_files:
                reasons.append("open")
            elif catalog.may_be_mapped(row.id, row.size):
                reasons.append("mapped")
        return {
            "path": os.fsdecode(path),
            "type": _TYPES.get(stat.S_IFMT(attrs.mode), "other"),
            "size": attrs.size,
            "cached_bytes": cached,
            # Which files other users have open is not everybody's business.
            "pinned_by": reasons if is_admin else [reason for reason in reasons if reason == "pin"],
        }

    def _bytes_in_use(self, open_natively: list[int]) -> int:
        """The bytes of open and mapped files, less those that a pin already counts."""
        catalog = self._catalog
        open_here = (entry.id for entry in catalog.active.values() if entry.is_open)
        total = 0
        for file in {*open_natively, *open_here, *catalog.mapped_files()}:
            if entry := catalog.active.get(file):
                total += 0 if entry.row and entry.standing == PINNED else entry.held()
            elif (row := catalog.ledger.by_id(file)) and row.standing != PINNED:
                total += row.held
        return total
