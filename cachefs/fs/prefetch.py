"""Making files ready that nobody has open: for `cachefs warm`, and the siblings of small files."""

import itertools
import stat
from collections.abc import Callable, Iterable, Iterator

import trio
from cachetools import LRUCache

from cachefs.cache import batch
from cachefs.cache.batch import Batches, Item
from cachefs.cache.entry import Entry
from cachefs.cache.eviction import Claim
from cachefs.cache.space import Space
from cachefs.file.lifecycle import Lifecycle
from cachefs.file.node import Directory, Node
from cachefs.file.open_file import OpenFiles
from cachefs.file.state import State
from cachefs.fs.listing import Listings
from cachefs.fs.nodes import Tree
from cachefs.fs.places import Places
from cachefs.fs.sightings import Sightings
from cachefs.logs import chore
from cachefs.model import CHUNK, Spawn, Who
from cachefs.native.index import Index
from cachefs.source.link import Link

# A job that has opened this many small files of a folder will want the others too.
_OPENS_TO_START = 16
# Each further open that Python has to answer pays for this many, which bounds a wrong guess.
_SIBLINGS_AN_OPEN = 32
_SIBLING_WORKERS = 32
# Python reads most of a package's compiled modules, and at once. A long batch would come too late.
_BYTECODE_FOLDER = b"__pycache__"
_BYTECODE_BATCH = 4
_NAMES_A_TURN = 1024
_NAMES_A_CREDIT = 8  # passing over a name costs far less than loading a file
_MAX_FOLDERS = 16384
_SPARE_ROOM = 4 * CHUNK


class _Streak:
    def __init__(self) -> None:
        self.opens = self.credit = self.left = 0
        self.fetches = False  # the job has had to wait for the source here
        self.names: Iterator[bytes] | None = None


def batches(
    nodes: Iterable[Node], most: int = batch.MAX_FILES, scale: int = 1
) -> Iterator[list[Node]]:
    group: list[Node] = []
    size = 0
    for node in nodes:
        group.append(node)
        size += node.attrs.size
        if len(group) == most * scale or size >= batch.MAX_BYTES * scale:
            yield group
            group, size = [], 0
    if group:
        yield group


class Prefetcher:
    def __init__(
        self,
        tree: Tree,
        places: Places,
        sightings: Sightings,
        listings: Listings,
        files: OpenFiles,
        lifecycle: Lifecycle,
        loader: Batches | None,
        space: Space,
        index: Index,
        link: Link,
        spawn: Spawn,
    ) -> None:
        """Without a `loader` there are no batches, and so no prefetch of siblings."""
        self._tree, self._places, self._sightings = tree, places, sightings
        self._listings, self._files, self._lifecycle = listings, files, lifecycle
        self._loader, self._space, self._index = loader, space, index
        self._link, self._spawn = link, spawn
        self._streaks: LRUCache[Directory, _Streak] = LRUCache(_MAX_FOLDERS)
        self._due: dict[Directory, tuple[_Streak, Who]] = {}
        self._workers = 0

    def fits_a_batch(self, node: Node) -> bool:
        if not self._loader or not self._is_plain(node):
            return False
        attrs = node.attrs
        return stat.S_ISREG(attrs.mode) and 0 < attrs.size <= CHUNK

    async def load_batch(
        self,
        nodes: list[Node],
        who: Who,
        claim: Claim | None,
        prepare: Callable[[Entry], None] = lambda entry: None,
        only_fetch: bool = False,
    ) -> set[Node]:
        """Returns those that are ready now. With no claim, only what is cached is made ready."""
        assert self._loader
        tree, ready = self._tree, set()

        def item(node: Node) -> Item:
            packed, path, moves = node.packed, self._places.path(node), tree.folder_moves

            def is_untouched() -> bool:
                return node.packed is packed and moves == tree.folder_moves and self._is_plain(node)

            def on_ready(entry: Entry) -> None:
                ready.add(node)
                if tree.nodes.get(node.id) is node:
                    self._lifecycle.grant_closed(node, entry)
                    self._sightings.offer(node)

            return Item(path, self._places.key(node), node.attrs, is_untouched, on_ready)

        items = [each for each in map(item, filter(self.fits_a_batch, nodes)) if each.key]
        absent = await (self._loader.find_absent if only_fetch else self._loader.take_stored)(items)
        stored, asked = set(ready), trio.current_time()
        if absent and claim is not None:
            await self._loader.fetch(absent, who, claim, prepare)
        for node in ready - stored:
            self._sightings.note_opened(node, asked)
        return ready

    def note_open(self, folder: Directory, who: Who, fetched: bool) -> None:
        """Python had to answer the open of a small file."""
        if not self._loader or (who and not fetched):  # on a shared mount each open comes here
            return
        if (streak := self._streaks.get(folder)) is None:
            streak = self._streaks[folder] = _Streak()
        streak.opens += 1
        streak.fetches |= fetched
        if streak.opens < _OPENS_TO_START and folder.name != _BYTECODE_FOLDER:
            return
        streak.credit += _SIBLINGS_AN_OPEN * self._scale
        self._due[folder] = streak, who
        self._add_workers(2)

    def dropped(self, node: Node) -> None:
        if isinstance(node, Directory):
            self._streaks.pop(node, None)
            self._due.pop(node, None)

    @property
    def _scale(self) -> int:
        return self._loader.scale if self._loader else 1

    def _add_workers(self, count: int) -> None:
        for _ in range(min(count, _SIBLING_WORKERS - self._workers)):
            self._workers += 1
            self._spawn(self._work)

    def _is_plain(self, node: Node) -> bool:
        named = node.parent is not None and node.state is State.STABLE
        return named and node.id not in self._files.by_node

    async def _work(self) -> None:
        try:
            while self._due and not self._link.problem:
                folder = next(iter(self._due))
                streak, who = self._due.pop(folder)
                with chore("a prefetch"):
                    await self._take_turn(folder, streak, who)
                await trio.lowlevel.checkpoint()
        finally:
            self._workers -= 1

    async def _take_turn(self, folder: Directory, streak: _Streak, who: Who) -> None:
        if streak.names is None:
            streak.names, names = iter(()), list(folder.children)
            try:
                if folder.listed is None:
                    names = (await self._listings.scan(folder, who)).names
            finally:
                streak.names = iter(names)
            streak.left = len(names)

        def candidates(names: Iterator[bytes]) -> Iterator[Node]:
            for name in itertools.islice(names, _NAMES_A_TURN):
                streak.left -= 1
                node = folder.children.get(name)
                if node and self.fits_a_batch(node):
                    if not self._is_granted(node) or self._listings.is_in_doubt(node):
                        yield node

        was_left, is_urgent = streak.left, streak.fetches and folder.name == _BYTECODE_FOLDER
        most, scale = (_BYTECODE_BATCH, 1) if is_urgent else (batch.MAX_FILES, self._scale)
        group = next(batches(candidates(streak.names), most, scale), [])
        streak.credit -= max(len(group), (was_left - streak.left) // _NAMES_A_CREDIT)
        if was_left and not streak.left:
            # What is flushed or evicted later starts a streak of its own.
            self._streaks.pop(folder, None)
        elif streak.left and streak.credit > 0:
            self._due[folder] = streak, who
            self._add_workers(int(is_urgent))
        if group:
            space = self._space
            fetch = streak.fetches and space.free >= _SPARE_ROOM and not space.problem
            if unloaded := [node for node in group if not self._is_granted(node)]:
                await self.load_batch(unloaded, who, Claim.FREE if fetch else None)
            await self._listings.clear_doubts(folder, list(filter(self._is_granted, group)), who)

    def _is_granted(self, node: Node) -> bool:
        return bool(self._index.delegation(node.id).file)
