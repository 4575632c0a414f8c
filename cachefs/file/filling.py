"""Making chunks ready: those that somebody waits for, and the fill that runs ahead of readers."""

import functools
from collections.abc import Awaitable, Callable

import trio

from cachefs.cache.disk import Disk
from cachefs.cache.entry import HOLE, READY, STORED, Entry
from cachefs.cache.eviction import Claim, claim_of
from cachefs.cache.replicas import Replicas
from cachefs.cache.space import Space
from cachefs.file import formats
from cachefs.file.changes import Changes
from cachefs.file.copies import Copies
from cachefs.file.fetching import Fetching, Stored
from cachefs.file.one_copy import OneCopy
from cachefs.file.open_file import Load, OpenFile, Party
from cachefs.file.state import RETIRED, State
from cachefs.file.streaming import Streaming, check_if_due
from cachefs.file.traffic import Traffic
from cachefs.model import CHUNK, NEVER, Spawn
from cachefs.native.index import Index
from cachefs.source.chunks import STRIPE_CHUNKS

# Chunks in memory for all fills. Those that readers wait for are bounded by the source's lane.
_MAX_FILLS = 12
_FILLS_A_FILE = 4
_FILLS_FROM_PEERS = 2 * STRIPE_CHUNKS
# An owner that takes longer is fetching, and more questions would only lengthen its queue.
_QUICK_PEER_SECONDS = 0.2
_FIRST_CREDIT = 2
_MAX_CREDIT = 1 << 20
# A fill would make each write wait for the chunks in flight.
_PAUSE_AFTER_WRITE_SECONDS = 1.0
# A source that hides holes would have a vast, empty file filled for days.
_MAX_ZERO_RUN = 16
# The link counts as idle once no job has waited for it for this long.
_IDLE_SECONDS = 0.5
# A reader's patience doubles with each chunk in order, so this one has read five.
_PATIENCE_OF_A_STREAM = 16

Turn = Callable[[Callable[[], Awaitable[bool]]], Awaitable[bool]]


class Filling:
    def __init__(
        self,
        fetching: Fetching,
        changes: Changes,
        streaming: Streaming,
        one_copy: OneCopy,
        copies: Copies,
        traffic: Traffic,
        space: Space,
        replicas: Replicas,
        index: Index,
        disk: Disk,
        spawn: Spawn,
    ) -> None:
        self._fetching, self._changes, self._copies = fetching, changes, copies
        self._space, self._index, self._disk, self._spawn = space, index, disk, spawn
        self._streaming, self._one_copy, self._traffic = streaming, one_copy, traffic
        self._replicas = replicas
        self._fills = 0
        self._last_wanted = NEVER  # when somebody last began to wait for a chunk
        self._starved: dict[OpenFile, None] = {}  # those that wait for a fill, in order

    def encourage(self, file: OpenFile) -> None:
        """Let the fill go further. It starts small, so that a look at a header stays cheap."""
        fill = file.fill
        fill.credit = fill.ramp = min(max(_FIRST_CREDIT, 2 * fill.ramp), _MAX_CREDIT)
        self._pump(file)

    def pause(self, file: OpenFile) -> None:
        file.fill.credit = 0
        self._starved.pop(file, None)

    def cancel(self, file: OpenFile) -> None:
        self.pause(file)
        for load in file.fill.loads.values():
            load.scope.cancel()

    def start(
        self,
        file: OpenFile,
        entry: Entry,
        index: int,
        claim: Claim | None = None,
        patience: int = 1,
    ) -> Load:
        """The load of a chunk that somebody waits for. See streaming.py for `patience`."""
        self._last_wanted = trio.current_time()
        if (load := file.fill.loads.get(index)) is None:
            load = self._start(file, entry, index, claim or self._claim(file, entry), False)
        load.patience = min(load.patience, patience)
        check_if_due(file)
        return load

    async def load_all(
        self, file: OpenFile, claim: Claim, turn: Turn | None = None, only_owned: bool = False
    ) -> None:
        """Make all of a file ready, as far as there is room. `turn` wraps each chunk's load."""
        position, errors = 0, list[OSError]()

        async def work() -> None:
            nonlocal position
            while (entry := self._copies.current(file)) and not errors:
                if (index := entry.next_unready(position)) is None:
                    return
                position = index + 1
                if only_owned and not self._replicas.owns(entry.path, index):
                    continue
                load = functools.partial(self.load_chunk, file, index, claim)
                try:
                    if not await (turn(load) if turn else load()):
                        position = len(entry.states)
                except OSError as error:
                    errors.append(error)

        if file.attrs.size <= CHUNK or file.is_whole:
            await work()
        else:
            async with trio.open_nursery() as nursery:
                for _ in range(_FILLS_A_FILE):
                    nursery.start_soon(work)
        if errors:
            raise errors.pop()

    async def load_chunk(self, file: OpenFile, index: int, claim: Claim) -> bool:
        """Returns whether it is ready now."""
        while (entry := self._copies.current(file)) and index < len(entry.states):
            if entry.is_ready(index):
                return True
            await (load := self.start(file, entry, index, claim)).finished.wait()
            if load.error:
                raise OSError(*load.error.args)
            if load.had_no_room:
                break
        return False

    def _claim(self, file: OpenFile, entry: Entry) -> Claim:
        return claim_of(entry, self._space.limit, file.opens, file.fill.rereads)

    def _pump(self, file: OpenFile) -> None:
        entry, fill = file.entry, file.fill
        if not entry or entry.gone or file.state in RETIRED:
            return
        if trio.current_time() - file.written_at < _PAUSE_AFTER_WRITE_SECONDS:
            return
        if formats.is_read_sparsely(entry.head) and not self._is_link_idle():
            is_stream = fill.patience >= _PATIENCE_OF_A_STREAM
            fill.credit = min(fill.credit, _FILLS_A_FILE if is_stream else 0)
        while fill.credit and fill.fetching < _FILLS_FROM_PEERS and fill.zero_run < _MAX_ZERO_RUN:
            index = self._next_to_fill(file, entry, fill.cursor)
            if index is None and (index := self._next_to_fill(file, entry, 0)) is None:
                return
            is_remote = self._replicas.is_remote(entry.path, index)
            from_peers = _FILLS_FROM_PEERS if fill.peers_are_quick else 2
            if fill.fetching >= (from_peers if is_remote else _FILLS_A_FILE):
                return
            if self._fills >= _MAX_FILLS:
                self._starved[file] = None
                return
            if is_remote:
                self._start_stripe(file, entry, index)
            else:
                fill.credit -= 1
                self._start(file, entry, index, self._claim(file, entry), True)

    def _start_stripe(self, file: OpenFile, entry: Entry, first: int) -> None:
        """A peer sends the rest of a stripe for the price of one question."""
        fill, party = file.fill, Party()
        end = min((first // STRIPE_CHUNKS + 1) * STRIPE_CHUNKS, len(entry.states))
        for index in range(first, end):
            if fill.credit and not entry.is_ready(index) and index not in fill.loads:
                fill.credit -= 1
                party.awaited.add(index)
                self._start(file, entry, index, self._claim(file, entry), True).party = party

    def _is_link_idle(self) -> bool:
        last_wait = max(self._traffic.last_wait, self._last_wanted)
        return trio.current_time() - last_wait > _IDLE_SECONDS

    def _next_to_fill(self, file: OpenFile, entry: Entry, start: int) -> int | None:
        index = entry.next_unready(start)
        while index is not None and index in file.fill.loads:
            index = entry.next_unready(index + 1)
        return index

    def _start(self, file: OpenFile, entry: Entry, index: int, claim: Claim, ahead: bool) -> Load:
        file.fill.loads[index] = load = Load()
        file.fill.fetching += 1
        self._fills += ahead
        self._spawn(self._run, file, entry, index, claim, ahead)
        return load

    async def _run(
        self, file: OpenFile, entry: Entry, index: int, claim: Claim, ahead: bool
    ) -> None:
        """A file is not closed while it has loads."""
        fill = file.fill
        load = fill.loads[index]
        try:
            with load.scope:
                try:
                    unchecked = await self._load(file, entry, index, claim, load)
                except OSError as error:
                    unchecked, load.error = None, error.with_traceback(None)
                finally:
                    fill.fetching -= 1
                    self._fills -= ahead
                    if load.party:
                        load.party.go_without(index)
                if unchecked:
                    self._go_on(file)
                    await self._check(file, entry, index, load, unchecked)
        finally:
            del fill.loads[index]
            load.arrived.set()
            load.finished.set()
        if load.error or load.had_no_room:
            fill.credit = 0
        self._go_on(file)
        check_if_due(file)
        self._one_copy.note_filled(file)

    def _go_on(self, file: OpenFile) -> None:
        while self._starved and self._fills < _MAX_FILLS:
            del self._starved[starved := next(iter(self._starved))]
            self._pump(starved)
        self._pump(file)

    async def _load(
        self, file: OpenFile, entry: Entry, index: int, claim: Claim, load: Load
    ) -> Stored | None:
        """Returns a chunk that is stored but not checked."""

        def is_wanted() -> bool:
            return not entry.gone and index < len(entry.states) and entry.states[index] < READY

        if is_wanted() and entry.states[index] != STORED:
            await self._fetching.connect(file)
        async with file.gate.fetch():
            await file.await_backlog()
            await self._changes.await_check(file)
            if not is_wanted():
                return None
            if entry.states[index] != STORED and file.state not in RETIRED:
                entry.confirm(index, entry.doubts)  # it is about to get newer bytes than the doubt
                entry.is_mixed = True
            if self._disk.hangs:
                load.had_no_room = True
            elif entry.states[index] == STORED:
                await self._fetching.verify(entry, index)
            elif not await self._replicas.reserve(entry, index, claim):
                load.had_no_room = True
            elif load.patience > 1 and self._may_check_later(file, entry, index):
                if stored := await self._fetching.store_unchecked(file, entry, index):
                    _count_zeros(file, stored.digest is None)
                    return stored
                file.fill.checks_each_chunk = True
            elif data := await self._fetch(file, index, entry.length(index), load):
                load.data = data
                self._index.count_fetched(file.node.id, len(data))
                if load.patience < _PATIENCE_OF_A_STREAM:  # or its reads would all come to us
                    load.arrived.set()
                await self._fetching.store(file, entry, index, data)
                _count_zeros(file, entry.states[index] == HOLE)
        return None

    async def _fetch(self, file: OpenFile, index: int, size: int, load: Load) -> bytes | None:
        if not load.party:
            return await self._fetching.fetch(file, index * CHUNK, size)
        await load.party.join(index)
        started = trio.current_time()
        data = await self._fetching.fetch(file, index * CHUNK, size)
        file.fill.peers_are_quick = trio.current_time() - started < _QUICK_PEER_SECONDS
        return data

    def _may_check_later(self, file: OpenFile, entry: Entry, index: int) -> bool:
        is_restless = file.fill.checks_each_chunk or file.was_written
        if is_restless or file.state is not State.STABLE:
            return False
        return not self._replicas.involves_peers(entry, index)

    async def _check(
        self, file: OpenFile, entry: Entry, index: int, load: Load, stored: Stored
    ) -> None:
        epoch = file.epoch
        if not await self._streaming.check(file, load) or epoch != file.epoch:
            return
        if file.state is State.STABLE and not file.gate.changing:
            self._index.count_fetched(file.node.id, stored.size)
            self._fetching.make_ready(entry, index, stored)


def _count_zeros(file: OpenFile, is_hole: bool) -> None:
    file.fill.zero_run = file.fill.zero_run + 1 if is_hole else 0
