"""Counts the reads that Python answers."""

from dataclasses import dataclass

import trio

from cachefs.model import NEVER


@dataclass
class Traffic:
    """Owns those counts."""

    hits: int = 0
    hit_bytes: int = 0
    misses: int = 0
    miss_bytes: int = 0
    roomless_reads: int = 0
    cached_opens: int = 0
    cached_open_bytes: int = 0
    cold_opens: int = 0
    cold_open_bytes: int = 0
    # When a job last had to wait for the source. `cachefs warm` holds back after that.
    last_wait: float = NEVER

    def note_wait(self) -> None:
        self.last_wait = trio.current_time()

    def count_roomless_reads(self, count: int) -> None:
        self.roomless_reads += count

    def count_cached_open(self, size: int) -> None:
        self.cached_opens += 1
        self.cached_open_bytes += size

    def count_cold_opens(self, count: int, size: int) -> None:
        self.cold_opens += count
        self.cold_open_bytes += size

    def count_read(self, size: int, waited: bool, was_fetched: bool = False) -> None:
        if waited:
            self.note_wait()
        if waited or was_fetched:
            self.misses += 1
            self.miss_bytes += size
        else:
            self.hits += 1
            self.hit_bytes += size
