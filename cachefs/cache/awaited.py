"""The files that jobs have announced and not opened yet. No newcomer takes their room."""

import collections
import contextlib
import functools
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from cachefs.cache import eviction
from cachefs.cache.entry import Entry
from cachefs.cache.ledger import PINNED
from cachefs.cache.records import Records

_OPENS_KEPT = 65_536
# With more such files than this, a part of them is room enough.
_EXPENDABLE = f"""
SELECT total(charge) FROM (SELECT charge FROM files WHERE standing < {eviction.NEW} LIMIT 65536)
"""


class Uses(NamedTuple):
    """What the cache knows of a path's uses."""

    file: int  # 0 if it is not cached
    prior_use: float
    last_use: float
    is_open: bool = False


def rank_announced(entry: Entry, seen: Uses, asked: float, is_passing: bool) -> None:
    """A new entry, before it asks for room. It takes up the remembered uses of its path.

    Its last use is when it was `asked` for, so that an open during its fetch comes later.
    """
    entry.last_use = asked
    entry.third_last_use, entry.prior_use = seen.prior_use, seen.last_use
    if entry.priority != PINNED:
        entry.rank(eviction.PASSING if is_passing else eviction.NEW)


class Awaited:
    """Owns how many jobs await each path. The event loop changes that, and any thread reads it."""

    def __init__(self, records: Records) -> None:
        self._records = records
        self._counts = collections.Counter[bytes]()
        self.orders = 0  # that are being followed
        self._opens = collections.OrderedDict[bytes, float]()  # that went past the mount

    @contextlib.contextmanager
    def following(self) -> Iterator[None]:
        self.orders += 1
        try:
            yield
        finally:
            self.orders -= 1
            if not self.orders:
                self._opens.clear()

    def note_opens(self, paths: Iterable[bytes], now: float) -> None:
        """Of a job that reads the source itself, so that no use may be on record."""
        for path in paths if self.orders else ():
            self._opens[path] = now
            self._opens.move_to_end(path)
        while len(self._opens) > _OPENS_KEPT:
            self._opens.popitem(last=False)

    def __contains__(self, path: bytes) -> bool:
        return path in self._counts

    def add(self, path: bytes) -> None:
        self._counts[path] += 1

    def remove(self, path: bytes, file: int) -> None:
        self._counts[path] -= 1
        if not self._counts[path]:
            del self._counts[path]
            if file:
                self._records.post(functools.partial(self._records.scans.note_closed, file))

    async def room(self) -> tuple[int, int]:
        """The bytes of pinned files, and of those that any reader's file may displace."""
        ledger = self._records.ledger
        totals, rows = await self._records.call(lambda: (ledger.totals(), ledger.read(_EXPENDABLE)))
        return totals.pinned, int(rows[0][0]) if rows else 0

    async def uses(self, paths: list[bytes]) -> list[Uses]:
        """For a few hundred paths at most. Raises `DiskHung`."""
        found = await self._records.call(functools.partial(self._uses, paths))
        return [
            seen._replace(last_use=when)
            if (when := self._opens.get(path, 0)) > seen.last_use
            else seen
            for path, seen in zip(paths, found, strict=True)
        ]

    def _uses(self, paths: list[bytes]) -> list[Uses]:
        records, found, taken = self._records, [], {}
        rows, open_files = records.ledger.by_paths(paths), set(records.index.open_files())
        for path in paths:
            if row := rows.get(path):
                if when := records.index.take_use(row.id):
                    taken[row.id] = when
                last_use = max(when, row.last_use)
                found.append(Uses(row.id, row.prior_use, last_use, row.id in open_files))
            else:
                found.append(Uses(0, *records.history(path)[1:]))
        if taken:
            records.note_uses(taken)
        return found
