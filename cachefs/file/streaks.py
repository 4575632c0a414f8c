"""When a writer's appends may go from the front to the source without us. See `Streak`."""

import contextlib
import errno
import os

from cachefs.file.handles import Handle
from cachefs.file.node import Kernel
from cachefs.file.open_file import OpenFile, OpenFiles
from cachefs.file.pages import PageCache
from cachefs.file.state import State
from cachefs.file.writing import Writing
from cachefs.model import CHUNK, NEVER, Spawn
from cachefs.native.streaks import Streak, StreakTerms
from cachefs.source.source_file import SourceFile

_IDLE_SECONDS = 0.02
# A shorter one would cost more than it saves.
_LEAST_SECONDS = 0.002
# Its thread looks to the link like one call, which must not pass for a hang.
_MOST_SECONDS = 0.24
_MOST_BYTES = 16 * CHUNK  # they stay in memory until it ends


class Streaks:
    def __init__(
        self, files: OpenFiles, writing: Writing, pages: PageCache, kernel: Kernel, spawn: Spawn
    ) -> None:
        self._files, self._writing, self._pages = files, writing, pages
        self._kernel, self._spawn = kernel, spawn

    def consider(self, handle: Handle, writer: SourceFile, flags: int, pause: float) -> None:
        """Before the reply to a write at the end of the file, which came after such a `pause`."""
        file = self._files.by_node[handle.node]
        if pause > _IDLE_SECONDS or flags & os.O_DIRECT or writer.link.problem:
            return
        if writer.inherited_locks:  # a write may have to be tried twice, or be refused
            return
        seconds = self._writing.seconds_to_stat(file)
        if seconds < _LEAST_SECONDS or not self._is_undisturbed(file):
            return
        limits = _MOST_BYTES, min(seconds, _MOST_SECONDS), _IDLE_SECONDS
        terms = StreakTerms(handle.fh, file.attrs.size, flags, *limits)
        if streak := self._kernel.begin_streak(terms):
            file.gate.hold(streak.stop)
            file.streak = streak
            file.changed()
            self._files.acquire(file.node)
            self._spawn(self._run, file, handle, writer.share(), streak, seconds <= _MOST_SECONDS)

    def _is_undisturbed(self, file: OpenFile) -> bool:
        """Nobody can read or map the file, and no write has to drop pages before its reply."""
        if file.state is not State.WRITING or not file.gate.is_free or file.may_be_mapped:
            return False
        is_alone = file.handles == 1 and not file.readers and not self._files.native_opens(file)
        return is_alone and not file.drops and file.watch_reads_until == NEVER

    async def _run(
        self, file: OpenFile, handle: Handle, writer: SourceFile, streak: Streak, may_stat: bool
    ) -> None:
        code = errno.EIO
        try:
            try:
                with contextlib.closing(writer):
                    await self._writing.follow_streak(file, writer, streak, may_stat)
            finally:
                handle.is_unflushed |= streak.has_written
                if file.streak:
                    file.streak = None
                    file.changed()
                file.gate.let_go()
            if streak.strayed:
                await self._pages.before_write_reply(file, streak.end, streak.strayed, True)
        except OSError as error:
            handle.is_unflushed, code = True, error.errno or errno.EIO
        finally:
            streak.finish(code)
            self._files.release(file)
