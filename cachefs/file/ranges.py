"""The calls on ranges that the source handles by itself: room, holes and copies."""

import contextlib
import errno
import functools
import os

from cachefs.errors import SourceChanged, os_error
from cachefs.file.access import Access
from cachefs.file.changes import Changes
from cachefs.file.copies import Copies
from cachefs.file.handles import Handle
from cachefs.file.io import Io
from cachefs.file.node import Node
from cachefs.file.open_file import OpenFile, OpenFiles
from cachefs.file.overwrites import Overwrites
from cachefs.file.pages import PageCache
from cachefs.file.state import FOLLOWS_SOURCE, IN_MEMORY, RETIRED, State
from cachefs.file.writing import Writing
from cachefs.source.devices import Devices
from cachefs.source.link import Link
from cachefs.source.source_file import SourceFile

_KEEP_SIZE = 1
# A copy cannot be interrupted, and keeps the file's readers waiting. Its caller asks for the rest.
_LONGEST_COPY = 256 << 20


class Ranges:
    def __init__(
        self,
        files: OpenFiles,
        access: Access,
        changes: Changes,
        copies: Copies,
        writing: Writing,
        io: Io,
        pages: PageCache,
        devices: Devices,
        link: Link,
        overwrites: Overwrites,
    ) -> None:
        self._files, self._access, self._changes, self._copies = files, access, changes, copies
        self._writing, self._io, self._pages = writing, io, pages
        self._devices, self._link, self._overwrites = devices, link, overwrites

    async def allocate(self, handle: Handle, mode: int, offset: int, length: int) -> None:
        file, writer = self._io.file_of(handle), await self._writer(handle)
        end = offset + length
        zeroed = (offset, end) if mode & ~_KEEP_SIZE else (0, 0)
        if mode & ~_KEEP_SIZE:
            await self._overwrites.before_change(file, writer, offset)
        allocate = functools.partial(writer.allocate, mode, offset, length)
        await self._writing.alter(file, writer, zeroed, 0 if mode & _KEEP_SIZE else end, allocate)

    async def copy(self, node: Node, start: int, handle: Handle, offset: int, length: int) -> int:
        """On EOPNOTSUPP the kernel copies by reading and writing."""
        target = self._io.file_of(handle)
        with self._files.holding(node) as file:
            if file is target or not self._devices.copies_by_itself(file.attrs, target.attrs):
                raise os_error(errno.EOPNOTSUPP)
            if not (length := min(length, _LONGEST_COPY, max(0, file.attrs.size - start))):
                raise os_error(errno.EOPNOTSUPP)  # a read knows best where the file ends
            if not await self._is_as_on_source(file) or not file.reader:
                raise os_error(errno.EOPNOTSUPP)
            with contextlib.closing(file.reader.share()) as reader:
                writer, end = await self._writer(handle), offset + length
                await self._overwrites.before_change(target, writer, offset)
                copy = functools.partial(writer.copy_from, reader, start, offset, length)
                outcome = await self._writing.alter(target, writer, (offset, end), end, copy)
            if not await self._is_as_on_source(file):
                raise SourceChanged
            return outcome.length

    async def seek(self, node: Node, offset: int, whence: int) -> int:
        """To the next data or hole. Without the source's word, all of the file is data."""
        found: int | None = None

        async def ask() -> None:
            nonlocal found
            await self._pages.write_back(file)
            if not self._access.descriptor(file):
                await self._access.connect(file)
            async with file.gate.fetch():  # it moves the position, which an append relies on
                descriptor = self._access.descriptor(file)
                answer = await descriptor.seek(offset, whence) if descriptor else None
            found = answer if await self._is_as_on_source(file) else None

        with self._files.holding(node) as file:
            attrs = file.attrs
            is_dense = file.state is State.STABLE and attrs.blocks * 512 >= attrs.size
            if not (is_dense and not file.was_written) and file.state not in RETIRED | IN_MEMORY:
                with contextlib.suppress(SourceChanged, PermissionError):
                    await self._link.unless_away(ask)
            size = len(file.local) if file.state in IN_MEMORY else file.attrs.size
        if found is None and 0 <= offset < size:
            return offset if whence == os.SEEK_DATA else size
        if found is None or found < 0:
            raise os_error(errno.ENXIO)
        return found

    async def _writer(self, handle: Handle) -> SourceFile:
        file = self._io.file_of(handle)
        await self._copies.load(file)
        if self._files.is_passed_through(file):
            await self._access.connect(file)  # the cache file must get the new bytes at once
        handle.is_unflushed = True
        return await self._io.writer(handle, appending=False)

    async def _is_as_on_source(self, file: OpenFile) -> bool:
        """Whether its handles read what the source holds now."""
        if file.state in RETIRED | IN_MEMORY:
            return False
        await self._writing.stamp(file)
        try:
            await self._access.connect(file)
            async with file.gate.fetch():
                await self._changes.notice(file, await self._access.stat(file, sync=True))
        except (SourceChanged, PermissionError):
            return False
        return file.state in (State.STABLE, State.WRITING, *FOLLOWS_SOURCE)
