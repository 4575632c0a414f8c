"""Appends that go from the fast path straight to the source."""

from typing import NamedTuple, Protocol


class StreakTerms(NamedTuple):
    fh: int
    end: int  # where the first write must start
    flags: int  # those that each write must have
    most_bytes: int
    seconds: float
    idle_seconds: float


class Streak(Protocol):
    """One handle's appends, which the front hands straight to a thread that writes them.

    Each is answered once the source has it. To us they are all one change, with one outcome.
    """

    start: int
    deadline: float  # on the monotonic clock
    strayed: int  # the length of a last append that the source put elsewhere than at `end`

    @property
    def end(self) -> int:
        """Of the writes that it has answered so far."""

    @property
    def has_written(self) -> bool: ...

    def serve(self, fd: int) -> None:
        """Blocks until it is over. A write that fails or strays ends it, and waits for `finish`."""

    def stop(self) -> None:
        """Later writes come to us."""

    def take(self) -> list[memoryview]:
        """The bytes from `start` to `end`."""

    def finish(self, error: int) -> None:
        """Its last use. A write that still waits gets this errno, unless it strayed."""
