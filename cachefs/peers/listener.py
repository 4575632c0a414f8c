"""Where this node's nginx hands us its peers' questions: SCGI, on a socket in a private folder."""

import collections
import errno
import socket
from collections.abc import Awaitable, Callable, Sequence
from typing import NamedTuple

import trio
from trio.lowlevel import wait_readable, wait_writable

from cachefs.errors import SOCKET_FAULTS, os_error, tolerate
from cachefs.peers import nginx_conf
from cachefs.peers.wire import MAX_BATCH_BYTES

_EXCHANGE_SECONDS = 10.0
_READ_BYTES = 64 << 10


class Question(NamedTuple):
    proof: bytes
    http_range: bytes  # the part of a cache file that nginx would send
    body: bytes


class Reply(NamedTuple):
    status: int
    answer: bytes = b""
    parts: Sequence[bytes] = ()
    cache_file: str | None = None  # for nginx to send


class Listener:
    """Owns the connections from this node's nginx."""

    def __init__(self, reply: Callable[[Question], Awaitable[Reply]]) -> None:
        self._reply = reply

    async def run(self, door: socket.socket) -> None:
        door.setblocking(False)
        async with trio.open_nursery() as nursery:
            while True:
                await wait_readable(door)
                with tolerate(SOCKET_FAULTS):
                    nursery.start_soon(self._exchange, door.accept()[0])
                    continue
                await trio.sleep(0.1)  # most likely it is out of descriptors

    async def _exchange(self, link: socket.socket) -> None:
        with link, trio.move_on_after(_EXCHANGE_SECONDS), tolerate(SOCKET_FAULTS):
            reply = await self._reply(await _receive(link))
            if reply.parts:  # so that they take few turns of the loop
                link.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, MAX_BATCH_BYTES)
            await _send(link, [_head(reply), *reply.parts])


# Most questions and replies need no wait. trio's sockets would spend a turn of the loop on each
# call all the same, and those turns cost as much as the answer.


async def _receive(link: socket.socket) -> Question:
    data = b""
    while True:
        try:
            more = link.recv(_READ_BYTES, socket.MSG_DONTWAIT)
        except BlockingIOError:
            await wait_readable(link)
            continue
        if not more:
            raise os_error(errno.ECONNRESET)
        data += more
        length, _, rest = data.partition(b":")
        if length.isdigit() and len(rest) > int(length):
            fields, body = rest[: int(length)].split(b"\0"), rest[int(length) + 1 :]
            names = dict(zip(fields[::2], fields[1::2], strict=False))
            if len(body) >= int(names.get(b"CONTENT_LENGTH") or 0):
                return Question(names.get(b"PROOF", b""), names.get(b"RANGE", b""), body)


async def _send(link: socket.socket, pieces: list[bytes]) -> None:
    parts = collections.deque(memoryview(piece) for piece in pieces)
    while parts:
        try:
            sent = link.sendmsg(parts, (), socket.MSG_DONTWAIT)
        except BlockingIOError:
            await wait_writable(link)
            continue
        while parts and sent >= len(parts[0]):
            sent -= len(parts.popleft())
        if parts:
            parts[0] = parts[0][sent:]


def _head(reply: Reply) -> bytes:
    lines = [b"Status: %d" % reply.status, b"Content-Length: %d" % sum(map(len, reply.parts))]
    if reply.answer:
        lines.append(b"X-Answer: " + reply.answer)
    if reply.cache_file:
        lines.append(f"X-Accel-Redirect: {nginx_conf.FILES_URL}{reply.cache_file}".encode())
    return b"\r\n".join(lines) + b"\r\n\r\n"
