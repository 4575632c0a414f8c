"""A file is the same file for as long as the source's inode is."""

import contextlib
import os
import shutil
import stat
import subprocess
import time
from pathlib import Path

import numpy as np
import pytest

from core import states
from core.jobs import FORK, outcome, repeating, tally
from core.states import (
    EXPIRING,
    KEEP_THE_BYTES,
    STATES,
    apply,
    outwait_ttl,
    prepare,
    read_through,
    warm_up,
)
from reading.probes import noise, opened, read_all
from rig.mounts import MIB, settle, wait_until

HELD = {}  # a job's mappings


@pytest.fixture
def at(anywhere, kit):
    return anywhere(kit, *EXPIRING)


def inode_numbers(fd, path):
    with opened(path) as new, os.scandir(path.parent) as entries:
        listed = [entry.inode() for entry in entries if entry.name == path.name]
        return {os.fstat(fd).st_ino, os.fstat(new).st_ino, path.stat().st_ino, *listed}


def hold_mapping(path):
    HELD[path] = np.memmap(path, mode="r")
    return int(HELD[path][0])


def read_mapping(path):
    return HELD[path].tobytes()


@pytest.mark.parametrize("side", ["here", "elsewhere"])
@pytest.mark.parametrize("change", KEEP_THE_BYTES)
def test_a_change_keeps_the_inode_number_open_handles_and_mappings(at, start_job, change, side):
    mapper = start_job()
    old = {state: (at.real / "job" / state).read_bytes() for state in STATES}
    with contextlib.ExitStack() as stack:
        fds = {
            state: stack.enter_context(opened(at.seen / "job" / state, flags))
            for state, flags in prepare(at).items()
        }
        for state in STATES:
            mapper(hold_mapping, at.seen / "job" / state)
        inodes = {state: {os.fstat(fd).st_ino} for state, fd in fds.items()}
        names = {state: apply(change, at, side, state) for state in STATES}
        outwait_ttl()
        assert {s: inode_numbers(fds[s], at.seen / names[s]) for s in STATES} == inodes
        for state, fd in fds.items():
            real = at.real / names[state]
            wait_until(lambda f=fd, r=real: read_all(f) == r.read_bytes(), f"the {state} handle")
            assert os.fstat(fd).st_mode == real.stat().st_mode, state
            same = mapper(read_mapping, at.seen / "job" / state) == old[state]
            assert same, state
        os.pwrite(fds["written"], b"late", 0)
        assert (at.real / names["written"]).read_bytes()[:4] == b"late"
    at.warm(*names.values())


@pytest.mark.parametrize("change", [*KEEP_THE_BYTES, states.touch, states.truncate])
def test_a_closed_file_keeps_its_inode_number_across_a_change_elsewhere(at, change):
    prepare(at)
    inodes = {state: (at.seen / "job" / state).stat().st_ino for state in STATES}
    names = {state: apply(change, at, "elsewhere", state) for state in STATES}
    outwait_ttl()
    assert {state: (at.seen / name).stat().st_ino for state, name in names.items()} == inodes
    at.warm(*names.values())


@pytest.mark.parametrize("change", KEEP_THE_BYTES[:4])
@pytest.mark.parametrize("noticed", ["by a fetch", "by a lookup"])
def test_a_mapping_of_a_partly_cached_file_outlasts_a_change_elsewhere(
    site, kit, start_job, change, noticed
):
    at = site(kit, *EXPIRING)
    mapper, path = start_job(), at.seen / "job/cold"
    data = (at.real / "job/cold").read_bytes()
    # The narrow link keeps the fill from finishing before the change.
    at.nas.set_link(latency=0, bandwidth=4 * MIB)
    assert mapper(hold_mapping, path) == data[0]
    name = apply(change, at, "elsewhere", "cold")
    if noticed == "by a lookup":
        outwait_ttl()
        (at.seen / name).stat()
    at.nas.set_link(latency=0, bandwidth=0)
    same = mapper(read_mapping, path) == data
    assert same
    # Each chunk from before the change is compared once, and so are the first and the latest read.
    assert at.fetched() <= (
        len(data) if change is states.rename_folder else 2 * len(data) + 2 * MIB
    )


def position_in(pid, path):
    for link in Path(f"/proc/{pid}/fd").iterdir():
        with contextlib.suppress(FileNotFoundError):
            if link.readlink() == path:
                return int(Path(f"/proc/{pid}/fdinfo/{link.name}").read_text().split()[1])


@pytest.mark.parametrize("side", ["here", "elsewhere"])
def test_tail_prints_only_the_new_lines_of_a_warm_log(at, work, side):
    log, out = at.seen / "log", work / "tail.out"
    size = (at.real / "log").stat().st_size
    warm_up(at, "log")
    command = ["tail", "-n0", "-F", "-s0.02", "--max-unchanged-stats=1", log]
    with open(out, "w") as sink, subprocess.Popen(command, stdout=sink, stderr=sink) as tail:
        try:
            wait_until(lambda: position_in(tail.pid, log) == size, "tail to reach the end")
            for lines in (1, 2):
                states.append(log if side == "here" else at.real / "log")
                expected = (at.real / "log").read_bytes()[size:]
                wait_until(lambda e=expected: out.read_bytes().endswith(e), f"line {lines}")
                time.sleep(0.1)  # for tail to look at the name again
                assert out.stat().st_size == len(expected)
        finally:
            tail.terminate()


@pytest.mark.parametrize("state", [*STATES, "just changed"])
def test_an_open_handle_follows_appends_made_elsewhere(at, state):
    flags = prepare(at).get(state, os.O_RDONLY)
    real = at.real / "job" / state
    if state == "just changed":
        real.write_bytes(b"first record")
    with opened(at.seen / "job" / state, flags) as fd:
        seen = bytearray(read_through(fd))

        def caught_up():
            seen.extend(read_through(fd))
            return len(seen) >= real.stat().st_size

        for size in (100, MIB + 1):
            with real.open("ab") as file:
                file.write(noise(size, size))
            wait_until(caught_up, "the reader to see the new records", 10)
            same = seen == real.read_bytes()
            assert same


def status_version(number):
    return b"%02d" % number * (100 + number)


def replace_status(folder):
    for number in range(20):
        (folder / "status.tmp").write_bytes(status_version(number))
        (folder / "status.tmp").rename(folder / "status")
        time.sleep(0.001)


def read_status(path):
    data = path.read_bytes()
    return "whole" if data in map(status_version, range(20)) else data


@pytest.mark.parametrize("ttl", ["0", EXPIRING[1]])
def test_readers_of_a_file_that_is_replaced_all_the_time_get_whole_versions(
    anywhere, stock, start_job, ttl
):
    at = anywhere(stock.folder(), "--ttl", ttl)
    readers = [start_job() for _ in range(2)]
    with repeating(replace_status, at.real):
        for _ in range(6):  # on a busy machine all at once would look like a hang
            for reader in readers:
                reader.begin(tally, 25, read_status, at.seen / "status")
            assert [reader.result() for reader in readers] == [{"whole": 25}] * 2


def open_and_close(folder, number, mode):
    open(folder / str(number.value), mode).close()


def test_an_idle_writer_among_warm_readers_fails_no_open(anywhere, stock):
    """A file's first writer ends passthrough, hence many files. Busy processors widen the race."""
    at, number, names = anywhere(stock.folder(), *EXPIRING), FORK.RawValue("q"), range(60)
    for name in names:
        (at.seen / str(name)).write_bytes(bytes(600_000))
    outwait_ttl()
    with (
        repeating(lambda: None, processes=4),
        repeating(open_and_close, at.seen, number, "rb", processes=3),
    ):
        for number.value in names:
            time.sleep(0.005)
            assert tally(2, open_and_close, at.seen, number, "r+b") == {None: 2}
    shutil.rmtree(at.real)


def change_attributes(fd):
    os.fchmod(fd, 0o600)
    os.fchown(fd, 1234, 5678)
    os.utime(fd, (5, 7))
    os.setxattr(fd, "user.note", b"kept")
    info = os.fstat(fd)
    facts = stat.S_IMODE(info.st_mode), info.st_uid, info.st_mtime, info.st_nlink
    return *facts, os.listxattr(fd), os.getxattr(fd, "user.note")


@pytest.mark.parametrize("fate", ["unlinked", "replaced"])
def test_attribute_calls_work_on_an_open_file_that_has_lost_its_name(at, fate):
    answers = {}
    for state, flags in prepare(at).items():
        path, data = at.seen / "job" / state, (at.real / "job" / state).read_bytes()
        with opened(path, flags) as fd:
            if fate == "unlinked":
                path.unlink()
            else:
                (at.seen / "next").touch(0o644)
                (at.seen / "next").rename(path)
            answers[state] = outcome(os.listxattr, fd), outcome(change_attributes, fd)
            same = read_all(fd) == data
            assert same, state
        if fate == "replaced":
            assert (at.real / "job" / state).stat().st_uid == os.geteuid()
    assert answers == dict.fromkeys(STATES, ([], (0o600, 1234, 7, 0, ["user.note"], b"kept")))


@pytest.mark.parametrize("change", [*KEEP_THE_BYTES, states.truncate])
def test_fchmod_shows_at_once_on_a_file_that_has_just_changed_elsewhere(anywhere, kit, change):
    at, modes = anywhere(kit, "--ttl", "1h"), {}
    for state, flags in prepare(at).items():
        with opened(at.seen / "job" / state, flags) as fd:
            moved = apply(change, at, "elsewhere", state)
            os.fchmod(fd, 0o700)
            found = os.fstat(fd), (at.real / moved).stat()
            modes[state] = [stat.S_IMODE(info.st_mode) for info in found]
        (at.real / moved.parent).rename(at.real / "job")
    assert modes == {state: [0o700, 0o700] for state in STATES}


def test_futimens_shows_at_once_on_a_file_that_has_just_moved_elsewhere(anywhere, kit):
    at = anywhere(kit, "--ttl", "1h")
    for state, flags in prepare(at).items():
        with opened(at.seen / "job" / state, flags) as fd:
            data = (at.real / apply(states.rename, at, "elsewhere", state)).read_bytes()
            os.utime(fd, (5, 7))
            assert (state, os.fstat(fd).st_mtime, outcome(read_all, fd) == data) == (state, 7, True)


def rewrite_and_keep_the_mtime(path):
    before = path.stat()
    path.write_bytes(noise("other", before.st_size))
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))


@pytest.mark.parametrize("change", [states.append, rewrite_and_keep_the_mtime])
def test_utime_on_a_closed_file_shows_what_has_just_changed_elsewhere(anywhere, kit, change):
    at = anywhere(kit, "--ttl", "1h")
    prepare(at)
    for name in "job/warm", "job/passed":
        wait_until(lambda: not at.mount or not at.mount.status()["open_handles"], "the closes")
        change(at.real / name)
        os.utime(at.seen / name, (5, 7))
        is_current = (at.seen / name).read_bytes() == (at.real / name).read_bytes()
        assert (name, (at.seen / name).stat().st_mtime, is_current) == (name, 7, True)


def test_a_rewrite_shows_beside_a_handle_where_the_source_drops_pages_only_at_an_open(site, kit):
    at = site(kit, *EXPIRING)
    (at.real / "status").write_bytes(b"old")
    with opened(at.seen / "status") as held:
        assert read_all(held) == b"old"
        time.sleep(0.02)
        (at.real / "status").write_bytes(b"new")
        wait_until(lambda: (at.seen / "status").read_bytes() == b"new", "the rewrite to show", 10)


@pytest.mark.parametrize("state", [*STATES, "shared log"])
def test_the_first_read_after_the_ttl_has_what_was_appended_elsewhere(at, state):
    flags = prepare(at).get(state, os.O_RDWR | os.O_CREAT)
    real = at.real / "job" / state
    with opened(at.seen / "job" / state, flags) as fd:
        if state == "shared log":
            os.write(fd, b"first record")
        read_all(fd)
        for _ in range(3):
            end = real.stat().st_size
            time.sleep(0.3)
            states.append(real)
            time.sleep(1 if state == "passed" else states.TTL + 0.1)
            assert os.pread(fd, 100, end) == b"one more record\n"


def test_a_close_does_not_void_an_answer_that_is_newer_than_the_last_write(site, kit, start_job):
    at, asker = site(kit, *EXPIRING, expect="source"), start_job()
    with opened(at.seen / "page", os.O_RDWR) as fd:
        os.write(fd, b"ours")
        os.close(os.dup(fd))
        states.append(at.real / "page")
        asker(os.chdir, at.seen)
        outwait_ttl()
        at.nas.hang(ops="getattr,lookup", match="page")
        asker.begin(os.stat, "page")
        wait_until(lambda: at.nas.counters().faults, "the question to reach the source")
    time.sleep(0.1)
    at.nas.heal()
    assert asker.result().st_size == (at.real / "page").stat().st_size


def test_a_look_at_one_name_does_not_keep_another_that_is_gone_listed(site, kit, start_job):
    at, lister = site(kit, *EXPIRING, expect="source"), start_job()
    os.link(at.seen / "page", at.seen / "out/link")
    lister(os.chdir, at.seen / "out")
    (at.real / "out/link").unlink()
    with opened(at.seen / "page"):
        outwait_ttl()
        at.nas.hang(ops="readdir")
        lister.begin(os.listdir, ".")
        wait_until(lambda: at.nas.counters().faults, "the listing to reach the source")
        (at.seen / "page").stat()
        at.nas.heal()
        assert lister.result() == lister(os.listdir, ".") == ["a"]


def replace_here(path):
    path.with_suffix(".new").write_bytes(b"a whole version")
    path.with_suffix(".new").rename(path)


def test_an_open_for_writing_outlasts_renames_over_its_name_in_a_folder_that_moved(site, kit):
    """There each such open is sent back once, so it has no try to spare."""
    at, seen = site(kit, "--ttl", "inf", slow=False), set()
    with opened(at.seen / "out", os.O_PATH):
        (at.real / "out").rename(at.real / "moved")
        path = at.seen / "moved/a"
        with repeating(replace_here, path):
            deadline = time.monotonic() + 3
            while time.monotonic() < deadline:
                seen.add(outcome(lambda: os.close(os.open(path, os.O_RDWR))))
    assert seen == {None}


def test_a_writers_second_try_outlasts_a_rewrite_during_it(site, kit, start_job):
    """A file with two names is sent back once, so it has no try to spare."""
    os.link(kit / "job/warm", kit / "job/other")
    settle(kit)
    at, writer = site(kit, "--ttl", "1h"), start_job()
    warm_up(at, "job/warm")
    (at.seen / "job/other").stat()
    with opened(at.seen / "job/warm"):
        at.nas.reset()
        at.nas.set_link(latency=0.1)
        writer.begin(outcome, append_record, at.seen / "job/warm")
        wait_until(lambda: at.nas.counters().opens > 1, "the second try's own open")
        (kit / "job/warm").write_bytes(b"rewritten ")
        assert writer.result() is None
    at.nas.set_link(latency=0)
    assert (kit / "job/warm").read_bytes() == b"rewritten record"


def append_record(path):
    with opened(path, os.O_WRONLY | os.O_APPEND) as fd:
        os.write(fd, b"record")
