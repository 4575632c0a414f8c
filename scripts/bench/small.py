"""Shuffled epochs over small files"""

import functools
import math
from collections.abc import Iterator
from pathlib import Path

from bench.results import Result
from bench.stage import Stage, finish_writeback
from bench.timing import Lap, read_files, timed, timed_together
from rig.datasets import SmallFiles, shuffled

READERS = 8


def _tree(stage: Stage) -> SmallFiles:
    return SmallFiles(stage.pick(100_000, 1000), 4096, stage.pick(1000, 250))


def prepare(stage: Stage) -> None:
    _tree(stage).write(stage.data)


def measure(stage: Stage) -> Iterator[Result]:
    tree = _tree(stage)
    order = shuffled(tree.count)

    def paths(root: Path) -> list[str]:
        return [f"{root}/{tree.name(number)}" for number in order]

    def together(root: Path, limit: float = math.inf) -> Lap:
        every = paths(root)
        shares = [read_files(every[start::READERS], tree.size) for start in range(READERS)]
        return timed_together(shares, limit)

    def cold() -> Lap:
        with stage.cachefs() as mount:
            lap = together(mount.path)
            stage.check_tree(mount.path, tree, order[: min(int(lap.amount), 1000)])
        return lap

    def alone(root: Path) -> Lap:
        # Longer than the default TTL, so that names expire during the run.
        return timed(read_files(paths(root), tree.size), 8)

    contenders = {"source": lambda: together(stage.nas.path, stage.pick(10, 1)), "cachefs": cold}
    race = stage.race(f"cold, {READERS} readers", "files/s", contenders, runs=2)
    yield race
    yield race.speed("cachefs", "source", 1)

    cache = stage.folder / "cache"
    for label, flags, floor in ("default TTL", (), None), ("--ttl inf", ("--ttl", "inf"), 0.25):
        with stage.cachefs(*flags, cache=cache) as mount:
            stage.check_tree(mount.path, tree, range(tree.count))
            finish_writeback(stage.folder)
            roots = {"disk": stage.data, "cachefs": mount.path}
            laps = {name: functools.partial(alone, root) for name, root in roots.items()}
            race = stage.race(f"warm, {label}", "files/s", laps, runs=5)
        yield race
        yield race.speed("cachefs", "disk", floor)
    yield f"{tree.count:,} files of {tree.size // 1024} KiB, {tree.per_folder:,} in a folder."
