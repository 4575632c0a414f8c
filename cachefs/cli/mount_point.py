"""Getting a mount point ready, whatever is there already."""

import errno
import itertools
import os
from collections.abc import Callable, Collection
from pathlib import Path

from cachefs.cli import output, places
from cachefs.config import Config, flag_of
from cachefs.control import client
from cachefs.errors import UserError, cause
from cachefs.system import fuse_device, kernel, mounts
from cachefs.system.mounts import MountInfo

_NAMES_SHOWN = 3


def mounted_at(path: Path) -> MountInfo | None:
    mount = mounts.holding(bytes(path))
    return mount if mount and mount.is_ours and mount.path == bytes(path) else None


def clear_dead(path: Path) -> None:
    while mount := mounted_at(path):
        try:
            os.statvfs(path)
        except OSError as error:
            if error.errno not in (errno.ENOTCONN, errno.ECONNABORTED):
                raise
            fuse_device.detach(mount, lazy=True)
        else:
            return


def differences(mount: MountInfo, config: Config) -> list[str]:
    """The settings in which a running mount differs from the one that is wanted."""
    where = f"{config.mountpoint} is already mounted by cachefs"
    if mount.source != bytes(config.source) or mount.root != b"/":
        raise UserError(f"{where}, from {os.fsdecode(mount.source + mount.root.rstrip(b'/'))}")
    if mount.owner != os.getuid():
        raise UserError(f"{where}, for another user")
    if not mount.admits_group(os.getgid()):
        raise UserError(f"{where}, for another group; choose another mount point")
    try:
        running = client.ask(mount, "settings")
    except UserError as error:
        raise type(error)(f"{where}: {error}") from None
    return [name for name, value in config.settings().items() if running.get(name) != value]


def as_flags(settings: Collection[str]) -> str:
    return " and ".join(map(flag_of, settings))


def find_same(config: Config, ignored: Collection[str]) -> MountInfo | None:
    """The mount that is there already. Any other mount of ours in its place is refused."""
    mount = mounted_at(config.mountpoint)
    if mount and (other := [name for name in differences(mount, config) if name not in ignored]):
        how = "by `cachefs run`" if "transient" in other else f"with another {as_flags(other)}"
        raise UserError(f"{config.mountpoint} is already mounted, {how}")
    return mount


def begin_job(mount: MountInfo, warn: Callable[[str], None]) -> None:
    """Have a mount that was there already show all that has been done elsewhere until now."""
    try:
        client.ask(mount, "begin")
    except UserError as error:
        warn(f"{os.fsdecode(mount.path)} may show the last changes only after its TTL: {error}")


def prepare(config: Config) -> None:
    """For a new mount: make its folder, and tell of the files that it will hide."""
    if reason := kernel.lack(config.read_only, config.shared):
        raise UserError(reason)
    path = config.mountpoint
    try:
        if not os.path.lexists(path):
            path.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise UserError(f"cannot make the mount point {path}: {cause(error)}") from None
    places.require_folder(path, "mount point")
    if path != config.source and (names := _first_names(path)):
        shown = ", ".join(sorted(names[:_NAMES_SHOWN])) + ", ..." * (len(names) > _NAMES_SHOWN)
        output.complain(
            f"the mount hides what is in {path}: {shown}. If a job wrote that while nothing was "
            "mounted, it is not on the source: unmount, and move it there"
        )


def _first_names(folder: Path) -> list[str]:
    try:
        with os.scandir(folder) as entries:
            return [entry.name for entry in itertools.islice(entries, _NAMES_SHOWN + 1)]
    except PermissionError:
        return []
