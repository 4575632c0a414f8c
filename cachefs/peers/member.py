"""What this node thinks of one peer. Nothing here awaits."""

import collections
from typing import NamedTuple

import trio

from cachefs import logs
from cachefs.model import NEVER, Identity
from cachefs.peers.wire import Want

# All that a peer may make readers wait, in one go or bit by bit, before it is set aside.
TIMEOUT_SECONDS = 1.8
_MAX_DEBT_SECONDS = 1.0
_FIRST_REST_SECONDS, _LAST_REST_SECONDS = 1.0, 64.0
_TRIALS = 4
SLOW = "it is too slow"


class Trial(NamedTuple):
    who: Identity
    want: Want


class Member:
    """Owns one peer's health, and when it is next checked."""

    def __init__(self, name: str) -> None:
        self.name = name
        self.problem: str | None = None
        self.was_checked = trio.Event()
        self.check_at = NEVER  # while it has a problem
        # What it would have been asked lately. To come back after a wait, it must deliver these.
        self.trials: collections.deque[Trial] = collections.deque(maxlen=_TRIALS)
        self.has_cost_time = False
        self.debt = 0.0
        self._debt_until = NEVER
        self._was_logged = False
        self._rest, self._back_at = _FIRST_REST_SECONDS, NEVER

    def note_reply(self, started: float, is_quick: bool) -> None:
        """Replies that were awaited side by side cost their time once."""
        if is_quick:
            self.debt /= 2
            return
        now = trio.current_time()
        self.debt += now - max(started, self._debt_until)
        self._debt_until = now
        if self.debt > _MAX_DEBT_SECONDS:
            self.set_aside(SLOW, has_cost_time=True)

    def set_aside(self, problem: str, has_cost_time: bool = False) -> None:
        now = trio.current_time()
        if not self.problem:
            if self.was_checked.is_set():  # or it has only not started yet
                logs.log.info("peer %s is set aside: %s", self.name, problem)
                self._was_logged = True
            is_relapse = has_cost_time and now - self._back_at < _LAST_REST_SECONDS
            longer = min(2 * self._rest, _LAST_REST_SECONDS)
            self._rest = longer if is_relapse else _FIRST_REST_SECONDS
        self.problem, self.check_at = problem, now + self._rest
        self.has_cost_time |= has_cost_time
        self.was_checked.set()

    def take_back(self) -> None:
        if self.problem:
            if self._was_logged:
                logs.log.info("peer %s is back", self.name)
            self._back_at = trio.current_time() if self.has_cost_time else self._back_at
            self.problem, self.debt, self.has_cost_time = None, 0.0, False
            self.trials.clear()
        self.was_checked.set()
