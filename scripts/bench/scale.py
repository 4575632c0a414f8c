"""Ten times as many files"""

import contextlib
import functools
import multiprocessing
import os
import resource
import signal
import statistics
import time
from collections.abc import Generator, Iterator
from pathlib import Path

from bench import epochs
from bench.contenders import Contender
from bench.results import Figure, Result
from bench.stage import Stage, expect, finish_writeback, memory
from bench.timing import Lap, Work, read_files, timed
from cachefs.system.ticks import IDLE_SECONDS
from rig.datasets import SmallFiles, shuffled
from rig.jobs import Job
from rig.mounts import GOES_IDLE_SECONDS, Mount, make_kernel_forget, wait_until
from rig.plain_user import NOBODY, become

_IDLE_TURNS = 13
_SPARE_DESCRIPTORS, _HOLDING_SECONDS = 500, 900


def _trees(stage: Stage) -> list[SmallFiles]:
    counts = stage.pick((100_000, 1_000_000), (200, 2000))
    return [SmallFiles(count, 1024, stage.pick(1000, 100)) for count in counts]


def _flat_trees(stage: Stage) -> dict[str, SmallFiles]:
    few, many = stage.pick((1000, 300_000), (100, 3000))
    return {
        f"{few:,} files": SmallFiles(few, 1, few),
        f"{many:,} files": SmallFiles(many, 1, many),
        "empty files": SmallFiles(few, 0, few),
    }


def prepare(stage: Stage) -> None:
    for label, tree in _flat_trees(stage).items():
        tree.write(stage.data / label)
    for tree in _trees(stage):
        tree.write(stage.data / str(tree.count))
    _trees(stage)[-1].write(stage.folder / "copy")  # the smaller tree is a part of it


def _list_with_stat(root: Path) -> Work:
    for folder in os.listdir(root):
        with os.scandir(root / folder) as entries:
            for entry in entries:
                entry.stat()
                yield 1


def _settled_memory(stage: Stage, mount: Mount) -> int:
    wait_until(lambda: mount.status()["nodes"] < 10, "the daemon to drop its nodes", 300)
    time.sleep(stage.pick(10, 0.5))
    return memory(mount)


def _bytes_a_node(mount: Mount, idle: int) -> float:
    """By the files that the kernel remembers now: short of memory, it forgets some."""
    return (memory(mount) - idle) / mount.status()["nodes"]


def _mount(stage: Stage, tree: SmallFiles) -> contextlib.AbstractContextManager[Mount]:
    (cache := stage.folder / "kept" / (name := str(tree.count))).mkdir(parents=True, exist_ok=True)
    return stage.cachefs(source=stage.nas.path / name, cache=cache, plain=True)


def _label(tree: SmallFiles) -> str:
    return f"{tree.count:,} files"


def _fill(stage: Stage, tree: SmallFiles) -> None:
    stage.say(f"{_label(tree)}: filling the cache")
    with _mount(stage, tree) as mount:
        mount.run("warm", mount.path, timeout=None)
    finish_writeback(stage.folder)


def _listing(mount: Mount, tree: SmallFiles) -> Lap:
    lap = Contender(mount.path).run(lambda root: timed(_list_with_stat(root)))
    expect(lap.amount == tree.count, "the listing")
    return lap


def _first_listing(stage: Stage, tree: SmallFiles) -> Lap:
    with _mount(stage, tree) as mount:
        return _listing(mount, tree)


def _first_opens(stage: Stage, label: str, tree: SmallFiles) -> Lap:
    """The median of the cold opens that a job begins with."""
    names = [tree.name(number) for number in shuffled(tree.count)[:50]]
    for name in names:  # or the disk under the source would be timed, for a large folder more
        (stage.data / label / name).read_bytes()
    with stage.cachefs(source=stage.nas.path / label, plain=True) as mount:
        laps = Contender(mount.path).run(
            lambda root: [timed(read_files([f"{root}/{name}"], tree.size)) for name in names]
        )
    return Lap(1, 0, statistics.median(lap.seconds for lap in laps))


def _measure_first_opens(stage: Stage) -> Iterator[Result]:
    trees = _flat_trees(stage)
    laps = {name: functools.partial(_first_opens, stage, name, trees[name]) for name in trees}
    race = stage.race("first opens in one folder", "files/s", laps, 7)
    yield race
    usual, *others = trees
    for other in others:
        yield race.time(other, usual, at_most=1.2)


@contextlib.contextmanager
def _remembered(root: Path, tree: SmallFiles) -> Iterator[None]:
    """The kernel keeps all inodes. If it reclaimed some, it would send the mount requests."""

    def hold(first: int) -> None:
        resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))
        become(NOBODY)
        for number in range(first, min(first + most - _SPARE_DESCRIPTORS, tree.count)):
            os.open(root / tree.name(number), os.O_PATH)
        all_held.wait()
        signal.pause()

    most = min(resource.getrlimit(resource.RLIMIT_NOFILE)[1], 1 << 16)
    firsts = range(0, tree.count, most - _SPARE_DESCRIPTORS)
    all_held = multiprocessing.get_context("fork").Barrier(len(firsts) + 1)
    with contextlib.ExitStack() as stack:
        for first in firsts:
            stack.enter_context(Job(hold, first))
        all_held.wait(_HOLDING_SECONDS)
        yield


def _idle_costs(stage: Stage, mount: Mount, label: str) -> Iterator[Figure]:
    cpu = functools.partial(epochs.cpu_seconds, *mount.processes(), mount.notifier())
    seconds = stage.pick(_IDLE_TURNS * IDLE_SECONDS, 1)
    time.sleep(stage.pick(2 * GOES_IDLE_SECONDS, 0.5))
    stage.nas.reset()
    before = cpu()
    time.sleep(seconds)
    share = 100 * (cpu() - before) / seconds
    yield Figure(f"{label}: CPU when idle", share, "% of a core", at_most=0.1)
    yield Figure(f"{label}: calls when idle", stage.nas.counters().calls, "calls", at_most=0)


def _work_left(stage: Stage, mount: Mount, tree: SmallFiles) -> Iterator[Figure]:
    """The daemon writes the uses of an epoch to its ledger."""
    began, before = time.monotonic(), epochs.cpu_seconds(mount.pid)
    epochs.until_quiet(mount.pid, stage.pick(5, 0.2))
    each = (epochs.cpu_seconds(mount.pid) - before) / tree.count * 1e6
    yield Figure(f"{_label(tree)}: busy after the epoch", time.monotonic() - began, "s")
    yield Figure(f"{_label(tree)}: CPU after the epoch", each, "µs a file")


def _measure_tree(stage: Stage, tree: SmallFiles) -> Generator[Result, None, float]:
    """Returns the seconds of the warm epoch."""
    files = _label(tree)
    start = time.monotonic()
    with _mount(stage, tree) as mount:
        job = Contender(mount.path)
        expect(job.run(lambda root: (root / tree.name(0)).read_bytes()) == tree.content(0), files)
        yield Figure(f"{files}: mount and first read", time.monotonic() - start, "s", at_most=2)
        idle = memory(mount)

        stage.say(f"{files}: listing")
        _listing(mount, tree)
        each = _bytes_a_node(mount, idle)
        yield Figure(f"{files}: memory once listed", each, "bytes a file", at_most=400)

        stage.say(f"{files}: hashing the earlier mount's chunks")
        mount.run("warm", mount.path, timeout=None)
        yield from _idle_costs(stage, mount, files)
        with _remembered(mount.path, tree):
            job.run(lambda root: stage.check_tree(root, tree, range(0, tree.count, 50)))
            stage.nas.set_link(0, 0)
            stage.say(f"{files}: warm epoch")
            paths = [f"{mount.path}/{tree.name(number)}" for number in shuffled(tree.count)]
            epoch = job.run(lambda _: timed(read_files(paths, tree.size)))
            yield Figure(f"{files}: warm epoch", epoch.seconds, "s")
            each = _bytes_a_node(mount, idle)
            yield Figure(f"{files}: memory once read", each, "bytes a file", at_most=400)
            yield from _work_left(stage, mount, tree)
            yield from _idle_costs(stage, mount, f"{files}, whose inodes the kernel must keep")
        stage.nas.set_link(epochs.LATENCY)
        with epochs.bare_cache(stage, stage.nas.path / str(tree.count)) as bare:
            yield from epochs.costs(stage, files, stage.nas, mount, bare, tree)
        stage.nas.set_link(0)
        if fetched := mount.status()["source_bytes"]:
            raise AssertionError(f"the warm mount fetched {fetched} bytes")

        stage.say(f"{files}: forgetting")
        known, before = mount.status()["nodes"], epochs.cpu_seconds(mount.pid)
        make_kernel_forget(mount.path)
        each = (_settled_memory(stage, mount) - idle) / tree.count
        yield Figure(f"{files}: memory once forgotten", each, "bytes a file")
        spent = epochs.cpu_seconds(mount.pid) - before
        yield Figure(f"{files}: CPU to forget them", spent / known * 1e6, "µs a file")
    return epoch.seconds


def measure(stage: Stage) -> Iterator[Result]:
    """The link has no delay, which would hide how the daemon's costs grow."""
    stage.nas.set_link(0, 0)
    yield from _measure_first_opens(stage)

    few, many = trees = _trees(stage)
    for tree in trees:
        _fill(stage, tree)
    laps = {_label(tree): functools.partial(_first_listing, stage, tree) for tree in trees}
    race = stage.race("listing with stat", "files/s", laps)
    yield race
    growth = race.median(_label(few)) / race.median(_label(many)) * many.count / few.count
    yield Figure("growth of the listing with stat", growth, "x time", at_most=15)

    before = yield from _measure_tree(stage, few)
    after = yield from _measure_tree(stage, many)
    yield Figure("growth of the warm epoch", after / before, "x time", at_most=15)
    yield f"Files of {many.size // 1024} KiB, {many.per_folder:,} in a folder."
    yield "The mount is a plain user's."
