"""Several jobs of one user on one node."""

import hashlib
import os
import signal
import subprocess

import pytest
from jobkit import PYTHON, marked

from rig.mounts import cachefs, report, wait_until

# Holds one file open for life. For each line that it is sent, it reads that one and another.
READER = """
import hashlib, os, sys
os.chdir(os.environ["CACHEFS_MOUNTPOINT"])
held = os.open("a/data", os.O_RDONLY)
print(os.stat(os.environ["CACHEFS_MOUNTS"]).st_dev, flush=True)
for _ in sys.stdin:
    os.posix_fadvise(held, 0, 0, os.POSIX_FADV_DONTNEED)
    data = os.pread(held, 1 << 30, 0) + open("b/data", "rb").read()
    print(hashlib.md5(data).hexdigest(), flush=True)
"""
EACH_WAY = pytest.mark.parametrize("way", [[], ["--namespace"]], ids=["default", "namespace"])


@pytest.fixture
def truth(dataset):
    return hashlib.md5(b"".join((dataset / p / "data").read_bytes() for p in "ab")).hexdigest()


def caches(node):
    found = subprocess.check_output(["find", "/var/tmp", node.work, "-name", "cachefs-store"])
    return found.decode().split()


@EACH_WAY
def test_jobs_that_start_at_once_share_a_mount_which_the_last_ends(node, dataset, truth, way):
    jobs = [node.start_run(dataset, *way, "--", *PYTHON, READER) for _ in range(3)]
    assert len({job.hear() for job in jobs}) == 1
    assert len(caches(node)) == 1
    while jobs:
        assert [job.ask("read") for job in jobs] == [truth] * len(jobs)
        job = jobs.pop(0)
        assert job.finish() == 0
        assert "other users of the same mount" in job.err
    wait_until(node.is_clean, "the mount's processes to end")


def test_a_job_on_another_source_does_not_keep_a_mount_that_it_only_saw(node, dataset, source):
    first = node.start_run(dataset, "--", *PYTHON, READER)
    first.hear()
    first.ask("read")
    node.start_run(source, "--namespace", "--", "sh", "-c", "echo up; read _").hear()
    assert first.finish() == 0
    again = node.summary(dataset, "--", "cat", dataset / "a/data", stdout=subprocess.DEVNULL)
    assert again["source_bytes"] == 0 and "second cache" not in again["told"]


def test_a_job_is_never_given_a_mount_with_other_rules(node, source):
    node.start_run(source, "--read-only", "--", "sh", "-c", "echo up; read _").hear()
    writer = node.run(source, "--", "touch", source / "new")
    assert "second cache" in writer.err and os.listdir(source) == ["new"]

    sized = node.run(source, "--read-only", "--cache-size", "9M", "--", "true")
    assert "keeps its own --cache-size" in sized.err and "second cache" not in sized.err


def test_a_job_that_cannot_see_the_mount_takes_a_second_cache(node, dataset, truth):
    as_user = ["setpriv", "--reuid=65534", "--regid=65534", "--clear-groups"]
    command = ["unshare", "--mount", *as_user, node.program, "run", dataset, "--", *PYTHON, READER]
    jobs = [node.start(*command, user=0, group=0) for _ in range(2)]
    assert len({job.hear() for job in jobs}) == len(caches(node)) == 2
    assert jobs[0].finish() == 0
    assert jobs[1].ask("read") == truth


def test_the_next_job_clears_up_after_one_that_was_killed_whole(node, dataset, source, truth):
    first = node.start_run(dataset, "--", *PYTHON, READER)
    first.hear()
    first.kill_all()
    node.run(source, "--", "true")
    assert node.mounts() == []
    job = node.start_run(dataset, "--", *PYTHON, READER)
    job.hear()
    assert job.ask("read") == truth


@pytest.mark.parametrize("victim", [0, 1], ids=["maker", "joiner"])
@EACH_WAY
def test_a_job_sees_no_error_when_the_other_is_killed_whole(node, dataset, truth, victim, way):
    jobs = []
    for _ in range(2):
        jobs.append(node.start_run(dataset, *way, "--", *PYTHON, READER))
        jobs[-1].hear()
    killed, survivor = jobs[victim], jobs[1 - victim]
    assert survivor.ask("read") == truth
    killed.signal_all(signal.SIGTERM)
    killed.kill_all()
    assert survivor.ask("read") == truth
    assert survivor.finish() == 0
    wait_until(node.is_clean, "the mount's processes to end")


@EACH_WAY
def test_what_a_command_leaves_running_keeps_the_mount_until_it_ends(node, source, way):
    late = 'cd /; : > "$CACHEFS_MOUNTPOINT/early"; echo up; read _; : > "$CACHEFS_MOUNTPOINT/late"'
    script = f"exec 3<&0; ({late}) <&3 & until [ -e {source}/early ]; do sleep 0.1; done"
    job = node.start_run(source, *way, "--", "sh", "-c", script)
    assert job.wait(60) == 0 and node.mounts()
    job.finish("\n")
    assert sorted(os.listdir(source)) == ["early", "late"]
    wait_until(node.is_clean, "the mount to go")


def test_a_job_goes_on_when_the_other_is_suspended(node, dataset, truth):
    first = node.start_run(dataset, "--", *PYTHON, READER)
    first.hear()
    second = node.start_run(dataset, "--", *PYTHON, READER)
    second.hear()
    first.signal_all(signal.SIGSTOP)
    assert second.ask("read") == truth
    first.signal_all(signal.SIGCONT)
    assert first.ask("read") == truth
    assert (first.finish(), second.finish()) == (0, 0)


def test_short_jobs_beside_a_long_one_leave_no_process(node, source):
    node.start_run(source, "--", "sh", "-c", "echo up; read _").hear()
    short = node.run(source, "--", "true")
    wait_until(lambda: not marked(short.mark), "its keeper to end")


def test_a_job_under_another_group_is_not_given_a_mount_that_is_closed_to_it(node, source):
    node.start_run(source, "--", "sh", "-c", "echo up; read _").hear()
    node.run(source, "--", "touch", source / "new", group=100)
    assert (source / "new").stat().st_gid == 100

    assert node.start("cachefs", "mount", source, "at", "--cache-dir", "cache").finish() == 0
    again = node.start("cachefs", "mount", source, "at", group=100)
    assert again.finish() == 1 and "another group" in again.err


def test_a_job_joins_a_mount_whose_ttl_a_restart_has_changed(node, source):
    script = f"cachefs restart {source} --ttl 1s && read _"
    node.start_run(source, "--", "sh", "-c", script).hear()
    assert "keeps its own --ttl" in node.run(source, "--", "true").err


@EACH_WAY
def test_a_dead_mount_fails_the_nodes_check_only_while_its_job_lives(node, source, way):
    job = node.start_run(source, *way, "--", "sh", "-c", "echo up; read _")
    job.hear()
    (point,) = node.mounts()
    os.killpg(os.getpgid(report("status", point)["pid"]), signal.SIGKILL)

    def fails(*place):
        return str(point) in cachefs("status", "--check", *place, check=False).stdout

    wait_until(fails, "the check to fail")
    job.kill_all()
    assert node.mounts() and fails(point) and not fails()
