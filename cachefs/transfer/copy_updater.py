"""The `CopyUpdater` of file/ports.py: a cache file follows a change that the source has taken.

Room is reserved before the change, the engine's spool writes the bytes, and only then does the
entry follow. The file's lock, or a check, keeps other changes out meanwhile.
"""

import errno
import functools
from collections.abc import Callable, Sequence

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
from cachefs.model import CHUNK, chunk_count
from cachefs.native.writes import NO_END, Spool

# A file that has just been closed holds its room until it is hashed. A change outwaits that.
_ROOM_SECONDS, _ROOM_PAUSE_SECONDS = 2.0, 0.1
_NO_ROOM = "there is no room to show it to passed-through readers (see --no-passthrough)"
_SHARE_AHEAD = 16  # of the cache, that a writer may reserve before it needs it
_STATES = {ABSENT, RESERVED, STORED, READY, HOLE, WRITTEN}


class Room:
    """Room in one cache file for the bytes from `start` to `end`, and the spool for them."""

    def __init__(
        self,
        entry: Entry | None = None,
        span: Span = (0, 0),
        give_back: Callable[[], None] | None = None,
    ) -> None:
        """Without `give_back` no room was found, not even for the last chunk to grow."""
        self.entry, (self.start, self.end), self._give_back = entry, span, give_back
        self.was_found = give_back is not None
        self.spool = Spool(entry.id, *span) if entry else None

    def __enter__(self) -> "Room":
        return self

    def __exit__(self, *_: object) -> None:
        self.give_back()

    def give_back(self) -> None:
        """The chunks that were written are charged for by then."""
        if give_back := self._give_back:
            self._give_back = None
            give_back()


def _in_blocks(size: int) -> int:
    return -(-size // BLOCK) * BLOCK


def _growth(entry: Entry, size: int) -> int:
    """A last chunk that grows is charged in full, though its new part may be only a hole."""
    index, rest = divmod(entry.attrs.size, CHUNK)
    if not rest or size <= entry.attrs.size or entry.states[index] in (ABSENT, HOLE):
        return 0
    return _in_blocks(min(CHUNK, size - index * CHUNK)) - _in_blocks(rest)


def _room_for(entry: Entry, size: int, start: int, end: int) -> int:
    needed = _growth(entry, size)
    for index in range(start // CHUNK, chunk_count(end) if start < end else 0):
        if index >= len(entry.states) or entry.states[index] in (ABSENT, HOLE):
            needed += _in_blocks(min(CHUNK, size - index * CHUNK))
    return needed


def _storable(entry: Entry, size: int, start: int, end: int) -> Span:
    """A chunk can take a change in part only if the rest of it is there."""

    def lacks_rest(offset: int) -> bool:
        index = offset // CHUNK
        is_covered = start <= index * CHUNK and end >= min(size, (index + 1) * CHUNK)
        return not is_covered and index < len(entry.states) and not entry.is_ready(index)

    first = min(end, (start // CHUNK + 1) * CHUNK) if lacks_rest(start) else start
    return first, max(first, (end - 1) // CHUNK * CHUNK) if end and lacks_rest(end - 1) else end


def _run_around(entry: Entry, index: int, states: set[int]) -> range:
    """The chunks on both sides of this one that have one of these states."""
    chunks, others = entry.states, _STATES - states
    start = max(chunks.rfind(state, 0, index) for state in others) + 1
    ends = [chunks.find(state, index) for state in others]
    return range(start, min([end for end in ends if end >= 0], default=len(chunks)))


class CopyUpdater:
    """Owns the room for one file's changes. What its cache file cannot take is marked absent."""

    def __init__(self, file: OpenFile, cache: Cache) -> None:
        self._file, self._cache = file, cache
        self._catalog, self._space = cache.catalog, cache.space

    async def reserve(self, size: int, start: int, end: int, insists: bool = False) -> Room:
        """For a change of these bytes that leaves this size. To insist is as in `secure_room`."""
        if not (entry := await self._entry_for(size)):
            return Room()
        await self._verify_edges(entry, size, start, end)
        if insists and self._file.handles.are_passed_through():
            return await self.secure_room(size, start, end)
        return await self._wait_for_room(entry, size, start, end)

    async def reserve_ahead(self, offset: int, length: int) -> tuple[Room, Span] | None:
        """For writes near `offset`, which may add about `length` bytes. Also says how near."""
        if not (entry := self._file.cached) or not entry.states:
            return Room(), (0, NO_END)
        index, count = min(offset // CHUNK, len(entry.states) - 1), len(entry.states)
        if entry.states[index] in (ABSENT, RESERVED):
            run = _run_around(entry, index, {ABSENT, RESERVED})
            return Room(entry), (
                run.start * CHUNK,
                run.stop * CHUNK if run.stop < count else NO_END,
            )
        if entry.states[index] == STORED or self._cache.disk.hangs:
            return None
        run = _run_around(entry, index, {READY, WRITTEN})
        end = offset + min(length, self._space.quota.limit // _SHARE_AHEAD)
        if (stop := _run_around(entry, index, {READY, WRITTEN, HOLE}).stop) < count:
            end = min(end, stop * CHUNK)
        end = min(max(end, min(run.stop * CHUNK, entry.attrs.size)), MAX_CACHED_SIZE)
        span, size = (run.start * CHUNK, end), max(end, entry.attrs.size)
        room = await self._take_room(entry, size, span, run.stop * CHUNK)
        return (room, span) if room.was_found else None

    async def secure_room(self, size: int, start: int, end: int) -> Room:
        """Passed-through readers cannot be told of a gap, so with them no room means ENOSPC."""
        if not (entry := self._file.cached) or not self._file.handles.are_passed_through():
            return Room(entry)
        room = await self._wait_for_room(entry, size, start, end)
        if not room.was_found and self._must_have_room(entry):
            logs.fault(entry.path, f"refused a write: {_NO_ROOM}")
            meters.errors.note_own(errno.ENOSPC, "its write found no room in the cache")
            raise os_error(errno.ENOSPC)
        return room

    async def follow(
        self, room: Room, size: int, spans: Sequence[tuple[int, int, bool]], head: bytes
    ) -> None:
        """The source has this size and these spans. Each says whether the room's spool took it."""
        file, entry = self._file, room.entry
        if not entry or entry is not file.cached or not room.spool:
            return self._follow_without_file(size)
        if size < entry.attrs.size:  # nobody may read past the end of the cache file
            self._resize_entry(entry, size, room)
        try:
            await room.spool.finish(size)
            if spans and file.copy.may_be_mapped:
                file.copy.note_mapping(await file.copy.is_mapped())
        except OSError as error:
            self.give_up(error)
            return file.copy.store_failed(entry, error)
        if entry is not file.cached:
            return self._follow_without_file(size)
        with file.changing():
            has_all = self._resize_entry(entry, size, room)
            if head:
                entry.set_head(head)
            for start, end, is_spooled in spans:
                first = min(max(start, room.start), end) if is_spooled else end
                last = max(min(end, room.end), first)
                self._note_stored(entry, first, last)
                self._forget(start, first)
                self._forget(last, end)
                has_all &= (first, last) == (start, end)
            room.give_back()
            self._catalog.recharge(entry)
            if not has_all and file.handles.are_passed_through():
                self.give_up()

    async def resize(self, size: int) -> None:
        with await self.reserve(size, 0, 0) as room:
            await self.follow(room, size, [], b"")

    async def refetch(self, start: int, end: int) -> None:
        file, entry = self._file, self._file.cached
        # In order, because a passed-through reader sees each piece as soon as it is written.
        while start < end and entry and entry is file.cached and (reader := file.source.reader):
            stop = min(end, (start // CHUNK + 1) * CHUNK)
            data = await reader.read_exactly(start, stop - start)
            is_hole = stop <= entry.attrs.size and entry.states[start // CHUNK] == HOLE
            if not (is_hole and data == bytes(len(data))):
                with await self.reserve(size := max(stop, entry.attrs.size), start, stop) as room:
                    if not room.was_found and self._must_have_room(entry):
                        logs.fault(entry.path, f"another machine has changed it, and {_NO_ROOM}")
                    spans = [(start, stop, room.spool is not None and room.spool.add(start, data))]
                    await self.follow(room, size, spans, b"" if start else data[:HEAD_BYTES])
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

    async def _entry_for(self, size: int) -> Entry | None:
        """One that has a cache file, and no row."""
        file = self._file
        entry = file.copy.current(written=not file.attrs.size)
        if not entry or size > MAX_CACHED_SIZE or self._cache.disk.hangs:
            return None
        await self._catalog.unsave(entry)
        if not size:
            self._catalog.note_emptied(entry)
        if not entry.exists:
            file.copy.note_mapping(False)
        return entry if await self._space.materialize(entry) else None

    async def _wait_for_room(self, entry: Entry, size: int, start: int, end: int) -> Room:
        """Only for passed-through readers is it tried more than once."""
        deadline = trio.current_time() + _ROOM_SECONDS
        while True:
            room = await self._take_room(entry, size, _storable(entry, size, start, end))
            if room.was_found or not self._must_have_room(entry) or trio.current_time() > deadline:
                return room
            await trio.sleep(_ROOM_PAUSE_SECONDS)
            if entry is not self._file.cached:
                return Room()

    def _must_have_room(self, entry: Entry) -> bool:
        is_read = entry is self._file.cached and self._file.handles.are_passed_through()
        return is_read and not self._catalog.problem

    async def _take_room(self, entry: Entry, size: int, span: Span, held_to: int = 0) -> Room:
        """The chunks of the span that lie before `held_to` have their room."""
        needed = _room_for(entry, size, max(span[0], held_to), span[1])
        only_written = eviction.is_unread(entry) and not self._file.handles.are_passed_through()
        claim = Claim.MODEST if only_written else Claim.OPEN
        if not await self._space.make_room(entry, needed, claim):
            return Room(entry)
        self._catalog.set_aside(entry, needed)
        return Room(entry, span, functools.partial(self._catalog.set_aside, entry, -needed))

    def _follow_without_file(self, size: int) -> None:
        entry = self._file.copy.live
        if not entry or entry.exists or size > MAX_CACHED_SIZE:
            return self.give_up()
        entry.resize(size, ABSENT)
        entry.replace(0, len(entry.states), HOLE, ABSENT)

    def _resize_entry(self, entry: Entry, size: int, room: Room) -> bool:
        """Returns whether it has kept its last chunk."""
        if not (fits := room.was_found or not _growth(entry, size)):
            entry.give_up_last_chunk(entry.attrs.size)
        if size != entry.attrs.size:
            entry.resize(size, HOLE)
        return fits

    def _note_stored(self, entry: Entry, start: int, end: int) -> None:
        for index in range(start // CHUNK, chunk_count(end) if start < end else 0):
            first = index * CHUNK
            is_covered = start <= first and end >= first + entry.length(index)
            # A write that was cut short leaves a part of a chunk that it was to replace.
            state = WRITTEN if is_covered or entry.is_ready(index) else RESERVED
            if entry.states[index] != state:
                entry.set(index, state)

    def _forget(self, start: int, end: int) -> None:
        if (entry := self._file.copy.live) and start < end:
            chunks = start // CHUNK, chunk_count(end)
            entry.replace(*chunks, HOLE, ABSENT)
            for state in (STORED, READY, WRITTEN):
                entry.replace(*chunks, state, RESERVED)
            if start < HEAD_BYTES:
                entry.set_head(b"")

    async def _verify_edges(self, entry: Entry, size: int, start: int, end: int) -> None:
        """A chunk can take a change in part only once the rest of it is known to be right."""
        edges = [start, end] if start < end else []
        if size != entry.attrs.size:
            edges.append(min(size, entry.attrs.size))
        for index in {edge // CHUNK for edge in edges if edge % CHUNK}:
            if index < len(entry.states) and entry.states[index] == STORED:
                await self._catalog.verify(entry, index)
