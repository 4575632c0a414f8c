"""--protect for a file that is changed in place: it is copied before its first byte is lost."""

import contextlib
from collections.abc import Callable

import trio

from cachefs.file.node import Node
from cachefs.file.open_file import OpenFile
from cachefs.journal import Journal, Kind
from cachefs.source.source import Source
from cachefs.source.source_file import SourceFile


class Overwrites:
    """Owns, for each protected file that is being saved, how much of it no kept copy has.

    One save may change a file many times and through many handles, and costs one copy. The count is
    in the journal, or the next daemon would keep the half-written file as the newest version.
    """

    def __init__(
        self, source: Source, protected_path: Callable[[Node], bytes | None], journal: Journal
    ) -> None:
        self._source, self._protected_path, self._journal = source, protected_path, journal
        self._copying: dict[OpenFile, trio.Event] = {}

    async def before_change(
        self, file: OpenFile, writer: SourceFile, start: int, empties: bool = False
    ) -> None:
        """Bytes from `start` on may be lost. If the file cannot be kept, this raises."""
        if (path := self._protected_path(file.node)) is None:
            return
        with contextlib.closing(writer.share()):
            while copying := self._copying.get(file):
                await copying.wait()
            old_bytes = self._journal.load(Kind.UNKEPT_BYTES, file.node.id)
            if old_bytes is not None and start >= old_bytes and not empties:
                return
            self._copying[file] = trio.Event()
            try:
                unkept = await self._source.keep_copy(writer.who, writer, path, start)
            finally:
                self._copying.pop(file).set()
        old_bytes = unkept if old_bytes is None else min(old_bytes, unkept)
        self._journal.save(Kind.UNKEPT_BYTES, file.node.id, old_bytes)

    def end_save(self, file: OpenFile) -> None:
        """All that it holds now is worth keeping."""
        self._journal.drop(Kind.UNKEPT_BYTES, file.node.id)
