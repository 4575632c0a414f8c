"""The `Fetcher` of file/ports.py: reads that the fast path could not answer, and whole files."""

import functools
from collections.abc import Collection, Iterable

import trio

from cachefs.cache.cache import Cache
from cachefs.cache.disk import DiskHung
from cachefs.cache.entry import ABSENT, STORED, Entry
from cachefs.cache.eviction import Claim
from cachefs.errors import SourceChanged
from cachefs.file.comparer import Witness
from cachefs.file.open_file import OpenFile
from cachefs.file.ports import Turn
from cachefs.inodes.states import FOLLOWS_SOURCE, State
from cachefs.model import CHUNK
from cachefs.source.chunks import STRIPE_CHUNKS
from cachefs.transfer.loads import Purpose
from cachefs.transfer.origin import Origin
from cachefs.transfer.read_ahead import LOADS_A_FILE, ReadAhead
from cachefs.transfer.traffic import Traffic


class Fetcher:
    """Decides where each byte of one file comes from."""

    def __init__(
        self, file: OpenFile, origin: Origin, read_ahead: ReadAhead, cache: Cache, traffic: Traffic
    ) -> None:
        self._file, self._origin, self._ahead = file, origin, read_ahead
        self._loads, self._watch = read_ahead.loads, read_ahead.watch
        self._cache, self._traffic = cache, traffic

    @property
    def loading(self) -> Collection[int]:
        return self._loads.under_way

    @property
    def was_read_through(self) -> bool:
        if not (entry := self._file.copy.entry):
            return False
        absent = entry.count(ABSENT)
        return not absent or (entry.was_refused and self._ahead.visits >= absent)

    async def connect(self, claim: Claim | None = None, insist: bool = True) -> None:
        file, space = self._file, self._cache.space
        if file.source.reader:
            return
        await self._origin.connect(insist)
        is_new = file.state is State.STABLE and not file.cached and file.node.parent
        if claim is None or not is_new or file.attrs.size > CHUNK:
            return
        if file.attrs.size:
            await self.load(0, claim)
        elif (entry := file.copy.current()) and await space.make_room(entry, 0, claim):
            await space.materialize(entry)

    async def read(self, offset: int, size: int) -> bytes:
        file, waited = self._file, False
        if (length := min(size, file.attrs.size - offset)) > 0 and not file.memory.is_used:
            self._ahead.note_read(offset, length)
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

    async def load(self, index: int, claim: Claim, count: int = 1) -> bool:
        while (entry := self._file.copy.current()) and index < len(entry.states):
            end = min(index + count, len(entry.states))
            if (first := entry.next_unready(index, end)) == end:
                return True
            load = self._ahead.order(entry, range(first, end), claim)
            await load.finished.wait()
            load.raise_error()
            if load.had_no_room and load.purpose is Purpose.ORDER:
                break
        return False

    async def load_all(
        self, claim: Claim, turn: Turn | None = None, only_owned: bool = False
    ) -> None:
        file, position, errors = self._file, 0, list[OSError]()

        async def work() -> None:
            nonlocal position
            while (entry := file.copy.current()) and not errors:
                total = len(entry.states)
                if (index := entry.next_unready(position, total)) == total:
                    return
                count = min(self._ahead.longest_run(), STRIPE_CHUNKS - index % STRIPE_CHUNKS)
                position = index + count
                if only_owned and not self._cache.replicas.owns(entry.path, index):
                    continue
                load = functools.partial(self.load, index, claim, count)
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

    def note_change(self) -> None:
        self._watch.note_change()
        self._loads.drop_outdated()

    def pause(self, keep_buffers: bool = False) -> None:
        self._watch.collect()
        self._ahead.pause(keep_buffers)
        if keep_buffers:
            self._ahead.settle()

    def cancel(self) -> None:
        self.pause()
        self._ahead.settle()
        self._loads.cancel()
        self._watch.end()

    async def until_loaded(self, chunks: Iterable[int]) -> None:
        for load in set(filter(None, map(self._loads.under_way.get, chunks))):
            await load.finished.wait()

    async def _read_as_it_is(self, offset: int, size: int) -> bytes:
        file = self._file
        while not (reader := file.source.reader):
            await self.connect()
        expected = max(0, min(size, file.attrs.size - offset))
        data = await reader.read(offset, size, expected, sync=file.state is State.BYPASSED)
        # A client that learns of growth during a read can give the padding of its last page.
        if data.find(0, expected) >= 0:
            await file.check.ask_source(sync=False)  # which has the client's old pages dropped
            data = await (file.source.reader or reader).read(offset, len(data), len(data))
        file.comparer.note_read()
        if data and file.state in (State.SETTLING, State.STABLE):  # its handles may get a version
            file.comparer.note_witness(Witness.of(offset, data))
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
        file, index, epoch = self._file, offset // CHUNK, self._file.copy.epoch
        self._loads.drop_outdated()
        if load := self._ahead.load_for_miss(entry, offset, size):
            await load.arrived.wait()
        if not load or load.had_no_room:
            self._traffic.count_roomless_reads(bool(entry))
            if not (load and load.block) and (load := self._ahead.load_in_window(index)):
                await load.arrived.wait()
        if not load:
            load = await self._loads.fetch_exactly(offset, size)
            self._ahead.note_exact_read()
        load.raise_error()
        if load.block and load.age[0] == epoch == file.copy.epoch and offset + size <= load.end:
            return bytes(load.block[offset - load.offset :][:size])
        await load.finished.wait()
        self._loads.drop(lambda kept: kept is load and index in kept.chunks)
        return None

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
