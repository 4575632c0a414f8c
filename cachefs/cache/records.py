"""The cached files on disk: their rows and their cache files, kept in step.

The event loop never touches either. It `post`s changes and `call`s for answers, and both run in
order, in threads, under one lock. A file that has an entry in memory is *claimed*, and stays.
"""

import collections
import itertools
import operator
import os
import secrets
import threading
from collections.abc import AsyncIterator, Callable, Iterable
from typing import TypeVar

import xxhash

from cachefs.cache import eviction, owners
from cachefs.cache.disk import Disk, DiskHung
from cachefs.cache.entry import HEAD_BYTES, HOLE, READY, RESERVED, STORED, Entry, stored_attrs
from cachefs.cache.ledger import PINNED, Ledger, Row, Use
from cachefs.cache.loans import Loans
from cachefs.cache.losses import Losses
from cachefs.cache.owners import UNKNOWN, Owners
from cachefs.cache.path_filter import PathFilter
from cachefs.cache.pins import Pins
from cachefs.cache.rounds import Rounds
from cachefs.cache.seals import is_sealed
from cachefs.cache.store import Store
from cachefs.cache.victims import ScanPositions
from cachefs.errors import CACHE_DISK_FAULTS, tolerate
from cachefs.journal import Journal, Kind, Note
from cachefs.model import CHUNK, PASSTHROUGH_MIN_SIZE, Attrs, chunk_count, relative_to
from cachefs.native.index import Index

T = TypeVar("T")

# Freeing a large file's pages and blocks takes long, so it is done outside the lock.
_FREE_LATER_FROM = 4 << 20
_ROWS_A_PAGE = 256
NO_HISTORY: Use = (0, 0.0, 0.0)


def _history_key(path: bytes) -> int:
    return xxhash.xxh3_64_intdigest(path) >> 1


class Records:
    """Owns which cache files exist, which are claimed, and the bytes that they are charged."""

    def __init__(
        self,
        store: Store,
        disk: Disk,
        index: Index,
        same_version: Callable[[Attrs, Attrs], bool],
        journal: Journal = Journal(),  # noqa: B008
        has_owners: bool = False,
    ) -> None:
        self.store, self.disk, self.index, self.same_version = store, disk, index, same_version
        self.pins = Pins(store.path)
        self.loans = Loans(index.shared, store, lambda: self.run)
        self.ledger = Ledger(store.path, owners.SCHEMA if has_owners else "", self.loans)
        self.owners = Owners(self.ledger) if has_owners else None
        self.journal, self.paths = journal, PathFilter(self.ledger)
        # After a crash the ledger may be behind the files, so a new run trusts none of its hashes.
        self.run: int = journal.load(Kind.NOTE, Note.CLEAN_RUN) or secrets.randbits(62)
        journal.drop(Kind.NOTE, Note.CLEAN_RUN)
        self.claimed: dict[int, Entry] = {}
        self._being_claimed = 0
        # Files that have left the ledger, but that the kernel still reads or maps.
        self.unlisted: dict[int, Row] = {}
        # Only the loop changes the first of these, and only the threads the second.
        self._reserved, self.freed = self.ledger.totals().charge, 0
        self.scans, self.losses = ScanPositions(), Losses()
        self._error: OSError | None = None
        self._lock = threading.Lock()
        self._posted: collections.deque[Callable[[], object]] = collections.deque()
        self._detached: list[tuple[int, Row]] = []
        self._freeing: dict[int, int] = {}  # the charges of those that are not closed yet
        self._seen_mapped: set[int] = set()
        # Unlisted files whose path another has taken, by inode number. Their own may turn up.
        self._displaced: dict[int, int] = {}
        self._unlisted_rounds = Rounds(self.unlisted)

    @property
    def charged(self) -> int:
        return self._reserved - self.freed

    @property
    def backlog(self) -> int:
        return len(self._posted)

    @property
    def freeing(self) -> int:
        """Room that is no longer charged, but that the disk does not have back yet."""
        return sum(self._freeing.copy().values())

    def charge(self, size: int) -> None:
        """For the event loop, as `refund` is for the threads. Either may be negative."""
        self._reserved += size

    def add_claim(self, entry: Entry) -> None:
        """The event loop may do this only for a new file."""
        self.claimed[entry.id] = entry

    def take_error(self) -> OSError | None:
        """That of a posted change, which had no caller to raise it to."""
        error, self._error = self._error, None
        return error

    def post(self, change: Callable[[], object]) -> None:
        self._posted.append(change)

    async def call(self, work: Callable[[], T], may_leave: bool = False) -> T:
        return await self.disk.run(lambda: self.run_now(work), may_leave)

    async def pages_under(self, path: bytes, after: bytes = b"") -> AsyncIterator[list[Row]]:
        """The rows at or under a path, without their chunks. They may change meanwhile."""

        def next_page() -> list[Row]:
            return list(itertools.islice(self.ledger.under(path, after), _ROWS_A_PAGE))

        while page := await self.call(next_page):
            yield page
            after = page[-1].path

    async def call_to_claim(self, claim: Callable[[], Iterable[Entry | None]]) -> None:
        """A claim whose caller has left because the disk hung is undone."""
        entries: list[Entry] = []
        has_left = False

        def claim_if_wanted() -> None:
            if not has_left:
                entries.extend(filter(None, claim()))

        def undo() -> None:
            for entry in entries:
                self.release(entry.id, entry.row or entry.to_row(self.run))

        try:
            await self.call(claim_if_wanted)
        except DiskHung:
            has_left = True
            self.post(undo)
            raise

    # All that follows blocks. Only `run_now` takes the lock; the others need it held.

    def run_now(self, work: Callable[[], T]) -> T:
        detached: list[tuple[int, Row]] = []
        try:
            with self._lock:
                self._detached = detached
                for _ in range(len(self._posted)):
                    try:
                        self._posted.popleft()()
                    except OSError as error:
                        self._error = error
                return work()
        finally:
            for fd, row in detached:
                with tolerate(CACHE_DISK_FAULTS):
                    os.close(fd)
                self._freeing.pop(row.id, None)

    def refund(self, size: int) -> None:
        self.freed += size

    def claim(self, paths: list[bytes], attrs: Attrs, delegated: int = 0) -> Entry | None:
        """The entry for this version. `delegated` is the cache file that its node has now."""
        row = (self.unlisted.get(delegated) or self.ledger.by_id(delegated)) if delegated else None
        is_ours = row is not None
        row = row or self.unlisted.get(self._displaced.pop(attrs.ino, 0))
        row = row or next(filter(None, map(self.ledger.by_path, paths)), None)
        if row is None or row.id in self.claimed:
            return None
        # A file that another node still uses is of no use: a write would reach that node too.
        entry = self.entry_of(row, attrs) if is_ours or self.begin_claim(row.id) else None
        if entry is None or not self._matches_disk(entry, row):
            self._displace(row, attrs)
            return None
        if self.owners:
            entry.set_owner(self.owners.of(row.id))
        if self.unlisted.pop(row.id, None):
            entry.lose_row()
        self.add_claim(entry)
        return entry

    def begin_claim(self, file: int) -> bool:
        """End its delegation, unless that is in use. It is not idle from before that on."""
        self._being_claimed = file
        return self.index.revoke(file)

    def is_idle(self, file: int) -> bool:
        """Whether it is neither claimed nor on its way out. This alone needs no lock."""
        return not (file == self._being_claimed or file in self.claimed or file in self.unlisted)

    def entry_of(self, row: Row, attrs: Attrs | None = None) -> Entry | None:
        """None if the row is damaged, or of another version than `attrs`."""
        found = stored_attrs(row)
        if not found or (attrs and not self.same_version(found, attrs)):
            return None
        return Entry.from_row(row, attrs or found, self.run)

    def distrust(self, entry: Entry, row: Row | None) -> None:
        """After a broken seal, each chunk is hashed before its next use."""
        entry.replace(0, len(entry.states), READY, STORED)
        self.index.withdraw(entry.id)
        if row and row.id not in self.unlisted:
            self.ledger.save(row._replace(checked_by=0))
        self.store.renew_seal(entry.id)

    def save(self, *rows: Row) -> None:
        """A path is only how a file was last reached, so a row replaces any other that has it."""
        if rows := tuple({row.path: row for row in rows}.values()):
            rivals = self.ledger.by_paths([row.path for row in rows])
            for row in rows:
                if (rival := rivals.get(row.path)) and rival.id != row.id:
                    self._displace(rival, stored_attrs(row))
            self.ledger.save(*rows)
            if self.owners:
                by_owner = collections.defaultdict(list)
                for entry in filter(None, (self.claimed.get(row.id) for row in rows)):
                    by_owner[entry.owner].append(entry.id)
                for uid in by_owner.keys() - {UNKNOWN}:
                    self.owners.assign(uid, by_owner[uid])

    def release(self, file: int, row: Row | None) -> None:
        """End a claim, and save the file's row."""
        if row:
            self.save(row)
        self.claimed.pop(file, None)
        self.scans.note_closed(file)

    def drop(self, row: Row) -> None:
        """End a claim, and delete the file as soon as nobody uses it."""
        self.claimed.pop(row.id, None)
        self.discard(row)

    def discard(self, row: Row) -> None:
        """Delete a row, and its file as soon as nobody uses it."""
        whole = row
        if not row.chunks and not self.index.revoke(row.id):
            whole = self.ledger.by_id(row.id) or row  # its handles may need its entry again
        self.ledger.delete(row.id)
        if row.id not in self.claimed:
            self.unlisted[row.id] = whole
            self._delete_unless_used(whole)

    def discard_path(self, path: bytes, unless: Attrs | None = None) -> None:
        if row := self.ledger.by_path(path):
            found = stored_attrs(row)
            if not (unless and found and self.same_version(found, unless)):
                self._displace(row, unless)

    def discard_unmapped(self, path: bytes, unless: Attrs | None) -> None:
        if (row := self.ledger.by_path(path)) and (
            row.id in self.claimed or not self.may_be_mapped(row)
        ):
            self.discard_path(path, unless)

    def discard_file(self, file: int) -> None:
        if row := self.ledger.by_id(file):
            self.discard(row)

    def delete_unlisted(self, most: int | None = None) -> None:
        """With `most`, it takes that many at a time, until it meets one that is still in use."""
        self.index.close_unused()
        while True:
            files = self._unlisted_rounds.take(most or len(self.unlisted))
            for file in files:
                self._delete_unless_used(self.unlisted[file])
            if not most or not files or any(file in self.unlisted for file in files):
                return

    def reason_to_stay(self, row: Row) -> str | None:
        """Whether it is open or mapped. If there is no reason, this has revoked its delegations."""
        if row.id in self.claimed or not (self.index.revoke(row.id) and self.loans.recall(row.id)):
            return "open"
        return "mapped" if self.may_be_mapped(row) else None

    def may_be_mapped(self, row: Row) -> bool:
        # Even with passthrough off: a mapping may date from an earlier run.
        if max(row.size, row.charge) < PASSTHROUGH_MIN_SIZE:
            return False
        self.index.close_unused()
        if mapped := self.store.is_mapped(row.id):
            self._seen_mapped.add(row.id)
        return mapped

    def mapped_files(self) -> set[int]:
        self.index.close_unused()
        candidates = self._seen_mapped.union(self.index.take_passed())
        self._seen_mapped = set(filter(self.store.is_mapped, candidates))
        return self._seen_mapped | self.loans.held()

    def evict(self, row: Row, keeps_priority: bool = False) -> None:
        """Drop a file that just had no `reason_to_stay`."""
        self.remember(row, row.priority if keeps_priority else eviction.NEW)
        self.discard(row)

    def history(self, path: bytes) -> Use:
        return self.histories([path])[0]

    def histories(self, paths: list[bytes]) -> list[Use]:
        keys = list(map(_history_key, paths))
        found = self.ledger.histories(keys)
        return [found.get(key, NO_HISTORY) for key in keys]

    def remember(self, row: Row, priority: int) -> None:
        self.remember_all([row._replace(priority=priority)])

    def remember_all(self, rows: list[Row]) -> None:
        self.ledger.remember(
            {_history_key(row.path): (row.priority, row.prior_use, row.last_use) for row in rows}
        )
        for row in rows:
            self.losses.note(row)

    def note_uses(self, uses: dict[int, float]) -> None:
        """When files were last used, for those that have no entry in memory."""
        known = self.ledger.uses([file for file in uses if file not in self.claimed])
        self.ledger.set_uses({f: eviction.after_use(*use, uses[f]) for f, use in known.items()})
        for file in known:
            self.scans.note_closed(file)

    def move(self, old: bytes, new: bytes, below: int | None = None) -> None:
        for row in self.ledger.under(new):
            self.discard(row)
        self.ledger.move(old, new, below)
        if self.pins.paths:
            self.apply_pins(new)

    def apply_pins(self, top: bytes) -> None:
        """Bring the priorities at and under a path in line with the pins."""
        self.ledger.set_priority(top, eviction.PROVEN, only_from=PINNED)
        inside = [pin for pin in self.pins.paths if relative_to(pin, top) is not None]
        for path in [top] if self.pins.covering(top) else inside:
            self.ledger.set_priority(path, PINNED)

    def hand_over(self) -> None:
        """The process must end before the lock does."""
        self.ledger.commit()
        if not self.ledger.failure:
            self.journal.save(Kind.NOTE, Note.CLEAN_RUN, self.run)

    def reopen_ledger(self) -> None:
        """Go on as after a crash: rows since the last commit are lost, and no hash is trusted."""
        ledger = self.ledger
        # If a cleaner took these too, the sweep cannot find them, and yet they take room.
        open_rows = list(filter(None, map(ledger.by_id, set(self.index.open_files()))))
        ledger.reopen()
        for row in open_rows:
            if row.id not in self.claimed and not ledger.by_id(row.id):
                self.unlisted[row.id] = row
        self.run = secrets.randbits(62)
        for file in (*self.claimed, *self.unlisted):
            ledger.delete(file)
        self.freed = -self.count() + self._reserved

    def count(self) -> int:
        """What `charged` should be."""
        rows = filter(None, map(self.ledger.by_id, list(self.claimed)))
        idle = self.ledger.totals().charge - sum(row.charge for row in rows)
        charge = operator.attrgetter("charge")
        return idle + sum(map(charge, [*self.unlisted.values(), *self.claimed.values()]))

    def _displace(self, row: Row, by: Attrs | None) -> None:
        """If it is mapped, it must still get the writes to its file, which may have only moved."""
        self.discard(row)
        if row.id in self.unlisted and by and (own := stored_attrs(row)) and own.ino != by.ino:
            self._displaced = {n: id for n, id in self._displaced.items() if id in self.unlisted}
            self._displaced[own.ino] = row.id

    def _delete_unless_used(self, row: Row) -> None:
        if self.reason_to_stay(row):
            return
        try:
            if row.charge < _FREE_LATER_FROM:
                self.store.unlink(row.id)
            else:
                self._detached.append((self.store.detach(row.id), row))
                self._freeing[row.id] = row.charge
        except FileNotFoundError:
            pass
        except OSError as error:
            self._error = error
            return
        self.freed += self.unlisted.pop(row.id).charge

    def _matches_disk(self, entry: Entry, row: Row) -> bool:
        with tolerate(CACHE_DISK_FAULTS):
            stat = self.store.stat(entry.id)
            if stat.st_size != entry.attrs.size:
                return False
            if not is_sealed(stat):
                self.distrust(entry, row)
            if row.checked_by != self.run or not is_sealed(stat):
                self._account_for_strays(entry, stat)
            if entry.attrs.size >= PASSTHROUGH_MIN_SIZE and entry.states[0] >= STORED:
                entry.set_head(self.store.read(entry.id, 0, HEAD_BYTES))
            return True
        return False

    def _account_for_strays(self, entry: Entry, stat: os.stat_result) -> None:
        """A crash or another program leaves bytes on the disk that the ledger never heard of."""
        if entry.count(HOLE):
            for start, end in self.store.extents(entry.id, entry.attrs.size):
                entry.replace(start // CHUNK, chunk_count(end), HOLE, RESERVED)
        entry.note_allocated(stat.st_blocks * 512)
