"""What is fetched for a file's readers beyond the bytes that they ask for.

A reader that goes in order gets a *window*, which doubles as it goes on. Besides, the *fill* goes
round the file until that is whole or has no more room. It starts small, so that a look at a header
stays cheap, and doubles at each miss.

Both are guesses. Once too many of them were wasted in a full cache, they displace nothing that is
in use, and a window is only an eighth of what its reader has read. Once far more were wasted in
free room, the same window is all that is fetched ahead.
"""

import functools

import trio

from cachefs.cache.cache import Cache
from cachefs.cache.entry import ABSENT, READY, STORED, Entry
from cachefs.cache.eviction import Claim, claim_of
from cachefs.file.open_file import OpenFile
from cachefs.inodes.states import CACHING, RETIRED
from cachefs.model import CHUNK, Spawn, chunk_count
from cachefs.quirks import formats
from cachefs.source.chunks import STRIPE_CHUNKS
from cachefs.source.source import Source
from cachefs.transfer.allowance import Allowance, Unread
from cachefs.transfer.loads import Load, Loads, Purpose
from cachefs.transfer.origin import Origin
from cachefs.transfer.streams import IN_FLIGHT_BYTES, OVERTAKING_BYTES, Stream, Streams
from cachefs.transfer.watch import Watch, Watches

LOADS_A_FILE = 4
# A run shares one check of the stamps, and one turn of Python's.
_LONGEST_RUN = 16
_SHORT_RUN = 4
_RUNS_A_WINDOW = 3
_WIDEST_WINDOW = _RUNS_A_WINDOW * _LONGEST_RUN * CHUNK
_LONGEST_FILL_RUN = 8  # a miss may have to wait for it
_EARNED_SHARE = 8
_SKIPPED_SHARE, _STEPS_TO_TELL = 0.125, 8
# A library is read ahead only on an idle link, or for a reader that has come this far in order.
_STREAM_IN_A_LIBRARY = 4 * CHUNK
# An owner that takes longer is fetching, and more questions would only lengthen its queue.
_QUICK_PEER_SECONDS = 0.2
_FROM_A_BUSY_PEER = 2
_FIRST_CREDIT = 2
_MAX_CREDIT = 1 << 20
# Each write would have to wait for the chunks in flight.
_PAUSE_AFTER_WRITE_SECONDS = 1.0
# A source that hides holes would have a vast, empty file read for days.
_MAX_ZERO_RUN = 16
_NEAR_CHUNKS = 2
# A file that was not opened once while another was opened this often is not of the same dataset.
_OPENS_OF_A_REGULAR = 32
# A window leaves memory once its reader has paused this long: if it is stored, and if not.
_STORED_IDLE_SECONDS, _UNSTORED_IDLE_SECONDS = 1.0, 30.0


class ReadAhead:
    """Owns where one file's readers have been, and how far it may fetch unasked."""

    def __init__(
        self,
        file: OpenFile,
        origin: Origin,
        source: Source,
        cache: Cache,
        allowance: Allowance,
        watches: Watches,
        spawn: Spawn,
    ) -> None:
        self._file, self._link, self._cache, self._allowance = file, source.link, cache, allowance
        self.loads = Loads(file, origin, cache, allowance, spawn, self._note_step)
        self.watch = Watch(file, watches, source.link, allowance.traffic, self._note_reads)
        self._streams = Streams()
        self.visits = 0  # of chunks that were not ready
        self._steps = self._last_chunk = 0  # to another chunk, ready or not
        self._cursor = self._highest = self._rereads = self._zero_run = 0
        self._ramp = self._credit = self._fill_from = 0  # in chunks
        self._unread = Unread()
        self._bytes_read = 0
        self._is_cache_full = self._peers_are_quick = False

    def widen(self) -> None:
        """Double the fill."""
        self.loads.drop(_has_paused)
        if self._allowance.fills:
            self._credit = self._ramp = min(max(_FIRST_CREDIT, 2 * self._ramp), _MAX_CREDIT)
        self.pump()

    def pause(self, keep_buffers: bool) -> None:
        self._credit = 0
        self._allowance.memory.leave_queue(self.pump)
        if not keep_buffers:
            self._streams.clear()
            self.loads.drop(lambda load: True)
            self._allowance.memory.serve_queue()

    def settle(self) -> None:
        """Its entry leaves memory, so what nobody has read yet may be evicted unread."""
        allowance = self._allowance
        self._unread.write_off(allowance.waste if self._is_cache_full else allowance.free_waste)

    def note_read(self, offset: int, size: int) -> None:
        """One that has come to Python."""
        self.watch.collect()
        self._note_reads([(offset, size)], size)

    def load_for_miss(self, entry: Entry | None, offset: int, size: int) -> Load | None:
        index = offset // CHUNK
        self._allowance.note_wanted()
        self.watch.begin()
        if (load := self.loads.at(index)) or not entry:
            return load
        if not self._chunks_to_spare(entry) and entry.states[index] == ABSENT:
            return None
        load = self._start(entry, Purpose.MISS, range(index, index + 1), self._guess_claim(entry))
        self._unread.note_read(offset, size)
        if not entry.was_refused:
            self._fill_after(index)
        return load

    def load_in_window(self, index: int) -> Load | None:
        self.pump()
        load = self.loads.at(index)
        return load if load and load.purpose is Purpose.STREAM else None

    def note_exact_read(self) -> None:
        """Unless its reader has earned a window, the next such reads need not come to Python."""
        streams = self._streams.all
        if not (
            self._cache.group or (streams and self._window(self._file.copy.live, streams[-1])[0])
        ):
            self.watch.permit()

    def order(self, entry: Entry, chunks: range, claim: Claim) -> Load:
        """A load of the first of these chunks, and maybe of more."""
        self._allowance.note_wanted()
        if load := self.loads.under_way.get(chunks.start):
            return load
        self.loads.drop(lambda kept: chunks.start in kept.chunks)
        return self._start(entry, Purpose.ORDER, self._run_in(entry, chunks), claim)

    def longest_run(self) -> int:
        return max(1, min(_LONGEST_RUN, self._link.chunks_a_fetch))

    def pump(self) -> None:
        """Start as many loads as the windows, the credit and the limits allow."""
        file = self._file
        if file.state in RETIRED or file.state not in CACHING or not file.copy.is_loaded:
            return
        if file.is_whole:
            if self.loads.is_empty and not self._unread.size:
                self.watch.end()
            return
        if trio.current_time() - file.writes.latest < _PAUSE_AFTER_WRITE_SECONDS:
            return
        entry = None if self._cache.disk.hangs else file.copy.live
        if file.users or file.handles.native():
            self.watch.begin()
            steps = [self._pump_stream(entry, stream) for stream in reversed(self._streams.all)]
            self.watch.ring_at(min(filter(None, steps), default=CHUNK))
        if entry and self._credit and not self._is_streamed(entry):
            self._pump_fill(entry)

    def _note_reads(self, spans: list[tuple[int, int]], size: int) -> None:
        entry = self._file.copy.live
        for offset, length in spans:
            stream = self._streams.note_read(offset, length)
            if len(self._streams.all) > 1:
                self.loads.drop(functools.partial(self._deserves_room, stream))
            for index in range(offset // CHUNK, chunk_count(offset + length)) if entry else ():
                self._steps, self._last_chunk = self._steps + (index != self._last_chunk), index
                if entry and index < len(entry.states) and not entry.is_ready(index):
                    self._note_visit(index)
        self._allowance.note_read(size)
        self._bytes_read += size
        self.loads.drop(self._is_passed)
        self.pump()
        for span in spans:
            self._unread.note_read(*span)
        self._allowance.memory.serve_queue()

    def _note_visit(self, index: int) -> None:
        if index != self._cursor - 1:
            self.visits += 1
            self._rereads += index < self._highest - _NEAR_CHUNKS
            self._cursor, self._highest, self._zero_run = index + 1, max(index, self._highest), 0

    def _note_step(self, load: Load) -> None:
        if load.fetched_bytes and self._is_remote(load.chunks.start):
            self._peers_are_quick = load.fetch_seconds < _QUICK_PEER_SECONDS
        if load.finished.is_set():
            self._note_finished(load)
        self._allowance.memory.serve_queue()
        self.pump()

    def _note_finished(self, load: Load) -> None:
        self._is_cache_full |= load.was_short_of_room or load.had_no_room
        self._unread.forget(load.asked_chunks[len(load.chunks) if load.fetched_bytes else 0 :])
        is_all_holes = load.ends_in_holes == len(load.chunks)
        self._zero_run = self._zero_run * is_all_holes + load.ends_in_holes
        if load.error or load.had_no_room:
            self._credit = 0
        elif load.fetched_bytes:
            self.watch.revoke()
            if load.purpose is Purpose.MISS and (entry := self._file.cached) and entry.was_refused:
                self._fill_after(load.chunks.start)
        if load.stream and load.error:
            self._streams.forget(load.stream)
        self.loads.drop(self._is_passed)

    def _is_passed(self, load: Load) -> bool:
        stream = load.stream
        return not stream or stream.is_over or stream.end >= self._needed_until(load)

    def _deserves_room(self, reader: Stream, load: Load) -> bool:
        """Whether it found none, there is some now, and another reader has just gone through it.

        If it went on answering such readers from memory, none of them would ask for room again.
        """
        if not (
            load.had_no_room and reader.has_just_covered(load.offset, self._needed_until(load))
        ):
            return False
        return self._cache.space.quota.free >= load.size and not self._cache.catalog.problem

    def _needed_until(self, load: Load) -> int:
        # A READ that comes late would have to fetch again what is not stored.
        lead = IN_FLIGHT_BYTES if load.had_no_room else 0
        return min(load.end + lead, self._file.attrs.size)

    def _chunks_to_spare(self, entry: Entry) -> int:
        """In a file that cannot fit, what its readers leave behind unread must stay a small share.

        Those who jump about are expected to come for the rest of each chunk.
        """
        goes_forward = self._steps >= _STEPS_TO_TELL and not self._rereads
        if not goes_forward or entry.attrs.size <= self._cache.space.quota.limit:
            return _MAX_CREDIT
        spare = int(_SKIPPED_SHARE * self._bytes_read) + _FIRST_CREDIT * CHUNK - self._unread.size
        return chunk_count(max(0, spare))

    def _is_small(self) -> bool:
        return self._file.attrs.size <= CHUNK

    def _is_remote(self, index: int) -> bool:
        entry = self._file.copy.live
        return entry is not None and self._cache.replicas.is_remote(entry.path, index)

    def _claim(self, entry: Entry) -> Claim:
        opens = self._file.handles.opens_to_read
        return claim_of(entry, self._cache.space.quota.limit, opens, self._rereads)

    def _guess_claim(self, entry: Entry) -> Claim:
        if self._is_small() or not self._allowance.waste.is_too_much:
            return self._claim(entry)
        if self._file.handles.opens_to_read >= _OPENS_OF_A_REGULAR:
            age = trio.current_time() - self._file.opened_at
            entry.note_reopened(self._cache.catalog.clock() - age)
        return Claim.STALE

    def _window(self, entry: Entry | None, stream: Stream) -> tuple[int, int]:
        """How many bytes beyond a stream's end a run may start, and how many it may end."""
        length, allowance = stream.length, self._allowance
        if entry and formats.of(entry.head).is_read_sparsely and length < _STREAM_IN_A_LIBRARY:
            return 0, 0
        widest = min(_WIDEST_WINDOW, allowance.memory.share)
        has_room = entry is not None and not entry.was_refused
        if not stream.start or (has_room and length >= CHUNK):
            if allowance.fills and not allowance.waste.is_too_much:
                window = min(length * (1 + has_room), widest)
                return window, widest if has_room else window
        earned = min(length // _EARNED_SHARE, widest)
        return (earned, earned) if length >= _EARNED_SHARE * CHUNK else (0, 0)

    def _pump_stream(self, entry: Entry | None, stream: Stream) -> int:
        """Returns after how many more bytes it should be looked at again, or 0."""
        size, (window, reach) = self._file.attrs.size, self._window(entry, stream)
        if not window or stream.end >= size:
            return 0
        self.watch.revoke()  # or its reader would overtake the window, and fetch it all twice
        longest = max(1, min(self.longest_run(), reach // CHUNK // _RUNS_A_WINDOW))
        # With no room, the part of a chunk that its reader has had would be fetched in vain.
        lead = -1 if entry and not entry.was_refused else CHUNK - 1 - OVERTAKING_BYTES
        index, end = (stream.end + lead) // CHUNK, chunk_count(min(stream.end + window, size))
        while (index := self._next_to_load(entry, index, end)) < end:
            # Runs shrink again at the end, so that the link stays busy and little is left to store.
            tapered = max(_SHORT_RUN, (chunk_count(size) - index + 1) // 2)
            count = max(1, min(longest, index - stream.start // CHUNK, tapered))
            stop = min(index + count, chunk_count(size))
            if (excess := (stop - 1) * CHUNK - stream.end - reach) > 0:
                return excess
            if not self._may_start(index):
                break
            chunks = self._run_in(entry, range(index, stop))
            claim = self._claim(entry) if entry else Claim.FREE
            self._start(entry, Purpose.STREAM, chunks, claim, stream)
        return max(OVERTAKING_BYTES, min(window // 4, longest * CHUNK))

    def _is_streamed(self, entry: Entry) -> bool:
        """Then the fill waits: it would fetch the same chunks, in shorter runs."""
        stream = self._streams.all[-1] if self._streams.all else None
        if not stream or stream.length < CHUNK or stream.end >= entry.attrs.size:
            return False
        return trio.current_time() - stream.read_at < _STORED_IDLE_SECONDS or any(
            load.stream is stream for load in self.loads.under_way.values()
        )

    def _fill_after(self, index: int) -> None:
        self._fill_from = index + 1
        self.widen()

    def _pump_fill(self, entry: Entry) -> None:
        allowance, total = self._allowance, len(entry.states)
        longest = min(_LONGEST_FILL_RUN, self.longest_run())
        is_library = formats.of(entry.head).is_read_sparsely
        if allowance.backlog.is_behind or (is_library and not allowance.is_link_idle):
            self._credit = 0
        while self._credit > 0 and self._zero_run < _MAX_ZERO_RUN:
            if not (spare := self._chunks_to_spare(entry)):
                return
            if (index := self._next_to_load(entry, self._fill_from, total)) == total:
                if (index := self._next_to_load(entry, 0, total)) == total:
                    self._credit = 0
                    return
            count = max(1, min(self._credit, self._ramp // LOADS_A_FILE, longest, spare))
            chunks = self._run_in(entry, range(index, min(index + count, total)))
            self._fill_from = index
            if not self._may_start(index):
                return
            self._credit -= len(chunks)
            self._start(entry, Purpose.FILL, chunks, self._guess_claim(entry))

    def _next_to_load(self, entry: Entry | None, index: int, end: int) -> int:
        """The first chunk from `index` on that is neither ready nor in a load, or else `end`."""
        while index < end:
            if entry and (index := entry.next_unready(index, end)) == end:
                break
            if not (load := self.loads.at(index)):
                return index
            index = load.chunks.stop
        return end

    def _run_in(self, entry: Entry | None, chunks: range) -> range:
        """As many of these chunks, from the first on, as can come together."""
        first, stop = chunks.start, chunks.stop
        if self._cache.group:
            stop = min(stop, (first // STRIPE_CHUNKS + 1) * STRIPE_CHUNKS)
            if not self._peers_are_quick and self._is_remote(first):
                stop = min(stop, first + _FROM_A_BUSY_PEER)
        for index in range(first + 1, stop):
            if self.loads.at(index) or (entry and _kind(entry, index) != _kind(entry, first)):
                return range(first, index)
        return range(first, stop)

    def _may_start(self, index: int) -> bool:
        fetching = self.loads.fetching
        if not self._peers_are_quick and self._is_remote(index):
            if sum(len(load.chunks) for load in fetching) >= _FROM_A_BUSY_PEER:
                return False
        return len(fetching) < LOADS_A_FILE and self._allowance.memory.has_room(self.pump)

    def _start(
        self,
        entry: Entry | None,
        purpose: Purpose,
        chunks: range,
        claim: Claim,
        stream: Stream | None = None,
    ) -> Load:
        offset, size = chunks.start * CHUNK, (entry or self._file).attrs.size
        size = min(chunks.stop * CHUNK, size) - offset
        if purpose is not Purpose.ORDER:
            self._unread.expect(offset, size)
        return self.loads.start(entry, Load(purpose, offset, size, claim, stream))


def _kind(entry: Entry, index: int) -> int:
    """Whether a chunk must be fetched, hashed, or neither."""
    state = entry.states[index] if index < len(entry.states) else READY
    return min(state, READY) if state >= STORED else 0


def _has_paused(load: Load) -> bool:
    limit = _UNSTORED_IDLE_SECONDS if load.had_no_room else _STORED_IDLE_SECONDS
    return not load.stream or trio.current_time() - load.stream.read_at > limit
