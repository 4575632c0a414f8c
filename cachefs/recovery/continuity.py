"""The part of the status that spans a mount's daemons."""

import os
from collections.abc import Callable
from typing import Any, NamedTuple

from cachefs import version
from cachefs.journal import Journal, Kind, Note

Counts = dict[str, Any]


class Lineage(NamedTuple):
    generation: int = 0  # how many daemons were started before this one
    restarts: int = 0  # how many of those had served
    keepers: Callable[[], list[int]] = list


class Continuity:
    """Owns the counts of earlier daemons, and adds this one's."""

    def __init__(self, journal: Journal, lineage: Lineage, counters: Callable[[], Counts]) -> None:
        """`counters` gives those of this daemon alone, and must be cheap."""
        self._journal, self._lineage, self._counters = journal, lineage, counters
        self._earlier: Counts = journal.load(Kind.NOTE, Note.COUNTERS) or {}

    def checkpoint(self) -> Counts:
        """A kill loses what was counted since the last call."""
        ours, earlier = self._counters(), self._earlier
        totals = {name: ours.get(name, 0) + earlier.get(name, 0) for name in ours | earlier}
        self._journal.save(Kind.NOTE, Note.COUNTERS, totals)
        return totals

    def report(self) -> Counts:
        restarts, keepers = self._lineage.restarts, self._lineage.keepers()
        daemon = {"pid": os.getpid(), "version": version.VERSION, "restarts": restarts}
        return {**daemon, "keepers": keepers, **self.checkpoint()}
