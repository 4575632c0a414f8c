"""Several caches under one limit, and where a cache goes by default."""

import os
import random
import shutil
import signal
import subprocess
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from adminkit import NOBODY, TRAIN, check, refusal

from rig.mounts import GOES_IDLE_SECONDS, MIB, cachefs, disk_usage, report, settle, wait_until

DISK = 50 * MIB
LIMIT = DISK * 8 // 10
FILES = [f"file{number:02}" for number in range(30)]  # of 1 MiB, so two sets are too many


@pytest.fixture(scope="session")
def sets(public):
    folders = [public / "sets" / name for name in "abc"]
    for folder in folders:
        folder.mkdir(parents=True)
        for name in FILES:
            (folder / name).write_bytes(random.Random(folder.name + name).randbytes(MIB))
    settle(folders[-1])
    return folders


@pytest.fixture
def disk(fresh_var, attach, work):
    return attach("-t", "tmpfs", "-o", f"size={DISK}", "tmpfs", work / "disk")


@pytest.fixture
def member(disk, mount, sets):
    """Call with a number to mount that set, with a cache of the default size on the small disk."""
    peak, done = [0], threading.Event()

    def watch():
        while not done.wait(0.005):
            peak[0] = max(peak[0], shutil.disk_usage(disk).used)

    watcher = threading.Thread(target=watch)
    watcher.start()
    yield lambda number, source=None: mount(source=source or sets[number], cache=disk / str(number))
    done.set()
    watcher.join()
    assert peak[0] <= LIMIT


def read(mounted, names=FILES):
    check(mounted.path, mounted.source, names)
    mounted.status()  # waits for the last files, which are stored a moment after they are read


def cached_mib(mounted):
    return disk_usage(mounted.cache) // MIB


def read_until(mounted, mib, names=FILES):
    wait_until(lambda: read(mounted, names) or cached_mib(mounted) >= mib, f"{mib} MiB of room")


def test_room_goes_to_the_cache_that_needs_it_and_comes_back(member):
    first, second = member(0), member(1)
    read(first)
    assert cached_mib(first) == len(FILES)
    read_until(second, len(FILES))
    # Of 40 MiB that leaves 10, less the two ledgers and the room that the second keeps in hand.
    assert cached_mib(first) >= 8, "it gave up more than the other needed"
    read_until(first, len(FILES))


def test_three_busy_caches_keep_the_limit_and_each_gets_a_part(member):
    mounts = [member(number) for number in range(3)]

    def all_have_a_part():
        readers = [subprocess.Popen(["diff", "-r", made.path, made.source]) for made in mounts]
        assert [reader.wait() for reader in readers] == [0, 0, 0]
        return min(map(cached_mib, mounts)) >= 8

    wait_until(all_have_a_part, "a fair division")


def test_warm_takes_room_from_another_mount_but_not_its_pins(member, sets):
    first, second = member(0), member(1)
    first.run("pin", *(first / name for name in FILES[:5]))
    read(first)
    assert "does not fit" in refusal("pin", member(2, source=sets[0].parent).path)
    assert cached_mib(first) == len(FILES)
    second.run("warm", second.path)
    assert cached_mib(second) == len(FILES)
    assert first.status()["pinned_bytes"] == 5 * MIB


@pytest.mark.long
def test_warm_takes_room_from_a_mount_that_has_gone_idle(member):
    first, second = member(0), member(1)
    read(first)
    time.sleep(GOES_IDLE_SECONDS)
    second.run("warm", second.path)
    assert cached_mib(second) == len(FILES)


def test_an_unmounted_cache_gives_up_its_stalest_files_and_keeps_the_rest(member):
    first = member(0)
    first.run("pin", first / FILES[0])
    read(first)
    first.stop()
    second = member(1)
    read(second)
    assert cached_mib(second) == len(FILES)
    second.stop()
    first.start()
    read(first, [FILES[0], *FILES[-4:]])
    assert first.status()["source_bytes"] == 0


def test_an_unmounted_cache_gives_way_on_a_disk_that_others_have_filled(disk, mount, sets):
    (disk / "other").write_bytes(bytes(15 * MIB))
    for number in range(2):
        mounted = mount(source=sets[number], cache=disk / str(number))
        read(mounted)
        assert cached_mib(mounted) == len(FILES)
        mounted.stop()


def test_the_room_of_a_killed_daemon_counts_until_it_is_taken_back(member):
    first, second = member(0), member(1)
    read(first)
    first.kill()
    read_until(second, len(FILES))


def test_a_suspended_daemon_holds_nobody_up(member):
    first = member(0)
    read(first, FILES[:10])
    os.kill(first.pid, signal.SIGSTOP)
    try:
        second = member(1)
        read(second)
        assert cached_mib(second) >= 20
    finally:
        os.kill(first.pid, signal.SIGCONT)


def test_a_cache_with_a_size_of_its_own_is_left_alone(member):
    first = member(0)
    first.stop()
    first.flags = ("--cache-size", "8M")
    first.start()
    read(first, FILES[:5])
    first.stop()
    second = member(1)
    read(second)
    assert (cached_mib(first), cached_mib(second)) == (5, len(FILES))


def without_job_folders():
    return {name: value for name, value in os.environ.items() if not name.endswith("TMPDIR")}


@pytest.fixture
def default_place(fresh_var, fuse_device, as_user, tree, point):
    """Call with variables to learn where a plain user's cache goes, and what it had to fetch."""
    fuse_device(0o666)
    os.chown(point, NOBODY.uid, NOBODY.gid)

    def call(**variables):
        options = as_user(NOBODY, **{name: str(value) for name, value in variables.items()})
        cachefs("mount", tree, point, **options)
        cachefs("warm", point / TRAIN[0], **options)
        status = report("status", point, **options)
        cachefs("unmount", point, **options)
        return Path(status["cache_dir"]), status["source_bytes"]

    return call


@pytest.fixture
def scratch(local_disk, work):
    return lambda name, size: local_disk(work / name, size)


def test_a_roomier_job_folder_gets_the_cache(default_place, scratch):
    job, temporary = scratch("job", "1g"), scratch("temporary", "1g")
    assert default_place(TMPDIR=temporary)[0].is_relative_to(temporary)
    assert default_place(SLURM_TMPDIR=job, TMPDIR="/var/tmp")[0].is_relative_to(job)


def test_the_next_job_finds_the_cache_that_is_there(default_place, scratch):
    place, fetched = default_place(SLURM_TMPDIR=scratch("small", "300m"), TMPDIR="/missing")
    assert place.is_relative_to("/var/tmp") and fetched
    assert default_place(SLURM_TMPDIR=scratch("large", "1g")) == (place, 0)


def test_a_cache_goes_on_a_network_only_if_told_to_and_with_a_warning(
    fresh_var, slow, scratch, tree, point
):
    remote = slow(scratch("export", "1g")).path
    env = without_job_folders() | {"TMPDIR": str(remote)}
    assert cachefs("mount", tree, point, env=env).stderr == ""
    assert Path(report("status", point)["cache_dir"]).is_relative_to("/var/cache")
    cachefs("unmount", point)
    assert "not on a local disk" in cachefs("mount", tree, point, "--cache-dir", remote).stderr
    cachefs("unmount", point)


def test_a_var_tmp_that_is_in_memory_or_closed_is_passed_over(default_place, attach, scratch):
    """One test, because both cases use the machine's own /tmp."""
    attach("-t", "tmpfs", "-o", "mode=1777,size=4g", "tmpfs", "/var/tmp")
    findings = report("doctor", "--cache-dir", "/var/tmp", check=False)
    assert [found for found in findings if "memory" in found["detail"] and not found["ok"]]
    tmp_is_a_disk = subprocess.check_output(["stat", "-fc%T", "/tmp"]) != b"tmpfs\n"
    try:
        place, _ = default_place()
        assert place.is_relative_to("/tmp" if tmp_is_a_disk else "/var/tmp")
        shutil.rmtree(place)
        job = scratch("job", "100m")
        attach("-t", "tmpfs", "-o", "mode=755", "tmpfs", "/var/tmp")
        assert default_place(SLURM_TMPDIR=job)[0].is_relative_to(job)
    finally:
        shutil.rmtree(f"/tmp/cachefs-{NOBODY.uid}", ignore_errors=True)


def test_a_cache_that_grows_without_pause_evicts_nothing_while_there_is_room(mount, slow, sets):
    mounted = mount(source=slow(sets[0], bandwidth=10e6).path)
    with ThreadPoolExecutor(8) as pool:
        list(pool.map(lambda name: check(mounted.path, sets[0], [name]), FILES))
    assert mounted.status()["evictions"] == 0
