"""Making chunks ready: those that somebody waits for, and those ahead of a file's readers.

The read-ahead starts small, so that a look at a header stays cheap. It doubles each time a reader
moves on to a chunk that is not ready, and goes round until the file is whole or has no more room.
"""

import trio

from cachefs.cache.cache import Cache
from cachefs.cache.entry import HOLE, READY, STORED, Entry
from cachefs.cache.eviction import Claim, claim_of
from cachefs.file.open_file import OpenFile
from cachefs.inodes.states import RETIRED, State
from cachefs.model import CHUNK, NEVER, Spawn
from cachefs.quirks import formats
from cachefs.source.chunks import STRIPE_CHUNKS
from cachefs.transfer.chunks import Chunks, Stored
from cachefs.transfer.loads import Load, Stripe
from cachefs.transfer.traffic import Traffic
from cachefs.transfer.window import SIZE_OF_A_STREAM, Window

# Chunks in memory for all files. Those that readers wait for are bounded by the source's lane.
_MOST_AHEAD = 12
LOADS_A_FILE = 4
_LOADS_FROM_PEERS = 2 * STRIPE_CHUNKS
# An owner that takes longer is fetching, and more questions would only lengthen its queue.
_QUICK_PEER_SECONDS = 0.2
_FIRST_CREDIT = 2
_MAX_CREDIT = 1 << 20
# Each write would have to wait for the chunks in flight.
_PAUSE_AFTER_WRITE_SECONDS = 1.0
# A source that hides holes would have a vast, empty file read for days.
_MAX_ZERO_RUN = 16
# The link counts as idle once no job has waited for it for this long.
_IDLE_SECONDS = 0.5
_NEAR_CHUNKS = 2


class Slots:
    """Owns the count of chunks that are read ahead, and the queue of files that wait for one."""

    def __init__(self, traffic: Traffic) -> None:
        self._traffic = traffic
        self._taken, self._last_wanted = 0, NEVER
        self._queue: dict[ReadAhead, None] = {}

    @property
    def is_link_idle(self) -> bool:
        last_wait = max(self._traffic.last_wait, self._last_wanted)
        return trio.current_time() - last_wait > _IDLE_SECONDS

    def note_wanted(self) -> None:
        self._last_wanted = trio.current_time()

    def has_one_for(self, file: "ReadAhead") -> bool:
        """If not, the file joins the queue."""
        if self._taken >= _MOST_AHEAD:
            self._queue[file] = None
        return self._taken < _MOST_AHEAD

    def count(self, step: int) -> None:
        self._taken += step

    def leave_queue(self, file: "ReadAhead") -> None:
        self._queue.pop(file, None)

    def serve_queue(self) -> None:
        while self._queue and self._taken < _MOST_AHEAD:
            del self._queue[file := next(iter(self._queue))]
            file.pump()


class ReadAhead:
    """Owns one file's loads, how far it may fetch unasked, and where its readers have been."""

    def __init__(
        self, file: OpenFile, chunks: Chunks, slots: Slots, cache: Cache, spawn: Spawn
    ) -> None:
        self._file, self._chunks, self._slots = file, chunks, slots
        self._cache, self._spawn, self._window = cache, spawn, Window(file)
        self.loads: dict[int, Load] = {}
        self.visits = 0  # of chunks that were not ready
        self._cursor = self._highest = self._rereads = self._zero_run = 0
        self._ramp = self._credit = 0  # in chunks
        self._peers_are_quick = False

    def widen(self) -> None:
        self._credit = self._ramp = min(max(_FIRST_CREDIT, 2 * self._ramp), _MAX_CREDIT)
        self.pump()

    def pause(self) -> None:
        self._credit = 0
        self._slots.leave_queue(self)

    def move_cursor(self, index: int) -> bool:
        """A reader needs a chunk that is not ready. Returns whether that is a new one."""
        if index == self._cursor - 1:
            return False
        self.visits += 1
        self._rereads += index < self._highest - _NEAR_CHUNKS
        self._cursor, self._highest, self._zero_run = index + 1, max(index, self._highest), 0
        return True

    def load_for_read(self, entry: Entry, offset: int) -> Load:
        self._window.note_miss(entry, offset, self.loads)
        return self.load(entry, offset // CHUNK, self._claim(entry), self._window.size)

    def load(self, entry: Entry, index: int, claim: Claim, sharing: int = 1) -> Load:
        """Of a chunk that somebody waits for."""
        self._slots.note_wanted()
        load = self.loads.get(index) or self._start(entry, index, claim, False)
        load.limit_sharing(sharing)
        self._window.check_if_due()
        return load

    def pump(self) -> None:
        """Start as many loads as the credit and the limits allow."""
        file, window = self._file, self._window
        if not (entry := file.copy.live) or file.state in RETIRED:
            return
        if trio.current_time() - file.writes.latest < _PAUSE_AFTER_WRITE_SECONDS:
            return
        if formats.of(entry.head).is_read_sparsely and not self._slots.is_link_idle:
            self._credit = min(self._credit, LOADS_A_FILE * (window.size >= SIZE_OF_A_STREAM))
        while self._credit and window.fetching < _LOADS_FROM_PEERS:
            if self._zero_run >= _MAX_ZERO_RUN or (index := self._next_to_load(entry)) is None:
                return
            is_remote = self._cache.replicas.is_remote(entry.path, index)
            from_peers = _LOADS_FROM_PEERS if self._peers_are_quick else 2
            if window.fetching >= (from_peers if is_remote else LOADS_A_FILE):
                return
            if not self._slots.has_one_for(self):
                return
            if is_remote:
                self._start_stripe(entry, index)
            else:
                self._credit -= 1
                self._start(entry, index, self._claim(entry), True)

    def _claim(self, entry: Entry) -> Claim:
        opens = self._file.handles.opens_to_read
        return claim_of(entry, self._cache.space.quota.limit, opens, self._rereads)

    def _next_to_load(self, entry: Entry) -> int | None:
        for start in (self._cursor, 0):
            index = entry.next_unready(start)
            while index is not None and index in self.loads:
                index = entry.next_unready(index + 1)
            if index is not None:
                return index
        return None

    def _start_stripe(self, entry: Entry, first: int) -> None:
        """A peer sends the rest of a stripe for the price of one question."""
        stripe, end = Stripe(), (first // STRIPE_CHUNKS + 1) * STRIPE_CHUNKS
        for index in range(first, min(end, len(entry.states))):
            if self._credit and not entry.is_ready(index) and index not in self.loads:
                self._credit -= 1
                stripe.expect(index)
                self._start(entry, index, self._claim(entry), True, stripe)

    def _start(
        self, entry: Entry, index: int, claim: Claim, ahead: bool, stripe: Stripe | None = None
    ) -> Load:
        self.loads[index] = load = Load(stripe)
        self._window.count_fetch(1)
        self._slots.count(ahead)
        self._spawn(self._run, entry, index, claim, ahead)
        return load

    async def _run(self, entry: Entry, index: int, claim: Claim, ahead: bool) -> None:
        load, unchecked = self.loads[index], None
        try:
            with load.scope:
                try:
                    unchecked = await self._load(entry, index, claim, load)
                except OSError as error:
                    load.fail(error)
                finally:
                    self._window.count_fetch(-1)
                    self._slots.count(-ahead)
                    if load.stripe:
                        load.stripe.go_without(index)
                if unchecked:
                    self._go_on()
                    await self._check(entry, index, load, unchecked)
        finally:
            del self.loads[index]
            load.finish()
        if load.error or load.had_no_room:
            self._credit = 0
        self._go_on()
        self._window.check_if_due()

    def _go_on(self) -> None:
        self._slots.serve_queue()
        self.pump()

    async def _load(self, entry: Entry, index: int, claim: Claim, load: Load) -> Stored | None:
        """Returns a chunk that is stored but not checked."""
        file, cache = self._file, self._cache

        def is_wanted() -> bool:
            return not entry.gone and index < len(entry.states) and entry.states[index] < READY

        if is_wanted() and entry.states[index] != STORED:
            await self._chunks.connect()
        async with file.lock.shared():
            await file.check.wait()
            if not is_wanted():
                return None
            if entry.states[index] != STORED and file.state not in RETIRED:
                entry.confirm(index, entry.doubts)  # it is about to get newer bytes than the doubt
                entry.mark_mixed()
            if cache.disk.hangs:
                load.refuse()
            elif entry.states[index] == STORED:
                await cache.catalog.verify(entry, index)
            elif not await cache.replicas.reserve(entry, index, claim):
                load.refuse()
            elif self._may_check_later(entry, index, load):
                if stored := await self._chunks.store_unchecked(entry, index):
                    self._count_zeros(stored.digest is None)
                    return stored
                self._window.turn_off()
            elif data := await self._fetch(index, entry.length(index), load):
                load.deliver(data)
                cache.index.count_fetched(file.node.id, len(data))
                if load.sharing < SIZE_OF_A_STREAM:  # or its reads would all come to us
                    load.arrived.set()
                await self._chunks.store(entry, index, data)
                self._count_zeros(entry.states[index] == HOLE)
        return None

    def _may_check_later(self, entry: Entry, index: int, load: Load) -> bool:
        may_share = load.sharing > 1 and self._window.is_open
        return may_share and not self._cache.replicas.involves_peers(entry, index)

    async def _fetch(self, index: int, size: int, load: Load) -> bytes | None:
        if not load.stripe:
            return await self._chunks.fetch(index * CHUNK, size)
        await load.stripe.join(index)
        started = trio.current_time()
        data = await self._chunks.fetch(index * CHUNK, size)
        self._peers_are_quick = trio.current_time() - started < _QUICK_PEER_SECONDS
        return data

    async def _check(self, entry: Entry, index: int, load: Load, stored: Stored) -> None:
        file, epoch = self._file, self._file.copy.epoch
        if not await self._window.check(load) or epoch != file.copy.epoch:
            return
        if file.state is State.STABLE and not file.lock.is_exclusive:
            self._cache.index.count_fetched(file.node.id, stored.size)
            self._chunks.make_ready(entry, index, stored)

    def _count_zeros(self, is_hole: bool) -> None:
        self._zero_run = self._zero_run + 1 if is_hole else 0
