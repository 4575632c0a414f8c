"""Warm epochs that outlast the TTL, on a fast NAS"""

import contextlib
import dataclasses
import functools
import itertools
import math
import statistics
import time
from collections.abc import Callable, Iterator
from pathlib import Path

import psutil

from bench.contenders import BARE, Contender, bare_server
from bench.results import Figure, Race, Result
from bench.stage import ATTR_TIMEOUT, Stage, finish_writeback
from bench.timing import Lap, Work, read_files, timed_together
from rig.datasets import SmallFiles, shuffled
from rig.mounts import Mount, make_kernel_forget
from rig.slow import SlowSource

LATENCY = 0.0002
READERS = 8
OPENS_A_SECOND = 2000
_RUNS = 5
_LAP_SECONDS = 6  # the TTL has run out when a run reads the same files again
_QUIET_SHARE = 0.05  # of a core

_SAME_FILES, _seeds = 1, itertools.count(2)


def _tree(stage: Stage) -> SmallFiles:
    return SmallFiles(stage.pick(200_000, 1000), 4096, stage.pick(1000, 250))


def prepare(stage: Stage) -> None:
    for folder in stage.data, stage.folder / "copy":
        _tree(stage).write(folder)


def fast_nas(backing: Path, path: Path, lists_attributes: bool = True) -> SlowSource:
    """Without attributes in its listings, it charges a call for each name."""
    options = {"attr_timeout": ATTR_TIMEOUT, "no_readdirplus": not lists_attributes}
    return SlowSource(backing, path, latency=LATENCY, kind="nfs", **options)


def bare_cache(stage: Stage, source: Path) -> contextlib.AbstractContextManager[Path]:
    return bare_server(stage, "bare_probe.c", source, stage.folder / "copy")


def fill(stage: Stage, nas: SlowSource, mount: Mount, tree: SmallFiles) -> None:
    stage.say("filling the cache")
    nas.set_link(0)
    mount.run("warm", mount.path, timeout=None)
    Contender(mount.path).run(lambda root: stage.check_tree(root, tree, shuffled(tree.count)))
    nas.set_link(LATENCY)
    finish_writeback(stage.folder)


def _paced(work: Work, rate: float) -> Work:
    start = time.monotonic()
    for count, amount in enumerate(work, 1):
        yield amount
        time.sleep(max(0, start + count / rate - time.monotonic()))


def epoch(
    reader: Contender, tree: SmallFiles, seconds: float, rate: float | None = None, seed: int = 0
) -> Lap:
    """The start of one. With no seed, it has a new order."""
    order = shuffled(tree.count, seed or next(_seeds))
    root, numbers = reader.root, (order[start::READERS] for start in range(READERS))
    paths = [(f"{root}/{tree.name(number)}" for number in share) for share in numbers]
    shares = [read_files(share, tree.size) for share in paths]
    if rate:
        shares = [_paced(share, rate / READERS) for share in shares]
    return reader.run(lambda _: timed_together(shares, seconds))


def cpu_seconds(*pids: int) -> float:
    return sum(time.clock_gettime(~pid << 3 | 2) for pid in pids)  # see clock_getcpuclockid(3)


def until_quiet(server: int, look_seconds: float) -> None:
    before = -math.inf
    while (now := cpu_seconds(server)) - before > _QUIET_SHARE * look_seconds:
        before = now
        time.sleep(look_seconds)


def _drop_caches(stage: Stage, server: int) -> float:
    """As a dataset does that is larger than the memory. Returns the server's CPU time for that."""
    before = cpu_seconds(server)
    if not stage.quick:  # which runs beside other tests
        Path("/proc/sys/vm/drop_caches").write_text("3")
    until_quiet(server, 0.2)
    return cpu_seconds(server) - before


def costs(
    stage: Stage, label: str, nas: SlowSource, mount: Mount, bare: Path, tree: SmallFiles
) -> Iterator[Result]:
    """Of each open of a job that keeps its pace, in turns with a server that only looks it up.

    The kernel's forgetting of a file counts. What the daemon puts off until the job ends does not.
    """
    (bare_pid,) = (p.pid for p in psutil.Process().children() if p.name() == "bare-server")
    servers = {BARE: (bare, bare_pid), "cachefs": (mount.path, mount.pid)}
    calls: dict[str, list[float]] = {}

    def lap(name: str, is_in_memory: bool) -> Lap:
        root, pid = servers[name]
        nas.reset()
        before, seed = cpu_seconds(pid), _SAME_FILES if is_in_memory else 0
        opens = epoch(Contender(root), tree, stage.pick(_LAP_SECONDS, 0.5), OPENS_A_SECOND, seed)
        calls.setdefault(name, []).append(nas.counters().calls / opens.amount)
        spent = cpu_seconds(pid) - before
        until_quiet(pid, stage.pick(1, 0.1))
        return Lap(opens.amount, 0, spent if is_in_memory else spent + _drop_caches(stage, pid))

    for state, is_in_memory in ("in memory", True), ("on the cache disk", False):
        laps = {name: functools.partial(lap, name, is_in_memory) for name in servers}
        for first in laps.values():  # it brings that state about
            first()
        calls.clear()
        title = f"{label}, {OPENS_A_SECOND:,} opens a second, {state}"
        race = stage.race(title, "opens a CPU second", laps, _RUNS)
        yield Figure(f"{title}: calls", statistics.median(calls["cachefs"]), "an open", at_most=1.5)
        yield Figure(f"{title}: CPU", 1e6 / race.median("cachefs"), "µs an open", at_most=120)
        yield Figure(f"{title}: CPU of {BARE}", 1e6 / race.median(BARE), "µs an open")
        yield from (race, race.time("cachefs", BARE))


def _race_epochs(
    stage: Stage, work: str, nas: SlowSource, sample: Callable[[], Lap], name: str, job: Contender
) -> Race:
    """Whole epochs that follow each other closely, as a job's do. A third contender would leave
    the kernel time to reclaim the files.
    """
    whole = functools.partial(epoch, job, _tree(stage), math.inf)
    nas.set_link(0)
    whole()
    nas.set_link(LATENCY)
    return stage.race(work, "files/s", {"source": sample, name: whole})


def _anew(job: Contender, tree: SmallFiles, seconds: float) -> Lap:
    """As for a dataset that is larger than the memory."""
    make_kernel_forget(job.root)
    return epoch(job, tree, seconds)


def _rclone_lap(stage: Stage, root: Path, tree: SmallFiles, seconds: float) -> Callable[[], Lap]:
    """Over a part of the tree, since all of it would take minutes to fill."""
    part = dataclasses.replace(tree, count=tree.count // 40)
    stage.check_tree(root, part, range(part.count))
    return functools.partial(epoch, Contender(root, reader=0), part, seconds)


def _measure_shared(stage: Stage, tree: SmallFiles, seconds: float) -> Iterator[Result]:
    """There the source is also asked for each user's right to each file."""
    with contextlib.ExitStack() as stack:
        nas = stack.enter_context(fast_nas(stage.data, stage.folder / "fast"))
        mount = stack.enter_context(stage.cachefs("--shared", source=nas.path))
        fill(stage, nas, mount, tree)
        readers = {"source": Contender(nas.path), "shared": Contender(mount.path)}
        laps = {n: functools.partial(epoch, each, tree, seconds) for n, each in readers.items()}
        race = stage.race("warm, with --shared", "files/s", laps)
    yield race
    yield race.speed("shared", "source")


def _measure_remounted(stage: Stage, tree: SmallFiles, seconds: float) -> Iterator[Result]:
    """A new mount knows no name, and hashes each cache file before it trusts it."""

    def lap(is_cached: bool) -> Lap:
        with contextlib.ExitStack() as stack:
            root = stack.enter_context(fast_nas(stage.data, stage.folder / "fast")).path
            if is_cached:
                mount = stage.cachefs(source=root, cache=stage.folder / "kept/cache", plain=True)
                root = stack.enter_context(mount).path
            return epoch(Contender(root), tree, 3 * seconds)

    laps = {"source": functools.partial(lap, False), "cachefs": functools.partial(lap, True)}
    yield (race := stage.race("the start of an epoch after a remount", "files/s", laps, 2))
    yield race.speed("cachefs", "source")


def measure(stage: Stage) -> Iterator[Result]:
    tree, seconds = _tree(stage), stage.pick(6, 0.5)
    for label, lists_attributes in ("listings with attributes", True), ("a call a name", False):
        with contextlib.ExitStack() as stack:
            nas = stack.enter_context(fast_nas(stage.data, stage.folder / "fast", lists_attributes))
            cache = stage.folder / "kept/cache"
            cache.mkdir(parents=True, exist_ok=True)
            mount = stack.enter_context(stage.cachefs(source=nas.path, cache=cache, plain=True))
            fill(stage, nas, mount, tree)
            bare = stack.enter_context(bare_cache(stage, nas.path))
            yield from costs(stage, label, nas, mount, bare, tree)
            job, direct = Contender(mount.path), Contender(nas.path)
            sample = functools.partial(epoch, direct, tree, seconds / 2)  # it keeps one pace

            race = _race_epochs(stage, f"warm, {label}", nas, sample, "cachefs", job)
            yield from (race, race.speed("cachefs", "source", 1.5))
            if lists_attributes:
                laps = {"source": sample, "cachefs": functools.partial(_anew, job, tree, seconds)}
                if rclone := stack.enter_context(stage.rclone(nas.path)):
                    laps["rclone"] = _rclone_lap(stage, rclone, tree, seconds / 3)
                race = stage.race("warm, once the kernel has forgotten the files", "files/s", laps)
                yield from (race, race.speed("cachefs", "source"))
            else:
                race = _race_epochs(stage, "the control", nas, sample, BARE, Contender(bare))
                yield from (race, race.speed(BARE, "source"))
    yield from _measure_remounted(stage, tree, seconds)
    yield from _measure_shared(stage, tree, seconds)
    yield (
        f"{tree.count:,} files of {tree.size // 1024} KiB, {tree.per_folder:,} in a folder, and "
        f"{READERS} readers. A call takes {LATENCY * 1000:g} ms. The mount is a plain user's."
    )
