"""The source hangs, fails, or goes away and comes back."""

import errno
import glob
import os
import signal
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
from faultkit import (
    BIG,
    CROWD,
    SMALL,
    Readers,
    await_cached,
    await_no_problem,
    await_problem,
    check,
    fetched,
    read_apart,
    total_size,
)

from cachefs.system import fuse_device, mounts
from rig.jobs import outcome
from rig.mounts import MIB, drop_pages, is_running, settle, wait_until

WARM = BIG[:2] + SMALL[:2]
TTL = 0.3


def let_names_and_pages_go(mounted):
    drop_pages(*(mounted / name for name in WARM))
    time.sleep(TTL + 0.1)


def test_cached_files_and_commands_work_with_150_readers_stuck_on_a_hung_source(
    mount, slow, crowded
):
    nas = slow(crowded)
    mounted = mount("--ttl", TTL, source=nas.path, expect="(?i)source")
    await_cached(mounted, nas, crowded, WARM)
    let_names_and_pages_go(mounted)
    nas.hang()
    crowd = Readers(mounted, crowded, CROWD).await_stuck()

    assert read_apart(mounted, crowded, WARM) == {"right"}
    await_problem(mounted, "source_problem")
    assert mounted.report("flush", mounted / "small0", timeout=30)["freed_files"] == 1
    assert crowd.waiting

    nas.heal()
    assert crowd.outcomes() == ["right"] * len(CROWD)
    await_no_problem(mounted, "source_problem")


def test_unmount_force_answers_with_150_readers_stuck_on_file_data(mount, slow, crowded):
    nas = slow(crowded)
    mounted = mount(source=nas.path, expect="(?i)source")
    await_cached(mounted, nas, crowded, WARM)
    drop_pages(*(mounted / name for name in WARM))
    nas.hang(ops="read")
    crowd = Readers(mounted, crowded, CROWD).await_stuck()
    assert read_apart(mounted, crowded, WARM) == {"right"}
    assert mounted.status()["cached_bytes"] == total_size(WARM)

    mounted.run("unmount", "--force", mounted.path, timeout=30)
    assert os.listdir(mounted.path) == []
    assert set(crowd.outcomes()) <= {"ENOTCONN", "ECONNABORTED", "EIO", "ENOENT"}
    nas.heal()
    wait_until(lambda: not is_running(mounted.pid), "the daemon to exit")


def test_a_call_that_ends_while_the_daemon_stops_logs_no_error(mount, slow, dataset, work):
    (work / "platter").mkdir()
    nas, disk = slow(dataset), slow(work / "platter")
    mounted = mount(source=nas.path, cache=disk.path / "cache", expect="(?i)source|cache disk")
    nas.hang(ops="read")
    stuck = Readers(mounted, dataset, BIG[:1]).await_stuck()
    disk.set_link(latency=0.02)  # so that saving the ledger takes a while
    with ThreadPoolExecutor() as pool:
        unmount = pool.submit(mounted.run, "unmount", "--force", mounted.path)
        wait_until(lambda: not holds_fuse_device(mounted.pid), "the daemon to let go")
        nas.heal()
        unmount.result()
    assert stuck.outcomes() != ["right"]


def test_nor_does_one_that_drops_pages_just_after_the_unmount(mount, slow, source, work):
    """Newer kernels answer that with EINVAL."""
    (source / "small").write_bytes(b"small")
    settle(source)
    (work / "platter").mkdir()
    nas, disk = slow(source), slow(work / "platter")
    mounted = mount(source=nas.path, cache=disk.path / "cache", expect="(?i)source|disk")
    (source / "log").write_bytes(b"first")
    log = os.open(mounted / "log", os.O_RDONLY)
    assert os.read(log, 100) == b"first"
    nas.hang(ops="lookup,getattr", match="log")
    (source / "log").write_bytes(b"second")
    with ThreadPoolExecutor() as pool:
        call = pool.submit(os.fstat, log)
        wait_until(lambda: nas.counters().faults, "the call to reach the source")
        disk.hang(ops="write", match=".chunks")
        assert (mounted / "small").read_bytes() == b"small"  # the daemon stays to store it
        fuse_device.detach(mounts.holding(bytes(mounted.path)), force=True)
        assert isinstance(call.exception(), OSError)
    nas.heal()
    time.sleep(0.3)
    disk.heal()
    outcome(os.close, log)
    wait_until(lambda: not is_running(mounted.pid), "the daemon to exit")
    assert "stopped serving" in mounted.logged()[-1]


def holds_fuse_device(pid):
    return "/dev/fuse" in map(os.path.realpath, glob.glob(f"/proc/{pid}/fd/*"))


def test_a_reader_outlives_a_source_that_fails_for_a_while(mount, nas, dataset):
    mounted = mount("--ttl", TTL, source=nas.path, expect="(?i)source")
    await_cached(mounted, nas, dataset, WARM)
    let_names_and_pages_go(mounted)
    nas.fail(errno.EIO)
    cold = Readers(mounted, dataset, BIG[2:]).await_stuck()
    assert read_apart(mounted, dataset, WARM) == {"right"}
    await_problem(mounted, "source_problem")
    assert cold.waiting

    nas.heal()
    assert set(cold.outcomes()) == {"right"}
    await_no_problem(mounted, "source_problem")
    assert fetched(mounted, nas, dataset, WARM) == 0


def test_source_timeout_fails_a_waiting_read_and_the_mount_recovers(mount, nas, dataset):
    mounted = mount("--source-timeout", "0.5", source=nas.path, expect="(?i)source|big")
    for name, ops in (("big0", "read"), ("big1", "all")):
        nas.hang(ops=ops)
        started = time.monotonic()
        # The page cache reports any failed read as EIO.
        assert read_apart(mounted, dataset, [name]) <= {"ETIMEDOUT", "EIO"}
        assert time.monotonic() - started >= 0.5
        nas.heal()
        await_no_problem(mounted, "source_problem")
        check(mounted, dataset, [name])


def test_a_reader_waiting_for_the_source_can_be_killed(mount, nas, dataset):
    mounted = mount(source=nas.path, expect="(?i)source")
    for name, ops in (("big0", "lookup"), ("big1", "open"), ("big2", "read")):
        nas.reset()
        nas.hang(ops=ops, match=name)
        reader = Readers(mounted, dataset, [name]).await_stuck()
        wait_until(lambda: nas.counters().faults, f"the {ops} to hang")
        reader.process.kill()
        assert reader.outcomes(seconds=20) == []
        assert reader.process.returncode == -signal.SIGKILL
        nas.heal()
        check(mounted, dataset, [name])
    wait_until(lambda: mounted.status()["open_handles"] == 0, "the dead readers' handles to go")


def test_passing_errors_of_the_source_are_retried(mount, slow, crowded):
    nas = slow(crowded)
    mounted = mount(source=nas.path, expect="(?i)source|big|crowd")
    names = iter(CROWD)

    def read_despite(code, ops, name, times, offset=0):
        nas.reset()
        nas.fail(code, ops=ops, match=name, times=times, offset=offset)
        assert read_apart(mounted, crowded, [name]) == {"right"}, (code, ops)
        assert nas.counters().faults == times, (code, ops)
        nas.heal()

    # The kernels of the source and of the mount each try twice by themselves.
    for code, big in zip((errno.EIO, errno.ESTALE, errno.ETIMEDOUT), BIG, strict=False):
        for ops in ("lookup", "open", "read"):
            read_despite(code, ops, next(names), times=5)
        read_despite(code, "read", big, times=5, offset=2 * MIB)


def test_a_change_whose_answer_is_an_error_is_never_applied_twice(mount, slow, source):
    nas = slow()
    mounted = mount(source=nas.path, expect="(?i)source|journal")
    with (mounted / "journal").open("ab", buffering=0) as journal:
        journal.write(b"first\n")
        nas.fail(errno.EIO, ops="write", times=1, after=True)
        with pytest.raises(OSError) as failure:
            journal.write(b"second\n")
    assert failure.value.errno == errno.EIO
    assert (source / "journal").read_bytes() == b"first\nsecond\n"
    assert nas.counters().writes == 2


def test_a_source_that_is_unmounted_and_mounted_again_never_looks_empty(mount, nas, dataset):
    mounted = mount("--ttl", TTL, source=nas.path, expect="(?i)source")
    await_cached(mounted, nas, dataset, WARM)
    names = sorted(os.listdir(mounted.path))
    let_names_and_pages_go(mounted)

    nas.kill()
    assert os.listdir(nas.path) == []
    cold = Readers(mounted, dataset, BIG[2:]).await_stuck()
    assert read_apart(mounted, dataset, WARM) == {"right"}
    await_problem(mounted, "source_problem")
    with ThreadPoolExecutor(1) as pool:
        listing = pool.submit(os.listdir, mounted.path)
        time.sleep(1)
        still_waiting, cached = cold.waiting, mounted.status()["cached_bytes"]
        nas.start()
        assert sorted(listing.result()) == names
    assert still_waiting
    assert cached == total_size(WARM)

    assert set(cold.outcomes()) == {"right"}
    await_no_problem(mounted, "source_problem")
    let_names_and_pages_go(mounted)
    assert fetched(mounted, nas, dataset, WARM) == 0


def test_a_handle_in_mid_file_outlives_the_remount_of_the_source(mount, nas, dataset):
    mounted = mount(source=nas.path, expect="(?i)source")
    nas.set_link(latency=0, bandwidth=2e6)
    reader = Readers(mounted, dataset, ["big0"])
    wait_until(lambda: nas.counters().read_bytes > MIB, "the first chunk")
    nas.kill()
    assert reader.waiting
    nas.start()
    nas.set_link(latency=0, bandwidth=0)
    assert reader.outcomes() == ["right"]


def test_mounting_an_unmounted_source_is_refused_and_keeps_the_cache(mount, nas, dataset):
    mounted = mount("--ttl", TTL, source=nas.path, expect="(?i)source")
    await_cached(mounted, nas, dataset, WARM)
    mounted.stop()
    nas.kill()
    with pytest.raises(AssertionError, match="nothing is mounted"):
        mounted.start()
    nas.start()
    mounted.start()
    assert fetched(mounted, nas, dataset, WARM) == 0
