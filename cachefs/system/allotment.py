"""The processors and memory that this job may use: on a batch node, a part of the host's."""

import math
import os
from collections.abc import Iterator
from pathlib import Path

from cachefs.errors import GONE, REFUSED, tolerate
from cachefs.model import relative_to
from cachefs.system import mounts

_V2 = "cgroup2", b""  # its type, and its controllers as /proc names them


def processors() -> int:
    """The affinity mask reflects a cpuset too."""
    return max(1, math.floor(min([len(os.sched_getaffinity(0)), *_quotas()])))


def memory() -> int:
    """In bytes."""
    return min([os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE"), *_memory_limits()])


def _quotas() -> Iterator[float]:
    """In processors, of our cgroup and of those above it."""
    for folder in _cgroups("cpu"):
        for names in (["cpu.max"], ["cpu.cfs_quota_us", "cpu.cfs_period_us"]):
            with tolerate(GONE | REFUSED):
                quota, period = " ".join((folder / name).read_text() for name in names).split()
                if quota not in ("max", "-1"):
                    yield int(quota) / int(period)


def _memory_limits() -> Iterator[int]:
    for folder in _cgroups("memory"):
        for name in "memory.max", "memory.limit_in_bytes":
            with tolerate(GONE | REFUSED):
                if (limit := (folder / name).read_text().strip()) != "max":
                    yield int(limit)


def _cgroups(controller: str) -> Iterator[Path]:
    lines = []
    with tolerate(GONE):
        lines = Path("/proc/self/cgroup").read_bytes().splitlines()
    table = mounts.table()
    for _, controllers, path in (line.split(b":", 2) for line in lines):
        for mount in table:
            named = os.fsdecode(controllers).split(",")
            is_v1 = controller in named and controller in mount.options.split(",")
            is_ours = mount.type == "cgroup" if is_v1 else (mount.type, controllers) == _V2
            if is_ours and (inner := relative_to(path, mount.root)) is not None:
                below = Path(os.fsdecode(inner))
                yield from (os.fsdecode(mount.path) / each for each in (below, *below.parents))
