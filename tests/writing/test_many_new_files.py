"""What a job makes in bulk, as tar does: the engine sets its times and closes it too."""

import errno
import os
import shutil
import signal
import subprocess

import pytest

from reading.probes import fails_with, noise, opened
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
