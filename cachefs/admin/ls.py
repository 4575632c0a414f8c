"""cachefs ls: how much of each file is cached, and what keeps it there.

A folder is read from the source and reported a page at a time. Its files get no nodes, so a
million of them take no more memory than their names.
"""

import functools
import os
import stat
from collections.abc import AsyncIterator, Awaitable, Callable
from typing import NamedTuple

from cachefs.admin.report import MAX_LISTED, Report
from cachefs.cache.entry import stored_attrs
from cachefs.cache.store import file_name
from cachefs.errors import about
from cachefs.inodes.node import Directory, Node
from cachefs.model import Attrs, Page, Who, is_examined, join
from cachefs.source.scans import Cursor
from cachefs.vfs.vfs import Vfs

_TYPES = {stat.S_IFREG: "file", stat.S_IFDIR: "folder", stat.S_IFLNK: "link"}
_FILES_A_PAGE = 512


class _Listed(NamedTuple):
    path: bytes
    key: bytes
    attrs: Attrs
    in_memory: tuple[int, bool] | None = None  # its entry's bytes, and whether it is open


class Lister:
    """Lists with its caller's own rights."""

    def __init__(self, vfs: Vfs) -> None:
        self._table, self._paths, self._files = vfs.inodes.table, vfs.inodes.paths, vfs.files
        self._links, self._source = vfs.namespace.links, vfs.source
        self._records, self._catalog = vfs.cache.records, vfs.cache.catalog

    async def ls(
        self, path: bytes, who: Who, is_admin: bool, send: Callable[[list[Report]], Awaitable[None]]
    ) -> list[Report]:
        """It sends a folder's entries in no order, and returns that of any other file."""
        records = self._records
        self._catalog.save_active()
        # Which files other users have open is not everybody's business.
        uses = await records.call(self._uses) if is_admin else None
        with about(path):
            node = await self._links.resolve(path, who)
            if not isinstance(node, Directory):
                listed = [self._of_node(node, self._table.path(node), node.attrs)]
                return await records.call(functools.partial(self._describe, listed, uses))
            with self._table.holding(node):
                async for page in self._pages(node, who):
                    for start in range(0, len(page), _FILES_A_PAGE):
                        listed = self._of_page(node, page[start : start + _FILES_A_PAGE])
                        await send(
                            await records.call(functools.partial(self._describe, listed, uses))
                        )
        return []

    async def lent(self) -> dict[str, str]:
        """The paths of the files that jobs hold from the library, by their cache files' names."""
        records = self._records

        def find() -> dict[str, str]:
            rows = map(records.ledger.by_id, list(records.loans.held())[:MAX_LISTED])
            return {os.path.basename(file_name(r.id)): os.fsdecode(r.path) for r in rows if r}

        return await records.call(find, may_leave=True)

    async def _pages(self, folder: Directory, who: Who) -> AsyncIterator[Page]:
        if self._source.link.problem and folder.listed is not None and not who:
            yield [(name, node.packed) for name, node in folder.children.items()]
            return
        cursor = Cursor()
        while not cursor.done:
            yield await self._paths.reach(
                folder, lambda at: self._source.scan(who, at, cursor), True
            )

    def _of_page(self, folder: Directory, page: Page) -> list[_Listed]:
        top, key, listed = self._table.path(folder), self._paths.key(folder).rstrip(b"/"), []
        for name, packed in page:
            # Listing a folder is no right to what is in it.
            if is_examined(packed):
                attrs, node = Attrs.unpack(packed), folder.children.get(name)
                if node and (attrs.nlink > 1 or self._files.get(node)):
                    listed.append(self._of_node(node, join(top, name), attrs))
                else:
                    listed.append(_Listed(join(top, name), b"%b/%b" % (key, name), attrs))
        return listed

    def _of_node(self, node: Node, path: bytes, attrs: Attrs) -> _Listed:
        file, in_memory = self._files.get(node), None
        if file and (entry := file.cached):
            in_memory = entry.held(), bool(file.users or file.handles.native())
        return _Listed(path, self._paths.key(node), attrs, in_memory)

    # These block, and need the lock of `Records`.

    def _uses(self) -> dict[int, str]:
        records = self._records
        mapped = dict.fromkeys(records.mapped_files(), "mapped")
        return mapped | dict.fromkeys([*records.index.open_files(), *records.loans.held()], "open")

    def _describe(self, listed: list[_Listed], uses: dict[int, str] | None) -> list[Report]:
        records, reports = self._records, []
        rows = records.ledger.by_paths([each.key for each in listed])
        for path, key, attrs, in_memory in listed:
            cached, use = 0, None
            if stat.S_ISDIR(attrs.mode):
                cached = records.ledger.held_under(key) if key else 0
            elif in_memory:
                cached, use = in_memory[0], "open" if in_memory[1] and uses is not None else None
            elif (row := rows.get(key)) and (found := stored_attrs(row)):
                cached = row.held if records.same_version(found, attrs) else 0
                use = uses.get(row.id) if uses else None
            reports.append(
                {
                    "path": os.fsdecode(path),
                    "type": _TYPES.get(stat.S_IFMT(attrs.mode), "other"),
                    "size": attrs.size,
                    "cached_bytes": cached,
                    "pinned_by": ["pin"] * bool(records.pins.covering(key)) + [use] * bool(use),
                }
            )
        return reports
