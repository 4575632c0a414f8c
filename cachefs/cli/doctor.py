"""cachefs doctor."""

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

from cachefs.cli import output
from cachefs.errors import cause
from cachefs.system import fuse_device, mounts
from cachefs.units import show_size


class Finding(NamedTuple):
    check: str
    ok: bool
    detail: str
    fix: str | None
    required: bool = True  # otherwise a mount works without it, only slower


@click.command()
@click.option(
    "--cache-dir",
    metavar="DIR",
    type=output.PATH,
    envvar="CACHEFS_CACHE_DIR",
    help="Check this cache folder, not the default.",
)
@output.json_option
def doctor(cache_dir: str | None, as_json: bool) -> None:
    """Check FUSE, permissions, passthrough and the cache disk.

    \b
    Example:
      cachefs doctor --cache-dir /scratch/cache
    """
    from cachefs.cli import places

    folder = places.resolved(cache_dir) if cache_dir else places.default_base("cache")
    folder = next(path for path in (folder, *folder.parents) if os.path.exists(path))
    findings = [*_fuse(), _passthrough(folder), _cache_disk(folder)]
    findings = [finding._replace(fix=None) if finding.ok else finding for finding in findings]
    if as_json:
        output.print_json([finding._asdict() for finding in findings])
    else:
        output.print_table(["", "", ""], map(_row, findings))
    if any(finding.required and not finding.ok for finding in findings):
        sys.exit(1)


def _row(finding: Finding) -> tuple[str, str, str]:
    verdict = "ok" if finding.ok else "FAIL" if finding.required else "slow"
    return verdict, finding.check, finding.detail + (f". Fix: {finding.fix}" if finding.fix else "")


def _kernel() -> tuple[int, ...]:
    return tuple(map(int, re.findall(r"\d+", os.uname().release)[:2]))


def _fuse() -> Iterator[Finding]:
    yield Finding(
        "kernel", _kernel() >= (5, 8), f"Linux {os.uname().release}", "use Linux 5.8 or later"
    )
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
        yield Finding("permission to mount", usable, detail, fix)
    for check, module in (("libfuse", "pyfuse3"), ("fast path", "cachefs.fastpath._native")):
        try:
            importlib.import_module(module)
            yield Finding(check, True, f"{module} loads", None)
        except ImportError as error:
            yield Finding(
                check, False, str(error), "install libfuse3-dev and gcc, then install cachefs again"
            )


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


def _cache_disk(folder: Path) -> Finding:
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
