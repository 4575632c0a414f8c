"""Finding a mount's daemon and talking to it. It never touches the mount itself."""

import contextlib
import functools
import json
import os
import socket
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

from cachefs.config import JOB_MOUNTS_VARIABLE
from cachefs.control import protocol
from cachefs.errors import UserError
from cachefs.model import join, relative_to
from cachefs.system import mounts
from cachefs.system.mounts import MountInfo

ANSWER_SECONDS = 20.0
_CONNECT_SECONDS = 2.0
_PING_SECONDS = 10.0
_PATHS_A_LINE_BYTES = protocol.MAX_LINE_BYTES // 8  # JSON makes up to six bytes of one
_TRIES = 8
_NOT_REPEATED = ("restore",)
# The daemon has gone, is stuck, or has a full backlog; or a security module keeps us from it.
NO_ANSWER = ConnectionError, TimeoutError, BlockingIOError, PermissionError


class NoDaemon(UserError):
    """The mount's daemon is dead, hangs or cannot be reached."""


class NotMounted(UserError):
    """No mount serves a path."""


class _Ended(NoDaemon):
    """It ended during a request."""


def absolute(path: str | Path) -> bytes:
    expanded = os.fsencode(os.path.expanduser(path))
    return expanded if expanded.startswith(b"/") else os.path.join(os.getcwdb(), expanded)


class Locator:
    """Owns one reading of the mount table, and finds there the mount that a path belongs to."""

    def __init__(self) -> None:
        self._table = mounts.table()
        self._views = [
            mount
            for mount in self._table
            if mount.is_ours and mounts.holding(mount.path, self._table) == mount
        ]
        # A job sees its mount at the source's path too, and any mount may be bound elsewhere.
        self.mounts = list(_one_view_each(self._views))
        named = os.environb.get(JOB_MOUNTS_VARIABLE.encode(), b"").split(b":")
        self.of_this_job = {view.device for view in self._views if view.path in named}
        self._tops = [mount.path for mount in self._views]
        self._has_daemon = functools.cache(has_daemon)
        self._resolve = functools.lru_cache(4096)(lambda path: mounts.resolve(path, self._tops))

    def resolve(self, path: str | Path) -> bytes:
        """The path without symlinks, as far as it lies outside our mounts."""
        whole = absolute(path)
        folder, name = os.path.split(whole)
        whole = os.path.join(self._resolve(folder), name)
        if not any(relative_to(whole, top) is not None for top in self._tops):
            whole = mounts.resolve(whole, self._tops)
        return os.path.normpath(whole)

    def mountpoint(self, path: str | Path) -> MountInfo:
        """Inside a job, a source's own path stands for its mount point."""
        resolved = self.resolve(path)
        for mount in self._views:
            if mount.path == resolved:
                return mount
        for mount in self.mounts:
            if mount.device in self.of_this_job and relative_to(resolved, mount.source) is not None:
                return mount
        raise NotMounted(f"{path} is not a cachefs mount point")

    def locate(self, path: str | Path, or_source: bool = False) -> tuple[MountInfo, bytes]:
        """The mount, and the path relative to its source."""
        if or_source:
            self._tops += [m.source for m in self.mounts if m.source not in self._tops]
        resolved = self.resolve(path)
        mount = mounts.holding(
            resolved, self._table if len(self._views) > 1 else self._views or self._table
        )
        if mount and mount.is_ours:
            return mount, join(mount.root[1:], relative_to(resolved, mount.path) or b"")
        for mount in self._by_preference if or_source else ():
            if (inner := relative_to(resolved, mount.source)) is not None:
                if self._has_daemon(mount):
                    return mount, inner
        raise NotMounted(f"{path} is not in a cachefs mount{' or its source' * or_source}")

    @functools.cached_property
    def _by_preference(self) -> list[MountInfo]:
        """Those that we may use: this job's first, then our own, then the narrowest."""
        uid = os.getuid()
        usable = [m for m in self.mounts if uid in (0, m.owner) or "allow_other" in m.options]
        return sorted(
            usable, key=lambda m: (m.device not in self.of_this_job, m.owner != uid, -len(m.source))
        )


def _one_view_each(views: list[MountInfo]) -> Iterator[MountInfo]:
    for device in dict.fromkeys(view.device for view in views):
        same = (view for view in views if view.device == device)
        yield min(same, key=lambda view: (view.is_of_a_job, len(view.root)))


def shown(mount: MountInfo, inner: str) -> str:
    """A path relative to the source, as the user finds it."""
    below = None if mount.is_of_a_job else relative_to(os.fsencode(inner), mount.root[1:])
    whole = join(mount.source, os.fsencode(inner)) if below is None else join(mount.path, below)
    return os.fsdecode(whole)


def _connect_to(name: str, owner: int) -> socket.socket | None:
    connection = socket.socket(socket.AF_UNIX)
    connection.settimeout(_CONNECT_SECONDS)
    with contextlib.suppress(*NO_ANSWER):
        connection.connect(f"\0{name}")
        if protocol.peer_of(connection).uid == owner:
            connection.settimeout(None)
            return connection
    connection.close()
    return None


def _is_mounted(name: str, owner: int) -> bool:
    if connection := _connect_to(name, owner):
        with connection, contextlib.suppress(*NO_ANSWER):
            connection.settimeout(_PING_SECONDS)
            connection.sendall(protocol.encode({"op": "ping"}))
            return connection.recv(64) == protocol.encode({"result": True})
    return False


def has_daemon(mount: MountInfo) -> bool:
    with contextlib.suppress(NoDaemon), connect(mount):
        return True
    return False


def connect(mount: MountInfo) -> socket.socket:
    names = protocol.abstract_sockets(protocol.address_prefix(mount.device) + "[0-9a-f]+")
    for name in names:
        # A daemon that is still saving its ledger may have had the same device number.
        if len(names) == 1 or _is_mounted(name, mount.owner):
            if connection := _connect_to(name, mount.owner):
                return connection
    raise NoDaemon(
        f"the daemon of {os.fsdecode(mount.path)} is not running (or is in another network "
        "namespace); `cachefs mount` or `cachefs unmount` clears a dead mount"
    )


def check_size(paths: int, size: int) -> None:
    if paths > protocol.MAX_PATHS or size > protocol.MAX_PATH_BYTES:
        raise UserError(f"too many paths: at most {protocol.MAX_PATHS:,} and 256 MiB at a time")


def ask(mount: MountInfo, op: str, **options: Any) -> Any:
    """A request that needs no work on the source, and so is answered soon or never."""
    return call(mount, op, timeout=ANSWER_SECONDS, **options)


def call(
    mount: MountInfo,
    op: str,
    paths: Sequence[bytes] = (),
    progress: Callable[[protocol.Message], None] | None = None,
    timeout: float | None = None,
    on_page: Callable[[list[protocol.Message]], None] | None = None,
    **options: object,
) -> Any:
    how = {"op": op, **options}, paths, progress, timeout, on_page
    for _ in range(0 if op in _NOT_REPEATED else _TRIES - 1):
        with contextlib.suppress(_Ended):  # the next daemon takes it
            return _call(mount, *how)
    return _call(mount, *how)


def _call(
    mount: MountInfo,
    request: protocol.Message,
    paths: Sequence[bytes],
    progress: Callable[[protocol.Message], None] | None,
    timeout: float | None,
    on_page: Callable[[list[protocol.Message]], None] | None,
) -> Any:
    where = os.fsdecode(mount.path)
    with connect(mount) as connection, connection.makefile("rb") as replies:
        connection.settimeout(timeout)
        try:
            # A daemon that refuses the request closes early; its reason is still there to read.
            with contextlib.suppress(BrokenPipeError, ConnectionResetError):
                for line in _request_lines(request, paths):
                    connection.sendall(protocol.encode(line))
            for reply in map(json.loads, replies):
                if "error" in reply:
                    about = f"{shown(mount, reply['path'])}: " if "path" in reply else ""
                    raise UserError(about + reply["error"])
                if "result" in reply:
                    return reply["result"]
                if on_page and "page" in reply:
                    on_page(reply["page"])
                elif progress:
                    progress(reply["progress"])
        except TimeoutError:
            raise NoDaemon(f"the daemon of {where} does not answer") from None
        except ConnectionError:
            pass
    raise _Ended(f"the daemon of {where} ended before it answered")


def _request_lines(first: protocol.Message, paths: Sequence[bytes]) -> Iterator[protocol.Message]:
    line: protocol.Message = first | {"paths": []}
    size = 0
    for path in paths:
        if size > _PATHS_A_LINE_BYTES:
            yield line | {"more": True}
            line, size = {"paths": []}, 0
        line["paths"].append(os.fsdecode(path))
        size += len(path) + 1
    yield line
