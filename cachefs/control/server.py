"""The admin socket. It knows each caller, and takes nothing that they send on trust."""

import collections
import contextlib
import errno
import functools
import json
import os
import secrets
import select
import socket
import struct
from collections.abc import Awaitable, Callable, Mapping
from typing import NamedTuple

import trio

from cachefs.control import protocol
from cachefs.control.protocol import Message
from cachefs.control.request import Request
from cachefs.errors import PathError, UserError, cause
from cachefs.journal import FdStore
from cachefs.logs import log
from cachefs.model import Identity
from cachefs.system import processes, ticks

_SO_PEERGROUPS = 59
_CONNECTIONS_A_USER = 16
_REQUEST_SECONDS = 30.0
_PROGRESS_SECONDS = 0.1
_MAX_PATH_BYTES = 4096
_HELD = "control"

ANYONE, USERS, ADMINS = range(3)  # USERS are those who may use the mount


class Command(NamedTuple):
    run: Callable[[Request], Awaitable[object]]
    open_to: int


class Server:
    """Owns the control socket and its connections. Each carries one request."""

    def __init__(
        self, device: str, commands: Mapping[str, Command], shared: bool, fd_store: FdStore
    ) -> None:
        """The keepers hold the socket, so a command that comes between two daemons waits."""
        self._fd_store, self._streams = fd_store, set[trio.SocketStream]()
        self._commands, self._shared = commands, shared
        self._connections: collections.Counter[int] = collections.Counter()
        if (inherited := fd_store.inherit(_HELD)) is None:
            listener = socket.socket(socket.AF_UNIX)
            listener.bind(f"\0{protocol.address_prefix(device)}{secrets.token_hex(8)}")
            listener.listen(128)
            fd_store.hold(_HELD, listener.fileno())
        else:
            listener = socket.socket(fileno=inherited)
        self._listener = trio.SocketListener(trio.socket.from_stdlib_socket(listener))

    async def run(self) -> None:
        await trio.serve_listeners(self._serve, [self._listener])

    def leave_clients_to_keepers(self) -> None:
        """Just before the end. `unmount` then sees its connection close when all have gone."""
        for stream in self._streams:
            self._fd_store.hold(f"client {stream.socket.fileno()}", stream.socket.fileno())

    async def _serve(self, stream: trio.SocketStream) -> None:
        ticks.stir()
        peer = protocol.peer_of(stream)
        self._connections[peer.uid] += 1
        self._streams.add(stream)
        try:
            with contextlib.suppress(trio.BrokenResourceError):
                reply = await self._reply(stream, peer)
                with trio.move_on_after(_REQUEST_SECONDS):
                    await stream.send_all(protocol.encode(reply))
        finally:
            self._connections[peer.uid] -= 1
            self._streams.remove(stream)

    async def _reply(self, stream: trio.SocketStream, peer: protocol.Peer) -> Message:
        try:
            is_admin = peer.uid in (0, os.geteuid())
            if not is_admin and self._connections[peer.uid] > _CONNECTIONS_A_USER:
                raise UserError(f"too many requests at once: at most {_CONNECTIONS_A_USER} a user")
            buffer = bytearray()
            with trio.fail_after(_REQUEST_SECONDS):
                command, options, paths = await self._receive(stream, buffer, is_admin)
            who = _identity(stream, peer) if self._shared else None
            next_line = functools.partial(_next_line, stream, buffer)
            send_page = functools.partial(_send_page, stream, sending := trio.Lock())
            request = Request(options, paths, who, is_admin, next_line, send_page)
            return await self._execute(stream, sending, command, request)
        except trio.TooSlowError:
            return {"error": "the request did not arrive in time"}
        except trio.BrokenResourceError:
            raise
        except Exception as error:
            return _describe(error)

    async def _receive(
        self, stream: trio.SocketStream, buffer: bytearray, is_admin: bool
    ) -> tuple[Command, Message, list[bytes]]:
        options = line = await _read_message(stream, buffer)
        name = options.get("op")
        if not isinstance(name, str) or not (command := self._commands.get(name)):
            raise UserError("unknown request")
        if not is_admin and command.open_to > (USERS if self._shared else ANYONE):
            raise UserError(f"permission denied: only the mount's owner and root may {name}")
        paths: list[bytes] = []
        size = 0
        while True:
            batch = _paths_in(line)
            paths += batch
            size += sum(map(len, batch))
            if len(paths) > protocol.MAX_PATHS or size > protocol.MAX_PATH_BYTES:
                raise UserError("too many paths")
            if not line.get("more") or command.open_to == ANYONE:
                return command, options, paths
            line = await _read_message(stream, buffer)

    async def _execute(
        self, stream: trio.SocketStream, sending: trio.Lock, command: Command, request: Request
    ) -> Message:
        """Run a command for as long as its client stays."""
        reply: Message = {"error": "the request was cancelled"}

        async def report() -> None:
            with contextlib.suppress(trio.BrokenResourceError):
                while not _has_left(stream):
                    ticks.stir()
                    await trio.sleep(_PROGRESS_SECONDS)
                    if request.progress:
                        async with sending:
                            await stream.send_all(protocol.encode({"progress": request.progress}))
            nursery.cancel_scope.cancel()

        async with trio.open_nursery() as nursery:
            nursery.start_soon(report)
            try:
                reply = {"result": await command.run(request)}
            except Exception as error:
                reply = _describe(error)
            async with sending:
                nursery.cancel_scope.cancel()
        return reply


async def _send_page(stream: trio.SocketStream, sending: trio.Lock, page: list[Message]) -> None:
    try:
        async with sending:
            await stream.send_all(protocol.encode({"page": page}))
    except trio.BrokenResourceError:
        raise UserError("the client has left") from None


def _has_left(stream: trio.SocketStream) -> bool:
    watcher = select.poll()
    watcher.register(stream.socket.fileno(), select.POLLHUP)
    return bool(watcher.poll(0))


def _describe(error: Exception) -> Message:
    if isinstance(error, PathError):
        return {"error": str(error), "path": error.path}
    if not isinstance(error, UserError | OSError):
        log.error("a command failed on a bug in cachefs", exc_info=error)
    return {"error": cause(error)}


def _identity(stream: trio.SocketStream, peer: protocol.Peer) -> Identity:
    try:
        packed = stream.getsockopt(socket.SOL_SOCKET, _SO_PEERGROUPS, 1024)
    except OSError as error:
        if error.errno not in (errno.ERANGE, errno.ENOPROTOOPT):  # ERANGE: over 256 groups
            raise
        return processes.identity(*peer)
    return Identity(peer.uid, peer.gid, struct.unpack(f"={len(packed) // 4}I", packed))


async def _read_message(stream: trio.SocketStream, buffer: bytearray) -> Message:
    while (end := buffer.find(b"\n")) < 0 and len(buffer) <= protocol.MAX_LINE_BYTES:
        if not (more := await stream.receive_some(1 << 16)):
            raise UserError("the request is incomplete")
        buffer += more
    if not 0 <= end <= protocol.MAX_LINE_BYTES:
        raise UserError("the request is too long: at most 1 MiB a line")
    try:
        message = json.loads(buffer[:end])
    except (ValueError, RecursionError):
        message = None
    if not isinstance(message, dict):
        raise UserError("the request is not a JSON object")
    del buffer[: end + 1]
    return message


async def _next_line(stream: trio.SocketStream, buffer: bytearray) -> tuple[Message, list[bytes]]:
    try:
        line = await _read_message(stream, buffer)
    except trio.BrokenResourceError:
        raise UserError("the request is incomplete") from None
    return line, _paths_in(line)


def _paths_in(message: Message) -> list[bytes]:
    texts = message.get("paths", [])
    try:
        paths = list(map(os.fsencode, texts))
    except (TypeError, ValueError):
        paths = None
    if paths is None or not isinstance(texts, list):
        raise UserError("the request's paths are not a list of strings")
    for path in paths:
        climbs = path and not {b"", b".", b".."}.isdisjoint(path.split(b"/"))
        if climbs or b"\0" in path or len(path) > _MAX_PATH_BYTES:
            raise UserError("a path must lie inside the source, and have at most 4096 bytes")
    return paths
