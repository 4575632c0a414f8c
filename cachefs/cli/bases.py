"""Where caches, logs and the list of caches go by default.

Never the home folder, which on a cluster is often NFS.
"""

import os
import shutil
import stat
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from cachefs.errors import UserError, cause
from cachefs.system import mounts

_JOB_VARIABLES = "SLURM_TMPDIR", "TMPDIR"
IN_MEMORY = "tmpfs", "ramfs", "rootfs"
# A job's own folder ends with the job, so it must have this many times the room to be worth it.
_ROOM_RATIO = 2


class Base(NamedTuple):
    """A default folder for caches or logs, which may not exist yet."""

    path: Path
    top: Path  # the highest folder of ours on the way, which nobody else may own

    def make(self) -> Path:
        self.top.mkdir(0o700, parents=True, exist_ok=True)
        if reason := self.problem():  # another user may just have made it
            raise UserError(reason)
        self.path.mkdir(0o700, exist_ok=True)
        return self.path.resolve()

    @property
    def nearest(self) -> Path:
        """Itself, or the folder in which it would be made."""
        return next(path for path in (self.path, *self.path.parents) if os.path.exists(path))

    @property
    def disk(self) -> mounts.MountInfo | None:
        return mounts.holding(bytes(self.nearest.resolve()))

    def problem(self) -> str | None:
        if os.path.lexists(self.top):
            found = self.top.lstat()
            if found.st_uid != os.geteuid() or not stat.S_ISDIR(found.st_mode):
                return f"{self.top} is not a folder of yours"
        if not os.access(self.nearest, os.W_OK | os.X_OK, effective_ids=True):
            return f"cannot write in {self.nearest}"
        return None

    def problem_for_a_cache(self) -> str | None:
        if (disk := self.disk) and disk.is_remote:
            return f"{self.path} is on {disk.type}, not on a local disk"
        return self.problem()

    @property
    def is_in_memory(self) -> bool:
        return bool((disk := self.disk) and disk.type in IN_MEMORY)


def _under(folder: str, kind: str) -> Base:
    top = Path(folder, f"cachefs-{os.geteuid()}")
    return Base(top / kind, top)


def persistent(kind: str) -> Base:
    """The one that a user's next job finds again, if any does."""
    system = Path(f"/var/{kind}/cachefs")
    return _under("/var/tmp", kind) if os.geteuid() else Base(system, system)


def _of_the_job(kind: str) -> Iterator[Base]:
    for name in _JOB_VARIABLES:
        if os.path.isabs(folder := os.environ.get(name, "")) and os.path.isdir(folder):
            yield _under(folder, kind)


def candidates(kind: str) -> list[Base]:
    return list(dict.fromkeys([persistent(kind), *_of_the_job(kind), _under("/tmp", kind)]))


def for_a_cache(name: str | None = None, outside: Path | None = None) -> Base:
    """Where the cache of this name already is, or else the best place for a new one."""
    problems = {base: base.problem_for_a_cache() for base in candidates("cache")}
    usable = [base for base, problem in problems.items() if not problem]
    usable = [base for base in usable if not (outside and base.path.is_relative_to(outside))]
    if not usable:
        reasons = "; ".join(
            problem or f"{base.path} is in the source" for base, problem in problems.items()
        )
        raise UserError(f"no place for a cache: {reasons}; give --cache-dir")
    for base in usable:
        if name and os.path.isdir(base.path / name):
            return base
    usable = [base for base in usable if not base.is_in_memory] or usable
    named = {persistent("cache"), *_of_the_job("cache")}
    usable = [base for base in usable if base in named] or usable
    room = {base: shutil.disk_usage(base.nearest).free for base in usable}
    return next(base for base in usable if _ROOM_RATIO * room[base] >= max(room.values()))


def for_small_files(kind: str) -> Base:
    """The same for all of a user's jobs on this node, if they have any folder in common."""
    first, *rest = candidates(kind)
    bases = [first, *rest[-1:], *rest]
    local = (base for base in bases if not base.problem_for_a_cache())
    return next(local, None) or next((base for base in bases if not base.problem()), first)


def make(base: Base, flag: str) -> Path:
    try:
        return base.make()
    except UserError as error:
        raise UserError(f"{error}; give {flag}") from None
    except OSError as error:
        raise UserError(f"cannot make {base.path}: {cause(error)}; give {flag}") from None
