"""How a cache file shows that no other program has changed it.

After each change of ours, the file's mtime is set a moment ahead of its ctime. That is its *seal*.
A write or a truncation makes the two equal, and any other change, even one that puts the mtime
back, moves the ctime past it. So one `fstat` tells, and there is nothing to store or hand over.

A broken seal stays broken through our own later changes.
"""

import contextlib
import errno
import os
from collections.abc import Iterator

from cachefs.errors import os_error
from cachefs.native import _native


class SealBroken(OSError):
    """A cache file no longer has the times that cachefs sealed it with."""

    def __init__(self) -> None:
        super().__init__(errno.EIO, "another program changed the cache file")


def is_sealed(stat: os.stat_result) -> bool:
    """The same rule as in native/src/index/seals.c."""
    return stat.st_mtime_ns > stat.st_ctime_ns


def seal(fd: int) -> None:
    """For a file whose bytes are all ours, or whose chunks will be hashed before any use."""
    _raise_for(_native.seal(fd))


def check_seal(fd: int) -> None:
    """It holds during our own changes too."""
    if (code := _native.check_seal(fd)) == errno.EBADMSG:
        raise SealBroken
    _raise_for(code)


@contextlib.contextmanager
def changing(fd: int) -> Iterator[None]:
    change = _native.begin_change(fd)
    try:
        yield
    finally:
        _raise_for(_native.end_change(change))


def _raise_for(code: int) -> None:
    if code:
        raise os_error(code)
