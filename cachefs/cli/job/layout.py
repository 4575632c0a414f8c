"""Which mounts a job needs, and where the job finds each source."""

import contextlib
import dataclasses
import os
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from cachefs.cache.folder import is_in_use
from cachefs.cli import mount_flags, mount_point, peer_flags, places, related
from cachefs.cli.job.lease import ADOPTED
from cachefs.cli.job.points import MountPoints
from cachefs.config import JOB_MOUNTS_VARIABLE, Config
from cachefs.config import MOUNTPOINT_VARIABLE as VARIABLE
from cachefs.control import client
from cachefs.errors import UserError
from cachefs.system import fuse_device, mounts, namespaces
from cachefs.system.mounts import MountInfo


class Layout(NamedTuple):
    """The mounts to make or join, and what the command is to see of them."""

    configs: list[Config]
    existing: list[MountInfo]  # for sources that are in a cachefs mount already
    covers: dict[Path, Path]  # a source, and the folder of a mount that goes over it
    # Each folder that is cached, as the job sees it, and where that is in a mount.
    views: dict[Path, Path]
    variables: dict[str, str]
    points: MountPoints


def plan(
    typed: Sequence[str],
    at: str | None,
    flags: dict[str, Any],
    warn: Callable[[str], None],
    wants_namespace: bool = False,
) -> Layout:
    sources = [places.resolved(source) for source in typed]
    folder = None if at is None else places.resolved(at)
    cached, own = {}, {}
    for source, spelling in zip(sources, typed, strict=True):
        mount_point.clear_dead(source)
        places.require_folder(source, "source")
        if (mount := mounts.holding(bytes(source))) and mount.is_ours and not at:
            _require_safeguards(source, mount, flags)
            warn(f"{source} is cached already, by a mount that keeps its own flags")
            cached[mount.device] = mount
        elif not any(other in source.parents for other in sources):
            own[source] = spelling
    wider = {} if at else {s: found for s in own if (found := related.above(s, flags))}
    points = MountPoints([*sources, *(top for top, _ in wider.values())])
    # Only a mount sees each write. Root's namespace breaks nothing, as it needs no user namespace.
    wants_namespace |= bool(flags["protect"] or flags["read_only"])
    tries_namespace = bool(own) and not at and (wants_namespace or fuse_device.has_sys_admin())
    refusal = namespaces.refusal() if tries_namespace else None
    is_covered = tries_namespace and not refusal
    refusal = refusal if wants_namespace else None
    keeps_paths = not at and not refusal
    if keeps_paths:  # at the source's own path every symlink leads where it should
        flags = flags | {"raw_symlinks": True, "rewrite_symlinks": False}
    where = _under(folder, list(own)) if folder else {}
    configs, made = [], dict[Path, Path]()
    for top, parts, its_flags in _mounts(list(own), wider, flags, points):
        terms = "" if at else _terms(its_flags)
        if top in own and not at:
            related.take_over_from_below(top, flags)
        point = where.get(top) or points.for_source(top, terms)
        configs.append(_config(own.get(top, str(top)), top, point, its_flags, terms))
        made |= {source: point / source.relative_to(top) for source in parts}
    if flags["cache_size"]:  # a single source too: it may need a second cache
        budget = places.budget_of((config.source for config in configs), flags["cache_dir"])
        configs = [dataclasses.replace(config, budget=budget) for config in configs]
    configs = peer_flags.on_own_ports(configs)
    seen = [source if keeps_paths else _moved(source, made) for source in sources]
    variables = {f"{VARIABLE}_{number}": str(path) for number, path in enumerate(seen, 1)}
    if refusal:
        names = [f"${name}" for name in (variables if len(seen) > 1 else [VARIABLE])]
        warn(
            f"user namespaces are off here ({refusal}), so the source's own path is NOT cached. "
            f"Read {', '.join(f'{name} ({path})' for name, path in zip(names, seen, strict=True))}"
            ", or choose the place with --at"
        )
    variables[VARIABLE] = str(seen[0])
    variables[JOB_MOUNTS_VARIABLE] = ":".join(str(config.mountpoint) for config in configs)
    views = made if keeps_paths else {point: point for point in made.values()}
    covers = made if is_covered else {}
    return Layout(configs, list(cached.values()), covers, views, variables, points)


def _terms(flags: dict[str, Any]) -> str:
    return ascii(sorted((name, value) for name, value in flags.items() if name not in ADOPTED))


def _mounts(
    sources: list[Path],
    wider: dict[Path, tuple[Path, Path]],
    flags: dict[str, Any],
    points: MountPoints,
) -> Iterator[tuple[Path, list[Path], dict[str, Any]]]:
    """Each folder to mount, the job's sources in it, and its flags."""
    alone = [source for source in sources if source not in wider]
    for top, cache in dict.fromkeys(wider.values()):
        parts = [source for source in wider if wider[source][0] == top]
        its_flags = flags | {
            name: tuple(g for part in parts for g in related.rebased(flags[name], part, top))
            for name in ("bypass", "immutable")
        }
        with points.lock(point := points.for_source(top, _terms(its_flags))):
            is_free = mount_point.mounted_at(point) or not is_in_use(str(cache))
        if is_free:
            yield top, parts, its_flags
        else:
            alone += parts
    yield from ((source, [source], flags) for source in alone)


def _require_safeguards(source: Path, mount: MountInfo, flags: dict[str, Any]) -> None:
    """A job that goes without another flag is only slower. Without these it can lose data."""
    lacking = ["read_only"] * (flags["read_only"] and "ro" not in mount.options.split(","))
    if flags["protect"]:
        settings = {}
        with contextlib.suppress(UserError):  # only the mount's owner may ask
            settings = client.ask(mount, "settings")
        lacking += ["protect"] * (settings.get("protect") != repr(flags["protect"]))
    if lacking:
        raise UserError(
            f"{source} is cached already, by a mount that this job cannot give "
            f"{mount_point.as_flags(lacking)}; leave that out, or use --at"
        )


def _under(folder: Path, sources: Sequence[Path]) -> dict[Path, Path]:
    if len(sources) == 1:
        return {sources[0]: folder}
    common = os.path.commonpath(sources)
    return {source: folder / source.relative_to(common) for source in sources}


def _moved(path: Path, made: dict[Path, Path]) -> Path:
    for source, point in made.items():
        if path.is_relative_to(source):
            return point / path.relative_to(source)
    return path


def _config(spelling: str, source: Path, point: Path, flags: dict[str, Any], terms: str) -> Config:
    folders = list(map(str, places.for_a_job(source, flags["cache_dir"])))
    log = flags["log_file"] or str(places.default_log_file(source))
    own: dict[str, Any] = flags | {"cache_dir": folders, "log_file": log}
    config = mount_flags.make_config(spelling, str(point), **own)
    return dataclasses.replace(config, transient=True, maker=os.getpid(), terms=terms)
