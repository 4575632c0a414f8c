"""Making small files ready that nobody has open: for `cachefs warm`, and after a remount."""

import contextlib
import itertools
from collections.abc import Iterable, Iterator
from weakref import WeakKeyDictionary

import trio

from cachefs.cache.disk import DiskHung
from cachefs.cache.entry import Entry
from cachefs.cache.eviction import Claim
from cachefs.file.files import Files
from cachefs.inodes.node import Directory, Node
from cachefs.logs import chore
from cachefs.model import Spawn, Who
from cachefs.namespace.namespace import Namespace
from cachefs.transfer.small_files import Pace, Prepare, SmallFiles

MAX_FILES = 16
MAX_BYTES = 1 << 20
# A job that has opened this many stored files of a folder will want the others too.
_OPENS_TO_START = 16
_NAMES_AN_OPEN = 64  # pay for a listing
# Each further open that Python has to answer pays for this many, which bounds a wrong guess.
_SIBLINGS_AN_OPEN = 32
_SIBLING_WORKERS = 32
# Checking stored files is mostly Python's work. More at once would only keep the job waiting.
_CHECKS_AT_ONCE = 4
# Python reads most of a package's compiled modules, and at once.
BYTECODE_FOLDER = b"__pycache__"
_NAMES_A_TURN = 1024
_NAMES_A_CREDIT = 8  # passing over a name costs far less than loading a file


class _Demand:
    def __init__(self) -> None:
        self.opens = self.credit = self.left = 0
        self.names: Iterator[bytes] | None = None


def batches(nodes: Iterable[Node]) -> Iterator[list[Node]]:
    group: list[Node] = []
    size = 0
    for node in nodes:
        group.append(node)
        size += node.attrs.size
        if len(group) == MAX_FILES or size >= MAX_BYTES:
            yield group
            group, size = [], 0
    if group:
        yield group


class Prefetcher:
    """Owns how eagerly each folder's stored files are being opened, and the workers that follow."""

    def __init__(self, files: Files, namespace: Namespace, small: SmallFiles, spawn: Spawn) -> None:
        self._files, self._inodes, self._table = files, files.inodes, files.inodes.table
        self._dentries, self._scanner = namespace.dentries, namespace.scanner
        self._refresher = namespace.refresher
        self._small, self._index, self._paths = small, files.cache.index, files.cache.records.paths
        self._link, self._spawn = files.source.link, spawn
        self._checks = trio.CapacityLimiter(_CHECKS_AT_ONCE)
        self._demands = WeakKeyDictionary[Directory, _Demand]()
        self._due: dict[Directory, _Demand] = {}
        self._workers = 0

    def fits_a_batch(self, node: Node) -> bool:
        return self._small.takes(node)

    async def load_batch(
        self,
        nodes: list[Node],
        who: Who,
        claim: Claim | None,
        prepare: Prepare | None = None,
        only_fetch: bool = False,
        pace: Pace = Pace(),  # noqa: B008
    ) -> set[Node]:
        """Returns those that are ready now. With no claim, only what is cached is made ready.

        `prepare` sees each new entry before it asks for room.
        """
        absent, ready = await self.find_stored(nodes, only_fetch)
        if absent and claim is not None and not self._link.problem:
            ready |= await self._small.load(absent, who, claim, prepare, pace)
        return ready

    async def find_stored(
        self, nodes: list[Node], only_looks: bool, checks_all: bool = False
    ) -> tuple[dict[Node, bytes], set[Node]]:
        """The keys of those that are coming or not cached, and those that it has made ready."""
        small, absent, ready = self._small, dict[Node, bytes](), set[Node]()
        unsure: dict[bytes, Node] = {}
        for node in filter(small.takes, nodes):
            keys = self._inodes.paths.keys(node)
            if keys and (small.is_coming(node) or not any(map(self._paths.may_hold, keys))):
                absent[node] = keys[0]
            else:
                unsure |= dict.fromkeys(keys, node)
        if not unsure:
            return absent, ready
        versions = {key: node.attrs for key, node in unsure.items()}

        def on_ready(key: bytes, entry: Entry) -> None:
            node = unsure[key]
            is_same = node.attrs.version == versions[key].version and small.is_plain(node)
            if is_same and not small.is_coming(node) and key in self._inodes.paths.keys(node):
                ready.add(node)
                if self._table.nodes.get(node.id) is node:
                    self._files.delegator.for_closed(node, entry)
                    self._dentries.offer(node)

        with contextlib.suppress(DiskHung):
            if only_looks:
                lacking = await small.intake.find_absent(list(unsure))
            else:
                async with self._checks:
                    plain = {k: v for k, v in versions.items() if small.is_plain(unsure[k])}
                    lacking = await small.intake.take_stored(plain, on_ready, checks_all)
            held = {node for key, node in unsure.items() if key not in lacking}
            absent |= {node: key for key, node in unsure.items() if node not in held}
        # A file may have been renamed meanwhile.
        absent = {node: key for node, key in absent.items() if key in self._inodes.paths.keys(node)}
        return absent, ready

    def note_stored_open(self, folder: Directory) -> None:
        """Python had to answer the open of a small file that was cached, on one user's mount."""
        if (demand := self._demands.get(folder)) is None:
            demand = self._demands[folder] = _Demand()
        demand.opens += 1
        least = max(_OPENS_TO_START, self._scanner.length(folder) // _NAMES_AN_OPEN)
        if demand.opens < least and folder.name != BYTECODE_FOLDER:
            return
        demand.credit += _SIBLINGS_AN_OPEN
        self._due[folder] = demand
        for _ in range(min(2, _SIBLING_WORKERS - self._workers)):
            self._workers += 1
            self._spawn(self._work)

    async def _work(self) -> None:
        try:
            while self._due and not self._link.problem:
                folder = next(iter(self._due))
                with chore("a prefetch"):
                    await self._take_turn(folder, self._due.pop(folder))
                await trio.lowlevel.checkpoint()
        finally:
            self._workers -= 1

    async def _take_turn(self, folder: Directory, demand: _Demand) -> None:
        if demand.names is None:
            demand.names, names = iter(()), list(folder.children)
            try:
                if folder.listed is None:
                    await self._scanner.scan(folder, None, is_optional=True)
                    names = list(folder.children)
            finally:
                demand.names = iter(names)
            demand.left = len(names)

        expiry = self._inodes.expiry
        vouches = not self._refresher.is_near or expiry.covers(folder)

        def candidates(names: Iterator[bytes]) -> Iterator[Node]:
            for name in itertools.islice(names, _NAMES_A_TURN):
                demand.left -= 1
                node = folder.children.get(name)
                if node and self.fits_a_batch(node):
                    if not self._is_delegated(node) or (vouches and not expiry.is_vouched(node)):
                        yield node

        was_left = demand.left
        group = next(batches(candidates(demand.names)), [])
        demand.credit -= max(len(group), (was_left - demand.left) // _NAMES_A_CREDIT)
        if was_left and not demand.left:
            # What is flushed or evicted later starts anew.
            self._demands.pop(folder, None)
        elif demand.left and demand.credit > 0:
            self._due[folder] = demand
        if group:
            if unloaded := [node for node in group if not self._is_delegated(node)]:
                await self.find_stored(unloaded, only_looks=False)
            if vouches:
                ready = list(filter(self._is_delegated, group))
                await self._scanner.clear_doubts(folder, ready, None)

    def _is_delegated(self, node: Node) -> bool:
        return bool(self._index.delegation(node.id).file)
