"""Open files stay cached, the size limit is hard, and space never fails a read."""

import contextlib
import os
import random
from concurrent.futures import ThreadPoolExecutor

import pytest

from reading.probes import check_limit, forget, mapped_and_closed, noise, opened, read_all
from reading.samples import SHARD
from rig.mounts import MIB, wait_until

LIMIT = 8 * MIB
SHARDS = [f"shards/{number:02}" for number in range(40)]


@pytest.fixture
def at(site, library):
    at = site(library, "--cache-size", "8M")
    await_no_pins(at)
    at.mount.run("flush", at.mount.path)
    return at


def await_no_pins(at):
    wait_until(lambda: at.mount.status()["pinned_bytes"] == 0, "the last pin to go")


def churn(at):
    """Hold more open than the cache has room for, which takes the room of any unpinned file."""
    with contextlib.ExitStack() as stack:
        for name in SHARDS[10:18]:
            fd = stack.enter_context(opened(at.seen / name))
            assert read_all(fd) == (at.real / name).read_bytes()
            check_limit(at.mount, LIMIT)
    at.warm(*SHARDS[18:22])
    # Readers displace nothing once a chunk was fetched in vain, in so small a cache. This does.
    at.mount.run("warm", *(at.seen / name for name in SHARDS[22:26]))


def test_an_open_file_is_never_fetched_twice_while_it_fits(at):
    at.warm(SHARDS[0])
    with opened(at.seen / SHARDS[0]) as opened_warm, opened(at.seen / SHARDS[1]) as opened_cold:
        read_all(opened_cold)
        assert at.fetched() == 2 * SHARD
        churn(at)
        status = at.mount.status()
        assert status["pinned_bytes"] >= 2 * SHARD
        assert status["evictions"] > 0
        at.fetched()
        assert [read_all(opened_warm), read_all(opened_cold)] == [noise(n, SHARD) for n in (0, 1)]
        assert at.fetched() == 0


def test_six_times_the_cache_open_at_once_reads_right_within_the_limit(at):
    assert len(SHARDS) * SHARD >= 6 * LIMIT
    with contextlib.ExitStack() as stack, ThreadPoolExecutor(4) as pool:
        handles = [stack.enter_context(opened(at.seen / name)) for name in SHARDS]
        for _ in range(2):
            for name, data in zip(SHARDS, pool.map(read_all, handles), strict=True):
                assert data == (at.real / name).read_bytes()
                check_limit(at.mount, LIMIT)
        status = at.mount.status()
        assert status["open_handles"] == len(SHARDS)
        assert LIMIT / 2 < status["pinned_bytes"] <= status["capacity_bytes"] == LIMIT


def test_a_file_larger_than_the_cache_hits_in_proportion(at):
    data, rng, reads, hits = (at.real / "large").read_bytes(), random.Random(1), 150, 0
    with opened(at.seen / "large") as fd:
        assert read_all(fd) == data
        os.posix_fadvise(fd, 0, 0, os.POSIX_FADV_RANDOM)
        at.fetched()
        for offset in rng.sample(range(0, len(data), 4096), reads):
            forget(fd)
            assert os.pread(fd, 4096, offset) == data[offset : offset + 4096]
            hits += at.fetched() == 0
            check_limit(at.mount, LIMIT)
    assert hits / reads >= 0.6 * LIMIT / len(data)


@pytest.mark.parametrize("start", ["cold", "warm"])
def test_a_mapping_outlives_its_descriptor_a_full_cache_and_a_flush(at, start):
    if start == "warm":
        at.warm(SHARDS[0])
    with mapped_and_closed(at.seen / SHARDS[0]) as read_mapping:
        if start == "cold":
            assert read_mapping() == noise(0, SHARD)
        churn(at)
        spared = at.mount.report("flush", at.mount.path)["spared"]
        assert str(at.seen / SHARDS[0]) in [entry["path"] for entry in spared]
        status = at.mount.status()
        assert status["cached_bytes"] >= status["pinned_bytes"] >= SHARD
        at.fetched()
        assert read_mapping() == noise(0, SHARD)
        assert at.fetched() == 0


def test_flush_frees_what_lies_under_its_path_and_spares_open_files(at):
    at.warm(*SHARDS[:3], "linked")
    with opened(at.seen / SHARDS[0]) as fd:
        wait_until(lambda: at.mount.status()["open_handles"] == 1, "the other handles to close")
        flushed = at.mount.report("flush", at.seen / "shards")
        assert flushed["spared"] == [{"path": str(at.seen / SHARDS[0]), "reason": "open"}]
        assert (flushed["freed_files"], flushed["freed_bytes"]) == (2, 2 * SHARD)
        assert (flushed["spared_files"], flushed["spared_bytes"]) == (1, SHARD)
        at.fetched()
        assert read_all(fd) == noise(0, SHARD)
        at.warm("linked")
        assert at.fetched() == 0
    at.warm(*SHARDS[:3])
    assert at.fetched() == 2 * SHARD
