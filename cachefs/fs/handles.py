"""Open handles: reading, writing and closing."""

import contextlib
import errno
import functools
import os
from collections.abc import Callable
from dataclasses import dataclass

from cachefs.cache.leases import FH_NATIVE, FH_NUMBER, FH_READ_ONLY
from cachefs.errors import SourceChanged, os_error
from cachefs.fs import lmdb
from cachefs.fs.metadata import Metadata
from cachefs.fs.nodes import BYPASS, LIVE, TAINTED, Node
from cachefs.fs.open_files import OpenFile, may_write
from cachefs.model import Who
from cachefs.storage.source_file import SourceFile


@dataclass
class Handle:
    file: OpenFile
    flags: int
    who: Who
    # A writer's descriptor. It may be opened at the first write only.
    descriptor: SourceFile | None = None
    created: bool = False

    @property
    def reads(self) -> bool:
        return self.flags & os.O_ACCMODE != os.O_WRONLY


class Handles:
    """The handles that Python answers for, and the native ones when they need it."""

    def __init__(self, metadata: Metadata) -> None:
        self._metadata, self._files = metadata, metadata.files
        self._source, self._leases = metadata.source, metadata.context.catalog.leases
        self._open: dict[int, Handle] = {}
        self._last_number = 0

    def __len__(self) -> int:
        return len(self._open)

    def get(self, fh: int | None) -> Handle | None:
        return None if fh is None or fh & FH_NATIVE else self._open.get(fh & FH_NUMBER)

    def node_of(self, fh: int) -> Node:
        if handle := self.get(fh):
            return handle.file.node
        return self._metadata.tree.get(self._leases.node_of(fh))

    def begin(self, file: OpenFile, flags: int, who: Who) -> Handle:
        """From here on the fast path passes no new open through, unless it does so already."""
        self._files.acquire(file.node)
        handle = Handle(file, flags, who)
        self._count(handle, 1)
        return handle

    def register(self, handle: Handle) -> int:
        while (number := self._last_number % FH_NUMBER + 1) in self._open:
            self._last_number = number
        self._open[number], self._last_number = handle, number
        return number if may_write(handle.flags) else number | FH_READ_ONLY

    def attach(self, handle: Handle, descriptor: SourceFile) -> None:
        file, handle.descriptor = handle.file, descriptor
        file.descriptors.append(descriptor)
        # It can read what no new open could: a file that was unlinked or has mode 0.
        if handle.reads and not file.content.reader:
            file.content.reader = descriptor.share()

    def detach(self, handle: Handle) -> None:
        file, descriptor, handle.descriptor = handle.file, handle.descriptor, None
        if descriptor:
            file.descriptors.remove(descriptor)
            if descriptor in file.unflushed:
                file.unflushed.remove(descriptor)
            descriptor.close()

    def end(self, handle: Handle) -> None:
        file = handle.file
        self._count(handle, -1)
        self.detach(handle)
        if not file.handles:
            file.followed = False
            if file.local is not None:
                file.local = None
                file.node.flags |= TAINTED
                self._files.kernel.expire_attrs(file.node.id)
        if file.content.changes and not file.writers:
            self._files.settle_soon(file)
        if (entry := file.content.entry) and handle.reads:
            entry.last_use, entry.unsaved = self._files.context.catalog.clock(), True
        self._files.release(file)

    def release(self, fh: int) -> None:
        self.end(self._open.pop(fh & FH_NUMBER))

    async def read(self, fh: int, offset: int, size: int) -> bytes | bytearray:
        node = self.node_of(fh)
        if node.id not in self._files.by_node and offset >= node.attrs.size:
            return b""
        with self._files.using(node) as file:
            if file.local is not None:
                return file.local[offset : offset + size]
            if node.flags & BYPASS:
                return await file.reading.read_live(offset, size, SourceFile.read_present)
            if node.flags & LIVE and not file.followed and self._metadata.live.is_due(node):
                await self._metadata.refresh_live(node, file.content.who)
            return await file.reading.read(offset, size)

    async def write(self, fh: int, offset: int, data: bytes) -> int:
        handle = self._open[fh & FH_NUMBER]
        file = handle.file
        if file.local is not None:
            resize_local(file, max(len(file.local), offset + len(data)))
            file.local[offset : offset + len(data)] = data
            return len(data)
        descriptor = await self.writer(handle)
        try:
            return await file.writing.write(descriptor, handle.who, offset, data)
        finally:
            if descriptor not in file.unflushed:
                file.unflushed.append(descriptor)

    async def writer(self, handle: Handle) -> SourceFile:
        if not handle.descriptor:
            flags = handle.flags & (os.O_ACCMODE | os.O_APPEND)
            descriptor = await handle.file.content.open_file(handle.who, flags)
            if handle.descriptor:
                descriptor.close()
            else:
                self.attach(handle, descriptor)
        assert handle.descriptor
        return handle.descriptor

    async def flush(self, fh: int) -> None:
        """Report what the source would report at close."""
        if (handle := self.get(fh)) and may_write(handle.flags):
            # The kernel writes mapped pages back through any one of a file's handles.
            file, pending = handle.file, list(handle.file.unflushed)
            file.unflushed.clear()
            await self._on_each(pending, handle.who, SourceFile.flush)
            await self._metadata.answers.briefly(file.writing.stamp)

    async def fsync(self, fh: int, data_only: bool) -> None:
        def sync(descriptor: SourceFile) -> None:
            with descriptor.borrowed() as fd:
                (os.fdatasync if data_only else os.fsync)(fd)

        handle = self.get(fh)
        with self._files.using(self.node_of(fh)) as file:
            who = handle.who if handle else file.content.who
            if file.local is not None:
                return
            if handle and handle.descriptor:
                others = [other for other in file.unflushed if other is not handle.descriptor]
                await self._on_each([handle.descriptor, *others], who, sync)
            elif file.descriptors:
                await self._on_each(file.descriptors, who, sync)
            else:
                with contextlib.suppress(SourceChanged):
                    await self._on_each([await file.content.open_reader()], who, sync)

    async def _on_each(
        self, descriptors: list[SourceFile], who: Who, call: Callable[[SourceFile], None]
    ) -> None:
        with contextlib.ExitStack() as stack:
            for descriptor in [
                stack.enter_context(contextlib.closing(d.share())) for d in descriptors
            ]:
                await self._source.change(who, functools.partial(call, descriptor))

    def _count(self, handle: Handle, step: int) -> None:
        file = handle.file
        file.handles += step
        file.readers += step * handle.reads
        file.writers += step * may_write(handle.flags)
        file.publish()


def resize_local(file: OpenFile, size: int) -> None:
    assert file.local is not None
    if size > lmdb.MAX_LOCK_BYTES:
        raise os_error(errno.EFBIG)
    del file.local[size:]
    file.local += bytes(size - len(file.local))
