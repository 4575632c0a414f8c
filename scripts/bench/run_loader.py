"""A DataLoader over small images inside a plain user's `cachefs run`, and that command's start"""

import functools
import itertools
import os
import statistics
import subprocess
import time
from collections.abc import Iterator

from bench import images, in_a_job
from bench.in_a_job import COPY, RCLONE, RUN
from bench.results import Figure, Result
from bench.stage import Stage
from bench.timing import Lap
from rig.datasets import SmallFiles


def _count(stage: Stage) -> int:
    return stage.pick(100_000, 500)


def prepare(stage: Stage) -> None:
    images.write(stage.data / "images", SmallFiles(_count(stage), 0, 500))


def _epochs(stage: Stage) -> Iterator[Result]:
    count = _count(stage)
    with in_a_job.lined_up(stage) as readers:
        seeds = {label: itertools.count() for label in readers}

        def lap(label: str) -> Lap:
            share, seed = (50, 0) if label == RCLONE else (10, next(seeds[label]))
            return readers[label].lap(f"images({count}, {count // share}, {seed})")

        stage.say("caching images")
        readers[RUN].job.warm(stage.data / "images")
        if RCLONE in readers:
            lap(RCLONE)
        os.sync()
        turns = {label: functools.partial(lap, label) for label in readers}
        found = stage.race("a DataLoader over small images", "images/s", turns, 5)
    yield found
    for label in list(readers)[1:]:
        yield found.speed(label, COPY, 0.85 if label == RUN else None)
    yield f"Each run is another tenth of {count:,} images. rclone always reads the same fiftieth."


def _start(stage: Stage) -> Iterator[Result]:
    options = dict(stage.as_plain_user)
    python = options.pop("python")
    for name, cached in ("empty", "nothing"), ("home", "all that"):
        home, times = stage.folder / name, []
        home.mkdir(exist_ok=True)
        os.chown(home, options["user"], options["group"])
        places = "--cache-dir", home / "cache", "--log-file", home / "log", "--quiet"
        command = python, "-m", "cachefs", "run", stage.data, *places, "--", "true"
        for _ in range(stage.pick(5, 1)):
            began = time.monotonic()
            subprocess.run(command, check=True, **options)
            times.append(time.monotonic() - began)
        yield Figure(
            f"`cachefs run SOURCE -- true`, {cached} cached", statistics.median(times), "s"
        )


def measure(stage: Stage) -> Iterator[Result]:
    yield from _epochs(stage)
    yield from _start(stage)
