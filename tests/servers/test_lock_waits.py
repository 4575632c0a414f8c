"""Waiting for a lock that another machine holds."""

import ctypes
import fcntl
import os
import signal
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from reading.probes import opened, read_afresh
from rig.jobs import Job, apart
from rig.locks import KINDS, flock, held, is_free, take
from rig.mounts import wait_until

pytestmark = pytest.mark.also_plain
each_lock = pytest.mark.parametrize("lock", KINDS)
# Long enough for a lock that is wrongly given to arrive.
MOMENT = 0.3


@each_lock
def test_a_holders_death_hands_the_lock_to_a_waiter(here, there, lock):
    with held(lock, there.seen / "small"):
        waiter = Job(take, lock, here.seen / "small", True)
        early = waiter.ends_within(MOMENT)
    with waiter:
        assert not early
        waiter.result(30)


@each_lock
def test_a_waiter_can_be_killed_and_leaves_no_lock(here, lock):
    with held(lock, here.real / "small"), Job(take, lock, here.seen / "small", True) as waiter:
        assert not waiter.ends_within(MOMENT)
        assert waiter.kill()
    apart(take, lock, here.seen / "small", True, seconds=30)


@each_lock
def test_a_signal_ends_the_wait_and_the_lock_is_not_taken_later(here, lock):
    def give_up(*_):
        raise TimeoutError

    def wait():
        signal.signal(signal.SIGALRM, give_up)
        signal.setitimer(signal.ITIMER_REAL, MOMENT)
        lock(fd, wait=True)

    # The handle outlives the waiter, so that no close ends a flock that came too late.
    with opened(here.seen / "small", os.O_RDWR) as fd:
        with held(lock, here.real / "small"), pytest.raises(TimeoutError):
            apart(wait, seconds=30)
        time.sleep(MOMENT)
        assert is_free(lock, here.real / "small")


def test_150_waiters_hold_up_nobody_else(here):
    def wait_in_threads():
        with ThreadPoolExecutor(150) as pool:
            turns = [pool.submit(take, flock, here.seen / "small", True) for _ in range(150)]
        return [turn.result() for turn in turns]

    def other_work():
        (here.seen / "new").write_bytes(read_afresh(here.seen / "sub/inner"))
        take(flock, here.seen / "new", wait=True)

    def all_started():
        return waiters.ends_within(0) or len(os.listdir(f"/proc/{waiters.process.pid}/task")) > 150

    with opened(here.real / "small") as fd:
        flock(fd)
        with Job(wait_in_threads) as waiters:
            wait_until(all_started, "the waiters")
            assert not waiters.ends_within(MOMENT)
            apart(other_work, seconds=30)
            fcntl.flock(fd, fcntl.LOCK_UN)
            assert len(waiters.result()) == 150


def test_no_signal_fails_a_call_that_does_not_wait_for_a_lock(machine):
    """Through libc, as HDF5 and SQLite call it: Python would try again by itself."""

    def ask():
        libc = ctypes.CDLL(None, use_errno=True)
        fd = os.open(site.seen / "small", os.O_RDWR)
        signal.signal(signal.SIGALRM, lambda *_: None)
        signal.setitimer(signal.ITIMER_REAL, 0.005, 0.005)
        calls = [(libc.flock, fcntl.LOCK_EX | fcntl.LOCK_NB)]
        calls += [(libc.lockf, command, 0) for command in (os.F_TEST, os.F_TLOCK)]
        errors = [call(fd, *args) and ctypes.get_errno() for call, *args in calls]
        signal.setitimer(signal.ITIMER_REAL, 0)
        return errors

    site = machine(server_locks=True, latency=0.02)
    assert apart(ask) == [0, 0, 0]
