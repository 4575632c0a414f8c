"""The engine serves a stream of writes by itself, under a delegation."""

import concurrent.futures
import contextlib
import errno
import mmap
import os
import random
import threading

import pytest

from cachefs.system import syscalls
from reading.probes import fails_with, mapped_and_closed, noise, opened, read_all
from rig.mounts import MIB, drop_pages, wait_until

NEW = os.O_WRONLY | os.O_CREAT
MODES = pytest.mark.parametrize("flags", [NEW, NEW | os.O_APPEND], ids=["plain", "appending"])


@pytest.fixture
def at(site, kit):
    """With a delay, so that a stream's first writes are watched and its later ones are not."""
    visited = site(kit, "--ttl", "inf")
    visited.nas.set_link(latency=0.002)
    return visited


def stream(fd, seed, count=12, size=100):
    """Enough writes for a delegation, which is still on when this returns."""
    data = noise(seed, count * size)
    for start in range(0, len(data), size):
        assert os.write(fd, data[start : start + size]) == size
    return data


@MODES
def test_each_write_of_a_stream_is_on_the_source_and_ends_up_cached(at, flags):
    rng, expected = random.Random(0), b""
    with opened(at.seen / "log", flags) as fd:
        for number in range(60):
            data = noise(number, rng.choice([1, 100, 100, 4096, 5000, 70_000, MIB + 1]))
            assert os.write(fd, data) == len(data)
            expected += data
            assert (at.real / "log").stat().st_size == len(expected)
    assert (at.real / "log").read_bytes() == expected
    at.check("log")
    assert at.fetched() == 0


@MODES
def test_every_way_to_look_shows_a_stream_at_once(at, flags):
    path, expected = at.seen / "log", b""

    def mapped():
        with opened(path) as fd, mmap.mmap(fd, 0, access=mmap.ACCESS_READ) as mapping:
            return mapping[:]

    def listed():
        # A listing tells the kernel a size, by which it places the next append.
        os.listdir(at.seen)
        assert syscalls.stat_at(fd, b"", syscalls.AT_HAND).size == len(expected)
        return expected

    def uncached():
        os.posix_fadvise(fd, 0, 0, os.POSIX_FADV_DONTNEED)
        with opened(path) as reader:
            return os.pread(reader, len(expected), 0)

    with opened(path, flags) as fd:
        for number, look in enumerate([listed, path.read_bytes, listed, mapped, uncached]):
            expected += stream(fd, number, count=40)
            assert look() == expected
        expected += stream(fd, "end")
        assert os.fstat(fd).st_size == os.lseek(fd, 0, os.SEEK_CUR) == len(expected)
    assert (at.real / "log").read_bytes() == expected
    assert path.read_bytes() == expected


def test_readers_that_come_and_go_see_all_that_a_stream_has_written(at):
    path, content = at.seen / "log", noise("log", 40_000)
    written, wrong, done = [0], [], threading.Event()

    def keep_reading():
        while not done.wait(0.03):
            least = written[0]
            drop_pages(path)
            if len(found := path.read_bytes()) < least or not content.startswith(found):
                wrong.append((least, len(found)))

    with opened(path, NEW | os.O_APPEND) as fd:
        (reader := threading.Thread(target=keep_reading)).start()
        try:
            while written[0] < len(content):
                written[0] += os.write(fd, content[written[0] : written[0] + 100])
        finally:
            done.set()
            reader.join()
    assert wrong == []
    assert path.read_bytes() == (at.real / "log").read_bytes() == content


def test_other_changes_between_the_writes_of_a_stream_keep_their_order(at):
    with opened(at.seen / "log", NEW) as fd:
        expected = bytearray(stream(fd, 0))
        os.pwrite(fd, b"header", 0)
        expected[:6] = b"header"
        expected += stream(fd, 1)
        os.ftruncate(fd, 1500)
        expected[1500:] = bytes(len(expected) - 1500)
        expected += stream(fd, 2)
        (at.seen / "log").rename(at.seen / "moved")
        expected += stream(fd, 3)
        with opened(at.seen / "moved", os.O_WRONLY | os.O_APPEND) as other:
            os.write(other, b"lost to the next write")
        expected += stream(fd, 4)
    assert (at.real / "moved").read_bytes() == expected
    at.check("moved")
    assert at.fetched() == 0


@MODES
@pytest.mark.parametrize("applied", [False, True])
def test_an_error_in_a_stream_reaches_the_write_that_met_it(at, flags, applied):
    with opened(at.seen / "log", flags) as fd:
        expected = stream(fd, 0)
        at.nas.fail(errno.EDQUOT, ops="write", match="log", times=1, after=applied)
        with fails_with(errno.EDQUOT):
            os.write(fd, b"refused")
        assert (at.real / "log").read_bytes() == expected + b"refused" * applied
        expected += b"refused" * (applied and bool(flags & os.O_APPEND)) + stream(fd, 1)
    assert (at.real / "log").read_bytes() == expected
    at.check("log")


def test_an_error_at_close_reaches_a_stream_that_was_synced_on_its_way(at):
    fd = os.open(at.seen / "log", NEW)
    stream(fd, 0)
    os.fsync(fd)
    os.write(fd, b"after the sync")
    at.nas.fail(errno.EDQUOT, ops="flush", match="log", times=1)
    with fails_with(errno.EDQUOT):
        os.close(fd)


def test_a_stream_of_appends_goes_on_after_another_appender(at):
    with opened(at.seen / "log", NEW | os.O_APPEND) as fd:
        expected = stream(fd, 0)
        with opened(
            at.nas.path / at.seen.relative_to(at.mount.path) / "log", NEW | os.O_APPEND
        ) as its:
            os.write(its, b"from elsewhere")
        expected += b"from elsewhere" + stream(fd, 1)
        assert (at.seen / "log").read_bytes() == expected
    assert (at.real / "log").read_bytes() == expected


def test_a_stream_waits_for_a_hung_source_and_holds_up_no_reader(at):
    at.warm("small")
    with opened(at.seen / "log", NEW | os.O_APPEND) as fd:
        expected = stream(fd, 0)
        at.nas.hang(ops="write", match="log")
        (writer := threading.Thread(target=stream, args=(fd, 1))).start()
        try:
            wait_until(lambda: at.nas.counters().faults, "the write to hang")
            at.check("small")
            assert (at.real / "log").read_bytes() == expected
            assert writer.is_alive()
        finally:
            at.nas.heal()
            writer.join()
    assert (at.real / "log").read_bytes() == expected + noise(1, 1200)
    at.check("log")


def test_many_streams_at_once_all_arrive(at):
    def write(number):
        with opened(at.seen / f"log{number}", NEW) as fd:
            stream(fd, number, count=40)

    writers = [threading.Thread(target=write, args=(number,)) for number in range(12)]
    for writer in writers:
        writer.start()
    for writer in writers:
        writer.join()
    for number in range(12):
        assert (at.real / f"log{number}").read_bytes() == noise(number, 4000)
        at.check(f"log{number}")


def test_a_writer_reads_its_scattered_writes_from_the_cache(at):
    at.warm("big")
    at.fetched()
    rng, expected = random.Random(0), bytearray((at.real / "big").read_bytes())
    with opened(at.seen / "big", os.O_RDWR) as fd:
        for number in range(40):
            offset, data = rng.choice([0, MIB - 50, len(expected) - 50]), noise(number, 100)
            os.pwrite(fd, data, offset)
            expected[offset : offset + 100] = data
            if number % 8 == 7:
                os.posix_fadvise(fd, 0, 0, os.POSIX_FADV_DONTNEED)
                assert read_all(fd) == expected
    at.check("big")
    assert at.fetched() == 0


def test_a_mapping_that_outlives_its_descriptor_shows_each_write(at):
    at.warm("sub/inner")
    with contextlib.ExitStack() as stack:
        read_mapping = stack.enter_context(mapped_and_closed(at.seen / "sub/inner"))
        fd = stack.enter_context(opened(at.seen / "sub/inner", os.O_WRONLY))
        for number in range(12):
            os.pwrite(fd, b"%08d" % number, 0)
            assert read_mapping()[:8] == b"%08d" % number


def test_a_stream_in_place_over_held_missing_and_empty_chunks_matches_a_model(at):
    rng = random.Random(0)
    with opened(at.seen / "big", os.O_RDWR) as fd:
        os.pread(fd, 1, 0)
        expected = bytearray((at.real / "big").read_bytes()) + bytes(3 * MIB)
        os.ftruncate(fd, len(expected))
        for number in range(12):
            offset = rng.randrange(len(expected) + MIB)
            for _ in range(8):
                data = noise(number, rng.choice([1, 5000, 300_000]))
                os.pwrite(fd, data, offset)
                expected += bytes(max(0, offset - len(expected)))
                expected[offset : offset + len(data)] = data
                offset = max(0, offset + rng.choice([len(data), len(data), -70_000, 200_000]))
    assert (at.real / "big").read_bytes() == expected
    at.check("big")
    at.mount.run("verify", at.mount.path)


@pytest.mark.parametrize("writes_before", [1, 2, 3, 30])
def test_an_overwrite_elsewhere_in_a_watched_stream_shows(site, kit, writes_before):
    at = site(kit, "--ttl", "1", slow=False)
    with opened(at.seen / "log", NEW) as fd:
        stream(fd, 0, count=writes_before)
        # A change within one tick of the clock could leave the same stamps.
        stamped = (at.real / "log").stat().st_ctime_ns
        with opened(at.real / "log", os.O_WRONLY) as its:
            while os.fstat(its).st_ctime_ns == stamped:
                os.pwrite(its, b"elsewhere", 0)
        stream(fd, 1)
    expected = (at.real / "log").read_bytes()
    assert expected.startswith(b"elsewhere")
    wait_until(lambda: (at.seen / "log").read_bytes() == expected, "the other machine's bytes")


def test_a_close_that_fails_leaves_no_copy_of_what_the_source_may_lack(at):
    fd = os.open(at.seen / "log", NEW)
    size = len(stream(fd, 0))
    at.nas.fail(errno.ENOSPC, ops="flush", match="log", times=1)
    with fails_with(errno.ENOSPC):
        os.close(fd)
    assert (at.seen / "log").read_bytes() == (at.real / "log").read_bytes()
    assert at.fetched() == size


@MODES
def test_kills_in_a_stream_lose_no_write_and_leave_no_wrong_chunk(mount, source, flags):
    mounted, done, blocks = mount("--ttl", "inf", expect="took over"), threading.Event(), []

    def write():
        with opened(mounted / "stream", flags) as fd:
            while not done.wait(0.002):
                blocks.append(block := noise(len(blocks), 30_001))
                assert os.write(fd, block) == len(block)

    with concurrent.futures.ThreadPoolExecutor() as pool:
        writer = pool.submit(write)
        try:
            for turn in range(3):
                enough = len(blocks) + 40
                wait_until(lambda n=enough: len(blocks) > n or writer.done(), "more writes")
                if turn < 2:
                    mounted.crash()
        finally:
            done.set()
        writer.result()
    assert (source / "stream").read_bytes() == b"".join(blocks)
    drop_pages(mounted / "stream")
    assert (mounted / "stream").read_bytes() == b"".join(blocks)
