"""A cache folder's names, and who holds it. Every command may import this: it needs no trio.

A holder locks the folder itself, and its `data` too until it is about to let go.
"""

import contextlib
import fcntl
import os
from collections.abc import Iterator
from pathlib import Path

FOLDER = "cachefs-store"
DISKS = "disks.json"
SETTINGS = "settings.json"
FOLDER_FLAGS = os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW


def try_lock(fd: int, kind: int = fcntl.LOCK_EX) -> bool:
    try:
        fcntl.flock(fd, kind | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    return True


def is_closing(folder: int) -> bool:
    try:
        data = os.open("data", FOLDER_FLAGS, dir_fd=folder)
    except FileNotFoundError:
        return not os.listdir(folder)  # it is being removed
    try:
        return try_lock(data)
    finally:
        os.close(data)


def is_mounted(cache_dir: str) -> bool:
    """Whether a daemon holds it. Raises FileNotFoundError if it has no cache."""
    with _opened(cache_dir) as fd:
        return not try_lock(fd, fcntl.LOCK_SH)


def is_in_use(cache_dir: str) -> bool:
    """The same, but not if its holder is about to let go, for which a mount would wait."""
    with contextlib.suppress(FileNotFoundError, NotADirectoryError), _opened(cache_dir) as fd:
        return not try_lock(fd, fcntl.LOCK_SH) and not is_closing(fd)
    return False


@contextlib.contextmanager
def _opened(cache_dir: str) -> Iterator[int]:
    fd = os.open(Path(cache_dir, FOLDER), FOLDER_FLAGS)
    try:
        yield fd
    finally:
        os.close(fd)
