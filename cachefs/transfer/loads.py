"""Runs of one file's bytes on their way: room is found, they are fetched, and then stored.

The READs that wait are answered as soon as a run has arrived. A chunk is ready only once the cache
file has it, so a daemon that is killed in between leaves nothing wrong.
"""

import enum
from collections.abc import Callable

import trio

from cachefs import logs
from cachefs.cache.cache import Cache
from cachefs.cache.disk import DiskHung
from cachefs.cache.entry import ABSENT, HOLE, READY, RESERVED, STORED, Entry
from cachefs.cache.eviction import Claim
from cachefs.errors import CACHE_DISK_FAULTS
from cachefs.file.open_file import OpenFile
from cachefs.inodes.states import CACHING, RETIRED
from cachefs.model import CHUNK, Spawn, chunk_count
from cachefs.native import engine, runs
from cachefs.native.runs import Run
from cachefs.source.chunks import Arrival
from cachefs.transfer.allowance import Allowance
from cachefs.transfer.origin import Origin
from cachefs.transfer.streams import Stream


class Purpose(enum.Enum):
    READ = "just the bytes that a reader waits for, which have no room"
    MISS = "the chunk that a reader waits for, if it has room"
    STREAM = "chunks ahead of a reader that goes in order, with room or without"
    FILL = "chunks that nobody has asked for, if they have room"
    ORDER = "chunks that a command or a peer waits for, if they have room"


class Load:
    """Owns the outcome of one fetch, which all who want those bytes share. `Loads` writes it."""

    def __init__(
        self, purpose: Purpose, offset: int, size: int, claim: Claim, stream: Stream | None = None
    ) -> None:
        self.purpose, self.offset, self.size, self.claim = purpose, offset, size, claim
        self.stream = stream  # the bytes stay in memory until it has passed them
        self.asked_chunks = self.chunks  # it may be cut short
        self.scope = trio.CancelScope()
        self.native_run: Run | None = None
        self.arrived, self.finished = trio.Event(), trio.Event()
        self.block: memoryview | None = None
        self.age = 0, 0  # of the file when the block arrived
        self.error: OSError | None = None
        self.counts_on_room = self.had_no_room = self.was_short_of_room = False
        self.fetched_bytes, self.fetch_seconds = 0, 0.0
        self.ends_in_holes = 0

    @property
    def end(self) -> int:
        return self.offset + self.size

    @property
    def chunks(self) -> range:
        return range(self.offset // CHUNK, chunk_count(self.end))

    @property
    def is_ahead(self) -> bool:
        return self.purpose in (Purpose.STREAM, Purpose.FILL)

    def raise_error(self) -> None:
        if self.error:
            raise OSError(*self.error.args)


class Loads:
    """Owns one file's loads, from their start until their bytes leave memory."""

    def __init__(
        self,
        file: OpenFile,
        origin: Origin,
        cache: Cache,
        allowance: Allowance,
        spawn: Spawn,
        on_step: Callable[[Load], None],
    ) -> None:
        """`on_step` hears when a load has arrived, and when it has finished."""
        self._file, self._origin, self._cache, self._allowance = file, origin, cache, allowance
        self._spawn, self._on_step = spawn, on_step
        self.under_way: dict[int, Load] = {}  # by chunk
        self.fetching: set[Load] = set()
        self._kept: dict[int, Load] = {}
        self._storing = trio.StrictFIFOLock()  # the disk's file system would only spin

    @property
    def is_empty(self) -> bool:
        return not (self.under_way or self._kept)

    def at(self, index: int) -> Load | None:
        return self.under_way.get(index) or self._kept.get(index)

    def start(self, entry: Entry | None, load: Load) -> Load:
        load.counts_on_room = entry is not None and not entry.was_refused
        self.under_way |= dict.fromkeys(load.chunks, load)
        self.fetching.add(load)
        self._count(load, load.size)
        self._spawn(self._see_through, entry, load)
        return load

    async def fetch_exactly(self, offset: int, size: int) -> Load:
        """In the caller's task, since nobody else waits for it."""
        load = Load(Purpose.READ, offset, size, Claim.FREE)
        try:
            await self._origin.connect()
            async with self._file.lock.shared():
                await self._fetch(None, load)
        finally:
            if load.native_run:
                load.native_run.end()
        load.finished.set()
        return load

    def cancel(self) -> None:
        """What has arrived is stored first: its reader may have closed the file at the reply."""
        for load in self.fetching:
            if not load.native_run or load.native_run.stop():
                load.scope.cancel()

    def drop(self, is_spent: Callable[[Load], bool]) -> None:
        """Free the loads that only stay in memory."""
        for load in set(self._kept.values()):
            if is_spent(load):
                for index in load.chunks:
                    del self._kept[index]
                self._free(load)

    def drop_outdated(self) -> None:
        if self._kept:
            self.drop(lambda load: load.age != self._age())

    def _age(self) -> tuple[int, int]:
        return self._file.copy.epoch, self._file.check.mixtures

    def _count(self, load: Load, size: int) -> None:
        if load.is_ahead:
            self._allowance.memory.count(load.stream or self, size)

    def _free(self, load: Load) -> None:
        if load.native_run:
            load.native_run.end()
        load.native_run = None
        self._count(load, -load.size)

    def _shorten(self, load: Load, count: int) -> None:
        """Those who wait for the other chunks ask again."""
        for index in load.chunks[count:]:
            del self.under_way[index]
        size = min(load.size, count * CHUNK)
        self._count(load, size - load.size)
        load.size = size

    async def _see_through(self, entry: Entry | None, load: Load) -> None:
        try:
            with load.scope:
                await trio.lowlevel.checkpoint_if_cancelled()
                await self._load(entry, load)
        except OSError as error:
            load.error = error.with_traceback(None)
        self.fetching.discard(load)
        for index in load.chunks:
            del self.under_way[index]
        if load.native_run and load.block is not None:
            load.native_run.let_through()
        if load.stream and load.block is not None and load.age == self._age():
            self._kept |= dict.fromkeys(load.chunks, load)
        else:
            self._free(load)
        load.arrived.set()
        load.finished.set()
        self._on_step(load)

    async def _load(self, entry: Entry | None, load: Load) -> None:
        file = self._file
        if entry and _states(entry, load)[:1] == bytes([STORED]):
            async with file.lock.shared():
                await file.check.wait()
                return await self._verify(entry, load)
        await self._origin.connect()
        may_store = await self._allowance.backlog.admit(is_patient=load.purpose is Purpose.ORDER)
        async with file.lock.shared():
            await file.check.wait()
            if entry and not self._keep_wanted(entry, load, (ABSENT, RESERVED)):
                return
            if entry and file.state not in RETIRED:
                for index in load.chunks if entry.doubts else ():
                    entry.confirm(index, entry.doubts)  # it gets newer bytes than the doubt
                entry.mark_mixed()
            if entry and may_store and (count := await self._reserve(entry, load)):
                self._shorten(load, count)
                return await self._fetch_and_store(entry, load)
            load.had_no_room = True
            # A window that counted on room is laid out anew, and may not reach this far.
            is_void = load.counts_on_room and entry is not None and entry.was_refused
            if load.purpose is Purpose.STREAM and not is_void:
                await self._fetch(None, load)

    def _keep_wanted(self, entry: Entry, load: Load, wanted: tuple[int, ...]) -> bool:
        """The file may have changed while the load waited. Returns whether any of it is left."""
        states = b"" if entry.gone else _states(entry, load)
        count = len(states) - len(states.lstrip(bytes(wanted)))
        end = min((load.chunks.start + count) * CHUNK, entry.attrs.size)
        if not count or end > load.end:
            return False
        self._shorten(load, count)
        return end == load.end

    async def _reserve(self, entry: Entry, load: Load) -> int:
        """Returns how many of its chunks have room, from the first on."""
        cache, chunks, done = self._cache, load.chunks, 0
        while done < len(chunks) and not cache.disk.hangs:
            count = min(len(chunks) - done, cache.space.quota.free // CHUNK)
            load.was_short_of_room |= not count
            if not await cache.replicas.reserve(entry, chunks[done], load.claim, max(1, count)):
                break
            done += max(1, count)
        return done

    async def _fetch(self, entry: Entry | None, load: Load) -> Arrival | None:
        """With an entry, the bytes are going to be stored."""
        file, started = self._file, trio.current_time()
        await file.check.wait()
        if file.state not in CACHING or load.end > file.attrs.size:
            return None
        # A job that has read a file to its end may rely on finding it cached.
        holds_the_end = bool(entry) and load.end == file.attrs.size
        load.native_run = Run(file.node.id, load.offset, load.size, bool(entry), holds_the_end)
        if not (arrival := await self._origin.fetch(load.native_run)):
            return None
        if not (entry and entry.held()):
            self._origin.note_witness(load.offset, arrival)
        load.fetched_bytes, load.fetch_seconds = load.size, trio.current_time() - started
        load.block, load.age = arrival.block, self._age()
        load.native_run.deliver(arrival.block)
        return arrival

    async def _fetch_and_store(self, entry: Entry, load: Load) -> None:
        file, count_fetched = self._file, self._cache.index.count_fetched
        count_fetched(node := file.node.id, load.size)  # before its first READ is answered
        try:
            arrival = await self._fetch(entry, load)
        finally:
            if load.block is None:
                count_fetched(node, -load.size)
        if not arrival:
            return
        self.fetching.discard(load)
        if load.end < file.attrs.size:
            load.arrived.set()
        with self._allowance.backlog.holding(load.size):
            self._on_step(load)
            async with self._storing:
                try:
                    await self._store(entry, load, arrival)
                except OSError as error:
                    file.copy.store_failed(entry, error)
                    self._origin.note_witness(load.offset, arrival)

    async def _store(self, entry: Entry, load: Load, arrival: Arrival) -> None:
        if entry.gone:
            return self._origin.note_witness(load.offset, arrival)
        order = runs.store_block(arrival.block, entry.id, load.offset, self._origin.is_sparse)
        holes = await engine.outcome(order)
        if entry.gone:
            return
        with entry.changing():
            for at, (index, digest) in enumerate(zip(load.chunks, arrival.digests, strict=True)):
                # An append elsewhere may have made the chunk longer meanwhile.
                if _is_same_chunk(entry, load, index, RESERVED):
                    if not index:
                        entry.set_head(arrival.block)
                    is_hole = holes >> at & 1
                    entry.set(index, *((HOLE,) if is_hole else (READY, digest)))
                    load.ends_in_holes = (load.ends_in_holes + 1) * is_hole
        self._cache.catalog.recharge(entry)

    async def _verify(self, entry: Entry, load: Load) -> None:
        """Hash chunks from an earlier mount. Each is then ready, or must be fetched again."""
        if not self._keep_wanted(entry, load, (STORED,)):
            return
        block, digests = runs.new_block(load.size), list[int]()
        load.native_run = Run(self._file.node.id, load.offset, load.size, is_cached=True)
        try:
            with trio.CancelScope(shield=True):
                digests = await engine.outcome(runs.reread_block(block, entry.id, load.offset))
        except DiskHung:
            load.had_no_room = True
            return
        except OSError as error:
            if error.errno not in CACHE_DISK_FAULTS:
                raise
        matches = 0
        with entry.changing():
            for at, index in enumerate(load.chunks):
                if entry.gone or not _is_same_chunk(entry, load, index, STORED):
                    continue
                if digests and digests[at] == entry.hashes[index]:
                    entry.set(index, READY, digests[at])
                    matches += 1
                else:
                    logs.fault(entry.path, "its cached copy was damaged; fetching it again")
                    entry.set(index, RESERVED)
        if matches == len(load.chunks) and not entry.is_unconfirmed:
            load.block, load.age = block, self._age()
            load.native_run.deliver(block)


def _states(entry: Entry, load: Load) -> bytearray:
    return entry.states[load.chunks.start : load.chunks.stop]


def _is_same_chunk(entry: Entry, load: Load, index: int, state: int) -> bool:
    if index >= len(entry.states) or entry.states[index] != state:
        return False
    return entry.length(index) == min(CHUNK, load.end - index * CHUNK)
