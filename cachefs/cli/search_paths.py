"""Where a new daemon looks for its code. If that led into its mount, it would wait for itself."""

import glob
import importlib.util
import os
import site
import sys
from collections.abc import Iterator
from pathlib import Path

from cachefs.config import JOB_MOUNTS_VARIABLE, MOUNTPOINT_VARIABLE, PRELOAD_VARIABLE
from cachefs.errors import GONE, REFUSED, tolerate

_LISTS = "PYTHONPATH", "PYTHONPYCACHEPREFIX", "LD_LIBRARY_PATH", "LD_PRELOAD", "LOCPATH"
_PACKAGES = "cachefs", "pyfuse3", "trio"


def obstacle(mountpoint: Path) -> str:
    """Why no daemon could start while the mount has none, or nothing."""
    if _is_installed_under(mountpoint):
        return "cachefs or its Python is installed under the mount point"
    for file, place in _added_paths(mountpoint):
        if _is_under(place, mountpoint):
            return f"{file} has Python look under the mount point"
    return ""


def environment_outside(mountpoint: Path) -> dict[str, str]:
    """Ours, without the search paths that users set for their own code on the mount."""
    # With those of `run`, a mount's own processes would count as a job's, and keep it for ever.
    of_run = MOUNTPOINT_VARIABLE, JOB_MOUNTS_VARIABLE, PRELOAD_VARIABLE
    environment = {k: v for k, v in os.environ.items() if not k.startswith(of_run)}
    if _is_installed_under(mountpoint):
        return environment
    for name in _LISTS & environment.keys():
        places = environment[name].split(":")
        environment[name] = ":".join(each for each in places if not _is_under(each, mountpoint))
    if _is_under(site.getusersitepackages(), mountpoint):
        environment["PYTHONNOUSERSITE"] = "1"
    return environment


def _is_installed_under(mountpoint: Path) -> bool:
    files = [spec.origin or "" for spec in map(importlib.util.find_spec, _PACKAGES) if spec]
    return any(_is_under(place, mountpoint) for place in (sys.prefix, sys.base_prefix, *files))


def _added_paths(mountpoint: Path) -> Iterator[tuple[Path, str]]:
    """The lines of the .pth files, as `pip install -e` writes them."""
    users = [site.getusersitepackages()] if site.ENABLE_USER_SITE else []
    for folder in (*site.getsitepackages(), *users):
        # Unlike pathlib, glob skips a folder that is closed, as root's is after `sudo -u`.
        names = () if _is_under(folder, mountpoint) else glob.glob("*.pth", root_dir=folder)
        for file in (Path(folder, name) for name in names):
            with tolerate(GONE | REFUSED):
                yield from ((file, line) for line in os.fsdecode(file.read_bytes()).splitlines())


def _is_under(place: str, mountpoint: Path) -> bool:
    """Also if it only passes through, to a link that leads out again."""
    if not os.path.isabs(place):
        return False
    steps = [*reversed(Path(place).parents), Path(place)]
    return any(Path(os.path.realpath(step)).is_relative_to(mountpoint) for step in steps)
