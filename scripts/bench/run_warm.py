"""Warm reads inside a plain user's `cachefs run`, beside a local copy and rclone"""

import functools
import os
import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from typing import NamedTuple

from bench import in_a_job
from bench.in_a_job import COPY, RUN, Reader, race
from bench.job_work import LARGE
from bench.results import Result
from bench.stage import Stage, expect
from bench.timing import Lap
from rig.datasets import HDF5, LMDB, SmallFiles, random_bytes, records
from rig.mounts import MIB, drop_pages

SAMPLE = 16_384


class Sizes:
    def __init__(self, stage: Stage):
        self.large = stage.pick(512, 32) * MIB
        self.small = SmallFiles(stage.pick(2000, 100), 100_000)
        self.samples = stage.pick(8192, 512)
        self.small_names = [f"small/{self.small.name(n)}" for n in range(self.small.count)]


class Row(NamedTuple):
    work: str
    unit: str
    call: str
    files: list[str]
    floor: float
    is_in_ram: bool = False


def _rows(sizes: Sizes) -> list[Row]:
    small, count = sizes.small_names, sizes.small.count
    return [
        Row("a stream, from disk", "MB/s", "stream()", [LARGE], 0.9),
        Row("4 KiB random reads, from disk", "reads/s", "random_reads()", [LARGE], 0.9),
        Row("a mapped file, from disk", "MB/s", "mapped()", [LARGE], 0.9),
        Row("100 KB files, from disk", "files/s", f"small_files({count}, 1, 1, 0.5)", small, 0.85),
        Row("a stream, in RAM", "MB/s", "stream(2)", [LARGE], 0.9, True),
        Row(
            "100 KB files, in RAM", "files/s", f"small_files({count}, 1, 2, 0.5)", small, 0.7, True
        ),
        *(
            Row(
                f"{title} epoch, in RAM",
                "records/s",
                f"epoch({name!r}, {sizes.samples})",
                list(kind.large_files),
                0.9,
                True,
            )
            for title, name, kind in (("h5py", "HDF5", HDF5), ("LMDB", "LMDB", LMDB))
        ),
    ]


def prepare(stage: Stage) -> None:
    sizes = Sizes(stage)
    with open(stage.data / LARGE, "wb") as file:
        file.writelines(random_bytes(MIB, seed) for seed in range(sizes.large // MIB))
    sizes.small.write(stage.data / "small")
    for kind in HDF5, LMDB:
        kind.write(stage.data / kind.name, records(sizes.samples, SAMPLE))


def _drop(cache_files: dict[int, list[os.PathLike[str]]], names: list[str], reader: Reader) -> None:
    reader.lap(f"drop_pages({names})")
    drop_pages(*cache_files[id(reader)])


def _in_the_next_job(stage: Stage, row: Row) -> Iterator[Result]:
    """A new mount hashes each cache file before it trusts it."""

    def first_pass(start: Callable[[], AbstractContextManager[Reader]]) -> Lap:
        with start() as reader:
            _drop({id(reader): reader.cache_files()}, row.files, reader)
            return reader.lap(row.call)

    starts = {
        COPY: functools.partial(in_a_job.uncached, stage, stage.data),
        RUN: functools.partial(in_a_job.cached, stage, stage.data, "home"),
    }
    turns = {label: functools.partial(first_pass, start) for label, start in starts.items()}
    yield (found := stage.race(f"{row.work}, first in the next job", row.unit, turns))
    yield found.speed(RUN, COPY)


def measure(stage: Stage) -> Iterator[Result]:
    rows = _rows(sizes := Sizes(stage))
    names = list(dict.fromkeys(name for row in rows for name in row.files))
    with in_a_job.lined_up(stage) as readers:
        stage.say("checking bytes")
        for name in {name.partition("/")[0] for name in names}:
            readers[RUN].job.warm(stage.data / name)
        sums = {reader.lap(f"checksum({names})").amount for reader in readers.values()}
        expect(len(sums) == 1, "one of the caches")
        os.sync()
        time.sleep(1)  # for the last files to be offered
        files = {id(reader): reader.cache_files() for reader in readers.values()}
        for row in rows:
            if row.is_in_ram:
                for reader in readers.values():
                    reader.lap(row.call)
                found = race(stage, row.work, row.unit, readers, row.call)
            else:
                before = functools.partial(_drop, files, row.files)
                found = race(stage, row.work, row.unit, readers, row.call, before)
            yield found
            for label in list(readers)[1:]:
                yield found.speed(label, COPY, row.floor if label == RUN else None)
    for row in rows[0], rows[3]:
        yield from _in_the_next_job(stage, row)
    yield (
        f"A source with no delay: a file of {sizes.large // MIB} MiB, {sizes.small.count:,} small "
        f"files, and {sizes.samples:,} records of {SAMPLE // 1024} KiB."
    )
