"""What a job makes in bulk, as tar does: the engine sets its times and closes it too."""

import errno
import itertools
import os
import shutil
import signal
import subprocess
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from reading.probes import fails_with, noise, opened
from rig.jobs import outcome
from rig.mounts import descriptors_under, wait_until

NEW = os.O_WRONLY | os.O_CREAT | os.O_EXCL
TTL = 1


@pytest.fixture
def at(site, stock):
    return site(stock.folder(), "--ttl", str(TTL))


def begin_bulk(folder):
    """The next file is one of a bulk, unless the machine is very busy. That must not matter."""
    for number in range(20):
        os.close(os.open(folder / f"empty{number}", NEW, 0o644))


def test_each_file_shows_its_bytes_and_times_at_once(at):
    begin_bulk(at.seen)
    looks = (os.fstat, lambda fd: os.stat(at.seen / name), lambda fd: os.listdir(at.seen), id)
    for number in range(12):
        name, data = str(number), noise(number, 9000)
        with opened(at.seen / name, NEW) as fd:
            os.write(fd, data[:5000])
            os.write(fd, data[5000:])
            os.utime(fd, ns=(number, -(10**9) - number))
            looks[number % len(looks)](fd)
        for found in (at.seen / name).stat(), (at.real / name).stat():
            assert (found.st_size, found.st_mtime_ns) == (len(data), -(10**9) - number)
        assert (at.seen / name).read_bytes() == (at.real / name).read_bytes() == data


@pytest.mark.parametrize("call", ["write", "setattr", "flush"])
def test_the_sources_error_reaches_the_call_that_met_it(at, call):
    at.nas.fail(errno.EDQUOT, ops=call, match="full")
    begin_bulk(at.seen)
    fd = os.open(at.seen / "full", NEW, 0o644)
    with fails_with(errno.EDQUOT):
        os.write(fd, b"data")
        os.utime(fd, (1, 1))
        os.close(fd)
    if call != "flush":
        os.close(fd)
    assert (at.seen / "full").read_bytes() == (b"" if call == "write" else b"data")


def test_a_write_after_a_close_that_was_not_the_last_is_flushed_too(at):
    begin_bulk(at.seen)
    fd = os.open(at.seen / "twice", NEW, 0o644)
    os.write(fd, b"first")
    os.close(os.dup(fd))
    os.write(fd, b" second")
    at.nas.fail(errno.ENOSPC, ops="flush", match="twice", times=1)
    os.fstat(fd)
    with fails_with(errno.ENOSPC):
        os.close(fd)
    assert (at.real / "twice").read_bytes() == b"first second"


def test_an_overwrite_elsewhere_between_two_writes_shows_within_the_ttl(at):
    begin_bulk(at.seen)
    with opened(at.seen / "shared", NEW) as fd:
        os.write(fd, b"a" * 8192)
        with opened(at.real / "shared", os.O_WRONLY) as its:
            os.write(its, b"b" * 8192)
        os.write(fd, b"c" * 8192)
    wait_until(lambda: (at.seen / "shared").read_bytes() == b"b" * 8192 + b"c" * 8192, "it")


def test_a_script_runs_on_the_source_as_soon_as_it_is_closed(site, stock):
    at = site(stock.folder(), slow=False)
    begin_bulk(at.seen)
    for number in range(5):
        with open(at.seen / f"script{number}", "wb", buffering=0) as file:
            file.write(b"#!/bin/sh\n")
        (at.real / f"script{number}").chmod(0o755)
        assert subprocess.call(at.real / f"script{number}") == 0


def test_a_file_goes_on_if_the_daemon_is_killed_between_its_writes(mount, source):
    mounted = mount(expect="took over")
    begin_bulk(mounted.path)
    with opened(mounted / "only for reading", NEW, 0o444) as fd:
        os.write(fd, b"before")
        os.kill(mounted.pid, signal.SIGKILL)
        os.write(fd, b" and after")
        assert os.path.samestat(os.fstat(fd), (mounted / "only for reading").stat())
    mounted.adopt()
    for folder in source, mounted.path:
        assert (folder / "only for reading").read_bytes() == b"before and after"
    wait_until(lambda: not list(descriptors_under(mounted.pid, source)), "all to be closed")


def test_a_folder_can_be_removed_as_soon_as_its_files_are_closed(at):
    (at.seen / "tree").mkdir()
    begin_bulk(at.seen / "tree")
    shutil.rmtree(at.seen / "tree")
    assert os.listdir(at.real) == []
    wait_until(lambda: not at.nas.counters().open_files, "all to be closed")


def test_each_file_has_its_mode_and_each_create_its_own_error(at):
    (at.seen / "sub").mkdir()
    at.nas.fail(errno.EIO, ops="create", match="doubtful", times=1, after=True)
    begin_bulk(at.seen / "sub")
    for mask in 0o077, 0o777, 0o022:
        os.umask(mask)
        os.close(os.open(at.seen / f"sub/{mask}", NEW, 0o666))
        assert (at.real / f"sub/{mask}").stat().st_mode & 0o777 == 0o666 & ~mask
    with fails_with(errno.EPERM):
        os.open(at.seen / "sub/.cachefs-kept-0", NEW, 0o644)
    with fails_with(errno.EIO):
        os.open(at.seen / "sub/doubtful", NEW, 0o644)
    assert sorted(os.listdir(at.seen / "sub")) == sorted(os.listdir(at.real / "sub"))


@pytest.mark.parametrize("flags", [NEW, NEW & ~os.O_EXCL])
def test_a_name_that_another_machine_takes_first_is_not_made_again(at, flags):
    at.nas.hang("create", match="raced")
    with ThreadPoolExecutor(1) as pool:
        begin_bulk(at.seen)
        opening = pool.submit(outcome, os.open, at.seen / "raced", flags, 0o644)
        wait_until(lambda: at.nas.counters().faults, "the create to reach the source")
        (at.real / "raced").write_bytes(b"theirs")
        at.nas.heal()
        assert opening.result() == "EEXIST" if flags == NEW else not os.close(opening.result())
    assert (at.real / "raced").read_bytes() == (at.seen / "raced").read_bytes() == b"theirs"


def test_no_create_fails_whenever_the_daemon_ends(mount, slow, source):
    mounted = mount(source=slow(latency=0.001).path, expect="took over")
    is_over = threading.Event()

    def unpack():
        for number in itertools.takewhile(lambda _: not is_over.is_set(), itertools.count()):
            with opened(mounted / str(number), NEW, 0o444) as fd:
                os.write(fd, b"%d" % number)
        return number + 1

    with ThreadPoolExecutor(1) as pool:
        job = pool.submit(unpack)
        try:
            for end in mounted.crash, mounted.crash, mounted.restart:
                enough = len(os.listdir(source)) + 25
                wait_until(lambda: job.done() or len(os.listdir(source)) > enough, "a bulk")  # noqa: B023
                end()
        finally:
            is_over.set()
    found = {path.name: path.read_text() for path in source.iterdir()}
    assert found == {str(number): str(number) for number in range(job.result())}


def test_bulks_that_the_source_keeps_waiting_hold_up_no_other_request(at):
    begin_bulk(at.seen)
    fds = [os.open(at.seen / f"stuck{number}", NEW, 0o644) for number in range(40)]
    at.nas.hang("write")
    with ThreadPoolExecutor(len(fds)) as pool:
        try:
            writes = [pool.submit(os.write, fd, b"data") for fd in fds]
            wait_until(lambda: at.nas.counters().faults >= 8, "the writes to reach the source")
            assert (at.seen / "empty0").read_bytes() == b""
        finally:
            at.nas.heal()
        assert [write.result() for write in writes] == [4] * len(fds)
    for fd in fds:
        os.close(fd)
