"""Bytes drawn from the source when the data is three times the cache"""

import contextlib
import mmap
import os
import random
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path

from bench.results import Figure, Result
from bench.stage import Stage, expect
from rig.datasets import write_large_files
from rig.mounts import MIB, drop_pages

SHARDS, ROW, EPOCHS = 24, 150_000, 3
# A file, an offset and a size.
Read = tuple[Path, int, int]


def _shard_size(stage: Stage) -> int:
    return stage.pick(32, 8) * MIB


def prepare(stage: Stage) -> None:
    write_large_files(stage.data / "shards", SHARDS, _shard_size(stage))
    write_large_files(stage.data / "one", 1, SHARDS * _shard_size(stage))


class _Job:
    """Reads a list of ranges under one root, and checks some of them."""

    def __init__(self, stage: Stage, root: Path) -> None:
        self._data, self._root = stage.data, root

    def held_open(self, reads: list[Read]) -> None:
        with contextlib.ExitStack() as stack:
            names = {name for name, _, _ in reads}
            files = {n: stack.enter_context(open(self._root / n, "rb", 0)) for n in names}
            for name, offset, size in reads:
                self._check(name, offset, os.pread(files[name].fileno(), size, offset))

    def reopening(self, reads: list[Read]) -> None:
        for read in reads:
            self.held_open([read])

    def file_by_file(self, reads: list[Read]) -> None:
        for name in dict.fromkeys(name for name, _, _ in reads):
            self.held_open([read for read in reads if read[0] == name])

    def mapped(self, reads: list[Read]) -> None:
        """As LMDB does without its read-ahead."""
        with open(self._root / reads[0][0], "rb") as file:
            view = mmap.mmap(file.fileno(), 0, prot=mmap.PROT_READ)
        with view:
            view.madvise(mmap.MADV_RANDOM)
            for name, offset, size in reads:
                view.madvise(mmap.MADV_WILLNEED, offset, size)
                self._check(name, offset, view[offset : offset + size])

    def _check(self, name: Path, offset: int, data: bytes) -> None:
        with open(self._data / name, "rb", buffering=0) as original:
            expect(data and os.pread(original.fileno(), len(data), offset) == data, name)


def _rows(names: Iterable[Path], size: int, row: int, step: int = 0) -> list[Read]:
    return [(name, offset, row) for name in names for offset in range(0, size, step or row)]


def _patterns(stage: Stage) -> Iterator[tuple[str, Callable[..., None], list[Read], bool]]:
    """Each with how it opens files, and whether its reads are shuffled."""
    one, shards, size = stage.names("one"), stage.names("shards"), _shard_size(stage)
    whole = SHARDS * size
    yield "shuffled rows of 150 KB", _Job.held_open, _rows(one, whole, ROW), True
    yield "shuffled rows of 1.2 MB", _Job.held_open, _rows(one, whole, 8 * ROW), True
    yield "shuffled rows of 10 MB", _Job.held_open, _rows(one, whole, 10_000_000), True
    yield "mapped records of 64 KiB", _Job.mapped, _rows(one, whole, 64 << 10), True
    yield "one file backwards", _Job.held_open, _rows(one, whole, MIB // 2)[::-1], False
    yield "every other 128 KiB", _Job.held_open, _rows(one, whole, 1 << 17, 1 << 18), False
    yield "rows of all shards, held open", _Job.held_open, _rows(shards, size, ROW), True
    yield "rows of all shards, reopened", _Job.reopening, _rows(shards, size, ROW), True
    yield "rows of one shard at a time", _Job.file_by_file, _rows(shards, size, ROW), True
    yield "whole shards", _Job.reopening, _rows(shards, size, size), True
    interleaved = sorted(_rows(shards, size, MIB // 4), key=lambda read: read[1])
    yield "all shards in turns", _Job.held_open, interleaved, False
    yield "the first half of each shard", _Job.file_by_file, _rows(shards, size // 2, MIB), False


def measure(stage: Stage) -> Iterator[Result]:
    stage.nas.set_link(0, 0)
    room = SHARDS * _shard_size(stage) // 3

    def drawn(root: Path, job: Callable[..., None], reads: list[Read]) -> int:
        stage.nas.reset()
        job(_Job(stage, root), reads)
        count = stage.fetched()
        drop_pages(*{root / name for name, _, _ in reads})
        return count

    for work, job, reads, is_shuffled in _patterns(stage):
        stage.say(work)
        counts = []
        with stage.cachefs("--cache-size", room, "--no-passthrough") as mount:
            for epoch in range(EPOCHS):
                if is_shuffled:
                    random.Random(epoch).shuffle(reads)
                counts.append(drawn(mount.path, job, reads))
        direct = drawn(stage.nas.path, job, reads)
        yield Figure(f"{work}: the first epoch", counts[0] / direct, "x bytes", at_most=1.2)
        yield Figure(f"{work}: later ones", max(counts[1:]) / direct, "x bytes", at_most=1.2)
    yield f"Against the same job with no cache. The cache has {room // MIB} MiB."
