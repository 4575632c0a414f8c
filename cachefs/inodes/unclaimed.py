"""How long nodes stay that nobody refers to.

They go once their folder is idle. But a kernel that is short of memory forgets cached files which
the next epoch will open, and making their nodes again doubles the cost of those opens. So such a
folder *rests* for as long as the job goes on elsewhere in the mount, as it does to validate.
"""

from collections import OrderedDict

import trio

from cachefs.inodes.node import Directory
from cachefs.model import NEVER

_IDLE_SECONDS = 20.0
_PAUSE_SECONDS = 60.0  # with no lookup in the whole mount for so long, the job has ended
_REST_SECONDS = 3600.0


class Unclaimed:
    """Owns the folders that may hold such nodes, and when each was last used."""

    def __init__(self) -> None:
        self._used: dict[Directory, float] = {}
        self._resting = OrderedDict[Directory, float]()  # since when, the earliest first
        self._has_cached: set[Directory] = set()
        self._last_lookup = NEVER

    def add(self, folder: Directory) -> None:
        self._resting.pop(folder, None)
        self._used[folder] = trio.current_time()

    def add_idle(self, folder: Directory) -> None:
        """Its time does not begin anew."""
        if folder not in self._resting:
            self._used.setdefault(folder, NEVER)

    def note_cached(self, folder: Directory) -> None:
        """The kernel has forgotten a cached file in it."""
        self._has_cached.add(folder)

    def note_lookup(self, folder: Directory) -> None:
        self._last_lookup = trio.current_time()
        if folder in self._used or folder in self._resting:
            self.add(folder)

    def discard(self, folder: Directory) -> None:
        self._used.pop(folder, None)
        self._resting.pop(folder, None)
        self._has_cached.discard(folder)

    def take_due(self, has_room: bool) -> list[Directory]:
        """Without room no folder begins to rest, but none is driven out: LRU would never hit."""
        now, due = trio.current_time(), []
        for folder in [f for f, used in self._used.items() if used < now - _IDLE_SECONDS]:
            del self._used[folder]
            if has_room and folder in self._has_cached:
                self._resting[folder] = now
            else:
                due.append(folder)
        has_ended = self._last_lookup < now - _PAUSE_SECONDS
        for folder, since in self._resting.items():
            if not has_ended and since > now - _REST_SECONDS:
                break
            due.append(folder)
        for folder in due:
            self.discard(folder)
        return due
