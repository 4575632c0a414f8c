"""Several cache disks"""

import contextlib
import functools
from collections.abc import Iterator

from bench.results import Result
from bench.stage import MB, Stage
from bench.timing import Lap, timed_together
from rig.datasets import write_large_files
from rig.mounts import MIB, Mount, drop_pages
from rig.slow import SlowSource

FILES, READERS = 16, 4
DISK_BANDWIDTH = 50 * MB


def prepare(stage: Stage) -> None:
    write_large_files(stage.data, FILES, stage.pick(4, 1) * MIB)


def _epoch(stage: Stage, mount: Mount) -> Lap:
    def share(first: int) -> Iterator[float]:
        for name in names[first * FILES // READERS :][: FILES // READERS]:
            yield from (size / MB for size in stage.compare(mount.path, name))

    names = stage.names()
    drop_pages(*(mount.path / name for name in names))
    return timed_together(list(map(share, range(READERS))))


def measure(stage: Stage) -> Iterator[Result]:
    with contextlib.ExitStack() as stack:

        def disk(name: str) -> SlowSource:
            (stage.folder / f"{name}-platter").mkdir()
            places = stage.folder / f"{name}-platter", stage.folder / name
            return stack.enter_context(SlowSource(*places, bandwidth=DISK_BANDWIDTH))

        only, first, second = (disk(name).path / "cache" for name in ("only", "first", "second"))
        mounts = {
            name: stack.enter_context(stage.cachefs("--no-passthrough", *more, cache=cache))
            for name, cache, more in (("one", only, ()), ("two", first, ("--cache-dir", second)))
        }
        for mount in mounts.values():
            mount.run("warm", mount.path)
        stage.nas.reset()
        epochs = {name: functools.partial(_epoch, stage, mount) for name, mount in mounts.items()}
        yield (race := stage.race(f"a warm epoch of {READERS} readers", "MB/s", epochs))
        assert not stage.fetched()
        yield race.speed("two", "one", at_least=1.5)
    yield f"Each disk is a FUSE mirror of a folder that moves {DISK_BANDWIDTH // MB} MB/s."
