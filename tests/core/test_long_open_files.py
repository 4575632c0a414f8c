"""A warm handle asks the source nothing by itself, so the daemon must look on its behalf."""

import contextlib
import errno
import os
import resource
import time

import pytest

from core import states
from core.jobs import outcome
from core.states import EXPIRING, outwait_ttl, read_through, warm_up
from reading.probes import opened
from rig.mounts import MIB, settle, wait_until

LINE = b"one more record\n"


def rotate(path):
    path.rename(path.with_suffix(".1"))
    path.write_bytes(b"the next log\n")


def replace(path):
    path.with_suffix(".new").write_bytes(b"the next log\n")
    path.with_suffix(".new").replace(path)


def next_bytes(fd):
    """What a reader at the end of a log gets in the end, as long as it is not nothing."""
    deadline = time.monotonic() + 10
    while not (got := outcome(os.read, fd, 100)) and time.monotonic() < deadline:
        time.sleep(0.05)
    return got


@contextlib.contextmanager
def at_the_end_of(at, name):
    warm_up(at, name)
    fd = os.open(at.seen / name, os.O_RDONLY)
    try:
        read_through(fd)
        yield fd
    finally:
        assert outcome(os.close, fd) in (None, "EIO")


@pytest.mark.parametrize("name", ["job/warm", "log"])
@pytest.mark.parametrize("fate", [rotate, replace, os.unlink])
@pytest.mark.parametrize("has_waited", [False, True])
def test_a_reader_gets_a_logs_last_line_or_an_error(site, kit, name, fate, has_waited):
    at = site(kit, *EXPIRING, expect="is gone from the source")
    with at_the_end_of(at, name) as fd:
        time.sleep(has_waited)
        fate(states.append(at.real / name))
        outwait_ttl()
        got = next_bytes(fd)
    # Only a file that is gone before the daemon has opened it is out of reach.
    assert got == LINE or (got in ("ESTALE", "EIO") and fate is not rotate and not has_waited)


def test_thousands_of_passed_through_handles_are_not_checked_one_by_one(mount, slow, source):
    """One by one, a round over these would take 24 s."""
    resource.setrlimit(resource.RLIMIT_NOFILE, (resource.getrlimit(resource.RLIMIT_NOFILE)[1],) * 2)
    names = [f"{number % 40}/{number}" for number in range(600)]
    for name in names:
        (source / name).parent.mkdir(exist_ok=True)
        with open(source / name, "wb") as file:
            file.truncate(MIB // 2)
    settle(source)
    nas = slow()
    mounted = mount("--ttl", "1s", source=nas.path)
    mounted.run("warm", mounted.path)
    with contextlib.ExitStack() as stack:
        fds = [stack.enter_context(opened(mounted / name)) for name in names]
        assert mounted.status()["passthrough_opens"] == len(names)
        nas.set_link(latency=0.02)
        time.sleep(1)
        chosen = range(0, len(names), 100)
        for index in chosen:
            states.append(source / names[index])
        wait_until(lambda: all(os.pread(fds[i], 99, MIB // 2) == LINE for i in chosen), "all", 10)
        nas.set_link(latency=0)


@pytest.mark.parametrize("is_here", [True, False])
def test_a_passed_through_reader_that_cannot_be_shown_a_write_gets_an_error(site, kit, is_here):
    ttl = ("--ttl", "1h") if is_here else EXPIRING
    at = site(kit, *ttl, expect="passed-through|dropped its cached copy")
    with at_the_end_of(at, "log") as fd:
        content = (at.real / "log").read_bytes()
        for file in at.mount.cache_files():
            if file.stat().st_size == len(content):
                file.unlink()
        assert (at.seen / "log").read_bytes() == content
        time.sleep(0.6)
        assert os.pread(fd, 100, 0) == content[:100]  # as after a cleaner of /tmp
        states.append((at.seen if is_here else at.real) / "log")
        assert next_bytes(fd) in (LINE, "EIO")


def test_a_passed_through_reader_follows_writes_after_one_has_failed(site, kit):
    at = site(kit, "--ttl", "1h")
    with at_the_end_of(at, "log") as fd:
        at.nas.fail(errno.EDQUOT, ops="write", match="log", times=1, after=True)
        assert outcome(states.append, at.seen / "log") == "EDQUOT"
        states.append(at.seen / "log")
        assert os.read(fd, 100) == LINE * 2
