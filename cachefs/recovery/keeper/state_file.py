"""The state file: a small file in memory that says who the mount's daemon is.

A mount may have several keepers, and this is how they agree on one daemon.
"""

import contextlib
import fcntl
import json
import os
from collections.abc import Iterator
from typing import Any

from cachefs.recovery.keeper.processes import Install, Process

# The state fits one page, so that a kill cannot tear it. The other parts are written before use.
_STATE, _TERMS, _DESCRIPTORS = 0, 4096, 16 << 20
_PAGE = 4096
_LONGEST_REASON = 200

State = dict[str, Any]


class Phase:
    """The values of a state's "phase"."""

    STARTING, SERVING, HANDED_OVER, ENDED = "starting", "serving", "handed over", "ended"


class StateFile:
    """Owns the file's layout: the state, which a lock guards, and what a daemon starts from."""

    def __init__(self, fd: int) -> None:
        self.fd = fd

    def create(self, handover: int, config: object, foreground: bool, obstacle: str) -> None:
        """For a new mount. An `obstacle` says why its daemon cannot be started again."""
        terms = {"config": config, "install": Install.ours(), "foreground": foreground}
        self._write(_TERMS, terms | {"obstacle": obstacle})
        first = {"handover": handover, "daemon": None, "phase": Phase.STARTING, "status": 1}
        counts = {"generation": -1, "restarts": 0, "failed_starts": 0, "deaths": []}
        self._write(_STATE, first | counts | {"settings": {}, "reason": ""})

    @property
    def terms(self) -> dict[str, Any]:
        terms: dict[str, Any] = self._read(_TERMS)
        return terms

    @property
    def install(self) -> Install:
        return Install(*self.terms["install"])

    @property
    def descriptors(self) -> dict[str, int]:
        """Those that this daemon has inherited, by name."""
        descriptors: dict[str, int] = self._read(_DESCRIPTORS)
        return descriptors

    def pass_on(self, descriptors: dict[str, int]) -> None:
        self._write(_DESCRIPTORS, descriptors)

    @contextlib.contextmanager
    def changing(self) -> Iterator[State]:
        fcntl.lockf(self.fd, fcntl.LOCK_EX)
        try:
            yield (state := self._read(_STATE))
            self._write(_STATE, state | {"reason": state["reason"][:_LONGEST_REASON]})
        finally:
            fcntl.lockf(self.fd, fcntl.LOCK_UN)

    def state(self) -> State:
        with self.changing() as state:
            return state

    def update(self, **values: object) -> None:
        with self.changing() as state:
            state.update(values)

    def _read(self, part: int) -> Any:
        size = int(os.pread(self.fd, 10, part))
        return json.loads(os.pread(self.fd, size, part + 10))

    def _write(self, part: int, value: object) -> None:
        text = json.dumps(value).encode()
        assert part != _STATE or len(text) + 10 <= _PAGE
        os.pwrite(self.fd, b"%10d%b" % (len(text), text), part)


def daemon_of(state: State) -> Process | None:
    return Process(*state["daemon"]) if state["daemon"] else None
