"""First streams from a source that is no bottleneck"""

import contextlib
import functools
import os
import shutil
from collections.abc import Iterator
from pathlib import Path

import psutil

from bench.contenders import BARE, RCLONE, bare_server
from bench.results import Figure, Result
from bench.stage import MB, Stage, finish_writeback, touch_free_memory
from bench.timing import Lap, Work, timed
from rig.datasets import random_bytes
from rig.jobs import apart
from rig.mounts import MIB, Mount, drop_pages
from rig.plain_user import NOBODY, become

NAME, LOOP, OURS = "stream.bin", "read and store", "cachefs"
GIGABYTES = 10, 100


def _size(stage: Stage) -> int:
    return stage.pick(400, 100) * MIB


def prepare(stage: Stage) -> None:
    data = random_bytes(_size(stage))
    (stage.data / NAME).write_bytes(data)
    for gigabytes in GIGABYTES:
        (stage.data / f"{gigabytes}.bin").write_bytes(data)
        os.truncate(stage.data / f"{gigabytes}.bin", gigabytes * 1000 * MB)


def _stream(path: Path, size: int, copy: Path | None = None) -> Work:
    buffer = bytearray(MIB)
    with open(path, "rb", buffering=0) as file, contextlib.ExitStack() as stack:
        out = copy and stack.enter_context(open(copy, "wb", buffering=0))
        for _ in range(size // MIB):
            yield file.readinto(buffer) / MB
            if out:
                out.write(buffer)


@contextlib.contextmanager
def _on_processors(count: int) -> Iterator[None]:
    """What is started meanwhile keeps to them."""
    allowed = os.sched_getaffinity(0)
    os.sched_setaffinity(0, sorted(allowed)[:count])
    try:
        yield
    finally:
        os.sched_setaffinity(0, allowed)


class _Laps:
    """Each starts with the source's bytes in RAM, and with none in a cache."""

    def __init__(self, stage: Stage) -> None:
        self._stage, self._size = stage, _size(stage)
        self.cpu_ms: list[float] = []  # the daemon's, for each MiB

    def loop(self) -> Lap:
        self._ready(NAME)
        lap = timed(_stream(self._stage.data / NAME, self._size, self._stage.folder / "copy"))
        (self._stage.folder / "copy").unlink()
        return lap

    def bare(self, root: Path) -> Lap:
        drop_pages(root / NAME)
        self._ready(NAME)
        return timed(_stream(root / NAME, self._size))

    def rclone(self) -> Lap:
        shutil.rmtree(self._stage.folder / "rclone-cache", ignore_errors=True)
        with self._stage.rclone(self._stage.data) as root:
            assert root
            self._ready(NAME)
            return timed(_stream(root / NAME, self._size))

    def cachefs(self, mount: Mount, name: str = NAME) -> Lap:
        def read() -> Lap:
            become(NOBODY)
            return timed(_stream(mount / name, self._size))

        mount.run("flush", mount.path)
        apart(lambda: (become(NOBODY), drop_pages(mount / name)))
        self._ready(name)
        daemon = psutil.Process(mount.pid)
        before = sum(daemon.cpu_times()[:2])
        lap = apart(read)
        self.cpu_ms.append((sum(daemon.cpu_times()[:2]) - before) * 1000 * MIB / self._size)
        return lap

    def take_cpu_ms(self) -> float:
        spent, self.cpu_ms = sorted(self.cpu_ms), []
        return spent[len(spent) // 2]

    def check(self, mount: Mount) -> None:
        apart(lambda: (become(NOBODY), sum(self._stage.compare(mount.path, NAME))))

    def _ready(self, name: str) -> None:
        finish_writeback(self._stage.folder)
        sum(_stream(self._stage.data / name, self._size))
        touch_free_memory(3 * self._size)


def _beside_the_others(stage: Stage, laps: _Laps, root: Path, fits: bool) -> Iterator[Result]:
    room = 2 * _size(stage) if fits else _size(stage) // 8
    work = "a first stream" if fits else "a stream of eight times the cache"
    with stage.cachefs("--cache-size", room, source=stage.data, plain=True) as mount:
        contenders = {
            LOOP: laps.loop,
            OURS: functools.partial(laps.cachefs, mount),
            BARE: functools.partial(laps.bare, root),
        }
        if shutil.which("rclone"):
            contenders[RCLONE] = laps.rclone
        yield (race := stage.race(work, "MB/s", contenders, runs=5))
        laps.check(mount)
    yield race.speed(OURS, LOOP, 0.4 if fits else 0.5)
    yield from (race.speed(other, LOOP) for other in (BARE, RCLONE) if other in contenders)
    yield Figure(f"{work}: the daemon's CPU time", laps.take_cpu_ms(), "ms/MiB")


def _on_one_core_and_two(stage: Stage, laps: _Laps) -> Iterator[Result]:
    def lap(count: int, mount: Mount) -> Lap:
        with _on_processors(count):
            return laps.cachefs(mount)

    with contextlib.ExitStack() as stack:
        contenders = {}
        for label, count in ("one core", 1), ("two cores", 2):
            with _on_processors(count):
                mount = stack.enter_context(stage.cachefs(source=stage.data, plain=True))
            contenders[label] = functools.partial(lap, count, mount)
        yield (race := stage.race("a first stream", "MB/s", contenders, runs=5))
    yield race.speed("two cores", "one core", 1.3)
    laps.take_cpu_ms()


def _of_vast_files(stage: Stage, laps: _Laps) -> Iterator[Result]:
    """If a chunk costs the same in each, filling a file costs in proportion to its size."""
    with stage.cachefs(source=stage.data, plain=True) as mount:
        contenders = {
            f"{n} GB": functools.partial(laps.cachefs, mount, f"{n}.bin") for n in GIGABYTES
        }
        yield (race := stage.race("the first chunks of a sparse file", "MB/s", contenders, runs=5))
    yield race.time(*reversed(contenders), at_most=1.15)


def measure(stage: Stage) -> Iterator[Result]:
    laps = _Laps(stage)
    with bare_server(stage, "bare.c", stage.data) as root:
        for fits in True, False:
            yield from _beside_the_others(stage, laps, root, fits)
    yield from _on_one_core_and_two(stage, laps)
    yield from _of_vast_files(stage, laps)
    yield (
        f"{_size(stage) // MIB} MiB from a local folder in RAM, in reads of 1 MiB, through a plain "
        "user's mount. The bare mirror stores nothing. rclone has no limit on an open file."
    )
