"""Calls on the cache disk. They run in threads, and fail at once while the disk hangs."""

from collections.abc import Callable
from typing import Protocol, TypeVar

import trio

from cachefs.native import engine
from cachefs.native.engine import DiskHung as DiskHung

T = TypeVar("T")

_WATCH_SECONDS = 0.5
# A hang is counted in looks, not on the clock, so that a stopped daemon finds none when it goes on.
_LOOKS_TO_HANG = 10
_THREADS = 16


class FastPath(Protocol):
    """Its threads read the disk too."""

    def stall_age(self) -> int:
        """For how many of these calls one of them has been in the same read."""

    def keep_off_disk(self, off: bool) -> None: ...


class Disk:
    """Owns the threads that wait for the cache disk, and whether it hangs."""

    def __init__(self, fast_path: FastPath) -> None:
        self._fast_path = fast_path
        self.hangs = False
        self._limiter = trio.CapacityLimiter(_THREADS)
        self._waiting: set[trio.CancelScope] = set()
        self._ages: dict[object, list[int]] = {}

    async def run(self, call: Callable[[], T], may_leave: bool = False) -> T:
        """Unless its caller `may_leave`, only a hang ends the wait early."""

        def tracked() -> T:
            self._ages[scope] = [0]
            try:
                if self.hangs:
                    raise DiskHung
                return call()
            finally:
                del self._ages[scope]

        if not self.hangs:
            with trio.CancelScope(shield=not may_leave) as scope:
                self._waiting.add(scope)
                try:
                    return await trio.to_thread.run_sync(
                        tracked, limiter=self._limiter, abandon_on_cancel=True
                    )
                finally:
                    self._waiting.remove(scope)
        raise DiskHung

    async def watch(self) -> None:
        while True:
            await trio.sleep(_WATCH_SECONDS)
            ages = list(self._ages.values())
            for age in ages:
                age[0] += 1
            oldest = max(self._fast_path.stall_age(), engine.disk_age(), *(a[0] for a in ages))
            hangs = oldest > 0 if self.hangs else oldest >= _LOOKS_TO_HANG
            if hangs or self.hangs:
                self.hangs = hangs
                self._fast_path.keep_off_disk(hangs)
                engine.keep_off_disk(hangs)
            for scope in self._waiting if hangs else ():
                scope.cancel()
