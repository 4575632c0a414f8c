"""One question through this node's nginx, and the checks of what comes back.

It runs in a thread, where one system call takes a whole chunk. The bytes go from the socket
straight to the memory that answers READs and is written to the cache file.
"""

import errno
import socket
import time
from collections.abc import Sequence
from typing import NamedTuple

import trio

from cachefs.cache.entry import hash_of
from cachefs.errors import GONE, SOCKET_FAULTS, cause, os_error, tolerate
from cachefs.model import Attrs
from cachefs.native import small_files
from cachefs.native.runs import new_block
from cachefs.native.small_files import Body
from cachefs.peers import nginx_conf, wire
from cachefs.peers.key import Key
from cachefs.peers.wire import Answer, Ask, SourceLoad, Verdict, Want
from cachefs.source.chunks import Arrival
from cachefs.system.threads import Threads

# It has ended or is starting, or its folder has been deleted.
NGINX_FAULTS = SOCKET_FAULTS | GONE

_HEAD_BYTES = 4096
_MAX_IDLE = 32
_IDLE_SECONDS = 30.0  # well before nginx closes it
_FAILURES = {
    400: "it differs in --no-peer-tls",
    403: "it has another key",
    404: "it runs another version of cachefs, or another program",
    502: "it cannot be reached",
    504: "it does not answer",
}
_TLS_FAILURE = "it cannot be reached, or differs in its key or in --no-peer-tls"
_REFUSALS = {
    Verdict.OTHER_TREE: "it mounts another tree",
    Verdict.EXPIRED: f"its clock is more than {wire.VALID_SECONDS // 60} minutes from ours",
}


class Outcome(NamedTuple):
    # What is wrong with the peer that was meant. The data may still have come from the next one.
    fault: str | None = None
    data: list[Body | None] | None = None  # for each want, if the peer has answered
    is_pending: bool = False
    was_damaged: bool = False
    load: SourceLoad = SourceLoad()
    arrival: Arrival | None = None  # in place of the data, for parts of a large file


class Client:
    """Owns the connections to this node's nginx."""

    def __init__(self, path: str, key: Key, tls: bool) -> None:
        self._path, self._key = path, key
        self._failures = _FAILURES | ({502: _TLS_FAILURE} if tls else {})
        self._idle: list[tuple[socket.socket, float]] = []
        self._threads = Threads(256)

    def drop_connections(self) -> None:
        while self._idle:
            self._idle.pop()[0].close()

    async def ask(
        self, ask: Ask, route: bytes, may_fail_over: bool, into: Sequence[Body] = ()
    ) -> Outcome:
        """Whole files go `into` these, or new ones. Raises OSError if our nginx is at fault."""
        link = self._connect()
        url = wire.URL if may_fail_over else nginx_conf.ALONE_URL
        # The thread holds the socket while it uses it, so that its number is not given out again.
        spare = [link]

        def exchange() -> tuple[Outcome, bool]:
            own = spare.pop()
            try:
                return self._exchange(own, url, route, ask, into)
            except BaseException:
                own.close()
                raise

        try:
            outcome, is_reusable = await self._threads.run(exchange, may_leave=True)
        except trio.Cancelled:
            with tolerate(
                {errno.ENOTCONN, errno.EBADF}
            ):  # the thread may have failed and closed it
                link.shutdown(socket.SHUT_RDWR)
            raise
        if is_reusable and len(self._idle) < _MAX_IDLE:
            self._idle.append((link, time.monotonic()))
        else:
            link.close()
        return outcome

    def _connect(self) -> socket.socket:
        if self._idle and time.monotonic() - self._idle[-1][1] < _IDLE_SECONDS:
            return self._idle.pop()[0]
        self.drop_connections()
        link = socket.socket(socket.AF_UNIX, socket.SOCK_STREAM | socket.SOCK_NONBLOCK)
        try:
            link.connect(self._path)
        except BaseException:
            link.close()
            raise
        link.setblocking(True)
        return link

    # All that follows blocks.

    def _exchange(
        self, link: socket.socket, url: str, route: bytes, ask: Ask, into: Sequence[Body]
    ) -> tuple[Outcome, bool]:
        """Also returns whether the connection can take another question."""
        body, wants = ask.encode(), ask.wants
        proof = self._key.prove("ask", body)
        lines = [b"POST %s HTTP/1.1" % url.encode(), b"Host: owners", b"X-Route: " + route]
        lines += [b"X-Proof: " + proof, b"Content-Length: %d" % len(body)]
        if wants and not wants[0].is_whole_file:
            lines.append(b"Range: " + wire.http_range(wants))
        link.sendall(b"\r\n".join([*lines, b"", body]))
        status, fields = _receive_head(link)
        tried = [int(code) for code in fields.get(b"x-tried", b"").split(b",") if _is_code(code)]
        fault = self._failure(tried[0]) if len(tried) > 1 else None
        if status not in (200, 206):
            return Outcome(fault or self._failure(status)), False
        try:
            answer = Answer.decode(fields.get(b"x-answer", b""), self._key, proof)
        except ValueError as error:
            return Outcome(fault or cause(error)), False
        if answer.verdict is not Verdict.OK or len(answer.digests) != len(wants):
            is_pending = answer.verdict is Verdict.PENDING
            return Outcome(fault or _REFUSALS.get(answer.verdict), None, is_pending), is_pending
        outcome = Outcome(fault, [None] * len(wants), load=answer.load)
        sent = {at: digest for at, digest in enumerate(answer.digests) if digest is not None}
        if fields.get(b"content-length") != b"%d" % sum(wants[at].length for at in sent):
            return outcome._replace(was_damaged=True), False
        if not sent:
            whole: Outcome | None = outcome
        elif wants[0].is_whole_file:
            whole = _receive_files(link, outcome, into or list(map(_new_body, wants)), sent)
        elif len(sent) == len(wants):
            whole = _receive_run(link, outcome, wants, list(sent.values()))
        else:
            return outcome, False
        if not whole:
            return Outcome(fault or "its reply was cut off"), False
        return whole, fields.get(b"connection") != b"close"

    def _failure(self, status: int) -> str:
        return self._failures.get(status, f"it answers with HTTP status {status}")


def _is_code(text: bytes) -> bool:
    return text.strip().isdigit()


def _new_body(want: Want) -> Body:
    return small_files.new_body(
        want.path, Attrs(0, want.size, *[0] * 10).pack(), want.size, 0, 0, 0
    )


def _receive_files(
    link: socket.socket, outcome: Outcome, bodies: Sequence[Body], sent: dict[int, int]
) -> Outcome | None:
    """`sent` has the hashes of those that come. None if the reply is cut off."""
    errors = small_files.receive(link.fileno(), [bodies[at] for at in sent], list(sent.values()))
    if errors[-1] not in (0, errno.EBADMSG):
        return None
    arrived = {at for at, error in zip(sent, errors, strict=True) if not error}
    data = [body if at in arrived else None for at, body in enumerate(bodies)]
    return outcome._replace(data=data, was_damaged=any(errors))


def _receive_run(
    link: socket.socket, outcome: Outcome, run: Sequence[Want], digests: list[int]
) -> Outcome | None:
    arrival, done = Arrival(new_block(sum(want.length for want in run)), []), 0
    for want in run:
        start, end = done, done + want.length
        while done < end:
            if not (count := link.recv_into(arrival.block[done:end], 0, socket.MSG_WAITALL)):
                return None
            done += count
        arrival.digests.append(hash_of(arrival.block[start:end]))
    if arrival.digests != digests:
        return outcome._replace(was_damaged=True)
    return outcome._replace(arrival=arrival)


def _receive_head(link: socket.socket) -> tuple[int, dict[bytes, bytes]]:
    """It leaves the body in the socket."""
    head = b""
    while not head.endswith(b"\r\n\r\n"):
        if not (seen := link.recv(_HEAD_BYTES, socket.MSG_PEEK)):
            raise os_error(errno.ECONNRESET)
        end = (head + seen).find(b"\r\n\r\n")
        head += link.recv(len(seen) if end < 0 else end + 4 - len(head))
    first, *lines = head.split(b"\r\n")
    fields = (line.partition(b":") for line in lines)
    status = int(first[9:12]) if _is_code(first[9:12]) else 0
    return status, {name.lower(): value.strip() for name, _, value in fields}
