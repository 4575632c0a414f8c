"""What a cache's limit owes to other caches. This one stands alone; see budget.py."""

import contextlib
from collections.abc import AsyncIterator

from cachefs.cache.entry import Entry

_NO_LIMIT = 1 << 62


class Sharing:
    allowance = _NO_LIMIT  # the room that it may take now
    ceiling = _NO_LIMIT  # what `extend` could raise that to
    reclaimable = 0  # what unmounted caches would give back to the disk

    async def keep_up(self) -> None:
        """Called at the start, and at each tick."""

    async def extend(self, size: int) -> None:
        """Get `size` bytes more, as far as no mounted cache has to give them up."""

    def note_shortage(self, entry: Entry, size: int) -> None:
        """It got no room."""

    def note_loans(self, entry: Entry, size: int, loans: dict[bytes, int]) -> None:
        """It got its room from files that are still wanted: so many bytes from each path."""

    def note_room(self, entry: Entry) -> None:
        """It found room that was free."""

    @contextlib.asynccontextmanager
    async def asking(self, size: int, outranks: float) -> AsyncIterator[None]:
        """Wait for the others to leave room for this much data, and keep it from them meanwhile.

        Their files that were last used before `outranks` make way.
        """
        yield

    def close(self) -> None:
        """Blocks."""
