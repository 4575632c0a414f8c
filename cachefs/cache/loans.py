"""The cache files that the preload library may hand to a job, and those that a job holds.

The table follows the ledger: a whole row is offered, and a deleted one is withdrawn. A record stays
for as long as a job has its cache file open or mapped, which a lock on that file shows.
"""

import collections
import re
from collections.abc import Callable, Iterable
from typing import Protocol

from cachefs.cache.entry import HOLE, READY, Entry, only_hash, stored_attrs
from cachefs.cache.ledger import Follower, Row
from cachefs.cache.store import Store
from cachefs.errors import CACHE_DISK_FAULTS, tolerate
from cachefs.model import CHUNK, relative_to
from cachefs.native.table import (
    HASHED,
    IMMUTABLE,
    LENT,
    OFFERED,
    PLACE_BITS,
    REMOVED,
    REWRITTEN,
    WRITTEN,
    SharedTable,
)

# An earlier mount's file is hashed by the open that first takes it, up to this size.
_HASHED_BY_READER = 64 * CHUNK
_LOAN_LOCK = re.compile(rb"OFDLCK +ADVISORY +READ +\S+ +\S+ +(\d+) ")


class Globs(Protocol):
    def match(self, path: bytes) -> bool: ...


class Loans(Follower):
    """Owns the records of the shared table. Its calls block, and need the lock of `Records`."""

    def __init__(self, table: SharedTable, store: Store, run: Callable[[], int]) -> None:
        """`run` gives the mount whose hash checks count."""
        self._table, self._store, self._run = table, store, run
        self._top = b""
        self._bypass: Globs | None = None
        self._immutable: Globs | None = None
        self.moved = collections.deque[bytes]()  # the records under these have their old paths

    def begin(self, top: bytes, bypass: Globs, immutable: Globs) -> None:
        """The table is there from now on."""
        self._bypass, self._immutable, self._top = bypass, immutable, top

    def note_saved(self, rows: Iterable[Row]) -> None:
        for row in rows if self._top else ():
            if not self.offer(row):
                self._table.set_offered(row.id, False)

    def note_deleted(self, file: int) -> None:
        """This alone needs no lock."""
        if self._top:
            self._table.set_offered(file, False)

    def note_moved(self, path: bytes) -> None:
        if self._top:
            self.moved.append(path)

    def offer(self, row: Row) -> bool:
        """Returns whether it is on offer now."""
        path = relative_to(row.path, self._top)
        if not path or (self._bypass and self._bypass.match(path)):
            return False
        if (hashes := self._hashes_to_check(row)) is None:
            return False
        is_immutable = bool(self._immutable and self._immutable.match(path))
        state = OFFERED | HASHED * (not hashes) | IMMUTABLE * is_immutable
        return self._table.offer(row.id, path, row.attrs, hashes, state)

    def offer_anew(self, row: Row) -> bool:
        """For a file that a job has missed: what its last holders noted may be in the way."""
        if self._table.notes(row.id) & (WRITTEN | REMOVED | REWRITTEN):
            self.recall(row.id)
        return self.offer(row)

    def recall(self, file: int) -> bool:
        """Take a file out of the table. False if a job holds it, and it stays."""
        if not self._top:
            return True
        was_offered = self._table.set_offered(file, False)
        if self.is_held(file):
            self._table.set_offered(file, was_offered)
            return False
        self._table.remove(file)
        return True

    def is_held(self, file: int) -> bool:
        if not self._table.notes(file) & LENT:
            return False
        with tolerate(CACHE_DISK_FAULTS):
            return self._store.is_locked(file, self._table.tag << PLACE_BITS, 1 << PLACE_BITS)
        return file in self.held()  # a cleaner may have deleted it

    def held(self) -> set[int]:
        """All that jobs hold. The kernel takes some milliseconds to tell."""
        if not self._table.counts().processes:
            return set()
        with open("/proc/locks", "rb") as locks:
            offsets = (divmod(int(at), 1 << PLACE_BITS) for at in _LOAN_LOCK.findall(locks.read()))
        return {self._table.file_at(at) for tag, at in offsets if tag == self._table.tag} - {0}

    def _hashes_to_check(self, row: Row) -> bytes | None:
        """Empty if this mount has checked them. None unless the library can serve the file."""
        is_ours = row.checked_by == self._run()
        if row.size <= CHUNK:  # most rows, and too many to make an entry of each
            if not row.size or only_hash(row) is None:
                return None
            return b"" if is_ours and row.chunks[0] == READY else row.chunks[1:9]
        attrs = stored_attrs(row)
        if not attrs or (row.held < row.size <= attrs.blocks * 512):
            return None
        if not (entry := Entry.from_row(row, attrs, self._run())) or not entry.is_complete:
            return None
        if entry.is_whole and is_ours:
            return b""
        is_cheap = row.size <= _HASHED_BY_READER and not entry.count(HOLE)
        return entry.hashes.tobytes() if is_cheap else None
