"""The closer keeps range locks on SMB alive while daemons come and go.

The SMB client ends such a lock when the process that took it closes the descriptor, as a dying one
does, whoever else has a copy. But descriptors that two processes share are closed by the last.
"""

import contextlib
import os
import select
from collections.abc import Awaitable, Callable

import trio

from cachefs.errors import EXHAUSTED, SOURCE_FAULTS, tolerate
from cachefs.journal import FdStore
from cachefs.system import ticks

_REPORT = "closer 1"
_LOOK_SECONDS, _WATCH_SECONDS = 0.01, 1.0


class Closer:
    """Owns that process, and the pipe on which it reports."""

    def __init__(self, start: Callable[[int], int], fd_store: FdStore) -> None:
        self._start, self._fd_store = start, fd_store
        self._earlier_report = fd_store.inherit(_REPORT)
        self._report: tuple[int, int] | None = None
        self._is_wanted = self._is_relied_on = False
        self._doubts = 0
        self.pids: list[int] = []

    def start(self) -> None:
        """Unless it runs. It keeps a copy of our memory, so the earlier the better."""
        self._is_wanted = True
        with contextlib.suppress(ChildProcessError):
            if self.pids and not os.waitpid(self.pids[0], os.WNOHANG)[0]:
                return
        self.pids = []
        with tolerate(EXHAUSTED):  # the next daemon then takes the locks again
            self._report = self._report or os.pipe()
            self.pids = [self._start(self._report[1])]

    def replace_if_dead(self) -> None:
        if self._is_wanted:
            self.start()

    async def watch(self) -> None:
        while True:
            await ticks.tick(_WATCH_SECONDS)
            self.replace_if_dead()

    def rely_on(self) -> None:
        """Have its report speak for all locks, unless the earlier one must still tell of some."""
        self.start()
        if self._report and not self._is_relied_on and not self._doubts:
            self._fd_store.hold(_REPORT, self._report[0])
            self._is_relied_on = True

    def note_inherited(self) -> None:
        """One descriptor's locks may have ended with the last daemon. Then call `recover`."""
        self._doubts += 1

    async def recover(self, take_again: Callable[[], Awaitable[None]]) -> None:
        if not await self._kept_earlier_locks():
            with tolerate(SOURCE_FAULTS):
                await take_again()
        self._doubts -= 1
        self.rely_on()

    async def _kept_earlier_locks(self) -> bool:
        """Waits until the last daemon's descriptors are closed, by its closer or by itself."""
        if self._earlier_report is None:
            return False
        (watcher := select.poll()).register(self._earlier_report, select.POLLIN)
        while not (events := watcher.poll(0)):
            await trio.sleep(_LOOK_SECONDS)
        return bool(events[0][1] & select.POLLIN)
