"""Each trait of the slow source does what the tests in servers/ assume."""

import errno
import os
import subprocess

import pytest

from reading.probes import fails_with, opened
from rig.jobs import apart, outcome
from rig.locks import KINDS, description, held, is_free, take
from rig.mounts import make_kernel_forget, wait_until
from rig.seccomp import failing


@pytest.fixture(autouse=True)
def data(source):
    (source / "data").write_bytes(b"data")
    return source / "data"


def test_posix_acls_can_be_unsupported(slow):
    for no_acls, answer in ((False, "ENODATA"), (True, errno.errorcode[errno.EOPNOTSUPP])):
        path = slow(no_acls=no_acls).path / "data"
        assert outcome(os.getxattr, path, "system.posix_acl_access") == answer


def test_case_can_be_ignored(slow, source):
    share = slow(ignore_case=True).path
    assert (share / "DATA").samefile(share / "data")
    (share / "Other").write_bytes(b"other")
    (share / "OTHER").rename(share / "Data")
    assert {path.name: path.read_bytes() for path in source.iterdir()} == {"data": b"other"}


def test_a_made_up_inode_number_lasts_until_the_file_is_forgotten(slow):
    def number():
        make_kernel_forget(nas.path)
        return (nas.path / "data").stat().st_ino

    nas = slow(made_up_inodes=True)
    with opened(nas.path / "data") as fd:
        first = os.fstat(fd).st_ino
        assert number() == first
    wait_until(lambda: number() != first, "another number")


@pytest.mark.parametrize("skew", [300, -300])
def test_the_clock_can_differ_and_a_given_time_is_kept(slow, data, skew):
    path = slow(clock_ahead=skew).path / "data"
    assert path.stat().st_ctime_ns - data.stat().st_ctime_ns == skew * 10**9
    os.utime(path, (1e9, 1e9))
    assert path.stat().st_mtime == 1e9


def test_a_write_can_be_stamped_again_later(slow, data):
    nas, before = slow(stamp_delay=0.2), data.stat().st_mtime
    (nas.path / "data").write_bytes(b"new")
    wait_until(lambda: nas.counters().late_stamps == 1, "the stamp")
    assert data.stat().st_mtime > before + 0.15


@pytest.mark.parametrize("lock", KINDS)
def test_locks_stay_in_the_client_reach_the_server_or_are_refused(slow, data, lock):
    with held(lock, slow().path / "data"):
        assert is_free(lock, data)
    nas = slow(server_locks=True)
    with held(lock, nas.path / "data"):
        assert not is_free(lock, data)
    wait_until(lambda: is_free(lock, data), "the lock to end")
    nas.fail(errno.ENOSYS, "lock")
    with fails_with(errno.ENOSYS):
        apart(take, lock, nas.path / "data")


@pytest.mark.parametrize("process_locks", [False, True])
def test_a_lock_can_belong_to_the_process_that_took_it(slow, data, process_locks):
    with opened(
        slow(server_locks=True, process_locks=process_locks).path / "data", os.O_RDWR
    ) as fd:
        description(fd)
        assert outcome(apart, os.write, fd, b"x") == ("EACCES" if process_locks else 1)
        assert not is_free(description, data)
        os.close(os.dup(fd))
        assert is_free(description, data) == process_locks


@pytest.mark.parametrize("server_copy", [False, True])
def test_a_copy_can_stay_on_the_server(slow, source, server_copy):
    nas = slow(server_copy=server_copy)
    with opened(nas.path / "data") as old, opened(nas.path / "new", os.O_RDWR | os.O_CREAT) as new:
        assert os.copy_file_range(old, new, 4) == 4
    seen = nas.counters()
    assert (seen.copied_bytes, seen.written_bytes) == ((4, 0) if server_copy else (0, 4))
    assert (source / "new").read_bytes() == b"data"


def test_only_what_the_client_cannot_answer_counts_as_a_call(slow):
    nas = slow(attr_timeout=3600)
    for _ in range(3):
        (nas.path / "data").stat()
    assert nas.counters().calls == 1


@pytest.mark.parametrize("no_readdirplus", [False, True])
def test_a_listing_can_leave_cached_attributes_stale(slow, data, no_readdirplus):
    share = slow(attr_timeout=3600, no_readdirplus=no_readdirplus).path
    (share / "data").stat()
    data.write_bytes(b"longer")
    assert os.listdir(share) == ["data"]
    assert (share / "data").stat().st_size == (4 if no_readdirplus else 6)


def test_a_filter_fails_its_calls_with_any_errno(privileges, source):
    link = ["ln", "-s", "data", source / "link"]
    done = subprocess.run(link, preexec_fn=failing(524, "symlinkat"), capture_output=True)
    assert b"error 524" in done.stderr


def test_a_stat_counts_as_a_flush_only_while_writes_are_unsent(slow):
    nas = slow()
    with opened(nas.path / "data", os.O_WRONLY) as fd:
        for between in (id, id, os.fsync, lambda fd: os.close(os.dup(fd))):
            os.write(fd, b"new")
            between(fd)
            os.fstat(fd)
            os.fstat(fd)
    assert nas.counters().stat_flushes == 2
