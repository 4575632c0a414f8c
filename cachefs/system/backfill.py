"""Adds to the standard library what this Python was built without.

conda's and uv's Pythons are compiled against a glibc far older than the one they run on, and leave
out whatever that one lacked. The kernel has all of it.
"""

import fcntl
import os
import time


def _copy_file_range(src: int, dst: int, count: int, offset_src: int, offset_dst: int) -> int:
    from cachefs.system import syscalls  # ctypes is slow to import, and most commands need none

    return syscalls.copy_range(src, dst, count, offset_src, offset_dst)


def _set_inheritable(fd: int, inheritable: bool) -> None:
    """A Python that knows no O_PATH uses only an ioctl for this, which such descriptors refuse."""
    fcntl.fcntl(fd, fcntl.F_SETFD, 0 if inheritable else fcntl.FD_CLOEXEC)


# The numbers are the same on x86, Arm, POWER and RISC-V.
_LACKED: dict[object, dict[str, object]] = {
    os: {
        "O_PATH": 0o10000000,
        "O_TMPFILE": 0o20000000 | os.O_DIRECTORY,
        "SEEK_DATA": 3,
        "SEEK_HOLE": 4,
        "copy_file_range": _copy_file_range,
    },
    fcntl: {"F_OFD_GETLK": 36, "F_OFD_SETLK": 37},
    time: {"CLOCK_BOOTTIME": 7},
}


def apply() -> None:
    if not hasattr(os, "O_PATH"):
        vars(os)["set_inheritable"] = _set_inheritable
    for module, names in _LACKED.items():
        for name, value in names.items():
            vars(module).setdefault(name, value)
