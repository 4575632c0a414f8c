"""The program that reads byte ranges ahead of a job, into the kernel's pages.

The cache holds whole chunks, so a row of 100 KB would draw ten times its size from the source. The
kernel's pages are as fine as a row, and they take no room in the cache. They are asked for through
the job's own path, so they are the pages that its read will look for, and as fresh.
"""

import collections
import contextlib
import os
import pickle
import stat
import sys
import threading
import time

from cachefs.announce.feed import LEAD, locate_for_job
from cachefs.control.client import Locator
from cachefs.errors import SOURCE_FAULTS, UserError, tolerate

_STEP = 128 << 10  # the kernel cuts longer advice short
# More would only queue up before the job's other reads.
_STEPS_IN_FLIGHT = 12
_OPEN_FILES = 64
_TICK_SECONDS = 0.005
# For this long after its last range, a loader's workers may still be on their way to the files.
_LINGER_SECONDS = 10.0


class RangeReader:
    """Owns the files that it has open. One thread listens to the job, and another reads."""

    def __init__(self, size: int) -> None:
        self._taken = 0  # the job has been given the positions before this
        self._locator, self._size = Locator(), size
        self._new = collections.deque[tuple[int, bytes, int, int]](maxlen=LEAD)
        # The position and length of each step that the job has not been given, and their sum.
        self._ahead, self._ahead_bytes = collections.deque[tuple[int, int]](), 0
        self._in_flight = collections.deque[tuple[int, int]]()  # a descriptor, and a last byte
        # Each path's descriptor and latest position. A file that is closed may lose its pages.
        self._files = collections.OrderedDict[bytes, tuple[int | None, int]]()
        self._is_complete = False

    def listen(self) -> None:
        """The process ends when the job closes the pipe, since it has nothing to save."""
        # Not sys.stdin, whose lock the interpreter needs when it exits.
        with open(0, "rb") as job, contextlib.suppress(EOFError, pickle.UnpicklingError):
            while True:
                ranges, self._taken, is_complete = pickle.load(job)
                self._new += ranges
                self._is_complete = is_complete
        os._exit(0)

    def read(self) -> None:
        while not self._is_complete or self._new:
            if self._new:
                self._advise(*self._new.popleft())
            else:
                time.sleep(_TICK_SECONDS)
        time.sleep(_LINGER_SECONDS)

    def _advise(self, position: int, path: bytes, offset: int, length: int) -> None:
        is_long_past = (self._taken - position - 1) * length > self._size
        if is_long_past or (fd := self._descriptor(path, position)) is None:
            return
        for start in range(offset, offset + min(length, self._size), _STEP):
            step = min(_STEP, offset + length - start)
            while self._lead() + step > self._size:
                time.sleep(_TICK_SECONDS)
            self._ahead.append((position, step))
            self._ahead_bytes += step
            with tolerate(SOURCE_FAULTS):
                os.posix_fadvise(fd, start, step, os.POSIX_FADV_WILLNEED)
                self._in_flight.append((fd, start + step - 1))
                if len(self._in_flight) >= _STEPS_IN_FLIGHT:
                    earlier, last_byte = self._in_flight.popleft()
                    os.pread(earlier, 1, last_byte)  # it returns once that step has arrived

    def _lead(self) -> int:
        while self._ahead and self._ahead[0][0] < self._taken:
            self._ahead_bytes -= self._ahead.popleft()[1]
        return self._ahead_bytes

    def _descriptor(self, path: bytes, position: int) -> int | None:
        if path not in self._files and len(self._files) == _OPEN_FILES:
            while next(iter(self._files.values()))[1] >= self._taken:
                time.sleep(_TICK_SECONDS)
            self._close_oldest()
        fd = self._files.pop(path)[0] if path in self._files else self._open(path)
        self._files[path] = fd, position
        return fd

    def _open(self, path: bytes) -> int | None:
        with contextlib.suppress(UserError, ValueError), tolerate(SOURCE_FAULTS):
            locate_for_job(self._locator, os.fsdecode(path))
            if stat.S_ISREG(os.stat(path).st_mode):
                fd = os.open(path, os.O_RDONLY)
                os.posix_fadvise(fd, 0, 0, os.POSIX_FADV_RANDOM)
                return fd
        return None

    def _close_oldest(self) -> None:
        self._in_flight.clear()
        if (fd := self._files.popitem(last=False)[1][0]) is not None:
            with tolerate(SOURCE_FAULTS):
                os.close(fd)


if __name__ == "__main__":
    reader = RangeReader(int(sys.argv[1]))
    threading.Thread(target=reader.listen, daemon=True).start()
    reader.read()
