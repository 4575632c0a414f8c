"""Telling the readers of a file that go in order from those that jump about."""

import operator

import trio

# A stream goes on past a gap of this size, since the kernel's reads overtake each other.
OVERTAKING_BYTES = 256 << 10
# The kernel sends all the READs of one long call at once, and we hear of them in any order.
IN_FLIGHT_BYTES = 2 << 20
_MOST_STREAMS = 16
_LEAST_DENSITY = 0.9
_START = operator.attrgetter("start")


class Stream:
    """Owns how far one reader has come. Every read starts one, unless it continues another."""

    def __init__(self, start: int, born: int, others: "list[Stream]") -> None:
        """`born` counts the file's bytes that were read before it."""
        self.start = self.end = self._end_before = start
        self._born = born
        # Those whose own early read this may be.
        self._leaders = {each._born for each in others if start - each.end <= IN_FLIGHT_BYTES}
        self.is_over = False
        self.read_at = trio.current_time()
        self._bytes = 0

    @property
    def length(self) -> int:
        """0 for one that skips so much that fetching its gaps would cost more than they save."""
        span = self.end - self.start
        return span if self._bytes + OVERTAKING_BYTES >= _LEAST_DENSITY * span else 0

    def is_near(self, offset: int) -> bool:
        least = max(self.start - OVERTAKING_BYTES, self.end - IN_FLIGHT_BYTES)
        return least <= offset <= self.end + OVERTAKING_BYTES

    def has_caught_up_with(self, other: "Stream") -> bool:
        """Whether that one is only some of our own reads, which came early."""
        is_short = other.end - other.start <= IN_FLIGHT_BYTES
        was_close = self._born in other._leaders or 0 <= self._born - other._born <= IN_FLIGHT_BYTES
        return is_short and was_close and other.start >= self.start and self.is_near(other.start)

    def has_just_covered(self, start: int, end: int) -> bool:
        return self.start <= start and self._end_before < end <= self.end

    def extend(self, offset: int, size: int) -> None:
        self._end_before = self.end
        self.start, self.end = min(self.start, offset), max(self.end, offset + size)
        self._bytes += size
        self.read_at = trio.current_time()

    def take_in(self, other: "Stream") -> None:
        self.end = max(self.end, other.end)
        self._bytes += other._bytes

    def finish(self) -> None:
        self.is_over = True


class Streams:
    """Owns the latest streams of one file."""

    def __init__(self) -> None:
        self.all: list[Stream] = []  # the one that was read last is at the end
        self._bytes = 0

    def note_read(self, offset: int, size: int) -> Stream:
        near = [each for each in reversed(self.all) if each.is_near(offset)]
        if stream := min(near, key=_START, default=None):
            self.all.remove(stream)
        elif len(self.all) == _MOST_STREAMS:
            self.forget(self.all[0])
        (stream := stream or Stream(offset, self._bytes, self.all)).extend(offset, size)
        self._bytes += size
        for other in sorted(self.all, key=_START):
            if stream.has_caught_up_with(other):
                stream.take_in(other)
                self.forget(other)
        self.all.append(stream)
        return stream

    def forget(self, stream: Stream) -> None:
        if not stream.is_over:
            self.all.remove(stream)
            stream.finish()

    def clear(self) -> None:
        while self.all:
            self.forget(self.all[-1])
