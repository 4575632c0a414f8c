"""An SMB client ties a range lock to the process that took it. It must still outlive the daemon."""

import contextlib
import errno
import fcntl
import os
import signal
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from rig import locks
from rig.jobs import Job, apart, outcome
from rig.mounts import is_running, wait_until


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


def test_writes_beside_locks_that_come_and_go_neither_fail_nor_end_a_lock(mounted, source):
    def write(fd, done):
        count = 0
        while not done.is_set():
            count += os.write(fd, b"x")
        return count

    def lock_beside_a_writer():
        fd, done = os.open(mounted / "guard", os.O_RDWR | os.O_TRUNC), threading.Event()
        with ThreadPoolExecutor(1) as pool:
            writer = pool.submit(write, fd, done)
            try:
                for _ in range(100):
                    locks.posix(fd)
                    os.fsync(fd)
                    assert outcome(locks.take, locks.description, source / "guard") == "EAGAIN"
                    fcntl.lockf(fd, fcntl.LOCK_UN)
            finally:
                done.set()
        return writer.result()

    assert b"x" * apart(lock_beside_a_writer) == (source / "guard").read_bytes()


def test_the_closer_is_replaced_and_ends_with_the_mount(mounted):
    kill(closer_of(mounted))
    wait_until(lambda: "cachefs-closer" in map(name_of, mounted.processes()), "the next closer")
    closer = closer_of(mounted)
    os.kill(mounted.pid, signal.SIGTERM)
    wait_until(lambda: not is_running(closer), "the closer to end")
