"""Files that a worker has made ahead of us: see src/fuse/creates.c."""

from typing import NamedTuple

import trio

from cachefs.native import _native

allow = _native.allow_creates
answer = _native.answer_create
fail = _native.fail_create


class Creation(NamedTuple):
    """Its request waits for `answer` or `fail`."""

    request: int
    folder: int
    name: bytes
    flags: int
    error: int
    fd: int  # with no error, it is the receiver's
    packed: bytes
    seconds: float  # on the source


class CreationQueue:
    """Owns the bell that rings for them."""

    def __init__(self) -> None:
        self._bell = _native.start_creates()

    async def take(self) -> list[Creation]:
        await trio.lowlevel.wait_readable(self._bell)
        return list(map(Creation._make, _native.take_creations()))
