"""Keeps the fetches of a file and the changes to it apart."""

import contextlib
from collections.abc import AsyncIterator, Callable

import trio


class RWLock:
    """Many fetches share it, and a change has it alone. A waiting change goes first."""

    def __init__(self) -> None:
        self._sharers = 0
        self._turn = trio.lowlevel.ParkingLot()
        self.is_exclusive = False
        self._cut_short: Callable[[], None] | None = None

    @property
    def is_free(self) -> bool:
        return not (self.is_exclusive or self._sharers)

    def seize(self, cut_short: Callable[[], None]) -> None:
        """Take a free lock until `let_go`. Whoever has to wait for it calls `cut_short`."""
        assert self.is_free
        self.is_exclusive, self._cut_short = True, cut_short

    def let_go(self) -> None:
        self.is_exclusive, self._cut_short = False, None
        self._turn.unpark_all()

    async def await_change(self) -> None:
        while self.is_exclusive:
            if self._cut_short:
                self._cut_short()
            await self._turn.park()

    @contextlib.asynccontextmanager
    async def shared(self) -> AsyncIterator[None]:
        await self.await_change()
        self._sharers += 1
        try:
            yield
        finally:
            self._sharers -= 1
            if not self._sharers:
                self._turn.unpark_all()

    @contextlib.asynccontextmanager
    async def exclusive(self) -> AsyncIterator[None]:
        await self.await_change()
        self.is_exclusive = True
        try:
            while self._sharers:
                await self._turn.park()
            yield
        finally:
            self.let_go()
