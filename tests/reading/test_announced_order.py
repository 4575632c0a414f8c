"""`cachefs warm --ahead` and `cachefs.ahead`. Each job here waits for what it expects, so none
depends on who is faster."""

import contextlib
import copy
import errno
import fcntl
import itertools
import json
import os
import pickle
import random
import subprocess
import sys
import threading
import time

import pytest

import cachefs
from cachefs.control import client
from reading.probes import check_limit, noise, opened
from rig.jobs import together
from rig.mounts import CACHEFS, MIB, settle, wait_until

SIZE, COUNT = 128 << 10, 96
A_MIB = MIB // SIZE
NAMES = [f"{number % 12}/{number}" for number in range(COUNT)]
SHARD, SHARDS = 3 * MIB, [f"shard{number}" for number in range(4)]


@pytest.fixture(scope="module")
def data(stock):
    """A folder has too few files for a guess at their siblings."""
    folder = stock.folder()
    for name in NAMES + SHARDS:
        (folder / name).parent.mkdir(exist_ok=True)
        (folder / name).write_bytes(noise(name, SHARD if name in SHARDS else SIZE))
    settle(folder)
    return folder


@pytest.fixture
def at(site, data):
    found = site(data)
    mount = client.Locator().mountpoint(found.mount.path)
    wait_until(lambda: not client.call(mount, "flush", [b""])["spared_files"], "an empty cache")
    found.nas.reset()
    return found


@pytest.fixture
def warm(work):
    """Call with paths and a size to start the command."""
    with contextlib.ExitStack() as stack:

        def start(paths, size):
            (work / "list").write_text("".join(f"{path}\r\n" for path in paths))
            command = [*CACHEFS, "warm", "--from-file", work / "list", "--ahead", size, "--json"]
            pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
            process = stack.enter_context(subprocess.Popen(command, **pipes))
            stack.callback(process.kill)
            return process

        yield start


def held(root, names):
    """The cached bytes of each. It opens none of them."""
    mount, inner = client.Locator().locate(root)
    paths = (os.path.join(inner, os.fsencode(name)) for name in names)
    return [client.call(mount, "ls", [path])[0]["cached_bytes"] for path in paths]


def await_cached(root, names, size=SIZE, meanwhile=lambda: None):
    deadline = time.monotonic() + 30
    while held(root, names) != [size] * len(names):
        assert time.monotonic() < deadline, f"{names} were not fetched"
        meanwhile()
        time.sleep(0.005)


def read_once_cached(root, name, size=SIZE):
    await_cached(root, [name], size)
    assert (root / name).read_bytes() == noise(name, size)


def ended(process, code=0):
    out, err = process.communicate(timeout=30)
    assert process.returncode == code and "Traceback" not in err, err
    return json.loads(out)


def helpers():
    """Not the threads that unit tests have left in this process."""
    return {each.name for each in threading.enumerate()} & {"cachefs-feed", "cachefs-ranges"}


def test_warm_stays_its_size_ahead_of_the_opens_and_ends_with_the_list(at, warm):
    names = random.Random(1).sample(NAMES, 3 * A_MIB)
    command = warm([at.seen / name for name in names], "1M")
    for done in 0, 3:
        for name in names[:done]:
            read_once_cached(at.seen, name)
        await_cached(at.seen, names[: done + A_MIB])
        time.sleep(0.2)  # time to go too far
        assert at.nas.counters().read_bytes == (done + A_MIB) * SIZE
    for name in names[3:-1]:
        read_once_cached(at.seen, name)
    assert command.poll() is None
    read_once_cached(at.seen, names[-1])
    assert ended(command) == {"files": len(names), "total_bytes": 3 * MIB, "errors": []}
    assert at.fetched() == 3 * MIB


def test_a_large_file_is_fetched_only_as_far_as_the_size_reaches(at, warm):
    command = warm([at.nas.path / at.real.name / name for name in SHARDS], "4M")
    wait_until(lambda: held(at.seen, SHARDS) == [SHARD, MIB, 0, 0], "the first 4 MiB")
    for name in SHARDS:
        read_once_cached(at.seen, name, SHARD)
    assert ended(command)["files"] == len(SHARDS)
    assert at.fetched() == len(SHARDS) * SHARD


def test_warm_finds_a_job_that_resumes_and_skips_and_reports_bad_lines(at, warm):
    paths = [at.seen / name for name in NAMES]
    command = warm([at.seen / "missing", at.seen / "0", *paths], "1M")
    await_cached(at.seen, NAMES[:A_MIB])
    paths[COUNT // 2].read_bytes()
    for name in NAMES[COUNT // 2 + 1 :: 2]:
        read_once_cached(at.seen, name)
    errors = ended(command, code=1)["errors"]
    assert {error["path"] for error in errors} == {str(at.seen / "missing"), str(at.seen / "0")}
    assert not any(held(at.seen, NAMES[A_MIB : COUNT // 2]))


@pytest.mark.parametrize(
    ("arguments", "code", "reason"),
    [
        (["--ahead", "1M", "/"], 2, "needs --from-file"),
        (["--ahead", "5K", "--from-file", "-"], 2, "at least 1M"),
        (["--ahead", "1M", "--from-file", "-"], 1, "not in a cachefs mount"),
    ],
)
def test_warm_refuses_what_is_no_order(arguments, code, reason):
    done = subprocess.run([*CACHEFS, "warm", *arguments], input=b"/etc/passwd", capture_output=True)
    assert done.returncode == code and reason in done.stderr.decode()


def test_what_passes_leaves_the_stable_part_of_a_small_cache_alone(data, slow, mount):
    nas = slow(data)
    mounted = mount("--cache-size", "4M", source=nas.path, expect="took over")
    stable = set(NAMES)
    for epoch in range(3):
        nas.reset()
        order = random.Random(epoch).sample(NAMES, COUNT)
        for done, name in enumerate(cachefs.ahead(order, mounted.path.joinpath, "1M")):
            if (epoch, done) == (2, COUNT // 2):
                mounted.crash()
            if (epoch, done) >= (2, COUNT // 2):  # the next daemon finds the job by its opens
                await_cached(mounted.path, [name], SIZE, (mounted / order[done - 1]).read_bytes)
            read_once_cached(mounted.path, name)
        if epoch < 2:
            assert nas.counters().read_bytes <= (COUNT - epoch * 2 * A_MIB) * SIZE
            stable &= set(itertools.compress(NAMES, held(mounted.path, NAMES)))
    assert len(stable) >= 2 * A_MIB
    check_limit(mounted, 4 * MIB)


def test_ranks_announce_their_own_shares_over_several_epochs(at):
    class Share:
        def __init__(self, rank):
            self.rank = rank

        def set_epoch(self, epoch):
            self.names = NAMES[epoch * 32 : epoch * 32 + 32][self.rank :: 2]

        def __len__(self):
            return 16

        def __iter__(self):
            return iter(self.names)

    def train(rank):
        os.chdir(at.seen)
        sampler, given = cachefs.ahead(Share(rank), size="1M"), []
        for epoch in range(2):
            sampler.set_epoch(epoch)
            for name in sampler:
                read_once_cached(at.seen, name)
                given.append(name)
        wait_until(lambda: not helpers(), "the feeds to end")
        return len(sampler), given

    assert together((train, 0), (train, 1)) == [(16, NAMES[rank:64:2]) for rank in (0, 1)]
    assert at.fetched() == 64 * SIZE


def test_ranges_are_read_ahead_so_that_the_job_needs_no_source(data, slow, mount):
    nas = slow(data)
    mounted = mount("--cache-size", "1M", "--ttl", "inf", source=nas.path)
    path, truth = mounted / SHARDS[0], noise(SHARDS[0], SHARD)
    rows = [(path, number * SIZE + 1, SIZE - 2) for number in random.Random(0).sample(range(24), 6)]

    def are_in_memory():
        command = ["fincore", "--bytes", "--noheadings", "--output", "RES", path]
        return int(subprocess.check_output(command)) >= len(rows) * SIZE

    with opened(path) as fd, contextlib.closing(iter(cachefs.ahead(rows * 2))) as given:
        os.posix_fadvise(fd, 0, 0, os.POSIX_FADV_RANDOM)
        assert list(itertools.islice(given, len(rows))) == rows
        wait_until(are_in_memory, "the rows to arrive")
        nas.fail(errno.EIO, "read")
        for _, offset, length in rows:
            assert os.pread(fd, length, offset) == truth[offset : offset + length]
        nas.heal()
    wait_until(lambda: not helpers(), "its thread to end")


def test_announced_ranges_leave_the_jobs_locks_alone(at):
    path = at.seen / SHARDS[0]
    rival = f"import fcntl; fcntl.lockf(open({str(path)!r}, 'r+'), fcntl.LOCK_EX | fcntl.LOCK_NB)"
    command = ["fincore", "--noheadings", "--output", "PAGES", path]
    with opened(path) as fd:
        fcntl.lockf(fd, fcntl.LOCK_SH)
        os.posix_fadvise(fd, 0, 0, os.POSIX_FADV_DONTNEED)
        with contextlib.closing(iter(cachefs.ahead([(path, 0, SIZE)] * 2))) as given:
            next(given)
            wait_until(lambda: int(subprocess.check_output(command)), "the range to arrive")
        wait_until(lambda: not helpers(), "its thread to end")
        done = subprocess.run([sys.executable, "-c", rival], capture_output=True, text=True)
        assert "BlockingIOError" in done.stderr


def test_nothing_that_is_wrong_with_an_order_reaches_the_job(at):
    items = [at.seen / "missing", 7, "/etc/passwd", "a\0b", "x" * 5000, (at.seen, -1, 1), None, ""]

    def failing():
        yield from items
        raise KeyError("the job's own")

    given = []
    with pytest.raises(KeyError), pytest.warns(UserWarning, match="7 is neither") as warned:
        for item in cachefs.ahead(failing()):
            given.append(item)
    assert given == items and [each.category for each in warned].count(UserWarning) == 1
    for _ in itertools.islice(cachefs.ahead(itertools.cycle(items[:1])), 100):
        pass
    wait_until(lambda: not helpers(), "the feeds to end")
    with pytest.raises(ValueError, match="not a size"):
        cachefs.ahead([], size="much")


def test_a_sampler_that_saves_its_place_is_not_read_ahead(at):
    class Resumable:
        place = 0

        def __iter__(self):
            for self.place, name in enumerate(NAMES, 1):
                yield at.seen / name

        def state_dict(self):
            return {"place": self.place}

    sampler = cachefs.ahead(Resumable())
    with pytest.warns(UserWarning, match="state_dict"):
        next(iter(sampler))
    assert sampler.state_dict() == {"place": 1}


def test_a_wrapped_sampler_is_still_of_its_kind_and_takes_settings():
    class Share:
        seed = 0

        def __iter__(self):
            return iter([f"/{self.seed}"])

    sampler = cachefs.ahead(Share())
    sampler.seed = 7
    assert isinstance(sampler, Share) and list(sampler) == list(copy.deepcopy(sampler)) == ["/7"]
    assert not isinstance(cachefs.ahead([]), list)


def test_a_hung_source_does_not_hold_up_the_sampler(data, slow, mount):
    nas = slow(data)
    mounted = mount(source=nas.path, expect="(?i)source")
    paths = [mounted / name for name in NAMES]
    items = [*paths, *((path, 0, 100) for path in paths)] * 100
    nas.hang()
    with contextlib.closing(iter(cachefs.ahead(items))) as given:
        assert list(itertools.islice(given, len(items))) == items
    nas.heal()
    wait_until(lambda: not helpers(), "its threads to end")


def test_beside_a_mount_that_the_job_does_not_use_nothing_is_fetched(at):
    paths = [at.nas.path / at.real.name / name for name in NAMES]
    assert list(pickle.loads(pickle.dumps(cachefs.ahead(paths)))) == paths
    wait_until(lambda: not helpers(), "the feed to end")
    assert at.fetched() == 0


def test_with_no_mount_it_is_the_iterable_itself_and_imports_no_library(privileges):
    code = """if True:
        import subprocess, sys
        subprocess.run(["umount", "--all", "--lazy", "-c", "--types", "fuse.cachefs"], check=True)
        import cachefs
        items = iter(["a"])
        assert iter(cachefs.ahead(items)) is items
        print(*{"click", "numpy", "pyfuse3", "torch", "trio"} & set(sys.modules))
    """
    command = ["unshare", "--mount", sys.executable, "-c", code]
    assert subprocess.check_output(command, text=True) == "\n"
