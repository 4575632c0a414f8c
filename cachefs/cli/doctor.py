"""cachefs doctor."""

import contextlib
import importlib
import os
import re
import shutil
import stat
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import click

from cachefs.cli import bases, mount_flags, output, source_options, updatedb
from cachefs.config import FS_TYPE
from cachefs.control.client import Locator
from cachefs.errors import UserError, cause, explain
from cachefs.system import (
    confinement,
    expected_mounts,
    fuse_device,
    kernel,
    mounts,
    request_timeout,
)
from cachefs.system.mounts import MountInfo
from cachefs.units import show_size


class Finding(NamedTuple):
    check: str
    ok: bool
    detail: str
    fix: str | None
    required: bool = True  # otherwise a mount works without it, but slower or with less promised


@click.command()
@click.argument("source", type=output.PATH, required=False)
@click.option(
    "--cache-dir",
    metavar="DIR",
    type=output.PATH,
    envvar="CACHEFS_CACHE_DIR",
    multiple=True,
    callback=mount_flags.cache_dirs,
    help="Check this cache folder, not the default. Repeatable.",
)
@output.json_option
def doctor(source: str | None, cache_dir: tuple[str, ...], as_json: bool) -> None:
    """Check FUSE, permissions, passthrough, the cache disk, source options and running mounts.

    With no SOURCE it checks those of the running mounts, or else every network mount.

    \b
    Example:
      cachefs doctor /nas/imagenet --cache-dir /scratch/cache
    """
    from cachefs.cli import places

    typed = list(map(places.resolved, cache_dir)) or [_default_place()]
    folders = [next(filter(os.path.exists, (each, *each.parents))) for each in typed]
    table = mounts.table()
    sources = [mount.source for mount in table if mount.is_ours]
    given = None if source is None else places.resolved(source)
    running = list(_mounts(given))
    if given:
        if all(finding.ok for finding in running):  # or the source may hang
            places.require_folder(given, "source")
        sources = [bytes(given)]
    findings = [
        *_fuse(),
        *_site_limits(),
        min(map(_passthrough, folders), key=lambda finding: finding.ok),
        *map(_cache_disk, typed, folders),
        *(finding for folder in folders for finding in _memory(folder)),
        *_same_disk(folders),
    ]
    findings += [*_source_options(sources, table), *_updatedb(table), *running]
    findings += [_nginx(), *_disks_and_peers()]
    findings = [finding._replace(fix=None) if finding.ok else finding for finding in findings]
    if as_json:
        output.print_json([finding._asdict() for finding in findings])
    else:
        output.print_table(["", "", ""], map(_row, findings))
    if any(finding.required and not finding.ok for finding in findings):
        sys.exit(1)


def _default_place() -> Path:
    try:
        return bases.for_a_cache().path
    except UserError:
        return bases.persistent("cache").path


def _row(finding: Finding) -> tuple[str, str, str]:
    lesser = "slow" if finding.check == "passthrough" else "warn"
    verdict = "ok" if finding.ok else "FAIL" if finding.required else lesser
    return verdict, finding.check, finding.detail + (f". Fix: {finding.fix}" if finding.fix else "")


def _kernel() -> tuple[int, ...]:
    return tuple(map(int, re.findall(r"\d+", os.uname().release)[:2]))


def _fuse() -> Iterator[Finding]:
    lack = kernel.lack()
    detail = f"Linux {os.uname().release}" + (f": {lack}" if lack else "")
    yield Finding("kernel", not lack, detail, "use Linux 4.18 or later, and allow what is refused")
    try:
        os.close(os.open("/dev/fuse", os.O_RDWR))
        yield Finding("FUSE device", True, "/dev/fuse opens", None)
    except OSError as error:
        missing = "run `modprobe fuse` as root; give a container --device /dev/fuse"
        fix = "run `chmod 666 /dev/fuse` as root" if isinstance(error, PermissionError) else missing
        yield Finding("FUSE device", False, f"/dev/fuse: {cause(error)}", fix)
    if fuse_device.has_sys_admin():
        yield Finding("permission to mount", True, "this process has CAP_SYS_ADMIN", None)
    else:
        helper = shutil.which("fusermount3")
        usable = bool(helper and os.stat(helper).st_mode & stat.S_ISUID and os.geteuid())
        detail = (
            f"through {helper}" if usable else "no CAP_SYS_ADMIN, and no set-uid fusermount3 to use"
        )
        fix = "install the fuse3 package; give a container --cap-add SYS_ADMIN"
        if usable and (obstacle := confinement.lack_of_setuid()):
            usable, (detail, fix) = False, obstacle
        yield Finding("permission to mount", usable, detail, fix)
    importlib.import_module("cachefs.fuse")  # finds the pyfuse3 that a wheel bundles
    for check, module in (("libfuse", "pyfuse3"), ("fast path", "cachefs.native._native")):
        try:
            importlib.import_module(module)
            yield Finding(check, True, f"{module} loads", None)
        except ImportError as error:
            yield Finding(
                check, False, str(error), "install libfuse3-dev and gcc, then install cachefs again"
            )


def _site_limits() -> Iterator[Finding]:
    if not fuse_device.has_sys_admin() and (globs := confinement.allowed_folders()):
        yield Finding("AppArmor", False, *confinement.describe_apparmor(globs), required=False)
    if timeout := request_timeout.of_this_site():
        seconds = timeout.lock_seconds
        span = f"{seconds / 3600:.0f} hours" if seconds > 7200 else f"{seconds:.0f} s"
        detail = f"under {timeout.setting}, a wait for a lock or a hung NAS fails after {span}"
        fix = f"have root run `sysctl {timeout.setting}=0`, and mount again"
        yield Finding("request timeout", False, detail, fix, required=False)


def _passthrough(folder: Path) -> Finding:
    disk = mounts.holding(bytes(folder))
    if _kernel() < (6, 9):
        lack = "the kernel is older than 6.9", "upgrade the kernel"
    elif not fuse_device.has_sys_admin():
        lack = "it needs root", "let root mount, with --shared"
    elif disk and (disk.type in ("overlay", "ecryptfs") or disk.type.startswith("fuse")):
        lack = (
            f"the cache disk is {disk.type}, a stacked file system",
            "give a --cache-dir on ext4 or XFS",
        )
    else:
        return Finding(
            "passthrough", True, "kernel, rights and cache disk allow it", None, required=False
        )
    return Finding("passthrough", False, *lack, required=False)


def _same_disk(folders: list[Path]) -> Iterator[Finding]:
    if len({mounts.holding(bytes(folder)) for folder in folders}) < len(folders):
        detail = "some of the cache folders lie on one file system, which adds no room or speed"
        yield Finding("cache disks", False, detail, "give one --cache-dir a disk", required=False)


def _cache_disk(typed: Path, folder: Path) -> Finding:
    """`folder` is as much of the typed one as exists."""
    if absent := expected_mounts.missing(bytes(typed)):
        return Finding("cache disk", False, f"{typed}: {absent}", "mount that disk")
    disk, fix = (
        mounts.holding(bytes(folder)),
        "give a --cache-dir on a local SSD that you may write",
    )
    if disk and disk.is_remote:
        return Finding("cache disk", False, f"{folder} is on {disk.type}, not on a local disk", fix)
    try:
        with tempfile.TemporaryFile(dir=folder, buffering=0) as file:
            file.write(bytes(4096))
    except OSError as error:
        return Finding("cache disk", False, f"cannot write in {folder}: {cause(error)}", fix)
    usage = shutil.disk_usage(folder)
    detail = f"{folder} has {show_size(usage.free)} free of {show_size(usage.total)}"
    has_room = usage.free > usage.total // 20
    return Finding(
        "cache disk", has_room, detail, "free some space, or lower --min-free from its 5%"
    )


def _memory(folder: Path) -> Iterator[Finding]:
    if (disk := mounts.holding(bytes(folder))) and disk.type in bases.IN_MEMORY:
        detail = f"{folder} is on {disk.type}, so the cache takes memory from jobs"
        fix = "give a --cache-dir on a local SSD, or a small --cache-size"
        yield Finding("cache in memory", False, detail, fix, required=False)


def _source_options(sources: list[bytes], table: list[MountInfo]) -> Iterator[Finding]:
    for mount in source_options.network_mounts(sources, table):
        name = f"{os.fsdecode(mount.path)} ({mount.type})"
        weaknesses = list(source_options.weaknesses(mount))
        for option, harm, fix in weaknesses:
            yield Finding("source options", False, f"{name} has {option}: {harm}", fix, False)
        if not weaknesses:
            detail = f"{name} has none that is known to weaken a promise"
            yield Finding("source options", True, detail, None, required=False)


def _mounts(source: Path | None) -> Iterator[Finding]:
    """The running mounts that have to do with the source, or else all."""
    from cachefs.cli import health

    def is_related(path: bytes) -> bool:
        other = Path(os.fsdecode(path))
        return not source or source.is_relative_to(other) or other.is_relative_to(source)

    running = [m for m in Locator().mounts if is_related(m.source) or is_related(m.path)]
    for where, problem, fix in health.examine(health.in_service(running)):
        yield Finding("mount", not problem, f"{where}: {problem or 'it serves'}", fix)


def _nginx() -> Finding:
    from cachefs.peers import nginx, program

    if not (found := program.find_nginx()):
        absent = f"none found, and only --peers needs it: {program.HOW_TO_INSTALL}"
        return Finding("nginx", True, absent, None, required=False)
    try:
        nginx.rehearse(found)
    except (UserError, OSError) as error:
        fix = "for --peers, put another nginx first on PATH"
        return Finding("nginx", False, explain(error), fix, required=False)
    return Finding("nginx", True, f"{found} accepts a node's configuration", None, required=False)


def _disks_and_peers() -> Iterator[Finding]:
    from cachefs.cli import peer_report, status

    for mount in Locator().mounts:
        with contextlib.suppress(UserError):  # another finding tells of that
            report = status.fetch_status(mount)
            for problem in report.get("disk_problems", ()):
                detail = f"{report['mountpoint']} goes without {problem}"
                yield Finding("cache disks", False, detail, "mend or mount that disk", False)
            if report["peers"]:
                problems = peer_report.problems(report)
                detail = "; ".join([peer_report.count_up(report), *problems])
                fix = "mount on each node with the same list, key and source, and open the port"
                yield Finding(
                    "peers", not problems, f"{report['mountpoint']}: {detail}", fix, False
                )


def _updatedb(table: list[MountInfo]) -> Iterator[Finding]:
    if crawled := updatedb.crawled(table):
        detail = f"it would crawl {crawled}, and so the whole source"
        fix = f"add {FS_TYPE} to PRUNEFS in {updatedb.SETTINGS}"
        yield Finding("updatedb", False, detail, fix, required=False)
