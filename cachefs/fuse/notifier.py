"""The daemon's side of the process that sends the notifications that can block."""

import contextlib
import errno
import itertools
import math
import os
import signal
import socket
import subprocess

import trio

from cachefs import logs
from cachefs.errors import EXHAUSTED, explain, tolerate
from cachefs.fuse.notifications import ANSWER, TOKEN_BYTES
from cachefs.journal import FdStore, Journal, Kind, Note
from cachefs.native.fast_path import clone_device
from cachefs.recovery.keeper.processes import Install, Process
from cachefs.system import processes, ticks
from cachefs.system.threads import in_thread

_MODULE = "cachefs.fuse.notifier_process"
_LINK = "notifier 2"
_RETRY_SECONDS = _LOOK_SECONDS = 1.0
# Silence is counted in looks, so that a daemon that was suspended with it finds none.
_LOOKS_TO_HANG = 4
_PING = b"\xff" * TOKEN_BYTES  # an order with no notification


class _Order:
    """Some notifications behind a token, and what became of them."""

    def __init__(self, message: bytes) -> None:
        self.message, self.done, self.error = message, trio.Event(), 0


class Notifier:
    """Owns the link to that process, which the keepers hold too, and the unanswered orders."""

    def __init__(self, journal: Journal, fd_store: FdStore) -> None:
        self._journal, self._fd_store, self._install = journal, fd_store, Install.ours()
        inherited = fd_store.inherit(_LINK)
        self._link = None if inherited is None else trio.socket.socket(fileno=inherited)
        self.process = Process(*journal.load(Kind.NOTE, Note.NOTIFIER) or (0, 0))
        if not self._link and not self.process.has_died():
            # It is another release's. Once its link closed, it would take the mount for dead.
            with tolerate({errno.ESRCH}):
                os.kill(self.process.pid, signal.SIGKILL)
        # An earlier daemon's answers may still come.
        self._tokens = itertools.count(journal.generation << 40)
        self._unanswered: dict[bytes, _Order] = {}
        self._to_send, self._unsent = trio.open_memory_channel[_Order](math.inf)
        self._running, self._silent_looks = trio.CancelScope(), 0
        self.problem: str | None = None

    async def send(self, notifications: bytes) -> int:
        """Returns once the kernel has carried them out: 0, or the errno of its refusal."""
        if self._running.cancel_called:
            return 0
        token = next(self._tokens).to_bytes(TOKEN_BYTES, "little")
        self._unanswered[token] = order = _Order(token + notifications)
        self._to_send.send_nowait(order)
        await order.done.wait()
        return order.error

    async def start(self, device: int) -> None:
        """In a thread: the child closes its copies of our files, which can wait for the source."""
        ours, theirs = socket.socketpair(socket.AF_UNIX, socket.SOCK_SEQPACKET)
        with ours, theirs:
            self.process = await in_thread(self._spawn, theirs.fileno(), device)
            self._link = trio.socket.socket(fileno=ours.detach())
        self._journal.save(Kind.NOTE, Note.NOTIFIER, tuple(self.process))
        self._fd_store.hold(_LINK, self._link.fileno())
        self.problem = None

    async def run(self, device: int) -> None:
        """It keeps a process running, and gives a new one what the last left unanswered."""
        with self._running:
            while True:
                next_start = trio.current_time() + _RETRY_SECONDS
                if link := self._link:
                    await self._converse(link)
                    logs.fault(b"notifier", "it has died or hung; starting another")
                    self.problem = "unlocks, and some opens and stats, wait for a new notifier"
                    await in_thread(self._fd_store.let_go, _LINK)
                    self._link = None
                    link.close()
                    await trio.sleep_until(next_start)
                try:
                    await self.start(device)
                except OSError as error:
                    logs.fault(b"next notifier", f"it could not be run: {explain(error)}")
                    await trio.sleep(_RETRY_SECONDS)

    def close(self) -> None:
        """The process then ends, and so lets go of the mount."""
        self._running.cancel()
        if self._link:
            self._link.shutdown(socket.SHUT_RDWR)
        while self._unanswered:
            self._unanswered.popitem()[1].done.set()

    def _spawn(self, link: int, device: int) -> Process:
        with open(clone_device(device), "rb", buffering=0) as clone:
            child = self._install.start(
                *(_MODULE, link, clone.fileno()),
                pass_fds=[link, clone.fileno()],
                stdout=subprocess.DEVNULL,
                stderr=subprocess.DEVNULL,
                group=processes.group_for_child(),
            )
        return Process.of(child.pid)

    async def _converse(self, link: trio.socket.SocketType) -> None:
        self._to_send, self._unsent = trio.open_memory_channel[_Order](math.inf)
        self._silent_looks = 0
        for order in self._unanswered.values():
            self._to_send.send_nowait(order)
        async with trio.open_nursery() as nursery:
            nursery.start_soon(self._send_orders, link)
            nursery.start_soon(self._watch, nursery.cancel_scope)
            with contextlib.suppress(ConnectionError):
                while answer := await link.recv(ANSWER.size):
                    self._silent_looks, (token, error) = 0, ANSWER.unpack(answer)
                    if answered := self._unanswered.pop(token, None):
                        answered.error = error
                        answered.done.set()
            nursery.cancel_scope.cancel()

    async def _watch(self, conversation: trio.CancelScope) -> None:
        """A killed process keeps its end of the link open for as long as a notification waits."""
        while True:
            await ticks.tick(_LOOK_SECONDS)
            self._silent_looks = self._silent_looks + 1 if self._unanswered else 0
            with tolerate(EXHAUSTED | {errno.ESRCH}):
                if self._unanswered and self.process.has_died():
                    conversation.cancel()
                elif self._silent_looks == 1:
                    self._to_send.send_nowait(_Order(_PING))
                elif self._silent_looks > _LOOKS_TO_HANG:  # as when its job is suspended
                    os.kill(self.process.pid, signal.SIGKILL)

    async def _send_orders(self, link: trio.socket.SocketType) -> None:
        with contextlib.suppress(ConnectionError):
            async for order in self._unsent:
                while True:
                    with tolerate(EXHAUSTED):
                        await link.send(order.message)
                        break
                    await trio.sleep(_RETRY_SECONDS)
