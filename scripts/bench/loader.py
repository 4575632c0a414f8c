"""A PyTorch DataLoader epoch"""

import contextlib
import functools
import time
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from bench.results import Race, Result
from bench.stage import Stage, expect, finish_writeback
from bench.timing import Lap
from rig.datasets import FILES, HDF5, LMDB, Format, Reader, Records, records, shuffled
from rig.mounts import drop_pages

RECORD, BATCH, WORKERS = 65_536, 32, 2


class _Dataset:
    """Opens its data in each worker, as datasets over HDF5 and LMDB must."""

    def __init__(self, kind: Format, root: Path):
        self.opener = kind.open(root / kind.name)

    @functools.cached_property
    def read(self) -> Reader:
        return self.opener.__enter__()

    def __getitem__(self, number: int) -> Records:
        return self.read(number).copy()


def _records(stage: Stage, kind: Format) -> Records:
    return records(stage.pick(4096, 128) // (2 if kind is FILES else 1), RECORD)


def prepare(stage: Stage) -> None:
    for kind in HDF5, LMDB, FILES:
        kind.write(stage.data / kind.name, _records(stage, kind))


def _race(stage: Stage, kind: Format, warm: Path, rclone: Path | None) -> Race:
    # It takes seconds to import, and no other group needs it.
    from torch.utils.data import DataLoader

    original = _records(stage, kind)
    order = shuffled(len(original))

    def epoch(root: Path) -> Lap:
        loader = DataLoader(_Dataset(kind, root), BATCH, sampler=order, num_workers=WORKERS)
        start = time.monotonic()
        batches = list(loader)
        lap = Lap(len(order), start, time.monotonic())
        expect(np.array_equal(np.concatenate(batches), original[order]), root / kind.name)
        return lap

    def cold_epoch() -> Lap:
        with stage.cachefs() as mount:
            return epoch(mount.path)

    def warm_epoch(root: Path) -> Lap:
        drop_pages(*(root / name for name in kind.large_files))
        return epoch(root)

    slow = {"source": lambda: epoch(stage.nas.path), "cold": cold_epoch}
    fast = {"warm": lambda: warm_epoch(warm), "local copy": lambda: epoch(stage.data)}
    if rclone:
        fast["rclone, warm"] = lambda: warm_epoch(rclone)
    # The short epochs are the noisy ones, and can afford more runs.
    race = stage.race(kind.title, "records/s", slow)
    race.runs |= stage.race(kind.title, "records/s", fast, runs=5).runs
    return race


def measure(stage: Stage) -> Iterator[Result]:
    with contextlib.ExitStack() as stack:
        warm, rclone = stack.enter_context(stage.cachefs()), stack.enter_context(stage.rclone())
        for root in filter(None, [warm.path, rclone]):
            stage.check(root, [name for name in stage.names() if name.name != "lock.mdb"])
        finish_writeback(stage.folder)
        for kind in HDF5, LMDB, FILES:
            race = _race(stage, kind, warm.path, rclone)
            yield race
            yield race.time("cold", "source", 1.1)
            yield race.time("warm", "local copy", None if kind is FILES else 1.1)
    yield (
        f"{len(_records(stage, HDF5)):,} records of {RECORD // 1024} KiB (half as many small "
        f"files), shuffled, in batches of {BATCH} from {WORKERS} workers."
    )
