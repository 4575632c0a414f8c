"""The files that a job reads from a NAS where neither a mount nor the library can see it.

Those lie outside its sources, or are read by a static program. Nothing reports them, so the job's
open files are looked at now and then. That finds what takes time, and misses the rest.
"""

import contextlib
import errno
import os
import signal
import stat
import threading
import time
from collections.abc import Iterator, Sequence
from pathlib import Path

from cachefs.errors import PROCESS_UNSEEN, SOURCE_FAULTS, tolerate
from cachefs.model import relative_to
from cachefs.system import mounts

_FIRST_PAUSE_SECONDS, _LAST_PAUSE_SECONDS = 0.1, 2.0
_SHARE_OF_THE_TIME = 0.005
_MOST_FILES = 1000
_LIBRARY = b"preload"  # in the name of its file, and of a copy


class Strays:
    """Owns the thread that looks, and the sizes of the files that it has found."""

    def __init__(self, sources: Sequence[bytes]) -> None:
        self._sources, self._ended = sources, threading.Event()
        self._found: dict[bytes, int] = {}

    def start(self) -> None:
        """The thread must take none of the signals that are meant for the job."""
        mask = signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())
        with contextlib.suppress(RuntimeError):  # the user may start no more threads
            threading.Thread(target=self._watch, daemon=True).start()
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)

    def end(self) -> dict[bytes, int]:
        self._ended.set()
        return self._found.copy()

    def look(self) -> None:
        for pid in _descendants(os.getpid()):
            # A process that is exiting has no mount table, and gives EINVAL for it.
            with tolerate(PROCESS_UNSEEN | SOURCE_FAULTS | {errno.EINVAL}):
                self._look_at(pid)

    def _watch(self) -> None:
        pause, took = _FIRST_PAUSE_SECONDS, 0.0
        while len(self._found) < _MOST_FILES:
            if self._ended.wait(max(pause, took / _SHARE_OF_THE_TIME)):
                return
            began = time.thread_time()
            self.look()
            pause, took = min(1.5 * pause, _LAST_PAUSE_SECONDS), time.thread_time() - began

    def _look_at(self, pid: int) -> None:
        table, process = mounts.table(pid), Path(f"/proc/{pid}")
        for link in (process / "fd").iterdir():
            with tolerate(PROCESS_UNSEEN | SOURCE_FAULTS):
                path = os.readlink(bytes(link))
                if not (mount := mounts.holding(path, table)) or mount.is_ours:
                    continue
                is_in_source = any(relative_to(path, top) for top in self._sources)
                if path in self._found or not (is_in_source or mount.is_remote):
                    continue
                if is_in_source and _LIBRARY in (process / "maps").read_bytes():
                    continue  # the library tells of those itself
                is_read_only = not link.lstat().st_mode & stat.S_IWUSR
                if is_read_only and stat.S_ISREG((found := link.stat()).st_mode):
                    self._found[path] = found.st_size


def _descendants(pid: int) -> Iterator[int]:
    """But for keepers and their daemons."""
    with tolerate(PROCESS_UNSEEN | SOURCE_FAULTS):
        for thread in Path(f"/proc/{pid}/task").iterdir():
            with tolerate(PROCESS_UNSEEN):
                for child in map(int, (thread / "children").read_bytes().split()):
                    if b"\0-m\0cachefs." not in Path(f"/proc/{child}/cmdline").read_bytes():
                        yield child
                        yield from _descendants(child)
