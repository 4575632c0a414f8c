"""Calls that may hang, in a process that may be at its limit on threads. It imports little."""

import queue
import threading
import time
from collections.abc import Callable

Call = Callable[[], object]


def is_out_of_threads(error: RuntimeError) -> bool:
    return "can't start new thread" in str(error)


def wait_briefly(seconds: float, *calls: Call) -> None:
    """Each has a thread, which is left behind after that time. One that gets none is made here."""
    deadline = time.monotonic() + seconds
    for thread in [_start(call, otherwise=lambda call: call()) for call in calls]:
        if thread:
            thread.join(max(0, deadline - time.monotonic()))


class Background:
    """Gives each call a thread. It owns a spare one, on which they take turns if they get none."""

    def __init__(self) -> None:
        self._waiting: queue.SimpleQueue[Call] = queue.SimpleQueue()
        threading.Thread(target=self._take_turns, daemon=True).start()

    def start(self, call: Call) -> None:
        _start(call, otherwise=self._waiting.put)

    def _take_turns(self) -> None:
        while True:
            self._waiting.get()()


def _start(call: Call, otherwise: Callable[[Call], object]) -> threading.Thread | None:
    try:
        (thread := threading.Thread(target=call, daemon=True)).start()
    except RuntimeError:
        otherwise(call)
        return None
    return thread
