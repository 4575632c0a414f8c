"""Gives the kernel back its name for a folder. Without one, getcwd fails in that folder.

The kernel drops the name when one user of a shared mount is refused a lookup of it. So we look the
folder up again, as the user who last did.
"""

from cachetools import LRUCache

from cachefs.inodes.inodes import Inodes
from cachefs.inodes.node import Directory
from cachefs.model import Identity, Spawn


class Relinker:
    """Owns who last entered each folder."""

    def __init__(self, inodes: Inodes, spawn: Spawn) -> None:
        self._inodes, self._spawn = inodes, spawn
        self._visitors: LRUCache[int, Identity] = LRUCache(16384)

    def allowed(self, folder: Directory, who: Identity) -> None:
        self._visitors[folder.id] = who

    def refused(self, folder: Directory, who: Identity) -> None:
        if (visitor := self._visitors.pop(folder.id, None)) and visitor != who and folder.parent:
            self._spawn(self._inodes.kernel.look_up, self._inodes.table.path(folder), visitor)
