"""Getting one version's bytes from the origin, and into the cache file."""

import contextlib
from typing import NamedTuple

from cachefs.cache.catalog import Catalog
from cachefs.cache.disk import Disk
from cachefs.cache.entry import HEAD_BYTES, HOLE, READY, RESERVED, Entry, hash_of
from cachefs.cache.eviction import Claim
from cachefs.cache.replicas import Replicas
from cachefs.cache.space import Space
from cachefs.cache.store import Store
from cachefs.errors import SourceChanged
from cachefs.file.access import Access
from cachefs.file.changes import Changes
from cachefs.file.comparing import note_witness
from cachefs.file.copies import Copies
from cachefs.file.lifecycle import Lifecycle
from cachefs.file.open_file import OpenFile, Witness
from cachefs.file.state import CACHING, RETIRED, Event, State
from cachefs.model import CHUNK, Attrs, relative_to
from cachefs.source.chunks import Changed
from cachefs.source.source import Source
from cachefs.source.source_file import SourceFile


class Stored(NamedTuple):
    """A chunk that is in the cache file, but not ready yet."""

    size: int
    digest: int | None  # None for a hole
    head: bytes


class Fetching:
    def __init__(
        self,
        access: Access,
        changes: Changes,
        lifecycle: Lifecycle,
        copies: Copies,
        catalog: Catalog,
        space: Space,
        replicas: Replicas,
        source: Source,
        store: Store,
        disk: Disk,
    ) -> None:
        self._access, self._changes, self._lifecycle = access, changes, lifecycle
        self._copies, self._catalog, self._space = copies, catalog, space
        self._replicas, self._source, self._store, self._disk = replicas, source, store, disk

    async def connect(
        self, file: OpenFile, claim: Claim | None = None, insist: bool = True
    ) -> None:
        """Open it on the source. With a `claim`, a file of one chunk is stored in the same trip."""
        if file.reader:
            return
        async with file.gate.fetch():
            is_new = file.state is State.STABLE and not file.cached and not self._catalog.problem
            if claim is not None and is_new and file.attrs.size <= CHUNK and file.node.parent:
                await self._connect_and_store(file, claim, insist)
            elif found := await self._access.connect(file, insist):
                await self._changes.notice(file, found)
                await self._find_holes(file)

    async def fetch(self, file: OpenFile, offset: int, size: int) -> bytes | None:
        """These bytes of its version, or None to be asked again. The caller holds the gate."""
        await self._changes.await_check(file)
        epoch, reader = file.epoch, file.reader
        if not reader or file.state not in CACHING or offset + size > file.attrs.size:
            return None
        try:
            if file.state is State.WRITING:
                # Our own writes hide the stamps; the size is all there is to check.
                return await reader.read_exactly(offset, size)
            if (data := await self._fetch_version(file, reader, offset, size)) is None:
                return None
        except Changed as changed:
            data = changed.data
            if len(data) == size and not (file.cached and file.cached.held()):
                note_witness(file, offset, data)
            await self._changes.notice(file, changed.found)
            if file.state in RETIRED:
                raise SourceChanged from None
        except SourceChanged:
            await self._changes.await_check(file)
            self._lifecycle.offer(file.node, Event.REWRITTEN)
            raise
        return data if epoch == file.epoch and len(data) == size else None

    async def store(self, file: OpenFile, entry: Entry, index: int, data: bytes) -> None:
        """Put a fetched chunk in the room that is reserved for it."""
        if stored := await self._put(file, entry, index, data):
            self.make_ready(entry, index, stored)
        else:
            note_witness(file, index * CHUNK, data)

    async def store_unchecked(self, file: OpenFile, entry: Entry, index: int) -> Stored | None:
        """Fetch and store a chunk whose version the caller will check. It holds the gate."""
        epoch, size = file.epoch, entry.length(index)
        with contextlib.suppress(SourceChanged):
            data = await file.reader.fetch_unchecked(index * CHUNK, size) if file.reader else b""
            if len(data) == size and epoch == file.epoch:
                stored = await self._put(file, entry, index, data)
                if stored and stored.digest is not None and not entry.held():
                    file.witnesses[1:] = [Witness(index * CHUNK, size, stored.digest)]
                return stored
        return None

    async def confirm(self, file: OpenFile, entry: Entry, index: int) -> bytes | None:
        """A hidden chunk's bytes, or None to be asked again."""
        async with file.confirming:
            if entry.is_hidden(index) and file.state not in RETIRED:
                await self.connect(file)
            async with file.gate.fetch():
                return await self._changes.confirm_chunk(file, entry, index)

    def make_ready(self, entry: Entry, index: int, stored: Stored) -> None:
        # An append elsewhere may have made the chunk longer meanwhile.
        if entry.gone or index >= len(entry.states) or entry.length(index) != stored.size:
            return
        if entry.states[index] == RESERVED:
            entry.head = entry.head if index else stored.head
            entry.set(index, *((HOLE,) if stored.digest is None else (READY, stored.digest)))
            self._catalog.recharge(entry)

    async def verify(self, entry: Entry, index: int) -> None:
        await self._catalog.verify(entry, index)

    async def _fetch_version(
        self, file: OpenFile, reader: SourceFile, offset: int, size: int
    ) -> bytes | None:
        group, version = self._source.group, file.attrs
        is_shared = group and file.state is State.STABLE and not file.was_written
        path = is_shared and relative_to(self._copies.key(file.node), self._source.path)
        if not group or not path:
            return await reader.fetch(version, offset, size)
        data = await group.fetch(reader, path, version, offset, size)
        # The file may have moved on to a version with which nobody compared these bytes.
        await self._changes.await_check(file)
        return data if file.attrs.stamps == version.stamps else None

    async def _connect_and_read(self, file: OpenFile, insist: bool) -> tuple[Attrs | None, bytes]:
        if not self._source.group or not file.attrs.size:
            return await self._access.connect_and_read(file, insist)
        # The source decides who may read, before anybody is asked for the bytes.
        found = await self._access.connect(file, insist)
        if not (found and file.reader and found.stamps == file.attrs.stamps):
            return found, b""
        try:
            data = await self._fetch_version(file, file.reader, 0, found.size)
        except Changed as changed:
            return changed.found, b""
        return (found, data) if data and found.stamps == file.attrs.stamps else (None, b"")

    async def _put(self, file: OpenFile, entry: Entry, index: int, data: bytes) -> Stored | None:
        store, offset, may_be_hole = self._store, index * CHUNK, self._is_sparse(file.attrs)

        def put() -> int | None:
            is_zeros = may_be_hole and data == bytes(len(data))
            if is_zeros and store.is_hole(entry.id, offset, len(data)):
                return None
            store.write(entry.id, offset, data)
            return hash_of(data)

        try:
            digest = None if entry.gone else await self._disk.run(put)
        except OSError as error:
            self._copies.store_failed(file, entry, error)
            return None
        return Stored(len(data), digest, data[:HEAD_BYTES])

    def _is_sparse(self, attrs: Attrs) -> bool:
        """Whether chunks of zeros may be holes. Some sources hide that a vast file is empty."""
        return attrs.blocks * 512 < attrs.size or attrs.size > self._space.capacity

    async def _find_holes(self, file: OpenFile) -> None:
        attrs, reader = file.attrs, file.reader
        is_worth_it = attrs.size > CHUNK and self._is_sparse(attrs)
        if not reader or not is_worth_it or file.state is not State.STABLE:
            return
        extents = await reader.data_extents(attrs.size)
        if extents is None or (await reader.stat(True)).stamps != attrs.stamps:
            return
        if (entry := self._copies.current(file)) and await self._space.materialize(entry):
            if entry.attrs.stamps == attrs.stamps:
                entry.mark_holes(extents)

    async def _connect_and_store(self, file: OpenFile, claim: Claim, insist: bool) -> None:
        entry = self._copies.current(file)
        if not entry or entry.charge or not await self._replicas.admit_whole(entry, claim):
            if found := await self._access.connect(file, insist):
                await self._changes.notice(file, found)
            return
        try:
            found, data = await self._connect_and_read(file, insist)
            if found and found.stamps == entry.attrs.stamps and len(data) == found.size:
                await self._put_whole(entry, data)
        finally:
            if not entry.exists and entry is file.entry:
                self._copies.drop(file)
        if found:
            await self._changes.notice(file, found)

    async def _put_whole(self, entry: Entry, data: bytes) -> None:
        if await self._space.materialize(entry, data) and data:
            entry.head = data[:HEAD_BYTES]
            entry.set(0, READY, hash_of(data))
