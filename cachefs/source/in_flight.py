"""The threads that are changing the source. A kill does not end one that the source keeps waiting,
so its change can still land. The daemon's other threads may wait for the next daemon's replies."""

import contextlib
import os
import threading
from collections.abc import Iterator

from cachefs.journal import Journal, Kind
from cachefs.system import processes


class InFlightChanges:
    """Owns the journal's records of them."""

    def __init__(self, journal: Journal) -> None:
        self._journal, self._pid = journal, os.getpid()
        self._earlier = set(journal.keys(Kind.CHANGER))

    @contextlib.contextmanager
    def changing(self) -> Iterator[None]:
        self._journal.put(Kind.CHANGER, key := self._pid << 32 | threading.get_native_id(), b"")
        try:
            yield
        finally:
            self._journal.drop(Kind.CHANGER, key)

    def are_earlier_ones_gone(self) -> bool:
        for key in list(self._earlier):
            pid, thread = divmod(key, 1 << 32)
            if pid == self._pid or not processes.has_thread(pid, thread):
                self._journal.drop(Kind.CHANGER, key)
                self._earlier.remove(key)
        return not self._earlier
