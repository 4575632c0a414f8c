"""What a mount was asked to be."""

import math
from dataclasses import dataclass, field, fields
from pathlib import Path
from typing import Any

from cachefs.units import Size

FS_TYPE = "fuse.cachefs"
MIN_CACHE_BYTES = 1 << 20
DISK_BUDGET = "disk"  # of all the caches on one disk that were given no size
MOUNTPOINT_VARIABLE = "CACHEFS_MOUNTPOINT"  # `cachefs run` sets it, and _1, _2 and so on
JOB_MOUNTS_VARIABLE = "CACHEFS_MOUNTS"  # a job's mount points, joined by colons
PRELOAD_VARIABLE = "CACHEFS_PRELOAD"  # with _1, _2 and so on: what the preload library diverts
JOB_POINTS = ".cachefs-jobs-"  # with a uid, the folder in which they lie
_YEARS_IN_SECONDS = 1e8
_FLAG_OF = {"passthrough": "no_passthrough", "fast_path": "no_fast_path", "fills": "no_fill"}
_NOT_FLAGS = {
    *("source", "mountpoint", "source_as_typed", "mountpoint_as_typed"),
    *("cache_dir", "log_file", "budget", "transient"),
}


def flag_of(setting: str) -> str:
    return "--" + _FLAG_OF.get(setting, setting).replace("_", "-")


def _as_typed(name: str, value: Any) -> object:
    if isinstance(value, bool):
        return True
    if isinstance(value, float):
        return f"{value:.10g}s" if value < math.inf else "inf"
    if name == "metrics":
        return "{}:{}".format(*value)
    return list(value) if type(value) is tuple else str(value)


@dataclass(frozen=True)
class Config:
    source: Path  # like all paths here: absolute, with no symlinks
    mountpoint: Path
    cache_dir: Path  # with several disks, the folder that joins them, and is named after them
    cache_disks: tuple[Path, ...] = field(default=(), compare=False)  # two or more, or none
    source_as_typed: Path | None = None  # absolute symlinks may spell the source this way
    mountpoint_as_typed: Path | None = None
    cache_size: Size = Size(share=0.8)  # noqa: RUF009
    roster: Path | None = field(default=None, compare=False)  # the user's list of caches
    # The roster's caches that name the same budget share `cache_size`. "" is none.
    budget: str = ""
    min_free: Size = Size(share=0.05)  # noqa: RUF009
    ttl: float = 5.0
    read_only: bool = False
    passthrough: bool = True
    fast_path: bool = True
    fills: bool = True  # free room takes the rest of a file that is read, and its siblings
    bypass: tuple[str, ...] = ()
    immutable: tuple[str, ...] = ()
    protect: tuple[str, ...] = ()
    protect_count: int = 5
    protect_age: float = 7 * 86400.0
    source_timeout: float = math.inf
    shared: bool = False
    user_share: Size = Size(share=1.0)  # noqa: RUF009
    metrics: tuple[str, int] | None = None
    bandwidth: int | None = None
    log_file: Path | None = None
    noexec: bool = False
    raw_symlinks: bool = False
    rewrite_symlinks: bool = False
    peers: tuple[str, ...] = ()  # HOST:PORT of each node of the group, this one included
    peer_address: str | None = None
    peer_key: Path | None = None  # its file
    peer_tls: bool = False
    nginx: Path | None = field(default=None, compare=False)
    transient: bool = False  # made by `cachefs run`: it goes with its last user
    # Of the job that mounts: its process group, and the pid of its script or of its `run`.
    job_group: int = field(default=0, compare=False)
    maker: int = field(default=0, compare=False)
    terms: str = field(default="", compare=False)  # jobs with the same share a mount point
    is_borrowed: bool = field(default=False, compare=False)  # by a command, between jobs

    def settings(self) -> dict[str, str]:
        """What two mounts must agree on to be the same, in a form that JSON carries."""
        names = (each.name for each in fields(self) if each.compare)
        return {name: repr(getattr(self, name)) for name in names if not name.endswith("_as_typed")}

    def as_flags(self) -> dict[str, object]:
        """The limits, the TTL, and each other flag that is not at its default, as it is typed."""
        found: dict[str, object] = {}
        for each in fields(self):
            value, name = getattr(self, each.name), each.name
            is_flag = each.compare and name not in _NOT_FLAGS
            if is_flag and (value != each.default or name in ("cache_size", "min_free", "ttl")):
                found[flag_of(name)] = _as_typed(name, value)
        return found

    @property
    def cache_folders(self) -> tuple[Path, ...]:
        """Where the data lies."""
        return self.cache_disks or (self.cache_dir,)

    @property
    def delegation_seconds(self) -> float:
        """The TTL, kept finite so that the end of a delegation tells when it was given."""
        return min(self.ttl, _YEARS_IN_SECONDS)

    @property
    def source_spellings(self) -> list[bytes]:
        return [bytes(path) for path in (self.source, self.source_as_typed) if path]

    @property
    def mountpoint_spellings(self) -> list[bytes]:
        return [bytes(path) for path in (self.mountpoint, self.mountpoint_as_typed) if path]
