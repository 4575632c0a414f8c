"""Cold reads over the link"""

import os
import statistics
from collections.abc import Iterator
from pathlib import Path

from bench.results import Figure, Result
from bench.stage import BANDWIDTH, MB, Stage, expect
from bench.timing import Lap, Work, timed, timed_together
from rig.datasets import random_bytes
from rig.mounts import MIB

NAME = "large.bin"


def prepare(stage: Stage) -> None:
    (stage.data / NAME).write_bytes(random_bytes(stage.pick(200, 50) * MB))


def _stream(path: Path, into: bytearray) -> Work:
    view = memoryview(into)
    with open(path, "rb", buffering=0) as file:
        for start in range(0, len(view), MIB):
            yield file.readinto(view[start : start + MIB]) / MB


def measure(stage: Stage) -> Iterator[Result]:
    original = (stage.data / NAME).read_bytes()

    def one_reader(root: Path) -> Lap:
        # Filled now, so that its page faults are not timed.
        copy = bytearray(b"\1") * len(original)
        lap = timed(_stream(root / NAME, copy))
        expect(copy == original, root / NAME)
        return lap

    def one_cold_reader() -> Lap:
        with stage.cachefs() as mount:
            return one_reader(mount.path)

    def copies_for_eight_readers() -> float:
        stage.say("8 readers of one file")
        with stage.cachefs() as mount:
            stage.nas.reset()
            timed_together([stage.compare(mount.path, NAME) for _ in range(8)])
            return stage.fetched() / len(original)

    def megabytes_for_a_look() -> float:
        stage.say("a look at the end")
        with stage.cachefs() as mount:
            stage.nas.reset()
            with open(mount / NAME, "rb", buffering=0) as file:
                file.seek(-4096, os.SEEK_END)
                expect(file.read() == original[-4096:], file.name)
            return stage.fetched() / MB

    contenders = {"source": lambda: one_reader(stage.nas.path), "cachefs": one_cold_reader}
    race = stage.race("one reader", "MB/s", contenders)
    yield race
    share = 100 * race.median("cachefs") * MB / BANDWIDTH
    yield Figure("one reader's share of the link", share, "%", at_least=90)
    runs = range(stage.pick(3, 1))
    copies = statistics.median(copies_for_eight_readers() for _ in runs)
    yield Figure("moved for 8 readers of one file", copies, "copies", at_most=1.02)
    moved = statistics.median(megabytes_for_a_look() for _ in runs)
    yield Figure("moved for a look at the last 4 KiB", moved, "MB", at_most=32)
    yield f"One file of {len(original) // MB} MB."
