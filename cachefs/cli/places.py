"""The folders of a mount: their defaults, and the checks that they fit together."""

import contextlib
import dataclasses
import functools
import os
import re
import stat
from collections.abc import Iterable, Sequence
from pathlib import Path

import xxhash

from cachefs.background import wait_briefly
from cachefs.cache.roster import Note, Roster
from cachefs.cli import bases
from cachefs.config import DISK_BUDGET, Config
from cachefs.control.client import Locator, absolute
from cachefs.errors import CACHE_DISK_FAULTS, UserError, cause, tolerate
from cachefs.system import expected_mounts, mounts

ROSTER = ".roster"
_DISK_SECONDS = 5.0


def label(path: Path) -> str:
    name = re.sub(r"[^A-Za-z0-9_.-]", "_", path.name)[:40] or "root"
    return f"{name}-{xxhash.xxh3_64_hexdigest(bytes(path))[:8]}"


def default_cache_dir(source: Path) -> Path:
    name = label(source)
    return bases.make(bases.for_a_cache(name, outside=source), "--cache-dir") / name


def for_a_job(source: Path, cache_dirs: Sequence[str]) -> list[Path]:
    """A folder for each source, so that any jobs can be given the same --cache-dir."""
    return [resolved_disk(folder) / label(source) for folder in cache_dirs]


def cache_on(folders: Sequence[Path]) -> tuple[Path, tuple[Path, ...]]:
    """A Config's `cache_dir` and `cache_disks`."""
    if len(disks := tuple(dict.fromkeys(folders))) == 1:
        return disks[0], ()
    return bases.make(bases.for_small_files("cache"), "one --cache-dir") / _joint(disks), disks


def _joint(folders: Iterable[Path]) -> str:
    return "disks-" + xxhash.xxh3_64_hexdigest(b"\0".join(sorted(map(bytes, folders))))


def existing_cache(source: Path, cache_dirs: Sequence[str]) -> Path | None:
    """The `cache_dir` that a job on this source would find."""
    if cache_dirs:
        folders = [cache_on(for_a_job(source, cache_dirs))[0]]
    else:
        folders = [base / label(source) for base in _default_bases()]
    return next(filter(os.path.isdir, folders), None)


def with_further_cache(config: Config, number: int) -> Config:
    """The same with the source's cache of this number, counted from 1."""
    if number == 1:
        return config
    folder, disks = cache_on([f.with_name(f"{f.name}.{number}") for f in config.cache_folders])
    return dataclasses.replace(config, cache_dir=folder, cache_disks=disks)


def default_log_file(mountpoint: Path) -> Path:
    return bases.make(bases.for_small_files("log"), "--log-file") / f"{label(mountpoint)}.log"


def roster() -> Path | None:
    """None if there is nowhere to keep it."""
    with contextlib.suppress(UserError, FileExistsError), tolerate(CACHE_DISK_FAULTS):
        return bases.for_small_files("cache").make() / ROSTER
    return None


def rosters() -> list[Roster]:
    """Also those of jobs that had other default places."""
    return [Roster(base / ROSTER) for base in _default_bases()]


def notes() -> list[tuple[Roster, Note]]:
    return [(roster, note) for roster in rosters() for note in roster.notes()]


def _default_bases() -> list[Path]:
    usable = (base for base in bases.candidates("cache") if not base.problem_for_a_cache())
    return [base.path.resolve() for base in usable]


def default_budget(disks: Sequence[Path]) -> str:
    """Caches with no --cache-size share a limit if they lie on the same disks."""
    points = (mount.path for disk in disks if (mount := mounts.holding(bytes(disk))))
    return _joint({Path(os.fsdecode(point)) for point in points}) if disks else DISK_BUDGET


def budget_of(sources: Iterable[Path], cache_dirs: Sequence[str]) -> str:
    """The name under which the caches of these sources share one limit."""
    paths = [*sorted(sources), *sorted(map(resolved_disk, cache_dirs))]
    return "sources-" + xxhash.xxh3_64_hexdigest(b"\0".join(map(bytes, paths)))


def cache_dir_warning(cache_dir: Path) -> str | None:
    if (disk := mounts.holding(bytes(cache_dir))) and disk.is_remote:
        return (
            f"the cache folder {cache_dir} is on {disk.type}, not on a local disk, so cached "
            "reads may be no faster; give a --cache-dir on a local SSD"
        )
    return None


def resolved(path: str) -> Path:
    if not path:
        raise UserError("a path is empty")
    return Path(os.fsdecode(Locator().resolve(path)))


@functools.cache
def resolved_disk(path: str) -> Path:
    """A cache disk that hangs is the daemon's to find, which may have others."""
    found = [as_typed(path)]
    wait_briefly(_DISK_SECONDS, lambda: found.append(resolved(path)))
    return found[-1]


def as_typed(path: str) -> Path:
    return Path(os.fsdecode(os.path.normpath(absolute(path))))


def require_folder(path: Path, role: str) -> None:
    if role == "source" and (absent := expected_mounts.missing(bytes(path))):
        raise UserError(f"the source {path} is not there yet: {absent}; mount that first")
    try:
        if not stat.S_ISDIR(path.stat().st_mode):
            raise UserError(f"the {role} {path} is not a folder")
    except FileNotFoundError:
        raise UserError(f"the {role} {path} does not exist") from None
    except OSError as error:
        raise UserError(f"the {role} {path}: {cause(error)}") from None


def refuse_nesting(source: Path, mountpoint: Path, cache_dir: Path, log_file: Path) -> None:
    """The daemon would wait for itself, or cache its own cache."""
    roles = {"source": source, "mount point": mountpoint}
    pairs = [("mount point", "source"), ("source", "mount point")] * (source != mountpoint)
    roles |= {"cache folder": cache_dir, "log file": log_file, "cache": cache_dir / "cachefs-store"}
    pairs += [
        ("cache folder", "source"),
        ("cache folder", "mount point"),
        ("log file", "mount point"),
    ]
    pairs += [("source", "cache"), ("mount point", "cache")]
    for inner, outer in pairs:
        if roles[inner].is_relative_to(roles[outer]):
            raise UserError(f"the {inner} {roles[inner]} is inside the {outer} {roles[outer]}")
