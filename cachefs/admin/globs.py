"""Which of a mount's globs match nothing, as a mistyped one would."""

import collections
import contextlib
import itertools
import stat
from collections.abc import AsyncIterator

import trio

from cachefs.admin.report import Report
from cachefs.config import Config
from cachefs.errors import SOURCE_FAULTS, tolerate
from cachefs.inodes.patterns import Patterns
from cachefs.model import Attrs, join, relative_to
from cachefs.source.paths import Place
from cachefs.source.scans import Cursor
from cachefs.vfs.vfs import Vfs

_SECONDS = 0.5  # for each place where it looks
_NAMES_A_TURN = 512


class GlobCheck:
    """Owns the globs for which no match has been found yet."""

    def __init__(self, config: Config, vfs: Vfs) -> None:
        self._table, self._root = vfs.inodes.table, vfs.inodes.paths.key_of(b"")
        self._records, self._source = vfs.cache.records, vfs.source
        roots = [bytes(config.mountpoint), *config.source_spellings]
        self._unmatched = {
            (flag, glob): Patterns([glob.removeprefix("!")], roots)
            for flag in ("bypass", "immutable", "protect")
            for glob in getattr(config, flag)
        }

    async def unmatched(self, may_search: bool) -> list[Report]:
        """It tries the names in memory and in the ledger, and if it `may_search`, the source's."""
        await self._try(self._in_memory())
        await self._try(self._in_ledger())
        is_certain = may_search and await self._try(self._on_source())
        return [
            {"flag": f"--{flag}", "glob": glob, "is_certain": is_certain}
            for flag, glob in self._unmatched
        ]

    async def _try(self, pages: AsyncIterator[list[bytes]]) -> bool:
        """Returns whether it came to their end. A folder's path ends with a slash."""
        with trio.move_on_after(_SECONDS), tolerate(SOURCE_FAULTS):
            async with contextlib.aclosing(pages):  # type: ignore[type-var]
                while self._unmatched:
                    if (paths := await anext(pages, None)) is None:
                        return True
                    left = self._unmatched.items()
                    self._unmatched = {
                        k: glob for k, glob in left if not any(map(glob.match, paths))
                    }
                    await trio.lowlevel.checkpoint()
        return False

    async def _in_memory(self) -> AsyncIterator[list[bytes]]:
        table, numbers = self._table, reversed(list(self._table.nodes))
        while some := list(itertools.islice(numbers, _NAMES_A_TURN)):
            nodes = [node for number in some if (node := table.nodes.get(number)) and node.parent]
            yield [table.path(node) + b"/" * stat.S_ISDIR(node.attrs.mode) for node in nodes]

    async def _in_ledger(self) -> AsyncIterator[list[bytes]]:
        after = b""

        def next_page() -> list[bytes]:
            rows = itertools.islice(self._records.ledger.under(self._root, after), _NAMES_A_TURN)
            return [row.path for row in rows]

        while keys := await self._records.call(next_page, may_leave=True):
            yield [relative_to(key, self._root) or b"" for key in keys]
            after = keys[-1]

    async def _on_source(self) -> AsyncIterator[list[bytes]]:
        folders = collections.deque([Place(None, b"", self._table.root.attrs)])
        while folders:
            folder, cursor = folders.popleft(), Cursor()
            while not cursor.done:
                page = await self._source.scan(None, folder, cursor)
                found = {join(folder.path, name): Attrs.unpack(packed) for name, packed in page}
                folders += (Place(None, p, a) for p, a in found.items() if stat.S_ISDIR(a.mode))
                yield [path + b"/" * stat.S_ISDIR(attrs.mode) for path, attrs in found.items()]
