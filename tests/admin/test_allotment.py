"""A job that may use only some of the host's processors and memory."""

import os
import subprocess
from pathlib import Path

import pytest

from cachefs.system import allotment
from rig.mounts import settle

# It notes each look for a request that does not wait.
POLL_COUNTER = r"""
#define _GNU_SOURCE
#include <dlfcn.h>
#include <fcntl.h>
#include <poll.h>
#include <unistd.h>

int poll(struct pollfd *fds, nfds_t count, int timeout) {
    if (count == 1 && !timeout && fds->events == POLLIN) {
        int tally = open(TALLY, O_WRONLY | O_APPEND);
        write(tally, ".", 1);
        close(tally);
    }
    int (*real)(struct pollfd *, nfds_t, int) = dlsym(RTLD_NEXT, "poll");
    return real(fds, count, timeout);
}
"""


@pytest.fixture
def pretend(attach, work):
    """Call with a file's path and a text."""

    def bind(path, text):
        (file := work / Path(path).name).write_text(text)
        attach("--bind", file, path)

    return bind


@pytest.mark.parametrize(("runnable", "polls"), [(1, True), (2, False)])
def test_a_job_on_one_core_polls_only_while_that_is_free(
    pretend, mount, source, work, runnable, polls
):
    (tally := work / "tally").touch()
    gcc = ["gcc", "-w", "-shared", "-fPIC", f'-DTALLY="{tally}"', "-o", work / "count.so"]
    subprocess.run([*gcc, "-xc", "-", "-ldl"], input=POLL_COUNTER, text=True, check=True)
    pretend("/proc/loadavg", f"0.00 0.00 0.00 {runnable}/100 1\n")
    (source / "file").write_text("content")
    core = min(os.sched_getaffinity(0))
    mounted = mount(
        preexec_fn=lambda: os.sched_setaffinity(0, [core]),
        env=os.environ | {"LD_PRELOAD": str(work / "count.so")},
    )
    settle(source)
    mounted.run("warm", mounted.path)
    tally.write_text("")
    for _ in range(300):
        os.close(os.open(mounted / "file", os.O_RDONLY))
    assert (tally.stat().st_size > 100) == polls


@pytest.fixture
def join_cgroup(pretend, monkeypatch, work):
    """Call with a hierarchy's type and options, our line in /proc, and its files."""

    def join(kind, options, line, files):
        (work / "job/step").mkdir(parents=True)
        for name, text in files.items():
            (work / name).write_text(text + "\n")
        pretend(f"/proc/{os.getpid()}/cgroup", line + "\n")
        cgroups = allotment.mounts.MountInfo(1, "0:1", b"/", bytes(work), kind, b"cgroup", options)
        monkeypatch.setattr(allotment.mounts, "table", lambda: [cgroups])

    return join


@pytest.mark.parametrize(
    "cgroup",
    [
        ("cgroup2", "rw", "0::/job/step", {"job/cpu.max": "250000 100000", "cpu.max": "max 1"}),
        (
            *("cgroup", "rw,cpu,cpuacct", "3:cpu,cpuacct:/job/step"),
            {"job/cpu.cfs_quota_us": "200000", "job/cpu.cfs_period_us": "100000"},
        ),
    ],
)
def test_a_cgroups_quota_counts(join_cgroup, monkeypatch, cgroup):
    join_cgroup(*cgroup)
    monkeypatch.setattr(os, "sched_getaffinity", lambda pid: set(range(128)))
    assert allotment.processors() == 2


@pytest.mark.parametrize(
    "cgroup",
    [
        ("cgroup2", "rw", "0::/job/step", {"job/memory.max": "4096000", "memory.max": "max"}),
        (
            *("cgroup", "rw,memory", "4:memory:/job/step"),
            {"job/memory.limit_in_bytes": "4096000", "memory.limit_in_bytes": str(2**63 - 4096)},
        ),
    ],
)
def test_a_cgroups_memory_limit_counts(join_cgroup, cgroup):
    join_cgroup(*cgroup)
    assert allotment.memory() == 4096000
