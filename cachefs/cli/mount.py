"""cachefs mount."""

import dataclasses
import os
import sys
import time
from typing import Any

import click

from cachefs import units
from cachefs.cli import mount_flags, output
from cachefs.config import Config
from cachefs.control import client
from cachefs.control.protocol import Message
from cachefs.errors import UserError
from cachefs.system import expected_mounts
from cachefs.system.mounts import MountInfo

_MAX_KEEPERS = 8  # only a batch system ends those of jobs that have finished
_LOOK_SECONDS = 0.5
_READ_PATHS = {
    "passthrough": "kernel passthrough",
    "fast": "fast path (C threads)",
    "python": "python",
}


def describe_read_path(status: Message) -> str:
    reason = status["read_path_reason"]
    return _READ_PATHS[status["read_path"]] + (f", because {reason}" if reason else "")


def cache_warnings(status: Message) -> list[str]:
    if problem := status["cache_problem"]:
        return [f"nothing is cached for now: {problem}"]
    return [f"going on without {problem}" for problem in status.get("disk_problems", ())]


@click.command()
@click.argument("source", type=output.PATH)
@click.argument("mountpoint", type=output.PATH)
@mount_flags.shared_flags
@mount_flags.option("foreground", None, "Stay in the foreground, and log to stderr too.")
def mount(source: str, mountpoint: str, foreground: bool, **flags: Any) -> None:
    """Mount SOURCE at MOUNTPOINT, cached on a local disk. They may be the same path.

    Each flag can also come from a variable such as CACHEFS_CACHE_SIZE,
    or from a list such as -o cache_size=500G,shared.

    \b
    Examples:
      cachefs mount /nas/imagenet /mnt/imagenet
      cachefs mount /nas /mnt/nas --cache-dir /scratch/cache --cache-size 500G
      cachefs mount /nas/exp /mnt/exp --bypass '*.log' --protect '*.ckpt'
    """
    from cachefs.cli import launch, mount_point

    if foreground:
        _await_source(source)
    config = mount_flags.make_config(source, mountpoint, **flags)
    # A shell at a terminal, and systemd, give us a group of our own. A job's script does not.
    if os.getpgrp() != os.getpid():
        config = dataclasses.replace(config, job_group=os.getpgrp(), maker=os.getppid())
    # The default places depend on the job.
    untyped = [name for name in ("cache_dir", "log_file") if not flags[name]]
    if same := mount_point.find_same(config, untyped):
        if foreground:
            raise UserError(f"{config.mountpoint} is already mounted, by another process")
        _share(same, config.maker)
        mount_point.begin_job(same, output.complain)
        return output.say(f"{config.source} is already mounted at {config.mountpoint}")
    mount_point.prepare(config)
    if foreground:
        launch.become_keeper(config)
    announce(config, launch.start(config))


def _await_source(source: str) -> None:
    """At boot a service may start before the NAS is there."""
    from cachefs.cli import places

    told = None
    while absent := expected_mounts.missing(bytes(places.resolved(source))):
        if absent != told:
            output.complain(f"waiting for the source: {(told := absent)}")
        time.sleep(_LOOK_SECONDS)


def _share(mount: MountInfo, script: int) -> None:
    """If one job made the mount and another now relies on it, it must outlive the first."""
    from cachefs.cli import launch

    needs_keeper = client.ask(mount, "claim", pid=script)
    if needs_keeper and script and len(launch.keepers(mount)) < _MAX_KEEPERS:
        launch.add_keeper(mount)


def announce(config: Config, status: Message) -> None:
    output.say(f"Mounted {config.source} at {config.mountpoint}")
    folders = ", ".join(map(str, config.cache_folders))
    output.say(f"Cache: {folders}, up to {units.show_size(status['capacity_bytes'])}")
    output.say(f"Read path: {describe_read_path(status)}")
    for warning in cache_warnings(status):
        output.complain(warning)
    if config.peers:
        output.say(f"Group: {output.count(len(config.peers), 'node')}, as {config.peer_address}")
    if problem := status["peer_problem"]:
        output.complain(f"no peers for now: {problem}")
    sys.stdout.flush()
