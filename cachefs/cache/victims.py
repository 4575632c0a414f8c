"""The scan for victims of one priority. All calls block, and need the lock of `Records`.

A job may hold thousands of files open, and a search must not look at each of them again. So it
goes on where the last one stopped, and goes back only for files that have been closed since.
"""

import heapq
from collections.abc import Callable, Iterator

from cachefs.cache import eviction
from cachefs.cache.ledger import Ledger, Row

# Nothing reports the end of a mapping. So searches start over, but rarely if that takes long.
_SHORT_SEARCH_ROWS = 64
_REST_A_ROW_SECONDS = 0.001


def may_search_again(passed_over: int, seconds_ago: float) -> bool:
    """Whether to start over, after a search that found this many files in use."""
    is_recent = 0 <= seconds_ago < passed_over * _REST_A_ROW_SECONDS
    return passed_over < _SHORT_SEARCH_ROWS or not is_recent


class _Bookmark:
    """Owns how far the files of one priority were found in use."""

    def __init__(self, newest_first: bool, now: float) -> None:
        self.newest_first, self.started = newest_first, now
        self.last: int | None = None
        self.passed_over = 0
        self._sign = -1 if newest_first else 1
        self._closed: set[int] = set()
        self._heap: list[int] = []

    def note_closed(self, file: int) -> None:
        is_behind = self.last is not None and self._sign * file <= self._sign * self.last
        if is_behind and file not in self._closed:
            self._closed.add(file)
            heapq.heappush(self._heap, self._sign * file)

    def pass_over(self, file: int) -> None:
        self.last, self.passed_over = file, self.passed_over + 1

    def take_closed(self) -> Iterator[int]:
        while self._heap:
            self._closed.remove(file := self._sign * heapq.heappop(self._heap))
            yield file


class ScanPositions:
    """Owns where the scan of each priority goes on."""

    def __init__(self) -> None:
        self._bookmarks: dict[int, _Bookmark] = {}

    @property
    def skips_files(self) -> bool:
        return any(mark.passed_over >= _SHORT_SEARCH_ROWS for mark in self._bookmarks.values())

    def note_closed(self, file: int) -> None:
        """It may have lost its last user."""
        for mark in self._bookmarks.values():
            if mark.passed_over >= _SHORT_SEARCH_ROWS:
                mark.note_closed(file)

    def victims(
        self, ledger: Ledger, priority: int, now: float, release: Callable[[Row], Row | None]
    ) -> Iterator[Row]:
        """Those that may go, best first. `release` gives None for a file that is in use."""
        mark = self._bookmarks.get(priority)
        if not mark or may_search_again(mark.passed_over, now - mark.started):
            mark = self._bookmarks[priority] = _Bookmark(eviction.is_newest_first(priority), now)
        for row in filter(None, map(ledger.by_id, mark.take_closed())):
            if row.priority == priority and (victim := release(row)):
                yield victim
        for row in ledger.with_priority(priority, mark.newest_first, mark.last):
            if victim := release(row):
                yield victim
            else:
                mark.pass_over(row.id)
