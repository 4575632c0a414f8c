"""Letting go of a written file on the source before `close` returns.

The kernel tells of every close at once, but only afterwards that it was the last. Meanwhile our
descriptor would keep a program from running, and on SMB any file from being replaced. So such a
file's descriptors are set aside at each close, and taken up again if the handle turns out to live.
"""

import trio

from cachefs.errors import SOURCE_FAULTS, tolerate
from cachefs.file.handles import Handle
from cachefs.model import Spawn
from cachefs.source.devices import Devices

# The right to open the file may not last. But on a busy machine the last close is reported late.
_TAKE_UP_SECONDS = 1.0


async def after_flush(handle: Handle, devices: Devices, spawn: Spawn) -> None:
    attrs = handle.file.attrs
    is_program = attrs.size > 0 and (handle.wrote_a_program or attrs.mode & 0o111)
    if (is_program or devices.opens_hold_names(attrs.dev)) and handle.file.node.parent:
        try:
            for descriptor in handle.descriptors:
                await descriptor.set_aside()
        finally:
            spawn(_take_up, handle, handle.count_close())


async def _take_up(handle: Handle, closes: int) -> None:
    await trio.sleep(_TAKE_UP_SECONDS)
    for descriptor in handle.descriptors if handle.closes == closes else ():
        if descriptor in handle.descriptors:  # it may be released meanwhile
            with tolerate(SOURCE_FAULTS):  # its next write tries again, and gets the error
                await descriptor.take_up()
