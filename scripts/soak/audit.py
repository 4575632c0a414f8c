"""What the daemon itself must not do: pass its limit, leak space, or grow."""

import shutil
import threading
import time
from pathlib import Path
from typing import NamedTuple

import psutil

from rig.mounts import MIB, Mount, count_descriptors, descriptors_under, disk_usage, wait_until
from soak.board import Board, require

CACHE_SIZE = 24 * MIB
# The daemon needs a moment to find what a fault did to its folder.
_DISK_GRACE = 3.0


class Footprint(NamedTuple):
    descriptors: int
    threads: int
    memory: int

    @classmethod
    def of(cls, pid: int) -> "Footprint":
        daemon = psutil.Process(pid)
        return cls(count_descriptors(pid), daemon.num_threads(), daemon.memory_info().rss)

    def __str__(self) -> str:
        return f"{self.descriptors} descriptors, {self.threads} threads, {self.memory // MIB} MiB"


ALLOWED_GROWTH = Footprint(descriptors=4, threads=12, memory=16 * MIB)


def holds_files_under(pid: int, folder: Path) -> bool:
    return any(descriptors_under(pid, folder))


def footprint_at_rest(pid: int, source: Path) -> Footprint:
    """The daemon keeps a closed file open on the source for a moment, in case it is reopened."""
    wait_until(lambda: not holds_files_under(pid, source), "the daemon to close its source files")
    return Footprint.of(pid)


def await_idle_threads(pid: int, early: list[Footprint]) -> None:
    """A pool keeps its threads for ten seconds, which can be all of a short run. A leak stays."""
    most = max(sample.threads for sample in early) + ALLOWED_GROWTH.threads
    wait_until(lambda: Footprint.of(pid).threads <= most, f"its threads to be at most {most}")


def judge_growth(samples: list[Footprint]) -> None:
    """Pools and heaps swell and shrink, so growth is a late low that is above every early high."""
    third = len(samples) // 3
    for index, what in enumerate(Footprint._fields):
        values = [sample[index] for sample in samples]
        growth = min(values[-third:]) - max(values[:third])
        require(growth <= ALLOWED_GROWTH[index], f"growth in {what}: {values}")


def space_taken(mount: Mount) -> int:
    """The cache has its disk to itself, and this also sees files that are deleted but held open."""
    return shutil.disk_usage(mount.cache.parent).used


def audit_space(mount: Mount) -> None:
    """With no job running, a flush must give back all but the ledger."""

    def empty() -> bool:
        mount.run("flush", mount.path)
        return not any(mount.cache_files())

    wait_until(empty, "a flush to leave no cache file behind")
    status = mount.status()
    require(status["cached_bytes"] == status["pinned_bytes"] == 0, f"after a flush: {status}")
    unknown = space_taken(mount) - status["used_bytes"]
    require(unknown <= MIB // 2, f"{unknown} bytes of the cache disk have leaked")


class LimitWatch(threading.Thread):
    """Keeps the most space that the cache has been seen to take."""

    def __init__(self, board: Board, mount: Mount):
        super().__init__(daemon=True)
        self.board, self.mount = board, mount
        self.peak, self.at_peak = 0, ""

    def run(self) -> None:
        while not self.board.stopping.value:
            horizon = time.monotonic() - _DISK_GRACE
            taken = space_taken(self.mount)
            if taken > self.peak and not self.board.disk_fault.since(horizon):
                named = disk_usage(self.mount.cache)
                self.peak, self.at_peak = taken, f"at {time.strftime('%X')}, {named} with a name"
            time.sleep(0.02)

    def check(self) -> None:
        problem = f"the cache took {self.peak} of {CACHE_SIZE} bytes ({self.at_peak})"
        require(self.peak <= 1.05 * CACHE_SIZE, problem)
