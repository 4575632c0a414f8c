"""kill -9 while the kernel makes a notification wait for a request that the source holds up.

No signal ends that wait, so it must not keep the request from failing.
"""

import contextlib
import fcntl
import os
import signal
from pathlib import Path

import psutil
import pytest

from core.jobs import Job
from rig.mounts import MIB, is_running, settle, wait_until

SIZE = 64 * MIB


class Scene:
    def __init__(self, mounted, nas):
        self.mounted, self.nas, self.waiter, self.other = mounted, nas, Job(), Job()
        self.notifier = mounted.notifier()

    def hold_a_page(self):
        """An unlock drops the file's pages, and a read has locked one."""
        reader = self.waiter(os.open, self.mounted / "data", os.O_RDWR)
        holder = self.other(os.open, self.mounted / "data", os.O_RDWR)
        self.waiter(os.pread, reader, 1, 0)
        self.other(fcntl.flock, holder, fcntl.LOCK_EX)
        self.nas.hang("read")
        self.waiter.begin(os.pread, reader, 1, SIZE - MIB)
        wait_until(lambda: self.is_in("folio_wait|page_bit", self.waiter.pid), "the read to wait")
        self.other.begin(fcntl.flock, holder, fcntl.LOCK_UN)
        self.await_notification()

    def hold_a_folder(self):
        """A flush expires a name. A mkdir has locked its folder, and another gets the lock next."""
        self.waiter(os.stat, self.mounted / "data")
        self.nas.hang("mkdir")
        self.waiter.begin(os.mkdir, self.mounted / "new")
        wait_until(lambda: self.nas.counters().faults, "the mkdir to wait")
        self.other.begin(os.mkdir, self.mounted / "next")
        wait_until(lambda: self.is_in("mkdir", self.other.pid), "the next mkdir to wait")
        self.mounted.run("flush", self.mounted.path)
        self.await_notification()

    def deny_threads(self):
        """The stack of the notifier's next thread would pass the limit."""
        notifier = psutil.Process(self.notifier)
        wait_until(lambda: self.is_in("unix", notifier.pid), "the notifier to listen")
        notifier.rlimit(psutil.RLIMIT_AS, (notifier.memory_info().vms + 4 * MIB,) * 2)

    def await_notification(self):
        ours = self.mounted.pid, self.notifier
        wait_until(lambda: self.is_in("fuse_reverse_inval", *ours), "a notification to wait")

    def is_in(self, functions, *pids):
        for stack in (s for pid in pids for s in Path(f"/proc/{pid}/task").glob("*/stack")):
            with contextlib.suppress(FileNotFoundError, ProcessLookupError):
                if any(name in stack.read_text() for name in functions.split("|")):
                    return True
        return False

    def kill(self, pids):
        for number in (signal.SIGSTOP, signal.SIGKILL):
            for pid in pids:
                os.kill(pid, number)
        self.nas.heal()


def await_exits(pids):
    wait_until(lambda: not any(map(is_running, pids)), "them to exit", 10)


@pytest.fixture
def scene(mount, slow, source):
    (source / "data").write_bytes(bytes(SIZE))
    settle(source)
    nas = slow(bandwidth=20e6)
    made = Scene(mount(source=nas.path, expect="notifier|took over|does not answer"), nas)
    yield made
    nas.heal()
    made.mounted.run("unmount", "--force", made.mounted.path, check=False)
    made.waiter.close()
    made.other.close()


HOLDS = pytest.mark.parametrize("hold", [Scene.hold_a_page, Scene.hold_a_folder])


@HOLDS
def test_a_job_that_is_killed_whole_leaves_no_process(scene, hold):
    hold(scene)
    everyone = [scene.waiter.pid, scene.other.pid, *scene.mounted.processes(), scene.notifier]
    scene.kill(everyone)
    await_exits(everyone)


@HOLDS
def test_a_call_fails_when_daemon_and_keeper_are_killed(scene, hold):
    hold(scene)
    scene.kill(pids := scene.mounted.processes())
    for job in scene.waiter, scene.other:
        with pytest.raises(OSError):
            job.result()
    await_exits([*pids, scene.notifier])


@pytest.mark.parametrize("victims", ["daemon", "notifier", "both"])
def test_the_calls_go_on_while_the_keeper_lives(scene, victims):
    scene.hold_a_page()
    notifier = scene.notifier
    pids = {"daemon": [scene.mounted.pid], "notifier": [notifier]}
    scene.kill(pids.get(victims) or [scene.mounted.pid, notifier])
    assert scene.waiter.result() == b"\0"
    scene.other.result()
    holder = scene.other(os.open, scene.mounted / "data", os.O_RDWR)
    scene.other(fcntl.flock, holder, fcntl.LOCK_EX)
    scene.other(fcntl.flock, holder, fcntl.LOCK_UN)
    assert is_running(notifier) == (victims == "daemon")


def test_a_notifier_that_is_killed_in_its_wait_holds_up_no_other_file(scene, source):
    (source / "other").write_bytes(b"other")
    scene.hold_a_page()
    os.kill(scene.notifier, signal.SIGKILL)
    with contextlib.closing(Job()) as job:
        holder = job(os.open, scene.mounted / "other", os.O_RDWR)
        job(fcntl.flock, holder, fcntl.LOCK_EX)
        job(fcntl.flock, holder, fcntl.LOCK_UN)
    assert not scene.other.is_done()


def test_a_notifier_with_no_room_for_a_thread_still_fails_unread_requests(scene):
    scene.deny_threads()
    scene.hold_a_folder()
    scene.kill(pids := scene.mounted.processes())
    with pytest.raises(OSError):
        scene.other.result()
    await_exits([*pids, scene.notifier])


def test_a_suspended_notifier_is_replaced(scene):
    """As when the job that made the mount is suspended, and another job's daemon takes over."""
    os.kill(scene.notifier, signal.SIGSTOP)
    holder = scene.other(os.open, scene.mounted / "data", os.O_RDWR)
    scene.other(os.pread, holder, 1, 0)
    scene.other(fcntl.flock, holder, fcntl.LOCK_EX)
    scene.other(fcntl.flock, holder, fcntl.LOCK_UN)
    await_exits([scene.notifier])


def test_a_notifier_that_only_waits_is_kept(scene):
    scene.deny_threads()
    scene.hold_a_folder()
    assert not scene.other.is_done(7)
    assert is_running(scene.notifier)
