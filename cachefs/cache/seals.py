"""How a cache file shows that no other program has changed it.

After each change of ours, the file's mtime is set a moment ahead of its ctime. That is its *seal*.
A write or a truncation makes the two equal, and any other change, even one that puts the mtime
back, moves the ctime past it. So one `fstat` tells, and there is nothing to store or hand over.

A broken seal stays broken through our own later changes.
"""

import collections
import contextlib
import errno
import os
import threading
import time
from collections.abc import Callable, Iterator

_LEAD_NANOS = 10_000_000  # as in native/src/transfer/batch.c
_TRIES = 6  # the last one's lead suits a disk that keeps whole seconds
_LOCKS = 64


class SealBroken(OSError):
    """A cache file no longer has the times that cachefs sealed it with."""

    def __init__(self) -> None:
        super().__init__(errno.EIO, "another program changed the cache file")


def is_sealed(stat: os.stat_result) -> bool:
    """The same rule as in native/src/index/delegations.c."""
    return stat.st_mtime_ns > stat.st_ctime_ns


def seal(fd: int) -> None:
    """For a file whose bytes are all ours, or whose chunks will be hashed before any use."""
    now = time.time_ns()
    for attempt in range(_TRIES):
        os.utime(fd, ns=(now, now + _LEAD_NANOS * 4**attempt))
        if is_sealed(stat := os.fstat(fd)):
            return
        now = max(time.time_ns(), stat.st_ctime_ns)
    raise OSError(errno.EIO, "it does not keep the times that a file is given")


class Seals:
    """Owns the count of our changes under way, which leave a seal open. Any thread may call."""

    def __init__(self, tell_fast_path: Callable[[int, bool], None]) -> None:
        self._tell_fast_path = tell_fast_path
        self._changes = collections.Counter[int]()  # under way, for each file
        self._locks = [threading.Lock() for _ in range(_LOCKS)]

    def holds(self, file: int, fd: int) -> bool:
        if is_sealed(os.fstat(fd)):
            return True
        with self._locks[file % _LOCKS]:
            return file in self._changes or is_sealed(os.fstat(fd))

    @contextlib.contextmanager
    def changing(self, file: int, fd: int) -> Iterator[None]:
        with (lock := self._locks[file % _LOCKS]):
            if was_sealed := file in self._changes or is_sealed(os.fstat(fd)):
                self._count(file, 1)
        try:
            yield
        finally:
            if was_sealed:
                with lock:
                    try:
                        if self._changes[file] == 1:
                            seal(fd)
                    finally:
                        self._count(file, -1)

    def _count(self, file: int, step: int) -> None:
        self._changes[file] += step
        self._tell_fast_path(file, self._changes[file] > 0)
        if not self._changes[file]:
            del self._changes[file]
