"""What a handle can do: read, write, truncate, flush, sync and close."""

import contextlib
import errno
import os
from collections.abc import Awaitable, Callable

import trio

from cachefs.cache.catalog import Catalog
from cachefs.errors import SOURCE_FAULTS, SourceChanged, os_error, tolerate
from cachefs.file import appends, formats
from cachefs.file.access import Access
from cachefs.file.changes import Changes
from cachefs.file.closing import Closing
from cachefs.file.early_close import EarlyClose
from cachefs.file.handles import Handle, Handles
from cachefs.file.intents import Intent
from cachefs.file.lifecycle import Lifecycle
from cachefs.file.modes import mode_allows, mode_decides
from cachefs.file.node import Node
from cachefs.file.open_file import OpenFile, OpenFiles
from cachefs.file.overwrites import Overwrites
from cachefs.file.pages import PageCache
from cachefs.file.reading import Reading
from cachefs.file.remembering import Remembering
from cachefs.file.state import IN_MEMORY, Event, State
from cachefs.file.streaks import Streaks
from cachefs.file.writing import Writing
from cachefs.model import Bytes, Who, may_read, may_write
from cachefs.source.link import Link
from cachefs.source.source_file import SourceFile

MAX_LOCAL_BYTES = 64 << 20


class Io:
    def __init__(
        self,
        handles: Handles,
        files: OpenFiles,
        lifecycle: Lifecycle,
        access: Access,
        changes: Changes,
        reading: Reading,
        writing: Writing,
        streaks: Streaks,
        closing: Closing,
        pages: PageCache,
        catalog: Catalog,
        link: Link,
        remembering: Remembering,
        overwrites: Overwrites,
        early_close: EarlyClose,
    ) -> None:
        self._remembering, self._overwrites = remembering, overwrites
        self._early_close = early_close
        self._handles, self._files, self._lifecycle = handles, files, lifecycle
        self._access, self._changes, self._reading = access, changes, reading
        self._writing, self._closing, self._pages = writing, closing, pages
        self._streaks, self._catalog, self._link = streaks, catalog, link
        access.writer_of, files.move_handles = self._any_writer, handles.move

    def file_of(self, handle: Handle) -> OpenFile:
        return self._files.by_node[handle.node]

    def any_descriptor(self, file: OpenFile) -> SourceFile | None:
        return self._access.descriptor(file)

    def begin(self, file: OpenFile, flags: int, who: Who, number: int = 0) -> Handle:
        """From here on the front passes no new open through, unless it does so already."""
        self._files.acquire(file.node)
        file.opening += 1
        if not file.writers:
            file.may_be_mapped = self._files.may_pass_through
        if not may_read(flags) or mode_decides(file.attrs):
            file.right_is_in_doubt |= not mode_allows(file.attrs, os.R_OK)
        if may_write(flags) and not number:
            # The last writer may have closed it, though we have not heard of that yet.
            if not any(other.is_unflushed for other in self._handles.writers(file.node.id)):
                self._overwrites.end_save(file)
        file.count_handle(1, may_read(flags), may_write(flags))
        return self._handles.add(file.node.id, flags, who, number)

    def hand_over(self, handle: Handle) -> int:
        """The kernel gets it. Returns its fh."""
        file = self.file_of(handle)
        file.opening -= 1
        self._pages.mark_used(file.node)
        self._remembering.note_handle(handle)
        if file.reader and not file.is_whole:
            self._access.adopt(file, file.reader)
        return handle.fh

    def abandon(self, handle: Handle) -> None:
        """End one that was never handed over."""
        self.file_of(handle).opening -= 1
        self.release(handle)

    def release(self, handle: Handle) -> None:
        file = self.file_of(handle)
        self._handles.remove(handle)
        self._remembering.forget_handle(handle)
        file.count_handle(-1, may_read(handle.flags), may_write(handle.flags))
        if not file.handles and not self._files.native_opens(file):
            file.local.clear()
            self._remembering.note_local_bytes(file)
            file.was_read = False
            self._lifecycle.offer(file.node, Event.CLOSED)
        if may_write(handle.flags) and not file.writers:
            self._overwrites.end_save(file)
        if file.was_written and not file.writers:
            self._changes.note_writer_closed(file)
            self._closing.finish_soon(file)
        if (entry := file.entry) and may_read(handle.flags):
            entry.last_use, entry.unsaved = self._catalog.clock(), True
        self._files.release(file)

    def attach(self, handle: Handle, descriptor: SourceFile) -> None:
        file = self.file_of(handle)
        self._handles.attach(handle, descriptor)
        self._access.adopt(file, descriptor)
        self._remembering.note_handle(handle)
        # It can read what no new open could: a file that was unlinked or has mode 0.
        if may_read(descriptor.flags) and not file.reader:
            file.reader = descriptor.share()

    async def writer(
        self, handle: Handle, appending: bool | None = None, insist: bool = True
    ) -> SourceFile:
        """One of the handle's own descriptors, which is opened at its first use."""
        appending = bool(handle.flags & os.O_APPEND) if appending is None else appending
        file, flags = self.file_of(handle), handle.flags & os.O_ACCMODE | os.O_APPEND * appending
        if descriptor := self._handles.descriptor(handle, appending):
            holder = file.lock_holder
            if (
                holder
                and may_write(holder.flags)
                and holder.flags & os.O_APPEND == flags & os.O_APPEND
            ):
                return holder if holder.who == handle.who else descriptor
            return descriptor
        async with file.gate.fetch():
            descriptor, found = await self._access.open(file, handle.who, flags, insist)
            if known := self._handles.descriptor(handle, appending):
                descriptor.close()
                return known
            self.attach(handle, descriptor)
            await self._changes.notice(file, found)
        return descriptor

    async def prepare_for_mapping(self, handle: Handle) -> None:
        """At its open: by the time that mapped pages arrive, the right to open may be gone."""
        is_mappable = may_read(handle.flags) and may_write(handle.flags)
        if is_mappable and handle.flags & os.O_APPEND:
            with tolerate(SOURCE_FAULTS):  # EPERM for an append-only file, which cannot be mapped
                await self.writer(handle, appending=False)

    async def read(self, node: Node, offset: int, size: int) -> bytes:
        if not self._files.get(node) and offset >= node.attrs.size:
            return b""
        with self._files.holding(node) as file:
            self._pages.note_read(file, offset, size)
            if file.streak:
                await file.gate.await_change()
            if file.has_unknown_size:
                await self._changes.await_check(file)
            if not self._changes.seconds_to_rest(file.node):
                async with file.gate.fetch():
                    await self._changes.notice(file, await self._access.stat(file, sync=False))
            await file.await_backlog()
            return await self._reading.read(file, offset, size)

    async def append(
        self, handle: Handle, offset: int, data: Bytes, flags: int, intent: Intent
    ) -> int:
        """A write with O_APPEND, which the last daemon may have made already."""
        file, landed = self.file_of(handle), 0
        if earlier := intent.earlier:
            if earlier.is_done:
                return earlier.size
            await self._changes.await_check(file)
            size = (await self._access.stat(file, sync=True)).size
            if landed := await appends.find_landed(self._access, file, earlier.size, size, data):
                await self._writing.note_landed(file, await self.writer(handle, True), size)
        if landed and not handle.is_direct:
            has_moved = offset + landed != file.attrs.size
            await self._pages.before_write_reply(file, offset, landed, has_moved)
        if landed < len(data):
            # The note of a part that has landed must stand, should this daemon die too.
            before = None if landed else intent.begin
            landed += await self.write(handle, offset + landed, data[landed:], flags, False, before)
        intent.size = landed
        return landed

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
        file = self.file_of(handle)
        if file.state in IN_MEMORY:
            _resize_local(file, max(len(file.local), offset + len(data)))
            file.local[offset : offset + len(data)] = data
            self._remembering.note_local_bytes(file)
            return len(data)
        writer = await self.writer(handle, bool(flags & os.O_APPEND) and not from_mapping)
        if not writer.flags & os.O_APPEND:
            await self._overwrites.before_change(file, writer, offset)
        if not offset:
            handle.wrote_a_program = formats.is_program(bytes(data[:4]))
        # After a write through its page cache, the kernel asks for the fsync itself.
        sync = handle.is_direct and not from_mapping and bool(flags & os.O_DSYNC)
        pause = trio.current_time() - file.written_at
        try:
            outcome = await self._writing.write(file, writer, offset, data, sync, before)
        finally:
            handle.is_unflushed = True
            handle.carries_mapped_pages |= from_mapping
        if not from_mapping and not handle.is_direct:
            await self._pages.before_write_reply(file, offset, len(data), outcome.offset != offset)
            if outcome.offset == offset and offset + len(data) == file.attrs.size:
                self._streaks.consider(handle, writer, flags, pause)
        return outcome.length

    async def truncate(self, handle: Handle, size: int) -> None:
        file = self.file_of(handle)
        if file.state in IN_MEMORY:
            _resize_local(file, size)
            self._remembering.note_local_bytes(file)
        else:
            writer = await self.writer(handle)
            await self._overwrites.before_change(file, writer, size, empties=not size)
            await self._writing.truncate(file, writer, size)

    async def flush(self, handle: Handle) -> None:
        """Report what the source would report at close."""
        if may_write(handle.flags):
            file = self.file_of(handle)
            if file.streak:
                await file.gate.await_change()
            if file.backlog:
                file.backlog.hurry()
            await self._push(handle, SourceFile.flush, handle.is_unflushed)
            await self._link.unless_away(lambda: self._writing.stamp(file))
            await file.await_backlog()
            if not self._link.problem:
                await self._early_close.after_flush(file, handle)

    async def sync(self, node: Node, handle: Handle | None, data_only: bool) -> None:
        """As on the source, it covers what any handle has written."""

        def sync(descriptor: SourceFile) -> Awaitable[None]:
            return descriptor.sync(data_only)

        with self._files.holding(node) as file:
            if handle and self._handles.descriptors(handle):
                await self._push(handle, sync, True)
            elif file.state is not State.VIRTUAL:
                if not self._access.descriptor(file):
                    with contextlib.suppress(SourceChanged, PermissionError):
                        await self._access.connect(file)
                if descriptor := self._access.descriptor(file):
                    await sync(descriptor)

    async def _push(
        self, handle: Handle, push: Callable[[SourceFile], Awaitable[None]], is_needed: bool
    ) -> None:
        """The kernel writes mapped pages back through any one of a file's handles."""
        writers = self._handles.writers(handle.node)
        carriers = [other for other in writers if other.carries_mapped_pages]
        pushed = [handle] * is_needed
        if may_read(handle.flags):
            pushed += [other for other in carriers if other is not handle]
        with contextlib.ExitStack() as stack:
            # The others may be released while we wait for the source.
            held = [(each, self._share_descriptors(each, stack)) for each in pushed]
            for each, descriptors in held:
                was_carrier, each.carries_mapped_pages = each.carries_mapped_pages, False
                each.is_unflushed = False
                try:
                    for descriptor in descriptors:
                        await push(descriptor)
                except OSError as error:
                    mappers = [other for other in writers if was_carrier and may_read(other.flags)]
                    for told in (each, *mappers):
                        told.pending_error = error.errno or errno.EIO
                        self._note_if_open(told)
        code, handle.pending_error = handle.pending_error, 0
        if code:
            self._note_if_open(handle)
            raise os_error(code)

    def _note_if_open(self, handle: Handle) -> None:
        if self._handles.get(handle.fh) is handle:
            self._remembering.note_handle(handle)

    def _share_descriptors(self, handle: Handle, stack: contextlib.ExitStack) -> list[SourceFile]:
        shared = [descriptor.share() for descriptor in self._handles.descriptors(handle)]
        return [stack.enter_context(contextlib.closing(descriptor)) for descriptor in shared]

    def _any_writer(self, file: OpenFile) -> SourceFile | None:
        writers = self._handles.writers(file.node.id)
        return next((d for handle in writers for d in self._handles.descriptors(handle)), None)


def _resize_local(file: OpenFile, size: int) -> None:
    if size > MAX_LOCAL_BYTES:
        raise os_error(errno.EFBIG)
    del file.local[size:]
    file.local += bytes(size - len(file.local))
