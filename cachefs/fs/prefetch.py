"""Making files ready that nobody has open: for `cachefs warm`, and the siblings of small files."""

import contextlib
import functools
import itertools
import stat
from collections.abc import Awaitable, Callable, Iterable, Iterator

import trio
from cachetools import LRUCache

from cachefs.cache import batch
from cachefs.cache.batch import Batch, Item, WholeFiles
from cachefs.cache.entry import Entry
from cachefs.cache.eviction import Claim
from cachefs.cache.leases import MAY_OPEN
from cachefs.fs.listing import Listings
from cachefs.fs.metadata import Metadata
from cachefs.fs.nodes import LIVE, VIRTUAL, Directory, Node
from cachefs.fs.open_files import OpenFile
from cachefs.model import CHUNK, PASSTHROUGH_MIN_SIZE, Who

_CHUNKS_A_FILE = 4
# A job that has opened this many small files of a folder will want the others too.
_OPENS_TO_START = 16
# Each further open that Python has to answer pays for this many, which bounds a wrong guess.
_SIBLINGS_AN_OPEN = 32
_SIBLING_WORKERS = 32
_NAMES_A_TURN = 1024
_NAMES_A_CREDIT = 8  # passing over a name costs far less than loading a file
_MAX_FOLDERS = 16384
_SPARE_ROOM = 4 * CHUNK


class _Streak:
    def __init__(self) -> None:
        self.opens = self.credit = self.left = 0
        self.fetches = False  # the job has had to wait for the source here
        self.names: Iterator[bytes] | None = None


def batches(nodes: Iterable[Node]) -> Iterator[list[Node]]:
    group: list[Node] = []
    size = 0
    for node in nodes:
        group.append(node)
        size += node.attrs.size
        if len(group) == batch.MAX_FILES or size >= batch.MAX_BYTES:
            yield group
            group, size = [], 0
    if group:
        yield group


class Prefetcher:
    def __init__(
        self, metadata: Metadata, listings: Listings, whole_files: WholeFiles | None
    ) -> None:
        """Without `whole_files` there are no batches, and so no prefetch of siblings."""
        self._metadata, self._listings, self._whole_files = metadata, listings, whole_files
        self._files, self._context = metadata.files, metadata.context
        self._leases = metadata.context.catalog.leases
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

    def fits_a_batch(self, node: Node) -> bool:
        if not self._whole_files or not self._is_plain(node):
            return False
        attrs = node.attrs
        return stat.S_ISREG(attrs.mode) and 0 < attrs.size <= CHUNK

    async def load_batch(
        self,
        nodes: list[Node],
        who: Who,
        claim: Claim | None,
        prepare: Callable[[Entry], None] = lambda entry: None,
    ) -> set[Node]:
        """Returns those that are ready now. With no claim, only what is cached is made ready."""
        assert self._whole_files
        tree, ready = self._metadata.tree, set()

        def item(node: Node) -> Item:
            packed, path, attrs, moves = node.packed, tree.path(node), node.attrs, tree.folder_moves

            def is_untouched() -> bool:
                return node.packed is packed and moves == tree.folder_moves and self._is_plain(node)

            def on_ready(file: int) -> None:
                ready.add(node)
                # A larger file may be passed through, which takes an ordinary open to decide.
                if self._files.native_opens and attrs.size < PASSTHROUGH_MIN_SIZE:
                    if not node.flags and not self._leases.state(node.id).opens:
                        self._leases.grant(node.id, file, packed, MAY_OPEN, None)
                        self._metadata.offer(node)

            return Item(path, self._context.key(path), attrs, is_untouched, on_ready)

        loading = Batch(self._context, self._whole_files, who, claim or Claim.FREE, prepare)
        await loading.load([item(n) for n in nodes if self.fits_a_batch(n)], claim is not None)
        return ready

    def note_open(self, folder: Directory, who: Who, fetched: bool) -> None:
        """Python had to answer the open of a small file."""
        if not self._whole_files or not (fetched or self._files.native_opens):
            return
        if (streak := self._streaks.get(folder)) is None:
            streak = self._streaks[folder] = _Streak()
        streak.opens += 1
        streak.fetches |= fetched
        if streak.opens < _OPENS_TO_START:
            return
        streak.credit += _SIBLINGS_AN_OPEN
        self._due[folder] = streak, who
        for _ in range(min(2, _SIBLING_WORKERS - self._workers)):
            self._workers += 1
            self._context.nursery.start_soon(self._work)

    def dropped(self, node: Node) -> None:
        if isinstance(node, Directory):
            self._streaks.pop(node, None)
            self._due.pop(node, None)

    def _is_plain(self, node: Node) -> bool:
        named = node.parent is not None and not node.flags & (LIVE | VIRTUAL)
        return named and node.id not in self._files.by_node

    async def _work(self) -> None:
        try:
            while self._due and not self._context.source.problem:
                folder = next(iter(self._due))
                streak, who = self._due.pop(folder)
                with contextlib.suppress(OSError):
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
                if node and self.fits_a_batch(node) and not self._leases.state(node.id).file:
                    yield node

        was_left = streak.left
        group = next(batches(candidates(streak.names)), [])
        streak.credit -= max(len(group), (was_left - streak.left) // _NAMES_A_CREDIT)
        if was_left and not streak.left:
            # What is flushed or evicted later starts a streak of its own.
            self._streaks.pop(folder, None)
        elif streak.left and streak.credit > 0:
            self._due[folder] = streak, who
        if group:
            space = self._context.space
            fetch = streak.fetches and space.free >= _SPARE_ROOM and not space.problem
            await self.load_batch(group, who, Claim.FREE if fetch else None)
