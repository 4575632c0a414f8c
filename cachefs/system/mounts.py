"""The mount table. Reading it touches no file system, so a hung one cannot stall it."""

import collections
import os
import re
import select
import threading
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import NamedTuple

from cachefs.config import FS_TYPE, JOB_POINTS
from cachefs.errors import GONE, REFUSED, tolerate
from cachefs.model import relative_to

NETWORK_TYPES = ("nfs", "cifs", "smb", "fuse.", "lustre", "gpfs", "ceph", "beegfs", "9p", "afs")

OWN_TABLE = "/proc/self/mountinfo"  # `poll` reports POLLPRI on it after each change


class MountInfo(NamedTuple):
    id: int
    device: str  # major:minor
    root: bytes  # the folder of the file system that is mounted here; "/" unless it is a bind
    path: bytes
    type: str
    source: bytes
    options: str

    @property
    def is_ours(self) -> bool:
        return self.type == FS_TYPE

    @property
    def is_of_a_job(self) -> bool:
        """Whether it lies where `cachefs run` puts mounts, out of its user's sight."""
        return os.path.basename(os.path.dirname(self.path)).startswith(JOB_POINTS.encode())

    @property
    def covers_its_source(self) -> bool:
        return self.path == (self.source.rstrip(b"/") + self.root).rstrip(b"/")

    @property
    def is_remote(self) -> bool:
        return self.type.startswith(NETWORK_TYPES)

    @property
    def owner(self) -> int:
        """Who made this FUSE mount."""
        match = re.search(r"\buser_id=(\d+)", self.options)
        return int(match[1]) if match else 0

    def admits_group(self, gid: int) -> bool:
        """FUSE keeps out even its owner's processes if they have another primary group."""
        return bool({"allow_other", f"group_id={gid}"} & {*self.options.split(",")})


class Changes:
    """Owns a watch on the table, which tells of a change without reading it."""

    def __init__(self) -> None:
        self._file = open(OWN_TABLE, "rb", buffering=0)  # noqa: SIM115
        self._watcher = select.poll()
        self._watcher.register(self._file, select.POLLPRI)
        self._is_unheeded, self._lock = True, threading.Lock()

    def if_any(self, heed: Callable[[], None]) -> None:
        """Call `heed` the first time, and if the table has changed since it last succeeded."""
        with self._lock:
            self._is_unheeded |= bool(self._watcher.poll(0))
            if self._is_unheeded:
                heed()
                self._is_unheeded = False


def unescape(field: bytes) -> bytes:
    return re.sub(rb"\\([0-3][0-7]{2})", lambda match: bytes([int(match[1], 8)]), field)


def _with_parents(pid: int | str) -> Iterator[tuple[MountInfo, int]]:
    for line in Path(f"/proc/{pid}/mountinfo").read_bytes().split(b"\n")[:-1]:
        head, _, tail = line.partition(b" - ")
        number, parent, device, root, path = head.split(b" ")[:5]
        kind, source, options = tail.split(b" ", 2)
        mount = MountInfo(
            int(number),
            device.decode(),
            unescape(root),
            unescape(path),
            os.fsdecode(kind),
            unescape(source),
            os.fsdecode(options),
        )
        yield mount, int(parent)


def table(pid: int | str = "self") -> list[MountInfo]:
    return [mount for mount, _ in _with_parents(pid)]


def visible(
    path: bytes, skip: Callable[[MountInfo], bool] = lambda mount: False
) -> MountInfo | None:
    """Like `holding`, but it knows that a mount on a folder hides the earlier ones beneath it."""
    around = {m: up for m, up in _with_parents("self") if relative_to(path, m.path) is not None}
    for skipped in filter(skip, list(around)):  # what lies on it now lies on its parent
        below = around.pop(skipped)
        around = {m: below if up == skipped.id else up for m, up in around.items()}
    numbers, found = {mount.id for mount in around}, None
    # The kernel's walk starts at our root, whatever has been mounted on that since.
    steps = [m for m, up in around.items() if up == m.id or up not in numbers]
    while steps:
        found = min(steps, key=lambda mount: len(mount.path))
        steps = [m for m, up in around.items() if up == found.id and m.path != b"/"]
    return found


def holding(path: bytes, mounts: list[MountInfo] | None = None) -> MountInfo | None:
    """The topmost mount that holds a path, which must be absolute and free of symlinks."""
    around = [m for m in mounts or table() if relative_to(path, m.path) is not None]
    return max(reversed(around), key=lambda mount: len(mount.path), default=None)


def device_number(text: str) -> int:
    """The `st_dev` that /proc writes as major:minor."""
    return os.makedev(*map(int, text.split(":")))


def sole_nfs4_devices() -> set[int]:
    """Those that are their NFSv4 volume's only one. Mounts with other options get another.

    The kernel lists those of all mount namespaces, but of only this network namespace.
    """
    devices = collections.defaultdict(list)
    with tolerate(GONE | REFUSED):
        for line in Path("/proc/fs/nfsfs/volumes").read_text().splitlines():
            if line.startswith("v4"):
                _, server, _, device, volume, *_ = line.split()
                devices[server, volume].append(device_number(device))
    return {same[0] for same in devices.values() if len(same) == 1}


def resolve(path: bytes, stop_at: list[bytes]) -> bytes:
    """Like realpath, but from the first folder in `stop_at` on, the path is left as it is.

    Those folders are mounts that may be dead or hung.
    """
    pending, done, links = path.split(b"/")[::-1], b"/", 0
    while pending and not (done in stop_at and pending[-1] != b".."):
        step = os.path.normpath(os.path.join(done, pending.pop()))
        if step in stop_at or links > 40 or not os.path.islink(step):
            done = step
            continue
        target, links = os.readlink(step), links + 1
        pending += target.split(b"/")[::-1]
        done = b"/" if target.startswith(b"/") else done
    return os.path.join(done, *(name for name in reversed(pending) if name))
