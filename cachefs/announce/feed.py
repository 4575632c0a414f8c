"""Sending an order of files to the daemons that serve them, a part at a time."""

import collections
import contextlib
import functools
import json
import os
import socket
import threading
import time
from collections.abc import Callable

from cachefs.control import client, protocol
from cachefs.control.protocol import Message
from cachefs.errors import UserError
from cachefs.model import join
from cachefs.system.mounts import MountInfo
from cachefs.units import Size

# The paths that are known beyond the job's place, and those behind it that it may yet open.
LEAD, LAG = 16_384, 32_768
_TICK_SECONDS = 0.02
_LINE_BYTES = protocol.MAX_LINE_BYTES // 8  # JSON makes up to six bytes of one
_MAX_PATH_BYTES = 4096
_TRIES = 8

# A path's mount, and the path relative to its source. It raises `NotMounted`.
Locate = Callable[[str], tuple[MountInfo, bytes]]


def locate_for_job(locator: client.Locator, path: str) -> tuple[MountInfo, bytes]:
    """Another job's cache of the same source would be of no use to this one."""
    try:
        return locator.locate(path)
    except client.NotMounted:
        mount, inner = locator.locate(path, or_source=True)
        if mount.device not in locator.of_this_job:
            raise
        return mount, inner


class _Line:
    """Owns the connection to one daemon, and the paths that it would need again after a restart."""

    def __init__(self, mount: MountInfo, size: Size) -> None:
        self.mount, self._size = mount, size
        self.unsent = collections.deque[tuple[int, bytes]](maxlen=LEAD + LAG)
        self._sent = collections.deque[tuple[int, bytes]](maxlen=LEAD + LAG)
        self._connection: socket.socket | None = None
        self._heard, self._said, self._failures = b"", Message(), 0
        self.result: Message | None = None

    @property
    def backlog(self) -> int:
        return len(self.unsent) + len(self._sent)

    def exchange(self, state: Message) -> None:
        try:
            self._connection = connection = self._connection or self._connect()
            self._listen(connection)
            while self.result is None and (self.unsent or state != self._said):
                # A daemon that has answered closes. Its answer is still there to read.
                with contextlib.suppress(BrokenPipeError, ConnectionResetError):
                    connection.sendall(self._next_part(state))
                    continue
                return
        except client.NO_ANSWER:  # the next daemon takes it
            self.close()
            self.unsent, self._sent = self._sent + self.unsent, self.unsent
            self._sent.clear()
            self._failures += 1
            if self._failures == _TRIES:
                where = os.fsdecode(self.mount.path)
                raise client.NoDaemon(f"the daemon of {where} does not answer") from None

    def close(self) -> None:
        if connection := self._connection:
            with connection, contextlib.suppress(*client.NO_ANSWER):
                connection.shutdown(socket.SHUT_RDWR)  # a forked worker has it too
        self._connection, self._heard, self._said = None, b"", {}

    def _connect(self) -> socket.socket:
        self._connection = connection = client.connect(self.mount)
        with contextlib.suppress(BrokenPipeError, ConnectionResetError):
            connection.sendall(protocol.encode({"op": "ahead", "size": self._size}))
        return connection

    def _next_part(self, state: Message) -> bytes:
        part, size = [], 0
        while self.unsent and size < _LINE_BYTES:
            part.append(self.unsent.popleft())
            size += len(part[-1][1]) + 4
        self._sent += part
        self._said = state | {"last": state["last"] and not self.unsent}
        positions, paths = [at for at, _ in part], [os.fsdecode(path) for _, path in part]
        return protocol.encode(self._said | {"positions": positions, "paths": paths})

    def _listen(self, connection: socket.socket) -> None:
        with contextlib.suppress(BlockingIOError):
            while self.result is None:
                if not (more := connection.recv(1 << 16, socket.MSG_DONTWAIT)):
                    raise ConnectionResetError
                *lines, self._heard = (self._heard + more).split(b"\n")
                for reply in map(json.loads, lines):
                    self._heed(reply)

    def _heed(self, reply: Message) -> None:
        if "error" in reply:
            raise UserError(reply["error"])
        self.result, self._failures = reply.get("result"), 0
        while self._sent and self._sent[0][0] < reply.get("progress", {}).get("oldest", 0):
            self._sent.popleft()


class Feed:
    """Owns the thread that does all the talking, so that its caller never waits for a daemon.

    The caller writes `taken`, and the thread `failure` and `stray`.
    """

    def __init__(self, locate: Locate, size: Size, is_paced: bool) -> None:
        """If it `is_paced`, the caller says in `taken` how many paths the job has been given."""
        self.taken: int | None = 0 if is_paced else None
        self.failure: Exception | None = None
        self.stray: Exception | None = None  # about the first path that is in no mount
        self._locate, self._size = locate, size
        self._new = collections.deque[tuple[int, bytes]](maxlen=LEAD + LAG)
        self._lines: dict[MountInfo, _Line] = {}
        self._is_complete = self._is_stopped = False
        self._thread = threading.Thread(target=self._run, name="cachefs-feed", daemon=True)
        self._thread.start()

    @property
    def is_running(self) -> bool:
        return self._thread.is_alive()

    @property
    def backlog(self) -> int:
        return len(self._new) + sum(line.backlog for line in list(self._lines.values()))

    @property
    def results(self) -> dict[MountInfo, Message]:
        return {mount: line.result for mount, line in self._lines.items() if line.result}

    def put(self, position: int, path: bytes) -> None:
        self._new.append((position, path))

    def finish(self) -> None:
        """There are no more paths. It ends when the job has passed them."""
        self._is_complete = True

    def stop(self) -> None:
        self._is_stopped = True

    def _run(self) -> None:
        locate = functools.lru_cache(4096)(self._line_of)
        try:
            while not self._is_stopped:
                is_last, taken = self._is_complete, self.taken
                for _ in range(len(self._new)):
                    self._sort(*self._new.popleft(), locate)
                state = {"taken": taken, "forgotten": max(0, (taken or 0) - LAG), "last": is_last}
                lines = [line for line in self._lines.values() if line.result is None]
                if is_last and not lines:
                    return
                for line in lines:
                    line.exchange(state)
                time.sleep(_TICK_SECONDS)
        except (UserError, OSError) as error:
            self.failure = error
        finally:
            for line in self._lines.values():
                line.close()

    def _sort(
        self, position: int, path: bytes, locate: Callable[[bytes], tuple[_Line, bytes] | None]
    ) -> None:
        # By its folder, which spares the source a call for each file.
        folder, _, name = path.rpartition(b"/")
        if name in (b"", b".", b".."):
            folder, name = path, b""
        if b"\0" not in path and (found := locate(folder or (b"/" if path[:1] == b"/" else b"."))):
            if len(inner := join(found[1], name)) <= _MAX_PATH_BYTES:
                found[0].unsent.append((position, inner))

    def _line_of(self, folder: bytes) -> tuple[_Line, bytes] | None:
        try:
            mount, inner = self._locate(os.fsdecode(folder))
        except UserError as error:
            self.stray = self.stray or error
            return None
        if mount not in self._lines:
            self._lines[mount] = _Line(mount, self._size)
        return self._lines[mount], inner
