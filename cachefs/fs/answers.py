"""Small answers from the source, remembered for each caller: rights, attributes, link targets."""

import errno
from collections.abc import Awaitable, Callable, Hashable
from typing import Any, TypeVar, cast

import trio
from cachetools import LRUCache

from cachefs.model import NEVER, Who
from cachefs.source.link import Link

T = TypeVar("T")

_MOST = 65536
# These say what a file lacks, and are as lasting as what it has.
_LASTING_ERRORS = (errno.ENODATA, errno.EOPNOTSUPP)


class Answers:
    def __init__(self, link: Link, ttl: float) -> None:
        self._link, self._ttl = link, ttl
        self._known: LRUCache[Hashable, tuple[float, Any]] = LRUCache(_MOST)
        self._void_before = NEVER
        self.on_void: Callable[[], None] = lambda: None

    def void(self) -> None:
        """Rights may have changed anywhere: those on a folder reach all that is under it."""
        self._void_before = trio.current_time()
        self.on_void()

    def put(self, who: Who, key: Hashable, asked: float, answer: object = None) -> None:
        self._known[who, key] = asked, answer

    def knows(self, who: Who, key: Hashable) -> bool:
        return (who, key) in self._known

    def asked(self, who: Who, key: Hashable) -> float:
        return self._known.get((who, key), (NEVER,))[0]

    def is_fresh(self, who: Who, key: Hashable) -> bool:
        known = self._known.get((who, key))
        return known is not None and known[0] > max(
            self._void_before, trio.current_time() - self._ttl
        )

    def drop(self, who: Who, key: Hashable) -> None:
        self._known.pop((who, key), None)

    async def get(
        self, who: Who, key: Hashable, ask: Callable[[], Awaitable[T]], lasts: bool = False
    ) -> T:
        """The remembered answer while it is fresh or the source is away; else the source's.

        One that `lasts` outlives the TTL. A user's own tells their rights, and never does.
        """

        async def refresh() -> None:
            asked = trio.current_time()
            try:
                self.put(who, key, asked, await ask())
            except OSError as error:
                if error.errno not in _LASTING_ERRORS:
                    self.drop(who, key)
                    raise
                self.put(who, key, asked, OSError(*error.args))

        known = self._known.get((who, key))
        if known is None or (who and not self.is_fresh(who, key)):
            await refresh()
        elif not (known[0] > self._void_before if lasts else self.is_fresh(who, key)):
            await self._link.unless_away(refresh)
        _, answer = self._known.get((who, key)) or cast("tuple[float, Any]", known)
        if isinstance(answer, OSError):
            raise OSError(*answer.args)
        return cast("T", answer)
