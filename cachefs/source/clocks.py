"""How far each server's clock is from ours, which tells how long ago a file changed."""

import time

from cachefs.journal import Journal, Kind, Note
from cachefs.model import Attrs

# On SMB a program can set the ctime. A greater distance is taken for that.
_MOST_SECONDS = 3600.0


class Clocks:
    """Owns each server's offset. Without a clue, the clocks are taken to agree."""

    def __init__(self, journal: Journal) -> None:
        self._journal = journal
        self._ahead: dict[int, float] = journal.load(Kind.NOTE, Note.CLOCKS) or {}  # by device

    def is_known(self, device: int) -> bool:
        return device in self._ahead

    def ahead(self, device: int) -> float:
        return self._ahead.get(device, 0)

    def now(self, device: int) -> float:
        return time.time() + self.ahead(device)

    def age(self, attrs: Attrs) -> float:
        """A ctime in the future tells nothing, so it counts as now."""
        return max(0, self.now(attrs.dev) - attrs.ctime / 1e9)

    def may_postdate_boot(self, attrs: Attrs) -> bool:
        """Whether the file may have changed while this machine has been up."""
        return self.age(attrs) < time.clock_gettime(time.CLOCK_BOOTTIME) + _MOST_SECONDS

    def note_change(self, attrs: Attrs, at_most_ago: float) -> None:
        """The file got its ctime no longer ago than that."""
        least = attrs.ctime / 1e9 - time.time()
        ahead = max(least, min(self._ahead.get(attrs.dev, 0), least + at_most_ago))
        if abs(ahead) < _MOST_SECONDS and ahead != self._ahead.get(attrs.dev):
            self._ahead[attrs.dev] = ahead
            self._journal.save(Kind.NOTE, Note.CLOCKS, self._ahead.copy())
