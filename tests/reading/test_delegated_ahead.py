"""After a few opens in a folder, its other small files open without Python: stored or not."""

import contextlib
import ctypes
import os
import time
from concurrent.futures import ThreadPoolExecutor, wait

import pytest

from reading.probes import noise, opened
from rig.mounts import settle, wait_until

COUNT, SIZE = 80, 20_000
NAMES = [f"file{number:02}" for number in range(COUNT)]
_SEIZE, _INTERRUPT, _DETACH, _ANY_THREAD = 0x4206, 0x4207, 17, 0x40000000


@pytest.fixture
def files(source):
    files = {name: noise(name, SIZE * bool(number % 20)) for number, name in enumerate(NAMES, 1)}
    for name, data in files.items():
        (source / name).write_bytes(data)
    settle(source)
    return files


@contextlib.contextmanager
def event_loop_stopped(mounted):
    """Only that thread of the daemon, and while it waits, so that it holds no lock."""
    ptrace, pid = ctypes.CDLL(None).ptrace, mounted.pid
    while True:
        assert not ptrace(_SEIZE, pid, None, None) and not ptrace(_INTERRUPT, pid, None, None)
        os.waitpid(pid, _ANY_THREAD)
        with open(f"/proc/{pid}/syscall") as call:
            if call.read().split()[0] in ("232", "281", "22"):  # the kinds of epoll_wait
                break
        ptrace(_DETACH, pid, None, None)
        time.sleep(0.01)
    try:
        yield
    finally:
        ptrace(_DETACH, pid, None, None)


def opens_without_python(mounted, files, name, seconds=10):
    with ThreadPoolExecutor(1) as pool:
        with event_loop_stopped(mounted):
            reading = pool.submit((mounted / name).read_bytes)
            was_answered = bool(wait([reading], seconds).done)
        assert reading.result() == files[name]
    return was_answered


@pytest.fixture(params=["cold", "remounted"])
def ahead(request, files, mount):
    """A mount on which the second half of the files is delegated, and has not been opened."""
    mounted = mount("--ttl=inf", "--no-fill", expect="damaged|dropped|took over")
    if request.param == "remounted":
        mounted.run("warm", mounted.path)
        mounted.remount()
    mounted.is_cold = request.param == "cold"
    for name in os.listdir(mounted.path):
        (mounted / name).stat()
    first = iter(NAMES[: COUNT // 2])
    wait_until(lambda: opens_without_python(mounted, files, next(first), 0.3), "the delegations")
    return mounted


def test_they_open_while_python_is_stopped_and_are_fetched_once(files, ahead):
    rest, before = NAMES[COUNT // 2 :], ahead.status()["source_bytes"]
    assert all(opens_without_python(ahead, files, name) for name in rest)
    fetched = ahead.status()["source_bytes"] - before
    assert fetched == ahead.is_cold * sum(len(files[name]) for name in rest)
    ahead.remount()
    assert {name: (ahead / name).read_bytes() for name in rest} == {n: files[n] for n in rest}
    assert ahead.status()["source_bytes"] == 0


def test_a_long_folder_that_nobody_has_listed_needs_no_more_opens_for_that(source, files, mount):
    for number in range(30_000):
        os.mknod(source / f"other{number}")
    settle(source)
    mounted = mount("--ttl=inf", "--no-fill")

    def is_delegated(name):
        (mounted / name).stat()
        return opens_without_python(mounted, files, name, 0.3)

    assert any(map(is_delegated, NAMES[:19]))


def test_our_own_changes_before_and_after_their_first_open_show(files, ahead):
    for place, name in enumerate(NAMES[COUNT // 2 : -1]):
        path, expected = ahead / name, files[name]
        with contextlib.ExitStack() as stack:
            fd = stack.enter_context(opened(path)) if place % 2 else None
            if place % 3 == 0:
                with opened(path, os.O_WRONLY) as writer:
                    os.pwrite(writer, b"new", 0)
                expected = b"new" + expected[3:]
            elif place % 3 == 1:
                path.rename(path := ahead / f"{name}.moved")
            else:
                os.truncate(path, 7)
                expected = expected[:7].ljust(7, b"\0")
            assert fd is None or os.pread(fd, 2 * SIZE, 0) == expected
        assert path.read_bytes() == expected


def test_a_flush_before_their_first_open_shows_a_change_elsewhere(source, files, ahead):
    (source / NAMES[-2]).write_bytes(changed := noise("changed", SIZE))
    ahead.run("flush", ahead.path)
    assert (ahead / NAMES[-2]).read_bytes() == changed


def test_a_cache_file_with_other_bytes_under_a_whole_seal_is_not_served(files, ahead):
    for cached in ahead.cache_files():
        before = cached.stat()
        cached.write_bytes(bytes(before.st_size))
        os.utime(cached, ns=(before.st_atime_ns, time.time_ns() + 10**10))
    for name in NAMES[COUNT // 2 :]:
        assert (ahead / name).read_bytes() == files[name]


def test_a_handle_that_python_has_not_heard_of_outlives_the_daemon(files, ahead):
    with event_loop_stopped(ahead):
        fd = os.open(ahead / NAMES[-2], os.O_RDONLY)
        os.kill(dead := ahead.pid, 9)
        os.waitpid(dead, _ANY_THREAD)
    try:
        wait_until(lambda: ahead.adopt().pid != dead, "the next daemon")
        assert (ahead / NAMES[-3]).read_bytes() == files[NAMES[-3]]
        assert os.pread(fd, 2 * SIZE, 0) == files[NAMES[-2]]
    finally:
        os.close(fd)
