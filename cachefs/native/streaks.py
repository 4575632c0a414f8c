"""Appends that go from the fast path straight to the source."""

import time
from typing import NamedTuple

from cachefs.native import _native


class StreakTerms(NamedTuple):
    fh: int
    end: int  # where the first write must start
    flags: int  # those that each write must have
    most_bytes: int
    seconds: float
    idle_seconds: float


class Streak:
    """One handle's appends, which the fast path hands straight to a thread that writes them.

    Each is answered once the source has it. To us they are all one change, with one outcome.
    """

    def __init__(self, number: int, terms: StreakTerms) -> None:
        self._number, self.start = number, terms.end
        self.deadline = time.monotonic() + terms.seconds
        self.strayed = 0  # the length of a last append that the source put elsewhere than at `end`

    @classmethod
    def begin(cls, terms: StreakTerms) -> "Streak | None":
        """None if too many are under way."""
        number = _native.begin_streak(*terms)
        return cls(number, terms) if number >= 0 else None

    @property
    def end(self) -> int:
        """Of the writes that it has answered so far."""
        return _native.end_of_streak(self._number)

    @property
    def has_written(self) -> bool:
        return self.end > self.start or self.strayed > 0

    def serve(self, fd: int) -> None:
        """Blocks until it is over. A write that fails or strays ends it, and waits for `finish`."""
        self.strayed = _native.serve_streak(self._number, fd)

    def stop(self) -> None:
        """Later writes come to us."""
        _native.stop_streak(self._number)

    def take(self) -> list[memoryview]:
        """The bytes from `start` to `end`."""
        return _native.take_streak(self._number)

    def finish(self, error: int) -> None:
        """Its last use. A write that still waits gets this errno, unless it strayed."""
        _native.finish_streak(self._number, error)
