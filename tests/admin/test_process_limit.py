"""A plain user who may start no more processes or threads, as at `ulimit -u` or `pids.max`."""

import contextlib
import fcntl
import os
import random
import resource
import signal
import subprocess

import pytest
from adminkit import NOBODY, User, mounts_at

from rig.jobs import Job, apart, outcome
from rig.mounts import MIB, cachefs, settle, wait_until
from rig.plain_user import become

CONTENTS = {"small": random.Random(1).randbytes(5000), "large": random.Random(2).randbytes(9 * MIB)}


@pytest.fixture
def user(fuse_device, as_user):
    fuse_device(0o666)
    return as_user(NOBODY)


@pytest.fixture
def mounted(request, mount, user, source, work):
    """A parameter is the name of a second cache folder."""
    for name, data in CONTENTS.items():
        (source / name).write_bytes(data)
    for folder in source, work / "home", work / "home/mount":
        folder.mkdir(exist_ok=True)
        os.chown(folder, NOBODY.uid, NOBODY.gid)
    settle(source)
    flags = ["--cache-dir", work / "home" / request.param] if hasattr(request, "param") else []
    places = {"path": work / "home/mount", "cache": work / "home/cache"}
    return mount(*flags, **places, expect="notifier", **user)


def limited_to(count):
    return lambda: resource.setrlimit(resource.RLIMIT_NPROC, (count, count))


@contextlib.contextmanager
def no_new_threads(pids):
    def set_limit(soft):
        become(NOBODY.uid)
        for pid in pids:
            resource.prlimit(pid, resource.RLIMIT_NPROC, (soft, usual[1]))

    usual = resource.getrlimit(resource.RLIMIT_NPROC)
    apart(set_limit, 1)
    yield
    apart(set_limit, usual[0])


def read(root, name):
    become(NOBODY.uid)
    return (root / name).read_bytes() == CONTENTS[name]


def write(root, name):
    become(NOBODY.uid)
    (root / f"{name}s").mkdir()
    with open(root / f"{name}s/new", "wb") as file:
        fcntl.flock(file, fcntl.LOCK_EX)
        file.write(CONTENTS[name])
        os.fsync(file.fileno())
        fcntl.flock(file, fcntl.LOCK_UN)
    (root / f"{name}s/new").rename(root / f"{name}s/copy")
    return os.listdir(root / f"{name}s") == ["copy"]


@pytest.mark.parametrize("limit", [1, 20])
def test_a_new_mount_is_refused_whole(fresh_var, user, tree, point, limit):
    os.chown(point, NOBODY.uid, NOBODY.gid)
    command = "mount", tree, point, "--cache-dir", "/var/tmp/cache"
    done = cachefs(*command, check=False, preexec_fn=limited_to(limit), **user)
    assert done.returncode == 1 and "ulimit -u" in done.stderr
    assert mounts_at(point) == []


def test_a_mount_that_is_there_can_be_joined_with_few_to_spare(
    fresh_var, user, as_user, tree, point
):
    """The limit counts all of a user's threads, so no other test may have this user."""
    os.chown(point, 1, 1)
    cachefs("mount", tree, point, **(alone := as_user(User(1, 1))))
    again = cachefs("mount", tree, point, preexec_fn=limited_to(70), **alone)
    assert "already mounted" in again.stdout


@pytest.mark.parametrize("is_in_use", [False, True])
def test_calls_wait_for_a_thread_and_none_fails(mounted, source, is_in_use):
    """A mount in use has threads in Python already, so the calls get as far as the engine."""
    if is_in_use:
        apart(lambda: (become(NOBODY.uid), (mounted / "used").mkdir()))
    before = mounted.processes()
    calls = [(call, mounted.path, name) for call in (read, write) for name in CONTENTS]
    with contextlib.ExitStack() as stack:
        with no_new_threads(before):
            jobs = [stack.enter_context(Job(*call)) for call in calls]
            for job in jobs:
                job.ends_within(0.5)
        assert all(job.result(30) for job in jobs)
    for name, data in CONTENTS.items():
        assert (source / f"{name}s/copy").read_bytes() == data
    assert mounted.processes() == before
    assert not mounted.status()["cache_problem"]


@pytest.mark.parametrize("mounted", ["second"], indirect=True)
def test_a_cache_on_two_disks_goes_on(mounted):
    """Each call on one of several disks has a thread, and a burst of them needs new ones."""
    before = mounted.processes()
    with contextlib.ExitStack() as stack:
        apart(read, mounted.path, "small", seconds=30)
        with no_new_threads(before):
            jobs = [stack.enter_context(Job(read, mounted.path, name)) for name in CONTENTS]
            for _ in range(10):
                mounted.run("verify", mounted.path, check=False, timeout=30)
        assert all(job.result(30) for job in jobs)
    assert mounted.processes() == before


def test_the_keeper_still_closes_what_it_is_told_to(mounted, source):
    """Or a program that was just written could not be run on the source."""

    def write_program():
        become(NOBODY.uid)
        (mounted / "program").write_text("#!/bin/sh\n")
        (mounted / "program").chmod(0o755)

    with no_new_threads(mounted.status()["keepers"]):
        apart(write_program, seconds=30)
        wait_until(lambda: outcome(subprocess.call, [source / "program"]) == 0, "it to run", 10)


def test_a_command_that_can_start_no_thread_says_so(mounted, user):
    done = cachefs("status", "--check", check=False, preexec_fn=limited_to(1), **user)
    assert done.returncode == 1 and "ulimit -u" in done.stderr and "Traceback" not in done.stderr


def test_status_tells_of_a_notifier_that_cannot_be_started(mounted):
    with no_new_threads([mounted.pid]):
        os.kill(mounted.notifier(), signal.SIGKILL)
        wait_until(lambda: "notifier" in (mounted.status()["job_problem"] or ""), "status to tell")
    wait_until(lambda: not mounted.status()["job_problem"], "a new notifier")
    assert apart(write, mounted.path, "small", seconds=30)
