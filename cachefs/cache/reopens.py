"""A reader that reopens a file for each record makes one use of it."""

from collections.abc import Hashable

from cachefs.model import NEVER, USE_GAP_SECONDS

_FILES = 16


class Reopens:
    """Owns when the present use began of each of the last few files that were opened uncached."""

    def __init__(self) -> None:
        self._began: dict[Hashable, float] = {}

    def is_repeat(self, file: Hashable, now: float) -> bool:
        """For each such open. A use must end in time, or the last misses of a set never outrank."""
        began = self._began.pop(file, NEVER)
        is_repeat = now - began < USE_GAP_SECONDS
        self._began[file] = began if is_repeat else now
        if len(self._began) > _FILES:
            del self._began[next(iter(self._began))]
        return is_repeat
