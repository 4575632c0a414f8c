"""Fetching files of at most one chunk, with no `OpenFile`.

The node is delegated to the id that its cache file will have. One order opens, reads, checks and
closes the file on the source, and answers the opens that wait for it. Their reads are served from
memory. A moment later all that have arrived get room, cache files and rows together. One that the
job has closed by then displaces no file that it does not outrank, so a cache that is full costs
its misses little.

Most such opens begin without Python, on a permit, and are taken on at the next tick.

This takes only the plain case. Whatever fails or changes meanwhile is left for an ordinary open.
"""

import itertools
import math
import stat
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import trio

from cachefs.access.passes import Passes
from cachefs.cache.entry import Entry
from cachefs.cache.eviction import Claim
from cachefs.cache.intake import Intake, Newcomer
from cachefs.cache.reopens import Reopens
from cachefs.config import Config
from cachefs.file.files import Files
from cachefs.inodes.node import Node
from cachefs.inodes.states import State
from cachefs.logs import chore
from cachefs.model import CHUNK, Attrs, Spawn, Who, size_and_mode, version_of
from cachefs.namespace.dentries import DentryCache
from cachefs.native import small_files
from cachefs.native.small_files import ARRIVED, Body
from cachefs.source.group import Need, SmallFile
from cachefs.transfer.heads import Heads
from cachefs.transfer.permits import Permits
from cachefs.transfer.traffic import Traffic

# Nobody waits for the rows of files that a job's opens have fetched, and a larger batch costs less.
_TICK_SECONDS, _TICK_SECONDS_FOR_MISSES = 0.01, 0.025
# A file that stays open for longer is cached whatever that displaces, as its handle may need it.
_SHORT_OPEN_SECONDS = 0.05
# Then an open goes the ordinary way, which keeps to --source-timeout and notices a killed caller.
_PATIENCE_SECONDS = 0.25
_MOST_SECONDS_IN_MEMORY = 0.5
_SETTLE_SECONDS = 2.0
_STORES_AT_ONCE = 4
_FILES_A_STORE = 256
# Past this, files that a job has read and closed are not stored: the cache disk is behind.
_MOST_BYTES = 64 << 20
_OVERHEAD_BYTES = 4096

Prepare = Callable[[Entry], None]


class Pace(NamedTuple):
    """How files are fetched that no job waits for."""

    run: int = 16  # the source sends so many one after the other
    need: Need = Need.SOON


@dataclass(slots=True, eq=False)
class _Arrival:
    node: Node
    attrs: Attrs
    key: bytes
    file: int
    body: Body
    length: int
    who: Who
    asked: float
    claim: Claim = Claim.FREE
    prepare: Prepare | None = None
    opened_at: float = 0.0  # by a job, last
    is_repeat: bool = False  # its latest open was
    is_same_use: bool = False  # its first open was, too
    is_urged: bool = False  # it has an order of its own
    is_ready: bool = False


class SmallFiles:
    """Owns the small files that are on their way, and the memory that they take."""

    def __init__(
        self,
        config: Config,
        files: Files,
        dentries: DentryCache,
        passes: Passes,
        traffic: Traffic,
        spawn: Spawn,
    ) -> None:
        self._files, self._inodes, self._table = files, files.inodes, files.inodes.table
        self._dentries, self._passes, self._traffic, self._spawn = dentries, passes, traffic, spawn
        self._reader, self._link, cache = files.source.small, files.source.link, files.cache
        self._catalog, self._index, self._quota = cache.catalog, cache.index, cache.space.quota
        self._group, self._waits = cache.group, cache.catalog.arrivals
        self.intake, self.heads, self._permits = Intake(cache), Heads(), Permits(config, files)
        self.permit, self.gives_permits = self._permits.give, self._permits.are_used
        # The files that were fetched on permits, a batch at a time.
        self._tell, self.misses = trio.open_memory_channel[list[Node]](math.inf)
        self._is_used, self._is_rationed = config.fast_path, bool(config.bandwidth)
        self._path_of, self._key_of = self._inodes.paths.path_of, self._inodes.paths.key_of
        self._by_node: dict[int, _Arrival] = {}
        self._pending: dict[_Arrival, None] = {}  # those that are not being stored
        self._reopens = Reopens()
        self._is_ticking, self._stores, self._settling = False, 0, 0
        self._opened_bytes = self.bytes = 0
        self._was_away = self._has_new_misses = False
        self._claims = 0  # the loads that a command or a peer waits for

    def takes(self, node: Node) -> bool:
        """Whether it is a small file that nobody has in use."""
        if not self._is_used or not self.is_plain(node):
            return False
        size, mode = size_and_mode(node.packed)
        return size <= CHUNK and stat.S_ISREG(mode)

    def is_plain(self, node: Node) -> bool:
        return node.parent is not None and node.state is State.STABLE and not self._files.get(node)

    @property
    def is_source_away(self) -> bool:
        """While files are on their way, that is as of the last tick."""
        return self._was_away if self._is_ticking else bool(self._link.problem)

    def is_coming(self, node: Node) -> bool:
        """Unless it is, the fast path will not begin to fetch it."""
        self._index.end_fetch_permit(node.id)
        self._take_fetches()
        return node.id in self._by_node

    def allow_fetches(self) -> None:
        """After some calls of `permit`."""
        is_plain = not (self.heads.are_fetched or self.is_source_away)
        self._permits.allow((2 * _MOST_BYTES - self._opened_bytes) * is_plain)

    async def run(self) -> None:
        while self._permits.are_used:
            await self._permits.wait()
            self._take_fetches()

    def open(self, node: Node, who: Who, request: int, key: bytes = b"") -> bool:
        """See to an open of a file that it `takes`, and that is coming, or not cached under `key`.

        False if the request must go the ordinary way.
        """
        if self.is_coming(node):
            arrival = self._by_node[node.id]
            if arrival.who != who or not self._inodes.expiry.holds(node, arrival.asked):
                return False
        elif self._opened_bytes < 2 * _MOST_BYTES:
            attrs = node.attrs
            length = attrs.size
            if not self._group:
                length = self.heads.length_to_fetch(node, length, self._room)
            arrival = self._begin(node, key, attrs, who, length)
        else:
            return False
        if not arrival.opened_at:
            self._permits.drop_pages(node)
        self._note_open(arrival, trio.current_time())
        small_files.add_open(arrival.body, request)
        self._urge(arrival)
        return True

    async def load(
        self, keys: dict[Node, bytes], who: Who, claim: Claim, prepare: Prepare | None, pace: Pace
    ) -> set[Node]:
        """Fetch files that are coming, or not cached under these keys. Returns the ready ones."""
        arrivals, new = [], []
        for node, key in keys.items():
            if not self.is_coming(node):
                if not self.takes(node) or self._index.delegation(node.id).opens:
                    continue
                attrs = node.attrs
                new.append(self._begin(node, key, attrs, who, attrs.size))
            arrival = self._by_node[node.id]
            arrival.claim, arrival.prepare = max(arrival.claim, claim), prepare or arrival.prepare
            arrivals.append(arrival)
        for start in range(0, len(new), pace.run):
            self._order(new[start : start + pace.run], pace.need)
        self._claims += claim != Claim.FREE
        try:
            for arrival in arrivals:
                await self._wait_for(arrival)
        finally:
            self._claims -= claim != Claim.FREE
        return {each.node for each in arrivals if each.is_ready and each.who == who}

    async def settle(self) -> None:
        """Until the files that have arrived have their rows, unless the cache disk is slow."""
        self._take_fetches()
        state_of = small_files.state_of
        arrived = [each for each in self._by_node.values() if state_of(each.body) >= ARRIVED]
        self._settling += 1
        try:
            with trio.move_on_after(_SETTLE_SECONDS):
                for arrival in arrived:
                    self._waits.hurry()
                    await self._wait_for(arrival)
        finally:
            self._settling -= 1
        self._count()

    def _room(self) -> int:
        return self._quota.free

    async def _wait_for(self, arrival: _Arrival) -> None:
        if self._by_node.get(arrival.node.id) is arrival:  # or its id may be another's by now
            await self._waits.wait_for(arrival.file)

    def _begin(self, node: Node, key: bytes, attrs: Attrs, who: Who, length: int) -> _Arrival:
        file = self._permits.new_id(attrs.size)
        body = self._reader.body(self._path_of(key), attrs, length, node.id, file)
        self._add(
            arrival := _Arrival(node, attrs, key, file, body, length, who, trio.current_time())
        )
        self._files.delegator.for_coming(node, file)
        return arrival

    def _add(self, arrival: _Arrival) -> None:
        self._by_node[arrival.node.id], self._pending[arrival] = arrival, None
        self.bytes += arrival.length + _OVERHEAD_BYTES
        self._table.hold(arrival.node)
        if not self._is_ticking:
            self._is_ticking, self._was_away = True, False
            self._spawn(self._tick_while_busy)

    def _take_fetches(self) -> None:
        """Those that the fast path has begun."""
        while fetches := self._permits.take_fetches(self._is_ticking):
            missed = []
            for body, number, file, path, packed, began in fetches:
                if (node := self._table.nodes.get(number)) and number not in self._by_node:
                    attrs, key = Attrs.unpack(packed), self._key_of(path)
                    arrival = _Arrival(node, attrs, key, file, body, attrs.size, None, began)
                    arrival.is_urged = True
                    self._add(arrival)
                    self._note_open(arrival, began)
                    missed.append(node)
                else:
                    if not self._index.revoke(file):
                        self._index.withdraw(file)
                    small_files.end(body)
                    self._waits.end(file)
            self._tell.send_nowait(missed)

    def _note_open(self, arrival: _Arrival, when: float) -> None:
        arrival.is_repeat = self._reopens.is_repeat(arrival.node.id, when)
        if not arrival.opened_at:
            arrival.is_same_use = arrival.is_repeat
            self._opened_bytes += arrival.length + _OVERHEAD_BYTES
        arrival.opened_at, self._has_new_misses = when, True
        if arrival.who:
            self._files.table.note_opener(arrival.node.id, arrival.who)

    def _urge(self, arrival: _Arrival) -> None:
        """It must not wait for the files ahead of it in its order."""
        if not arrival.is_urged:
            arrival.is_urged = True
            if small_files.state_of(arrival.body) == small_files.WAITING:
                self._order([arrival], Need.NOW)

    def _order(self, arrivals: list[_Arrival], need: Need) -> None:
        if self._group or self._is_rationed:
            self._spawn(self._fetch_in_turn, arrivals, need)
        else:
            self._reader.start(arrivals[0].who, [each.body for each in arrivals])

    async def _fetch_in_turn(self, arrivals: list[_Arrival], need: Need) -> None:
        who, rest = (
            arrivals[0].who,
            [each for each in arrivals if not (self._group and each.length)],
        )
        if self._group and len(rest) < len(arrivals):
            files = [SmallFile(self._path_of(a.key), a.attrs, a.body) for a in arrivals if a.length]
            with chore("a fetch of small files"):
                await self._group.fill(who, files, need)
        if rest:
            with chore("a fetch of small files"):
                await self._reader.read(who, [a.body for a in rest], sum(a.length for a in rest))
        for arrival in rest:
            if need is Need.NOW or not arrival.is_urged:  # or its own order may yet bring it
                small_files.fill(arrival.body, None)

    async def _tick_while_busy(self) -> None:
        try:
            while self._by_node:
                may_wait, self._has_new_misses = self._has_new_misses and not self._claims, False
                await self._waits.pause(_TICK_SECONDS_FOR_MISSES if may_wait else _TICK_SECONDS)
                self._take_fetches()
                self._count()
                self._start_storing(self._find_ripe())
                self.allow_fetches()
        finally:
            self._is_ticking = False
        self._take_fetches()

    def _count(self) -> None:
        totals = small_files.take_totals()
        self._link.count_read(totals.fetched_bytes, totals.fetch_seconds)
        if totals.opens:
            self._traffic.note_wait()
        self._traffic.count_cold_opens(totals.opens, totals.open_bytes)

    def _find_ripe(self) -> list[_Arrival]:
        """Those that can be stored now. It ends those that never can."""
        ripe, needed, now = [], self._waits.needed, trio.current_time()
        state_of, delegation = small_files.state_of, self._index.delegation
        is_away = self._was_away = bool(self._link.problem)
        uses = []
        for arrival in list(self._pending):
            state, is_needed = state_of(arrival.body), arrival.file in needed
            if state < ARRIVED and not is_away:
                if is_needed:
                    self._urge(arrival)
                if arrival.opened_at:
                    self._traffic.note_wait()
                    if now - arrival.opened_at > _PATIENCE_SECONDS:
                        small_files.send_opens_on(arrival.body)
                continue
            delegated = delegation(arrival.node.id)
            if state != ARRIVED or delegated.file != arrival.file:
                self._end(arrival)
                continue
            is_head = arrival.length < arrival.attrs.size
            if delegated.opens and not (is_needed or self._settling):
                is_young = now - arrival.opened_at < _SHORT_OPEN_SECONDS
                if (is_young or is_head) and now - arrival.asked < _MOST_SECONDS_IN_MEMORY:
                    continue
            if arrival.opened_at:
                served, reached = small_files.use_of(arrival.body)
                if reached or not (is_needed or delegated.opens):
                    uses.append((served, reached, arrival.attrs.size))
            if delegated.opens or is_needed or arrival.is_repeat:
                arrival.claim = Claim.OPEN
            elif arrival.opened_at:
                arrival.claim = max(arrival.claim, Claim.MODEST)
            if is_head:
                self._end(arrival)
            else:
                ripe.append(arrival)
        if uses:
            self.heads.note(uses)
        return ripe

    def _start_storing(self, ripe: list[_Arrival]) -> None:
        left = iter(ripe)
        while self._stores < _STORES_AT_ONCE:
            if not (batch := list(itertools.islice(left, _FILES_A_STORE))):
                return
            for arrival in batch:
                del self._pending[arrival]
            self._stores += 1
            self._spawn(self._store, batch)
        for arrival in left:
            if self._opened_bytes > _MOST_BYTES and arrival.claim < Claim.OPEN:
                self._end(arrival)

    async def _store(self, batch: list[_Arrival]) -> None:
        newcomers, whole = list(map(self._introduce, batch)), list[Entry]()
        await self.intake.take_in(newcomers)
        for arrival, newcomer in zip(batch, newcomers, strict=True):
            entry = newcomer.entry
            if entry.exists and not entry.gone:
                whole += self._finish(arrival, entry)
            elif arrival.opened_at and entry.was_refused:
                self._traffic.count_roomless_reads(1)
        self._catalog.close(*whole)
        for arrival, newcomer in zip(batch, newcomers, strict=True):
            self._end(arrival, newcomer.entry)
        self._stores -= 1

    def _introduce(self, arrival: _Arrival) -> Newcomer:
        entry = self._catalog.draft(arrival.file, arrival.key, arrival.attrs)
        if arrival.who:
            entry.set_owner(arrival.who.uid)
        if arrival.prepare:
            arrival.prepare(entry)
        was_opened = bool(arrival.opened_at) and not arrival.prepare
        return Newcomer(entry, arrival.claim, arrival.body, was_opened, arrival.is_same_use)

    def _finish(self, arrival: _Arrival, entry: Entry) -> list[Entry]:
        """Returns its entry if that is to have a row."""
        node, catalog = arrival.node, self._catalog
        if arrival.opened_at:  # its row has that use already
            self._index.take_use(arrival.file)
        key = self._inodes.paths.key(node)
        if self._index.delegation(node.id).file != arrival.file:
            catalog.remove(entry)
            return []
        if not key:
            catalog.close_nameless(entry)
            return []
        catalog.note_path(entry, key)
        arrival.is_ready = True
        if self.is_plain(node) and version_of(node.packed) == arrival.attrs.version:
            self._files.delegator.for_closed(node, entry)
            self._dentries.note_opened(node, arrival.asked)
            if arrival.who:
                self._passes.note_open(arrival.who, node, arrival.attrs, arrival.asked)
        return [entry]

    def _end(self, arrival: _Arrival, entry: Entry | None = None) -> None:
        node, file = arrival.node, arrival.file
        del self._by_node[node.id]
        self._pending.pop(arrival, None)
        cost = arrival.length + _OVERHEAD_BYTES
        self.bytes -= cost
        self._opened_bytes -= cost if arrival.opened_at else 0
        is_spare = False
        if not (entry and entry.exists):
            if self._index.revoke(file):
                is_spare = not (entry and entry.gone) and file not in self._waits.needed
            else:
                self._index.withdraw(file)  # its handles go on from the source
        small_files.end(arrival.body)
        self._waits.end(file)
        if is_spare:
            self._permits.recycle(file)
            if entry and entry.was_refused and self.takes(node):  # the next epoch misses it again
                self._permits.give(node, arrival.attrs)
        self._table.forget_later(node, 1)
