"""Starting a mount's keeper, which starts its daemon."""

import contextlib
import json
import os
import signal
import subprocess
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import NoReturn

from cachefs.cli import output, search_paths, stored_config
from cachefs.config import Config
from cachefs.control import client
from cachefs.control.protocol import Message
from cachefs.errors import CacheInUse, UserError
from cachefs.journal import HANDOVER
from cachefs.recovery.keeper import wire
from cachefs.recovery.keeper.processes import KEEPER_MODULE, SERVICE_MODULE, SIGNALS, Install
from cachefs.recovery.keeper.state_file import StateFile
from cachefs.system.mounts import MountInfo


def start(config: Config) -> Message:
    """In the background. Returns its first status, once it serves."""
    reader, writer = os.pipe()
    with open(reader) as pipe:
        with open(writer, "w"), _first_descriptors(config, foreground=False) as held:
            door = wire.name_of(held[wire.DOOR])
            _start_keeper(door, held | {wire.REPLY: writer}, config.mountpoint)
        status: Message = json.loads(pipe.read() or '{"error": "the daemon died as it started"}')
    if "error" in status:
        raise (CacheInUse if status.get("cache_in_use") else UserError)(status["error"])
    return status


def become_keeper(config: Config) -> NoReturn:
    """In the foreground. A fresh interpreter is half this one's size."""
    with _first_descriptors(config, foreground=True) as held, _as_keepers_run():
        for fd in held.values():
            os.set_inheritable(fd, True)
        install, door = Install.ours(), wire.name_of(held[wire.DOOR])
        os.chdir(install.folder)
        sys.stdout.flush()
        module = SERVICE_MODULE if "NOTIFY_SOCKET" in os.environ else KEEPER_MODULE
        command = install.command(module, door, *wire.arguments(held))
        os.execve(install.python, command, search_paths.environment_outside(config.mountpoint))


def keepers(mount: MountInfo) -> list[int]:
    return list(client.ask(mount, "status")["keepers"])


def add_keeper(mount: MountInfo) -> int:
    """One more, for a mount whose other processes may all be killed at once. Returns its pid."""
    door = client.ask(mount, "door")
    return _start_keeper(door, {}, Path(os.fsdecode(mount.path)))


def _start_keeper(door: str, held: dict[str, int], mountpoint: Path) -> int:
    # Whoever waits for the end of our output, or holds a lock through us, must not wait on.
    quiet = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL, "start_new_session": True}
    with _as_keepers_run():
        arguments, fds = wire.arguments(held), list(held.values())
        options = {**quiet, "pass_fds": fds, "env": search_paths.environment_outside(mountpoint)}
        return Install.ours().start(KEEPER_MODULE, door, *arguments, **options).pid


@contextlib.contextmanager
def _first_descriptors(config: Config, foreground: bool) -> Iterator[dict[str, int]]:
    try:
        from cachefs.native import _native
    except ImportError as error:
        raise UserError(f"{error}; see `cachefs doctor`") from None

    if obstacle := search_paths.obstacle(config.mountpoint):
        output.complain(f"its daemon cannot be restarted: {obstacle}")
    with open(_native.new_memory("cachefs-seat"), "rb") as state_file, wire.new_door() as door:
        stored = stored_config.encode(vars(config))
        StateFile(state_file.fileno()).create(HANDOVER, stored, foreground, obstacle)
        yield {wire.STATE_FILE: state_file.fileno(), wire.DOOR: door.fileno()}


@contextlib.contextmanager
def _as_keepers_run() -> Iterator[None]:
    blocked, umask = signal.pthread_sigmask(signal.SIG_BLOCK, SIGNALS), os.umask(0o077)
    try:
        yield
    finally:
        os.umask(umask)
        signal.pthread_sigmask(signal.SIG_SETMASK, blocked)
