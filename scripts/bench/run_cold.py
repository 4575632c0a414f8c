"""What a plain user's `cachefs run` costs the NAS, and a job that it cannot help"""

import contextlib
import functools
import os
import shutil
import subprocess
from collections.abc import Iterator

import psutil

from bench import in_a_job
from bench.in_a_job import DIRECT, FLAGS, NAMESPACE, RUN, race
from bench.results import Figure, Result
from bench.stage import ATTR_TIMEOUT, Stage, finish_writeback
from bench.timing import Lap
from rig.datasets import SmallFiles
from rig.mounts import MIB
from rig.plain_user import NOBODY
from rig.slow import Counters, SlowSource

LATENCIES = 0.0002, 0.002
SIZE, UNTARRED = 100_000, 100
STORING = "readers that store"  # the least that any cache must do: no daemon, check or record


def _count(stage: Stage) -> int:
    return stage.pick(3000, 50)


def prepare(stage: Stage) -> None:
    SmallFiles(_count(stage), SIZE).write(stage.data / "small")
    SmallFiles(UNTARRED, 4096).write(stage.folder / "tree")
    subprocess.run(["tar", "cf", "../tree.tar", "."], cwd=stage.folder / "tree", check=True)
    (stage.data / "out").mkdir()
    os.chown(stage.data / "out", NOBODY, NOBODY)


def _first_epoch(
    stage: Stage, latency: float, label: str, call: str, costs: dict[str, tuple[Counters, float]]
) -> Lap:
    """Each has a new NAS, whose client knows no name yet."""
    shutil.rmtree(stage.folder / "cold", ignore_errors=True)
    finish_writeback(stage.folder)
    options = {"latency": latency, "attr_timeout": ATTR_TIMEOUT, "kind": "nfs"}
    with SlowSource(stage.data, stage.folder / "new", **options) as nas:
        if label == DIRECT:
            with in_a_job.uncached(stage, nas.path) as reader:
                lap, cpu = reader.lap(call), 0.0
        elif label == STORING:
            (copies := stage.folder / "cold").mkdir()
            os.chown(copies, NOBODY, NOBODY)
            with in_a_job.uncached(stage, nas.path) as reader:
                lap, cpu = reader.lap(f"{call[:-1]}, copies={str(copies)!r})"), 0.0
        else:
            with in_a_job.cached(stage, nas.path, "cold", *FLAGS[label]) as reader:
                daemon = psutil.Process(reader.job.status()["pid"])
                before, lap = sum(daemon.cpu_times()[:2]), reader.lap(call)
                reader.job.ask("settle", seconds=60)
                cpu = sum(daemon.cpu_times()[:2]) - before
        costs[label] = nas.counters(), cpu
    return lap


def first_epochs(stage: Stage, latency: float) -> Iterator[Result]:
    for readers in 1, 8:
        count = _count(stage) // (1 if readers > 1 else 1 + round(latency * 2000))
        call, costs = f"small_files({count}, {readers})", dict[str, tuple[Counters, float]]()
        turns = {
            label: functools.partial(_first_epoch, stage, latency, label, call, costs)
            for label in (DIRECT, STORING, *FLAGS)
        }
        work = f"the first epoch at {latency * 1000:g} ms, {readers} at a time"
        yield (found := stage.race(work, "files/s", turns))
        for label in STORING, *FLAGS:
            yield found.speed(label, DIRECT, 0.9 if label == RUN else None)
        counted, cpu = costs[RUN]
        yield Figure(f"{work}: copies that the NAS sent", counted.read_bytes / count / SIZE, "")
        yield Figure(
            f"{work}: more calls", (counted.calls - costs[DIRECT][0].calls) / count, "a file"
        )
        yield Figure(f"{work}: the daemon's CPU", cpu / count * 1e6, "µs a file")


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
    count = stage.pick(200, 10)
    for name, flags, most in ("", (), 1), (" with --immutable", ("--immutable", "*"), 0):
        with in_a_job.cached(stage, stage.nas.path, "warm", *flags) as reader:
            with stage.fast_link():
                reader.job.warm(stage.nas.path / "small")
            stage.nas.set_link(latency, 0)
            stage.nas.reset()
            reader.lap(f"small_files({count})")
            reader.job.ask("settle", seconds=60)
            first = stage.nas.counters()
            stage.nas.reset()
            reader.lap(f"small_files({count})")
            counted = stage.nas.counters()
        work = f"a warm open at {latency * 1000:g} ms{name}"
        yield Figure(f"{work}: opens on the NAS", counted.opens / count, "", at_most=most or 0.001)
        yield Figure(f"{work}: those in a job's first pass", first.opens / count, "")
        yield Figure(f"{work}: calls of all kinds", counted.calls / count, "")
        yield Figure(f"{work}: bytes from the NAS", counted.read_bytes / count, "", at_most=0.001)


def measure(stage: Stage) -> Iterator[Result]:
    for latency in LATENCIES:
        for part in warm_opens, first_epochs, writes:
            yield from part(stage, latency)
    yield "The link has no cap on bandwidth."
