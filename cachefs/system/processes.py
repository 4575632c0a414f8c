"""What /proc tells about other processes."""

import errno
import os
import re
import signal
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from cachefs.config import JOB_MOUNTS_VARIABLE
from cachefs.errors import EXHAUSTED, PROCESS_UNSEEN, tolerate
from cachefs.model import Identity, relative_to
from cachefs.system import mounts

# A process that is exiting has no mount table, and gives EINVAL for it.
_PASSED_OVER = PROCESS_UNSEEN | EXHAUSTED | {errno.EINVAL}


class Use(NamedTuple):
    pid: int
    command: str
    path: bytes
    is_open: bool  # otherwise it is a working directory


def group_for_child() -> int | None:
    """The `group` for a subprocess of the daemon. Naming ours keeps Python from using vfork.

    An older one would stop all our threads while the child's closes hang on the source.
    """
    return os.getegid() if sys.version_info < (3, 12) else None


def all_pids() -> list[int]:
    return [int(name) for name in os.listdir("/proc") if name.isdigit()]


def own_identity() -> Identity:
    return Identity(os.geteuid(), os.getegid(), tuple(os.getgroups()))


def _status(pid: int, *fields: bytes) -> list[list[bytes]]:
    with open(f"/proc/{pid}/status", "rb", buffering=0) as file:
        text = file.readall()
    return [text.partition(b"\n%b:" % field)[2].partition(b"\n")[0].split() for field in fields]


def identity(pid: int, uid: int, gid: int) -> Identity:
    """A caller's identity. FUSE names no supplementary groups, so /proc has to."""
    try:
        uids, groups = _status(pid, b"Uid", b"Groups")
    except (FileNotFoundError, ProcessLookupError):
        return Identity(uid, gid, ())
    # overlayfs and others call with borrowed credentials, whose groups /proc does not show.
    return Identity(uid, gid, tuple(map(int, groups)) if b"%d" % uid in uids else ())


def has_thread(pid: int, tid: int) -> bool:
    return os.path.exists(f"/proc/{pid}/task/{tid}")


def is_killed(tid: int) -> bool:
    """Whether a thread is gone or about to be. Any fatal signal shows as a pending SIGKILL."""
    try:
        state, *masks = _status(tid, b"State", b"SigPnd", b"ShdPnd")
    except (FileNotFoundError, ProcessLookupError):
        return True
    except OSError as error:
        if error.errno not in PROCESS_UNSEEN | EXHAUSTED:
            raise
        return False
    killed = any(int(mask[0], 16) >> (signal.SIGKILL - 1) & 1 for mask in masks if mask)
    return killed or state[:1] == [b"Z"]


def pending_signals(pid: int) -> set[int]:
    mask = int(_status(pid, b"ShdPnd")[0][0], 16)
    return {bit + 1 for bit in range(mask.bit_length()) if mask >> bit & 1}


def arguments_of_ancestor(program: str) -> list[str] | None:
    """The arguments of our parent, or of one of the two processes above it, if it is `program`."""
    pid = os.getppid()
    with tolerate(PROCESS_UNSEEN):
        for _ in range(3):
            name, *arguments = os.fsdecode(Path(f"/proc/{pid}/cmdline").read_bytes()).split("\0")
            if os.path.basename(name) == program:
                return arguments[:-1]
            pid = int(_status(pid, b"PPid")[0][0])
    return None


def of_jobs_on(mount: mounts.MountInfo) -> list[int]:
    """Those that `cachefs run` gave the mount: over its source, or by name in the environment."""
    name, point = JOB_MOUNTS_VARIABLE.encode(), re.escape(mount.path)
    naming = re.compile(rb"\0%b=([^\0]*:)?%b[:\0]" % (name, point))
    is_covered = {os.readlink("/proc/self/ns/mnt"): False}
    found = []
    for pid in all_pids():
        with tolerate(_PASSED_OVER):
            if (space := os.readlink(f"/proc/{pid}/ns/mnt")) not in is_covered:
                views = [seen for seen in mounts.table(pid) if seen.device == mount.device]
                is_covered[space] = any(v.covers_its_source and v.path != mount.path for v in views)
            if is_covered[space] or naming.search(_environment(pid)):
                found.append(pid)
    return found


def _environment(pid: int) -> bytes:
    return b"\0" + Path(f"/proc/{pid}/environ").read_bytes()


def users_of(device: str) -> list[Use]:
    """Who uses a file system, in any mount namespace, among the processes that we may see."""
    uses: set[Use] = set()
    for pid in all_pids():
        with tolerate(_PASSED_OVER):
            tops = [mount.path for mount in mounts.table(pid) if mount.device == device]
            if tops:
                command = Path(f"/proc/{pid}/comm").read_text(errors="replace").strip()
                uses.update(Use(pid, command, *used) for used in _used_by(pid, tops))
    return sorted(uses)


def users_under(folders: list[bytes]) -> list[Use]:
    """The same for whatever lies under these paths."""
    uses: set[Use] = set()
    for pid in all_pids():
        with tolerate(_PASSED_OVER):
            command = Path(f"/proc/{pid}/comm").read_text(errors="replace").strip()
            uses.update(Use(pid, command, *used) for used in _used_by(pid, folders))
    return sorted(uses)


def _used_by(pid: int, tops: list[bytes]) -> Iterator[tuple[bytes, bool]]:
    process = b"/proc/%d/" % pid
    for link in [b"cwd", b"root", *(b"fd/" + name for name in os.listdir(process + b"fd"))]:
        with tolerate(_PASSED_OVER | {errno.ENAMETOOLONG}):
            path = os.readlink(process + link)
            if any(relative_to(path, top) is not None for top in tops):
                yield path, link.startswith(b"fd/")
    for line in Path(f"/proc/{pid}/maps").read_bytes().split(b"\n"):
        fields = line.split(None, 5)
        if len(fields) == 6 and any(relative_to(fields[5], top) for top in tops):
            yield fields[5], True
