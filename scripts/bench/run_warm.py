"""Warm reads inside a plain user's `cachefs run`, beside a local copy and rclone"""

import contextlib
import functools
import itertools
import os
import subprocess
import time
from collections.abc import Iterator
from typing import NamedTuple

from bench import images, in_a_job
from bench.in_a_job import COPY, FLAGS, NAMESPACE, RCLONE, RUN, Reader, race
from bench.job_work import LARGE
from bench.results import Figure, Result
from bench.stage import Stage, expect
from rig.datasets import HDF5, LMDB, SmallFiles, random_bytes, records
from rig.mounts import MIB, drop_pages

SAMPLE = 16_384


class Sizes:
    def __init__(self, stage: Stage):
        self.large = stage.pick(512, 32) * MIB
        self.small = SmallFiles(stage.pick(2000, 100), 100_000)
        self.samples = stage.pick(8192, 512)
        self.images = SmallFiles(stage.pick(100_000, 500), 0, 500)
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
        Row("100 KB files, from disk", "files/s", f"small_files({count})", small, 0.85),
        Row("a stream, in RAM", "MB/s", "stream(2)", [LARGE], 0.9, True),
        Row("100 KB files, in RAM", "files/s", f"small_files({count}, 1, 2)", small, 0.7, True),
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
    images.write(stage.data / "images", sizes.images)


@contextlib.contextmanager
def _lined_up(stage: Stage, labels: tuple[str, ...]) -> Iterator[dict[str, Reader]]:
    """The source is a plain folder, which is the local copy too."""
    with contextlib.ExitStack() as stack:
        readers = {COPY: stack.enter_context(in_a_job.uncached(stage, stage.data))}
        for label in labels:
            if label != RCLONE:
                job = in_a_job.cached(stage, stage.data, "home", *FLAGS[label])
                readers[label] = stack.enter_context(job)
            elif path := stack.enter_context(stage.rclone()):
                stack.enter_context(stage.fast_link())
                readers[label] = stack.enter_context(
                    in_a_job.uncached(stage, path, user=0, group=0)
                )
                readers[label].cache = stage.folder / "rclone-cache"
        yield readers


def _drop(cache_files: dict[int, list[os.PathLike[str]]], names: list[str], reader: Reader) -> None:
    reader.lap(f"drop_pages({names})")
    drop_pages(*cache_files[id(reader)])


def reads(stage: Stage, labels: tuple[str, ...] = (RUN, NAMESPACE, RCLONE)) -> Iterator[Result]:
    rows = _rows(Sizes(stage))
    names = list(dict.fromkeys(name for row in rows for name in row.files))
    with _lined_up(stage, labels) as readers:
        stage.say("checking bytes")
        for name in {name.partition("/")[0] for name in names} if RUN in readers else ():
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
            for label in readers.keys() - {COPY}:
                yield found.speed(label, COPY, row.floor if label == RUN else None)


def loader(stage: Stage, labels: tuple[str, ...] = (RUN, NAMESPACE)) -> Iterator[Result]:
    count = Sizes(stage).images.count
    with _lined_up(stage, labels) as readers:
        stage.say("caching images")
        readers[labels[0]].job.warm(stage.data / "images")
        os.sync()
        # Each run is a tenth of an epoch, in another order.
        seeds = {label: itertools.count() for label in readers}

        def lap(label: str) -> object:
            return readers[label].lap(f"images({count}, {count // 10}, {next(seeds[label])})")

        turns = {label: functools.partial(lap, label) for label in readers}
        found = stage.race("a DataLoader over small images", "images/s", turns, 5)
    yield found
    for label in labels:
        yield found.speed(label, COPY, 0.85 if label == RUN else None)


def start(stage: Stage) -> Iterator[Result]:
    options, home = dict(stage.as_plain_user), stage.folder / "home"
    places = "--cache-dir", home / "cache", "--log-file", home / "log", "--quiet"
    command = options.pop("python"), "-m", "cachefs", "run", stage.data, *places, "--", "true"
    times = []
    for _ in range(stage.pick(5, 1)):
        began = time.monotonic()
        subprocess.run(command, check=True, **options)
        times.append(time.monotonic() - began)
    yield Figure(
        "`cachefs run SOURCE -- true`, with all that cached", sorted(times)[len(times) // 2], "s"
    )


def measure(stage: Stage) -> Iterator[Result]:
    yield from reads(stage)
    yield from loader(stage)
    yield from start(stage)
    sizes = Sizes(stage)
    yield (
        f"A source with no delay: a file of {sizes.large // MIB} MiB, {sizes.small.count:,} small "
        f"files, {sizes.samples:,} records of {SAMPLE // 1024} KiB, {sizes.images.count:,} images."
    )
