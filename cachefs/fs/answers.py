"""Small answers from the source, remembered for each caller: rights, attributes, link targets."""

import errno
from collections.abc import Awaitable, Callable, Hashable
from typing import Any, TypeVar, cast

import trio
from cachetools import LRUCache

from cachefs.model import Who
from cachefs.storage.source import GRACE_SECONDS, Source

T = TypeVar("T")

_MOST = 65536
# These say what a file lacks, and are as lasting as what it has.
_LASTING_ERRORS = (errno.ENODATA, errno.EOPNOTSUPP)


class Answers:
    def __init__(self, source: Source, ttl: float, source_timeout: float) -> None:
        self._source, self._ttl = source, ttl
        self._grace = min(GRACE_SECONDS, source_timeout / 2)
        self._known: LRUCache[Hashable, tuple[float, Any]] = LRUCache(_MOST)
        self._void_before = float("-inf")

    def void(self) -> None:
        """Rights may have changed anywhere: those on a folder reach all that is under it."""
        self._void_before = trio.current_time()

    def put(self, who: Who, key: Hashable, asked: float, answer: object = None) -> None:
        self._known[who, key] = asked, answer

    def knows(self, who: Who, key: Hashable) -> bool:
        return (who, key) in self._known

    def is_fresh(self, who: Who, key: Hashable) -> bool:
        known = self._known.get((who, key))
        return known is not None and known[0] > max(
            self._void_before, trio.current_time() - self._ttl
        )

    def drop(self, who: Who, key: Hashable) -> None:
        self._known.pop((who, key), None)

    async def get(self, who: Who, key: Hashable, call: Callable[[], T], about: bytes) -> T:
        """The remembered answer while it is fresh or the source is away; else the source's."""

        async def refresh() -> None:
            asked = trio.current_time()
            try:
                self.put(who, key, asked, await self._source.ask(who, call, about))
            except OSError as error:
                if error.errno not in _LASTING_ERRORS:
                    self.drop(who, key)
                    raise
                self.put(who, key, asked, OSError(*error.args))

        known = self._known.get((who, key))
        if known is None:
            await refresh()
        elif not self.is_fresh(who, key):
            await self.briefly(refresh)
        _, answer = self._known.get((who, key)) or cast("tuple[float, Any]", known)
        if isinstance(answer, OSError):
            raise OSError(*answer.args)
        return cast("T", answer)

    async def briefly(self, ask: Callable[[], Awaitable[object]]) -> bool:
        """Ask, unless the source is or turns out to be away. Returns whether it answered."""
        if not self._source.problem:
            with trio.move_on_after(self._grace):
                await ask()
                return True
        return False
