"""When the engine serves a handle's writes without us, and on what terms.

A write delegation has the file's lock, so whoever else needs the file recalls it. So does the next
tick of file/closer.py, which bounds how long we hear nothing.
"""

import errno
import functools
import os

import trio

from cachefs.errors import os_error
from cachefs.file.handles import Handle
from cachefs.file.open_file import OpenFile
from cachefs.inodes.states import State
from cachefs.model import CHUNK, NEVER, Spawn
from cachefs.native.writes import NO_END, Report, Requests, Terms, WriteDelegation
from cachefs.quirks import formats
from cachefs.source.devices import Devices
from cachefs.source.source_file import SourceFile
from cachefs.transfer.copy_updater import CopyUpdater, Room
from cachefs.transfer.stat_allowance import StatAllowance
from cachefs.transfer.write_through import WriteThrough

_PAUSE_SECONDS = 0.1  # writes, or new files, that are closer together than this are a run
_LEAST_ROOM, _MOST_ROOM, _GROWTH = CHUNK // 4, 64 * CHUNK, 4
_MOST_SKIPS = 63
_FILES_BEFORE_BULK = 32
_LULL_SECONDS = 0.01
_PROGRAMS = b"\0".join(formats.PROGRAM_MAGICS)


class NewFiles:
    """Owns the length of the mount's present run of new files.

    To watch a small file's writes takes more calls than to fetch it again, and a copy that is not
    watched lasts only one TTL. So what a job makes in bulk, as tar does, is cached when it is read.
    """

    def __init__(self) -> None:
        self._count, self._latest = 0, NEVER
        self._closed: set[WriteDelegation] = set()

    async def await_next(self, closed: WriteDelegation, ended: trio.Event) -> None:
        """Work on a closed file would hold up the next create. While that writes, we are idle."""
        self._closed.add(closed)
        try:
            with trio.move_on_after(_LULL_SECONDS):
                await ended.wait()
        finally:
            self._closed.discard(closed)

    def count_one(self) -> bool:
        """Returns whether it is one of a bulk."""
        for delegation in self._closed:
            delegation.recall()
        before, self._latest = self._latest, trio.current_time()
        self._count = self._count + 1 if self._latest - before < _PAUSE_SECONDS else 1
        return self._count > _FILES_BEFORE_BULK


class WriteDelegator:
    """Owns how much room one file's next delegation gets, and how long it must wait for one."""

    def __init__(
        self,
        file: OpenFile,
        through: WriteThrough,
        updater: CopyUpdater,
        allowance: StatAllowance,
        new_files: NewFiles,
        devices: Devices,
        spawn: Spawn,
    ) -> None:
        self._file, self._through, self._updater = file, through, updater
        self._allowance, self._new_files = allowance, new_files
        self._devices, self._spawn = devices, spawn
        self._room_ahead = _LEAST_ROOM
        # Each delegation that comes to nothing doubles the writes until the next try.
        self._skips = self._skipped = 0
        self._ended = trio.Event()

    def expect_first(self, handle: Handle, shown_ino: int) -> None:
        file, attrs = self._file, self._file.attrs
        if not self._new_files.count_one() or not file.provisional.would_be_brief:
            return
        is_blank = file.state is State.STABLE and not attrs.size and not file.copy.live
        only_writes = handle.flags & os.O_ACCMODE == os.O_WRONLY
        if not (only_writes and is_blank) or file.overwrites.unkept_bytes() != 0:
            return
        if len(writers := handle.descriptors) == 1 and self._is_alone(handle, writers[0]):
            # The others are set aside at each close: see vfs/early_close.py.
            closes = not (attrs.mode & 0o111 or self._devices.is_smb(attrs.dev))
            extras = shown_ino, handle.who is None, closes, _PROGRAMS
            requests = Requests(file.node.id, handle.fh, 0, NO_END, *extras)
            self._delegate(handle, writers[0], Room(), requests, 0)

    async def expect_more(
        self, handle: Handle, writer: SourceFile, span: tuple[int, int], pause: float
    ) -> None:
        file = self._file
        if pause > _PAUSE_SECONDS or not self._may_go_on(handle, writer):
            return
        self._skipped += 1
        if self._skipped <= self._skips:
            return
        self._skipped, self._skips = 0, min(2 * self._skips + 1, _MOST_SKIPS)
        epoch, ahead = file.copy.epoch, max(self._room_ahead, _GROWTH * (span[1] - span[0]))
        if not (reserved := await self._updater.reserve_ahead(span[1], ahead)):
            return
        room, (start, end) = reserved
        unkept = 0 if writer.flags & os.O_APPEND else file.overwrites.unkept_bytes()
        if unkept is None or epoch != file.copy.epoch or not self._may_go_on(handle, writer):
            return room.give_back()
        requests = Requests(file.node.id, handle.fh, max(start, unkept), end)
        seconds = self._allowance.seconds if file.state is State.STABLE else 0
        if self._delegate(handle, writer, room, requests, seconds) and not seconds:
            file.provisional.note_unwatched_write()

    async def before_release(self) -> None:
        if delegation := self._file.writes.delegation:
            await self._new_files.await_next(delegation, self._ended)
            await self._file.writes.recall()

    def _is_alone(self, handle: Handle, writer: SourceFile) -> bool:
        """No other handle would wait for it, and no write has to drop pages before its reply."""
        file = self._file
        if handle.is_direct or writer.inherited_locks or writer.link.problem:
            return False
        if not (file.lock.is_free and file.pages.are_quiet) or file.aliases:
            return False
        return file.handles.count == 1 and not file.handles.native()

    def _may_go_on(self, handle: Handle, writer: SourceFile) -> bool:
        """The first write that is not watched comes to us. A mapping must show each at once."""
        file = self._file
        is_watched = file.state is State.STABLE and self._allowance.seconds > 0
        if not (is_watched or file.state is State.WRITING):
            return False
        return not (file.cached and file.copy.may_be_mapped) and self._is_alone(handle, writer)

    def _delegate(
        self, handle: Handle, writer: SourceFile, room: Room, requests: Requests, seconds: float
    ) -> bool:
        file, appends = self._file, bool(writer.flags & os.O_APPEND)
        is_stable, is_watched = file.state is State.STABLE, seconds > 0
        terms = Terms(file.attrs.pack(), is_stable, is_watched, appends, False, seconds)
        on_end = functools.partial(self._spawn, self._end, handle, writer, room, is_watched)
        if not (delegation := writer.delegate(room.spool, terms, requests, on_end)):
            room.give_back()
            return False
        self._ended = trio.Event()
        file.hold()
        file.lock.seize(delegation.recall)
        file.writes.begin_delegation(writer.share(), delegation)
        return True

    async def _end(
        self, handle: Handle, writer: SourceFile, room: Room, is_watched: bool, report: Report
    ) -> None:
        file, code = self._file, errno.EIO
        try:
            try:
                with room:
                    await self._settle(handle, writer, room, is_watched, report)
            finally:
                file.writes.end_delegation()
                file.lock.let_go()
                writer.close()
                self._ended.set()
            if report.has_strayed:
                await file.pages.before_write_reply(report.size, 0, True)
            if report.unanswered:
                await file.writes.until_visible()
            code = 0
        except OSError as error:
            code = error.errno or errno.EIO
        finally:
            report.finish_requests(code)
            file.release()

    async def _settle(
        self, handle: Handle, writer: SourceFile, room: Room, is_watched: bool, report: Report
    ) -> None:
        if report.is_flushed:
            handle.note_flushed()
        elif report.written or report.error:
            handle.note_write()
        if report.head:
            handle.note_first_bytes(formats.of(report.head).is_program)
        if report.written:
            self._skips = 0
            self._room_ahead = min(max(_LEAST_ROOM, _GROWTH * report.written), _MOST_ROOM)
            self._allowance.earn()
        if report.error:
            if report.is_flushed:
                self._file.provisional.note_refusal()
            await self._through.recover(writer, report.size, report.last)
            raise os_error(report.error)
        await self._through.settle(writer, room, report, is_watched)
