"""Writing to a fast NAS"""

import contextlib
import io
import itertools
import random
import shutil
import statistics
import subprocess
import tarfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path

import psutil

from bench.contenders import BARE, PLAIN, RCLONE, Contender, bare_server
from bench.results import Figure, Result
from bench.stage import MB, Stage, expect, touch_free_memory
from bench.timing import Lap, Work, timed
from rig.datasets import random_bytes
from rig.mounts import MIB

DIRECT = "directly"
LATENCY = 0.0002
FILES_A_FOLDER = 50
_MOST_USED = 1300 * MIB  # a stream has pages in the mount, the source and the cache


def _members(stage: Stage) -> dict[str, bytes]:
    rng = random.Random(0)
    names = (f"{n // FILES_A_FOLDER}/{n}" for n in range(stage.pick(1000, 100)))
    return {name: rng.randbytes(rng.randrange(500, 16_000)) for name in names}


def prepare(stage: Stage) -> None:
    stage.data.chmod(0o777)
    with tarfile.open(stage.folder / "files.tar", "w") as archive:
        for number, (name, data) in enumerate(_members(stage).items()):
            if not number % FILES_A_FOLDER:
                folder = tarfile.TarInfo(str(Path(name).parent))
                folder.type, folder.mode = tarfile.DIRTYPE, 0o755
                archive.addfile(folder)
            member = tarfile.TarInfo(name)
            member.size = len(data)
            archive.addfile(member, io.BytesIO(data))


@contextlib.contextmanager
def _lined_up(stage: Stage, source: Path) -> Iterator[dict[str, Contender]]:
    with (
        stage.cachefs(source=source, plain=True) as mount,
        bare_server(stage, "bare_writer.c", source) as bare,
        stage.rclone(source) as rclone,
    ):
        found = {DIRECT: Contender(source), PLAIN: Contender(mount.path, mount=mount)}
        found[BARE] = Contender(bare)
        yield found | ({RCLONE: Contender(rclone, reader=0)} if rclone else {})


def _race(
    stage: Stage,
    source: Path,
    work: str,
    unit: str,
    job: Callable[[Path], Work],
    is_right: Callable[[Path], bool],
    floor: float,
) -> Iterator[Result]:
    """Each run writes under a new name. The last figure is the daemon's CPU time for each unit."""
    numbers, costs = itertools.count(), []

    def run(label: str) -> Lap:
        contender, name = contenders[label], f"{unit[0]}{next(numbers)}"
        daemon = psutil.Process(contender.mount.pid) if contender.mount else None
        before = sum(daemon.cpu_times()[:2]) if daemon else 0
        touch_free_memory(_MOST_USED)
        lap = contender.run(lambda root: timed(job(root / name)))
        # rclone has sent nothing yet.
        written = contender.root / name if label == RCLONE else stage.data / name
        expect(is_right(written), written)
        if daemon:
            time.sleep(0.2)  # for the work that follows a close
            costs.append((sum(daemon.cpu_times()[:2]) - before) / lap.amount)
        if label in (PLAIN, RCLONE):  # they hold a copy
            with stage.fast_link():
                contender.run(lambda root: _remove(root / name))
            stage.nas.set_link(LATENCY, 0)
        else:
            _remove(written)
        return lap

    with _lined_up(stage, source) as contenders:
        turns = {label: lambda label=label: run(label) for label in contenders}
        yield (race := stage.race(work, unit, turns, runs=3))
    yield race.speed(PLAIN, DIRECT, floor)
    yield race.speed(BARE, DIRECT)
    yield Figure(f"{work}: the daemon's CPU time", statistics.median(costs) * 1000, "ms each")


def _remove(path: Path) -> None:
    shutil.rmtree(path) if path.is_dir() else path.unlink()


def measure(stage: Stage) -> Iterator[Result]:
    block, count, members = random_bytes(MIB), stage.pick(400, 40), _members(stage)

    def stream(path: Path) -> Work:
        with open(path, "wb", buffering=0) as file:
            for _ in range(count):
                yield file.write(block) / MB

    def is_stream(path: Path) -> bool:
        with open(path, "rb", buffering=0) as file:
            return all(file.read(MIB) == block for _ in range(count)) and not file.read(1)

    def untar(folder: Path) -> Work:
        folder.mkdir()
        flags = "--no-same-owner", "--no-same-permissions"
        subprocess.run(["tar", "xf", stage.folder / "files.tar", "-C", folder, *flags], check=True)
        yield len(members)

    def is_tree(folder: Path) -> bool:
        return all((folder / name).read_bytes() == data for name, data in members.items())

    stage.nas.set_link(LATENCY, 0)
    yield from _race(stage, stage.data, f"{count} MiB to a folder", "MB/s", stream, is_stream, 0.18)
    yield from _race(stage, stage.nas.path, "untar at 0.2 ms", "files/s", untar, is_tree, 0.6)
    yield "rclone writes to its cache alone, and uploads a file 5 s after its close."
