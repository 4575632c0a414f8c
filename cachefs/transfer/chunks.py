"""Getting one version's bytes from the source or a peer, and into the cache file."""

import contextlib
from typing import NamedTuple

from cachefs.cache.cache import Cache
from cachefs.cache.entry import HEAD_BYTES, HOLE, READY, RESERVED, Entry, hash_of
from cachefs.cache.eviction import Claim
from cachefs.errors import SourceChanged
from cachefs.file.comparer import Witness
from cachefs.file.open_file import OpenFile
from cachefs.inodes.states import CACHING, RETIRED, Event, State
from cachefs.model import CHUNK, Attrs, relative_to
from cachefs.source.chunks import Changed
from cachefs.source.source import Source
from cachefs.source.source_file import SourceFile


class Stored(NamedTuple):
    """A chunk that is in the cache file, but not ready yet."""

    size: int
    digest: int | None  # None for a hole
    head: bytes


class Chunks:
    """The single steps of fetching one file. It owns nothing: read_ahead.py puts them in order."""

    def __init__(self, file: OpenFile, source: Source, cache: Cache) -> None:
        self._file, self._source, self._cache = file, source, cache

    async def connect(self, claim: Claim | None = None, insist: bool = True) -> None:
        file = self._file
        if file.source.reader:
            return
        async with file.lock.shared():
            is_new = file.state is State.STABLE and not (file.cached or self._cache.catalog.problem)
            if claim is not None and is_new and file.attrs.size <= CHUNK and file.node.parent:
                await self._connect_and_store(claim, insist)
            elif found := await file.source.connect(insist):
                await file.check.notice(found)
                await self._find_holes()

    async def fetch(self, offset: int, size: int) -> bytes | None:
        """These bytes of its version, or None to be asked again. The caller shares the lock."""
        file = self._file
        await file.check.wait()
        epoch, reader = file.copy.epoch, file.source.reader
        if not reader or file.state not in CACHING or offset + size > file.attrs.size:
            return None
        try:
            if file.state is State.WRITING:
                # Our own writes hide the stamps; the size is all there is to check.
                return await reader.read_exactly(offset, size)
            if (data := await self._fetch_version(reader, offset, size)) is None:
                return None
        except Changed as changed:
            data = changed.data
            if len(data) == size and not (file.cached and file.cached.held()):
                file.comparer.note_witness(Witness.of(offset, data))
            await file.check.notice(changed.found)
            if file.state in RETIRED:
                raise SourceChanged from None
        except SourceChanged:
            await file.check.wait()
            file.offer(Event.REWRITTEN)
            raise
        return data if epoch == file.copy.epoch and len(data) == size else None

    async def fetch_unstored(self, offset: int, size: int) -> bytes | None:
        """The same for bytes that have no room in the cache."""
        await self.connect()
        async with self._file.lock.shared():
            if data := await self.fetch(offset, size):
                self._file.comparer.note_witness(Witness.of(offset, data))
            return data

    async def store(self, entry: Entry, index: int, data: bytes) -> None:
        """Put a fetched chunk in the room that is reserved for it."""
        if stored := await self._put(entry, index, data):
            self.make_ready(entry, index, stored)
        else:
            self._file.comparer.note_witness(Witness.of(index * CHUNK, data))

    async def store_unchecked(self, entry: Entry, index: int) -> Stored | None:
        """Fetch and store a chunk whose version the caller will check. It shares the lock."""
        file, size = self._file, entry.length(index)
        epoch, reader = file.copy.epoch, file.source.reader
        with contextlib.suppress(SourceChanged):
            data = await reader.fetch_unchecked(index * CHUNK, size) if reader else b""
            if len(data) == size and epoch == file.copy.epoch:
                stored = await self._put(entry, index, data)
                if stored and stored.digest is not None and not entry.held():
                    file.comparer.note_witness(Witness(index * CHUNK, size, stored.digest))
                return stored
        return None

    def make_ready(self, entry: Entry, index: int, stored: Stored) -> None:
        # An append elsewhere may have made the chunk longer meanwhile.
        if entry.gone or index >= len(entry.states) or entry.length(index) != stored.size:
            return
        if entry.states[index] == RESERVED:
            if not index:
                entry.set_head(stored.head)
            entry.set(index, *((HOLE,) if stored.digest is None else (READY, stored.digest)))
            self._cache.catalog.recharge(entry)

    async def _fetch_version(self, reader: SourceFile, offset: int, size: int) -> bytes | None:
        file, group = self._file, self._cache.group
        version, is_shared = (
            file.attrs,
            group and file.state is State.STABLE and not file.writes.any,
        )
        path = is_shared and relative_to(file.copy.key(), self._source.path)
        if not group or not path:
            return await reader.fetch(version, offset, size)
        data = await group.fetch(reader, path, version, offset, size)
        # The file may have moved on to a version with which nobody compared these bytes.
        await file.check.wait()
        return data if file.attrs.stamps == version.stamps else None

    async def _put(self, entry: Entry, index: int, data: bytes) -> Stored | None:
        store, offset, may_be_hole = self._cache.store, index * CHUNK, self._is_sparse()

        def put() -> int | None:
            is_zeros = may_be_hole and data == bytes(len(data))
            if is_zeros and store.is_hole(entry.id, offset, len(data)):
                return None
            store.write(entry.id, offset, data)
            return hash_of(data)

        try:
            digest = None if entry.gone else await self._cache.disk.run(put)
        except OSError as error:
            self._file.copy.store_failed(entry, error)
            return None
        return Stored(len(data), digest, data[:HEAD_BYTES])

    def _is_sparse(self) -> bool:
        """Whether chunks of zeros may be holes. Some sources hide that a vast file is empty."""
        attrs = self._file.attrs
        return attrs.blocks * 512 < attrs.size or attrs.size > self._cache.space.quota.capacity

    async def _find_holes(self) -> None:
        file = self._file
        attrs, reader = file.attrs, file.source.reader
        is_worth_it = attrs.size > CHUNK and self._is_sparse()
        if not reader or not is_worth_it or file.state is not State.STABLE:
            return
        extents = await reader.data_extents(attrs.size)
        if extents is None or (await reader.stat(True)).stamps != attrs.stamps:
            return
        if (entry := file.copy.current()) and await self._cache.space.materialize(entry):
            if entry.attrs.stamps == attrs.stamps:
                entry.mark_holes(extents)

    async def _connect_and_store(self, claim: Claim, insist: bool) -> None:
        file = self._file
        entry = file.copy.current()
        if not entry or entry.charge or not await self._cache.replicas.admit_whole(entry, claim):
            if found := await file.source.connect(insist):
                await file.check.notice(found)
            return
        try:
            found, data = await self._connect_and_read(insist)
            if found and found.stamps == entry.attrs.stamps and len(data) == found.size:
                if await self._cache.space.materialize(entry, data) and data:
                    entry.set_head(data)
                    entry.set(0, READY, hash_of(data))
        finally:
            if not entry.exists and entry is file.copy.entry:
                file.copy.drop()
        if found:
            await file.check.notice(found)

    async def _connect_and_read(self, insist: bool) -> tuple[Attrs | None, bytes]:
        file = self._file
        if not self._cache.group or not file.attrs.size:
            return await file.source.connect_and_read(insist)
        # The source decides who may read, before anybody is asked for the bytes.
        found = await file.source.connect(insist)
        if not (found and file.source.reader and found.stamps == file.attrs.stamps):
            return found, b""
        try:
            data = await self._fetch_version(file.source.reader, 0, found.size)
        except Changed as changed:
            return changed.found, b""
        return (found, data) if data and found.stamps == file.attrs.stamps else (None, b"")
