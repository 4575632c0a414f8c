"""Large files on their way: replies before stores, kills in between, and data that does not fit."""

import os
import random
import signal

import pytest

from core.jobs import outcome
from reading.probes import forget, noise, opened, read_all
from rig.mounts import MIB, is_running, settle, wait_until

SIZE, ROW, SHARDS = 24 * MIB, 100_000, 12
DATA = noise("transfers", SIZE)


@pytest.fixture(scope="module")
def aged(stock):
    root = stock.folder()
    for name in "data", "rewritten":
        (root / name).write_bytes(DATA)
    (root / "long").write_bytes(DATA * 6)
    for number in range(SHARDS):
        (root / str(number)).write_bytes(DATA[: 4 * MIB])
    settle(root)
    return root


@pytest.fixture
def disk(slow, work):
    (work / "platter").mkdir()
    return slow(work / "platter")


def test_a_daemon_killed_between_reply_and_store_leaves_no_wrong_chunk(mount, slow, aged, disk):
    nas = slow(aged)
    mounted = mount(source=nas.path, cache=disk.path / "cache", expect="took over|cache disk")
    nas.hang(ops="read")
    with opened(mounted / "data") as fd:
        wait_until(lambda: nas.counters().faults, "the first fetch")
        disk.hang(ops="write", match=".chunks")
        nas.heal()
        assert os.pread(fd, 4096, 0) == DATA[:4096]
        wait_until(lambda: disk.counters().faults, "its store")
        assert not any(os.stat(path).st_blocks for path in disk.backing.rglob("*.chunks"))
        os.kill(mounted.pid, signal.SIGKILL)
        wait_until(lambda: not is_running(mounted.pid), "the daemon to die")
        disk.heal()
        forget(fd)
        assert read_all(fd) == DATA
    assert mounted.report("verify", mounted.path)["bad_chunks"] == 0


def test_the_next_daemon_has_the_chunks_that_were_ready(mount, slow, aged):
    nas = slow(aged)
    mounted = mount("--cache-size=12M", source=nas.path, expect="took over")
    with opened(mounted / "data") as fd:
        wait_until(lambda: mounted.status()["cached_bytes"] >= 11 * MIB, "the fill")
        mounted.crash()
        nas.reset()
        assert read_all(fd) == DATA
    assert nas.counters().read_bytes <= SIZE - 10 * MIB


def test_a_slow_cache_disk_gets_less_to_store_and_holds_no_reader_back(mount, aged, disk):
    mounted = mount(source=aged, cache=disk.path / "cache")
    disk.set_link(latency=0, bandwidth=2e6)
    with open(mounted / "long", "rb", buffering=0) as file:
        for _ in range(6):
            assert b"".join(file.read(MIB) for _ in range(SIZE // MIB)) == DATA
    disk.set_link(latency=0, bandwidth=0)
    assert mounted.status()["cached_bytes"] < 5 * SIZE


def test_reads_that_find_no_room_never_get_a_later_version(mount, aged):
    mounted = mount("--cache-size=1M", "--ttl=1h", source=aged)
    offsets = random.Random(1).sample(range(2 * MIB, SIZE, MIB // 2), 40)
    with opened(mounted / "rewritten") as fd:
        for offset in offsets[:20]:
            assert os.pread(fd, 4096, offset) == DATA[offset : offset + 4096]
        with opened(aged / "rewritten", os.O_WRONLY) as elsewhere:
            os.pwrite(elsewhere, DATA[::-1], 0)
        assert {outcome(os.pread, fd, 4096, offset) for offset in offsets[20:]} <= {"ESTALE", "EIO"}


def test_rows_of_shards_that_do_not_fit_do_not_displace_each_other(mount, slow, aged):
    nas = slow(aged)
    mounted = mount("--cache-size=16M", source=nas.path)
    rows = [(str(n), offset) for n in range(SHARDS) for offset in range(0, 4 * MIB - ROW, ROW)]

    def epoch(root, seed):
        nas.reset()
        for name, offset in random.Random(seed).sample(rows, len(rows)):
            with opened(root / name) as fd:
                forget(fd)
                assert os.pread(fd, ROW, offset) == DATA[offset : offset + ROW]
        return nas.counters().read_bytes

    epoch(mounted.path, 0)
    assert epoch(mounted.path, 1) <= 1.2 * epoch(nas.path, 1)
