"""Writing a checkpoint over the link"""

import os
from collections.abc import Iterator
from pathlib import Path

from bench.results import Result
from bench.stage import MB, Stage, expect
from bench.timing import Lap, Work, timed
from rig.datasets import random_bytes

NAME = "checkpoint.pt"
TENSOR = 20 * MB


def prepare(stage: Stage) -> None:
    """The source starts empty."""


def _save(path: Path, state: bytes) -> Work:
    view = memoryview(state)
    with open(path, "wb") as file:
        for start in range(0, len(view), TENSOR):
            yield file.write(view[start : start + TENSOR]) / MB
        file.flush()
        os.fsync(file.fileno())


def measure(stage: Stage) -> Iterator[Result]:
    state = random_bytes(stage.pick(1000, 40) * MB)

    def save(root: Path) -> Lap:
        lap = timed(_save(root / NAME, state))
        expect((stage.data / NAME).read_bytes() == state, root / NAME)
        (root / NAME).unlink()
        return lap

    with stage.cachefs() as mount:
        contenders = {"source": lambda: save(stage.nas.path), "cachefs": lambda: save(mount.path)}
        race = stage.race(f"write {len(state) // MB:,} MB", "MB/s", contenders, runs=2)
    yield race
    yield race.speed("cachefs", "source", 0.8)
