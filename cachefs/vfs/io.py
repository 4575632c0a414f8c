"""What a handle can do: read, write, flush, sync and close."""

import contextlib
import os
from collections.abc import Awaitable, Callable

import trio

from cachefs.cache.entry import HEAD_BYTES
from cachefs.errors import SourceChanged
from cachefs.file.files import Files
from cachefs.file.handles import Handle
from cachefs.inodes.node import Node
from cachefs.inodes.states import State
from cachefs.model import Bytes, Spawn, may_write
from cachefs.quirks import formats
from cachefs.quirks.quirks import Quirks
from cachefs.source.source import Source
from cachefs.source.source_file import SourceFile
from cachefs.vfs import early_close


class Io:
    """Puts the steps of each of those calls in order."""

    def __init__(self, files: Files, quirks: Quirks, source: Source, spawn: Spawn) -> None:
        self._files, self._quirks, self._source, self._spawn = files, quirks, source, spawn

    async def read(self, node: Node, offset: int, size: int) -> bytes:
        if not self._files.get(node) and offset >= node.attrs.size:
            return b""
        with self._files.holding(node) as file:
            file.pages.note_read(offset, size)
            await file.writes.recall()
            if file.check.has_unknown_size:
                await file.check.wait()
            if file.check.has_rested:
                await file.check.ask_source(sync=False)
            return await file.fetcher.read(offset, size)

    async def write(
        self,
        handle: Handle,
        offset: int,
        data: Bytes,
        flags: int,
        from_mapping: bool,
        before: Callable[[int], None] | None = None,
    ) -> int:
        """`flags` are those that the caller's descriptor has now. `before` gets the start."""
        file = handle.file
        if not from_mapping:
            await self._quirks.before_write(handle)
        if file.memory.is_used:
            file.memory.write(offset, data)
            return len(data)
        await self._quirks.before_store(handle, data)
        writer = await handle.writer(bool(flags & os.O_APPEND) and not from_mapping)
        if not writer.flags & os.O_APPEND:
            await file.overwrites.before_change(writer, offset)
        if not offset:
            handle.note_first_bytes(formats.of(bytes(data[:HEAD_BYTES])).is_program)
        # After a write through its page cache, the kernel asks for the fsync itself.
        sync = handle.is_direct and not from_mapping and bool(flags & os.O_DSYNC)
        pause = trio.current_time() - file.writes.latest
        try:
            start, end = await file.writer.write(writer, offset, data, sync, before)
        finally:
            handle.note_write(from_mapping)
        if not from_mapping and not handle.is_direct:
            await file.pages.before_write_reply(offset, len(data), start != offset)
            if file.write_delegator and start == offset:
                await file.write_delegator.expect_more(handle, writer, (start, end), pause)
        return end - start

    async def flush(self, handle: Handle) -> None:
        """Report what the source would report at close."""
        await self._quirks.before_close(handle)
        if not may_write(handle.flags):
            return
        file, link = handle.file, self._source.link
        await file.writes.recall()
        await handle.push(SourceFile.flush, handle.is_unflushed)
        await link.unless_away(file.writes.stamp)
        if not link.problem:
            await early_close.after_flush(handle, self._source.devices, self._spawn)

    async def sync(self, node: Node, handle: Handle | None, data_only: bool) -> None:
        """As on the source, it covers what any handle has written."""

        def sync(descriptor: SourceFile) -> Awaitable[None]:
            return descriptor.sync(data_only)

        with self._files.holding(node) as file:
            if handle:
                await self._quirks.before_write(handle)
            if handle and handle.descriptors:
                await handle.push(sync, True)
            elif file.state is not State.VIRTUAL:
                with contextlib.suppress(SourceChanged, PermissionError):
                    await file.source.connected()
                if descriptor := file.source.any():
                    await sync(descriptor)

    async def release(self, handle: Handle) -> None:
        try:
            await self._quirks.before_close(handle)
        finally:
            self._files.handles.release(handle)
