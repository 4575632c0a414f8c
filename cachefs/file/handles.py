"""The handles that Python answers for. Those of the fast path are only counted, in the index."""

import contextlib
import errno
import os
from collections.abc import Awaitable, Callable, Iterator
from typing import TYPE_CHECKING

from cachefs.cache.catalog import Catalog
from cachefs.errors import SOURCE_FAULTS, os_error, tolerate
from cachefs.file.deferred import Deferred
from cachefs.file.ports import FileLog
from cachefs.inodes.states import Event
from cachefs.model import Who, may_read, may_write
from cachefs.native.index import FH_NATIVE, FH_NUMBER, FH_READ_ONLY, Index
from cachefs.source.source_file import SourceFile

if TYPE_CHECKING:
    from cachefs.file.open_file import OpenFile


class Handle:
    """Owns one open's own descriptors on the source, and what its next close must report."""

    def __init__(self, number: int, file: "OpenFile", flags: int, who: Who, log: FileLog) -> None:
        self.number, self.file, self.flags, self.who, self._log = number, file, flags, who, log
        self.is_direct = False  # it skips the page cache
        self.is_unflushed = False
        self.wrote_a_program = False
        self.pending_error = self.closes = 0
        # By whether they append. The kernel's writes of mapped pages must not be appended, and
        # fcntl can turn O_APPEND on and off, so a writer may come to need both.
        self._descriptors: dict[bool, SourceFile] = {}
        self._carries_mapped_pages = False  # some that it wrote may be another handle's
        self._is_open = True

    @property
    def fh(self) -> int:
        return self.number if may_write(self.flags) else self.number | FH_READ_ONLY

    @property
    def descriptors(self) -> list[SourceFile]:
        return [self._descriptors[appends] for appends in sorted(self._descriptors)]

    def attach(self, descriptor: SourceFile) -> None:
        self._descriptors[bool(descriptor.flags & os.O_APPEND)] = descriptor
        self.file.source.adopt(descriptor)
        self._log.note_handle(self)
        # It can read what no new open could: a file that was unlinked or has mode 0.
        if may_read(descriptor.flags):
            self.file.source.offer_reader(descriptor)

    def take_on(self, is_direct: bool, error: int, descriptors: list[SourceFile]) -> None:
        """From an earlier daemon, which may have written anything through them."""
        self.is_direct, self.pending_error = is_direct, error
        self._descriptors = {bool(each.flags & os.O_APPEND): each.share() for each in descriptors}
        for descriptor in self.descriptors:
            self.attach(descriptor)
            self.note_write(from_mapping=may_read(self.flags))

    async def writer(self, appending: bool | None = None, insist: bool = True) -> SourceFile:
        """One of its own descriptors, which is opened at its first use."""
        appending = bool(self.flags & os.O_APPEND) if appending is None else appending
        file, flags = self.file, self.flags & os.O_ACCMODE | os.O_APPEND * appending
        if descriptor := self._descriptors.get(appending):
            return descriptor
        async with file.lock.shared():
            descriptor, found = await file.source.open(self.who, flags, insist)
            if known := self._descriptors.get(appending):
                descriptor.close()
                return known
            self.attach(descriptor)
            await file.check.notice(found)
        return descriptor

    async def prepare_for_mapping(self) -> None:
        """At its open: by the time that mapped pages arrive, the right to open may be gone."""
        if may_read(self.flags) and may_write(self.flags) and self.flags & os.O_APPEND:
            with tolerate(SOURCE_FAULTS):  # EPERM for an append-only file, which cannot be mapped
                await self.writer(appending=False)

    async def truncate(self, size: int) -> None:
        if self.file.memory.is_used:
            return self.file.memory.truncate(size)
        writer = await self.writer()
        await self.file.overwrites.before_change(writer, size, empties=not size)
        await self.file.writer.truncate(writer, size)
        await self.file.growth.before_truncation_reply()

    def note_write(self, from_mapping: bool = False) -> None:
        self.is_unflushed = True
        self._carries_mapped_pages |= from_mapping

    def note_flushed(self) -> None:
        self.is_unflushed = False

    def count_close(self) -> int:
        self.closes += 1
        return self.closes

    def note_first_bytes(self, is_program: bool) -> None:
        self.wrote_a_program = is_program

    async def push(self, push: Callable[[SourceFile], Awaitable[None]], is_needed: bool) -> None:
        """Flush or sync. The kernel writes mapped pages back through any of a file's handles."""
        writers = self.file.handles.writing
        pushed = [self] * is_needed
        if may_read(self.flags):
            pushed += [each for each in writers if each._carries_mapped_pages and each is not self]
        with contextlib.ExitStack() as stack:
            # The others may be released while we wait for the source.
            held = [(each, each._share_descriptors(stack)) for each in pushed]
            for each, descriptors in held:
                was_carrier, each._carries_mapped_pages = each._carries_mapped_pages, False
                each.is_unflushed = False
                try:
                    for descriptor in descriptors:
                        await push(descriptor)
                except OSError as error:
                    self.file.provisional.note_refusal()
                    mappers = [other for other in writers if was_carrier and may_read(other.flags)]
                    for told in (each, *mappers):
                        told.set_pending_error(error.errno or errno.EIO)
        if code := self.pending_error:
            self.set_pending_error(0)
            raise os_error(code)

    def set_pending_error(self, code: int) -> None:
        self.pending_error = code
        if self._is_open:
            self._log.note_handle(self)

    def close_descriptors(self) -> None:
        self._is_open = False
        while self._descriptors:
            self._descriptors.popitem()[1].close()

    def _share_descriptors(self, stack: contextlib.ExitStack) -> list[SourceFile]:
        return [stack.enter_context(contextlib.closing(each.share())) for each in self.descriptors]


class FileHandles:
    """Owns the counts of one file's handles."""

    def __init__(self, file: "OpenFile", index: Index) -> None:
        self._file, self._index = file, index
        self.count = self.readers = 0
        self.opening = 0  # the kernel does not have these yet
        self.opens_to_read = 0  # since the file came into use
        self._writing: dict[Handle, None] = {}

    @property
    def writers(self) -> int:
        return len(self._writing)

    @property
    def writing(self) -> list[Handle]:
        return list(self._writing)

    def native(self) -> int:
        nodes = self._file.node, *self._file.aliases
        return sum([self._index.delegation(node.id).opens for node in nodes])

    def any(self) -> bool:
        """Whether the kernel has any."""
        return self.count > self.opening or self.native() > 0

    def any_read_only(self) -> bool:
        return self.count > self.writers or self.native() > 0 or self._are_lent()

    def are_passed_through(self) -> bool:
        nodes = self._file.node, *self._file.aliases
        is_passed = any(self._index.delegation(node.id).passthrough for node in nodes)
        return is_passed or self._are_lent()

    def _are_lent(self) -> bool:
        """Whether a job has its cache file from the preload library, and reads it as it changes."""
        entry = self._file.cached if self._index.shared else None
        return entry is not None and self._index.shared.is_mirrored(entry.id)

    def note_open_to_read(self) -> None:
        self.opens_to_read += 1

    def add(self, handle: Handle) -> None:
        self.count += 1
        self.opening += 1
        self.readers += may_read(handle.flags)
        if may_write(handle.flags):
            self._writing[handle] = None
        self._file.changed()

    def note_opened(self) -> None:
        self.opening -= 1

    def remove(self, handle: Handle) -> None:
        self.count -= 1
        self.readers -= may_read(handle.flags)
        self._writing.pop(handle, None)
        self._file.changed()


class HandleTable:
    """Owns the handles by number, and their beginning and end."""

    def __init__(self, catalog: Catalog, deferred: Deferred, log: FileLog) -> None:
        self._catalog, self._deferred, self._log = catalog, deferred, log
        self._by_number: dict[int, Handle] = {}
        self._last_number = 0

    def __len__(self) -> int:
        return len(self._by_number) + len(self._deferred.by_handle)

    def __iter__(self) -> Iterator[Handle]:
        return iter(self._by_number.values())

    def get(self, fh: int | None) -> Handle | None:
        """None for a handle of the fast path."""
        if fh is None or fh & FH_NATIVE:
            return None
        if make := self._deferred.by_handle.get(fh & FH_NUMBER):
            make()
        return self._by_number.get(fh & FH_NUMBER)

    def new_number(self) -> int:
        while True:
            number = self._last_number = self._last_number % FH_NUMBER + 1
            if number not in self._by_number:
                return number

    def begin(self, file: "OpenFile", flags: int, who: Who, number: int = 0) -> Handle:
        """From here on the fast path passes no new open through, unless it does so already.

        A `number` is that of a handle which the kernel has already.
        """
        file.hold()
        if not file.handles.writers:
            file.copy.note_mapping(True)
        file.copy.doubt_right_for(flags)
        # The last writer may have closed it, though we have not heard of that yet.
        if may_write(flags) and not number:
            if not any(other.is_unflushed for other in file.handles.writing):
                file.overwrites.end_save()
        number = number or self.new_number()
        self._by_number[number] = handle = Handle(number, file, flags, who, self._log)
        file.handles.add(handle)
        return handle

    def hand_over(self, handle: Handle, is_direct: bool) -> int:
        """The kernel gets it. Returns its fh."""
        file, handle.is_direct = handle.file, is_direct
        file.handles.note_opened()
        file.node.note_pages_used()
        self._log.note_handle(handle)
        if file.source.reader and not file.is_whole:
            file.source.adopt(file.source.reader)
        return handle.fh

    def abandon(self, handle: Handle) -> None:
        """End one that was never handed over."""
        handle.file.handles.note_opened()
        self.release(handle)

    def release(self, handle: Handle) -> None:
        file = handle.file
        del self._by_number[handle.number]
        handle.close_descriptors()
        self._log.forget_handle(handle.number)
        file.handles.remove(handle)
        if not file.handles.count and not file.handles.native():
            file.memory.truncate(0)
            file.comparer.note_unread()
            file.offer(Event.CLOSED)
        if may_write(handle.flags) and not file.handles.writers:
            file.overwrites.end_save()
        if file.writes.any and not file.handles.writers:
            file.check.note_writer_closed()
            file.writes.finish_soon()
        if (entry := file.copy.entry) and may_read(handle.flags):
            self._catalog.note_close(entry)
        file.release()
