"""What a job does to a file shows at once in its other descriptors, and ends none of its locks."""

import fcntl
import os
import signal
import time
from concurrent.futures import ThreadPoolExecutor, wait

import pytest
from preloadkit import LARGE, SMALL, TTL, content
from test_loans import compiled

from rig import locks
from rig.mounts import wait_until

OLD = content(SMALL)


@pytest.fixture
def at(start):
    """Nothing is put right by the TTL here."""
    return start("--ttl", "1h")


@pytest.mark.parametrize("behind", ["cache", "mount"])
def test_attributes_that_are_set_by_name(at, behind):
    (at.cache if behind == "cache" else at.put)({"file": content(LARGE)})
    at("import ctypes; libc = ctypes.CDLL(None); fd = os.open('file', os.O_RDONLY)")
    assert at("behind(fd)") == behind
    for change in (
        "os.chmod('file', 0o600)",
        "os.utime('file', (5, 7))",
        "libc.lutimes(b'file', None)",
        "os.lchown('file', os.getuid(), -1)",
        "os.setxattr('file', 'user.note', b'1')",
        "os.removexattr('file', 'user.note')",
        "os.setxattr('file', 'user.note', b'2', follow_symlinks=False)",
        "os.setxattr(f'/proc/self/fd/{fd}', 'user.note', b'3')",
        "os.link('file', 'other')",
    ):
        at(f"os.fstat(fd); __import__('time').sleep(0.02); {change}")
        real = (at.real / "file").stat()
        seen = at("(s := os.fstat(fd)).st_mode, s.st_nlink, s.st_mtime_ns, s.st_ctime_ns")
        assert seen == (real.st_mode, real.st_nlink, real.st_mtime_ns, real.st_ctime_ns), change
    assert os.getxattr(at.real / "file", "user.note") == b"3"
    named = "(name := f'/proc/self/fd/{fd}') and os.listxattr(name), os.getxattr(name, 'user.note')"
    assert at(named) == (["user.note"], b"3")


@pytest.mark.parametrize("change", ["open('link', 'wb', 0).close()", "os.truncate('link', 0)"])
def test_emptying_a_file_by_another_name(at, change):
    (at.real / "link").symlink_to("file")
    at.cache({"file": OLD})
    at("fd = os.open('file', os.O_RDONLY)")
    assert at("behind(fd)") == "cache"
    assert at(f"{change}; os.pread(fd, 9, 0)") == b""


@pytest.mark.parametrize("name", ["file", "lock.mdb"])
def test_a_second_open_beside_a_lock(at, name):
    at.cache({name: OLD, "data.mdb": OLD})
    at(f"held = os.open('data.mdb', os.O_RDONLY); fd = os.open({name!r}, os.O_RDONLY)")
    writer = at.process()
    writer(f"first = open({name!r}, 'r+b', 0); fcntl.lockf(first, fcntl.LOCK_EX)")
    assert writer("behind(first.fileno())") == "mount"
    assert writer("first.read(3)") == OLD[:3]
    writer(f"second = open({name!r}, 'r+b', 0); second.write(b'new')")
    assert writer("os.pread(first.fileno(), 3, 0)") == b"new"
    assert at(f"fcntl.lockf(open({name!r}, 'r+b'), fcntl.LOCK_EX | fcntl.LOCK_NB)") == "EAGAIN"


def test_a_second_open_stays_with_a_lock_on_the_source(at):
    at.cache({"file": OLD})
    reader, writer = at.process(), at.process()
    reader("fd = os.open('file', os.O_RDONLY)")
    at("first = open('file', 'rb'); fcntl.lockf(first, fcntl.LOCK_SH)")
    assert writer("second = open('file', 'r+b'); behind(second.fileno())") == "mount"
    assert at("fcntl.lockf(second := open('file', 'r+b'), fcntl.LOCK_EX | fcntl.LOCK_NB)") is None


def test_a_bad_mode_of_a_stream_empties_no_file(at):
    at.cache({"file": OLD})
    at("fd = os.open('file', os.O_RDONLY)")
    writer = at.process()
    writer("import ctypes; first = open('file', 'r+b'); fcntl.lockf(first, fcntl.LOCK_EX)")
    assert writer("ctypes.CDLL(None).fopen(b'file', b'br')") == 0
    assert (at.real / "file").read_bytes() == OLD


@pytest.mark.parametrize("then", ["fcntl.lockf(new, fcntl.LOCK_EX)", "os.fsync(old)"])
def test_a_lock_or_a_sync_hides_no_write(at, then):
    at.cache({"file": OLD})
    at("old = os.open('file', os.O_RDONLY)")
    at(f"new = open('file', 'wb', 0); new.write(b'new'); {then}")
    assert at("os.pread(old, 9, 0)") == b"new"


def test_a_new_file_at_the_name_of_one_that_was_deleted_elsewhere(at):
    """A server may give the new one the old inode number. These steps look the same."""
    at.cache({"file": OLD})
    at("old = os.open('file', os.O_RDONLY)")
    (at.real / "file").rename(at.real / "away")
    (at.real / "file").symlink_to("missing/file")
    assert at("open('file', 'wb')") == "ENOENT"
    (at.real / "away").write_bytes(b"")
    (at.real / "away").replace(at.real / "file")
    (at.real / "link").symlink_to("file")
    at("open('link', 'wb', 0).write(b'another file')")
    assert at("os.pread(old, 9, 0)") == OLD[:9]


@pytest.mark.parametrize("call", ["os.fsync(old)", "fcntl.flock(old, fcntl.LOCK_SH)"])
def test_a_call_on_an_older_version_ends_no_lock(at, call):
    at.cache({"file": OLD})
    at("old = os.open('file', os.O_RDONLY)")
    (at.real / "file").write_bytes(OLD[::-1])
    at("new = open('file', 'r+b'); fcntl.lockf(new, fcntl.LOCK_EX)")
    assert at(call) == (None if "fsync" in call else "ESTALE")
    assert at("behind(old)") == "cache"
    assert not locks.is_free(locks.posix, at.real / "file")


def test_each_way_to_resolve_a_descriptors_name_leads_to_the_real_file(at):
    code = r"""
        #define _GNU_SOURCE
        #include <fcntl.h>
        #include <stdio.h>
        #include <stdlib.h>
        int main(void) {
            char name[32], found[4096];
            sprintf(name, "/proc/self/fd/%d", open("file", O_RDONLY | O_CLOEXEC));
            printf("%s %s", realpath(name, found), canonicalize_file_name(name));
        }"""
    at.cache({"file": OLD})
    program = compiled(at, "resolve", code, "-D_FORTIFY_SOURCE=2")
    assert at.sh(str(program)).split() == [str(at.seen / "file")] * 2


def test_a_read_lock_between_two_writers_hides_no_write(at):
    at.cache({"file": OLD})
    at("old = os.open('file', os.O_RDONLY)")
    at("with open('file', 'r+b') as first: fcntl.lockf(first, fcntl.LOCK_EX)")
    at("reader = open('file', 'rb'); fcntl.lockf(reader, fcntl.LOCK_SH)")
    at("second = open('file', 'r+b', 0); second.write(b'new')")
    assert at("os.pread(old, 3, 0), reader.read(3)") == (b"new", b"new")


def test_a_reader_that_follows_a_writer_who_has_left_sees_the_next(start):
    """The daemon looks for the file's users while the reader's open on the mount is under way."""
    at = start("--ttl", TTL)
    at.cache({"file": OLD})
    daemon = at.job.status()["pid"]
    at("old = os.open('file', os.O_RDONLY); open('file', 'r+b').close()")
    os.kill(daemon, signal.SIGSTOP)
    with ThreadPoolExecutor() as pool:
        try:
            time.sleep(TTL)
            wait([reading := pool.submit(at, "os.pread(old, 3, 0)")], timeout=0.3)
            at.nas.set_link(latency=0.5, bandwidth=0)
        finally:
            os.kill(daemon, signal.SIGCONT)
    at.nas.set_link(latency=0, bandwidth=0)
    assert reading.result() == OLD[:3]
    at("os.pread(old, 3, 0); second = open('file', 'r+b', 0); second.write(b'new')")
    assert at("os.pread(old, 3, 0), behind(old) == behind(second.fileno())") == (b"new", True)


@pytest.mark.parametrize(
    "calls",
    [
        "fcntl.lockf(one, fcntl.LOCK_SH); fcntl.lockf(one, fcntl.LOCK_UN)",
        "new = os.open('file', os.O_RDWR); os.lockf(new, os.F_LOCK, 0); os.lockf(new, 0, 0)",
    ],
    ids=["fcntl", "lockf"],
)
def test_an_older_version_can_be_locked_once_the_new_one_is_unlocked(at, calls):
    at.cache({"file": OLD})
    at("one, other = open('file', 'rb'), open('file', 'rb')")
    (at.real / "file").write_bytes(b"elsewhere")
    at(calls)
    assert at("fcntl.lockf(other, fcntl.LOCK_SH)") is None


def test_a_lock_on_a_deleted_file_does_not_hold_the_next_with_its_inode_number(at):
    at.cache({"file": OLD})
    at("old = os.open('file', os.O_RDONLY)")
    os.link(at.real / "file", at.real / "next")  # as a server would give the number again
    at("os.unlink('file'); fcntl.flock(old, fcntl.LOCK_SH)")
    (at.real / "next").write_bytes(b"another file")
    assert at("fcntl.flock(open('next', 'r+b'), fcntl.LOCK_EX | fcntl.LOCK_NB)") is None


def test_a_file_that_its_writer_has_deleted_has_one_exclusive_lock(at):
    at.cache({"file": OLD})
    at("old = os.open('file', os.O_RDONLY)")
    (writer := at.process())("new = open('file', 'r+b', 0); new.write(b'new'); os.unlink('file')")
    assert at("fcntl.flock(old, fcntl.LOCK_EX | fcntl.LOCK_NB)") is None
    assert writer("fcntl.flock(new, fcntl.LOCK_EX | fcntl.LOCK_NB)") == "EAGAIN"


def test_an_hdf5_reader_takes_its_lock_along_from_the_mount(at):
    at.put({"file": b"\x89HDF\r\n\x1a\n" + content(LARGE)})
    at("old = os.open('file', os.O_RDONLY); fcntl.flock(old, fcntl.LOCK_SH)")
    (writer := at.process())("new = open('file', 'ab')")
    assert at("behind(old), len(os.pread(old, 1, 0)), behind(old)") == ("mount", 1, "source")
    wait_until(lambda: not at.job.status()["open_handles"], "the mount's handle to close")
    at.job.ask("settle", seconds=30)
    assert writer("fcntl.flock(new, fcntl.LOCK_EX | fcntl.LOCK_NB)") == "EAGAIN"


LOCK_AT_ONCE = """
import threading
def lock_at_once(name):
    fds, gate = [os.open(name, os.O_RDONLY) for _ in range(4)], threading.Barrier(4)
    def lock(place):
        gate.wait()
        fcntl.lockf(fds[place], fcntl.LOCK_SH, 1, place)
    threads = [threading.Thread(target=lock, args=[place]) for place in range(4)]
    [thread.start() for thread in threads]
    [thread.join() for thread in threads]
"""


def test_threads_that_take_their_first_locks_at_once_keep_them(at):
    names = [f"{number}" for number in range(20)]
    at.cache(dict.fromkeys(names, OLD))
    at(f"{LOCK_AT_ONCE}\nfor name in {names}: lock_at_once(name)")
    for name in names:
        with open(at.real / name, "r+b") as file:
            for place in range(4):
                with pytest.raises(BlockingIOError):
                    fcntl.lockf(file, fcntl.LOCK_EX | fcntl.LOCK_NB, 1, place)


LOCK_DURING_AN_OPEN = """
import threading, time
def lock_during_an_open(name, delay):
    first, opened = os.open(name, os.O_RDONLY), []
    thread = threading.Thread(target=lambda: opened.append(os.open(name, os.O_RDONLY)))
    thread.start()
    time.sleep(delay)
    fcntl.lockf(first, fcntl.LOCK_SH, 1, 0)
    thread.join()
    fcntl.lockf(opened[0], fcntl.LOCK_SH, 1, 5)
"""


def test_a_lock_that_is_taken_while_another_thread_opens_the_file_is_kept(at):
    names = [f"{number}" for number in range(20)]
    at.put(dict.fromkeys(names, content(LARGE)))
    at(LOCK_DURING_AN_OPEN)
    for step, name in enumerate(names):
        at(f"lock_during_an_open('{name}', {step * 3e-5})")
        with open(at.real / name, "r+b") as file, pytest.raises(BlockingIOError):
            fcntl.lockf(file, fcntl.LOCK_EX | fcntl.LOCK_NB, 1, 0)
