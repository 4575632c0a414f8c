"""Warm reads beside the cache disk and rclone"""

import contextlib
import functools
import itertools
import os
from collections.abc import Callable, Iterator
from pathlib import Path

from bench.results import Figure, Result
from bench.stage import MB, Stage, finish_writeback
from bench.timing import Lap, Work, read_files, timed, timed_together
from rig.datasets import HDF5, LMDB, Format, SmallFiles, random_bytes, records, shuffled
from rig.mounts import MIB, drop_pages

LARGE = "large.bin"
BLOCK, RECORD, SMALL, SAMPLE = 4096, 20_000, 100_000, 16_384
MOUNTS = {"cachefs": (), "no passthrough": ("--no-passthrough",), "shared": ("--shared",)}


class Workloads:
    def __init__(self, stage: Stage):
        self.disk = stage.data
        self.large_size = stage.pick(1024, 32) * MIB
        self.small = SmallFiles(stage.pick(1000, 100), SMALL)
        self.samples = stage.pick(16_384, 512)
        self.limit = stage.pick(0.6, 0.1)

    def drop_mount_pages(self, root: Path, *names: str) -> None:
        """The disk keeps its pages, as the cache files behind each mount do."""
        if root != self.disk:
            drop_pages(*(root / name for name in names))

    def sequential(self, root: Path) -> Lap:
        def work() -> Work:
            buffer = bytearray(MIB)
            with open(root / LARGE, "rb", buffering=0) as file:
                while got := file.readinto(buffer):
                    yield got / MB

        self.drop_mount_pages(root, LARGE)
        return timed(work(), self.limit)

    def random(self, root: Path) -> Lap:
        def work(blocks: list[int]) -> Work:
            with open(root / LARGE, "rb", buffering=0) as file:
                fd = file.fileno()
                for block in blocks:
                    yield len(os.pread(fd, BLOCK, block * BLOCK)) / BLOCK

        # No block comes twice, or the mount's own page cache would answer.
        blocks = shuffled(self.large_size // BLOCK)
        self.drop_mount_pages(root, LARGE)
        return timed_together([work(blocks[start::4]) for start in range(4)], self.limit)

    def small_files(self, root: Path) -> Lap:
        paths = [f"{root}/small/{self.small.name(n)}" for n in shuffled(self.small.count)]
        timed(read_files(paths, SMALL), self.limit)
        return timed(read_files(itertools.cycle(paths), SMALL), self.limit)

    def reopen(self, root: Path) -> Lap:
        def work(path: str, numbers: list[int]) -> Work:
            for number in numbers:
                with open(path, "rb") as file:
                    file.seek(number * RECORD)
                    yield len(file.read(RECORD)) / RECORD

        self.drop_mount_pages(root, LARGE)
        return timed(work(str(root / LARGE), shuffled(self.large_size // RECORD)), self.limit)

    def epoch(self, kind: Format, root: Path) -> Lap:
        def work(order: list[int]) -> Work:
            with kind.open(root / kind.name) as read:
                for number in order:
                    yield len(read(number)) / SAMPLE

        self.drop_mount_pages(root, *kind.large_files)
        return timed(work(shuffled(self.samples)), 3 * self.limit)


def prepare(stage: Stage) -> None:
    sizes = Workloads(stage)
    (stage.data / LARGE).write_bytes(random_bytes(sizes.large_size))
    sizes.small.write(stage.data / "small")
    for kind in HDF5, LMDB:
        kind.write(stage.data / kind.name, records(sizes.samples, SAMPLE))


def measure(stage: Stage) -> Iterator[Result]:
    loads = Workloads(stage)
    # The work, its unit, and the floors against the disk and against rclone.
    rows: list[tuple[str, str, Callable[[Path], Lap], float | None, float | None]] = [
        ("1 MiB sequential reads", "MB/s", loads.sequential, 0.8, 3),
        ("4 KiB random reads, 4 processes", "reads/s", loads.random, 0.7, 3),
        ("100 KB files", "files/s", loads.small_files, 0.1, 5),
        ("reopen for each 20 KB record", "records/s", loads.reopen, None, 5),
        ("h5py epoch", "records/s", functools.partial(loads.epoch, HDF5), 0.9, None),
        ("LMDB epoch", "records/s", functools.partial(loads.epoch, LMDB), 0.9, None),
    ]
    names = [name for name in stage.names() if name.name != "lock.mdb"]
    with contextlib.ExitStack() as stack:
        roots = {"disk": stage.data}
        for label, flags in MOUNTS.items():
            mount = stack.enter_context(stage.cachefs(*flags))
            roots[label] = mount.path
            if not flags and (status := mount.status())["read_path"] != "passthrough":
                yield f"Passthrough is off: {status['read_path_reason']}"
        if rclone := stack.enter_context(stage.rclone()):
            roots["rclone"] = rclone
        for root in roots.values():
            stage.check(root, names)
        finish_writeback(stage.folder)

        stage.nas.reset()
        for work, unit, load, of_disk, of_rclone in rows:
            contenders = {label: functools.partial(load, root) for label, root in roots.items()}
            race = stage.race(work, unit, contenders, runs=5)
            yield race
            yield race.speed("cachefs", "disk", of_disk)
            yield race.speed("no passthrough", "disk")
            yield race.speed("shared", "disk")
            if rclone:
                yield race.speed("cachefs", "rclone", of_rclone)
                floor = of_rclone if load == loads.random else None
                yield race.speed("no passthrough", "rclone", floor)
        yield Figure("fetched during all timed runs", stage.fetched() / MB, "MB")

        for label in MOUNTS:
            drop_pages(*(roots[label] / name for name in names))
            stage.check(roots[label], names)
    yield (
        f"A file of {loads.large_size // MIB} MiB, {loads.small.count:,} small files, "
        f"and epochs of {loads.samples:,} records of {SAMPLE // 1024} KiB."
    )
