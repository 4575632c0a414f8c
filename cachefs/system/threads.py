"""Blocking calls for the event loop.

A job may use up its limit on processes, which is the daemon's too. A call then waits for a thread.

`Threads` is for calls that jobs make all the time. trio renames its thread twice for each call,
copies the context and spends a turn of the loop on its limiter, which cost as much as a fast NAS.
"""

import contextlib
import queue
import threading
from collections.abc import Awaitable, Callable
from typing import Any, TypeVar

import trio

from cachefs.background import is_out_of_threads

T = TypeVar("T")

_IDLE_SECONDS = 10.0
_RETRY_SECONDS = 0.02


async def in_thread(call: Callable[..., T], *args: object, may_leave: bool = False) -> T:
    """As `Threads.run`, for a rare call."""
    return await retrying(lambda: trio.to_thread.run_sync(call, *args, abandon_on_cancel=may_leave))


async def retrying(attempt: Callable[[], Awaitable[T]]) -> T:
    """Again, for as long as it cannot start a thread."""
    while True:
        try:
            return await attempt()
        except RuntimeError as error:
            if not is_out_of_threads(error):
                raise
        await trio.sleep(_RETRY_SECONDS)


class _Job:
    """Its thread writes `result` or `error`, and then hands it back to the loop."""

    result: Any = None
    error: BaseException | None = None

    def __init__(self, call: Callable[[], object]) -> None:
        self.call, self.token = call, trio.lowlevel.current_trio_token()
        self.task: trio.lowlevel.Task | None = trio.lowlevel.current_task()

    def deliver(self) -> None:
        if self.task:
            trio.lowlevel.reschedule(self.task)
        else:
            self.error = None  # its traceback leads back here


class Threads:
    """Owns up to `most` threads, and the calls that wait for one."""

    def __init__(self, most: int) -> None:
        self._lock = threading.Lock()  # it guards the rest
        self._unstarted = most
        self._idle: list[queue.SimpleQueue[_Job]] = []
        self._queued: dict[_Job, None] = {}

    async def run(self, call: Callable[[], T], may_leave: bool) -> T:
        """A call that has begun runs to its end. Its caller waits, unless it `may_leave`."""
        await trio.lowlevel.checkpoint_if_cancelled()
        job = _Job(call)
        while not self._submit(job):
            await trio.sleep(_RETRY_SECONDS)

        def leave(_: object) -> trio.lowlevel.Abort:
            with self._lock:
                was_queued = self._queued.pop(job, True) is None
            if not (was_queued or may_leave):
                return trio.lowlevel.Abort.FAILED
            job.task = None
            return trio.lowlevel.Abort.SUCCEEDED

        await trio.lowlevel.wait_task_rescheduled(leave)
        try:
            if job.error:
                raise job.error
            result: T = job.result
            return result
        finally:
            job.error = None

    def _submit(self, job: _Job) -> bool:
        with self._lock:
            if self._idle:
                self._idle.pop().put(job)
            elif self._unstarted:
                inbox: queue.SimpleQueue[_Job] = queue.SimpleQueue()
                inbox.put(job)
                try:
                    threading.Thread(target=self._work, args=(inbox,), daemon=True).start()
                except RuntimeError:
                    return False
                self._unstarted -= 1
            else:
                self._queued[job] = None
        return True

    def _work(self, inbox: queue.SimpleQueue[_Job]) -> None:
        while True:
            try:
                self._carry_out(inbox.get(timeout=_IDLE_SECONDS), inbox)
            except queue.Empty:
                with self._lock:
                    if inbox.empty():
                        self._idle.remove(inbox)
                        self._unstarted += 1
                        return

    def _carry_out(self, job: _Job, inbox: queue.SimpleQueue[_Job]) -> None:
        try:
            job.result = job.call()
        except BaseException as error:
            job.error = error
        # Before the loop hears of it, so that the next call starts no thread.
        with self._lock:
            if self._queued:
                inbox.put(following := next(iter(self._queued)))
                del self._queued[following]
            else:
                self._idle.append(inbox)
        with contextlib.suppress(trio.RunFinishedError):
            job.token.run_sync_soon(job.deliver)
