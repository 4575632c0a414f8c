"""The variables that make a job's programs load the preload library."""

import contextlib
import importlib.util
import os
import re
import shutil
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

import xxhash

from cachefs.config import PRELOAD_VARIABLE, Config
from cachefs.control import client
from cachefs.errors import UserError
from cachefs.system.mounts import MountInfo

BIND_VARIABLE = "CACHEFS_BIND"
_MODULE = "cachefs.native._preload"
_MOST_VIEWS = 64  # as in native/src/preload/views.h
# Else a program that was built with AddressSanitizer refuses to run after another library.
_ASAN_OPTION = "verify_asan_link_order=0"
# A job that ends waits this long for the small files that it has read to be cached.
_SETTLE_SECONDS, _SETTLE_SHARE = 2.0, 0.1


class View(NamedTuple):
    """A folder whose files the library hands out from a mount's cache."""

    top: Path  # as the job sees it
    is_on_mount: bool  # or else the job works on the source itself
    mount: MountInfo
    config: Config


def variables(views: Sequence[View], folder: Path, warn: Callable[[str], None]) -> dict[str, str]:
    """`folder` is the user's own. An outer job's sources stay cached."""
    settings, binds = list[str](), _split(os.environ.get(BIND_VARIABLE, ""), ",")
    for view in views:
        try:
            table = client.ask(view.mount, "lend", device=view.config.source.stat().st_dev)
        except UserError as error:
            if not view.is_on_mount:
                warn(f"{view.top} is NOT cached ({error}); try --no-preload")
            continue
        settings.append(f"{'mount' if view.is_on_mount else 'source'} {table} {view.top}")
        caches = view.config.cache_dir, *view.config.cache_disks
        binds += map(str, (view.top, view.config.mountpoint, *caches))
        binds += [table] * (not os.path.islink(table))  # such a link cannot be bound
    if not settings:
        return {}
    settings = list(dict.fromkeys([*settings, *_outer_settings(os.environ)]))
    if len(settings) > _MOST_VIEWS:
        raise UserError(f"a job can have {_MOST_VIEWS} sources; name the folder above them")
    library = str(_loadable(folder))
    # Last, so that the user's own libraries see each call as the program made it.
    others = [each for each in _split(os.environ.get("LD_PRELOAD", ""), ": ") if each != library]
    asan = _split(os.environ.get("ASAN_OPTIONS", ""), ":")
    return {
        **{f"{PRELOAD_VARIABLE}_{number}": each for number, each in enumerate(settings, 1)},
        "LD_PRELOAD": ":".join([*others, library]),
        "ASAN_OPTIONS": ":".join([_ASAN_OPTION] * (_ASAN_OPTION not in asan) + asan),
        BIND_VARIABLE: ",".join(dict.fromkeys([*binds, library])),
    }


def settle(mount: MountInfo, job_seconds: float) -> None:
    with contextlib.suppress(UserError):
        seconds = min(max(_SETTLE_SECONDS, _SETTLE_SHARE * job_seconds), client.ANSWER_SECONDS / 2)
        client.ask(mount, "settle", seconds=seconds)


def _split(text: str, separators: str) -> list[str]:
    return [part for part in re.split(f"[{separators}]", text) if part]


def _outer_settings(environment: Mapping[str, str]) -> list[str]:
    found: list[str] = []
    while setting := environment.get(f"{PRELOAD_VARIABLE}_{len(found) + 1}"):
        found.append(setting)
    return found


def _loadable(folder: Path) -> Path:
    """The library, at a path that LD_PRELOAD can hold."""
    if not (spec := importlib.util.find_spec(_MODULE)) or not spec.origin:
        raise UserError(
            "the preload library is missing; install cachefs again, or give --no-preload"
        )
    path = Path(spec.origin)
    if not re.search(r"[:\s$,]", str(path)):
        return path
    copy = folder / f"preload-{xxhash.xxh3_64_hexdigest(path.read_bytes())}.so"
    if not copy.exists():
        os.replace(shutil.copy(path, f"{copy}.{os.getpid()}"), copy)
    return copy
