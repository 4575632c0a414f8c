"""Reads of one file in use, and the background fill that runs ahead of them."""

import collections
import contextlib
from collections.abc import Callable

import trio

from cachefs import logs
from cachefs.cache.content import Content
from cachefs.cache.context import MAX_FILLS, MAX_SPILLED
from cachefs.cache.entry import HOLE, READY, RESERVED, STORED, Entry, hash_of
from cachefs.cache.eviction import Claim
from cachefs.errors import SourceChanged
from cachefs.model import CHUNK, chunk_count
from cachefs.storage.source_file import SourceFile

_FILLS_A_FILE = 4
_FIRST_CREDIT = 2
_MAX_CREDIT = 1 << 20
# A fill would make each write wait for the chunks in flight.
_PAUSE_AFTER_WRITE_SECONDS = 1.0
# A file larger than the cache takes room from others only once it is plainly read again.
_REREADS_TO_CLAIM = 8
# A source that hides holes would have a vast, empty file filled for days.
_MAX_ZERO_RUN = 16
_SPILL_AHEAD = 2


class _Load:
    """One chunk on its way. All who want it share it."""

    def __init__(self) -> None:
        self.arrived = trio.Event()
        self.finished = trio.Event()
        self.data: bytes | None = None
        self.error: OSError | None = None
        self.scope = trio.CancelScope()


class Reading:
    def __init__(self, content: Content, owe: Callable[[int], int]) -> None:
        """`owe` is `Leases.owe` for its node."""
        self._content, self._context, self._owe = content, content.context, owe
        self._loads: dict[int, _Load] = {}
        # Chunks with no room on the disk, held in memory for a reader that goes in order.
        self._spilled: dict[int, _Load] = {}
        self._read_ends: collections.deque[int] = collections.deque(maxlen=8)
        self._cursor = self._highest = self._rereads = self._zero_run = 0
        self._ramp = self._credit = 0
        self._changes = content.changes

    @property
    def is_busy(self) -> bool:
        return bool(self._loads)

    async def read(self, offset: int, size: int) -> bytes | bytearray:
        content = self._content
        if content.live:
            return await self.read_live(offset, size, SourceFile.read)
        while True:
            changes, end = content.changes, min(offset + size, content.attrs.size)
            parts, position, waited = [], offset, False
            while position < end and changes == content.changes:
                length = min(end, (position // CHUNK + 1) * CHUNK) - position
                part, missed = await self._read_in_chunk(position, length)
                if part is not None:
                    parts.append(part)
                    position += length
                waited |= missed
            if position >= end:
                break
        if parts:
            was_fetched = self._owe(offset - position) > 0
            self._context.count_read(position - offset, waited, was_fetched)
        return parts[0] if len(parts) == 1 else b"".join(parts)

    async def read_live(
        self, offset: int, size: int, read: Callable[[SourceFile, int, int], bytes]
    ) -> bytes:
        content = self._content
        expected = max(0, min(size, content.attrs.size - offset))
        with contextlib.closing((await content.open_reader()).share()) as reader:
            data = await self._context.source.fetch(
                content.who, lambda: read(reader, offset, size), content.key(), expected
            )
        self._context.count_read(len(data), waited=True)
        return data

    def encourage(self, factor: int = 2) -> None:
        """Let the fill go further. It starts small, so that a look at a header stays cheap."""
        self._ramp = min(max(_FIRST_CREDIT, factor * self._ramp), _MAX_CREDIT)
        self._credit = self._ramp
        self._pump()

    def pause(self) -> None:
        self._credit = 0
        self.drop_spilled()

    def cancel(self) -> None:
        self.pause()
        for load in self._loads.values():
            load.scope.cancel()

    def drop_spilled(self, keep: range = range(0)) -> None:
        for index in [index for index in self._spilled if index not in keep]:
            self._spilled.pop(index).scope.cancel()
            self._context.spilled -= 1

    async def load_chunk(self, index: int, claim: Claim) -> bool:
        """Make one chunk ready. False if it has no room."""
        while (entry := self._content.current_entry()) and index < len(entry.states):
            if entry.is_ready(index):
                return True
            if not (load := self._loads.get(index) or self._start(entry, index, claim)):
                break
            await load.finished.wait()
            if load.error:
                raise OSError(*load.error.args)
        return False

    async def _read_in_chunk(self, offset: int, size: int) -> tuple[bytes | bytearray | None, bool]:
        """The bytes, or None to be asked again; and whether that meant waiting for the source."""
        content, (index, start) = self._content, divmod(offset, CHUNK)
        if content.diverged:
            raise SourceChanged
        entry = content.current_entry()
        if entry and entry.is_ready(index):
            return await self._read_cached(entry, offset, size), False
        is_fetch = not entry or entry.states[index] != STORED
        if is_fetch and content.stale and not content.reader:
            raise SourceChanged
        if index != self._cursor - 1:
            self._rereads += index < self._highest - _SPILL_AHEAD
            self._cursor, self._highest = index + 1, max(index, self._highest)
            self._zero_run, advanced = 0, True
        else:
            advanced = False
        load = self._loads.get(index)
        if not load and entry and index not in self._spilled:
            load = self._start(entry, index, self._claim())
        if load and advanced:
            self.encourage()
        if not (load := load or self._spill(index, offset, size)):
            return await self._read_direct(offset, size), True
        changes = content.changes
        await load.arrived.wait()
        if load.error:
            raise OSError(*load.error.args)
        if load.data is None or changes != content.changes:
            return None, is_fetch
        if len(load.data) < start + size:  # it was fetched before the file grew
            self.drop_spilled()
            await load.finished.wait()
            return None, is_fetch
        return load.data[start : start + size], is_fetch

    async def _read_cached(self, entry: Entry, offset: int, size: int) -> bytes | bytearray | None:
        content, store = self._content, self._context.catalog.store
        if (data := store.read_if_in_memory(entry.id, offset, size)) is not None:
            return data
        changes = content.changes
        try:
            return await self._context.on_disk(lambda: store.read(entry.id, offset, size))
        except OSError as error:
            if changes == content.changes and not content.gate.changing:
                content.drop_entry(entry, error)
            return None

    async def _read_direct(self, offset: int, size: int) -> bytes | None:
        content = self._content
        await content.open_reader()
        async with content.gate.fetch():
            if not content.reader or offset + size > content.attrs.size:
                return None
            return await content.read_source(offset, size)

    def _claim(self) -> Claim:
        fits = self._content.attrs.size <= self._context.space.limit
        return Claim.OPEN if fits or self._rereads >= _REREADS_TO_CLAIM else Claim.MODEST

    def _spill(self, index: int, offset: int, size: int) -> _Load | None:
        content, context = self._content, self._context
        if self._changes != content.changes:
            self._changes = content.changes
            self.drop_spilled()
        in_order = self._read_ends.count(offset) and len(self._read_ends) > 1
        self._read_ends.append(offset + size)
        if in_order:
            ahead = range(index, min(index + 1 + _SPILL_AHEAD, chunk_count(content.attrs.size)))
            self.drop_spilled(keep=range(index - 1, ahead.stop))
            entry = content.entry
            for wanted in ahead:
                known = wanted in self._spilled or (entry and entry.is_ready(wanted))
                if not known and context.spilled < MAX_SPILLED:
                    context.spilled += 1
                    self._spilled[wanted] = load = _Load()
                    context.nursery.start_soon(self._load_spilled, wanted, load)
        return self._spilled.get(index)

    async def _load_spilled(self, index: int, load: _Load) -> None:
        offset = index * CHUNK
        try:
            with load.scope:
                size = min(CHUNK, self._content.attrs.size - offset)
                load.data = await self._read_direct(offset, size) if size > 0 else None
        except OSError as error:
            load.error = error.with_traceback(None)
        if load.data is None and self._spilled.get(index) is load:
            del self._spilled[index]
            self._context.spilled -= 1
        load.arrived.set()
        load.finished.set()

    def _pump(self) -> None:
        content, context = self._content, self._context
        entry = content.entry
        if not entry or entry.gone or content.stale:
            return
        if trio.current_time() - content.changed_at < _PAUSE_AFTER_WRITE_SECONDS:
            return
        while self._credit and len(self._loads) < _FILLS_A_FILE and self._zero_run < _MAX_ZERO_RUN:
            index = self._next_to_fill(entry, self._cursor)
            if index is None and (index := self._next_to_fill(entry, 0)) is None:
                return
            if context.fills >= MAX_FILLS:
                context.starved[self._pump] = None
                return
            if not self._start(entry, index, self._claim(), background=True):
                self._credit = 0
                return
            self._credit -= 1

    def _next_to_fill(self, entry: Entry, start: int) -> int | None:
        index = entry.next_unready(start)
        while index is not None and index in self._loads:
            index = entry.next_unready(index + 1)
        return index

    def _start(
        self, entry: Entry, index: int, claim: Claim, background: bool = False
    ) -> _Load | None:
        context = self._context
        if entry.states[index] != STORED and not context.space.reserve(entry, index, claim):
            return None
        self._loads[index] = load = _Load()
        context.fills += background
        context.nursery.start_soon(self._load, entry, index, load, background)
        return load

    async def _load(self, entry: Entry, index: int, load: _Load, background: bool) -> None:
        content, context = self._content, self._context
        try:
            with load.scope:
                if index < len(entry.states) and entry.states[index] != STORED:
                    await content.open_reader()
                async with content.gate.fetch():
                    state = entry.states[index] if index < len(entry.states) else None
                    if entry.gone:
                        pass
                    elif state == STORED:
                        await self._verify(entry, index)
                    elif state == RESERVED and content.reader:
                        await self._fetch(entry, index, load)
        except OSError as error:
            load.error, self._credit = error.with_traceback(None), 0
        finally:
            del self._loads[index]
            context.fills -= background
            load.arrived.set()
            load.finished.set()
        content.publish()
        while context.starved and context.fills < MAX_FILLS:
            del context.starved[pump := next(iter(context.starved))]
            pump()
        self._pump()

    async def _verify(self, entry: Entry, index: int) -> None:
        digest = None
        with contextlib.suppress(OSError):
            digest = await self._context.hash_chunk(entry, index)
        if digest == entry.hashes[index]:
            entry.set(index, READY, entry.hashes[index])
        elif not entry.gone:
            logs.fault(entry.path, "its cached copy was damaged; fetching it again")
            entry.set(index, RESERVED)

    async def _fetch(self, entry: Entry, index: int, load: _Load) -> None:
        content, store = self._content, self._context.catalog.store
        load.data = data = await content.read_source(index * CHUNK, entry.length(index))
        self._owe(len(data))
        load.arrived.set()
        may_be_hole = content.is_sparse

        def put() -> int | None:
            if (
                may_be_hole
                and data == bytes(len(data))
                and store.is_hole(entry.id, index * CHUNK, len(data))
            ):
                return None
            store.write(entry.id, index * CHUNK, data)
            return hash_of(data)

        try:
            digest = None if entry.gone else await self._context.on_disk(put)
        except OSError as error:
            content.store_failed(entry, error)
            return
        if not entry.gone:
            entry.set(index, *((HOLE,) if digest is None else (READY, digest)))
            self._zero_run = self._zero_run + 1 if digest is None else 0
            self._context.catalog.recharge(entry)
