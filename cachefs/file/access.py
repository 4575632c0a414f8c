"""Descriptors on the source for a file in use, wherever it has moved."""

import contextlib
import os
from collections.abc import Awaitable, Callable
from typing import TypeVar

import trio

from cachefs.errors import SourceChanged
from cachefs.file.node import Node, Whereabouts
from cachefs.file.open_file import OpenFile, OpenFiles
from cachefs.model import Attrs, Who
from cachefs.source.paths import Place
from cachefs.source.source import Opened, Source, Target
from cachefs.source.source_file import SourceFile

T = TypeVar("T")


class Access:
    def __init__(self, source: Source, whereabouts: Whereabouts, files: OpenFiles) -> None:
        self._source, self._whereabouts, self._files = source, whereabouts, files
        # Any descriptor of a handle that only writes.
        self.writer_of: Callable[[OpenFile], SourceFile | None] = lambda file: None

    def descriptor(self, file: OpenFile) -> SourceFile | None:
        return file.reader or self.writer_of(file)

    async def reach(self, node: Node, call: Callable[[Target], Awaitable[T]], insist: bool) -> T:
        """Make a call on a node by its name, or through a descriptor once it has none."""
        file = self._files.get(node)
        if file is None or not (descriptor := self.descriptor(file)):
            return await self._whereabouts.reach(file.node if file else node, call, insist)
        with contextlib.closing(descriptor.share()):
            if file.node.parent:
                try:
                    return await self._whereabouts.reach(file.node, call, False)
                except SourceChanged:
                    if not insist:
                        raise
            return await call(descriptor)

    async def open(self, file: OpenFile, who: Who, flags: int, insist: bool = True) -> Opened:
        """Another descriptor, with its caller's rights."""
        opened = await self.reach(file.node, lambda at: self._source.open(who, at, flags), insist)
        self.adopt(file, opened.file)
        return opened

    def adopt(self, file: OpenFile, descriptor: SourceFile, hold: bool = True) -> None:
        """With `hold` it outlives the daemon: the file may have no name by then."""
        descriptor.descriptor.locate = lambda: self._whereabouts.place(file.node)
        if hold:
            self._source.hold(descriptor, file.attrs)

    async def connect(self, file: OpenFile, insist: bool = True) -> Attrs | None:
        """Give it a `reader`. Returns the attributes that it has if it was opened just now."""

        async def open_reader() -> Opened:
            return await self.open(file, file.who, os.O_RDONLY, insist)

        return await self._connect(file, open_reader)

    async def connect_and_read(self, file: OpenFile, insist: bool) -> tuple[Attrs | None, bytes]:
        """The same for a small file, which is read in the same trip."""
        data = b""

        async def read(place: Place) -> Opened:
            nonlocal data
            opened, data = await self._source.open_and_read(file.who, place)
            self.adopt(file, opened.file, hold=False)  # the copy will most likely do
            return opened

        found = await self._connect(file, lambda: self._whereabouts.reach(file.node, read, insist))
        return found, data

    async def stat(self, file: OpenFile, sync: bool) -> Attrs:
        """Raises `SourceChanged` if it has no descriptor, and has left its name."""
        if descriptor := self.descriptor(file):
            return await descriptor.stat(sync)
        who = file.who
        return await self.reach(file.node, lambda at: self._stat(who, at, sync), False)

    async def has_left_its_name(self, file: OpenFile) -> bool:
        if self._whereabouts.has_lost_a_name(file.node):
            return True
        try:
            await self._whereabouts.reach(
                file.node, lambda place: self._source.stat(file.who, place), False
            )
        except SourceChanged:
            return True
        return False

    async def _stat(self, who: Who, target: Target, sync: bool) -> Attrs:
        if isinstance(target, SourceFile):
            return await target.stat(sync)
        return await self._source.stat(who, target, sync)

    async def _connect(
        self, file: OpenFile, open_reader: Callable[[], Awaitable[Opened]]
    ) -> Attrs | None:
        while file.connecting is not None and not file.reader:
            await file.connecting.wait()
        if file.reader:
            return None
        file.connecting = connecting = trio.Event()
        try:
            opened = await open_reader()
        finally:
            connecting.set()
            file.connecting = None
        file.close_reader()
        file.reader = opened.file
        return opened.attrs
