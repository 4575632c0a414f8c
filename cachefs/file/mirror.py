"""Makes a cache file follow a change that the source has taken."""

import errno
import functools
from collections.abc import Sequence

import trio

from cachefs import logs, meters
from cachefs.cache import eviction
from cachefs.cache.catalog import Catalog
from cachefs.cache.disk import Disk
from cachefs.cache.entry import (
    ABSENT,
    BLOCK,
    HEAD_BYTES,
    HOLE,
    READY,
    RESERVED,
    STORED,
    WRITTEN,
    Entry,
)
from cachefs.cache.eviction import Claim
from cachefs.cache.space import Space
from cachefs.cache.store import Store
from cachefs.errors import os_error
from cachefs.file.access import Access
from cachefs.file.backlog import Backlog
from cachefs.file.copies import MAX_CACHED_SIZE, Copies
from cachefs.file.open_file import OpenFile, OpenFiles
from cachefs.logs import chore
from cachefs.model import CHUNK, Bytes, Piece, Spawn, chunk_count

# A backlog goes to the cache disk when it is this old or this large.
_BACKLOG_SECONDS = 0.05
_BACKLOG_BYTES = 4 * CHUNK
# For all files. Past it, writers wait for the disk.
_MAX_BACKLOG_BYTES = 32 * CHUNK
# A file that has just been closed holds its room until it is hashed. A write outwaits that.
_ROOM_SECONDS, _ROOM_PAUSE_SECONDS = 2.0, 0.1
_FEW_PARTS = 64  # more are cheaper to join than to keep apart
_BYTES_A_PIECE = 512  # what Python adds to it

Span = tuple[int, int]


def _in_blocks(size: int) -> int:
    return -(-size // BLOCK) * BLOCK


def _growth(entry: Entry, size: int) -> int:
    """A last chunk that grows is charged in full, though its new part may be only a hole."""
    index, rest = divmod(entry.attrs.size, CHUNK)
    if not rest or size <= entry.attrs.size or entry.states[index] in (ABSENT, HOLE):
        return 0
    return _in_blocks(min(CHUNK, size - index * CHUNK)) - _in_blocks(rest)


def _room_for(entry: Entry, size: int, offset: int, length: int) -> int:
    needed = _growth(entry, size)
    for index in range(offset // CHUNK, chunk_count(offset + length) if length else 0):
        if index >= len(entry.states) or entry.states[index] in (ABSENT, HOLE):
            needed += _in_blocks(min(CHUNK, size - index * CHUNK))
    return needed


def _cut(parts: Sequence[Bytes], offset: int, spans: list[Span]) -> list[Piece]:
    """What lies in these spans of the parts, which follow each other from `offset`."""
    pieces: list[Piece] = []
    for part in parts:
        for start, end in spans:
            if (start := max(start, offset)) < min(end, offset + len(part)):
                pieces.append((start, memoryview(part)[start - offset : end - offset]))
        offset += len(part)
    return pieces


class Mirror:
    def __init__(
        self,
        files: OpenFiles,
        access: Access,
        copies: Copies,
        catalog: Catalog,
        space: Space,
        store: Store,
        disk: Disk,
        spawn: Spawn,
    ) -> None:
        self._files, self._copies, self._catalog, self._space = files, copies, catalog, space
        self._store, self._disk, self._spawn = store, disk, spawn
        self._access, self._backlog_bytes = access, 0

    async def secure_room(self, file: OpenFile, size: int, offset: int, length: int) -> int:
        """Passed-through readers cannot be told of a gap, so a change needs its room first.

        Returns how much is set aside. Raises ENOSPC if there is none.
        """
        deadline = trio.current_time() + _ROOM_SECONDS
        while True:
            entry = file.cached
            if not entry or not self._files.is_passed_through(file):
                return 0
            needed = _room_for(entry, size, offset, length)
            if await self._space.make_room(entry, needed, Claim.OPEN):
                entry.slack += needed
                self._catalog.recharge(entry)
                return needed
            if self._catalog.problem:
                return 0
            if trio.current_time() > deadline:
                break
            await trio.sleep(_ROOM_PAUSE_SECONDS)
        reason = "refused a write: no room to show it to passed-through readers"
        logs.fault(entry.path, f"{reason} (see --no-passthrough)")
        meters.errors.note_own(errno.ENOSPC, "its write found no room in the cache")
        raise os_error(errno.ENOSPC)

    def give_back(self, file: OpenFile, secured: int) -> None:
        if secured and (entry := file.cached):
            entry.slack = max(0, entry.slack - secured)
            self._catalog.recharge(entry)

    async def follow(self, file: OpenFile, size: int, offset: int = 0, data: bytes = b"") -> None:
        """Give the cache file this size and these bytes. What it cannot take is marked absent."""
        await file.await_backlog()
        await self._follow_now(file, size, offset, [data], probe=False)

    async def follow_write(
        self, file: OpenFile, size: int, offset: int, data: Sequence[Bytes]
    ) -> None:
        """The same for bytes in parts. If nobody else reads the file, it waits for no disk."""
        data = data if len(data) <= _FEW_PARTS else [b"".join(data)]
        if not self._may_lag(file, offset):
            await file.await_backlog()
            await self._follow_now(file, size, offset, data, probe=file.may_be_mapped)
        elif plan := await self._prepare(file, size, offset, data):
            self._add_to_backlog(file, *plan)

    async def fetch(self, file: OpenFile, start: int, end: int) -> None:
        """Give the cache file what its `reader` finds in this range now."""
        entry = file.cached
        # In order, because a passed-through reader sees each piece as soon as it is written.
        while start < end and entry and entry is file.cached and file.reader:
            stop = min(end, (start // CHUNK + 1) * CHUNK)
            data = await file.reader.read_exactly(start, stop - start)
            is_hole = stop <= entry.attrs.size and entry.states[start // CHUNK] == HOLE
            if not (is_hole and data == bytes(len(data))):
                await self.follow(file, max(stop, entry.attrs.size), start, data)
            start = stop

    async def follow_unseen(self, file: OpenFile, size: int, start: int, end: int) -> None:
        """Like `follow`, for bytes from `start` to `end` that only the source has."""
        if not self._files.is_passed_through(file):
            await self.follow(file, size)
            return self._forget(file, start, end)
        with chore("a copy for passed-through readers"):
            if start < end:
                await self._access.connect(file)
            await self.fetch(file, start, end)
            return await self.follow(file, size)
        self.give_up(file)

    async def extend_unfetched(self, file: OpenFile, size: int) -> None:
        """Follow a growth whose bytes we do not have."""
        await file.await_backlog()
        entry = file.cached
        if not entry or size > MAX_CACHED_SIZE:
            return self._copies.drop(file)
        await self._catalog.unsave(entry)
        try:
            await self._disk.run(lambda: self._store.resize(entry.id, size))
        except OSError as error:
            return self._copies.drop(file, error)
        entry.give_up_last_chunk(entry.attrs.size)
        entry.resize(size, ABSENT)
        self._catalog.recharge(entry)

    async def _prepare(
        self, file: OpenFile, size: int, offset: int, data: Sequence[Bytes]
    ) -> tuple[Entry, list[Piece], int | None] | None:
        """Returns what to write, in pieces that each lie in one chunk, and the size to set then."""
        entry = self._copies.current(file, written=not file.attrs.size)
        if not entry or size > MAX_CACHED_SIZE or self._disk.hangs:
            self.give_up(file)
            return None
        await self._catalog.unsave(entry)
        if not size and entry.priority <= eviction.PROVEN:
            entry.priority = eviction.WRITTEN
        if not await self._space.materialize(entry):
            if not entry.gone:
                entry.resize(size, ABSENT)
                entry.replace(0, len(entry.states), HOLE, ABSENT)
            return None
        await self._verify_edges(entry, size, offset, sum(map(len, data)))
        old_size = entry.attrs.size
        only_written = entry.priority < eviction.NEW and not self._files.is_passed_through(file)
        claim = Claim.MODEST if only_written else Claim.OPEN
        is_complete = await self._resize(entry, size, claim, HOLE)
        spans, has_all = await self._plan(file, entry, offset, sum(map(len, data)), claim)
        if not (is_complete and has_all) and self._files.is_passed_through(file):
            self.give_up(file)
            return None
        if not offset and data and data[0]:
            entry.head = bytes(data[0][:HEAD_BYTES])
        is_sized = size == old_size or (spans and spans[-1][1] == size)
        return entry, _cut(data, offset, spans), None if is_sized else size

    async def _follow_now(
        self, file: OpenFile, size: int, offset: int, data: Sequence[Bytes], probe: bool
    ) -> None:
        if not (plan := await self._prepare(file, size, offset, data)):
            return
        entry, pieces, new_size = plan

        def write() -> bool:
            self._store.patch(entry.id, pieces, new_size)
            return probe and self._store.is_mapped(entry.id)

        try:
            is_mapped = await self._disk.run(write)
        except OSError as error:
            self.give_up(file, error)
            return self._copies.store_failed(file, entry, error)
        if probe:
            file.may_be_mapped = is_mapped
        for index in {start // CHUNK for start, _ in pieces}:
            entry.set(index, WRITTEN)

    def _may_lag(self, file: OpenFile, offset: int) -> bool:
        entry, backlog = file.cached, file.backlog
        # A gap would be ready at once, as a hole, while the cache file is still too short for it.
        if not entry or offset > entry.attrs.size or self._backlog_bytes > _MAX_BACKLOG_BYTES:
            return False
        if backlog and (backlog.is_awaited or backlog.entry is not entry):
            return False
        return not (file.may_be_mapped or self._files.has_read_only_handles(file))

    def _add_to_backlog(
        self, file: OpenFile, entry: Entry, pieces: list[Piece], size: int | None
    ) -> None:
        if not pieces and size is None:
            return
        if not (backlog := file.backlog):
            file.backlog = backlog = Backlog(entry)
            self._spawn(self._work_off, self._files.acquire(file.node), backlog)
        cost = 0
        for start, data in pieces:
            if entry.states[index := start // CHUNK] != RESERVED:
                entry.set(index, RESERVED)
            backlog.chunks[index] = backlog.batches
            cost += len(data) + _BYTES_A_PIECE
        backlog.pieces += pieces
        if size is not None or backlog.size is not None:
            backlog.size = entry.attrs.size
        backlog.cost += cost
        self._backlog_bytes += cost
        if backlog.cost >= _BACKLOG_BYTES or self._backlog_bytes > _MAX_BACKLOG_BYTES:
            backlog.due.set()

    async def _work_off(self, file: OpenFile, backlog: Backlog) -> None:
        try:
            while (backlog.pieces or backlog.size is not None) and not backlog.entry.gone:
                if not backlog.is_awaited:
                    with trio.move_on_after(_BACKLOG_SECONDS):
                        await backlog.due.wait()
                    backlog.due = trio.Event()
                await self._store_batch(backlog)
        except OSError as error:
            self._copies.store_failed(file, backlog.entry, error)
            if backlog.entry is file.entry:
                self.give_up(file)
        finally:
            self._backlog_bytes -= backlog.cost
            file.backlog = None
            backlog.done.set()
            self._files.release(file)

    async def _store_batch(self, backlog: Backlog) -> None:
        entry, cost = backlog.entry, backlog.cost
        if entry.gone:
            return
        patch = functools.partial(self._store.patch, entry.id, backlog.pieces, backlog.size)
        backlog.pieces, backlog.size, backlog.cost = [], None, 0
        backlog.batches += 1
        try:
            await self._disk.run(patch)
        finally:
            self._backlog_bytes -= cost
        for index in [index for index, batch in backlog.chunks.items() if batch < backlog.batches]:
            del backlog.chunks[index]
            if entry.states[index] == RESERVED:
                entry.set(index, WRITTEN)

    def _forget(self, file: OpenFile, start: int, end: int) -> None:
        if (entry := file.entry) and not entry.gone and start < end:
            chunks = start // CHUNK, chunk_count(end)
            entry.replace(*chunks, HOLE, ABSENT)
            for state in (STORED, READY, WRITTEN):
                entry.replace(*chunks, state, RESERVED)
            entry.head = entry.head if start >= HEAD_BYTES else b""

    def give_up(self, file: OpenFile, error: OSError | None = None) -> None:
        if self._files.is_passed_through(file):
            self._files.stranded.update(node.id for node in (file.node, *file.twins))
        if file.entry or not file.is_loaded:
            self._copies.drop(file, error if error and error.errno == errno.ENOENT else None)

    async def _verify_edges(self, entry: Entry, size: int, offset: int, length: int) -> None:
        """A chunk can take a change in part only once the rest of it is known to be right."""
        edges = [offset, offset + length] if length else []
        if size != entry.attrs.size:
            edges.append(min(size, entry.attrs.size))
        for index in {edge // CHUNK for edge in edges if edge % CHUNK}:
            if index < len(entry.states) and entry.states[index] == STORED:
                await self._catalog.verify(entry, index)

    async def _resize(self, entry: Entry, size: int, claim: Claim, filler: int) -> bool:
        growth = _growth(entry, size)
        fits = not growth or await self._space.make_room(entry, growth, claim)
        if not fits:
            entry.give_up_last_chunk(entry.attrs.size)
        if size != entry.attrs.size:
            entry.resize(size, filler)
        self._catalog.recharge(entry)
        return fits

    async def _plan(
        self, file: OpenFile, entry: Entry, offset: int, length: int, claim: Claim
    ) -> tuple[list[Span], bool]:
        """Get room for a change. Returns the ranges to write, and whether those are all."""
        spans, has_all = [], True
        for index in range(offset // CHUNK, chunk_count(offset + length) if length else 0):
            first = index * CHUNK
            start, end = max(offset, first), min(offset + length, first + CHUNK)
            state, needed = entry.states[index], entry.room_needed(index)
            replaces_all = start == first and end == first + entry.length(index)
            lagging = file.backlog.chunks if file.backlog else {}
            is_usable = state >= READY or replaces_all or (state == RESERVED and index in lagging)
            if is_usable and await self._space.make_room(entry, needed, claim):
                spans.append((start, end))
                if needed or state == STORED:
                    entry.set(index, RESERVED)
            else:
                entry.set(index, ABSENT if needed else RESERVED)
                lagging.pop(index, None)
                has_all = False
            self._catalog.recharge(entry)
        return spans, has_all
