"""One run: rounds of a storm of kills, then a stretch in which one daemon lives on."""

import contextlib
import math
import subprocess
import time
from collections import Counter
from collections.abc import Iterator
from pathlib import Path

from rig.mounts import Mount, wait_until
from rig.slow import SlowSource
from soak.audit import (
    CACHE_SIZE,
    LimitWatch,
    audit_space,
    await_idle_threads,
    footprint_at_rest,
    judge_growth,
)
from soak.board import HANG_SECONDS, TTL, Board, require
from soak.content import populate
from soak.faults import Faults
from soak.jobs import Holder, Job, Reader, Writer

_LONGEST_ROUND = 600
_STORM_SHARE = 0.6
_SECONDS_PER_KILL = 8
_KILLS_TO_A_DEAD_MOUNT = 4
_SECONDS_PER_SAMPLE = 20
# Memory swings by some 15 MiB from one sample to the next, so one sample a third shows no trend.
_FEWEST_SAMPLES = 6


def plan(seconds: float) -> tuple[int, int]:
    """How many rounds a run has, and how many kills each of them."""
    rounds = math.ceil(seconds / _LONGEST_ROUND)
    return rounds, math.ceil(seconds / rounds / _SECONDS_PER_KILL)


class Run:
    def __init__(self, folder: Path, seed: int, fast_path: bool):
        self.board = Board()
        self.nas = SlowSource(folder / "backing", folder / "nas", latency=0.0005, bandwidth=100e6)
        flags = ["--cache-size", CACHE_SIZE, "--ttl", TTL]
        flags += [] if fast_path else ["--no-fast-path"]
        self.mount = Mount(self.nas.path, folder / "mount", folder / "disk/cache", *flags)
        self.mount.log = folder / "cachefs.log"
        self.faults = Faults(seed, self.board, self.mount, self.nas)
        self.limit = LimitWatch(self.board, self.mount)
        shared = (seed, self.board, self.mount.path, self.nas.backing)
        self.writers = [Writer(f"writer{number}", *shared) for number in range(2)]
        self.jobs: list[Job] = [Reader(f"reader{number}", *shared) for number in range(3)]
        self.jobs += [*self.writers, *(Holder(f"holder{number}", *shared) for number in range(2))]

    @property
    def counts(self) -> Counter[str]:
        return sum((job.counts for job in self.jobs), self.faults.counts)

    def go(self, seconds: float, share: float = 1) -> None:
        """Take a share of a stress run's time, and make all of that run's kills in it."""
        rounds, kills = plan(seconds)
        seconds *= share
        with self._running():
            started = time.monotonic()
            for number in range(1, rounds + 1):
                self._storm(seconds / rounds * _STORM_SHARE, kills)
                print(f"round {number} of {rounds}: {kills} kills, no wrong byte", flush=True)
                self._stretch(started + number * seconds / rounds - time.monotonic())
            self._finish()

    def _storm(self, seconds: float, kills: int) -> None:
        started = time.monotonic()
        for number in range(1, kills + 1):
            self._work(until=started + seconds * number / kills - 1)
            time.sleep(self.faults.random.uniform(0.1, 0.6))
            self._check()
            self.faults.replace_daemon()
            if number % _KILLS_TO_A_DEAD_MOUNT == 1:
                time.sleep(self.faults.random.uniform(0.1, 0.6))
                self.faults.kill()

    def _stretch(self, seconds: float) -> None:
        started = time.monotonic()
        count = max(_FEWEST_SAMPLES, round(seconds / _SECONDS_PER_SAMPLE))
        samples = []
        for number in range(1, count + 1):
            self._work(until=started + seconds * number / count)
            with self._paused():
                pid = self.mount.status()["pid"]
                if number == count:
                    await_idle_threads(pid, samples[: count // 3])
                samples.append(footprint_at_rest(pid, self.nas.path))
                # The first audit finds what the kills leaked, the last what this daemon did.
                if number in (1, count):
                    audit_space(self.mount)
                    self.faults.counts["space audits"] += 1
        judge_growth(samples)
        lived = time.monotonic() - started
        print(f"  then {lived:.0f} s with none: from {samples[0]} to {samples[-1]}", flush=True)

    def _work(self, until: float) -> None:
        while True:
            self.faults.change_outside()
            time.sleep(self.faults.random.uniform(0.1, 0.7))
            self._check()
            self.faults.disturb()
            if time.monotonic() >= until:
                return

    def _check(self) -> None:
        for job in self.jobs:
            job.check()
        self.limit.check()

    def _finish(self) -> None:
        self.board.stopping.value = True
        for job in self.jobs:
            job.process.join(HANG_SECONDS + 1)
        self._check()
        self.mount.stop()
        crashed = any("Traceback" in line for line in self.mount.warnings())
        require(not crashed, "the daemon logged a traceback")

    @contextlib.contextmanager
    def _paused(self) -> Iterator[None]:
        def idle() -> bool:
            self._check()
            return not any(job.busy for job in self.jobs)

        with self.board.pause.happening():
            wait_until(idle, "the jobs to pause", HANG_SECONDS + 1)
            wait_until(lambda: not self.mount.status()["open_handles"], "all handles to close")
            yield

    @contextlib.contextmanager
    def _running(self) -> Iterator[None]:
        populate(self.nas.backing)
        for writer in self.writers:
            (self.nas.backing / writer.output).touch()
        disk = self.mount.cache.parent
        disk.mkdir()
        with contextlib.ExitStack() as stack:
            size = f"size={3 * CACHE_SIZE}"
            subprocess.run(["mount", "-t", "tmpfs", "-o", size, "tmpfs", disk], check=True)
            stack.callback(subprocess.check_call, ["umount", "--lazy", str(disk)])
            # The jobs are forked first, so that they share no pipe with the source's server.
            with self.board.pause.happening():
                for job in self.jobs:
                    job.process.start()
                    stack.callback(job.process.kill)
                stack.callback(self.mount.destroy)
                stack.enter_context(self.nas)
                self.mount.start()
            self.limit.start()
            stack.callback(self.limit.join)
            stack.callback(setattr, self.board.stopping, "value", True)
            yield
