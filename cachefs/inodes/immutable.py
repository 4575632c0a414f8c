"""Which names the globs of --immutable match."""

from weakref import WeakKeyDictionary

from cachefs.inodes.node import ROOT, Directory, Name
from cachefs.inodes.patterns import Patterns
from cachefs.model import join


class Immutable:
    """Owns the verdict on each folder, which holds until a folder moves."""

    def __init__(self, patterns: Patterns) -> None:
        self._patterns, self.is_used = patterns, bool(patterns)
        self._covered = WeakKeyDictionary[Directory, bool]()

    def covers(self, folder: Directory) -> bool:
        """Whether all that is in a folder is immutable, and so the list of its names too."""
        if not self.is_used:
            return False
        if (covered := self._covered.get(folder)) is None:
            top, path = folder.route()
            self._covered[folder] = covered = top.id == ROOT and self._patterns.match_all_in(path)
        return covered

    def matches(self, at: Name) -> bool:
        if self.covers(at[0]):
            return True
        top, path = at[0].route()
        return top.id == ROOT and self._patterns.match(join(path, at[1]))

    def note_folder_move(self) -> None:
        self._covered.clear()
