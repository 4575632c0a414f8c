"""Caches on traces, in virtual time, with the real ledger, reservations, eviction and ring."""

import collections
import contextlib
import functools
import random
from collections.abc import Sequence
from pathlib import Path
from types import SimpleNamespace

import trio

from cachefs.cache.catalog import Catalog
from cachefs.cache.disk import Disk
from cachefs.cache.entry import READY
from cachefs.cache.eviction import Claim, claim_of
from cachefs.cache.evictor import Evictor
from cachefs.cache.quota import Quota
from cachefs.cache.records import Records
from cachefs.cache.replicas import Replicas, owns
from cachefs.cache.roster import Note
from cachefs.cache.sharing import Sharing
from cachefs.cache.space import Space
from cachefs.cache.store import Store
from cachefs.cache.sweep import Sweep
from cachefs.model import Attrs, chunk_count
from cachefs.native.index import UnmountedIndex
from cachefs.peers.hosts import DEFAULT_PORT
from cachefs.peers.ring import Ring, route_of

File = tuple[str, int]  # its absolute path, and its size


def _same_version(one: Attrs, other: Attrs) -> bool:
    return one.version == other.version


class _InstantDisk(Disk):
    async def run(self, call, may_leave=False):
        return call()


class Simulator:
    """One cache. Chunks get room and no bytes, so the cache files stay empty."""

    def __init__(self, folder: Path, capacity: int, group: object = None) -> None:
        self.now, self.pace, self.checks_itself = 1e9, 0.1, True
        index = UnmountedIndex()
        self.records = Records(Store(folder), _InstantDisk(index), index, _same_version)
        self.catalog = Catalog(self.records, lambda: self.now)
        source = SimpleNamespace(path=b"/")
        quota = Quota(self.catalog, self.records, Sweep(self.records), capacity, 0)
        evictor = Evictor(
            self.records, self.catalog.clock, owns=functools.partial(owns, source, group)
        )
        sharing = Sharing(self.records, quota, None, Note(str(folder)))
        self.space = Space(self.catalog, self.records, quota, evictor, sharing)
        self.replicas = Replicas(source, group, self.catalog, self.space)

    def close(self) -> None:
        self.records.ledger.close()
        self.records.store.close()

    def read(self, name: str, size: int) -> int:
        """Read a whole file. Returns the bytes that were hits."""
        self.now += self.pace
        return size - sum(trio.run(self.use, name, size).values())

    def epoch(self, files: Sequence[File]) -> float:
        return sum(self.read(*file) for file in files) / sum(size for _, size in files)

    async def use(self, name: str, size: int, for_peer: Sequence[int] = ()) -> dict[int, int]:
        """Read a file, or the chunks that a peer wants. Returns the lengths of those missed."""
        path, attrs = name.encode(), Attrs(1, size, *[0] * 10)
        entry, history = await self.catalog.load([path], attrs)
        if entry:
            self.catalog.note_use(entry, not for_peer)
        else:
            entry = self.catalog.create(path, attrs, history)
        claim = Claim.MODEST if for_peer else claim_of(entry, self.space.quota.limit, 1, 0)
        wanted = for_peer or range(chunk_count(size))
        missed = {index: entry.length(index) for index in wanted if not entry.is_ready(index)}
        for index in missed:
            if await self.replicas.reserve(entry, index, claim):
                entry.set(index, READY)
        if self.checks_itself:
            self.space.check_invariants()
        self.catalog.close(entry)
        return missed


def node_names(count: int) -> list[str]:
    return [f"gpu{number:03}:{DEFAULT_PORT}" for number in range(count)]


class Group(contextlib.ExitStack):
    """Nodes that are all up. Without `shares`, each is on its own."""

    def __init__(self, folder: Path, count: int, capacity: int, shares: bool = True) -> None:
        super().__init__()
        self._ring, self._now = Ring(node_names(count)) if shares else None, 1e9
        self.nodes = [self._node(folder, number, capacity) for number in range(count)]
        self.served = [0] * count
        self.asked: list[set[int]] = [set() for _ in range(count)]

    def epoch(self, files: Sequence[File], seed: int) -> float:
        """Deal the files out anew. Returns the share of their bytes that the NAS sent."""

        async def run() -> int:
            order = enumerate(random.Random(seed).sample(files, len(files)))
            return sum([await self._read(turn % len(self.nodes), *file) for turn, file in order])

        return trio.run(run) / sum(size for _, size in files)

    def _node(self, folder: Path, number: int, capacity: int) -> Simulator:
        view = self._ring and SimpleNamespace(
            owns=lambda path, index: self._owner(number, path, index) == number,
            is_remote=lambda path, index: self._owner(number, path, index) != number,
        )
        node = Simulator(folder / str(number), capacity, view)
        node.checks_itself = False
        self.callback(node.close)
        return node

    def _owner(self, reader: int, path: bytes, index: int) -> int:
        return self._ring.owner(route_of(path, index)) if self._ring else reader

    async def _read(self, reader: int, name: str, size: int) -> int:
        self._now += 0.1 / len(self.nodes)
        self.nodes[reader].now = self._now
        missed, by_owner = await self.nodes[reader].use(name, size), collections.defaultdict(list)
        for index in missed:
            by_owner[self._owner(reader, name[1:].encode(), index)].append(index)
        from_nas = sum(missed[index] for index in by_owner.pop(reader, ()))
        for owner, chunks in by_owner.items():
            self.nodes[owner].now = self._now
            from_nas += sum((await self.nodes[owner].use(name, size, chunks)).values())
            self.served[owner] += sum(missed[index] for index in chunks)
            self.asked[reader].add(owner)
        return from_nas
