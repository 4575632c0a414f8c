"""A PyTorch DataLoader epoch"""

import functools
import time
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from bench.contenders import DISK, PLAIN, RCLONE, Contender, check, lined_up, race
from bench.results import Result
from bench.stage import ATTR_TIMEOUT, BANDWIDTH, LATENCY, Stage, expect, finish_writeback
from bench.timing import Lap
from rig.datasets import FILES, HDF5, LMDB, Format, Reader, Records, records, shuffled
from rig.mounts import drop_pages
from rig.slow import SlowSource

RECORD, BATCH, WORKERS = 65_536, 32, 2
# Each with the most that a cold epoch may take, in times that of no cache.
LINKS = {
    "2 ms and 100 MB/s": ({"latency": LATENCY, "bandwidth": BANDWIDTH}, 1.1),
    "0.2 ms": ({"latency": 0.0002}, None),
}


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


def _epoch(kind: Format, original: Records, root: Path, most: int | None = None) -> Lap:
    # It takes seconds to import, and few groups need it.
    from torch.utils.data import DataLoader

    order = shuffled(len(original))[:most]
    loader = DataLoader(_Dataset(kind, root), BATCH, sampler=order, num_workers=WORKERS)
    start = time.monotonic()
    batches = list(loader)
    lap = Lap(len(order), start, time.monotonic())
    for first, batch in zip(range(0, len(order), BATCH), batches, strict=True):
        expect(np.array_equal(batch, original[order[first : first + BATCH]]), root / kind.name)
    return lap


def _races(stage: Stage, kind: Format, warm: dict[str, Contender]) -> Iterator[Result]:
    epoch = functools.partial(_epoch, kind, _records(stage, kind))
    # Readers may be closed out of this Python's folders, so all that an epoch imports is loaded.
    epoch(stage.data, BATCH)

    def on_new_client(link: dict[str, float], is_cached: bool) -> Lap:
        finish_writeback(stage.folder)
        options = {"attr_timeout": ATTR_TIMEOUT, "kind": "nfs", **link}
        with SlowSource(stage.data, stage.folder / "client", **options) as nas:
            if not is_cached:
                return Contender(nas.path).run(epoch)
            with stage.cachefs(source=nas.path, plain=True) as mount:
                return Contender(mount.path).run(epoch)

    for title, (link, most) in LINKS.items():
        laps = {
            name: functools.partial(on_new_client, link, name == "cold")
            for name in ("source", "cold")
        }
        yield (found := stage.race(f"{kind.title}, {title}", "records/s", laps))
        yield found.time("cold", "source", most)

    def drop(contender: Contender) -> None:
        if contender.cache:
            contender.run(lambda root: drop_pages(*(root / name for name in kind.large_files)))

    yield (found := race(stage, f"{kind.title}, warm", "records/s", warm, epoch, drop))
    yield found.time(PLAIN, DISK)


def measure(stage: Stage) -> Iterator[Result]:
    with lined_up(stage, PLAIN, RCLONE) as warm:
        check(stage, warm, [name for name in stage.names() if name.name != "lock.mdb"])
        for kind in HDF5, LMDB, FILES:
            yield from _races(stage, kind, warm)
    yield (
        f"{len(_records(stage, HDF5)):,} records of {RECORD // 1024} KiB (half as many small "
        f"files), shuffled, in batches of {BATCH} from {WORKERS} workers. The mount is a plain "
        "user's. Before a warm epoch it drops its pages of the large files."
    )
