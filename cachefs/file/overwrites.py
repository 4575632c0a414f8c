"""--protect for a file that is changed in place: it is copied before its first byte is lost."""

import contextlib
from typing import TYPE_CHECKING

import trio

from cachefs.file.ports import FileLog
from cachefs.inodes.inodes import Inodes
from cachefs.source.source import Source
from cachefs.source.source_file import SourceFile

if TYPE_CHECKING:
    from cachefs.file.open_file import OpenFile


class Overwrites:
    """Owns how much of a protected file that is being saved no kept copy has.

    One save may change a file many times and through many handles, and costs one copy. The count is
    in the log, or the next daemon would keep the half-written file as the newest version.
    """

    def __init__(self, file: "OpenFile", inodes: Inodes, source: Source, log: FileLog) -> None:
        self._file, self._table, self._protect = file, inodes.table, inodes.protect
        self._source, self._log = source, log
        self._copying: trio.Event | None = None

    async def before_change(self, writer: SourceFile, start: int, empties: bool = False) -> None:
        """Bytes from `start` on may be lost. If the file cannot be kept, this raises."""
        if not self._protect or (path := self._protected_path()) is None:
            return
        writer = self._file.source.past_locks(writer)
        with contextlib.closing(writer.share()):
            while self._copying is not None:
                await self._copying.wait()
            old_bytes = self._log.unkept_bytes(self._file.node)
            if old_bytes is not None and start >= old_bytes and not empties:
                return
            self._copying = done = trio.Event()
            try:
                unkept = await self._source.keep_copy(writer.who, writer, path, start)
            finally:
                self._copying = None
                done.set()
        old_bytes = unkept if old_bytes is None else min(old_bytes, unkept)
        self._log.note_unkept_bytes(self._file.node, old_bytes)

    def unkept_bytes(self) -> int | None:
        """A change from this offset on needs no `before_change`. None if that is not known yet."""
        is_protected = self._protect and self._protected_path() is not None
        return self._log.unkept_bytes(self._file.node) if is_protected else 0

    def end_save(self) -> None:
        """All that it holds now is worth keeping."""
        self._log.note_unkept_bytes(self._file.node, None)

    def _protected_path(self) -> bytes | None:
        paths = (self._table.path(*at) for at in self._table.names(self._file.node))
        return next(filter(self._protect.match, paths), None)
