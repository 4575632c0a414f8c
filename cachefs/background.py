"""Calls that may hang, in a process that may be at its limit on threads. It imports little."""

import queue
import threading
import time
from collections.abc import Callable

Call = Callable[[], object]

HOW_TO_GET_THREADS = "raise `ulimit -u`, or the job's limit on tasks (pids.max)"


def is_out_of_threads(error: RuntimeError) -> bool:
    return "can't start new thread" in str(error)


def wait_briefly(seconds: float, *calls: Call) -> None:
    """Each has a thread, which is left behind after that time. Raises RuntimeError at the limit."""
    deadline = time.monotonic() + seconds
    for thread in list(map(_start, calls)):
        thread.join(max(0, deadline - time.monotonic()))


class Background:
    """Gives each call a thread. It owns a spare one, on which they take turns if they get none."""

    def __init__(self) -> None:
        self._waiting: queue.SimpleQueue[Call] = queue.SimpleQueue()
        _start(self._take_turns)

    def start(self, call: Call) -> None:
        try:
            _start(call)
        except RuntimeError:
            self._waiting.put(call)

    def _take_turns(self) -> None:
        while True:
            self._waiting.get()()


def _start(call: Call) -> threading.Thread:
    (thread := threading.Thread(target=call, daemon=True)).start()
    return thread
