"""The daemon is killed under jobs, on a kernel that cannot send a request again."""

import contextlib
import os
import time

import pytest
from files import opened
from stage import CACHED

from rig import locks, survivors
from rig.jobs import Job, outcome
from rig.mounts import wait_until

pytestmark = [
    pytest.mark.on(mounters=CACHED),
    # A keeper learns the signal only of a daemon that is its own child.
    pytest.mark.logs("took over from the last daemon: it (died|was killed by signal 9)$"),
]
ON_SMB = survivors.writers, survivors.mappings, survivors.flocks


def crash(site):
    site.stage.admin.call(site.mount.crash)


@pytest.mark.basic
def test_what_a_job_holds_goes_on(site):
    def meanwhile():
        site.source.joinpath("ready").touch()
        wait_until(site.real.joinpath("go").exists, "the restart", 120)

    # SMB cannot replace a file that is open, nor move a folder that is.
    holders = [each for each in survivors.HOLDERS if site.protocol != "smb" or each in ON_SMB]
    with Job(survivors.hold_all, site.seen, site.real, meanwhile, holders) as job:
        wait_until(lambda: site.real.joinpath("ready").exists() or job.ends_within(0), "it", 120)
        crash(site)
        site.source.joinpath("go").touch()
        job.result()


def test_no_change_fails_or_is_made_twice(site):
    (site.seen / "busy").mkdir()
    work = site.seen / "busy", site.real / "busy", (site.real / "over").exists
    with Job(survivors.change_all_the_time, *work) as job:
        for _ in range(2):
            time.sleep(1.5)
            crash(site)
        site.stage.admin.call(site.mount.restart)
        (site.source / "over").touch()
        job.result()


@pytest.mark.basic
@pytest.mark.parametrize("lock", [locks.posix, locks.flock])
def test_another_machine_stays_locked_out(site, lock):
    def ask_all_the_time():
        while outcome(locks.take, lock, site.other / "guard"):
            time.sleep(0.05)

    (site.seen / "guard").touch()
    with contextlib.ExitStack() as stack:
        with locks.held(lock, site.seen / "guard"):
            rival = stack.enter_context(Job(ask_all_the_time))
            crash(site)
            site.stage.admin.call(site.mount.restart)
            assert not rival.ends_within(1)
        rival.result()


@pytest.mark.basic
@pytest.mark.parametrize("lock", [locks.posix, locks.flock])
def test_a_holder_writes_on(site, lock):
    def work():
        with opened(site.seen / "guard", os.O_RDWR | os.O_CREAT) as fd:
            lock(fd)
            os.write(fd, b"before")
            site.source.joinpath("ready").touch()
            wait_until(site.real.joinpath("go").exists, "the restart", 120)
            os.write(fd, b" after")
            os.fsync(fd)
            assert not locks.is_free(lock, site.other / "guard")

    with Job(work) as job:
        wait_until(lambda: site.real.joinpath("ready").exists() or job.ends_within(0), "it", 120)
        crash(site)
        site.source.joinpath("go").touch()
        job.result()
    assert (site.real / "guard").read_bytes() == b"before after"
    wait_until(lambda: locks.is_free(lock, site.other / "guard"), "the lock to end")
