"""The keeper holds the daemon's descriptors, and starts a new daemon when it dies or hangs.

It must outlive an upgrade and stay small. So it imports little, and all of that at its start.
"""

import contextlib
import os
import resource
import select
import signal
import socket
import subprocess
import sys
import threading
import time

from cachefs.background import Background
from cachefs.errors import SOCKET_FAULTS, SOURCE_FAULTS, tolerate
from cachefs.journal import DEVICE
from cachefs.recovery.keeper import wire
from cachefs.recovery.keeper.processes import DAEMON_MODULE, SIGNALS, Process
from cachefs.recovery.keeper.state_file import Phase, State, StateFile, daemon_of

_LOOK_SECONDS = 0.25
# A hang is counted in looks, not on the clock, so that a job that was suspended finds none.
_LOOKS_TO_HANG, _LOOKS_TO_START = 60, 240
_MOST_DEATHS, _DEATHS_SECONDS = 30, 60
# Before each next try of a daemon that could not start. An install may be under way.
_EXIT_SECONDS = 0.1  # a thread that is stuck on the source keeps the status from us
_PAUSES = (0, 0.25, 0.5, 1, 2, 4, 8)


class Keeper:
    """Owns a copy of each descriptor in the fd store, and the link to the current daemon."""

    def __init__(self, door: str, held: dict[str, int]) -> None:
        """One that is given no state file gets it from the daemon, like all else."""
        self._door, self._held = door, held
        self._link: socket.socket | None = None
        self._linked_to: Process | None = None
        self._named: set[str] = set()  # on this link
        self._child: subprocess.Popen[bytes] | None = None
        self._state_file_copies: list[int] = []  # closing one would end our lock on the file
        self._background = Background()  # a close can wait for the source, and the log for a disk
        self._silent_looks = 0
        self._looks_to_beat = 0  # after an idle daemon's beat, none is due for so many
        self._signals: list[tuple[int, int]] = []
        self._signalled = os.eventfd(0, os.EFD_CLOEXEC)

    def run(self) -> int:
        """Until the mount ends. Returns the exit status."""
        os.chdir("/")
        hard = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
        resource.setrlimit(resource.RLIMIT_NOFILE, (hard if hard > 0 else 1 << 20, hard))
        threading.Thread(target=self._take_signals, daemon=True).start()
        if wire.STATE_FILE not in self._held:
            self._connect(None)
        while wire.STATE_FILE not in self._held or wire.DOOR not in self._held:
            if not self._link:
                return 1
            self._listen()
        while (status := self._look()) is None:
            self._listen()
        return status

    def _look(self) -> int | None:
        with (state_file := StateFile(self._held[wire.STATE_FILE])).changing() as state:
            daemon = daemon_of(state)
            if daemon and not daemon.has_died():
                if not self._link or self._linked_to not in (None, daemon):
                    self._connect(daemon)
                self._linked_to = daemon
                self._end_if_hung(state, daemon)
                return None
            self._drain()
            if daemon and state["phase"] != Phase.ENDED:
                self._note_death(state, daemon, state_file)
            if state["phase"] != Phase.ENDED:
                if time.monotonic() >= state.get("not_before", 0):
                    self._start_daemon(state, state_file)
                return None
        self._leave(daemon)
        return int(state["status"])

    def _end_if_hung(self, state: State, daemon: Process) -> None:
        is_starting = state["phase"] == Phase.STARTING
        # The first may wait for a source that is away, and there is no mount to keep yet.
        if is_starting and not state["generation"]:
            return
        if self._silent_looks >= (_LOOKS_TO_START if is_starting else _LOOKS_TO_HANG):
            state["reason"], self._silent_looks = "it hung", 0
            with contextlib.suppress(ProcessLookupError):
                os.kill(daemon.pid, signal.SIGKILL)

    def _note_death(self, state: State, daemon: Process, state_file: StateFile) -> None:
        now, phase = time.monotonic(), state["phase"]
        if phase != Phase.HANDED_OVER:
            state["reason"] = state["reason"] or self._how_it_ended(daemon)
        state["daemon"], state["died_at"], state["phase"] = None, now, Phase.STARTING
        if phase == Phase.STARTING:
            state["failed_starts"] += 1
        if phase != Phase.HANDED_OVER:
            state["deaths"] = [
                *(then for then in state["deaths"] if now - then < _DEATHS_SECONDS),
                round(now, 1),
            ]
        state["not_before"] = now + _PAUSES[min(state["failed_starts"], len(_PAUSES) - 1)]
        if not self._is_mounted():
            state["phase"], state["status"] = Phase.ENDED, int(DEVICE not in self._held)
        elif why := state_file.terms["obstacle"] or _why_give_up(state):
            state["phase"], state["status"] = Phase.ENDED, 1
            text = f"the mount is dead: {why}. The last daemon: {state['reason']}"
            _log(self._background, state_file, text)

    def _how_it_ended(self, daemon: Process) -> str:
        if self._child and self._child.pid == daemon.pid:
            with contextlib.suppress(subprocess.TimeoutExpired):
                if (code := self._child.wait(_EXIT_SECONDS)) < 0:
                    return f"it was killed by signal {-code}"
                return f"it exited with status {code}"
        return "it died"

    def _is_mounted(self) -> bool:
        if DEVICE not in self._held:
            return False
        watcher = select.poll()
        watcher.register(self._held[DEVICE], 0)
        return not watcher.poll(0)

    def _start_daemon(self, state: State, state_file: StateFile) -> None:
        self._connect(None)  # first, so that the daemon has a keeper from its first moment
        state_file.pass_on(self._held)
        state["generation"] += 1
        state["cause"], state["reason"] = state["reason"], ""
        try:
            fds = list(self._held.values())
            self._child = state_file.install.start(DAEMON_MODULE, state_file.fd, pass_fds=fds)
            state["daemon"] = self._linked_to = Process.of(self._child.pid)
        except OSError as error:
            state["daemon"], state["reason"] = (0, 0), f"it could not be run: {error}"
        if wire.REPLY in self._held:
            os.close(self._held.pop(wire.REPLY))

    def _leave(self, daemon: Process | None) -> None:
        """Calls on the mount fail only once the device is closed, which must wait for nothing."""
        if DEVICE in self._held:
            os.close(self._held.pop(DEVICE))
        if self._child and daemon and self._child.pid == daemon.pid:
            with contextlib.suppress(subprocess.TimeoutExpired):
                self._child.wait(2)

    def _connect(self, daemon: Process | None) -> None:
        self._drain()
        link = socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET)
        link.setblocking(False)
        if link.connect_ex("\0" + self._door) or wire.peer_of(link) is None:
            return link.close()
        self._link, self._linked_to, self._named, self._silent_looks = link, daemon, set(), 0

    def _drain(self) -> None:
        """Take what the last daemon sent, and hang up."""
        while self._receive():
            pass
        if self._link:
            self._link.close()
            self._link = None

    def _listen(self) -> None:
        """For one look, or until the link breaks. For an idle daemon, until its next word."""
        looks, self._looks_to_beat = self._looks_to_beat + 1, 0
        until, watcher, has_heard = time.monotonic() + looks * _LOOK_SECONDS, select.poll(), False
        while self._state_file_copies:
            os.close(self._state_file_copies.pop())
        if not self._link:
            return time.sleep(_LOOK_SECONDS / 5)
        for each in self._link, self._signalled:
            watcher.register(each, select.POLLIN)
        while self._link and (left := until - time.monotonic()) > 0:
            with tolerate(SOCKET_FAULTS):
                while self._signals:
                    wire.send(self._link, [wire.SIGNAL, *self._signals[0]])
                    del self._signals[0]
            if has_heard and looks > 1:
                break
            for fd, _ in watcher.poll(1000 * left):
                if fd == self._signalled:
                    os.eventfd_read(fd)
                else:
                    has_heard |= self._receive()
        self._silent_looks = 0 if has_heard else self._silent_looks + looks

    def _receive(self) -> bool:
        if not self._link:
            return False
        try:
            message, fds = wire.receive(self._link)
        except BlockingIOError:
            return False
        if not message:
            self._link.close()
            self._link = None
            return False
        order, *names = message
        unwanted = []
        self._looks_to_beat = int(sum(names) / _LOOK_SECONDS) if order == wire.BEAT else 0
        if order == wire.HOLD:
            self._named.update(names)
            for name, fd in zip(names, fds, strict=False):
                if name == wire.STATE_FILE and name in self._held:
                    self._state_file_copies.append(fd)
                    continue
                unwanted += [self._held.pop(name)] if name in self._held else []
                self._held[name] = fd
        elif order in (wire.DROP, wire.ONLY):
            names = names if order == wire.DROP else list(self._held.keys() - self._named)
            self._named.difference_update(names)
            unwanted = [self._held.pop(name) for name in names if name in self._held] + fds
        if unwanted:
            self._background.start(lambda: _close(*unwanted))
        return True

    def _take_signals(self) -> None:
        signal.pthread_sigmask(signal.SIG_BLOCK, SIGNALS)
        while True:
            caught = signal.sigwaitinfo(SIGNALS)
            self._signals.append((caught.si_signo, caught.si_pid))
            os.eventfd_write(self._signalled, 1)


def _why_give_up(state: State) -> str:
    if state["failed_starts"] >= len(_PAUSES):
        return f"{len(_PAUSES)} daemons in a row could not start"
    if len(state["deaths"]) >= _MOST_DEATHS:
        return f"{_MOST_DEATHS} daemons died within {_DEATHS_SECONDS} s"
    return ""


def _close(*fds: int) -> None:
    for fd in fds:
        with tolerate(SOURCE_FAULTS):
            os.close(fd)


def _log(background: Background, state_file: StateFile, text: str) -> None:
    line = f"{time.strftime('%F %T')},000 CRITICAL {text}\n"
    file = state_file.terms["config"]["log_file"]

    def write() -> None:
        with tolerate(SOURCE_FAULTS), open(file["path"] if file else os.devnull, "a") as log:
            log.write(line)
        with tolerate(SOURCE_FAULTS):
            sys.stderr.write(line)
        done.set()

    done = threading.Event()
    background.start(write)
    done.wait(2)
