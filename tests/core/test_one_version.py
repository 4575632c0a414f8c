"""Once a file's stamps have moved, no sample vouches for the rest of its cached bytes."""

import errno
import os
import time

import pytest

from core import states
from core.jobs import outcome
from core.states import EXPIRING, outwait_ttl
from reading.probes import noise, opened, read_all
from rig.mounts import MIB, settle, wait_until

OLD = noise("old", 8 * MIB)
LARGE = OLD * 3
MIDDLE = 4 * MIB + 5
READ_PATHS = pytest.mark.parametrize("flags", [(), ("--no-passthrough",)], ids=["passed", "served"])


@pytest.fixture(scope="module")
def aged(stock):
    """Call for a folder with an aged `data`. They are all made at once, to age together."""
    folders = [stock.folder() for _ in range(28)]
    for folder in folders:
        (folder / "data").write_bytes(OLD)
    settle(folders[-1])
    return folders.pop


def overwrite(path, offset=MIDDLE):
    with opened(path, os.O_WRONLY) as fd:
        os.pwrite(fd, b"from elsewhere", offset)


def by_chunk(fd, order):
    """With the kernel's pages as they are."""
    return {index: outcome(os.pread, fd, MIB, index * MIB) for index in order}


def is_of(version, chunks):
    return all(got in ("ESTALE", version[i * MIB : (i + 1) * MIB]) for i, got in chunks.items())


@READ_PATHS
@pytest.mark.parametrize("order", [range(9), range(8, -1, -1)], ids=["forwards", "backwards"])
def test_a_handle_never_mixes_the_old_middle_with_a_new_end(site, aged, flags, order):
    at = site(aged(), *EXPIRING, *flags)
    states.warm_up(at, "data")
    with opened(at.seen / "data") as fd:
        assert read_all(fd) == OLD
        overwrite(at.real / "data")
        states.append(at.real / "data")
        time.sleep(1)
        new, chunks = (at.real / "data").read_bytes(), by_chunk(fd, order)
        assert is_of(OLD, chunks) or is_of(new, chunks)
        at.check("data")


@pytest.mark.parametrize("change", [states.append, states.chmod, states.link])
def test_a_handle_never_mixes_cached_chunks_with_those_it_fetches_later(site, aged, change):
    at = site(aged(), *EXPIRING, expect="source")
    before = (at.real / "data").stat()
    at.nas.fail(errno.EIO, ops="read", match="data", offset=5 * MIB + 1)  # this stops the fill
    with opened(at.seen / "data") as fd:
        by_chunk(fd, range(4))
        for offset in (2 * MIB + 5, 7 * MIB):
            overwrite(at.real / "data", offset)
        os.utime(at.real / "data", ns=(before.st_atime_ns, before.st_mtime_ns))
        change(at.real / "data")
        at.nas.heal()
        outwait_ttl()
        new, chunks = (at.real / "data").read_bytes(), by_chunk(fd, range(7, -1, -1))
        assert is_of(OLD, chunks) or is_of(new, chunks)


@pytest.fixture
def large_log(site, stock):
    """Too large to be compared at once."""
    at = site(stock.folder(), *EXPIRING, "--no-passthrough")
    (at.real / "data").write_bytes(LARGE)
    settle(at.real)
    states.warm_up(at, "data")
    return at


@pytest.mark.parametrize("order", [range(25), range(24, -1, -1)], ids=["forwards", "backwards"])
def test_a_large_files_chunks_are_compared_when_they_are_next_read(large_log, order):
    at = large_log
    with opened(at.seen / "data") as fd:
        assert read_all(fd) == LARGE
        overwrite(at.real / "data")
        states.append(at.real / "data")
        time.sleep(1)
        new, chunks = (at.real / "data").read_bytes(), by_chunk(fd, order)
        assert is_of(LARGE, chunks) or is_of(new, chunks)
        at.check("data")


def test_following_an_append_reads_only_the_ends_of_a_large_log_again(large_log):
    at = large_log
    with opened(at.seen / "data") as fd:
        at.fetched()
        states.append(at.real / "data")
        wait_until(lambda: os.pread(fd, 100, len(LARGE)) == b"one more record\n", "the new line")
        assert at.fetched() < 3 * MIB
        assert read_all(fd) == (at.real / "data").read_bytes()
    at.fetched()
    at.check("data")
    assert at.fetched() == 0


@READ_PATHS
@pytest.mark.parametrize("writer_stays", [False, True])
def test_an_overwrite_elsewhere_shows_though_a_stream_of_writes_hides_it(
    site, aged, flags, writer_stays
):
    at = site(aged(), *EXPIRING, *flags)
    states.warm_up(at, "data")
    at.nas.set_link(latency=0.002)
    with opened(at.seen / "data") as reader, opened(at.seen / "data", os.O_WRONLY) as writer:
        for number in range(60):
            os.pwrite(writer, b"ours" * 100, 400 * number)
            if number == 45:
                overwrite(at.real / "data")
        if not writer_stays:
            os.dup2(reader, writer)
        at.nas.set_link(latency=0)
        new = (at.real / "data").read_bytes()
        wait_until(lambda: is_of(new, by_chunk(reader, range(8))), "the reader to see it", 5)
        assert (at.seen / "data").read_bytes() == new


@pytest.mark.parametrize("then", ["nothing", "remount", "crash"])
def test_an_overwrite_elsewhere_shows_in_a_file_that_was_streamed_and_closed(
    mount, slow, source, then
):
    mounted = mount("--ttl", "2s", source=slow(latency=0.002).path, expect="took over")
    with open(mounted / "log", "wb", buffering=0) as log:
        for number in range(100):
            log.write(b"ours" * 100)
            if number == 70:
                overwrite(source / "log", 5)
    time.sleep(0.6)  # the ledger is saved by then
    {"nothing": lambda: None, "remount": mounted.remount, "crash": mounted.crash}[then]()
    wait_until(lambda: (mounted / "log").read_bytes() == (source / "log").read_bytes(), "it", 5)


@READ_PATHS
def test_utime_shows_at_once_on_a_file_that_was_rewritten_under_a_reader(site, aged, flags):
    at = site(aged(), "--ttl", "1h", *flags)
    states.warm_up(at, "data")
    with opened(at.seen / "data"):
        (at.real / "data").write_bytes(b"rewritten")
        os.utime(at.seen / "data", (5, 7))
        found = (at.seen / "data").stat()
        assert (found.st_mtime, found.st_size) == (7, len(b"rewritten"))


@pytest.mark.parametrize("change", ["append", "rewrite"])
def test_what_a_handle_read_before_its_file_rested_tells_an_append_from_a_rewrite(
    site, stock, change
):
    """Nothing of it is cached, as the job reads no more until the next change."""
    at = site(stock.folder(), *EXPIRING, "--no-fill", expect="changed")
    (at.real / "log").write_bytes(b"first")
    with opened(at.seen / "log") as fd:
        assert os.read(fd, 100) == b"first"
        settle(at.real)
        assert os.read(fd, 100) == b""
        with open(at.real / "log", "ab" if change == "append" else "r+b") as log:
            log.write(b" and more")
        outwait_ttl()
        if change == "append":
            assert os.read(fd, 100) == b" and more"
        else:
            assert outcome(os.read, fd, 100) in (b"", "ESTALE")


@pytest.mark.parametrize("offset", [0, 5], ids=["across the end", "at the end"])
def test_a_handle_from_before_its_file_rested_sees_an_append_without_an_fstat(site, stock, offset):
    at = site(stock.folder(), *EXPIRING)
    (at.real / "log").write_bytes(b"first")
    with opened(at.seen / "log") as fd:
        settle(at.real)
        at.check("log")
        assert os.pread(fd, 100, 0) == b"first"
        with open(at.real / "log", "ab") as log:
            log.write(b" and more")
        outwait_ttl()
        assert os.pread(fd, 100, offset) == b"first and more"[offset:]
