"""Clocks for work that is written as a generator, which yields each amount that it gets done."""

import math
import multiprocessing
import os
import time
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from multiprocessing.synchronize import Barrier

Work = Iterator[float]


@dataclass(frozen=True)
class Lap:
    amount: float
    start: float
    end: float
    sampled: bool = False

    @property
    def seconds(self) -> float:
        return self.end - self.start

    @property
    def rate(self) -> float:
        return self.amount / self.seconds


def timed(work: Work, limit: float = math.inf) -> Lap:
    """Run the work to its end, or take its first `limit` seconds as a sample."""
    clock = time.monotonic
    amount, start = 0.0, clock()
    deadline = start + limit
    for done in work:
        amount += done
        if clock() > deadline:
            return Lap(amount, start, clock(), sampled=True)
    return Lap(amount, start, clock())


_inherited: tuple[Sequence[Work], Barrier]


def _run_share(number: int, limit: float) -> Lap:
    shares, barrier = _inherited
    barrier.wait()
    return timed(shares[number], limit)


def timed_together(shares: Sequence[Work], limit: float = math.inf) -> Lap:
    """Run each share in a process of its own. The clock starts once all have been forked."""
    # Generators cannot be pickled, so the workers get them by fork.
    global _inherited
    context = multiprocessing.get_context("fork")
    _inherited = shares, context.Barrier(len(shares))
    with context.Pool(len(shares)) as pool:
        laps = pool.starmap(_run_share, [(n, limit) for n in range(len(shares))], chunksize=1)
    return Lap(
        sum(lap.amount for lap in laps),
        min(lap.start for lap in laps),
        max(lap.end for lap in laps),
        any(lap.sampled for lap in laps),
    )


def read_files(paths: Iterable[str], size: int) -> Work:
    """Open, read and close each file, with as little Python as can be."""
    buffers = [bytearray(size)]
    for path in paths:
        fd = os.open(path, os.O_RDONLY)
        got = os.readv(fd, buffers)
        os.close(fd)
        if got != size:
            raise AssertionError(f"read {got} of {size} bytes of {path}")
        yield 1
