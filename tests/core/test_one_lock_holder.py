"""A lock has one holder, whatever happens to the file and however each process reads it."""

import fcntl
import os

import pytest

from core import states
from core.jobs import outcome
from core.states import EXPIRING, KEEP_THE_BYTES, STATES, apply, outwait_ttl, prepare, warm_up
from reading.probes import opened, read_all
from rig.mounts import wait_until

LOCKS = {"flock": fcntl.flock, "fcntl": fcntl.lockf}


def take(kind, fd):
    """The strongest lock that the descriptor allows."""
    reads_only = fcntl.fcntl(fd, fcntl.F_GETFL) & os.O_ACCMODE == os.O_RDONLY
    mode = fcntl.LOCK_SH if kind == "fcntl" and reads_only else fcntl.LOCK_EX
    try:
        LOCKS[kind](fd, mode | fcntl.LOCK_NB)
    except BlockingIOError:
        return "busy"
    return "taken"


def open_and_take(kind, path, flags):
    """A writer may be refused beside a passed-through reader's lock, which keeps it out too."""
    if (fd := outcome(os.open, path, flags)) == "ETXTBSY" and flags != os.O_RDONLY:
        return "busy"
    if isinstance(fd, str):
        return fd
    try:
        return take(kind, fd)
    finally:
        os.close(fd)


@pytest.fixture
def at(anywhere, kit):
    return anywhere(kit, *EXPIRING, expect="lock")


@pytest.mark.parametrize("kind", LOCKS)
@pytest.mark.parametrize("first", ["reader", "writer"])
def test_a_reader_and_a_later_writer_never_both_hold_a_lock(at, start_job, kind, first):
    jobs = {"reader": start_job(), "writer": start_job()}
    second = "writer" if first == "reader" else "reader"
    prepare(at)
    answers = {}
    for state in ("cold", "warm", "passed"):
        path = at.seen / "job" / state
        fds = {"reader": jobs["reader"](os.open, path, os.O_RDONLY)}
        fds["writer"] = jobs["writer"](os.open, path, os.O_RDWR)
        answers[state] = [jobs[who](take, kind, fds[who]) for who in (first, second)]
        jobs[first](LOCKS[kind], fds[first], fcntl.LOCK_UN)
        answers[state].append(jobs[second](take, kind, fds[second]))
    assert answers == {state: ["taken", "busy", "taken"] for state in answers}


@pytest.mark.parametrize("kind", LOCKS)
def test_a_warm_readers_lock_keeps_out_those_who_come_with_and_after_a_writer(at, start_job, kind):
    reader, writer, late = start_job(), start_job(), start_job()
    path = at.seen / "job/passed"
    warm_up(at, "job/passed")
    fd = reader(os.open, path, os.O_RDONLY)
    writer(os.close, writer(os.open, path, os.O_RDWR))
    assert reader(take, kind, fd) == "taken"
    assert writer(open_and_take, kind, path, os.O_RDWR) == "busy"
    assert late(open_and_take, kind, path, os.O_RDONLY) == ("busy" if kind == "flock" else "taken")
    reader(os.close, fd)


@pytest.mark.parametrize("side", ["here", "elsewhere"])
@pytest.mark.parametrize("change", [*KEEP_THE_BYTES, states.touch, states.truncate])
def test_a_lock_outlasts_a_change_of_its_file(at, start_job, change, side):
    holder, rival = start_job(), start_job()
    names = {}
    for state, flags in prepare(at).items():
        fd = holder(os.open, at.seen / "job" / state, flags)
        assert [holder(take, kind, fd) for kind in LOCKS] == ["taken", "taken"]
    for state in STATES:
        name = outcome(apply, change, at, side, state)
        names[state] = "job/passed" if (state, name) == ("passed", "ETXTBSY") else name
    outwait_ttl()
    attempts = [("flock", os.O_RDONLY), ("flock", os.O_RDWR), ("fcntl", os.O_RDWR)]
    answers = {
        state: [rival(open_and_take, kind, at.seen / name, flags) for kind, flags in attempts]
        for state, name in names.items()
    }
    assert answers == {state: ["busy"] * len(attempts) for state in STATES}


def test_a_lock_on_an_old_version_keeps_out_the_new_one_where_no_server_has_locks(mount, slow, kit):
    path = mount(*EXPIRING, source=slow(kit, kind="sshfs").path) / "job/warm"
    with opened(path) as old:
        read_all(old)
        assert take("flock", old) == "taken"
        states.truncate(kit / "job/warm")
        outwait_ttl()
        assert open_and_take("flock", path, os.O_RDONLY) == "busy"


LOSSES = {
    "unlink": os.unlink,
    "replace": lambda path: os.replace(path.with_name("next"), path),
    "rename": lambda path: path.rename(path.with_name("moved")),
}


@pytest.mark.parametrize("lose_name", LOSSES.values(), ids=LOSSES)
def test_an_old_version_can_be_locked_after_the_new_one_has_lost_its_name(mount, kit, lose_name):
    """A warm open takes no descriptor on the source."""
    made = mount("--ttl=1h", source=kit)
    made.run("warm", path := made / "job/warm")
    made.remount()
    with opened(path) as old:
        states.truncate(kit / "job/warm")
        (kit / "job/next").touch()
        assert "next" in os.listdir(path.parent)
        wait_until(lambda: path.stat().st_size == 0, "the new version", 5)
        lose_name(path)
        assert outcome(take, "flock", old) == "taken"
