"""The handles that Python answers for: one table of plain values, and their source descriptors."""

import dataclasses
import os
from collections.abc import Iterator

from cachefs.model import Who, may_write
from cachefs.native.index import FH_NATIVE, FH_NUMBER, FH_READ_ONLY
from cachefs.source.source_file import SourceFile

NO_DESCRIPTOR = -1


@dataclasses.dataclass
class Handle:
    number: int
    node: int
    flags: int
    who: Who
    is_direct: bool = False  # it skips the page cache
    # A writer's own descriptors. The kernel's writes of mapped pages must not be appended, and
    # fcntl can turn O_APPEND on and off, so it may come to need both.
    in_place: int = NO_DESCRIPTOR
    appending: int = NO_DESCRIPTOR
    is_unflushed: bool = False
    carries_mapped_pages: bool = False  # some that it wrote may be another handle's
    wrote_a_program: bool = False
    pending_error: int = 0  # for its next close or fsync

    @property
    def fh(self) -> int:
        return self.number if may_write(self.flags) else self.number | FH_READ_ONLY


class Handles:
    def __init__(self) -> None:
        self._by_number: dict[int, Handle] = {}
        self._writers: dict[int, dict[int, Handle]] = {}  # by node
        self._descriptors: dict[int, SourceFile] = {}
        self._last_number = 0

    def __len__(self) -> int:
        return len(self._by_number)

    def __iter__(self) -> Iterator[Handle]:
        return iter(self._by_number.values())

    def get(self, fh: int | None) -> Handle | None:
        """None for a native handle."""
        return None if fh is None or fh & FH_NATIVE else self._by_number.get(fh & FH_NUMBER)

    def add(self, node: int, flags: int, who: Who, number: int = 0) -> Handle:
        """A `number` is that of a handle which the kernel has already."""
        while not number or number in self._by_number:
            number = self._last_number = self._last_number % FH_NUMBER + 1
        self._by_number[number] = handle = Handle(number, node, flags, who)
        if may_write(flags):
            self._writers.setdefault(node, {})[number] = handle
        return handle

    def remove(self, handle: Handle) -> None:
        del self._by_number[handle.number]
        if may_write(handle.flags):
            del self._writers[handle.node][handle.number]
            if not self._writers[handle.node]:
                del self._writers[handle.node]
        for descriptor in self.descriptors(handle):
            del self._descriptors[descriptor.descriptor.number]
            descriptor.close()

    def move(self, old: int, new: int) -> None:
        """Their file has another node now, since the kernel passes `old` through."""
        for handle in self._by_number.values():
            if handle.node == old:
                handle.node = new
        if writers := self._writers.pop(old, None):
            self._writers[new] = writers

    def writers(self, node: int) -> list[Handle]:
        return list(self._writers.get(node, {}).values())

    def attach(self, handle: Handle, descriptor: SourceFile) -> None:
        self._descriptors[number := descriptor.descriptor.number] = descriptor
        if descriptor.flags & os.O_APPEND:
            handle.appending = number
        else:
            handle.in_place = number

    def descriptor(self, handle: Handle, appending: bool) -> SourceFile | None:
        return self._descriptors.get(handle.appending if appending else handle.in_place)

    def descriptors(self, handle: Handle) -> list[SourceFile]:
        numbers = handle.in_place, handle.appending
        return [self._descriptors[number] for number in numbers if number != NO_DESCRIPTOR]
