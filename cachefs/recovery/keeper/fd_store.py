"""The daemon's side: it gives its keepers descriptors and signs of life, and always has one."""

import contextlib
import itertools
import os
import select
import socket
import subprocess
import threading
from collections.abc import Callable

import trio

from cachefs import logs
from cachefs.errors import EXHAUSTED, SOCKET_FAULTS, SOURCE_FAULTS, explain, tolerate
from cachefs.journal import FdStore
from cachefs.recovery.keeper import wire
from cachefs.recovery.keeper.processes import KEEPER_MODULE
from cachefs.recovery.keeper.state_file import StateFile
from cachefs.system import ticks
from cachefs.system.threads import in_thread

_BEAT_SECONDS = 0.5
_BUSY_SECONDS = 0.01
_CLOSE_MILLISECONDS = 2000

_OnSignal = Callable[[int, int], None]


class _Link:
    """The connection to one keeper."""

    def __init__(self, connection: socket.socket, pid: int, names: list[str]) -> None:
        self.connection, self.pid = connection, pid
        # It has yet to hear what became of these. Its socket may be full.
        self.untold = dict.fromkeys(names)
        self.is_new = True


class Keepers(FdStore):
    """The fd store. Owns the links to the keepers, and the list of what they should hold."""

    def __init__(self, state_file: StateFile, inherited: dict[str, int]) -> None:
        self._state_file, self._install = state_file, state_file.install
        self._held, self._unclaimed = dict(inherited), set(inherited) - {wire.STATE_FILE, wire.DOOR}
        self._lock = threading.Lock()
        self._links: list[_Link] = []
        self._door = socket.socket(fileno=inherited[wire.DOOR])
        self._door.setblocking(False)
        self.door = wire.name_of(self._door.fileno())
        self._child: subprocess.Popen[bytes] | None = None
        self._needs_one = not state_file.terms["obstacle"]
        self._accept()

    @property
    def pids(self) -> list[int]:
        return [link.pid for link in self._links]

    def links(self) -> list[int]:
        """Each is readable when its keeper has something to say, or has died."""
        return [link.connection.fileno() for link in self._links]

    @property
    def are_up_to_date(self) -> bool:
        return any(not link.untold for link in self._links)

    def hold(self, name: str, fd: int) -> None:
        with self._lock:
            self._held[name] = fd
            for link in self._links:
                link.untold[name] = None
                self._tell(link)

    def let_go(self, *names: str) -> None:
        closed, closing = -1, list[int]()
        with tolerate(EXHAUSTED):  # out of descriptors, and this call frees one
            closed, *closing = os.pipe()
        with self._lock:
            for name in names:
                self._held.pop(name, None)
            for link in self._links:
                link.untold.update(dict.fromkeys(names))
                with tolerate(SOCKET_FAULTS):
                    wire.send(link.connection, [wire.DROP, *names], closing)
                    for name in names:
                        del link.untold[name]
        if closing:
            os.close(closing[0])
            (watcher := select.poll()).register(closed)
            watcher.poll(_CLOSE_MILLISECONDS)
            os.close(closed)

    def inherit(self, name: str) -> int | None:
        if name not in self._unclaimed:
            return None
        self._unclaimed.remove(name)
        return self._held[name]

    def drop_unclaimed(self) -> None:
        while self._unclaimed:
            fd = self._held[name := self._unclaimed.pop()]
            self.let_go(name)
            with tolerate(SOURCE_FAULTS):
                os.close(fd)

    async def run(self, check_health: Callable[[], object], on_signal: _OnSignal) -> None:
        """The beat stops if the event loop does, or if `check_health` never returns.

        `on_signal` gets the number and the sender of each signal that a keeper passes on.
        """
        while True:
            check_health()
            self._accept()
            for link in list(self._links):
                self._hear(link, on_signal)
            if not self._links and self._needs_one:
                ticks.stir()
            beat = [wire.BEAT, ticks.IDLE_SECONDS] if ticks.is_idle() else [wire.BEAT]
            with self._lock:
                for link in self._links:
                    if self._tell(link):
                        with tolerate(SOCKET_FAULTS):
                            wire.send(link.connection, beat)
            is_starting_one = self._child is not None and self._child.poll() is None
            if self._needs_one and not self._links and not is_starting_one:
                await in_thread(self._start_keeper, may_leave=True)
            if is_behind := any(link.untold for link in self._links):
                ticks.stir()
            with ticks.pause(_BUSY_SECONDS if is_behind else _BEAT_SECONDS):
                await trio.lowlevel.wait_readable(self._door)

    def retire(self) -> None:
        self._needs_one = False

    def _start_keeper(self) -> None:
        logs.fault(b"keeper", "it has died; starting another")
        own = {name: self._held[name] for name in (wire.STATE_FILE, wire.DOOR)}
        try:
            self._child = self._install.start(
                *(KEEPER_MODULE, self.door, *wire.arguments(own)),
                pass_fds=list(own.values()),
                group=os.getegid(),  # see group_for_child in system/processes.py
            )
        except OSError as error:
            logs.fault(b"next keeper", f"it could not be run: {explain(error)}")

    def _accept(self) -> None:
        with tolerate(SOCKET_FAULTS):
            while connection := self._door.accept()[0]:
                if (pid := wire.peer_of(connection)) is None:
                    connection.close()
                    continue
                ticks.stir()
                with self._lock:
                    self._links.append(link := _Link(connection, pid, list(self._held)))
                    self._tell(link)

    def _hear(self, link: _Link, on_signal: _OnSignal) -> None:
        with contextlib.suppress(BlockingIOError):
            while message := wire.receive(link.connection)[0]:
                if message[0] == wire.SIGNAL:
                    on_signal(*message[1:3])
            with self._lock:
                self._links.remove(link)
                link.connection.close()

    def _tell(self, link: _Link) -> bool:
        """Returns whether it has been told all."""
        with tolerate(SOCKET_FAULTS):
            while names := list(itertools.islice(link.untold, wire.MOST_DESCRIPTORS)):
                if held := [name for name in names if name in self._held]:
                    fds = [self._held[name] for name in held]
                    wire.send(link.connection, [wire.HOLD, *held], fds)
                if len(held) < len(names):
                    wire.send(link.connection, [wire.DROP, *set(names).difference(held)])
                for name in names:
                    del link.untold[name]
            if link.is_new:
                wire.send(link.connection, [wire.ONLY])
                link.is_new = False
            return True
        return False
