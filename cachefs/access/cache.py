"""Small answers from the source, remembered for each caller: rights, xattrs and link targets."""

import errno
from collections.abc import Awaitable, Callable, Hashable
from typing import Any, TypeVar, cast

import trio
from cachetools import LRUCache

from cachefs.inodes.inodes import Inodes
from cachefs.inodes.node import Directory, Name
from cachefs.model import NEVER, Who
from cachefs.source.link import Link

T = TypeVar("T")

_MOST = 65536
# These say what a file lacks, and are as lasting as what it has.
_LASTING_ERRORS = (errno.ENODATA, errno.EOPNOTSUPP)


class AccessCache:
    """Owns those answers, and when each was asked for. `Expiry` says how long they hold.

    On a mount of one user, whatever is cached was shown to that user, so no lookup is noted.
    """

    def __init__(self, inodes: Inodes, link: Link, shared: bool) -> None:
        self._table, self._expiry = inodes.table, inodes.expiry
        self._link, self._shared = link, shared
        self._known: LRUCache[Hashable, tuple[float, Any]] = LRUCache(_MOST)

    def knows(self, who: Who, key: Hashable) -> bool:
        return (who, key) in self._known

    def asked(self, who: Who, key: Hashable) -> float:
        return self._known.get((who, key), (NEVER,))[0]

    async def get(
        self, who: Who, key: Hashable, ask: Callable[[], Awaitable[T]], lasts: bool = False
    ) -> T:
        """The remembered answer while it is fresh or the source is away; else the source's.

        One that `lasts` outlives the TTL. A user's own tells their rights, and never does.
        """

        async def refresh() -> None:
            asked = trio.current_time()
            try:
                self._known[who, key] = asked, await ask()
            except OSError as error:
                if error.errno not in _LASTING_ERRORS:
                    self._known.pop((who, key), None)
                    raise
                self._known[who, key] = asked, OSError(*error.args)

        known = self._known.get((who, key))
        if known is None or (who and not self._is_fresh(who, key)):
            await refresh()
        elif not (self._expiry.right_end(known[0]) > NEVER if lasts else self._is_fresh(who, key)):
            await self._link.unless_away(refresh)
        _, answer = self._known.get((who, key)) or cast("tuple[float, Any]", known)
        if isinstance(answer, OSError):
            raise OSError(*answer.args)
        return cast("T", answer)

    def note_lookup(self, at: Name, who: Who, asked: float) -> None:
        """The source has shown this caller the name."""
        if self._shared:
            self._known[who, self._lookup(at)] = asked, None

    def note_refused_lookup(self, at: Name, who: Who) -> None:
        self._known.pop((who, self._lookup(at)), None)

    def looked_up_at(self, at: Name, who: Who) -> float:
        return self.asked(who, self._lookup(at))

    def may_look_up(self, at: Name, who: Who) -> bool:
        return not self._shared or self._is_fresh(who, self._lookup(at))

    def note_search(self, folder: Directory, who: Who, asked: float) -> None:
        """The source has told this caller that the folder lacks some name."""
        self._known[who, self._search(folder)] = asked, None

    def may_search(self, folder: Directory, who: Who) -> bool:
        return self._is_fresh(who, self._search(folder))

    def _is_fresh(self, who: Who, key: Hashable) -> bool:
        return self._expiry.right_holds(self.asked(who, key))

    def _lookup(self, at: Name) -> Hashable:
        return "lookup", self._table.path(*at)

    def _search(self, folder: Directory) -> Hashable:
        return "search", self._table.path(folder), folder.id
