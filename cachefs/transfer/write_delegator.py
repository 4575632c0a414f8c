"""When the engine serves a handle's writes without us, and on what terms.

A write delegation has the file's lock, so whoever else needs the file recalls it. So does the next
tick of file/closer.py, which bounds how long we hear nothing.
"""

import errno
import functools
import os
from collections.abc import Callable

from cachefs.errors import os_error
from cachefs.file.handles import Handle
from cachefs.file.open_file import OpenFile
from cachefs.inodes.states import State
from cachefs.model import CHUNK, Spawn
from cachefs.native.writes import Report, Requests, Terms, WriteDelegation
from cachefs.quirks import formats
from cachefs.source.source_file import SourceFile
from cachefs.transfer.copy_updater import CopyUpdater, Room
from cachefs.transfer.stat_allowance import StatAllowance
from cachefs.transfer.write_through import WriteThrough

_PAUSE_SECONDS = 0.1  # writes that are closer together than this are a run
_LEAST_ROOM, _MOST_ROOM, _GROWTH = CHUNK // 4, 64 * CHUNK, 4
_MOST_SKIPS = 63


class WriteDelegator:
    """Owns how much room one file's next delegation gets, and how long it must wait for one."""

    def __init__(
        self,
        file: OpenFile,
        through: WriteThrough,
        updater: CopyUpdater,
        allowance: StatAllowance,
        spawn: Spawn,
    ) -> None:
        self._file, self._through, self._updater = file, through, updater
        self._allowance, self._spawn = allowance, spawn
        self._room_ahead = _LEAST_ROOM
        # Each delegation that comes to nothing doubles the writes until the next try.
        self._skips = self._skipped = 0

    def adopt(
        self, handle: Handle, writer: SourceFile, delegation: WriteDelegation
    ) -> Callable[[Report], None]:
        self._begin(writer, delegation)
        return functools.partial(self._spawn, self._end, handle, writer, Room(), False)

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
        appends = bool(writer.flags & os.O_APPEND)
        unkept = 0 if appends else file.overwrites.unkept_bytes()
        if unkept is None or epoch != file.copy.epoch or not self._may_go_on(handle, writer):
            return room.give_back()
        writer = file.source.past_locks(writer)
        requests = Requests(file.node.id, handle.fh, max(start, unkept), end)
        is_watched = file.state is State.STABLE
        seconds = self._allowance.seconds * is_watched
        terms = Terms(file.attrs.pack(), is_watched, is_watched, appends, False, seconds)
        on_end = functools.partial(self._spawn, self._end, handle, writer, room, is_watched)
        if not (delegation := writer.delegate(room.spool, terms, requests, on_end)):
            return room.give_back()
        self._begin(writer, delegation)
        if not is_watched:
            file.provisional.note_unwatched_write()

    def _is_alone(self, handle: Handle, writer: SourceFile) -> bool:
        """No reader would wait for it or miss a write, and no reply has to wait for a drop."""
        file, handles = self._file, self._file.handles
        locks = file.source.past_locks(writer).inherited_locks
        if handle.is_direct or locks or writer.link.problem:
            return False
        if not (file.lock.is_free and file.pages.are_quiet) or file.aliases:
            return False
        return handles.count == 1 and not (handles.native() or handles.are_passed_through())

    def _may_go_on(self, handle: Handle, writer: SourceFile) -> bool:
        """The first write that is not watched comes to us. A mapping must show each at once."""
        file = self._file
        is_watched = file.state is State.STABLE and self._allowance.seconds > 0
        if not (is_watched or file.state is State.WRITING):
            return False
        return not (file.cached and file.copy.may_be_mapped) and self._is_alone(handle, writer)

    def _begin(self, writer: SourceFile, delegation: WriteDelegation) -> None:
        file = self._file.hold()
        file.lock.seize(delegation.recall)
        file.writes.begin_delegation(writer.share(), delegation)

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
