"""When a writer's appends may go from the fast path to the source without us. See `Streak`."""

import contextlib
import errno
import os
from collections.abc import Awaitable, Callable

from cachefs.file.handles import Handle
from cachefs.file.open_file import OpenFile
from cachefs.inodes.states import State
from cachefs.model import CHUNK, Spawn
from cachefs.native.streaks import Streak, StreakTerms
from cachefs.source.source_file import SourceFile

_IDLE_SECONDS = 0.02
# A shorter one would cost more than it saves.
_LEAST_SECONDS = 0.002
# Its thread looks to the link like one call, which must not pass for a hang.
_MOST_SECONDS = 0.24
_MOST_BYTES = 16 * CHUNK  # they stay in memory until it ends


def terms_for(
    handle: Handle, writer: SourceFile, flags: int, pause: float, seconds: float
) -> StreakTerms | None:
    """For a streak of at most this many `seconds`, or None if there can be none."""
    if pause > _IDLE_SECONDS or flags & os.O_DIRECT or writer.link.problem:
        return None
    if writer.inherited_locks:  # a write may have to be tried twice, or be refused
        return None
    if seconds < _LEAST_SECONDS or not _is_undisturbed(handle.file):
        return None
    limits = _MOST_BYTES, min(seconds, _MOST_SECONDS), _IDLE_SECONDS
    return StreakTerms(handle.fh, handle.file.attrs.size, flags, *limits)


def begin(
    handle: Handle,
    writer: SourceFile,
    streak: Streak,
    follow: Callable[[], Awaitable[None]],
    spawn: Spawn,
) -> None:
    file = handle.file.hold()
    file.lock.seize(streak.stop)
    file.writes.set_streak(streak)
    file.changed()
    spawn(_run, handle, writer.share(), streak, follow)


def _is_undisturbed(file: OpenFile) -> bool:
    """Nobody can read or map the file, and no write has to drop pages before its reply."""
    if file.state is not State.WRITING or not file.lock.is_free or file.copy.may_be_mapped:
        return False
    is_alone = file.handles.count == 1 and not (file.handles.readers or file.handles.native())
    return is_alone and file.pages.are_quiet


async def _run(
    handle: Handle, writer: SourceFile, streak: Streak, follow: Callable[[], Awaitable[None]]
) -> None:
    file, code = handle.file, errno.EIO
    try:
        try:
            with contextlib.closing(writer):
                await follow()
        finally:
            if streak.has_written:
                handle.note_write()
            if file.writes.streak:
                file.writes.set_streak(None)
                file.changed()
            file.lock.let_go()
        if streak.strayed:
            await file.pages.before_write_reply(streak.end, streak.strayed, True)
    except OSError as error:
        handle.note_write()
        code = error.errno or errno.EIO
    finally:
        streak.finish(code)
        file.release()
