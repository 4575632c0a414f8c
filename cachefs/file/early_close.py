"""Letting go of a written file on the source before `close` returns.

The kernel tells of every close at once, but only afterwards that it was the last. Meanwhile our
descriptor would keep a program from running, and on SMB any file from being replaced. So such a
file's descriptors are set aside at each close, and taken up again if the handle turns out to live.
"""

import trio

from cachefs.errors import SOURCE_FAULTS, tolerate
from cachefs.file.handles import Handle, Handles
from cachefs.file.open_file import OpenFile
from cachefs.model import Spawn
from cachefs.source.devices import Devices

# Soon, since the right to open the file may not last.
_TAKE_UP_SECONDS = 0.1


class EarlyClose:
    def __init__(self, handles: Handles, devices: Devices, spawn: Spawn) -> None:
        self._handles, self._devices, self._spawn = handles, devices, spawn

    async def after_flush(self, file: OpenFile, handle: Handle) -> None:
        attrs = file.attrs
        is_program = attrs.size > 0 and (handle.wrote_a_program or attrs.mode & 0o111)
        if not (is_program or self._devices.is_smb(attrs.dev)) or not file.node.parent:
            return
        self._spawn(self._take_up, handle)
        for descriptor in self._handles.descriptors(handle):
            await descriptor.set_aside()

    async def _take_up(self, handle: Handle) -> None:
        await trio.sleep(_TAKE_UP_SECONDS)
        for appending in (False, True):
            is_open = self._handles.get(handle.fh) is handle
            if is_open and (descriptor := self._handles.descriptor(handle, appending)):
                with tolerate(SOURCE_FAULTS):  # its next write tries again, and gets the error
                    await descriptor.take_up()
