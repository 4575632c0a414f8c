"""Names that an --immutable folder is known to lack. Elsewhere only the source can tell."""

import math

import trio
from cachetools import TTLCache

from cachefs.access.cache import AccessCache
from cachefs.config import Config
from cachefs.inodes.expiry import NEGATIVE_SECONDS, Expiry
from cachefs.inodes.inodes import Inodes
from cachefs.inodes.node import Directory, Name
from cachefs.model import Who

# A longer name may be refused rather than missing. This is eCryptfs's limit; most have 255.
_SHORTEST_NAME_LIMIT = 143


def has_whole_listing(folder: Directory, expiry: Expiry) -> bool:
    listed = folder.missing.listed if folder.missing else None
    return listed is not None and listed == folder.listed and expiry.is_listed(folder)


class NegativeCache:
    """Decides when a name is missing without a call, and owns which ones the kernel was told of."""

    def __init__(self, config: Config, inodes: Inodes, access: AccessCache) -> None:
        self._inodes, self._expiry = inodes, inodes.expiry
        self._access, self._shared = access, config.shared
        self._lent: TTLCache[Name, bool] = TTLCache(math.inf, 2 * NEGATIVE_SECONDS)

    def note_missing(self, at: Name, who: Who, asked: float, losses: int) -> None:
        """The source has told this caller so. The folder had had these `losses` when we asked."""
        folder, name = at
        if not self._expiry.covers(folder):
            return
        if self._shared:
            self._access.note_search(folder, who, asked)
        elif losses == folder.losses:
            folder.missing_names().note_miss(name, losses)

    def is_missing(self, at: Name, who: Who) -> bool:
        (folder, name), inodes = at, self._inodes
        if not (missing := folder.missing) or not self._expiry.covers(folder):
            return False
        if name in folder.children or len(name) > _SHORTEST_NAME_LIMIT:
            return False
        if not missing.was_missed(name, folder.losses):
            if not has_whole_listing(folder, self._expiry):
                return False
            if missing.may_be_unlisted(name, folder.children):
                return False
            if self._shared and not (
                who == missing.listed_by and self._access.may_search(folder, who)
            ):
                return False
        if inodes.own_changes.touched_since(at, trio.current_time()):
            return False
        return not (inodes.bypass and inodes.bypass.match(inodes.table.path(*at)))

    def lend(self, at: Name) -> float:
        """Returns how long the kernel may take this name for missing."""
        if seconds := self._expiry.negative_timeout(at[0]):
            self._lent[at] = True
        return seconds

    def take_lent(self) -> list[Name]:
        """The names that the kernel may now take for missing."""
        names = list(self._lent)
        self._lent.clear()
        return names
