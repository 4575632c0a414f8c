"""Fetching files that nobody has open: for `cachefs warm`, and the siblings of small files."""

import contextlib
import functools
import stat
from collections.abc import Awaitable, Callable, Iterator

import trio
from cachetools import LRUCache

from cachefs.cache.eviction import Claim
from cachefs.fs.listing import Listings
from cachefs.fs.metadata import Metadata
from cachefs.fs.nodes import LIVE, RETIRED, VIRTUAL, Directory, Node
from cachefs.fs.open_files import OpenFile
from cachefs.model import CHUNK, Who

_CHUNKS_A_FILE = 4
# A job that has opened this many cold small files of a folder will want the others too.
_MISSES_TO_START = 32
# Each further miss pays for this many siblings, which bounds what a wrong guess costs.
_SIBLINGS_A_MISS = 8
_SIBLING_WORKERS = 16
_MAX_FOLDERS = 4096
_SPARE_ROOM = 4 * CHUNK


class _Streak:
    def __init__(self) -> None:
        self.misses = self.credit = 0
        self.names: Iterator[bytes] | None = None


class Prefetcher:
    def __init__(self, metadata: Metadata, listings: Listings) -> None:
        self._metadata, self._listings = metadata, listings
        self._files, self._context = metadata.files, metadata.context
        self._streaks: LRUCache[Directory, _Streak] = LRUCache(_MAX_FOLDERS)
        self._due: dict[Directory, tuple[_Streak, Who]] = {}
        self._workers = 0

    async def load(
        self,
        file: OpenFile,
        claim: Claim,
        around: Callable[[Callable[[], Awaitable[bool]]], Awaitable[bool]] | None = None,
    ) -> None:
        """Make all of a file ready, as far as there is room. `around` wraps each chunk's turn."""
        content, position = file.content, 0

        async def work() -> None:
            nonlocal position
            while (entry := content.current_entry()) and (
                index := entry.next_unready(position)
            ) is not None:
                position = index + 1
                load = functools.partial(file.reading.load_chunk, index, claim)
                if not await (around(load) if around else load()):
                    position = len(entry.states)

        if content.attrs.size <= CHUNK:
            return await work()
        errors: list[OSError] = []

        async def guarded() -> None:
            try:
                await work()
            except OSError as error:
                errors.append(error)

        async with trio.open_nursery() as nursery:
            for _ in range(_CHUNKS_A_FILE):
                nursery.start_soon(guarded)
        if errors:
            raise errors.pop()

    def note_miss(self, folder: Directory, who: Who) -> None:
        if (streak := self._streaks.get(folder)) is None:
            streak = self._streaks[folder] = _Streak()
        streak.misses += 1
        if streak.misses < _MISSES_TO_START or self._context.space.free < _SPARE_ROOM:
            return
        streak.credit += _SIBLINGS_A_MISS
        self._due[folder] = streak, who
        if self._workers < _SIBLING_WORKERS:
            self._workers += 1
            self._context.nursery.start_soon(self._work)

    def dropped(self, node: Node) -> None:
        if isinstance(node, Directory):
            self._streaks.pop(node, None)
            self._due.pop(node, None)

    async def _work(self) -> None:
        try:
            while self._due and self._context.space.free >= _SPARE_ROOM:
                folder = next(iter(self._due))
                streak, who = self._due.pop(folder)
                with contextlib.suppress(OSError):
                    await self._take_turn(folder, streak, who)
        finally:
            self._workers -= 1

    async def _take_turn(self, folder: Directory, streak: _Streak, who: Who) -> None:
        if streak.names is None:
            streak.names = iter(())
            names = list(folder.children)
            if folder.listed is None:
                names = (await self._listings.scan(folder, who)).names
            streak.names = iter(names)
        for name in streak.names:
            if (node := folder.children.get(name)) and self._is_wanted(node):
                streak.credit -= 1
                if streak.credit > 0:
                    self._due[folder] = streak, who
                with self._files.using(node) as file:
                    if not file.content.entry:
                        file.content.who = who
                        await file.content.open_reader(fetch=Claim.FREE)
                        return
                await trio.lowlevel.checkpoint()
                return

    def _is_wanted(self, node: Node) -> bool:
        if node.flags & (LIVE | RETIRED | VIRTUAL) or node.id in self._files.by_node:
            return False
        attrs = node.attrs
        if not stat.S_ISREG(attrs.mode) or attrs.size > CHUNK:
            return False
        return not self._context.catalog.leases.state(node.id).file
