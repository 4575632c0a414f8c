"""What jobs hold outlives the daemon."""

import fcntl
import os
import random
import time

import h5py
import lmdb
import pytest

from core.jobs import Job as Helper
from rig import locks, survivors
from rig.jobs import Job, apart
from rig.locks import is_free, posix
from rig.mounts import MIB, settle, wait_until
from rig.survivors import noise, read_afresh

# Jobs wait meanwhile, so the keeper does not wait long to learn how.
CRASHED = "took over from the last daemon: it (was killed by signal 9|died)"


def assert_nothing_stays_open(mounted):
    wait_until(lambda: not mounted.status()["open_handles"], "the handles to close")

    def is_empty():
        mounted.run("flush", mounted.path)
        return not any(mounted.cache_files())

    wait_until(is_empty, "a flush to leave no cache file")


@pytest.mark.parametrize("flags", [(), ("--no-passthrough", "--shared")], ids=["root", "shared"])
def test_handles_mappings_folders_and_locks_go_on(mount, slow, source, flags):
    mounted = mount(*flags, source=slow().path, expect=CRASHED)

    def end_it():
        mounted.crash()
        mounted.restart()
        mounted.crash()

    apart(survivors.hold_all, mounted.path, source, end_it)
    assert mounted.status()["restarts"] == 3
    assert_nothing_stays_open(mounted)


def test_no_change_fails_or_is_made_twice_whenever_the_daemon_ends(mount, slow, source, stack):
    mounted = mount(source=slow(latency=0.001).path, expect=CRASHED)
    jobs, is_over = [], (source / "over").exists
    for name in "abc":
        (mounted / name).mkdir()
        jobs.append(
            stack.enter_context(
                Job(survivors.change_all_the_time, mounted / name, source / name, is_over)
            )
        )
    for number in range(10):
        time.sleep(random.Random(number).uniform(0.1, 0.3))
        mounted.crash() if number % 5 else mounted.restart()
    (source / "over").touch()
    assert all(job.result() > 1 for job in jobs)
    assert_nothing_stays_open(mounted)


def test_open_files_stay_pinned_and_are_not_fetched_again(mount, slow, source, stack):
    sizes = {"passed": 2 * MIB, "small": 9000, **{f"other{n}": 3 * MIB for n in range(4)}}
    for name, size in sizes.items():
        (source / name).write_bytes(noise(name, size))
    settle(source)
    mounted = mount("--cache-size", "8M", source=(nas := slow()).path, expect=CRASHED)
    mounted.run("warm", mounted / "passed", mounted / "small")
    held = {name: stack.enter_context((mounted / name).open("rb")) for name in ("passed", "small")}
    mounted.crash()
    for name in list(sizes)[2:] * 2:
        (mounted / name).read_bytes()
    mounted.run("flush", mounted.path)
    nas.reset()
    same = [read_afresh(file.fileno()) == noise(name, sizes[name]) for name, file in held.items()]
    assert (same, nas.counters().read_bytes) == ([True, True], 0)
    assert mounted.status()["pinned_bytes"] == 2 * MIB + 9000


def test_a_passed_through_reader_sees_writes_from_before_and_after(mount, source):
    data = bytearray(noise("shard", 3 * MIB))
    (source / "shard").write_bytes(data)
    settle(source)
    mounted = mount(expect=CRASHED)
    mounted.run("warm", mounted / "shard")
    with open(mounted / "shard", "rb") as reader, open(mounted / "shard", "r+b", 0) as writer:
        assert mounted.status()["passthrough_opens"] == 1
        for offset in (5, MIB + 5, 3 * MIB):
            os.pwrite(writer.fileno(), b"newer", offset)
            data[offset : offset + 5] = b"newer"
            mounted.crash()
            same = read_afresh(reader.fileno()) == data
            assert same
        assert os.fstat(reader.fileno()).st_ino == (mounted / "shard").stat().st_ino
    assert_nothing_stays_open(mounted)


def test_a_handle_keeps_a_version_that_another_machine_has_replaced(mount, source):
    (source / "shard").write_bytes(noise("old", 7 * MIB))
    settle(source)
    mounted = mount("--ttl", "0", "--cache-size", "2M", expect=CRASHED)
    with open(mounted / "shard", "rb") as file:
        (source / "next").write_bytes(b"new")
        (source / "next").rename(source / "shard")
        mounted.crash()
        assert (mounted / "shard").read_bytes() == b"new"
        mounted.crash()
        same = read_afresh(file.fileno()) == noise("old", 7 * MIB)
        assert same


@pytest.mark.parametrize("lock", locks.KINDS)
def test_a_lock_stays_on_the_source_and_its_waiter_gets_it(mount, source, lock, stack):
    (source / "guard").touch()
    mounted = mount(expect=CRASHED)
    with locks.held(lock, mounted / "guard"):
        waiter, quitter = (
            stack.enter_context(Job(locks.take, lock, mounted / "guard", True)) for _ in range(2)
        )
        assert not waiter.ends_within(0.3)
        mounted.crash()
        assert not locks.is_free(lock, source / "guard")
        assert not locks.is_free(lock, mounted / "guard")
        assert quitter.kill() and not waiter.ends_within(0)
    waiter.result()
    wait_until(lambda: locks.is_free(lock, source / "guard"), "the source's lock to end")


def open_table(path):
    open_table.file = h5py.File(path)


def is_locked(path):
    with open(path) as file:
        try:
            return bool(fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB))
        except BlockingIOError:
            return True


def test_an_hdf5_readers_lock_goes_on(mount, source, stack):
    with h5py.File(source / "table.h5", "w") as table:
        table["rows"] = range(1000)
    settle(source)
    mounted = mount(expect=CRASHED)
    mounted.run("warm", mounted / "table.h5")
    stack.callback((reader := Helper()).close)
    reader(open_table, mounted / "table.h5")
    for _ in range(2):  # the fast path keeps it at first, and Python once there is a rival
        mounted.crash()
        assert is_locked(mounted / "table.h5")
    reader.close()
    wait_until(lambda: not is_locked(mounted / "table.h5"), "the lock to end with its holder")


def count_records(path):
    with lmdb.open(str(path), readonly=True) as database:
        return database.stat()["entries"]


def test_an_lmdb_writer_and_its_local_lock_file_go_on(mount, source, stack):
    with lmdb.open(str(source / "db")) as database, database.begin(write=True) as change:
        change.put(b"first", b"record")
    (source / "db/lock.mdb").unlink()
    settle(source)
    mounted = mount(expect=CRASHED)
    stack.callback((reader := Helper()).close)
    with lmdb.open(str(mounted / "db"), map_size=64 * MIB) as database:
        for number in range(3):
            with database.begin(write=True) as change:
                change.put(b"%d" % number, noise(number, 50_000))
                mounted.crash()
            assert reader(count_records, mounted / "db") == number + 2
            assert not is_free(posix, source / "db/lock.mdb")
    assert is_free(posix, source / "db/lock.mdb")
    assert count_records(source / "db") == 4


def test_flush_and_a_shorter_ttl_reach_names_that_only_the_last_daemon_gave(mount, source):
    for name in ("flushed", "expired"):
        (source / name).write_text("old")
    settle(source)
    mounted = mount("--ttl", "inf", expect=CRASHED)
    for name in ("flushed", "expired"):
        assert (mounted / name).read_text() == "old"
        (source / name).write_text("newer")
    mounted.crash()
    mounted.run("flush", mounted / "flushed")
    assert (mounted / "flushed").read_text() == "newer"
    mounted.restart("--ttl", "0")
    wait_until(lambda: (mounted / "expired").read_text() == "newer", "the change to show")


def test_a_mount_that_covers_its_source_is_taken_over_during_an_outage(mount, slow, source):
    (source / "warm").write_bytes(noise("warm", 9000))
    (source / "cold").write_text("cold")
    settle(source)
    nas = slow()
    mounted = mount(source=nas.path, path=nas.path, expect=f"{CRASHED}|not answering")
    with open(mounted / "warm", "rb") as file:
        nas.hang()
        mounted.crash()
        assert read_afresh(file.fileno()) == noise("warm", 9000)
        nas.heal()
    assert (mounted / "cold").read_text() == "cold"
