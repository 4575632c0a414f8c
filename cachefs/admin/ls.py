"""cachefs ls: how much of each file is cached, and what keeps it there."""

import contextlib
import functools
import itertools
import os
import stat
from typing import NamedTuple

import trio

from cachefs.admin.report import Report
from cachefs.cache.entry import stored_attrs
from cachefs.errors import about
from cachefs.inodes.node import Directory, Node
from cachefs.model import Attrs, Caller, Who
from cachefs.vfs.vfs import Vfs

_TYPES = {stat.S_IFREG: "file", stat.S_IFDIR: "folder", stat.S_IFLNK: "link"}


class _Listed(NamedTuple):
    path: bytes
    key: bytes
    attrs: Attrs
    in_memory: tuple[int, bool] | None  # its entry's bytes, and whether it is open


class Lister:
    """Lists with its caller's own rights."""

    def __init__(self, vfs: Vfs) -> None:
        self._table, self._paths, self._files = vfs.inodes.table, vfs.inodes.paths, vfs.files
        self._namespace, self._records = vfs.namespace, vfs.cache.records
        self._catalog = vfs.cache.catalog

    async def ls(self, path: bytes, who: Who, is_admin: bool) -> list[Report]:
        with about(path):
            node = await self._namespace.links.resolve(path, who)
            if not isinstance(node, Directory):
                listed = [self._note(node, self._table.path(node))]
            else:
                with self._table.holding(node):
                    listed = await self._list(node, who)
            self._catalog.save_active()
            entries = []
            for start in range(0, len(listed), 256):
                describe = functools.partial(self._describe, listed[start : start + 256], is_admin)
                entries += await self._records.call(describe)
        return sorted(entries, key=lambda entry: entry["path"])

    async def _list(self, folder: Directory, who: Who) -> list[_Listed]:
        listing, listed, offset = await self._namespace.listings.open(folder, Caller(who)), [], 0
        while batch := list(
            itertools.islice(await self._namespace.listings.entries(listing, offset, False), 256)
        ):
            offset = batch[-1][0]
            for _, name, found in batch:
                node = found if isinstance(found, Node) else None
                if not node:
                    with contextlib.suppress(PermissionError):
                        node = await self._namespace.lookups.lookup(folder, name, Caller(who))
                elif who:
                    # Listing a folder is no right to what is in it.
                    await self._namespace.lookups.lookup(folder, name, Caller(who))
                if node and node.parent:
                    listed.append(self._note(node, self._table.path(folder, name)))
            await trio.lowlevel.checkpoint()
        return listed

    def _note(self, node: Node, path: bytes) -> _Listed:
        file, in_memory = self._files.get(node), None
        if file and (entry := file.cached):
            in_memory = entry.held(), bool(file.users or file.handles.native())
        return _Listed(path, self._paths.key(node), node.attrs, in_memory)

    # This blocks, and needs the lock of `Records`.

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
