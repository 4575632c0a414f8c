"""What the jobs and the process that causes the faults know of each other."""

import contextlib
import multiprocessing
import time
from collections.abc import Iterator

from soak.content import CHANGING

PROCESSES = multiprocessing.get_context("fork")
TTL = 1.0
HANG_SECONDS = 90


class Failure(Exception):
    """The mount broke a promise."""


def require(condition: object, otherwise: str) -> None:
    if not condition:
        raise Failure(otherwise)


class Episode:
    """Something that happens now and then, and that excuses what overlaps it."""

    def __init__(self) -> None:
        self._until = PROCESSES.RawValue("d", float("-inf"))

    @contextlib.contextmanager
    def happening(self) -> Iterator[None]:
        self._until.value = float("inf")
        try:
            yield
        finally:
            self._until.value = time.monotonic()

    def since(self, moment: float) -> bool:
        """Whether it was going on at any time from that moment until now."""
        return bool(self._until.value >= moment)

    @property
    def now(self) -> bool:
        return self.since(float("inf"))


class Board:
    """All of it is in shared memory and has one writer, so that nobody ever waits for a lock."""

    def __init__(self) -> None:
        self.restart = Episode()
        self.source_fault = Episode()
        self.disk_fault = Episode()
        self.pause = Episode()
        self.stopping = PROCESSES.RawValue("b", False)
        self.versions = {name: PROCESSES.RawValue("q", 0) for name in CHANGING}
        self.changes = {name: Episode() for name in CHANGING}
        self.rewrites = {name: Episode() for name in CHANGING}
