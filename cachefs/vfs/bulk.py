"""Files that a job makes in bulk, as tar does. The engine writes, stamps and closes them alone.

To watch a small file's writes takes more calls than to fetch it again, and a copy that is not
watched lasts only one TTL. So these files get no copy until they are read, and then nothing needs
their `OpenFile`, which would cost more than all of their calls on a fast NAS. It is *deferred*:
whatever asks for the file or its handle has it made, and from there on it is like any other.

While a bulk lasts, the engine also makes each file on the source before we hear of it.
"""

import functools
import os
from collections.abc import Callable

import trio

from cachefs.config import Config
from cachefs.file.files import Files
from cachefs.inodes.node import Node
from cachefs.inodes.states import Event, State
from cachefs.model import NEVER, Attrs, Who
from cachefs.native import creates
from cachefs.native.writes import NO_END, Report, Requests, Terms, WriteDelegation
from cachefs.quirks import formats
from cachefs.source.source_file import SourceFile

# A bulk begins after this many new files, with no longer pause between two.
_FILES_BEFORE, _PAUSE_SECONDS = 16, 0.1
_USEFUL_SECONDS = 60  # a copy that lasts this long is kept even so
_PROGRAMS = b"\0".join(formats.PROGRAM_MAGICS)


class _NewFile:
    """Owns its descriptor and a reference to its node, until an `OpenFile` takes them over."""

    delegation: WriteDelegation

    def __init__(self, node: Node, number: int, writer: SourceFile, flags: int, who: Who) -> None:
        self.node, self.number, self.writer = node, number, writer
        self.flags, self.who = flags, who


class BulkFiles:
    """Owns the length of the mount's present run of new files, and those that are deferred."""

    def __init__(self, config: Config, files: Files) -> None:
        self._is_used, self._files, self._inodes = config.fast_path, files, files.inodes
        self._count, self._latest = 0, NEVER
        self._taken: dict[int, _NewFile] = {}
        # For those that have come into use: what to call at the end of their delegation.
        self._on_end: dict[_NewFile, Callable[[Report], None]] = {}

    def take(self, node: Node, writer: SourceFile, flags: int, who: Who) -> int:
        """The fh of a file that was just made, or 0 if it is not for us. `delegate` must follow."""
        before, self._latest = self._latest, trio.current_time()
        self._count = self._count + 1 if self._latest - before < _PAUSE_SECONDS else 1
        if self._count <= _FILES_BEFORE or not self._suits(node, flags):
            return 0
        number = self._files.handles.new_number()
        self._taken[number] = _NewFile(node, number, writer, flags, who)
        source, device = self._files.source, node.attrs.dev
        seconds = _PAUSE_SECONDS * source.has_spare_descriptors()
        creates.allow(seconds, device, source.clocks.ahead(device))
        return number

    def end(self) -> bool:
        """End the present bulk. Returns whether the engine is still making one of its files."""
        self._count = 0
        return creates.allow(0, 0, 0) > 0

    def delegate(self, fh: int, shown_ino: int) -> None:
        """Before the reply to a create, once that has attributes which the kernel may keep."""
        if not (new := self._taken.pop(fh, None)):
            return
        files, node, attrs = self._files, new.node, new.node.attrs
        self._inodes.table.hold(node)
        node.note_pages_used()
        node.note_pages_stale()  # its writes are not watched
        files.lifecycle.apply(node, Event.WROTE)
        files.source.hold(new.writer, attrs)
        files.log.note_deferred_handle(fh, new.flags, new.writer)
        # The others are set aside at each close: see early_close.py.
        closes = not (attrs.mode & 0o111 or files.source.devices.opens_hold_names(attrs.dev))
        requests = Requests(node.id, fh, 0, NO_END, shown_ino, new.who is None, closes, _PROGRAMS)
        on_end = functools.partial(self._end, new)
        delegation = new.writer.delegate(None, Terms(node.packed, True), requests, on_end)
        assert delegation, "a new descriptor is fit to be lent"
        new.delegation = delegation
        files.deferred.add(node.id, fh, functools.partial(self._bring_into_use, new))

    def _suits(self, node: Node, flags: int) -> bool:
        inodes = self._inodes
        if not self._is_used or flags & (os.O_ACCMODE | os.O_APPEND) != os.O_WRONLY:
            return False
        if node.state is not State.STABLE or not node.parent or node.attrs.size:
            return False
        if inodes.protect and inodes.protect.match(inodes.table.path(node)):
            return False
        end = inodes.expiry.provisional_end(node)
        return end is not None and end - self._latest < _USEFUL_SECONDS

    def _bring_into_use(self, new: _NewFile) -> None:
        files = self._files
        files.deferred.remove(new.node.id, new.number)
        handle = files.begin_new(new.node, new.writer, new.flags, new.who, new.number)
        files.handles.hand_over(handle, is_direct=False)
        assert handle.file.write_delegator
        self._on_end[new] = handle.file.write_delegator.adopt(handle, new.writer, new.delegation)
        self._inodes.table.forget(new.node, 1)

    def _end(self, new: _NewFile, report: Report) -> None:
        found = report.found if report.release and report.is_flushed else None
        if new not in self._on_end:
            if found and found.size == report.size:
                self._close(new, found)
                return report.answer_release()
            self._bring_into_use(new)
        self._on_end.pop(new)(report)

    def _close(self, new: _NewFile, found: Attrs) -> None:
        files, node = self._files, new.node
        files.deferred.remove(node.id, new.number)
        files.log.forget_handle(new.number)
        new.writer.descriptor.close(is_urgent=False)
        files.lifecycle.apply(node, Event.STAMPED, found)
        files.revalidator.note_writer_closed(node)
        if files.cache.records.paths.may_hold(key := self._inodes.paths.key(node)):
            files.cache.catalog.discard_path(key)  # of an earlier file
        files.lifecycle.detach(node, trio.current_time())
