"""The calls on ranges that the source handles by itself: room, holes and copies."""

import contextlib
import errno
import os
from collections.abc import Awaitable

from cachefs.errors import SourceChanged, os_error
from cachefs.file.files import Files
from cachefs.file.handles import Handle
from cachefs.file.open_file import OpenFile
from cachefs.inodes.node import Node
from cachefs.inodes.states import FOLLOWS_SOURCE, IN_MEMORY, RETIRED, State
from cachefs.quirks.quirks import Quirks
from cachefs.source.source import Source
from cachefs.source.source_file import Outcome, SourceFile, Watch

_KEEP_SIZE = 1
# A copy cannot be interrupted, and keeps the file's readers waiting. Its caller asks for the rest.
_LONGEST_COPY = 256 << 20


class Ranges:
    """Puts the steps of fallocate, copy_file_range and lseek in order."""

    def __init__(self, files: Files, quirks: Quirks, source: Source) -> None:
        self._files, self._quirks = files, quirks
        self._devices, self._link = source.devices, source.link

    async def allocate(self, handle: Handle, mode: int, offset: int, length: int) -> None:
        file, writer = handle.file, await self._writer(handle)
        end = offset + length
        zeroed = (offset, end) if mode & ~_KEEP_SIZE else (0, 0)
        if mode & ~_KEEP_SIZE:
            await file.overwrites.before_change(writer, offset)

        def allocate(through: SourceFile, watch: Watch) -> Awaitable[Outcome]:
            return through.allocate(mode, offset, length, watch)

        await file.writer.alter(writer, zeroed, 0 if mode & _KEEP_SIZE else end, allocate)

    async def copy(self, node: Node, start: int, handle: Handle, offset: int, length: int) -> int:
        """On EOPNOTSUPP the kernel copies by reading and writing."""
        target = handle.file
        await self._quirks.before_write(handle)
        with self._files.holding(node) as file:
            if file is target or not self._devices.copies_by_itself(file.attrs, target.attrs):
                raise os_error(errno.EOPNOTSUPP)
            if not (length := min(length, _LONGEST_COPY, max(0, file.attrs.size - start))):
                raise os_error(errno.EOPNOTSUPP)  # a read knows best where the file ends
            if not await self._is_as_on_source(file) or not file.source.reader:
                raise os_error(errno.EOPNOTSUPP)
            with contextlib.closing(file.source.reader.share()) as reader:
                writer, end = await self._writer(handle), offset + length
                await target.overwrites.before_change(writer, offset)

                def copy(through: SourceFile, watch: Watch) -> Awaitable[Outcome]:
                    return through.copy_from(reader, start, offset, length, watch)

                outcome = await target.writer.alter(writer, (offset, end), end, copy)
            if not await self._is_as_on_source(file):
                raise SourceChanged
            return outcome.length

    async def seek(self, node: Node, offset: int, whence: int) -> int:
        """To the next data or hole. Without the source's word, all of the file is data."""
        found: int | None = None

        async def ask() -> None:
            nonlocal found
            await file.pages.write_back()
            await file.source.connected()
            async with file.lock.shared():  # it moves the position, which an append relies on
                descriptor = file.source.any()
                answer = await descriptor.seek(offset, whence) if descriptor else None
            found = answer if await self._is_as_on_source(file) else None

        with self._files.holding(node) as file:
            attrs = file.attrs
            is_dense = file.state is State.STABLE and attrs.blocks * 512 >= attrs.size
            if not (is_dense and not file.writes.any) and file.state not in RETIRED | IN_MEMORY:
                with contextlib.suppress(SourceChanged, PermissionError):
                    await self._link.unless_away(ask)
            size = file.visible_attrs().size
        if found is None and 0 <= offset < size:
            return offset if whence == os.SEEK_DATA else size
        if found is None or found < 0:
            raise os_error(errno.ENXIO)
        return found

    async def _writer(self, handle: Handle) -> SourceFile:
        file = handle.file
        await self._quirks.before_write(handle)
        await file.copy.load()
        if file.handles.are_passed_through():
            await file.source.connect()  # the cache file must get the new bytes at once
        handle.note_write()
        return await handle.writer(appending=False)

    async def _is_as_on_source(self, file: OpenFile) -> bool:
        """Whether its handles read what the source holds now."""
        if file.state in RETIRED | IN_MEMORY:
            return False
        await file.writes.stamp()
        try:
            await file.source.connect()
            await file.check.ask_source()
        except (SourceChanged, PermissionError):
            return False
        return file.state in (State.STABLE, State.WRITING, *FOLLOWS_SOURCE)
