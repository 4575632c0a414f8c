"""What all files in use share: the source, the cache, the budgets and the counters."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import TypeVar

import trio

from cachefs.cache.catalog import Catalog
from cachefs.cache.entry import Entry
from cachefs.cache.space import Space
from cachefs.model import CHUNK
from cachefs.storage.source import Source

T = TypeVar("T")

# Chunks in memory: those that background fills have in flight, and those read ahead for
# readers of files that have no room. Chunks that readers wait for are bounded by the source's lane.
MAX_FILLS = 12
MAX_SPILLED = 48


@dataclass
class Traffic:
    hits: int = 0
    hit_bytes: int = 0
    misses: int = 0
    miss_bytes: int = 0


@dataclass
class Context:
    source: Source
    catalog: Catalog
    space: Space
    nursery: trio.Nursery
    traffic: Traffic = field(default_factory=Traffic)
    fills: int = 0
    spilled: int = 0
    # Fills that wait for one of the MAX_FILLS, in order.
    starved: dict[Callable[[], None], None] = field(default_factory=dict)
    # When a job last had to wait for the source. `cachefs warm` holds back after that.
    last_miss: float = float("-inf")
    # Checking stored small files is mostly Python's work. More at once would only keep the job's
    # own requests waiting.
    batch_checks: trio.CapacityLimiter = field(default_factory=lambda: trio.CapacityLimiter(4))
    _disk: trio.CapacityLimiter = field(default_factory=lambda: trio.CapacityLimiter(16))

    def key(self, path: bytes) -> bytes:
        """What the ledger calls a path in the source."""
        root = self.source.tree.path
        return root.rstrip(b"/") + b"/" + path if path else root

    def count_read(self, size: int, waited: bool, was_fetched: bool = False) -> None:
        if waited:
            self.last_miss = trio.current_time()
        if waited or was_fetched:
            self.traffic.misses += 1
            self.traffic.miss_bytes += size
        else:
            self.traffic.hits += 1
            self.traffic.hit_bytes += size

    async def hash_chunk(self, entry: Entry, index: int) -> int:
        """The hash of what the cache file holds there."""
        span = entry.id, index * CHUNK, entry.length(index)
        return await self.on_disk(lambda: self.catalog.store.hash(*span))

    async def on_disk(self, call: Callable[[], T]) -> T:
        return await trio.to_thread.run_sync(call, limiter=self._disk)
