"""Hearing that a file was renamed into a folder, through inotify."""

import contextlib
import os
from pathlib import Path

from cachefs.system import syscalls

_IN_MOVED_TO = 0x80


class FolderWatch:
    """Owns an inotify instance. A user has few, so it is made only at the first `follow`."""

    def __init__(self) -> None:
        self.descriptors: list[int] = []  # readable from a change until `clear`

    def follow(self, folder: Path) -> None:
        """Again if the folder may have been made anew. Blocks."""
        self.descriptors = self.descriptors or [syscalls.inotify_init()]
        syscalls.inotify_add_watch(self.descriptors[0], bytes(folder), _IN_MOVED_TO)

    def clear(self) -> None:
        with contextlib.suppress(BlockingIOError):
            while self.descriptors and os.read(self.descriptors[0], 1 << 16):
                pass
