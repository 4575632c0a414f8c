"""A small file between its fetch and its cache file, when its handles read it from memory."""

import os
from concurrent.futures import ThreadPoolExecutor

import pytest

from reading.probes import noise, opened
from rig.mounts import MIB, settle, wait_until

SIZES = [0, 1, 4096, 100_000, 600_000, MIB]


@pytest.fixture
def files(source):
    files = {str(size): noise(size, size) for size in SIZES}
    files |= {f"many{number}": noise(number, 30_000) for number in range(120)}
    for name, data in files.items():
        (source / name).write_bytes(data)
    settle(source)
    return files


def test_each_size_costs_one_open_and_is_cached(files, slow, mount):
    nas = slow()
    mounted = mount("--ttl=inf", source=nas.path)
    for expected_opens in (len(SIZES), 0):
        nas.reset()
        for name in map(str, SIZES):
            assert (mounted / name).read_bytes() == files[name]
        assert mounted.status()["cached_files"] == len(SIZES)
        assert nas.counters().opens == expected_opens
    status = mounted.status()
    assert status["cold_opens"] == status["cached_opens"] == len(SIZES)
    assert status["source_bytes"] == status["cold_open_bytes"] == sum(SIZES)


def test_readers_of_one_cold_file_share_its_fetch_however_long_it_takes(files, slow, mount):
    nas = slow()
    mounted = mount(source=nas.path)
    nas.hang("read")
    with ThreadPoolExecutor(4) as pool:
        reads = [pool.submit((mounted / "100000").read_bytes) for _ in range(4)]
        wait_until(lambda: nas.counters().faults, "the fetch to begin")
        wait_until(lambda: mounted.status()["source_seconds"] > 0.5, "the opens to be handed over")
        nas.heal()
        assert [read.result() for read in reads] == [files["100000"]] * 4
    assert nas.counters().read_bytes == 100_000


def test_a_change_right_after_a_cold_open_reaches_its_handle_or_leaves_it_whole(files, mount):
    """With a cache that is full, so that only an open handle earns a file its room."""
    mounted = mount("--cache-size=1M", "--ttl=inf")
    names = [name for name in files if name.startswith("many")]
    for name in names[:40]:
        assert (mounted / name).read_bytes() == files[name]
    for place, name in enumerate(names[40:]):
        path, expected = mounted / name, files[name]
        with opened(path) as fd:
            if place % 4 == 0:
                with opened(path, os.O_WRONLY) as writer:
                    os.pwrite(writer, b"new", 5)
                expected = expected[:5] + b"new" + expected[8:]
            elif place % 4 == 1:
                path.unlink()
            elif place % 4 == 2:
                path.rename(path := mounted / f"{name}.moved")
            else:
                os.truncate(path, 7)
                expected = expected[:7]
            assert os.pread(fd, MIB, 0) == expected
        assert place % 4 == 1 or path.read_bytes() == expected


def test_a_handle_that_stays_open_on_a_full_cache_outlives_its_file(source, files, mount):
    mounted = mount("--cache-size=1M")
    for number in range(40):
        assert (mounted / f"many{number}").read_bytes() == files[f"many{number}"]
    with opened(mounted / "100000") as fd:
        mounted.status()
        (source / "100000").unlink()
        assert os.pread(fd, MIB, 0) == files["100000"]


def test_kills_among_cold_opens_fail_no_reader_and_cache_no_wrong_byte(files, slow, mount):
    nas = slow(latency=0.01)
    mounted = mount(source=nas.path, expect="took over")

    def read(name):
        assert (mounted / name).read_bytes() == files[name]

    with ThreadPoolExecutor(4) as pool:
        for some in (list(files)[:60], list(files)[60:]):
            nas.reset()
            reads = [pool.submit(read, name) for name in some]
            wait_until(lambda: nas.counters().reads, "fetches to be under way")
            os.kill(mounted.pid, 9)
            for each in reads:
                each.result()
            dead = mounted.pid
            wait_until(lambda: mounted.adopt().pid != dead, "the next daemon")  # noqa: B023
    mounted.remount()
    for name in files:
        read(name)
    assert not mounted.report("verify", mounted.path)["bad_chunks"]


def test_a_handle_on_a_file_that_found_no_room_never_reads_a_later_files_copy(source, mount):
    """Its id is in no row and no shard, so only the journal tells the next daemon of it."""
    files = {name: noise(name, 500_000) for name in ("pinned", "held", "later")}
    for name, data in files.items():
        (source / name).write_bytes(data)
    settle(source)
    mounted = mount("--cache-size=1M", expect="took over")
    mounted.run("pin", mounted / "pinned")
    mounted.remount()
    with opened(mounted / "held") as fd:
        assert mounted.status()["cached_files"] == 1
        mounted.crash()
        mounted.run("unpin", mounted / "pinned")
        with opened(mounted / "later"):
            mounted.status()
        mounted.crash()
        assert os.pread(fd, MIB, 0) == files["held"]
