"""The pause of a chore that runs all the time. Waking costs an idle daemon more than any chore.

So chores wake together, and while the daemon is *idle* only every few seconds. A chore that finds
work calls `stir`, which ends that. idle.py decides when it begins.
"""

import contextlib
import math
from collections.abc import Iterator

import trio

IDLE_SECONDS = 5.0  # well within the silence after which a keeper takes the daemon for hung


class _Pace:
    """Owns whether the daemon is idle, and the pauses that are long because of that."""

    def __init__(self) -> None:
        self.stirs = 0
        self.idleness: trio.CancelScope | None = None
        self.long_pauses: set[trio.CancelScope] = set()


_pace = _Pace()


async def tick(seconds: float) -> None:
    with pause(seconds):
        await trio.sleep_forever()


@contextlib.contextmanager
def pause(seconds: float) -> Iterator[None]:
    """Ends a wait after about so long. Those whose periods divide each other end together."""
    period = max(seconds, IDLE_SECONDS) if is_idle() else seconds
    with trio.move_on_at(math.ceil((trio.current_time() + seconds / 2) / period) * period) as scope:
        if is_idle():
            _pace.long_pauses.add(scope)
        try:
            yield
        finally:
            _pace.long_pauses.discard(scope)


def is_idle() -> bool:
    return _pace.idleness is not None


def stir() -> None:
    _pace.stirs += 1
    if _pace.idleness:
        _pace.idleness.cancel()


def count_stirs() -> int:
    return _pace.stirs


def run_once() -> None:
    """Each chore of an idle daemon gets a turn now."""
    for scope in _pace.long_pauses:
        scope.cancel()


@contextlib.contextmanager
def idling() -> Iterator[None]:
    """The daemon is idle during the block, which a `stir` cancels."""
    try:
        with trio.CancelScope() as _pace.idleness:
            yield
    finally:
        _pace.idleness = None
        run_once()
