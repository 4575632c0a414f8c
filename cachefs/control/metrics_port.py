"""One metrics port for several mounts.

Each daemon gives its figures to whoever connects to an abstract socket that is named after the
port. The one that holds the port asks them all at each scrape, and the others wait to take over.
"""

import contextlib
import errno
import json
import os
import re
import secrets
import socket
from collections.abc import Awaitable, Callable
from pathlib import Path

import trio
import xxhash

from cachefs import logs
from cachefs.control import protocol
from cachefs.control.protocol import Message
from cachefs.errors import EXHAUSTED, SOCKET_FAULTS, UserError, cause, tolerate
from cachefs.system import mounts

_TAKE_OVER_SECONDS = 1.0
_ANSWER_SECONDS = 3.0  # Prometheus waits 10 s by default


def _digest(text: bytes) -> str:
    return xxhash.xxh3_64_hexdigest(text)


class SharedPort:
    """Owns this daemon's socket, and the list of the mounts that have shared the port."""

    def __init__(
        self, host: str, port: int, mountpoint: Path, figures: Callable[[], Awaitable[Message]]
    ) -> None:
        self._host, self._port, self._figures = host, port, figures
        try:
            address = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)[0][4][0]
        except (OSError, UnicodeError) as error:
            raise self._refusal(error) from None
        self._prefix = f"cachefs-metrics/{address}/{port}/"
        self._own = _digest(bytes(mountpoint))
        self._name = f"{self._prefix}{self._own}/{secrets.token_hex(8)}"
        self._listener = socket.socket(socket.AF_UNIX)
        self._listener.bind(f"\0{self._name}")
        self._listener.listen(16)
        self._members: set[str] = set()  # the digests of mount points, dead ones included
        self._is_ours = False

    def claim(self, listen: Callable[[], object], insist: bool) -> None:
        """With `insist`, it is an error if the port is neither free nor shared."""
        try:
            listen()
            self._is_ours = True
        except OSError as error:
            if error.errno == errno.EADDRINUSE and self._sockets():
                return
            if insist:
                raise self._refusal(error) from None
            # The holder may only just have gone, or a restart may have met its own last daemon.
            if error.errno != errno.EADDRINUSE:
                logs.fault(self._host.encode(), str(self._refusal(error)))

    async def run(self, listen: Callable[[], object]) -> None:
        listener = trio.SocketListener(trio.socket.from_stdlib_socket(self._listener))
        async with trio.open_nursery() as nursery:
            nursery.start_soon(trio.serve_listeners, self._answer, [listener])
            while True:
                with tolerate(EXHAUSTED):
                    self._note_members()
                    if not self._is_ours:
                        self.claim(listen, insist=False)
                await trio.sleep(_TAKE_OVER_SECONDS)

    async def gather(self) -> tuple[list[Message], list[bytes]]:
        """The figures of each mount that answers, and the mount points of those that do not."""
        owners, found = self._note_members(), {self._own: await self._figures()}

        async def ask(name: str, member: str) -> None:
            bad_answer = contextlib.suppress(PermissionError, ValueError, KeyError, TypeError)
            with bad_answer, tolerate(SOCKET_FAULTS):
                figures, uid = await _receive(name)
                is_trusted = uid in (0, os.geteuid()) or uid == owners[member].owner
                if is_trusted and _digest(os.fsencode(figures["mountpoint"])) == member:
                    found.setdefault(member, figures)

        with trio.move_on_after(_ANSWER_SECONDS):
            async with trio.open_nursery() as nursery:
                for name, member in self._sockets().items():
                    nursery.start_soon(ask, name, member)
        silent = self._members - found.keys()
        return list(found.values()), [owners[each].path for each in silent & owners.keys()]

    def _sockets(self) -> dict[str, str]:
        """Those of the other daemons, each with the digest of its mount point."""
        names = protocol.abstract_sockets(f"{re.escape(self._prefix)}[0-9a-f]+/[0-9a-f]+")
        return {name: name.split("/")[-2] for name in names - {self._name}}

    def _note_members(self) -> dict[str, mounts.MountInfo]:
        mounted = {_digest(mount.path): mount for mount in mounts.table() if mount.is_ours}
        self._members = self._members.intersection(mounted).union(self._sockets().values())
        return mounted

    async def _answer(self, stream: trio.SocketStream) -> None:
        with trio.move_on_after(_ANSWER_SECONDS), contextlib.suppress(trio.BrokenResourceError):
            await stream.send_all(protocol.encode(await self._figures()))

    def _refusal(self, error: Exception) -> UserError:
        return UserError(f"--metrics: cannot listen on {self._host}:{self._port}: {cause(error)}")


async def _receive(name: str) -> tuple[Message, int]:
    with trio.socket.socket(socket.AF_UNIX) as link:
        await link.connect(f"\0{name}")
        text = b""
        while len(text) < protocol.MAX_LINE_BYTES and (more := await link.recv(1 << 16)):
            text += more
        return json.loads(text), protocol.peer_of(link).uid
