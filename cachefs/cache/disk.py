"""Calls on the cache disk. They run in threads, and fail at once while the disk hangs."""

from collections.abc import Callable
from typing import Protocol, TypeVar

import trio

from cachefs.native import engine
from cachefs.native.engine import DiskHung as DiskHung
from cachefs.system import ticks
from cachefs.system.threads import Threads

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

    def __init__(self, fast_path: FastPath, has_culprit: Callable[[], bool] = bool) -> None:
        """With several disks, `has_culprit` says whether one that hangs has been taken out."""
        self._fast_path, self._has_culprit = fast_path, has_culprit
        self._is_fast_path_stuck = False
        self.hangs = False
        self._threads = Threads(_THREADS)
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
                self._ages.pop(scope, None)

        if not self.hangs:
            with trio.CancelScope(shield=not may_leave) as scope:
                self._waiting.add(scope)
                try:
                    return await self._threads.run(tracked, may_leave=True)
                finally:
                    self._waiting.remove(scope)
        raise DiskHung

    async def watch(self) -> None:
        while True:
            await ticks.tick(_WATCH_SECONDS)
            ages = list(self._ages.values())
            for age in ages:
                age[0] += 1
            stall = self._fast_path.stall_age()
            if self._is_fast_path_stuck and not stall:
                self._is_fast_path_stuck = False
                self._fast_path.keep_off_disk(self.hangs)
            stall = 0 if self._is_fast_path_stuck else stall
            oldest = max(stall, engine.disk_age(), *(a[0] for a in ages))
            hangs = oldest > 0 if self.hangs else oldest >= _LOOKS_TO_HANG
            if oldest > 1:
                ticks.stir()
            if hangs or self.hangs:
                self.hangs = hangs
                self._fast_path.keep_off_disk(hangs or self._is_fast_path_stuck)
                engine.keep_off_disk(hangs)
            for scope in self._waiting if hangs else ():
                scope.cancel()
            if hangs and self._has_culprit():
                self._give_up_on_calls()

    def _give_up_on_calls(self) -> None:
        """So that the other disks work again. The fast path has no threads to spare, and waits."""
        self._ages.clear()
        self._threads = Threads(_THREADS)  # the old ones may all be stuck
        self._is_fast_path_stuck = True
        engine.give_up_on_disk()
