"""The files that jobs have announced and not opened yet. No newcomer takes their room."""

import collections
import functools
from typing import NamedTuple

from cachefs.cache.records import Records


class Sighting(NamedTuple):
    """What the cache knows of a path's uses."""

    file: int  # 0 if it is not cached
    prior_use: float
    last_use: float
    is_open: bool = False


class Awaited:
    """Owns how many jobs await each path. The event loop changes that, and any thread reads it."""

    def __init__(self, records: Records) -> None:
        self._records = records
        self._counts = collections.Counter[bytes]()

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

    async def sightings(self, paths: list[bytes]) -> list[Sighting]:
        """For a few hundred paths at most. Raises `DiskHung`."""
        return await self._records.call(functools.partial(self._sightings, paths))

    def _sightings(self, paths: list[bytes]) -> list[Sighting]:
        records, found, uses = self._records, [], {}
        rows, open_files = records.ledger.by_paths(paths), set(records.index.open_files())
        for path in paths:
            if row := rows.get(path):
                if when := records.index.take_use(row.id):
                    uses[row.id] = when
                last_use = max(when, row.last_use)
                found.append(Sighting(row.id, row.prior_use, last_use, row.id in open_files))
            else:
                found.append(Sighting(0, *records.history(path)[1:]))
        if uses:
            records.note_uses(uses)
        return found
