"""The `CopyUpdater` of file/ports.py: a cache file follows a change that the source has taken."""

import errno
from collections.abc import Sequence

import trio

from cachefs import logs, meters
from cachefs.cache import eviction
from cachefs.cache.cache import Cache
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
from cachefs.errors import os_error
from cachefs.file.copy import MAX_CACHED_SIZE
from cachefs.file.open_file import OpenFile
from cachefs.file.ports import Span
from cachefs.logs import chore
from cachefs.model import CHUNK, Bytes, Piece, Spawn, chunk_count
from cachefs.transfer.backlog import Backlog, BacklogBudget

# A file that has just been closed holds its room until it is hashed. A write outwaits that.
_ROOM_SECONDS, _ROOM_PAUSE_SECONDS = 2.0, 0.1
_FEW_PARTS = 64  # more are cheaper to join than to keep apart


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


class CopyUpdater:
    """Owns one file's backlog. What its cache file cannot take is marked absent."""

    def __init__(self, file: OpenFile, cache: Cache, budget: BacklogBudget, spawn: Spawn) -> None:
        self._file, self._cache, self._budget, self._spawn = file, cache, budget, spawn
        self._catalog, self._space = cache.catalog, cache.space
        self._backlog: Backlog | None = None

    @property
    def is_behind(self) -> bool:
        return self._backlog is not None

    async def catch_up(self) -> None:
        while backlog := self._backlog:
            backlog.hurry()
            await backlog.done.wait()

    def hurry(self) -> None:
        if self._backlog:
            self._backlog.hurry()

    async def secure_room(self, size: int, offset: int, length: int) -> int:
        """Passed-through readers cannot be told of a gap, so a change needs its room first.

        Returns how much is set aside. Raises ENOSPC if there is none.
        """
        deadline = trio.current_time() + _ROOM_SECONDS
        while True:
            entry = self._file.cached
            if not entry or not self._file.handles.are_passed_through():
                return 0
            needed = _room_for(entry, size, offset, length)
            if await self._space.make_room(entry, needed, Claim.OPEN):
                self._catalog.set_aside(entry, needed)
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

    async def resize(self, size: int) -> None:
        await self._follow_now(size, 0, [b""], probe=False)

    async def follow_write(self, size: int, offset: int, data: Sequence[Bytes]) -> None:
        """Give it this size and these parts. If nobody else reads it, this waits for no disk."""
        data = data if len(data) <= _FEW_PARTS else [b"".join(data)]
        if not self._may_lag(offset):
            await self._follow_now(size, offset, data, probe=self._file.copy.may_be_mapped)
        elif plan := await self._prepare(size, offset, data):
            self._add_to_backlog(*plan)

    async def refetch(self, start: int, end: int) -> None:
        file, entry = self._file, self._file.cached
        # In order, because a passed-through reader sees each piece as soon as it is written.
        while start < end and entry and entry is file.cached and (reader := file.source.reader):
            stop = min(end, (start // CHUNK + 1) * CHUNK)
            data = await reader.read_exactly(start, stop - start)
            is_hole = stop <= entry.attrs.size and entry.states[start // CHUNK] == HOLE
            if not (is_hole and data == bytes(len(data))):
                await self._follow_now(max(stop, entry.attrs.size), start, [data], probe=False)
            start = stop

    async def follow_unseen(self, size: int, start: int, end: int) -> None:
        """For bytes from `start` to `end` that only the source has."""
        if not self._file.handles.are_passed_through():
            await self.resize(size)
            return self._forget(start, end)
        with chore("a copy for passed-through readers"):
            if start < end:
                await self._file.source.connect()
            await self.refetch(start, end)
            return await self.resize(size)
        self.give_up()

    async def extend_unfetched(self, size: int) -> None:
        await self.catch_up()
        copy, entry, cache = self._file.copy, self._file.cached, self._cache
        if not entry or size > MAX_CACHED_SIZE:
            return copy.drop()
        await self._catalog.unsave(entry)
        try:
            await cache.disk.run(lambda: cache.store.resize(entry.id, size))
        except OSError as error:
            return copy.drop(error)
        entry.give_up_last_chunk(entry.attrs.size)
        entry.resize(size, ABSENT)
        self._catalog.recharge(entry)

    def give_up(self, error: OSError | None = None) -> None:
        file = self._file
        if file.handles.are_passed_through():
            file.strand_readers()
        if file.copy.entry or not file.copy.is_loaded:
            file.copy.drop(error if error and error.errno == errno.ENOENT else None)

    async def _prepare(
        self, size: int, offset: int, data: Sequence[Bytes]
    ) -> tuple[Entry, list[Piece], int | None] | None:
        """Returns what to write, in pieces that each lie in one chunk, and the size to set then."""
        file, length = self._file, sum(map(len, data))
        entry = file.copy.current(written=not file.attrs.size)
        if not entry or size > MAX_CACHED_SIZE or self._cache.disk.hangs:
            self.give_up()
            return None
        await self._catalog.unsave(entry)
        if not size:
            self._catalog.note_emptied(entry)
        if not await self._space.materialize(entry):
            if not entry.gone:
                entry.resize(size, ABSENT)
                entry.replace(0, len(entry.states), HOLE, ABSENT)
            return None
        await self._verify_edges(entry, size, offset, length)
        old_size = entry.attrs.size
        only_written = eviction.is_unread(entry) and not file.handles.are_passed_through()
        claim = Claim.MODEST if only_written else Claim.OPEN
        is_complete = await self._resize_entry(entry, size, claim)
        spans, has_all = await self._plan(entry, offset, length, claim)
        if not (is_complete and has_all) and file.handles.are_passed_through():
            self.give_up()
            return None
        if not offset and data and data[0]:
            entry.set_head(data[0])
        is_sized = size == old_size or (spans and spans[-1][1] == size)
        return entry, _cut(data, offset, spans), None if is_sized else size

    async def _follow_now(self, size: int, offset: int, data: Sequence[Bytes], probe: bool) -> None:
        await self.catch_up()
        if not (plan := await self._prepare(size, offset, data)):
            return
        (entry, pieces, new_size), store = plan, self._cache.store

        def write() -> bool:
            store.patch(entry.id, pieces, new_size)
            return probe and store.is_mapped(entry.id)

        try:
            is_mapped = await self._cache.disk.run(write)
        except OSError as error:
            self.give_up(error)
            return self._file.copy.store_failed(entry, error)
        if probe:
            self._file.copy.note_mapping(is_mapped)
        for index in {start // CHUNK for start, _ in pieces}:
            entry.set(index, WRITTEN)

    def _may_lag(self, offset: int) -> bool:
        file, entry, backlog = self._file, self._file.cached, self._backlog
        # A gap would be ready at once, as a hole, while the cache file is still too short for it.
        if not entry or offset > entry.attrs.size or self._budget.is_spent:
            return False
        if backlog and (backlog.is_awaited or backlog.entry is not entry):
            return False
        return not (file.copy.may_be_mapped or file.handles.any_read_only())

    def _add_to_backlog(self, entry: Entry, pieces: list[Piece], size: int | None) -> None:
        if not pieces and size is None:
            return
        if not self._backlog:
            self._backlog = Backlog(entry, self._cache, self._budget)
            self._spawn(self._work_off, self._file.hold(), self._backlog)
        self._backlog.add(pieces, size)

    async def _work_off(self, file: OpenFile, backlog: Backlog) -> None:
        try:
            await backlog.work_off()
        except OSError as error:
            file.copy.store_failed(backlog.entry, error)
            if backlog.entry is file.copy.entry:
                self.give_up()
        finally:
            self._backlog = None
            backlog.done.set()
            file.release()

    def _forget(self, start: int, end: int) -> None:
        if (entry := self._file.copy.live) and start < end:
            chunks = start // CHUNK, chunk_count(end)
            entry.replace(*chunks, HOLE, ABSENT)
            for state in (STORED, READY, WRITTEN):
                entry.replace(*chunks, state, RESERVED)
            if start < HEAD_BYTES:
                entry.set_head(b"")

    async def _verify_edges(self, entry: Entry, size: int, offset: int, length: int) -> None:
        """A chunk can take a change in part only once the rest of it is known to be right."""
        edges = [offset, offset + length] if length else []
        if size != entry.attrs.size:
            edges.append(min(size, entry.attrs.size))
        for index in {edge // CHUNK for edge in edges if edge % CHUNK}:
            if index < len(entry.states) and entry.states[index] == STORED:
                await self._catalog.verify(entry, index)

    async def _resize_entry(self, entry: Entry, size: int, claim: Claim) -> bool:
        growth = _growth(entry, size)
        fits = not growth or await self._space.make_room(entry, growth, claim)
        if not fits:
            entry.give_up_last_chunk(entry.attrs.size)
        if size != entry.attrs.size:
            entry.resize(size, HOLE)
        self._catalog.recharge(entry)
        return fits

    async def _plan(
        self, entry: Entry, offset: int, length: int, claim: Claim
    ) -> tuple[list[Span], bool]:
        """Get room for a change. Returns the ranges to write, and whether those are all."""
        spans, has_all = [], True
        for index in range(offset // CHUNK, chunk_count(offset + length) if length else 0):
            first = index * CHUNK
            start, end = max(offset, first), min(offset + length, first + CHUNK)
            state, needed = entry.states[index], entry.room_needed(index)
            replaces_all = start == first and end == first + entry.length(index)
            lagging = self._backlog.chunks if self._backlog else {}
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
