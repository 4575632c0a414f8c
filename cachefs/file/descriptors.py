"""Descriptors on the source for a file in use, wherever it has moved."""

import contextlib
import os
from collections.abc import Awaitable, Callable
from typing import TYPE_CHECKING, TypeVar

import trio

from cachefs.errors import SOURCE_FAULTS, SourceChanged, tolerate
from cachefs.inodes.paths import PathResolver
from cachefs.model import Attrs, Who, may_read, may_write
from cachefs.source.opening import Opened
from cachefs.source.paths import Place
from cachefs.source.source import Source
from cachefs.source.source_file import SourceFile
from cachefs.source.targets import Target

if TYPE_CHECKING:
    from cachefs.file.open_file import OpenFile

T = TypeVar("T")


class Descriptors:
    """Owns the descriptor that fetches a file, and whose rights that has."""

    def __init__(self, file: "OpenFile", who: Who, source: Source, paths: PathResolver) -> None:
        self._file, self._source, self._paths = file, source, paths
        self.who = who
        self.reader: SourceFile | None = None
        self.keeps_reader = False  # its handles might not get another
        # Where locks are mandatory, only the descriptor that holds them may read and write.
        self.lock_holder: SourceFile | None = None
        self._connecting: trio.Event | None = None

    @property
    def hinders_other_machines(self) -> bool:
        """Whether the server lets nobody else replace the file while we have it open."""
        return self._source.devices.opens_hold_names(self._file.attrs.dev)

    def is_unused(self, callers: int = 0) -> bool:
        """Whether nothing needs a descriptor. `callers` is how many holds the caller has itself."""
        file = self._file
        return file.users == callers and not (file.handles.any() or file.retries.awaited)

    def any(self) -> SourceFile | None:
        """The reader, or else a writer's own."""
        writers = (each for handle in self._file.handles.writing for each in handle.descriptors)
        return self.reader or next(writers, None)

    def act_as(self, who: Who) -> None:
        self.who = who

    async def reach(self, call: Callable[[Target], Awaitable[T]], insist: bool) -> T:
        """Make a call on it by its name, or through a descriptor once it has none."""
        file = self._file
        if not (descriptor := self.any()):
            return await self._paths.reach(file.node, call, insist)
        with contextlib.closing(descriptor.share()):
            if file.node.parent:
                try:
                    return await self._paths.reach(file.node, call, False)
                except SourceChanged:
                    if not insist:
                        raise
            return await call(descriptor)

    async def open(self, who: Who, flags: int, insist: bool = True) -> Opened:
        """Another descriptor, with its caller's rights."""
        opened = await self.reach(lambda at: self._source.open(who, at, flags), insist)
        self.adopt(opened.file)
        return opened

    def adopt(self, descriptor: SourceFile, hold: bool = True) -> None:
        """With `hold` it outlives the daemon: the file may have no name by then."""
        descriptor.descriptor.follow(self._place)
        if hold:
            self._source.hold(descriptor, self._file.attrs)

    def offer_reader(self, descriptor: SourceFile) -> None:
        if not self.reader:
            self.reader = descriptor.share()

    async def connect(self, insist: bool = True) -> Attrs | None:
        """Get a `reader`. Returns the file's attributes if that was opened just now."""
        return await self._connect(lambda: self.open(self.who, os.O_RDONLY, insist))

    async def connected(self) -> SourceFile:
        """Any descriptor, if need be a new reader."""
        while not (descriptor := self.any()):
            await self.connect()
        return descriptor

    async def stat(self, sync: bool) -> Attrs:
        """Raises `SourceChanged` if it has no descriptor, and has left its name."""
        if descriptor := self.any():
            return await descriptor.stat(sync)
        who = self.who
        return await self._paths.reach(
            self._file.node, lambda place: self._source.stat(who, place, sync), False
        )

    async def has_left_its_name(self) -> bool:
        node = self._file.node
        if self._paths.has_lost_a_name(node):
            return True
        try:
            await self._paths.reach(node, lambda place: self._source.stat(self.who, place), False)
        except SourceChanged:
            return True
        return False

    def keep_reader(self) -> None:
        self.keeps_reader = True

    async def prepare_for_loss(self) -> None:
        """The file is about to lose a name, or may lose a right."""
        file = self._file
        if not file.handles.any():
            if self.is_unused(callers=1):
                self.close_reader()
            return
        self.keep_reader()
        if not (self.reader if file.handles.any_read_only() else self.any()):
            with tolerate(SOURCE_FAULTS):  # its handles will have no other way to reach it
                await self.connect()

    def past_locks(self, writer: SourceFile) -> SourceFile:
        """The one to use in place of a handle's own. An unlock closes it, under the file's lock."""
        holder = self.lock_holder
        if not holder or not may_write(holder.flags) or holder.who != writer.who:
            return writer
        return holder if holder.flags & os.O_APPEND == writer.flags & os.O_APPEND else writer

    def use_lock_holder(self, descriptor: SourceFile) -> None:
        self.lock_holder = descriptor
        if may_read(descriptor.flags):
            self.close_reader()
            self.offer_reader(descriptor)

    def forget_lock_holder(self, descriptor: SourceFile) -> None:
        if self.lock_holder is descriptor:
            self.lock_holder = None

    def close_reader(self) -> None:
        if self.reader:
            self.reader.close()
            self.reader = None

    def _place(self) -> Place:
        return self._paths.place(self._file.node)

    async def _connect(self, open_reader: Callable[[], Awaitable[Opened]]) -> Attrs | None:
        while self._connecting is not None and not self.reader:
            await self._connecting.wait()
        if self.reader:
            return None
        self._connecting = connecting = trio.Event()
        try:
            opened = await open_reader()
        finally:
            connecting.set()
            self._connecting = None
        self.close_reader()
        self.reader = opened.file
        return opened.attrs
