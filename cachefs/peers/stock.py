"""Finding the bytes that a peer wants, in this node's cache or through it."""

import contextlib
import errno
import functools
import os
import stat
from collections.abc import AsyncIterator, Sequence
from typing import NamedTuple

import trio

from cachefs.cache.entry import READY, WRITTEN, Entry, hash_of, only_hash, stored_attrs
from cachefs.cache.eviction import Claim
from cachefs.cache.store import file_name
from cachefs.errors import CACHE_DISK_FAULTS, tolerate
from cachefs.file.open_file import OpenFile
from cachefs.inodes.node import Node
from cachefs.inodes.states import State
from cachefs.model import USE_GAP_SECONDS, Caller, Who
from cachefs.peers.optional import attempt
from cachefs.peers.single_flight import SingleFlight
from cachefs.peers.wire import SourceLoad, Want
from cachefs.vfs.vfs import Vfs

_IS_READY = bytes([READY])
_LOADS = 3
_FETCHES = 24
# How many go on while the source is what this node's own jobs wait for.
_FETCHES_BESIDE_JOBS = 2
_CONGESTED_SECONDS = 0.25
_JOBS_WAITED_SECONDS = 1.0
# A batch reads its files one after the other, and somebody waits for these.
_FILES_A_FETCH = 4
# A file stays in use until nginx has opened it, and for the peer's next question. From then on
# nginx's descriptor keeps it from eviction, as a mapping would.
_LINGER_SECONDS = 0.2


class Found(NamedTuple):
    digest: int
    data: bytes = b""
    cache_file: str | None = None  # instead of the data


class Stock:
    """Owns the fetches that this node makes for its peers, and the files held for nginx."""

    def __init__(self, vfs: Vfs, flights: SingleFlight, is_rationed: bool) -> None:
        self._vfs, self._table, self._link = vfs, vfs.inodes.table, vfs.source.link
        self._records, self._catalog = vfs.cache.records, vfs.cache.catalog
        self._flights, self._is_rationed = flights, is_rationed
        self._fetches = trio.Semaphore(_FETCHES)
        self._fetches_beside_jobs = trio.Semaphore(_FETCHES_BESIDE_JOBS)
        self._lingering: dict[OpenFile, float] = {}

    @property
    def load(self) -> SourceLoad:
        return SourceLoad(self._link.fetch_seconds, self._link.pace)

    def tick(self) -> None:
        self._flights.recent.expire()
        for file, used in list(self._lingering.items()):
            if trio.current_time() - used > _LINGER_SECONDS:
                del self._lingering[file]
                file.release()

    async def small_files(
        self, who: Who, wants: Sequence[Want], only_stored: bool
    ) -> list[Found | None]:
        allowed = [want for want in wants if await self._may_have(who, want)]
        found = {want: Found(hash_of(data), data) for want, data in self._recent(allowed)}
        found |= await self._stored([want for want in allowed if want not in found])
        if not only_stored and (missing := [want for want in allowed if want not in found]):
            async with trio.open_nursery() as nursery:
                for start in range(0, len(missing), _FILES_A_FETCH):
                    some = missing[start : start + _FILES_A_FETCH]
                    nursery.start_soon(self._fetch_small, who, some, found)
        return [found.get(want) for want in wants]

    async def parts(self, who: Who, run: Sequence[Want], by_name: bool) -> list[Found | None]:
        """With `by_name`, whole chunks are left for nginx to send, if one cache file has all."""
        found: dict[Want, Found] = {}

        async def find(file: OpenFile, want: Want, by_name: bool) -> None:
            with attempt(want.path):
                if part := await self._part_of(file, who, want, by_name):
                    found[want] = part

        with attempt(run[0].path):
            if await self._may_have(who, run[0]) and (node := await self._node_of(who, run[0])):
                with self._vfs.files.holding(node) as file:
                    await file.copy.load()
                    async with trio.open_nursery() as nursery:
                        for want in run:
                            is_named = by_name and want.is_whole_chunk
                            if is_named and file.cached and file.cached.is_ready(want.chunk):
                                await find(file, want, True)  # which waits for nothing
                            else:
                                nursery.start_soon(find, file, want, is_named)
                    if len(found) < len(run) or len({f.cache_file for f in found.values()}) > 1:
                        for want in [want for want, part in found.items() if part.cache_file]:
                            del found[want]
                            await find(file, want, False)
        return [found.get(want) for want in run]

    async def _may_have(self, who: Who, want: Want) -> bool:
        """The asker has opened it as this user. With no inode number that may have been another
        file: users can choose a name and stamps.
        """
        if not who or want.ino:
            return True
        with attempt(want.path):
            if node := await self._node_of(who, want):
                with self._table.holding(node):
                    await self._vfs.access.permissions.check_open(node, os.O_RDONLY, Caller(who))
                return True
        return False

    def _recent(self, wants: Sequence[Want]) -> list[tuple[Want, bytes]]:
        return [(want, data) for want in wants if (data := self._flights.recent.get(want))]

    async def _stored(self, wants: Sequence[Want]) -> dict[Want, Found]:
        """A row names its version, so the source is not asked. If the file is evicted or written
        meanwhile, the bytes fail the row's hash.
        """
        records, now = self._records, self._catalog.clock()
        keys = {self._vfs.inodes.paths.key_of(want.path): want for want in wants}

        def find() -> list[tuple[Want, int, int]]:
            """With their cache files and hashes."""
            stored = []
            for key, row in records.ledger.by_paths(list(keys)).items():
                want, attrs, digest = keys[key], stored_attrs(row), only_hash(row)
                is_checked = row.checked_by == records.run and row.chunks[:1] == _IS_READY
                if is_checked and digest is not None and attrs and want.is_of(attrs):
                    stored.append((want, row.id, digest))
            records.note_uses({file: now for _, file, _ in stored})
            return stored

        def read() -> dict[Want, Found]:
            found = {}
            for want, file, digest in records.run_now(find):
                with tolerate(CACHE_DISK_FAULTS):
                    found[want] = Found(digest, records.store.read(file, 0, want.size))
            return found

        if wants:
            with attempt(wants[0].path):
                return await records.disk.run(read)
        return {}

    async def _fetch_small(self, who: Who, wants: list[Want], found: dict[Want, Found]) -> None:
        table, nodes = self._table, list[Node]()
        try:
            with attempt(wants[0].path):
                for want in wants:
                    if data := await self._flights.join(want):
                        found[want] = Found(hash_of(data), data)
                    elif node := await self._node_of(who, want):
                        table.hold(node)
                        nodes.append(node)
                if any(map(self._vfs.prefetcher.fits_a_batch, nodes)):
                    async with self._turn_to_fetch():
                        await self._vfs.prefetcher.load_batch(nodes, who, Claim.MODEST)
        finally:
            for node in nodes:
                table.forget_later(node, 1)
        found |= {want: Found(hash_of(data), data) for want, data in self._recent(wants)}
        for want in wants:
            if want not in found and (part := (await self.parts(who, [want], by_name=False))[0]):
                found[want] = part

    async def _node_of(self, who: Who, want: Want) -> Node | None:
        """It must be claimed before the next await. No link is followed out of the source."""
        node = await self._vfs.namespace.links.resolve(want.path, who)
        if not stat.S_ISREG(node.attrs.mode):
            return None
        if node.state is State.SETTLING or not want.is_of(node.attrs):
            with self._table.holding(node):  # the peer may know of a change before we do
                await self._vfs.namespace.refresher.refresh(node, who)
            node = await self._vfs.namespace.links.resolve(want.path, who)
        return node if node.state is State.STABLE and want.is_of(node.attrs) else None

    async def _part_of(self, file: OpenFile, who: Who, want: Want, by_name: bool) -> Found | None:
        await file.copy.load()
        if not _is_trusted(file, want) or not (entry := file.copy.current()):
            return None
        if not want.is_whole_file:
            if file not in self._lingering:
                file.hold()
            self._lingering[file] = trio.current_time()
        if self._catalog.clock() - entry.last_use > USE_GAP_SECONDS:
            self._catalog.note_use(entry, False)
        # A job's open of a small file may replace its entry under us.
        for _ in range(_LOADS):
            if not _is_trusted(file, want) or not (entry := file.copy.current()):
                return None
            if entry.is_ready(want.chunk) or not await self._load(file, entry, who, want):
                break
        if not _is_trusted(file, want) or not (entry := file.cached):
            return None
        if not entry.is_ready(want.chunk) or entry.states[want.chunk] == WRITTEN:
            return None
        is_hashed = entry.states[want.chunk] == READY
        if by_name and is_hashed:
            return Found(entry.hashes[want.chunk], cache_file=file_name(entry.id))
        epoch, digest = file.copy.epoch, entry.hashes[want.chunk]
        read = functools.partial(self._records.store.read, entry.id, want.offset, want.length)
        data = await self._records.disk.run(read)
        if epoch != file.copy.epoch or not _is_trusted(file, want):
            return None
        return Found(digest if is_hashed and want.is_whole_chunk else hash_of(data), data)

    async def _load(self, file: OpenFile, entry: Entry, who: Who, want: Want) -> bool:
        """Returns whether another try could help."""
        if want.chunk in file.fetcher.loading:
            await file.fetcher.until_loaded([want.chunk])
            return True
        if who and not file.source.reader:  # or a refusal would also hit this node's own readers
            await self._vfs.access.permissions.check_open(file.node, os.O_RDONLY, Caller(who))
            if not file.handles.count:
                file.source.act_as(who)
        async with self._turn_to_fetch():
            await file.fetcher.load(want.chunk, Claim.MODEST)
        return entry.gone

    @contextlib.asynccontextmanager
    async def _turn_to_fetch(self) -> AsyncIterator[None]:
        if self._link.problem:
            raise OSError(errno.EHOSTDOWN, self._link.problem)
        async with self._fetches:
            jobs_wait = (
                trio.current_time() - self._vfs.transfers.traffic.last_wait < _JOBS_WAITED_SECONDS
            )
            is_congested = self._link.fetch_seconds > _CONGESTED_SECONDS
            if self._is_rationed or (jobs_wait and is_congested):
                async with self._fetches_beside_jobs:
                    yield
            else:
                yield


def _is_trusted(file: OpenFile, want: Want) -> bool:
    entry = file.copy.entry
    if entry and (entry.is_unconfirmed or entry.is_outdated or entry.being_written):
        return False
    if file.provisional.expires is not None or (entry and entry.is_provisional):
        return False
    return not file.lock.is_exclusive and file.state is State.STABLE and want.is_of(file.attrs)
