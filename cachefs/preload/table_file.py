"""The file that holds a shared table. It has a name, since any program of a job must find it."""

import contextlib
import errno
import fcntl
import os
from pathlib import Path

from cachefs.errors import GONE, REFUSED, tolerate
from cachefs.system.syscalls import descriptor_path

FOLDER = Path("/dev/shm")
_ROOMY = 256 << 20


def _prefix() -> str:
    return f"cachefs-table-{os.geteuid()}-"


def create() -> int:
    """Its lock lasts as long as a daemon or a keeper has the descriptor."""
    remove_leftovers()
    with contextlib.ExitStack() as stack:
        fd = os.open(FOLDER, os.O_TMPFILE | os.O_RDWR, 0o600)
        stack.callback(os.close, fd)
        fcntl.flock(fd, fcntl.LOCK_EX)
        return os.dup(fd)


def has_room_to_spare() -> bool:
    """A container's folder may have 64 MiB, which a DataLoader needs for its batches."""
    space = os.statvfs(FOLDER)
    return not 0 < space.f_blocks * space.f_frsize < _ROOMY


def path_of(tag: int) -> Path:
    return FOLDER / f"{_prefix()}{tag:x}"


def name(fd: int, tag: int) -> Path:
    """A login manager may have emptied the folder. The file then cannot be linked again."""
    path, held = path_of(tag), f"/proc/{os.getpid()}/fd/{fd}"
    if path.is_symlink() and os.readlink(path) != held:  # an earlier daemon's
        path.unlink()
    if not path.exists():
        folder = os.open(FOLDER, os.O_PATH)
        try:
            os.link(descriptor_path(fd), path.name, dst_dir_fd=folder, follow_symlinks=True)
        except FileNotFoundError:
            path.symlink_to(held)
        finally:
            os.close(folder)
    if not os.path.samestat(path.stat(), os.fstat(fd)):
        raise FileExistsError(errno.EEXIST, "another file has its name", str(path))
    return path


def remove_leftovers() -> None:
    """Those of jobs that were killed whole."""
    for path in FOLDER.glob(f"{_prefix()}*"):
        with tolerate(GONE | REFUSED), contextlib.suppress(BlockingIOError):
            if not path.exists():  # a symlink to a daemon that is gone
                path.unlink()
                continue
            fd = os.open(path, os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK)
            try:
                fcntl.flock(fd, fcntl.LOCK_EX | fcntl.LOCK_NB)
                path.unlink()
            finally:
                os.close(fd)
