"""One cache file in memory: which chunks it holds, and their hashes."""

import contextlib
import re
import sys
import zlib
from array import array
from collections.abc import Iterator
from typing import Protocol

import xxhash

from cachefs.cache.ledger import Row
from cachefs.cache.owners import UNKNOWN
from cachefs.model import CHUNK, PACKING, Attrs, Bytes, chunk_count

# A chunk's state. The values are stored, and the fast path serves those with the READY bit.
ABSENT = 0
RESERVED = 1  # it has room, but not the right bytes
STORED = 2  # written by an earlier mount, and not hashed since
READY = 4
HOLE = 5  # all zeros, and takes no room
WRITTEN = 6  # ready, but its hash is out of date
HIDDEN = 8  # a bit beside the state, in the journal's chunk map only

BLOCK = 4096
HEAD_BYTES = 16
_STORED_ATTRS_BYTES = 68  # format 1 has no birth time
_ONE_CHUNK_BYTES = 17  # its state, its hash, and the hash of those
_NOT_READY = re.compile(rb"[\x00-\x03]")
_FROM_EARLIER_RUN = bytes.maketrans(bytes([READY]), bytes([STORED]))
_UNLESS_ABSENT = bytes(state != ABSENT for state in range(256))
_COMPRESS_FROM = 512  # chunks
_ROWS_A_FILL = 64

# Over many bytes it gives up the interpreter's lock, which the event loop then waits to get back.
hash_of = xxhash.xxh3_64_intdigest


def stored_attrs(row: Row) -> Attrs | None:
    if len(row.attrs) != _STORED_ATTRS_BYTES:
        return None
    return Attrs.unpack(row.attrs.ljust(PACKING.size, b"\0"))


def only_hash(row: Row) -> int | None:
    """That of a file of at most one chunk, if it is all there. It spares making an entry."""
    if not row.size:
        return 0
    if len(row.chunks) != _ONE_CHUNK_BYTES or row.chunks[0] not in (READY, STORED):
        return None
    return int.from_bytes(row.chunks[1:9], "little")


class Holder(Protocol):
    """The file in use that has an entry in memory."""

    def key(self) -> bytes:
        """Its path now; empty if no later open can find it."""

    def note_entry_change(self) -> None:
        """What can be read from the entry is no longer the same."""


def _blocks(size: int) -> int:
    return -(-size // BLOCK) * BLOCK


class Entry:
    """Owns the chunk map of one cache file. Apart from itself, only `Catalog` writes it."""

    def __init__(self, file: int, path: bytes, attrs: Attrs, priority: int) -> None:
        self.id = file
        self.path = path  # as last saved
        self.holder: Holder | None = None
        self.head = b""  # its first bytes, if known
        self.attrs = attrs
        self.states = bytearray(chunk_count(attrs.size))
        self.hashes = array("Q", bytes(8 * len(self.states)))
        self._tally = [len(self.states), 0, 0, 0, 0, 0, 0]
        self.priority = priority
        self.prior_use = self.last_use = self.third_last_use = 0.0
        self.reopened_since = 0.0  # when a reader began that opens it for each record
        self.owner = UNKNOWN  # on a shared mount, the user who last had it fetched or written
        self.slack = 0  # allocated bytes that no chunk accounts for
        self.charge = 0  # what the cache counts it as
        self.row: Row | None = None  # as last saved
        self.unsaved = True
        self.exists = False  # its file has been made
        self.is_too_large = False  # for the cache disk's file system
        self.is_wanted_whole = False  # by `warm`, whichever node of a group owns it
        self.was_refused = False  # it has asked for room in vain
        self.being_written = False  # the ledger must not describe it
        self.is_outdated = False  # it goes when its users do
        self.is_provisional = False  # see file/provisional.py
        # A 1 for each chunk that has not been compared with the source since its stamps moved.
        self.doubts = bytearray()
        # Bytes from after that change may be beside those chunks. Until then they are one version.
        self.is_mixed = False
        self.gone = False
        self._changed_chunks = range(len(self.states))
        self._changes_since_row = 0

    @property
    def is_whole(self) -> bool:
        return sum(self._tally[READY:]) == len(self.states)

    @property
    def is_complete(self) -> bool:
        """Whether it needs nothing from the source, if its hashes hold."""
        return not self._tally[ABSENT] + self._tally[RESERVED]

    @property
    def is_worth_a_row(self) -> bool:
        """A row costs as much as the file has chunks, so one that fills gets only so many."""
        is_little = 0 < self._changes_since_row < len(self.states) // _ROWS_A_FILL
        return not (is_little and self.row) or self.is_complete

    @property
    def is_unconfirmed(self) -> bool:
        return 1 in self.doubts

    @property
    def hides_chunks(self) -> bool:
        return self.is_mixed and self.is_unconfirmed

    def is_hidden(self, index: int) -> bool:
        """Whether we hold a chunk that must match the source before it is served again."""
        is_doubted = self.is_mixed and index < len(self.doubts) and self.doubts[index]
        return bool(is_doubted) and self.states[index] >= STORED

    def map_of(self, chunks: range) -> bytes:
        """Their states, with the bit HIDDEN for those that must not be served."""
        states = bytes(self.states[chunks.start : chunks.stop])
        if not self.hides_chunks:
            return states
        hidden = int.from_bytes(self.doubts[chunks.start : chunks.stop], "little") * HIDDEN
        return (int.from_bytes(states, "little") | hidden).to_bytes(len(states), "little")

    def take_changed(self) -> range:
        """A span with all the chunks whose `map_of` has changed since the last call."""
        changed, self._changed_chunks = self._changed_chunks, range(0)
        return range(len(self.states))[changed.start : changed.stop]

    def doubt_all(self) -> None:
        """A reserved chunk too: its bytes may have been read before the change."""
        self.is_mixed = self.hides_chunks
        self.doubts = self.states.translate(_UNLESS_ABSENT)
        self._mark(0, len(self.states))

    def confirm(self, index: int, doubts: bytearray) -> None:
        """`doubts` are those from before the source was read. Later ones stand."""
        if index < len(doubts) and doubts[index]:
            doubts[index] = 0
            self._mark(index, index + 1)
            self._changed()

    def confirm_holes(self, chunks: range, doubts: bytearray) -> None:
        for index in range(chunks.start, min(chunks.stop, len(doubts), len(self.states))):
            if self.states[index] == HOLE:
                doubts[index] = 0
        self._mark(chunks.start, chunks.stop)
        self._changed()

    def confirm_all(self) -> None:
        self._mark(0, len(self.doubts))
        self.doubts.clear()

    def mark_mixed(self) -> None:
        if not self.is_mixed:
            self._mark(0, len(self.doubts))
        self.is_mixed = True

    def hand_to(self, holder: Holder | None) -> None:
        if self.holder and not self.gone:
            self.path = self.holder.key()
        self.holder = holder

    def set_attrs(self, attrs: Attrs) -> None:
        self.attrs, self.unsaved = attrs, True

    def set_head(self, data: Bytes) -> None:
        self.head = bytes(data[:HEAD_BYTES])

    def set_owner(self, uid: int) -> None:
        self.owner = uid

    def rank(self, priority: int) -> None:
        self.priority = priority

    def note_reopened(self, since: float) -> None:
        self.reopened_since = since

    def note_refused(self) -> None:
        self.was_refused = True

    def note_too_large(self) -> None:
        self.is_too_large = True

    def lose_row(self) -> None:
        self.row, self.unsaved = None, True

    def note_allocated(self, size: int) -> None:
        """Its cache file may take more than its chunks account for."""
        self.slack += max(0, size - self.footprint())

    def recharge(self) -> int:
        """Returns by how much its charge has grown."""
        before, self.charge = self.charge, self.footprint()
        return self.charge - before

    def end_writing(self) -> None:
        self.being_written = False

    def end_provisional(self) -> None:
        self.is_provisional = False

    @contextlib.contextmanager
    def changing(self) -> Iterator[None]:
        """Its holder hears of several changes at once. Nothing in between may await."""
        holder, self.holder = self.holder, None
        try:
            yield
        finally:
            self.holder = holder
            self.notify()

    def notify(self) -> None:
        if self.holder:
            self.holder.note_entry_change()

    def count(self, state: int) -> int:
        return self._tally[state]

    def is_ready(self, index: int) -> bool:
        return self.states[index] >= READY

    def next_unready(self, start: int, end: int) -> int:
        """Or else `end`."""
        match = _NOT_READY.search(self.states, start, end)
        return match.start() if match else end

    def length(self, index: int) -> int:
        return min(CHUNK, self.attrs.size - index * CHUNK)

    def room_needed(self, index: int) -> int:
        return _blocks(self.length(index)) if self.states[index] in (ABSENT, HOLE) else 0

    def footprint(self) -> int:
        return _blocks(self._bytes_in(RESERVED, STORED, READY, WRITTEN)) + self.slack

    def held(self) -> int:
        return self._bytes_in(STORED, READY, WRITTEN)

    def available(self) -> int:
        """The bytes that need no fetch: those held, and the holes."""
        return self._bytes_in(STORED, READY, WRITTEN, HOLE)

    def set(self, index: int, state: int, digest: int = 0) -> None:
        self._tally[self.states[index]] -= 1
        self._tally[state] += 1
        self.states[index], self.hashes[index] = state, digest
        if index in self._changed_chunks:
            self._changes_since_row += 1
        else:
            self._mark(index, index + 1)
        self._changed()

    def replace(self, start: int, end: int, old: int, new: int) -> None:
        self._replace(start, end, old, new)
        self._changed()

    def mark_holes(self, extents: list[tuple[int, int]]) -> None:
        """Absent chunks that lie between these extents of data are holes."""
        start = 0
        for first, end in extents:
            self._replace(start, first // CHUNK, ABSENT, HOLE)
            start = chunk_count(end)
        self.replace(start, len(self.states), ABSENT, HOLE)

    def mark_created(self) -> None:
        self.exists = True
        self._changed()

    def fill(self, digest: int, head: bytes) -> None:
        """Its cache file was made with all its bytes, which are at most one chunk."""
        self.exists, self.head = True, head
        if self.states:
            self.set(0, READY, digest)

    def resemble(self, other: "Entry") -> None:
        """Take the same standing in a search for room."""
        self.priority, self.owner = other.priority, other.owner
        self.third_last_use, self.prior_use = other.third_last_use, other.prior_use

    def give_up_last_chunk(self, size: int) -> None:
        """The chunk that holds the end of a file of this size has no room to grow."""
        index, rest = divmod(size, CHUNK)
        if rest:
            self.slack += _blocks(rest) * (self.states[index] not in (ABSENT, HOLE))
            self.set(index, ABSENT)

    def resize(self, size: int, filler: int = HOLE) -> None:
        """Follow a truncation or a growth. New chunks have the state `filler`."""
        old_size, count = self.attrs.size, chunk_count(size)
        for state in range(len(self._tally)):
            self._tally[state] -= self.states.count(state, count)
        del self.states[count:], self.hashes[count:], self.doubts[count:]
        added = count - len(self.states)
        self.states += bytes([filler]) * added
        self.hashes.frombytes(bytes(8 * added))
        self._tally[filler] += added
        self._mark(count - added, count)
        self.attrs = self.attrs._replace(size=size)
        index, rest = divmod(min(size, old_size), CHUNK)
        if rest and size != old_size and self.states[index] in (READY, STORED):
            self.set(index, WRITTEN if self.states[index] == READY else RESERVED)
        self._changed()

    def resume(self, row: Row | None, allocated: int) -> None:
        """Its cache file is there from an earlier daemon, and its chunks are set."""
        if row:
            self.prior_use, self.last_use, self.charge = row.prior_use, row.last_use, row.charge
        self.row, self.exists, self.being_written = row, True, self.count(WRITTEN) > 0
        self.slack = max(0, allocated - self.footprint())

    def to_row(self, run: int) -> Row:
        hashes, self._changes_since_row = self.hashes, 0
        if sys.byteorder == "big":
            (hashes := array("Q", hashes)).byteswap()
        chunks = bytes(self.states) + hashes.tobytes()
        if len(self.states) >= _COMPRESS_FROM:
            chunks = zlib.compress(chunks, 1)
        use = self.priority, self.prior_use, self.last_use
        sizes = self.charge, self.held(), self.attrs.size
        chunks += xxhash.xxh3_64_digest(chunks)
        attrs = self.attrs.pack()[:_STORED_ATTRS_BYTES]
        return Row(self.id, self.path, *sizes, *use, attrs, run, chunks)

    @classmethod
    def from_row(cls, row: Row, attrs: Attrs, run: int) -> "Entry | None":
        """None if the row is damaged."""
        chunks, count = row.chunks[:-8], chunk_count(attrs.size)
        if xxhash.xxh3_64_digest(chunks) != row.chunks[-8:] or attrs.size != row.size:
            return None
        chunks = zlib.decompress(chunks) if count >= _COMPRESS_FROM else chunks
        if len(chunks) != 9 * count:
            return None
        entry = cls(row.id, row.path, attrs, row.priority)
        entry.states = bytearray(chunks[:count])
        entry.hashes = array("Q", chunks[count:])
        if sys.byteorder == "big":
            entry.hashes.byteswap()
        if row.checked_by != run:
            entry.states = entry.states.translate(_FROM_EARLIER_RUN)
        entry._tally = [entry.states.count(state) for state in range(len(entry._tally))]
        entry.prior_use, entry.last_use = row.prior_use, row.last_use
        entry.slack = max(0, row.charge - entry.footprint())
        entry.charge, entry.row, entry.exists, entry.unsaved = row.charge, row, True, False
        return entry

    def _mark(self, start: int, end: int) -> None:
        if start < end:
            known = self._changed_chunks or range(start, end)
            self._changed_chunks = range(min(start, known.start), max(end, known.stop))
            self._changes_since_row += end - start

    def _changed(self) -> None:
        self.unsaved = True
        if self.holder:
            self.holder.note_entry_change()

    def _replace(self, start: int, end: int, old: int, new: int) -> None:
        span = self.states[start:end]
        count = span.count(old)
        self.states[start:end] = span.replace(bytes([old]), bytes([new]))
        self._tally[old] -= count
        self._tally[new] += count
        self._mark(start, end if count else start)

    def _bytes_in(self, *states: int) -> int:
        if len(self.states) == 1:
            return self.attrs.size if self.states[0] in states else 0
        total = sum([self._tally[state] for state in states]) * CHUNK
        if total and self.states[-1] in states:
            total -= len(self.states) * CHUNK - self.attrs.size
        return total
