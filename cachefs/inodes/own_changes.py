"""An answer from the source is worthless if a change of ours has overtaken it."""

import contextlib
import math
from collections.abc import Hashable, Iterator

import trio

from cachefs.model import NEVER


class OwnChanges:
    """Owns when our changes last touched each (folder, name) pair and each file's identity."""

    def __init__(self) -> None:
        self._touched: dict[Hashable, float] = {}
        self._latest_dropped = NEVER

    @contextlib.contextmanager
    def under_way(self, *keys: Hashable) -> Iterator[None]:
        self._touched.update(dict.fromkeys(keys, math.inf))
        try:
            yield
        finally:
            self.touch(*keys)

    def touch(self, *keys: Hashable) -> None:
        self._touched.update(dict.fromkeys(keys, trio.current_time()))

    def note_past(self, key: Hashable, time: float) -> None:
        if time > self._touched.get(key, self._latest_dropped):
            self._touched[key] = time

    def touched_since(self, key: Hashable, time: float) -> bool:
        return self._touched.get(key, self._latest_dropped) > time

    def drop_older_than(self, cutoff: float) -> None:
        if old := [time for time in self._touched.values() if time < cutoff]:
            self._latest_dropped = max(old)
            self._touched = {key: time for key, time in self._touched.items() if time >= cutoff}
