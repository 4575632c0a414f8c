"""Applies the eviction rule to the ledger. All calls block, and need the lock of `Records`."""

import collections
import itertools
import math
import time
from collections.abc import Callable, Iterator
from typing import NamedTuple

from cachefs.cache import eviction
from cachefs.cache.awaited import Awaited
from cachefs.cache.entry import ABSENT, HOLE, READY, RESERVED, STORED, Entry
from cachefs.cache.eviction import Claim
from cachefs.cache.ledger import PINNED, Row
from cachefs.cache.records import Records
from cachefs.cache.shares import Shares
from cachefs.cache.store import NO_LEASE, SHARD_BITS
from cachefs.cache.victims import may_search_again
from cachefs.errors import tolerate
from cachefs.model import CHUNK
from cachefs.source.chunks import STRIPE_CHUNKS

# How many of the stalest files that are in use or not idle a search looks past.
_STALE_SEARCH = 64
_MOST_PASSED_OVER = 4096
_UNLISTED_A_SEARCH = 32
_BATCHES_OF_USES = 16
_STRIPES_A_STEP = 64

# Says whether a cache file lies on the one disk, of several, that is short of room.
Among = Callable[[int], bool]


class Search(NamedTuple):
    found_room: bool
    outranked: bool  # the newcomer took the room of a file that it outranks
    displaced: bool  # it took room from a file that was read
    taken: dict[bytes, int]  # the bytes that it took from each path that it does not outrank


class Evictor:
    """Owns the search for victims, and frees their room."""

    def __init__(
        self,
        records: Records,
        clock: Callable[[], float],
        shares: Shares | None = None,
        owns: Callable[[bytes, int], bool] = lambda path, index: True,
    ) -> None:
        """`owns` says whether the group gives this node a chunk of the file at a path."""
        self._records, self._ledger, self._clock = records, records.ledger, clock
        self.shares, self._owns = shares, owns
        self.awaited, self.evictions = Awaited(records), 0
        self._shrink_passed_over, self._shrunk_at = 0, 0.0  # of the last try in vain

    def make_room(
        self,
        newcomer: Entry,
        claim: Claim,
        limit: int,
        is_short: Callable[[], bool],
        among: Among | None = None,
    ) -> Search:
        outranked_any = displaced = False
        taken = collections.Counter[bytes]()
        if is_short():
            self._records.delete_unlisted(_UNLISTED_A_SEARCH)
        victims = self._victims_by_share(newcomer, claim, among)
        while is_short():
            if (victim := next(victims, None)) is None:
                return Search(False, outranked_any, displaced, taken)
            (row, outranked), freed = victim, self._records.freed
            outranked_any |= outranked
            displaced |= not outranked and row.priority > eviction.WRITTEN
            if outranked:
                self._evict(row)
                continue
            if row.priority == eviction.REPLICA:
                self._shed_replicas(row, is_short)
            else:
                self._displace(row, newcomer.attrs.size, limit, is_short)
            self._records.scans.note_closed(row.id)  # it may have more to give
            taken[row.path] += self._records.freed - freed
        return Search(True, outranked_any, displaced, taken)

    def shrink(self, seconds: float, is_over: Callable[[], bool]) -> bool:
        """Evict for a while if the cache is over its limit. Returns whether to call again."""
        if not may_search_again(self._shrink_passed_over, self._clock() - self._shrunk_at):
            return False
        deadline, ledger, passed_over = time.monotonic() + seconds, self._ledger, 0
        # What the ledger grows by must come from those whose files make it grow.
        excess = self.shares.excess() if self.shares else ()
        rows = itertools.chain(excess, ledger.stalest(), ledger.with_priority(PINNED, True))
        while is_over():
            if not (row := next(rows, None)):
                self._shrink_passed_over, self._shrunk_at = passed_over, self._clock()
                break
            if self._records.reason_to_stay(row):
                passed_over += 1
            else:
                self._evict(row)
                if time.monotonic() > deadline:
                    return is_over() and not ledger.failure
        return False

    def shrink_among(self, among: Among, seconds: float, is_over: Callable[[], bool]) -> bool:
        """The same for one disk of several, which has less than --min-free."""
        deadline, priorities = time.monotonic() + seconds, eviction.VICTIM_PRIORITIES[Claim.OPEN]
        for priority in (*priorities, PINNED):
            for row in itertools.islice(self._rows_among(priority, among), _MOST_PASSED_OVER):
                if not is_over():
                    return False
                if not self._records.reason_to_stay(row):
                    self._evict(row)
                    if time.monotonic() > deadline:
                        return is_over() and not self._ledger.failure
        return False

    def make_way(
        self, seconds: float, is_over: Callable[[], bool], outranked_before: float | None = None
    ) -> bool:
        """The same for the sake of another cache, which takes no pinned file.

        With `outranked_before`, only files go that a newcomer of that third last use outranks.
        """
        records, now, passed_over = self._records, self._clock(), 0
        before = math.inf if outranked_before is None else outranked_before
        deadline = time.monotonic() + seconds
        for stale in self._ledger.stalest():
            if not is_over() or not eviction.may_outrank_later(before, stale, now):
                break
            if when := records.index.take_use(stale.id):
                records.note_uses({stale.id: when})  # which brings it up again, in its turn
            elif eviction.outranks(before, stale, now) and not records.reason_to_stay(stale):
                self._evict(stale)
                if time.monotonic() > deadline:
                    return is_over() and not self._ledger.failure
            elif (passed_over := passed_over + 1) > _MOST_PASSED_OVER:
                break
        return False

    def _victims_by_share(
        self, newcomer: Entry, claim: Claim, among: Among | None
    ) -> Iterator[tuple[Row, bool]]:
        victims = self._victims(newcomer, claim)
        if among:
            victims = self._victims_among(newcomer, claim, among)
        if not (shares := self.shares):
            yield from victims
            return
        victims = itertools.chain(((row, True) for row in self._released(shares.excess())), victims)
        # Asked for each victim: the user's other fetches take the room that this search frees.
        while not shares.is_used_up(newcomer.owner):
            if (victim := next(victims, None)) is None:
                return
            yield victim
        for rows in shares.own_files(newcomer, stalest_first=True):
            yield from self._outranked(newcomer, claim, rows)
        for rows in shares.own_files(newcomer, False) if claim == Claim.OPEN else ():
            yield from ((row, False) for row in self._released(rows))

    def _released(self, rows: Iterator[Row]) -> Iterator[Row]:
        return filter(None, map(self._release, itertools.islice(rows, _MOST_PASSED_OVER)))

    def _outranked(
        self, newcomer: Entry, claim: Claim, stalest: Iterator[Row]
    ) -> Iterator[tuple[Row, bool]]:
        records, now, passed = self._records, self._clock(), 0
        before = eviction.outranks_before(newcomer, claim, now)
        for row in stalest:
            hopeful = eviction.may_outrank_later(before, row, now)
            if not hopeful or passed > _STALE_SEARCH:
                break
            if when := records.index.take_use(row.id):
                records.note_uses({row.id: when})
            elif eviction.outranks(before, row, now) and self._release(row):
                yield row, True
            else:
                passed += 1

    def _victims(self, newcomer: Entry, claim: Claim) -> Iterator[tuple[Row, bool]]:
        """Files that may go for this one, best first, and whether it outranks each."""
        yield from self._outranked(newcomer, claim, self._ledger.stalest())
        scans = self._records.scans
        for _ in range(2):
            for priority in eviction.VICTIM_PRIORITIES[claim]:
                for row in scans.victims(self._ledger, priority, self._clock(), self._release):
                    yield row, False
            if not (scans.skips_files and self._collect_closes()):
                return

    def _victims_among(
        self, newcomer: Entry, claim: Claim, among: Among
    ) -> Iterator[tuple[Row, bool]]:
        stalest = itertools.islice(self._ledger.stalest(), _MOST_PASSED_OVER)
        before = eviction.outranks_before(newcomer, claim, now := self._clock())
        stale = itertools.takewhile(lambda r: eviction.may_outrank_later(before, r, now), stalest)
        yield from self._outranked(newcomer, claim, (row for row in stale if among(row.id)))
        for priority in eviction.VICTIM_PRIORITIES[claim]:
            yield from ((row, False) for row in self._released(self._rows_among(priority, among)))

    def _rows_among(self, priority: int, among: Among) -> Iterator[Row]:
        """It passes over the shards of other disks whole."""
        newest_first, after, last = eviction.is_newest_first(priority), None, (1 << SHARD_BITS) - 1
        while True:
            for row in self._ledger.with_priority(priority, newest_first, after):
                if not among(row.id):
                    after = row.id & ~last if newest_first else row.id | last
                    break
                yield row
            else:
                return

    def _release(self, row: Row) -> Row | None:
        """Revoke a file's delegations unless it is in use. Its latest use would go with them."""
        records = self._records
        if row.path in self.awaited:
            return None
        if when := records.index.take_use(row.id):
            records.note_uses({row.id: when})
            row = self._ledger.by_id(row.id) or row
        return None if records.reason_to_stay(row) else row

    def _collect_closes(self) -> bool:
        for _ in range(_BATCHES_OF_USES):
            if uses := self._records.index.take_uses():
                self._records.note_uses(dict(uses))
                return True
        return False

    def _evict(self, row: Row, keeps_priority: bool = False) -> None:
        self._records.evict(row, keeps_priority)
        self.evictions += 1

    def _displace(self, victim: Row, size: int, limit: int, is_short: Callable[[], bool]) -> None:
        while is_short():
            chunks = eviction.chunks_to_trim(victim, size, limit)
            if not chunks or not (rest := self._trim(victim, chunks)):
                return self._evict(victim, keeps_priority=True)
            if self._ledger.failure:  # it would give the same row again
                return
            victim = rest

    def _shed_replicas(self, brief: Row, is_short: Callable[[], bool]) -> None:
        """Give up the stripes that other nodes own. Without them it is a file like any other."""
        records = self._records
        may_keep = brief.size > STRIPE_CHUNKS * CHUNK or self._owns(brief.path, 0)
        row = self._ledger.by_id(brief.id) if may_keep else None
        if not row or not (entry := records.entry_of(row)):
            return self._evict(brief, keeps_priority=True)
        starts = range(0, len(entry.states), STRIPE_CHUNKS)
        held = [at for at in starts if any(entry.states[at : at + STRIPE_CHUNKS])]
        foreign = [at for at in held if not self._owns(row.path, at)]
        if len(foreign) == len(held) <= _STRIPES_A_STEP:
            return self._evict(brief, keeps_priority=True)
        while foreign and is_short():
            step, foreign = foreign[-_STRIPES_A_STEP:], foreign[:-_STRIPES_A_STEP]
            if not self._punch(entry, [(at, at + STRIPE_CHUNKS) for at in step]):
                return self._evict(self._ledger.by_id(row.id) or row, keeps_priority=True)
            self._save_smaller(entry, row.checked_by)
        if not foreign:
            entry.rank(eviction.PROVEN if entry.prior_use else eviction.NEW)
            self._save_smaller(entry, row.checked_by)

    def _trim(self, brief: Row, chunks: int) -> Row | None:
        records = self._records
        if not (row := self._ledger.by_id(brief.id)) or not (entry := records.entry_of(row)):
            return None
        cut = len(entry.states)
        for _ in range(chunks):
            cut = max(0, *(entry.states.rfind(state, 0, cut) for state in (READY, STORED)))
        if not self._punch(entry, [(cut, len(entry.states))]):
            return None
        return self._save_smaller(entry, row.checked_by)

    def _punch(self, entry: Entry, spans: list[tuple[int, int]]) -> bool:
        """Free the chunks from each start to its end. False if the file can only go whole."""
        with tolerate(NO_LEASE):
            self._records.store.punch(entry.id, [(a * CHUNK, (b - a) * CHUNK) for a, b in spans])
            for span, state in itertools.product(spans, (READY, STORED, RESERVED, HOLE)):
                entry.replace(*span, state, ABSENT)
            return True
        return False

    def _save_smaller(self, entry: Entry, checked_by: int) -> Row:
        self._records.refund(-entry.recharge())
        # Holes from an earlier run are trusted only once a load has compared them with the disk.
        self._ledger.save(row := entry.to_row(checked_by))
        return row
