"""The small files that are on their way. Each has its id, but no entry and no cache file yet."""

import trio


class Arrivals:
    """Owns who waits for which of them."""

    def __init__(self) -> None:
        self._ends: dict[int, trio.Event | None] = {}
        self.needed: set[int] = set()  # by a file in use, which cannot go on without its entry
        self._pause = trio.CancelScope()  # the present one, or else the next

    def expect(self, file: int) -> None:
        self._ends[file] = None

    def end(self, file: int) -> None:
        """Its row is on its way to the ledger, or it will have none."""
        self.needed.discard(file)
        if (ended := self._ends.pop(file)) is not None:
            ended.set()

    async def wait_for(self, file: int, is_needed: bool = False) -> None:
        if file not in self._ends:
            return
        if is_needed:
            self.needed.add(file)
            self.hurry()
        if (ended := self._ends[file]) is None:
            ended = self._ends[file] = trio.Event()
        await ended.wait()

    def hurry(self) -> None:
        self._pause.cancel()

    async def pause(self, seconds: float) -> None:
        """For the one task that sees to them, which `hurry` wakes."""
        self._pause.deadline = trio.current_time() + seconds
        with self._pause:
            await trio.sleep_forever()
        self._pause = trio.CancelScope()
