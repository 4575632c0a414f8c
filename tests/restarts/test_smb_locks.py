"""An SMB client ties a range lock to the process that took it. It must still outlive the daemon."""

import contextlib
import errno
import fcntl
import os
import signal
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from rig import locks
from rig.jobs import Job, apart, outcome
from rig.mounts import descriptors_under, is_running, wait_until


@pytest.fixture
def mounted(mount, slow, source):
    (source / "guard").write_bytes(b"old")
    nas = slow(kind="cifs", server_locks=True, process_locks=True)
    return mount(source=nas.path, expect="took over|lock was lost")


def closer_of(mounted):
    (closer,) = (pid for pid in mounted.processes() if name_of(pid) == "cachefs-closer")
    return closer


def name_of(pid):
    with contextlib.suppress(FileNotFoundError, ProcessLookupError):
        return Path(f"/proc/{pid}/comm").read_text().strip()


def kill(pid):
    os.kill(pid, signal.SIGKILL)
    wait_until(lambda: not is_running(pid), "it to die")


@pytest.mark.parametrize("ending", ["crash", "restart"])
def test_another_machine_that_waits_does_not_get_the_lock(mounted, source, ending, stack):
    with locks.held(locks.posix, mounted / "guard"):
        rival = stack.enter_context(Job(locks.take, locks.posix, source / "guard", True))
        for _ in range(2):
            assert not rival.ends_within(0.3)
            getattr(mounted, ending)()
        assert not rival.ends_within(0.3)
    rival.result()


def test_a_restart_just_after_the_closer_has_died_keeps_the_lock(mounted, source, stack):
    with locks.held(locks.posix, mounted / "guard"):
        rival = stack.enter_context(Job(locks.take, locks.posix, source / "guard", True))
        kill(closer_of(mounted))
        mounted.restart()
        assert not rival.ends_within(0.3)
    rival.result()


def hold_and_write(mounted):
    with open(mounted / "guard", "r+b", buffering=0) as file:
        locks.posix(file.fileno())
        return file.write(b"new")


def kill_with_closer(mounted):
    """The daemon is stopped first, or it would start another closer."""
    os.kill(dead := mounted.adopt().pid, signal.SIGSTOP)
    kill(closer_of(mounted))
    kill(dead)


@pytest.mark.parametrize("deaths", ["daemon", "both", "daemon both", "both both"])
def test_its_holder_writes_on(mounted, source, deaths):
    def hold():
        with open(mounted / "guard", "r+b", buffering=0) as file:
            locks.posix(file.fileno())
            for death in deaths.split():
                kill_with_closer(mounted) if death == "both" else mounted.crash()
                assert file.write(b"new") == 3
                assert not locks.is_free(locks.posix, source / "guard")

    apart(hold)
    assert (source / "guard").read_bytes() == b"new" * len(deaths.split())
    wait_until(lambda: locks.is_free(locks.posix, source / "guard"), "the lock to end")


def test_a_holder_whose_lock_was_lost_cannot_write_until_it_gives_it_up(mounted, source):
    def hold():
        path = mounted / "guard"
        with open(path, "r+b", buffering=0) as file, open(path, "ab", buffering=0) as log:
            locks.posix(file.fileno())
            (keeper,) = mounted.status()["keepers"]
            os.kill(keeper, signal.SIGSTOP)
            kill_with_closer(mounted)
            with open(source / "guard", "r+b") as theirs:
                locks.posix(theirs.fileno(), wait=True)
                os.kill(keeper, signal.SIGCONT)
                wait_until(lambda: "lock was lost" in mounted.log.read_text(), "the loss")
            outcomes = [outcome(each.write, b"new") for each in (file, log)]
            mounted.restart()
            return outcomes + [outcome(each.write, b"new") for each in (file, log)]

    assert apart(hold) == ["ENOLCK"] * 4
    assert (source / "guard").read_bytes() == b"old"
    assert apart(hold_and_write, mounted) == 3


@pytest.mark.parametrize("syncs", ["with each write", "by fsync"])
def test_a_refused_sync_is_reported_and_repeats_no_append(mount, slow, source, syncs):
    nas = slow(kind="cifs", server_locks=True)
    mounted = mount(source=nas.path, expect="took over")

    def append(fd):
        os.write(fd, b"record")
        os.fsync(fd)

    def hold():
        flags = os.O_RDWR | os.O_CREAT | os.O_APPEND | os.O_DSYNC * (syncs != "by fsync")
        locks.posix(fd := os.open(mounted / "log", flags))
        mounted.crash()
        nas.fail(errno.EACCES, "fsync", times=1)
        return outcome(append, fd)

    assert apart(hold) == "EACCES"
    assert (source / "log").read_bytes() == b"record"


def test_an_unlock_closes_its_descriptor_though_a_write_is_under_way(mount, slow, source):
    """The SMB client would give the next lock the same handle, which a late close would end."""
    (source / "guard").write_bytes(b"old")
    nas = slow(kind="cifs", server_locks=True, process_locks=True)
    mounted = mount(source=nas.path)

    def is_free():
        return outcome(locks.take, locks.description, source / "guard") is None

    def count_open():
        return len(list(descriptors_under(mounted.pid, nas.path)))

    with open(mounted / "guard", "wb", buffering=0) as file, ThreadPoolExecutor(2) as pool:
        before = count_open()
        locks.posix(file.fileno())
        nas.hang(ops="write")
        try:
            write = pool.submit(file.write, b"new")
            wait_until(lambda: nas.counters().faults, "the write to hang")
            unlock = pool.submit(fcntl.lockf, file, fcntl.LOCK_UN)
            wait_until(is_free, "the unlock")
        finally:
            nas.heal()
        assert (write.result(), unlock.result()) == (3, None)
        assert count_open() <= before
    assert (source / "guard").read_bytes() == b"new"


def test_the_closer_is_replaced_and_ends_with_the_mount(mounted):
    kill(closer_of(mounted))
    wait_until(lambda: "cachefs-closer" in map(name_of, mounted.processes()), "the next closer")
    closer = closer_of(mounted)
    os.kill(mounted.pid, signal.SIGTERM)
    wait_until(lambda: not is_running(closer), "the closer to end")
