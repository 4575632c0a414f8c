"""First epochs over small files, on a fast NAS"""

import contextlib
import functools
import os
import shutil
from collections.abc import Iterator, Sequence
from pathlib import Path

import psutil

from bench.contenders import Contender, bare_server
from bench.epochs import LATENCY, READERS, cpu_seconds, fast_nas
from bench.results import Figure, Result
from bench.stage import Stage, finish_writeback, touch_free_memory
from bench.timing import Lap, read_files, timed_together
from rig.datasets import SmallFiles, shuffled
from rig.mounts import MIB, Mount
from rig.plain_user import NOBODY
from rig.slow import SlowSource

SIZE, HEAD = 100_000, 4096
THIRD = "a third fits"
CONTROLS = {
    "bare FUSE": "bare.c",
    "bare FUSE that stores": "bare_store.c",
    "bare FUSE that checks and stores": "bare_checked.c",
}


def _tree(stage: Stage, size: int = SIZE) -> SmallFiles:
    return SmallFiles(stage.pick(5000, 400), size, stage.pick(1000, 200))


def prepare(stage: Stage) -> None:
    for size in SIZE, 1, 0:
        _tree(stage, size).write(stage.data / str(size))


def _read(
    root: Path, tree: SmallFiles, numbers: Sequence[int], size: int = 0, reader: int = NOBODY
) -> Lap:
    paths = [f"{root}/{tree.name(number)}" for number in numbers]
    shares = [read_files(paths[start::READERS], size or tree.size) for start in range(READERS)]
    touch_free_memory(3 * len(paths) * tree.size + MIB)
    return Contender(root, reader=reader).run(lambda _: timed_together(shares))


def _nas(stage: Stage, tree: SmallFiles) -> SlowSource:
    """A new one for each run, whose client knows no name yet."""
    finish_writeback(stage.folder)
    return fast_nas(stage.data / str(tree.size), stage.folder / "fast")


@contextlib.contextmanager
def _mounted(stage: Stage, tree: SmallFiles, *flags: object) -> Iterator[tuple[SlowSource, Mount]]:
    with _nas(stage, tree) as nas, stage.cachefs(*flags, source=nas.path, plain=True) as mount:
        yield nas, mount


def _speeds(stage: Stage, cores: int) -> Iterator[Result]:
    tree, cpu = _tree(stage), {"cachefs": list[float](), THIRD: list[float]()}
    order, title = shuffled(tree.count), f"{READERS} readers, {cores} core{'s' * (cores > 1)}"

    def direct() -> Lap:
        with _nas(stage, tree) as nas:
            return _read(nas.path, tree, order)

    def cached(name: str) -> Lap:
        flags = ["--cache-size", tree.count * SIZE // 3] if name == THIRD else []
        with _mounted(stage, tree, *flags) as (_, mount):
            if name == THIRD:
                _read(mount.path, tree, shuffled(tree.count, 1))
            before = cpu_seconds(mount.pid)
            lap = _read(mount.path, tree, order)
            mount.status()  # which waits for the last files to be stored
            cpu[name].append((cpu_seconds(mount.pid) - before) / tree.count * 1e6)
            sample = range(0, tree.count, 20)
            Contender(mount.path).run(lambda root: stage.check_tree(root, tree, sample))
        return lap

    def through(server: str) -> Lap:
        with _nas(stage, tree) as nas:
            code = CONTROLS.get(server)
            with bare_server(stage, code, nas.path) if code else stage.rclone(nas.path) as path:
                assert path
                lap = _read(path, tree, order, reader=NOBODY if code else 0)
        for name in "bare-store", "rclone-cache":
            shutil.rmtree(stage.folder / name, ignore_errors=True)
        return lap

    contenders = {"source": direct} | {name: functools.partial(cached, name) for name in cpu}
    others = [*CONTROLS, "rclone"] if shutil.which("rclone") else [*CONTROLS]
    others = others if cores > 1 else []
    contenders |= {name: functools.partial(through, name) for name in others}
    yield (race := stage.race(title, "files/s", contenders, 7 if cores > 1 else 3))
    for name, spent in cpu.items():
        yield race.speed(name, "source", 0.6 if cores > 1 else None)
        yield Figure(
            f"{title}: {name}, the daemon's CPU", sorted(spent)[len(spent) // 2], "µs a file"
        )
    for name in others:
        yield race.speed(name, "source")


@contextlib.contextmanager
def _on_cores(count: int) -> Iterator[None]:
    """For this process and all that it starts."""
    before = psutil.Process().cpu_affinity()
    os.sched_setaffinity(0, before[:count])
    try:
        yield
    finally:
        os.sched_setaffinity(0, before)


def _empty_files(stage: Stage) -> Iterator[Result]:
    def first_epoch(size: int) -> Lap:
        tree = _tree(stage, size)
        with _mounted(stage, tree) as (_, mount):
            return _read(mount.path, tree, shuffled(tree.count))

    contenders = {"1 byte": lambda: first_epoch(1), "empty": lambda: first_epoch(0)}
    yield (race := stage.race("the smallest files", "files/s", contenders))
    yield race.time("empty", "1 byte", 1.1)


def _drawn(stage: Stage) -> Iterator[Result]:
    tree = _tree(stage)
    every, third = range(tree.count), ["--cache-size", tree.count * SIZE // 3]
    mixed = shuffled(tree.count)
    patterns: dict[str, tuple[Sequence[int], int, list[object], float]] = {
        "a shuffled epoch, of which a third fits": (mixed, SIZE, third, 1.2),
        "an epoch in order, of which a third fits": (every, SIZE, third, 1.2),
        "headers only": (mixed, HEAD, third, 1.2),
        "the first third of each folder": (
            [n for n in every if n % tree.per_folder < tree.per_folder // 3],
            *(SIZE, [], 1.5),
        ),
        "one rank of 8": (mixed[::8], SIZE, [], 1.5),
        "one rank of 2": (mixed[::2], SIZE, [], 1.5),
        "every tenth file": (every[::10], SIZE, [], 1.5),
        "20 files of each folder": ([n for n in every if n % tree.per_folder < 20], SIZE, [], 1.5),
    }
    for name, (numbers, size, flags, most) in patterns.items():
        stage.say(f"bytes for {name}")
        with _nas(stage, tree) as nas:
            _read(nas.path, tree, numbers, size)
            direct = nas.counters().read_bytes
        with _mounted(stage, tree, *flags) as (nas, mount):
            _read(mount.path, tree, numbers, size)
            mount.status()
            drawn = nas.counters().read_bytes
        yield Figure(f"drawn from the NAS: {name}", drawn / direct, "x bytes", at_most=most)


def measure(stage: Stage) -> Iterator[Result]:
    for cores in 2, 1:
        with _on_cores(cores):
            yield from _speeds(stage, cores)
    yield from _empty_files(stage)
    yield from _drawn(stage)
    tree = _tree(stage)
    yield (
        f"{tree.count:,} files of {SIZE // 1000} KB, {tree.per_folder:,} in a folder. A call takes "
        f"{LATENCY * 1000:g} ms, and the mount is a plain user's. Where a third fits, the second "
        "epoch is timed. The readers and the NAS run on the same cores."
    )
