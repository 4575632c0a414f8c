"""Making files ready that nobody has open: for `cachefs warm`, and the siblings of small files."""

import itertools
import stat
from collections.abc import Callable, Iterable, Iterator
from weakref import WeakKeyDictionary

import trio

from cachefs.cache.cache import Cache
from cachefs.cache.entry import Entry
from cachefs.cache.eviction import Claim
from cachefs.file.files import Files
from cachefs.inodes.node import Directory, Node
from cachefs.inodes.states import State
from cachefs.logs import chore
from cachefs.model import CHUNK, Spawn, Who
from cachefs.namespace.namespace import Namespace
from cachefs.source.link import Link
from cachefs.transfer import batch
from cachefs.transfer.batch import Batches, Item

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
_SPARE_ROOM = 4 * CHUNK


class _Demand:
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
    """Owns how eagerly each folder's small files are being opened, and the workers that follow."""

    def __init__(
        self,
        files: Files,
        namespace: Namespace,
        loader: Batches | None,
        cache: Cache,
        link: Link,
        spawn: Spawn,
    ) -> None:
        """Without a `loader` there are no batches, and so no prefetch of siblings."""
        self._files, self._inodes = files, files.inodes
        self._dentries, self._scanner = namespace.dentries, namespace.scanner
        self._loader, self._space, self._index = loader, cache.space, cache.index
        self._link, self._spawn = link, spawn
        self._demands = WeakKeyDictionary[Directory, _Demand]()
        self._due: dict[Directory, tuple[_Demand, Who]] = {}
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
        table, ready = self._inodes.table, set()

        def item(node: Node) -> Item:
            packed, path, moves = node.packed, table.path(node), table.folder_moves

            def is_untouched() -> bool:
                return (
                    node.packed == packed and moves == table.folder_moves and self._is_plain(node)
                )

            def on_ready(entry: Entry) -> None:
                ready.add(node)
                if table.nodes.get(node.id) is node:
                    self._files.delegator.for_closed(node, entry)
                    self._dentries.offer(node)

            return Item(path, self._inodes.paths.key(node), node.attrs, is_untouched, on_ready)

        items = [each for each in map(item, filter(self.fits_a_batch, nodes)) if each.key]
        absent = await (self._loader.find_absent if only_fetch else self._loader.take_stored)(items)
        stored, asked = set(ready), trio.current_time()
        if absent and claim is not None:
            await self._loader.fetch(absent, who, claim, prepare)
        for node in ready - stored:
            self._dentries.note_opened(node, asked)
        return ready

    def note_open(self, folder: Directory, who: Who, fetched: bool) -> None:
        """Python had to answer the open of a small file."""
        if not self._loader or (who and not fetched):  # on a shared mount each open comes here
            return
        if (demand := self._demands.get(folder)) is None:
            demand = self._demands[folder] = _Demand()
        demand.opens += 1
        demand.fetches |= fetched
        if demand.opens < _OPENS_TO_START and folder.name != _BYTECODE_FOLDER:
            return
        demand.credit += _SIBLINGS_AN_OPEN * self._scale
        self._due[folder] = demand, who
        self._add_workers(2)

    @property
    def _scale(self) -> int:
        return self._loader.scale if self._loader else 1

    def _add_workers(self, count: int) -> None:
        for _ in range(min(count, _SIBLING_WORKERS - self._workers)):
            self._workers += 1
            self._spawn(self._work)

    def _is_plain(self, node: Node) -> bool:
        named = node.parent is not None and node.state is State.STABLE
        return named and not self._files.get(node)

    async def _work(self) -> None:
        try:
            while self._due and not self._link.problem:
                folder = next(iter(self._due))
                demand, who = self._due.pop(folder)
                with chore("a prefetch"):
                    await self._take_turn(folder, demand, who)
                await trio.lowlevel.checkpoint()
        finally:
            self._workers -= 1

    async def _take_turn(self, folder: Directory, demand: _Demand, who: Who) -> None:
        if demand.names is None:
            demand.names, names = iter(()), list(folder.children)
            try:
                if folder.listed is None:
                    names = (await self._scanner.scan(folder, who)).names
            finally:
                demand.names = iter(names)
            demand.left = len(names)

        def candidates(names: Iterator[bytes]) -> Iterator[Node]:
            for name in itertools.islice(names, _NAMES_A_TURN):
                demand.left -= 1
                node = folder.children.get(name)
                if node and self.fits_a_batch(node):
                    if not self._is_delegated(node) or not self._inodes.expiry.is_vouched(node):
                        yield node

        was_left, is_urgent = demand.left, demand.fetches and folder.name == _BYTECODE_FOLDER
        most, scale = (_BYTECODE_BATCH, 1) if is_urgent else (batch.MAX_FILES, self._scale)
        group = next(batches(candidates(demand.names), most, scale), [])
        demand.credit -= max(len(group), (was_left - demand.left) // _NAMES_A_CREDIT)
        if was_left and not demand.left:
            # What is flushed or evicted later starts anew.
            self._demands.pop(folder, None)
        elif demand.left and demand.credit > 0:
            self._due[folder] = demand, who
            self._add_workers(int(is_urgent))
        if group:
            space = self._space
            fetch = demand.fetches and space.quota.free >= _SPARE_ROOM and not space.problem
            if unloaded := [node for node in group if not self._is_delegated(node)]:
                await self.load_batch(unloaded, who, Claim.FREE if fetch else None)
            await self._scanner.clear_doubts(folder, list(filter(self._is_delegated, group)), who)

    def _is_delegated(self, node: Node) -> bool:
        return bool(self._index.delegation(node.id).file)
