"""cachefs unmount."""

import contextlib
import errno
import json
import os
import socket
import time

import click

from cachefs.cli import output
from cachefs.control import client, protocol
from cachefs.errors import UserError
from cachefs.system import fuse_device, mounts, processes
from cachefs.system.mounts import MountInfo

_BUSY_SECONDS = 0.3  # the kernel lets go of a closed file a moment later
_NOTICE_SECONDS = 2.0
_ASK_SECONDS = 5.0
_STOP_SECONDS = 60.0


@click.command()
@click.argument("mountpoint", type=output.PATH)
@click.option("--force", is_flag=True, help="Even if it is busy. Its users get errors.")
def unmount(mountpoint: str, force: bool) -> None:
    """Unmount. The cache stays, for the next mount.

    \b
    Example:
      cachefs unmount /mnt/imagenet
    """
    mount = (locator := client.Locator()).mountpoint(mountpoint)
    if os.geteuid() not in (0, mount.owner):
        raise UserError("permission denied: only the mount's owner and root may unmount")
    is_by_source = mount.path != locator.resolve(mountpoint)
    if not force and (is_by_source or _is_the_cover_of_a_run(mount)):
        return output.say(f"{mountpoint} belongs to `cachefs run`, and ends with the command")
    if not force and (others := _other_jobs(mount)):
        raise UserError(
            f"{mountpoint} is busy: it was also mounted by {', '.join(others)}. "
            "Leave it to the last of them, or use --force"
        )
    _end(mount, force)


def _other_jobs(mount: MountInfo) -> list[str]:
    """They may hold nothing in it now, and later save into the bare mount point."""
    with contextlib.suppress(UserError):
        return list(client.call(mount, "claimants", timeout=_ASK_SECONDS, pid=os.getpid()))
    return []


def _is_the_cover_of_a_run(mount: MountInfo) -> bool:
    views = [other for other in mounts.table() if other.device == mount.device]
    return mount.covers_its_source and any(view.is_of_a_job for view in views)


def _end(mount: MountInfo, force: bool) -> None:
    with contextlib.ExitStack() as stack:
        daemon = stopper = None
        # Both connect first: once we detach, the device number may be another mount's.
        with contextlib.suppress(client.NoDaemon, *client.NO_ANSWER):
            daemon = stack.enter_context(client.connect(mount))
            daemon.sendall(protocol.encode({"op": "unmount"}))
            stopper = stack.enter_context(client.connect(mount)) if force else None
        _detach(mount, force, is_dead=daemon is None)
        if stopper:
            with contextlib.suppress(*client.NO_ANSWER):
                stopper.sendall(protocol.encode({"op": "stop"}))
        if daemon and not await_end(daemon):
            output.complain(
                "the daemon runs on while another mount namespace or bind has the mount"
            )


def _detach(mount: MountInfo, force: bool, is_dead: bool) -> None:
    deadline = time.monotonic() + _BUSY_SECONDS
    while True:
        try:
            return fuse_device.detach(mount, force, lazy=is_dead)
        except OSError as error:
            if error.errno != errno.EBUSY:
                raise
        if time.monotonic() > deadline:
            users = {use.pid: use.command for use in processes.users_of(mount.device)}
            names = ", ".join(f"PID {pid} ({command})" for pid, command in users.items())
            raise UserError(
                f"{os.fsdecode(mount.path)} is busy: in use by "
                f"{names or 'another mount or a process that you cannot see'}. "
                "Stop them, or use --force"
            )
        time.sleep(0.05)


def await_end(daemon: socket.socket) -> bool:
    """Wait until it has saved its ledger and freed the cache folder. False if it serves on."""
    started = time.monotonic()
    daemon.settimeout(_STOP_SECONDS)
    with contextlib.suppress(ConnectionError, TimeoutError), daemon.makefile("rb") as replies:
        for reply in map(json.loads, replies):
            stopping = reply.get("progress", {}).get("stopping")
            if not stopping and time.monotonic() - started > _NOTICE_SECONDS:
                return False
    return True
