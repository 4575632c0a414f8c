"""The reads that the C front could not answer."""

import trio

from cachefs.cache.disk import Disk, DiskHung
from cachefs.cache.entry import STORED, Entry
from cachefs.cache.store import Store
from cachefs.errors import SourceChanged
from cachefs.file.comparing import note_witness
from cachefs.file.copies import Copies
from cachefs.file.fetching import Fetching
from cachefs.file.filling import Filling
from cachefs.file.open_file import Load, OpenFile
from cachefs.file.state import FOLLOWS_SOURCE, IN_MEMORY, RETIRED, State
from cachefs.file.streaming import note_miss
from cachefs.file.traffic import Traffic
from cachefs.model import CHUNK, Spawn, chunk_count
from cachefs.native.index import Index

# Chunks read ahead into memory, for files that have no room: for one reader, and for all.
_SPILL_AHEAD = 2
_MAX_SPILLED = 48


class Reading:
    def __init__(
        self,
        fetching: Fetching,
        filling: Filling,
        copies: Copies,
        index: Index,
        store: Store,
        disk: Disk,
        traffic: Traffic,
        spawn: Spawn,
    ) -> None:
        self._fetching, self._filling, self._copies = fetching, filling, copies
        self._index, self._store, self._disk = index, store, disk
        self._traffic, self._spawn = traffic, spawn
        self._spilled = 0

    async def read(self, file: OpenFile, offset: int, size: int) -> bytes:
        waited = False
        while True:
            await self._copies.load(file)
            if file.state in IN_MEMORY:
                return bytes(file.local[offset : offset + size])
            if file.state in FOLLOWS_SOURCE:
                return await self._read_as_it_is(file, offset, size)
            epoch, end = file.epoch, min(offset + size, file.attrs.size)
            parts, position = [], offset
            while position < end and epoch == file.epoch:
                length = min(end, (position // CHUNK + 1) * CHUNK) - position
                part, missed = await self._read_in_chunk(file, position, length)
                waited |= missed
                if part is None:
                    break
                parts.append(part)
                position += length
            if position >= end:
                break
        if parts:
            file.was_read = True
            was_fetched = self._index.count_fetched(file.node.id, offset - position) > 0
            self._traffic.count_read(position - offset, waited, was_fetched)
        return b"".join(parts)

    def drop_spilled(self, file: OpenFile, keep: range = range(0)) -> None:
        spilled = file.fill.spilled
        for index in [index for index in spilled if index not in keep]:
            spilled.pop(index).scope.cancel()
            self._spilled -= 1

    async def _read_as_it_is(self, file: OpenFile, offset: int, size: int) -> bytes:
        while not file.reader:
            await self._fetching.connect(file)
        expected = max(0, min(size, file.attrs.size - offset))
        data = await file.reader.read(offset, size, expected, sync=file.state is State.BYPASSED)
        file.was_read = True
        self._traffic.count_read(len(data), waited=True)
        return data

    async def _read_in_chunk(
        self, file: OpenFile, offset: int, size: int
    ) -> tuple[bytes | None, bool]:
        """The bytes, or None to be asked again; and whether that meant waiting for the source."""
        index, start = divmod(offset, CHUNK)
        if file.state is State.DIVERGED:
            raise SourceChanged
        entry = None if self._disk.hangs else self._copies.current(file)
        if entry and entry.attrs.size < offset + size:  # a truncation is under way
            async with file.gate.fetch():
                await trio.lowlevel.checkpoint()
                return None, False
        if entry and entry.is_hidden(index):
            data = await self._fetching.confirm(file, entry, index) or b""
            return data[start : start + size] if len(data) >= start + size else None, True
        if entry and entry.is_ready(index):
            return await self._read_cached(file, entry, offset, size), False
        is_fetch = not entry or entry.states[index] != STORED
        epoch, has_advanced = file.epoch, self._move_cursor(file, index)
        load = None
        if entry and index not in file.fill.spilled:
            load = self._filling.start(file, entry, index, None, note_miss(file, entry, offset))
            if has_advanced and not entry.was_refused:
                self._filling.encourage(file)
            await load.arrived.wait()
            if has_advanced and entry.was_refused and not load.had_no_room:
                self._filling.encourage(file)
        if not load or load.had_no_room:
            self._traffic.roomless_reads += bool(load)
            if not (load := self._spill(file, index, offset, size)):
                return await self._read_direct(file, offset, size), True
            await load.arrived.wait()
        if load.error:
            raise OSError(*load.error.args)
        if load.data is None or epoch != file.epoch:
            return None, is_fetch
        if len(load.data) < start + size:  # it was fetched before the file grew
            self.drop_spilled(file)
            await load.finished.wait()
            return None, is_fetch
        return load.data[start : start + size], is_fetch

    def _move_cursor(self, file: OpenFile, index: int) -> bool:
        fill = file.fill
        if index == fill.cursor - 1:
            return False
        fill.visits += 1
        fill.rereads += index < fill.highest - _SPILL_AHEAD
        fill.cursor, fill.highest, fill.zero_run = index + 1, max(index, fill.highest), 0
        return True

    async def _read_cached(
        self, file: OpenFile, entry: Entry, offset: int, size: int
    ) -> bytes | None:
        epoch = file.epoch
        try:
            return await self._disk.run(lambda: self._store.read(entry.id, offset, size))
        except DiskHung:
            return None
        except OSError as error:
            if epoch == file.epoch and not file.gate.changing and entry is file.entry:
                self._copies.drop(file, error)
            return None

    async def _read_direct(self, file: OpenFile, offset: int, size: int) -> bytes | None:
        await self._fetching.connect(file)
        async with file.gate.fetch():
            if data := await self._fetching.fetch(file, offset, size):
                note_witness(file, offset, data)
            return data

    def _spill(self, file: OpenFile, index: int, offset: int, size: int) -> Load | None:
        fill = file.fill
        if fill.spilled_epoch != file.epoch:
            fill.spilled_epoch = file.epoch
            self.drop_spilled(file)
        in_order = fill.read_ends.count(offset) and len(fill.read_ends) > 1
        entry = None if self._disk.hangs else file.cached
        # Else a stream would fetch its first reads twice: alone, and with the rest of their chunk.
        is_first = not fill.read_ends and file.attrs.size > CHUNK
        may_start = is_first and index == (entry.next_unready(0) if entry else 0)
        fill.read_ends.append(offset + size)
        if (in_order or may_start) and file.state not in RETIRED:
            end = index + 1 + (_SPILL_AHEAD if in_order else 0)
            ahead = range(index, min(end, chunk_count(file.attrs.size)))
            self.drop_spilled(file, keep=range(index - 1, ahead.stop + 1))
            for wanted in ahead:
                is_cached = entry and wanted < len(entry.states) and entry.is_ready(wanted)
                if wanted not in fill.spilled and not is_cached and self._spilled < _MAX_SPILLED:
                    self._spilled += 1
                    fill.spilled[wanted] = load = Load()
                    self._spawn(self._load_spilled, file, wanted, load)
        return fill.spilled.get(index)

    async def _load_spilled(self, file: OpenFile, index: int, load: Load) -> None:
        """It is cancelled before its file is closed."""
        offset = index * CHUNK
        try:
            with load.scope:
                await trio.lowlevel.checkpoint_if_cancelled()
                size = min(CHUNK, file.attrs.size - offset)
                load.data = await self._read_direct(file, offset, size) if size > 0 else None
        except OSError as error:
            load.error = error.with_traceback(None)
        if load.data is None and file.fill.spilled.get(index) is load:
            del file.fill.spilled[index]
            self._spilled -= 1
        load.arrived.set()
        load.finished.set()
