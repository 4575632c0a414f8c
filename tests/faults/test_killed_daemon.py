"""kill -9 during fills, evictions and writes. scripts/stress does the same hundreds of times."""

import errno
import os
import random
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
from faultkit import BIG, SMALL, Readers, await_cached, check, fetched

from rig.mounts import MIB, disk_usage, settle, wait_until

DEAD_MOUNT = {errno.ENOTCONN, errno.ECONNABORTED, errno.EIO}
RECORD = 50_001


def assert_no_space_leaks(mounted):
    mounted.run("flush", mounted.path)
    wait_until(lambda: not list(mounted.cache_files()), "the flushed cache to hold no file")


def test_a_kill_during_fills_and_evictions_leaves_no_wrong_byte_and_no_leak(mount, nas, dataset):
    mounted = mount("--cache-size", "8M", source=nas.path)
    # Of the readers' 18 MiB the cache holds at most 8, so the source must send each of these.
    for progress in (2 * MIB, 6 * MIB, 9 * MIB):
        nas.set_link(latency=0, bandwidth=20e6)
        nas.reset()
        readers = Readers(mounted, dataset, BIG)
        wait_until(lambda at=progress: nas.counters().read_bytes >= at, "the fills to get going")
        mounted.kill()
        assert set(readers.outcomes()) <= {"right", *map(errno.errorcode.get, DEAD_MOUNT)}

        nas.set_link(latency=0, bandwidth=0)
        mounted.start()
        check(mounted, dataset, BIG)
        assert disk_usage(mounted.cache) <= 8 * MIB * 1.05
        # The kernel's pages would serve the next readers files that the cache has evicted.
        mounted.remount()
    assert_no_space_leaks(mounted)


def test_what_was_cached_outlives_a_kill(mount, nas, dataset):
    mounted = mount(source=nas.path)
    await_cached(mounted, nas, dataset, BIG + SMALL)
    # The ledger is written in batches, so the last moments before a kill may be lost.
    time.sleep(3)
    mounted.kill()
    mounted.start()
    assert fetched(mounted, nas, dataset, BIG + SMALL) == 0


def record(number):
    return random.Random(number).randbytes(RECORD)


def append_until_the_mount_dies(path):
    acknowledged = 0
    with pytest.raises(OSError) as death, path.open("ab", buffering=0) as file:
        while True:
            acknowledged += file.write(record(acknowledged // RECORD)[acknowledged % RECORD :])
    assert death.value.errno in DEAD_MOUNT
    return acknowledged


def test_no_acknowledged_write_is_lost_to_a_kill(mount, slow, source):
    mounted = mount("--cache-size", "8M", source=slow(bandwidth=30e6).path)
    for name, size in (("short", MIB), ("long", 10 * MIB)):
        (source / name).touch()
        with ThreadPoolExecutor(1) as pool:
            writer = pool.submit(append_until_the_mount_dies, mounted / name)
            try:
                wait_until(lambda n=name, s=size: os.path.getsize(source / n) > s, "the writes")
            finally:
                mounted.kill()
        landed = (source / name).read_bytes()
        assert len(landed) >= writer.result()
        in_order = b"".join(map(record, range(len(landed) // RECORD + 1))).startswith(landed)
        assert in_order
        mounted.start()
        check(mounted, source, [name])
    assert_no_space_leaks(mounted)


def test_an_overwrite_just_before_a_kill_is_not_undone_by_the_cache(mount, source):
    mounted = mount()
    (mounted / "weights").write_bytes(os.urandom(3 * MIB))
    check(mounted, source, ["weights"])
    mounted.remount()
    # A file that changed a moment ago is read from the source, whatever the cache holds.
    settle(source)
    check(mounted, source, ["weights"])
    assert mounted.status()["source_bytes"] == 0
    with (mounted / "weights").open("r+b", buffering=0) as file:
        file.seek(MIB)
        file.write(b"newer")
    mounted.kill()
    mounted.start()
    settle(source)
    assert (source / "weights").read_bytes()[MIB : MIB + 5] == b"newer"
    check(mounted, source, ["weights"])
