"""The size limit: room is reserved before it is used, and made by eviction."""

import errno
import itertools
import time
from collections.abc import Iterator

from cachefs.cache import eviction
from cachefs.cache.catalog import Catalog, stored_attrs
from cachefs.cache.entry import ABSENT, BLOCK, HOLE, READY, RESERVED, STORED, Entry
from cachefs.cache.eviction import Claim
from cachefs.model import CHUNK
from cachefs.storage.ledger import PINNED, Row

_FOLDER_BYTES = 4 * BLOCK
_SPARE_INODES = 8
# How many of the stalest files that are in use or not idle a search looks past.
_STALE_SEARCH = 64
# A file that lends room to one far smaller gives up this much of its tail, not all of itself.
_TRIM_BYTES = 16 * CHUNK


class Space:
    def __init__(self, catalog: Catalog, capacity: int, min_free: int) -> None:
        self.catalog = catalog
        self.capacity, self.min_free = capacity, min_free
        self.limit = capacity  # lower while the disk has less to give
        self.shard_bytes = 0
        self.evictions = 0
        self._inodes_left = 0
        self._search_again_at = 0.0
        self.measure_disk()

    @property
    def used(self) -> int:
        # The ledger's journal can grow as large as the ledger.
        overhead = 2 * self.catalog.ledger.size + self.shard_bytes + _FOLDER_BYTES
        return self.catalog.charged + overhead

    @property
    def free(self) -> int:
        return max(0, self.limit - self.used)

    @property
    def problem(self) -> str | None:
        if failure := self.catalog.problem or self.catalog.ledger.failure:
            return failure
        if self._inodes_left <= 0:
            return "the cache disk has no free inodes"
        if self.limit < self.capacity and self.free < 2 * CHUNK:
            kept = ", apart from --min-free" if self.min_free else ""
            return f"the cache disk is full: no space left{kept}"
        return None

    def measure_disk(self) -> None:
        disk = self.catalog.store.space()
        unwritten = sum(entry.count(RESERVED) for entry in self.catalog.active.values()) * CHUNK
        free = disk.f_bavail * disk.f_frsize - self.min_free - unwritten
        self.limit = max(0, min(self.capacity, self.used + free - self.catalog.ledger.size))
        self._inodes_left = disk.f_favail - _SPARE_INODES if disk.f_files else 2**62

    def reserve(self, entry: Entry, index: int, claim: Claim) -> bool:
        """Get room for one chunk, and a file to put it in."""
        if not self.make_room(entry, entry.room_needed(index), claim) or not self.materialize(
            entry
        ):
            return False
        entry.set(index, RESERVED)
        self.catalog.recharge(entry)
        return True

    def admit_whole(self, entry: Entry, claim: Claim) -> bool:
        """Get room for a new file of at most one chunk, which the caller then makes."""
        if entry.exists or entry.charge:
            return False
        needed = entry.room_needed(0) if entry.states else 0
        if not self.make_room(entry, needed, claim) or not self._admit_file(entry):
            return False
        if entry.states:
            entry.set(0, RESERVED)
            self.catalog.recharge(entry)
        return True

    def materialize(self, entry: Entry) -> bool:
        if not entry.exists and self._admit_file(entry):
            try:
                self.catalog.store.create(entry.id, entry.attrs.size)
                entry.exists = True
            except OSError as error:
                if error.errno != errno.EFBIG:
                    self.catalog.report(error)
                entry.admitted = error.errno == errno.EFBIG
        return entry.exists

    def _admit_file(self, entry: Entry) -> bool:
        if self._inodes_left <= 0 or self._is_failing() or entry.gone or entry.admitted:
            return False
        self._inodes_left -= 1
        entry.admitted = True
        return True

    def make_room(self, entry: Entry, size: int, claim: Claim) -> bool:
        made = self._make_room(entry, size, claim)
        entry.was_refused |= not made and not entry.gone
        return made

    def _make_room(self, entry: Entry, size: int, claim: Claim) -> bool:
        if self._is_failing() or entry.gone:
            return False
        if not size or self.used + size <= self.limit:
            return True
        started = time.monotonic()
        if claim == Claim.FREE or size > self.limit or started < self._search_again_at:
            return False
        self.catalog.bury_doomed()
        victims = self._victims(entry, claim)
        while self.used + size > self.limit:
            if (victim := next(victims, None)) is None:
                # With thousands of files open, a search in vain must not precede every read.
                spent = time.monotonic() - started
                self._search_again_at = started + 20 * spent if spent > 0.002 else 0
                return False
            row, outranked = victim
            if outranked and entry.standing == eviction.NEW:
                entry.standing = eviction.PROVEN
            far_larger = row.held > 4 * max(entry.attrs.size, _TRIM_BYTES)
            if outranked or not far_larger or not self._trim(row):
                self._evict(row, only_lent=not outranked)
        return True

    def shrink(self, seconds: float) -> bool:
        """Evict for a while if the cache is over its limit. Returns whether to call again."""
        if self.used <= self.limit:
            return False
        deadline, ledger = time.monotonic() + seconds, self.catalog.ledger
        for row in itertools.chain(ledger.stalest(), ledger.with_standing(PINNED, True)):
            if not self.catalog.why_kept(row.id, row.size):
                self._evict(row)
                if self.used <= self.limit or time.monotonic() > deadline:
                    return self.used > self.limit and not ledger.failure
        return False

    def check_invariants(self) -> None:
        catalog = self.catalog
        charged = catalog.charged
        catalog.recount()
        assert charged == catalog.charged, f"{charged} charged, {catalog.charged} counted"
        assert charged <= self.capacity, f"{charged} charged, over the limit"
        for entry in catalog.active.values():
            assert entry.charge == entry.footprint(), f"{entry.path!r} is charged wrongly"
            assert not entry.exists or catalog.store.stat(entry.id), "an open file was evicted"

    def _is_failing(self) -> bool:
        return bool(self.catalog.problem or self.catalog.ledger.failure)

    def _victims(self, entry: Entry, claim: Claim) -> Iterator[tuple[Row, bool]]:
        """Files that may go for this one, best first, and whether it outranks each."""
        catalog, now, passed = self.catalog, self.catalog.clock(), 0
        for row in catalog.ledger.stalest():
            hopeful = eviction.may_outrank_later(entry.third_last_use, row, now)
            if not hopeful or passed > _STALE_SEARCH:
                break
            if when := catalog.leases.take_use(row.id):
                catalog.note_past_uses({row.id: when})
            elif eviction.outranks(entry.third_last_use, row, now) and self._may_go(row, entry):
                yield row, True
            else:
                passed += 1
        last = eviction.PROVEN if claim == Claim.OPEN else eviction.NEW - 1
        for standing in range(eviction.WRITTEN, last + 1):
            for row in catalog.ledger.with_standing(standing, standing >= eviction.NEW):
                if self._may_go(row, entry):
                    yield row, False

    def _may_go(self, row: Row, newcomer: Entry) -> bool:
        return row.id != newcomer.id and not self.catalog.why_kept(row.id, row.size)

    def _evict(self, row: Row, only_lent: bool = False) -> None:
        self.catalog.evict(row, only_lent)
        self.evictions += 1
        self._inodes_left += 1

    def _trim(self, brief: Row) -> bool:
        catalog = self.catalog
        row = catalog.ledger.by_id(brief.id)
        attrs = stored_attrs(row) if row and row.id not in catalog.active else None
        if not attrs or not (entry := catalog.load(brief.path, attrs)):
            return False
        cut = len(entry.states)
        for _ in range(_TRIM_BYTES // CHUNK):
            cut = max(0, *(entry.states.rfind(state, 0, cut) for state in (READY, STORED)))
        try:
            catalog.store.clear_from(entry.id, cut * CHUNK, attrs.size)
        except OSError:
            catalog.remove(entry)
            return True
        for state in (READY, STORED, RESERVED, HOLE):
            entry.replace(cut, len(entry.states), state, ABSENT)
        catalog.recharge(entry)
        catalog.close(entry)
        return True
