"""Jobs that read only the first bytes of each small file, as a scan of image headers does."""

import collections
from collections.abc import Callable

import trio

from cachefs.inodes.node import Node, PageState
from cachefs.model import NEVER

_SAMPLE = 32
_MOST_OF_A_FILE = 0.85
_FORGOTTEN_AFTER_SECONDS = 10.0


class Heads:
    """Owns how much of the latest cold files their readers took, and so how much to fetch."""

    def __init__(self) -> None:
        # For each: the bytes that were read, where the farthest read ended, and its size.
        self._latest = collections.deque[tuple[int, int, int]](maxlen=_SAMPLE)
        self._noted_at = NEVER
        self._length: int | None = None
        self._uncached_bytes = 0  # of the files that were not fetched whole at their first open
        self.share = 1.0  # of their bytes that were read

    @property
    def are_fetched(self) -> bool:
        """Whether files may now be fetched in part."""
        return self._length is not None and not self._forget_if_old()

    def note(self, uses: list[tuple[int, int, int]]) -> None:
        self._forget_if_old()
        self._noted_at = trio.current_time()
        self._latest.extend(uses)
        reads, ends, sizes = zip(*self._latest, strict=True)
        self.share = sum(map(min, reads, sizes)) / sum(sizes) if any(sizes) else 1.0
        farthest, self._length = max(ends), None
        if len(sizes) == _SAMPLE and farthest < _MOST_OF_A_FILE * sorted(sizes)[_SAMPLE // 2]:
            self._length = farthest

    def length_to_fetch(self, node: Node, size: int, free: Callable[[], int]) -> int:
        """A file is stored only if it is fetched whole."""
        if self._length is None or self._forget_if_old() or size <= self._length:
            return size
        if node.pages is PageState.NONE:
            self._uncached_bytes += size
        elif self._uncached_bytes <= free():  # the job comes back to these files, and all fit
            self._uncached_bytes = max(0, self._uncached_bytes - size)
            return size
        return self._length

    def _forget_if_old(self) -> bool:
        if is_old := trio.current_time() - self._noted_at > _FORGOTTEN_AFTER_SECONDS:
            self._latest.clear()
            self._length, self.share = None, 1.0
        return is_old
