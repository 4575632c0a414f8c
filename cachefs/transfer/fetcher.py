"""The `Fetcher` of file/ports.py: reads that the fast path could not answer, and whole files."""

import functools
from collections.abc import Collection, Iterable

import trio

from cachefs.cache.cache import Cache
from cachefs.cache.disk import DiskHung
from cachefs.cache.entry import ABSENT, STORED, Entry
from cachefs.cache.eviction import Claim
from cachefs.errors import SourceChanged
from cachefs.file.open_file import OpenFile
from cachefs.file.ports import Turn
from cachefs.inodes.states import FOLLOWS_SOURCE, State
from cachefs.model import CHUNK
from cachefs.transfer.chunks import Chunks
from cachefs.transfer.read_ahead import LOADS_A_FILE, ReadAhead
from cachefs.transfer.spill import Spill
from cachefs.transfer.traffic import Traffic


class Fetcher:
    """Decides where each byte of one file comes from."""

    def __init__(
        self,
        file: OpenFile,
        chunks: Chunks,
        read_ahead: ReadAhead,
        spill: Spill,
        cache: Cache,
        traffic: Traffic,
    ) -> None:
        self._file, self._chunks, self._ahead, self._spill = file, chunks, read_ahead, spill
        self._cache, self._traffic = cache, traffic

    @property
    def loading(self) -> Collection[int]:
        return self._ahead.loads

    @property
    def was_read_through(self) -> bool:
        if not (entry := self._file.copy.entry):
            return False
        absent = entry.count(ABSENT)
        return not absent or (entry.was_refused and self._ahead.visits >= absent)

    async def connect(self, claim: Claim | None = None, insist: bool = True) -> None:
        await self._chunks.connect(claim, insist)

    async def read(self, offset: int, size: int) -> bytes:
        file, waited = self._file, False
        while True:
            await file.copy.load()
            if file.memory.is_used:
                return bytes(file.memory.data[offset : offset + size])
            if file.state in FOLLOWS_SOURCE:
                return await self._read_as_it_is(offset, size)
            epoch, end = file.copy.epoch, min(offset + size, file.attrs.size)
            parts, position = [], offset
            while position < end and epoch == file.copy.epoch:
                length = min(end, (position // CHUNK + 1) * CHUNK) - position
                part, missed = await self._read_in_chunk(position, length)
                waited |= missed
                if part is None:
                    break
                parts.append(part)
                position += length
            if position >= end:
                break
        if parts:
            file.comparer.note_read()
            was_fetched = self._cache.index.count_fetched(file.node.id, offset - position) > 0
            self._traffic.count_read(position - offset, waited, was_fetched)
        return b"".join(parts)

    async def load(self, index: int, claim: Claim) -> bool:
        while (entry := self._file.copy.current()) and index < len(entry.states):
            if entry.is_ready(index):
                return True
            await (load := self._ahead.load(entry, index, claim)).finished.wait()
            load.raise_error()
            if load.had_no_room:
                break
        return False

    async def load_all(
        self, claim: Claim, turn: Turn | None = None, only_owned: bool = False
    ) -> None:
        file, position, errors = self._file, 0, list[OSError]()

        async def work() -> None:
            nonlocal position
            while (entry := file.copy.current()) and not errors:
                if (index := entry.next_unready(position)) is None:
                    return
                position = index + 1
                if only_owned and not self._cache.replicas.owns(entry.path, index):
                    continue
                load = functools.partial(self.load, index, claim)
                try:
                    if not await (turn(load) if turn else load()):
                        position = len(entry.states)
                except OSError as error:
                    errors.append(error)

        if file.attrs.size <= CHUNK or file.is_whole:
            await work()
        else:
            async with trio.open_nursery() as nursery:
                for _ in range(LOADS_A_FILE):
                    nursery.start_soon(work)
        if errors:
            raise errors.pop()

    def read_ahead(self) -> None:
        self._ahead.widen()

    def pause(self, keep_buffers: bool = False) -> None:
        self._ahead.pause()
        if not keep_buffers:
            self._spill.drop()

    def cancel(self) -> None:
        self.pause()
        for load in self._ahead.loads.values():
            load.scope.cancel()

    async def until_loaded(self, chunks: Iterable[int]) -> None:
        for load in list(filter(None, map(self._ahead.loads.get, chunks))):
            await load.finished.wait()

    async def _read_as_it_is(self, offset: int, size: int) -> bytes:
        file = self._file
        while not (reader := file.source.reader):
            await self.connect()
        expected = max(0, min(size, file.attrs.size - offset))
        data = await reader.read(offset, size, expected, sync=file.state is State.BYPASSED)
        file.comparer.note_read()
        self._traffic.count_read(len(data), waited=True)
        return data

    async def _read_in_chunk(self, offset: int, size: int) -> tuple[bytes | None, bool]:
        """The bytes, or None to be asked again; and whether that meant waiting for the source."""
        file, (index, start) = self._file, divmod(offset, CHUNK)
        if file.state is State.DIVERGED:
            raise SourceChanged
        entry = None if self._cache.disk.hangs else file.copy.current()
        if entry and entry.attrs.size < offset + size:  # a truncation is under way
            async with file.lock.shared():
                await trio.lowlevel.checkpoint()
                return None, False
        if entry and entry.is_hidden(index):
            data = await file.check.confirm_chunk(entry, index) or b""
            return data[start : start + size] if len(data) >= start + size else None, True
        if entry and entry.is_ready(index):
            return await self._read_cached(entry, offset, size), False
        is_fetch = not entry or entry.states[index] != STORED
        return await self._read_missing(entry, offset, size), is_fetch

    async def _read_missing(self, entry: Entry | None, offset: int, size: int) -> bytes | None:
        file, (index, start), load = self._file, divmod(offset, CHUNK), None
        epoch, has_advanced = file.copy.epoch, self._ahead.move_cursor(index)
        if entry and index not in self._spill.loads:
            load = self._ahead.load_for_read(entry, offset)
            if has_advanced and not entry.was_refused:
                self._ahead.widen()
            await load.arrived.wait()
            if has_advanced and entry.was_refused and not load.had_no_room:
                self._ahead.widen()
        if not load or load.had_no_room:
            if load:
                self._traffic.count_roomless_read()
            if not (load := self._spill.load_for_read(offset, size)):
                return await self._chunks.fetch_unstored(offset, size)
            await load.arrived.wait()
        load.raise_error()
        if load.data is None or epoch != file.copy.epoch:
            return None
        if len(load.data) < start + size:  # it was fetched before the file grew
            self._spill.drop()
            await load.finished.wait()
            return None
        return load.data[start : start + size]

    async def _read_cached(self, entry: Entry, offset: int, size: int) -> bytes | None:
        file, cache, epoch = self._file, self._cache, self._file.copy.epoch
        try:
            return await cache.disk.run(lambda: cache.store.read(entry.id, offset, size))
        except DiskHung:
            return None
        except OSError as error:
            is_unchanged = epoch == file.copy.epoch and not file.lock.is_exclusive
            if is_unchanged and entry is file.copy.entry:
                file.copy.drop(error)
            return None
