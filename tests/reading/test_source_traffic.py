"""How many bytes cross the link, as the source itself counts them."""

import os
import random
import shutil
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from reading.probes import check_limit, noise, opened
from reading.samples import SHARD
from reading.sites import Site
from rig.mounts import MIB, settle, wait_until

SHARDS = [f"shards/{number:02}" for number in range(40)]
LINK = {"latency": 0.002, "bandwidth": 100e6}


@pytest.fixture
def own_site(mount, slow, library):
    def start(*flags, **options):
        nas = slow(library)
        mounted = mount(*flags, source=nas.path, **options)
        return Site(library, mounted.path, mounted, nas)

    return start


def hit_share(at, names):
    """Of one pass over these shards."""
    at.fetched()
    at.warm(*names)
    return 1 - at.fetched() / (len(names) * SHARD)


def test_eight_readers_of_one_file_move_one_copy(site, library):
    at = site(library)
    at.nas.set_link(**LINK)
    data = (library / "large").read_bytes()

    def read_from_own_start(number):
        # O_DIRECT, or the kernel's page cache would do the sharing.
        with opened(at.seen / "large", os.O_RDONLY | os.O_DIRECT) as fd:
            for step in range(24):
                offset = (number // 2 * 6 + step) % 24 * MIB
                assert os.pread(fd, MIB, offset) == data[offset : offset + MIB]

    with ThreadPoolExecutor(8) as pool:
        list(pool.map(read_from_own_start, range(8)))
    assert len(data) <= at.fetched() <= 1.02 * len(data)


def test_a_look_at_the_tail_of_a_200_mb_file_moves_at_most_32_mb(site, library):
    at = site(library)
    at.nas.set_link(**LINK)
    with opened(at.seen / "huge") as fd:
        assert os.pread(fd, 4096, 200_000_000 - 4096) == noise("huge", 1_000_000)[-4096:]
    wait_until(lambda: at.nas.counters().open_files == 0, "the fill to end")
    assert at.fetched() <= 32e6


def test_an_open_file_fills_in_the_background(site, kit):
    at = site(kit)
    size = (kit / "big").stat().st_size
    with opened(at.seen / "big") as fd:
        os.pread(fd, 1, 0)
        wait_until(lambda: at.nas.counters().read_bytes == size, "the fill to finish")


def test_a_warm_read_asks_nothing_of_the_source(site, kit):
    at = site(kit)
    at.warm("big", "small")
    before = at.mount.status()
    at.nas.reset()
    at.warm("big", "small")
    counters, after = at.nas.counters(), at.mount.status()
    assert (counters.opens, counters.reads) == (0, 0)
    assert after["hits"] > before["hits"]
    assert (after["misses"], after["source_bytes"]) == (before["misses"], before["source_bytes"])
    passed_through = after["passthrough_opens"] - before["passthrough_opens"]
    assert passed_through == (after["read_path"] == "passthrough")


def test_the_cache_outlives_a_remount_of_itself_and_of_the_source(own_site):
    at = own_site()
    names = ["tree/plain", "sizes/1", f"sizes/{MIB}", "linked", *SHARDS[:3]]
    at.warm(*names)
    assert at.fetched() == sum((at.real / name).stat().st_size for name in names)
    at.mount.stop()
    at.nas.stop()
    at.nas.start()
    at.mount.start()
    at.fetched()
    at.warm(*names, "parts/linked")
    assert at.fetched() == 0


def test_a_damaged_or_lost_cache_costs_only_a_fetch(own_site):
    at = own_site(expect="damaged|cache")
    at.warm(*SHARDS[:3])
    at.mount.stop()
    flipped, cut, gone = at.mount.cache_files()
    with opened(flipped, os.O_WRONLY) as fd:
        os.pwrite(fd, b"damage", MIB + 7)
    os.truncate(cut, 1000)
    gone.unlink()
    at.mount.start()
    at.warm(*SHARDS[:3])
    shutil.rmtree(at.mount.cache / "cachefs-store/data")
    at.warm(*SHARDS[:5])


def test_epochs_hit_42_percent_of_twice_the_cache_and_a_new_dataset_takes_over(own_site):
    limit, rng = len(SHARDS) * SHARD // 2, random.Random(7)
    ordered, shuffled = (own_site("--cache-size", f"{limit // MIB}M") for _ in range(2))
    moving_on = own_site("--cache-size", "16M")
    old, new, others = SHARDS[:12], SHARDS[12:22], SHARDS[22:]
    moving_on.warm(*old)
    shares = {"in order": [], "shuffled": [], "new dataset": []}
    for _ in range(4):
        shares["in order"].append(hit_share(ordered, SHARDS))
        shares["shuffled"].append(hit_share(shuffled, rng.sample(SHARDS, len(SHARDS))))
        shares["new dataset"].append(hit_share(moving_on, new))
        check_limit(ordered.mount, limit)
        check_limit(shuffled.mount, limit)
    assert min(shares["in order"][2:] + shares["shuffled"][2:]) >= 0.42, shares
    assert shares["new dataset"][3] >= 0.9, shares

    moving_on.warm(*others)
    assert hit_share(moving_on, new) >= 0.8, "one pass over other files displaced the working set"
    assert hit_share(moving_on, new) >= 0.9


@pytest.mark.parametrize("row", [150_000, 1_200_000])
def test_shuffled_rows_of_a_file_that_does_not_fit_cost_little_more_than_themselves(own_site, row):
    """The kernel splits a row into reads in order, which must not pass for a stream."""
    at = own_site("--cache-size=8M")
    data = (at.real / "large").read_bytes()
    offsets = list(range(0, len(data), row))
    for epoch in range(2):
        random.Random(epoch).shuffle(offsets)
        with opened(at.seen / "large") as fd:
            os.posix_fadvise(fd, 0, 0, os.POSIX_FADV_DONTNEED)
            for offset in offsets:
                assert os.pread(fd, row, offset) == data[offset : offset + row]
        assert at.fetched() <= 1.2 * len(data)


@pytest.mark.parametrize("pause", [0, 0.004], ids=["eager", "behind_the_fill"])
def test_a_reader_that_skips_half_of_a_file_that_does_not_fit_fills_the_cache_slowly(
    own_site, pause
):
    at, size, piece, taken = own_site("--cache-size=64M"), 200_000_000, 128 << 10, 0
    with opened(at.seen / "huge") as fd:
        os.posix_fadvise(fd, 0, 0, os.POSIX_FADV_RANDOM)
        for start in range(0, size, 2 * piece):
            taken += len(os.pread(fd, piece, start))
            time.sleep(pause)
    assert at.fetched() <= 1.2 * taken


def test_files_that_are_closed_half_read_stop_the_fill_before_the_cache_is_full(
    source, slow, mount
):
    names, data = [f"{number}" for number in range(36)], noise("halves", 4 * MIB)
    for name in names:
        (source / name).write_bytes(data)
    settle(source)
    nas = slow()
    mounted = mount("--cache-size=48M", source=nas.path)
    for name in names:
        with opened(mounted / name) as fd:
            os.posix_fadvise(fd, 0, 0, os.POSIX_FADV_RANDOM)
            assert os.pread(fd, 2 * MIB, 0) == data[: 2 * MIB]
    assert nas.counters().read_bytes <= 1.2 * len(names) * 2 * MIB


def test_a_stream_that_does_not_fit_is_fetched_in_whole_chunks(own_site):
    """Each fetch costs a stat, and the kernel reads an eighth of a chunk at a time."""
    at = own_site("--cache-size=8M", "--no-passthrough")
    data = (at.real / "large").read_bytes()
    for _ in range(2):
        at.nas.reset()
        with opened(at.seen / "large") as fd:
            os.posix_fadvise(fd, 0, 0, os.POSIX_FADV_DONTNEED)
            assert b"".join(iter(lambda: os.read(fd, 64 << 10), b"")) == data
        assert at.nas.counters().getattrs <= 2 * len(data) // MIB


def test_a_reader_that_overtakes_another_leaves_it_its_window_while_there_is_no_room(own_site):
    at = own_site("--cache-size=8M")
    data = (at.real / "large").read_bytes()
    with opened(at.seen / "large", os.O_RDONLY | os.O_DIRECT) as fd:
        for end in len(data) - 6 * MIB, len(data):
            for offset in range(0, end, MIB // 8):
                assert os.pread(fd, MIB // 8, offset) == data[offset : offset + MIB // 8]
        time.sleep(0.3)
        at.fetched()
        for _ in range(5):
            assert os.pread(fd, 4096, len(data) - 4096) == data[-4096:]
            time.sleep(0.15)
    assert at.fetched() < MIB


def test_a_window_that_found_no_room_does_not_keep_its_file_uncached(mount, source):
    """The first reader stops half-way, with the rest of the file in its window."""
    size = 8 * MIB
    (source / "pinned").write_bytes(noise("pinned", 2 * size))
    (source / "file").write_bytes(data := noise("file", size))
    settle(source)
    mounted = mount("--cache-size", f"{2 * size + MIB // 2}")
    mounted.run("pin", mounted / "pinned")

    def read(end):
        with opened(mounted / "file", os.O_RDONLY | os.O_DIRECT) as fd:
            for offset in range(0, end, MIB // 8):
                assert os.pread(fd, MIB // 8, offset) == data[offset : offset + MIB // 8]

    with opened(mounted / "file"):
        read(size // 2)
        mounted.run("unpin", mounted / "pinned")
        mounted.run("flush", mounted / "pinned")
        for _ in range(2):
            read(size)
            time.sleep(0.3)  # the daemon hears of the last reads a little later
        wait_until(lambda: mounted.status()["cached_bytes"] == size, "the file to be cached", 15)
