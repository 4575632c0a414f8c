"""Finding out when a job has stopped writing to a file, so that its readers may be diverted again.

The library marks each file that it opens to write. It sees no end of that: the descriptor may be
copied, inherited or mapped, and its process killed. So /proc is searched for who still has it.
"""

import os
import stat
import time
from collections.abc import Iterator
from pathlib import Path

import trio

from cachefs.errors import PROCESS_UNSEEN, SOURCE_FAULTS, tolerate
from cachefs.native.table import SharedTable
from cachefs.system import syscalls, users
from cachefs.system.threads import in_thread

_SHORTEST_PAUSE_SECONDS = 0.25
_LONGEST_PAUSE_SECONDS = 30.0
_SHARE_OF_TIME = 0.02
_TICKS = os.sysconf("SC_CLK_TCK")


class Writers:
    """Owns when the marks are next swept."""

    def __init__(self, table: SharedTable, source: Path, mountpoint: Path) -> None:
        self._table = table
        self._source, self._mountpoint = bytes(source) + b"/", bytes(mountpoint) + b"/"

    async def run(self) -> None:
        """A mark that stays, such as a log's, is looked at more and more rarely."""
        has_marks, pause, due = True, _SHORTEST_PAUSE_SECONDS, 0.0
        while True:
            await trio.sleep(_SHORTEST_PAUSE_SECONDS)
            if self._table.take_sweep_request():
                pause = _SHORTEST_PAUSE_SECONDS
            elif not has_marks or trio.current_time() < due:
                continue
            has_marks, seconds = await in_thread(self._sweep, may_leave=True)
            pause = min(2 * pause, _LONGEST_PAUSE_SECONDS)
            due = trio.current_time() + pause
            await trio.sleep(seconds / _SHARE_OF_TIME)

    def _sweep(self) -> tuple[bool, float]:
        """Returns whether any mark is left, and the processor time that it took."""
        began, before = time.thread_time(), self._table.marks()
        if before.count(0) == len(before):
            return False, 0.0
        busy, seen = set[int](), set[int]()
        # A process may hand its descriptors to a child, and end, while the others are searched.
        for _ in range(2):
            for pid in self._candidates() - seen:
                seen.add(pid)
                with tolerate(PROCESS_UNSEEN):
                    busy.update(self._open_inodes(pid))
                    busy.update(self._mapped_inodes(pid))
        return self._table.clear_marks(before, list(busy)) > 0, time.thread_time() - began

    def _candidates(self) -> set[int]:
        """No process that is older than the table has loaded the library for it."""
        since = self._table.began * _TICKS // 10**9 - 1
        return {each.pid for each in users.everyone() if each.started >= since} - {os.getpid()}

    def _open_inodes(self, pid: int) -> Iterator[int]:
        folder = b"/proc/%d/fd/" % pid
        for link in (folder + name for name in os.listdir(folder)):
            with tolerate(PROCESS_UNSEEN | SOURCE_FAULTS):
                path = os.readlink(link)
                is_on_source = path.startswith(self._source)
                is_written = is_on_source and os.lstat(link).st_mode & stat.S_IWUSR
                if is_written or path.startswith(self._mountpoint):
                    yield _inode_behind(link)

    def _mapped_inodes(self, pid: int) -> Iterator[int]:
        for line in Path(f"/proc/{pid}/maps").read_bytes().split(b"\n"):
            if self._source in line or self._mountpoint in line:
                _, rights, _, _, inode, path = line.split(None, 5)
                is_written = rights[1:2] == b"w" and rights.endswith(b"s")
                if is_written or path.startswith(self._mountpoint):
                    yield int(inode)


def _inode_behind(link: bytes) -> int:
    """A plain stat would have an NFS client write the file's dirty pages first."""
    fd = os.open(link, os.O_PATH)
    try:
        return syscalls.stat_at(fd, b"", syscalls.AT_HAND).ino
    finally:
        os.close(fd)
