"""Where the mounts of a user's jobs go, and the lock under which each is made and ended."""

import contextlib
import errno
import fcntl
import os
import stat
from collections.abc import Iterator, Sequence
from pathlib import Path

import xxhash

from cachefs.cli import places
from cachefs.config import JOB_POINTS
from cachefs.control import client
from cachefs.errors import CACHE_DISK_FAULTS, UserError, tolerate
from cachefs.system import confinement, mounts, namespaces, processes

# It cannot be listed, so `rm -r` and `find -delete` cannot reach the source through it. For the
# same reason it is neither in a cache folder nor in $TMPDIR, which ends with one job.
_MODE = 0o300


def is_left_over(mount: mounts.MountInfo) -> bool:
    """Its job was killed whole, and the user's next job will clear it."""
    return mount.is_of_a_job and not client.has_daemon(mount) and not processes.of_jobs_on(mount)


class MountPoints:
    """Owns the folder of one user's mount points, and its lock file."""

    def __init__(self, sources: Sequence[Path]) -> None:
        uid = os.geteuid()
        tops = ["/run"] * (uid == 0) + ["/tmp", "/var/tmp", "/dev/shm"]
        if uid and confinement.allowed_folders():
            tops.append(f"/run/user/{uid}")  # last, since it goes when the user logs out
            tops.sort(key=lambda top: not confinement.allows(Path(top, JOB_POINTS, "point")))
        for top in tops:
            self.folder = Path(top).resolve() / f"{JOB_POINTS}{uid}"
            if not any(map(self.folder.is_relative_to, sources)) and self._make():
                return
        raise UserError(f"cannot make a folder for mount points in {' or '.join(tops)}")

    def _make(self) -> bool:
        if (disk := mounts.holding(bytes(self.folder))) and disk.is_remote:
            return False
        with tolerate(CACHE_DISK_FAULTS | {errno.EEXIST}):
            self.folder.mkdir(_MODE, exist_ok=True)
            found = self.folder.lstat()
            if stat.S_ISDIR(found.st_mode) and found.st_uid == os.geteuid():
                self.folder.chmod(_MODE)
                return True
        return False

    def for_source(self, source: Path, terms: object) -> Path:
        """Jobs meet here if their terms are equal and each can enter the other's mounts."""
        circle = ascii((terms, namespaces.current(), os.getgid()))
        mark = xxhash.xxh3_64_hexdigest(circle.encode())
        return self.folder / f"{places.label(source)}-{mark}"

    def in_use(self) -> list[mounts.MountInfo]:
        here = bytes(self.folder)
        return [m for m in mounts.table() if m.is_ours and os.path.dirname(m.path) == here]

    @contextlib.contextmanager
    def lock(self, point: Path) -> Iterator[None]:
        """One byte of one file for each mount point, so that no lock files pile up."""
        fd = os.open(self.folder / "lock", os.O_RDWR | os.O_CREAT, 0o600)
        try:
            fcntl.lockf(fd, fcntl.LOCK_EX, 1, xxhash.xxh32_intdigest(bytes(point)))
            yield
        finally:
            os.close(fd)
