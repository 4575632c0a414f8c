"""Hit rates with data twice the cache"""

import os
import time
from collections.abc import Iterator
from pathlib import Path

from bench.results import Figure, Result
from bench.stage import Stage, expect
from rig.datasets import shuffled, write_large_files
from rig.mounts import MIB, Mount

FILES = 64
# These epochs are far shorter than a job's, and opens within 2 s of each other count as one use.
PAUSE = 2.0


def _file_size(stage: Stage) -> int:
    return stage.pick(4 * MIB, MIB + MIB // 4)


def prepare(stage: Stage) -> None:
    write_large_files(stage.data / "old", FILES, _file_size(stage))
    write_large_files(stage.data / "new", FILES * 3 // 8, _file_size(stage))


def _epoch(stage: Stage, mount: Mount, names: list[Path], pause: float) -> float:
    """The percentage of the bytes that did not cross the link."""
    time.sleep(pause)
    stage.nas.reset()
    for name in names:
        with open(mount.path / name, "rb") as file:
            expect(file.read() == (stage.data / name).read_bytes(), file.name)
            # Through the same handle, since another open would count as another use.
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
    return 100 * (1 - stage.fetched() / (len(names) * _file_size(stage)))


def measure(stage: Stage) -> Iterator[Result]:
    old, new = stage.names("old"), stage.names("new")
    half = ("--cache-size", FILES * _file_size(stage) // 2)
    epochs = range(stage.pick(6, 3))
    pause = stage.pick(PAUSE, 0)
    stage.nas.set_link(0, 0)

    stage.say("epochs in order")
    with stage.cachefs(*half) as mount:
        rates = [_epoch(stage, mount, old, pause) for _ in epochs]
    yield Figure("in order, worst epoch from the third on", min(rates[2:]), "%", at_least=42)

    stage.say("shuffled epochs")
    with stage.cachefs(*half) as mount:
        rates = [
            _epoch(stage, mount, [old[n] for n in shuffled(FILES, seed)], pause) for seed in epochs
        ]
        yield Figure("shuffled, worst epoch from the third on", min(rates[2:]), "%", at_least=42)

        stage.say("a new dataset")
        rates = [_epoch(stage, mount, new, PAUSE if n else 0) for n in range(4)]
        yield Figure("a new dataset that fits, fourth pass", rates[-1], "%", at_least=90)

        _epoch(stage, mount, old, pause)
        rate = _epoch(stage, mount, new, pause)
        yield Figure("the same after one pass over other files", rate, "%", at_least=90)
    yield f"{FILES} files of {_file_size(stage) / MIB:g} MiB."
