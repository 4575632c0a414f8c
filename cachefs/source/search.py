"""Searching the source's folders for what has moved. All calls block."""

import collections
import contextlib
import os
from collections.abc import Iterable

from cachefs.model import Attrs, join
from cachefs.source import protected
from cachefs.source.paths import ONLY_FOLDER, Paths, Place
from cachefs.source.scans import LISTING

_MOST_FOLDERS, _MOST_NAMES = 256, 100_000  # in one round
_ROUNDS = 4


def search(paths: Paths, lost: list[Place]) -> dict[Place, bytes]:
    """Where these are now. It looks in their old folders, those above, and then further afield.

    A rename meanwhile can take one past the search, so it goes back to folders that have changed.
    """
    lost = [place for place in lost if paths.devices.has_real_inodes(place.attrs.dev)]
    folders = [folder for place in lost for folder in _folders_above(place.path)]
    under_way = _Search(paths, lost)
    under_way.look_under(folders)
    for _ in range(_ROUNDS - 1):
        if under_way.is_done or not (folders := under_way.changed_folders()):
            break
        under_way.look_under(folders)
    return under_way.found


class _Search:
    """Owns what has been found, and how each folder was when it was listed."""

    def __init__(self, paths: Paths, lost: list[Place]) -> None:
        self._paths, self._count = paths, len(set(lost))
        self._wanted = collections.defaultdict[int, list[Place]](list)
        for place in lost:
            self._wanted[place.attrs.ino].append(place)
        self._listed: dict[bytes, object] = {}
        self.found: dict[Place, bytes] = {}

    @property
    def is_done(self) -> bool:
        return len(self.found) == self._count

    def look_under(self, tops: Iterable[bytes]) -> None:
        pending, names_left = collections.deque(met := dict.fromkeys(tops)), _MOST_NAMES
        for _ in range(_MOST_FOLDERS):
            if not pending or self.is_done or names_left <= 0:
                break
            subfolders, names = self._look_in(pending.popleft())
            pending += (path for path in subfolders if path not in met and path not in self._listed)
            names_left -= names

    def changed_folders(self) -> list[bytes]:
        return [path for path, version in self._listed.items() if self._version_at(path) != version]

    def _look_in(self, folder: bytes) -> tuple[list[bytes], int]:
        """Returns its subfolders, and how many names it has."""
        subfolders, names = [], 0
        self._listed[folder] = None
        with _suppress_refusals(), self._paths.opened(folder, LISTING) as fd:
            self._listed[folder] = self._paths.stat(fd).version
            with os.scandir(fd) as entries:
                for entry in entries:
                    name, names = os.fsencode(entry.name), names + 1
                    for place in self._wanted.get(entry.inode(), ()):
                        if self._is_at(fd, name, place.attrs):
                            self.found[place] = join(folder, name)
                    if entry.is_dir(follow_symlinks=False) and not protected.is_store(name):
                        subfolders.append(join(folder, name))
        return subfolders, names

    def _version_at(self, folder: bytes) -> object:
        with _suppress_refusals(), self._paths.opened(folder, ONLY_FOLDER) as fd:
            return self._paths.stat(fd, sync=True).version
        return None

    def _is_at(self, folder: int, name: bytes, attrs: Attrs) -> bool:
        with _suppress_refusals():
            return self._paths.devices.same_file(attrs, self._paths.stat(folder, name))
        return False


def _folders_above(path: bytes) -> list[bytes]:
    names = path.split(b"/")
    return [b"/".join(names[:depth]) for depth in reversed(range(len(names)))]


def _suppress_refusals() -> contextlib.suppress:
    return contextlib.suppress(FileNotFoundError, PermissionError)
