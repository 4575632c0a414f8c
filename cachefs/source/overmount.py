"""Noticing that another file system was mounted over the source, or over a folder above it.

The daemon's descriptors still lead to the hidden folder. Most often that is the bare mount point
of a NAS that came late, where a job's checkpoint would be lost.
"""

import errno
import os

from cachefs.model import join, relative_to
from cachefs.system import mounts
from cachefs.system.mounts import MountInfo


def is_remount(old: MountInfo, new: MountInfo) -> bool:
    """Whether it can pass for the same source."""
    return (new.path, new.type) == (old.path, old.type)


class Overmount:
    """Owns whether the source is hidden by another mount."""

    def __init__(self, path: bytes) -> None:
        self._path, self._changes = path, mounts.Changes()
        self.problem: str | None = None

    def look(self, source: MountInfo | None) -> None:
        """Bring `problem` up to date. It costs one system call unless the mounts have changed."""
        self._changes.if_any(lambda: self._find(source))

    def refuse(self) -> None:
        if self.problem:
            raise OSError(errno.ENODEV, self.problem)

    def _find(self, source: MountInfo | None) -> None:
        if source and (top := self._hiding(source)):
            self.problem = (
                f"{os.fsdecode(top.source)} ({top.type}) was mounted over {os.fsdecode(top.path)} "
                "after cachefs started; unmount cachefs, and mount it again"
            )
        else:
            self.problem = None

    def _hiding(self, known: MountInfo) -> MountInfo | None:
        top = mounts.visible(self._path, skip=lambda mount: mount.is_ours and mount.id != known.id)
        # As it is now: the folder that a bind mount shows may have been renamed.
        listed = (m for m in mounts.table() if (m.id, m.device) == (known.id, known.device))
        if not (source := next(listed, None)):
            return None  # the source itself has gone, and what shows is the bare folder
        if not top or top.id == source.id or self._folder_in(top) == self._folder_in(source):
            return None
        return None if source.is_remote and is_remount(source, top) else top

    def _folder_in(self, mount: MountInfo) -> tuple[str, bytes]:
        inner = relative_to(self._path, mount.path) or b""
        return mount.device, join(mount.root.rstrip(b"/"), inner).strip(b"/")
