"""Telling the readers of a file that go in order from those that jump about."""

import trio

# The kernel's reads ahead can overtake each other by this much.
OVERTAKING_BYTES = 256 << 10
_MOST_STREAMS = 16
_LEAST_DENSITY = 0.9


class Stream:
    """Owns how far one reader has come. Every read starts one, unless it continues another."""

    def __init__(self, start: int) -> None:
        self.start = self.end = start
        self.is_over = False
        self.read_at = trio.current_time()
        self._bytes = 0

    @property
    def length(self) -> int:
        """0 for one that skips so much that fetching its gaps would cost more than they save."""
        span = self.end - self.start
        return span if self._bytes + OVERTAKING_BYTES >= _LEAST_DENSITY * span else 0

    def extend(self, offset: int, size: int) -> None:
        self.start, self.end = min(self.start, offset), max(self.end, offset + size)
        self._bytes += size
        self.read_at = trio.current_time()

    def finish(self) -> None:
        self.is_over = True


class Streams:
    """Owns the latest streams of one file."""

    def __init__(self) -> None:
        self.all: list[Stream] = []  # the one that was read last is at the end

    def note_read(self, offset: int, size: int) -> Stream:
        near = (each for each in reversed(self.all) if abs(each.end - offset) <= OVERTAKING_BYTES)
        if stream := next(near, None):
            self.all.remove(stream)
        elif len(self.all) == _MOST_STREAMS:
            self.forget(self.all[0])
        self.all.append(stream := stream or Stream(offset))
        stream.extend(offset, size)
        return stream

    def forget(self, stream: Stream) -> None:
        if not stream.is_over:
            self.all.remove(stream)
            stream.finish()

    def clear(self) -> None:
        while self.all:
            self.forget(self.all[-1])
