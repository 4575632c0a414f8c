"""When the daemon is idle, and what it still listens for then: see system/ticks.py.

It must go on looking at the cache disk now and then, since nothing tells it that others fill that.
"""

import select
from collections.abc import Callable

import trio

from cachefs.cache.cache import Cache
from cachefs.errors import CACHE_DISK_FAULTS, UNSUPPORTED, tolerate
from cachefs.native.fast_path import RequestBell
from cachefs.system import mounts, ticks
from cachefs.system.folder_watch import FolderWatch

_LOOK_SECONDS, _QUIET_LOOKS = 2.0, 5
_BETWEEN_TURNS_SECONDS = 0.5


class Idleness:
    """Owns the descriptors on which an idle daemon hears of what cannot wait for its next turn."""

    def __init__(self, cache: Cache, keeper_links: Callable[[], list[int]]) -> None:
        self._disk, self._sharing = cache.records.disk, cache.space.sharing
        self._keeper_links = keeper_links
        self._requests, self._roster = RequestBell(), FolderWatch()

    async def run(self) -> None:
        while True:
            await self._until_quiet()
            with tolerate(CACHE_DISK_FAULTS | UNSUPPORTED):  # then it stays awake
                await self._rest()

    async def _until_quiet(self) -> None:
        looks = 0
        while looks < _QUIET_LOOKS:
            self._requests.arm()
            stirs = ticks.count_stirs()
            await ticks.tick(_LOOK_SECONDS)
            is_quiet = not self._requests.has_rung and stirs == ticks.count_stirs()
            looks = looks + 1 if is_quiet else 0

    async def _rest(self) -> None:
        """Until a request comes, or a chore finds work."""
        stirs = ticks.count_stirs()
        if folder := self._sharing.folder_of_rivals:
            await self._disk.run(lambda: self._roster.follow(folder))
        if stirs != ticks.count_stirs():
            return
        with select.epoll() as news, open(mounts.OWN_TABLE, "rb") as table, ticks.idling():
            news.register(table, select.EPOLLPRI)
            for fd in *self._keeper_links(), *self._roster.descriptors:
                news.register(fd, select.EPOLLIN)
            async with trio.open_nursery() as nursery:
                nursery.start_soon(self._pass_on, news)
                await self._requests.wait()
                nursery.cancel_scope.cancel()

    async def _pass_on(self, news: select.epoll) -> None:
        """A change of the mounts, another cache's wish for room, or a word from a keeper."""
        while True:
            await trio.lowlevel.wait_readable(news)
            self._roster.clear()
            ticks.run_once()
            await trio.sleep(_BETWEEN_TURNS_SECONDS)
            ticks.run_once()  # for what has happened meanwhile
