"""The command `cachefs warm`"""

import subprocess
import tempfile
import time
from collections.abc import Iterator

from bench.results import Figure, Result
from bench.stage import BANDWIDTH, MB, Stage
from bench.timing import Lap
from rig.datasets import SmallFiles, write_large_files

LARGE_FILES = 4


def _sizes(stage: Stage) -> tuple[int, SmallFiles]:
    small = SmallFiles(stage.pick(10_000, 1000), 4096, stage.pick(500, 50))
    return stage.pick(200, 20) * MB, small


def prepare(stage: Stage) -> None:
    large_size, small = _sizes(stage)
    write_large_files(stage.data / "large", LARGE_FILES, large_size)
    small.write(stage.data / "small")


def measure(stage: Stage) -> Iterator[Result]:
    large_size, small = _sizes(stage)

    def warm(folder: str, amount: float) -> Lap:
        with stage.cachefs() as mount:
            start = time.monotonic()
            mount.run("warm", mount / folder, timeout=600)
            lap = Lap(amount, start, time.monotonic())
            stage.nas.reset()
            stage.check(mount.path, stage.names(folder))
            if missing := stage.fetched():
                raise AssertionError(f"cachefs warm left {missing} bytes of {folder} unfetched")
        return lap

    def copy_one_folder() -> Lap:
        with tempfile.TemporaryDirectory(dir=stage.folder) as copy:
            start = time.monotonic()
            subprocess.run(["cp", "-r", stage.nas.path / "small/0000", copy], check=True)
            return Lap(small.per_folder, start, time.monotonic(), sampled=True)

    large = {"cachefs warm": lambda: warm("large", LARGE_FILES * large_size / MB)}
    race = stage.race(f"{LARGE_FILES} files of {large_size // MB} MB", "MB/s", large, runs=2)
    yield race
    share = 100 * race.median("cachefs warm") * MB / BANDWIDTH
    yield Figure("large files: share of the link", share, "%", at_least=90)

    contenders = {"cachefs warm": lambda: warm("small", small.count), "cp -r": copy_one_folder}
    race = stage.race(f"{small.count:,} files of {small.size // 1024} KiB", "files/s", contenders)
    yield race
    yield race.speed("cachefs warm", "cp -r", 10)
