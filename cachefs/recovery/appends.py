"""A write with O_APPEND, which the last daemon may have made already, whole or in part."""

import contextlib
import errno
import os

from cachefs import logs
from cachefs.errors import os_error
from cachefs.file.handles import Handle
from cachefs.file.open_file import OpenFile
from cachefs.inodes.states import FOLLOWS_SOURCE, RETIRED
from cachefs.model import CHUNK, Bytes
from cachefs.recovery.intents import Intent
from cachefs.vfs.io import Io

# Of what other machines have appended since.
_MOST_SEARCHED = 64 * CHUNK


async def append(
    io: Io, intent: Intent, handle: Handle, offset: int, data: Bytes, flags: int
) -> int:
    file, landed = handle.file, 0
    if earlier := intent.earlier:
        if earlier.is_done:
            return earlier.size
        await file.check.wait()
        size = (await file.source.stat(sync=True)).size
        if landed := await _find_landed(file, earlier.size, size, data):
            await _note_landed(handle, size)
    if landed and not handle.is_direct:
        await file.pages.before_write_reply(offset, landed, offset + landed != file.attrs.size)
    if landed < len(data):
        # The note of a part that has landed must stand, should this daemon die too.
        before = None if landed else intent.begin
        landed += await io.write(handle, offset + landed, data[landed:], flags, False, before)
    intent.note_written(landed)
    return landed


async def _note_landed(handle: Handle, size: int) -> None:
    """The next append must start after this one, or could be taken for it."""
    file, writer = handle.file, await handle.writer(appending=True)
    async with file.lock.exclusive():
        if file.state in FOLLOWS_SOURCE or file.state in RETIRED:  # the others are checked
            file.writes.wrote(writer, max(file.attrs.size, size))


async def _find_landed(file: OpenFile, size_before: int, size_now: int, data: Bytes) -> int:
    """Raises EIO if the source does not tell."""
    if not (grown := size_now - size_before):
        return 0
    if 0 < grown <= _MOST_SEARCHED:
        try:
            reader = (await file.source.open(file.source.who, os.O_RDONLY)).file
        except PermissionError:
            if grown == len(data):
                return grown
        else:
            with contextlib.closing(reader):
                tail = await reader.read(size_before, grown, grown, sync=True)
            if data in tail:
                return len(data)
            return len(tail) if tail == data[: len(tail)] else 0  # a kill can cut a write short
    logs.fault(file.node.name, "the last daemon died in an append, and its outcome is not known")
    raise os_error(errno.EIO)
