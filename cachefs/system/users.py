"""The processes that may yet use a mount, though they hold nothing in it.

Reading /proc can wait for a process that waits for the mount, so keep these calls off the loop.
"""

import os
import struct
import time
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from cachefs.errors import EXHAUSTED, PROCESS_UNSEEN, tolerate
from cachefs.system import processes

_MAX_PIDS = 1 << 22
_STAMP = struct.Struct("=I")
# Three rows of stamps, by pid. The fast path writes the first too: see native/src/fuse/openers.c.
_USED, _EXCUSED, _CLAIMED = 0, _MAX_PIDS, 2 * _MAX_PIDS
# No process has pid 0, so those places are free.
_MADE_AT, _SIGNALLED_AT, _MOUNTED_AGAIN_AT = _USED, _EXCUSED, _CLAIMED
_VISITS = 3 * _MAX_PIDS
_TICKS = os.sysconf("SC_CLK_TCK")
_COARSE = 10  # ticks, so that years of them fit a stamp
_SHELLS = {"sh", "bash", "dash", "ash", "zsh", "ksh", "mksh", "csh", "tcsh", "fish", "nu"}


class Process(NamedTuple):
    pid: int
    name: str
    parent: int
    group: int
    has_terminal: bool
    started: int  # in ticks since boot

    def __str__(self) -> str:
        return f"PID {self.pid} ({self.name})"


def find(pid: int) -> Process | None:
    head = tail = b""
    with tolerate(PROCESS_UNSEEN | EXHAUSTED):
        head, _, tail = Path(f"/proc/{pid}/stat").read_bytes().rpartition(b") ")
    fields = tail.split()
    if not fields or (fields[0] in b"ZX" and int(fields[17]) <= 1):
        return None
    name = os.fsdecode(head.partition(b"(")[2])
    return Process(pid, name, int(fields[1]), int(fields[2]), fields[4] != b"0", int(fields[19]))


def everyone() -> Iterator[Process]:
    return filter(None, map(find, processes.all_pids()))


def lineage(pid: int) -> list[Process]:
    """The process, its parent, and so on."""
    line: list[Process] = []
    while pid and (process := find(pid)) and process not in line:
        line.append(process)
        pid = process.parent
    return line


def _is_interactive_shell(process: Process) -> bool:
    if process.has_terminal and process.name in _SHELLS:
        with tolerate(PROCESS_UNSEEN | EXHAUSTED):
            arguments = Path(f"/proc/{process.pid}/cmdline").read_bytes().split(b"\0")[1:-1]
            is_given_a_script = any(not argument.startswith(b"-") for argument in arguments)
            return not is_given_a_script or b"-i" in arguments
    return False


def _now() -> int:
    return int(time.clock_gettime(time.CLOCK_BOOTTIME)) + 1


class Users:
    """Owns the table of those processes: a sparse file in memory, which outlives a daemon."""

    def __init__(self, table: int) -> None:
        self._table = table
        if not os.fstat(table).st_size:
            os.ftruncate(table, (_VISITS + 1) * _STAMP.size)
            self._set(_MADE_AT, int(time.clock_gettime(time.CLOCK_BOOTTIME) * _TICKS) // _COARSE)

    @property
    def was_signalled(self) -> bool:
        return bool(self._get(_SIGNALLED_AT))

    def count_visit(self) -> int:
        self._set(_VISITS, visits := self._get(_VISITS) + 1)
        return visits

    def claim(self, pid: int) -> None:
        """A job's script has run `cachefs mount`."""
        if 1 < pid < _MAX_PIDS:
            self._set(_CLAIMED + pid, _now())

    def note_second_mount(self) -> None:
        self._set(_MOUNTED_AGAIN_AT, _now())
        self._set(_SIGNALLED_AT, 0)

    def other_claimants(self, pid: int) -> list[Process]:
        """The jobs that share the mount with the one that `pid` is in."""
        if not self._get(_MOUNTED_AGAIN_AT):
            return []
        ours = lineage(pid)
        return [each for each in everyone() if each not in ours and self._has_claimed(each)]

    def add(self, pid: int) -> None:
        if 1 < pid < _MAX_PIDS:
            self._set(_USED + pid, _now())

    def excuse(self, pid: int) -> None:
        if 0 < pid < _MAX_PIDS:
            self._set(_EXCUSED + pid, _now())

    def note_signal(self, sender: int, group: int, own: set[int]) -> None:
        """The job that made the mount, which is process `group`, may be about to save to it.

        The sender and those above it want the mount gone, and may be waiting for that.
        """
        above = lineage(sender)
        for process in above:
            self.excuse(process.pid)
        is_from_inside = bool(above) and above[0].group == group
        for process in everyone() if group and not self.was_signalled else ():
            if process.group == group and process.pid not in own:
                if not is_from_inside or self._was_started_for_the_mount(process, sender):
                    self.add(process.pid)
        self._set(_SIGNALLED_AT, _now())

    def counts(self, process: Process) -> bool:
        """A stamp from before its start belongs to an earlier process with its pid."""
        started = process.started // _TICKS
        used, excused = (self._get(row + process.pid) for row in (_USED, _EXCUSED))
        is_user = used > started or (self._get(_MOUNTED_AGAIN_AT) and self._has_claimed(process))
        return bool(is_user) and excused <= started and not _is_interactive_shell(process)

    def _has_claimed(self, process: Process) -> bool:
        return self._get(_CLAIMED + process.pid) > process.started // _TICKS

    def _was_started_for_the_mount(self, process: Process, by: int) -> bool:
        is_newer = process.started // _COARSE >= self._get(_MADE_AT)
        return is_newer and any(above.pid == by for above in lineage(process.pid))

    def _get(self, place: int) -> int:
        return int(_STAMP.unpack(os.pread(self._table, _STAMP.size, place * _STAMP.size))[0])

    def _set(self, place: int, stamp: int) -> None:
        os.pwrite(self._table, _STAMP.pack(stamp), place * _STAMP.size)
