"""What a plain user's `cachefs run` costs the NAS, and a job that it cannot help"""

import contextlib
import functools
import os
import shutil
import subprocess
from collections.abc import Iterator

from bench import in_a_job
from bench.in_a_job import DIRECT, FLAGS, NAMESPACE, RUN, race
from bench.results import Figure, Result
from bench.stage import Stage
from bench.timing import Lap
from rig.datasets import SmallFiles
from rig.mounts import MIB
from rig.plain_user import NOBODY

LATENCIES = 0.0002, 0.002
SIZE, UNTARRED = 100_000, 100


def _count(stage: Stage) -> int:
    return stage.pick(1000, 50)


def prepare(stage: Stage) -> None:
    SmallFiles(_count(stage), SIZE).write(stage.data / "small")
    SmallFiles(UNTARRED, 4096).write(stage.folder / "tree")
    subprocess.run(["tar", "cf", "../tree.tar", "."], cwd=stage.folder / "tree", check=True)
    (stage.data / "out").mkdir()
    os.chown(stage.data / "out", NOBODY, NOBODY)


def _first_epoch(stage: Stage, label: str, call: str, sent: dict[str, int]) -> Lap:
    shutil.rmtree(stage.folder / "cold", ignore_errors=True)
    with in_a_job.cached(stage, stage.nas.path, "cold", *FLAGS[label]) as reader:
        stage.nas.reset()
        lap = reader.lap(call)
        reader.job.ask("settle", seconds=60)
        sent[label] = stage.nas.counters().read_bytes
        return lap


def first_epochs(stage: Stage, latency: float) -> Iterator[Result]:
    stage.nas.set_link(latency, 0)
    with in_a_job.uncached(stage, stage.nas.path) as direct:
        for readers in 1, 8:
            count = _count(stage) // (1 if readers > 1 else 1 + round(latency * 2000))
            call, sent = f"small_files({count}, {readers})", dict[str, int]()
            turns = {DIRECT: functools.partial(direct.lap, call)}
            turns |= {x: functools.partial(_first_epoch, stage, x, call, sent) for x in FLAGS}
            work = f"the first epoch at {latency * 1000:g} ms, {readers} at a time"
            yield (found := stage.race(work, "files/s", turns))
            for label in FLAGS:
                yield found.speed(label, DIRECT, 0.9 if label == RUN else None)
            yield Figure(f"{work}: copies that the NAS sent", sent[RUN] / count / SIZE, "")


def writes(stage: Stage, latency: float) -> Iterator[Result]:
    stage.nas.set_link(latency, 0)
    with contextlib.ExitStack() as stack:
        readers = {DIRECT: stack.enter_context(in_a_job.uncached(stage, stage.nas.path))}
        for label, flags in FLAGS.items():
            job = in_a_job.cached(stage, stage.nas.path, "writes", *flags)
            readers[label] = stack.enter_context(job)
        for work, unit, call in (
            ("a checkpoint", "MB/s", f"checkpoint({stage.pick(64, 4) * MIB})"),
            ("untar", "files/s", f"untar({str(stage.folder / 'tree.tar')!r}, {UNTARRED})"),
        ):
            found = race(stage, f"{work} at {latency * 1000:g} ms", unit, readers, call, runs=3)
            yield from (found, found.speed(RUN, DIRECT, 0.9), found.speed(NAMESPACE, DIRECT))


def warm_opens(stage: Stage, latency: float) -> Iterator[Result]:
    count = _count(stage) // 5
    for name, flags, most in ("", (), 1), (" with --immutable", ("--immutable", "*"), 0):
        with in_a_job.cached(stage, stage.nas.path, "warm", *flags) as reader:
            with stage.fast_link():
                reader.job.warm(stage.nas.path / "small")
                reader.lap(f"small_files({count})")
            stage.nas.set_link(latency, 0)
            stage.nas.reset()
            reader.lap(f"small_files({count})")
            counted = stage.nas.counters()
        work = f"a warm open at {latency * 1000:g} ms{name}"
        yield Figure(f"{work}: opens on the NAS", counted.opens / count, "", at_most=most or 0.001)
        yield Figure(f"{work}: calls of all kinds", counted.calls / count, "")
        yield Figure(f"{work}: bytes from the NAS", counted.read_bytes / count, "", at_most=0.001)


def measure(stage: Stage) -> Iterator[Result]:
    for latency in LATENCIES:
        for part in warm_opens, first_epochs, writes:
            yield from part(stage, latency)
    yield "The link has no cap on bandwidth."
