"""A namespace in which mounts cover the sources. A plain user's jobs share it, as they do mounts.

Between two user namespaces one process cannot read another's memory, as MPI's ranks do. So each
`run` holds its namespace open, and says so with a lock whose length names the descriptor.
"""

import contextlib
import fcntl
import os
import struct
from collections.abc import Callable, Mapping
from pathlib import Path

import xxhash

from cachefs.cli.job.points import MountPoints
from cachefs.errors import GONE, PROCESS_UNSEEN, REFUSED, tolerate
from cachefs.system import fuse_device, mounts, namespaces

_FLOCK = struct.Struct("hhqqi4x")
_SPAN_BITS = 31


def prepare(
    covers: Mapping[Path, Path], points: MountPoints, stack: contextlib.ExitStack
) -> Callable[[], None]:
    """Returns what the command's process must call to get there."""
    if not covers:
        return lambda: None
    if fuse_device.has_sys_admin():  # its own mounts must not show to other jobs
        return lambda: _cover(covers)
    held = _hold(covers, points, stack)
    return lambda: _enter(held)


def _hold(covers: Mapping[Path, Path], points: MountPoints, stack: contextlib.ExitStack) -> int:
    key = ascii(sorted((top, point, _device(point)) for top, point in covers.items())).encode()
    start = xxhash.xxh32_intdigest(key) >> 1 << _SPAN_BITS
    board = os.open(points.folder / "namespaces", os.O_RDWR | os.O_CREAT, 0o600)
    stack.callback(os.close, board)
    with points.lock(points.folder / xxhash.xxh3_64_hexdigest(key)):
        held = _find(board, start)
        held = namespaces.make(covers) if held is None else held
        stack.callback(os.close, held)
        fcntl.lockf(board, fcntl.LOCK_SH, held, start)
    return held


def _device(point: Path) -> str | None:
    """A mount that was made anew at the same place is not the one in an older namespace."""
    return found.device if (found := mounts.holding(bytes(point))) else None


def _find(board: int, start: int) -> int | None:
    question = _FLOCK.pack(fcntl.F_WRLCK, os.SEEK_SET, start, 1, 0)
    kind, _, _, fd, pid = _FLOCK.unpack(fcntl.fcntl(board, fcntl.F_GETLK, question))
    if kind != fcntl.F_UNLCK:
        with tolerate(PROCESS_UNSEEN):  # it has just ended, or is in another pid namespace
            if os.readlink(link := f"/proc/{pid}/fd/{fd}").startswith("mnt:"):
                return os.open(link, os.O_RDONLY)
    return None


def _cover(covers: Mapping[Path, Path]) -> None:
    """The working directory comes along, but would stay beneath a mount."""
    path = _working_directory()
    namespaces.cover(covers)
    if path and any(map(path.is_relative_to, covers)):
        with tolerate(GONE | REFUSED):
            os.chdir(path)


def _enter(namespace: int) -> None:
    """The working directory would become the root. If its path fails, it stays outside."""
    path, here = _working_directory(), os.open("/proc/self/cwd", os.O_PATH)
    namespaces.enter(namespace)
    with tolerate(REFUSED):
        os.fchdir(here)
    if path:
        with tolerate(GONE | REFUSED):
            os.chdir(path)
    os.close(here)


def _working_directory() -> Path | None:
    with contextlib.suppress(FileNotFoundError):
        return Path.cwd()
    return None
