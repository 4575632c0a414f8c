"""The kernel reads these handles' cache file by itself, so the file must stay theirs."""

import fcntl
import os
import threading
import time

import pytest

from core import states
from core.jobs import outcome
from core.states import BYPASSING, EXPIRING, outwait_ttl, warm_up
from reading.probes import mapped_and_closed, noise, opened, read_all
from rig.mounts import MIB, settle, wait_until


@pytest.fixture
def at(site, kit):
    made = site(kit, *EXPIRING, *BYPASSING, slow=False)
    warm_up(made, "job/passed")
    return made


def outwait_closing():
    """The daemon forgets an idle file at its next tick, or after a second if it made an alias."""
    time.sleep(1.5)


@pytest.mark.parametrize("side", ["here", "elsewhere"])
def test_a_file_is_renamed_to_a_bypassed_name_under_its_reader(at, side):
    data, root = (at.real / "job/passed").read_bytes(), at.seen if side == "here" else at.real
    with opened(at.seen / "job/passed") as reader:
        (root / "job/passed").rename(root / "bypassed-now")
        for folder in (at.seen, at.real):
            at.check("bypassed-now")
            states.append(folder / "bypassed-now")
        at.check("bypassed-now")
        assert read_all(reader) == data + b"one more record\n" * 2


def test_a_reader_sees_a_write_to_a_file_with_two_names(at):
    states.link(at.seen / "job/passed")
    outwait_closing()
    with opened(at.seen / "job/passed") as reader:
        states.append(at.seen / "job/passed")
        same = read_all(reader) == (at.real / "job/passed").read_bytes()
        assert same
        os.fchmod(reader, 0o600)


def test_a_reader_sees_a_write_after_its_folder_was_lost_from_sight(at):
    with opened(at.seen / "job/passed") as reader:
        (at.real / "job").rename(at.real / "out/job")
        outwait_ttl()
        assert not (at.seen / "job").exists()
        os.fchmod(reader, 0o600)
        (at.real / "out/job").rename(at.real / "job")
        outwait_closing()
        states.append(at.seen / "job/passed")
        same = read_all(reader) == (at.real / "job/passed").read_bytes()
        assert same


def test_a_reader_of_an_old_version_can_still_change_the_files_mode(at):
    with opened(at.seen / "job/passed") as reader:
        states.append(at.seen / "job/passed")
        (at.seen / "job/passed").rename(at.seen / "bypassed-now")
        os.fchmod(reader, 0o600)
        assert (at.real / "bypassed-now").stat().st_mode & 0o777 == 0o600


def test_a_reader_sees_the_appends_of_two_machines(at, start_job):
    other, real = start_job(), at.real / "job/passed"
    with opened(at.seen / "job/passed") as reader:
        with opened(at.seen / "job/passed", os.O_WRONLY | os.O_APPEND) as writer:
            other.begin(append_often, real)
            while not other.is_done():
                os.write(writer, b"from here\n")
        states.append(at.seen / "job/passed")
        same = read_all(reader) == real.read_bytes()
        assert same


def append_often(path):
    for _ in range(500):
        states.append(path)
        time.sleep(0.001)


def test_a_mapping_with_no_descriptor_sees_a_write_after_a_chmod_elsewhere(at):
    with mapped_and_closed(at.seen / "job/passed") as read:
        time.sleep(0.05)
        states.chmod(at.real / "job/passed")
        outwait_ttl()
        with opened(at.seen / "job/passed", os.O_WRONLY) as writer:
            os.write(writer, b"written!")
        assert read()[:8] == b"written!"


def test_a_mapping_with_no_descriptor_sees_the_writes_of_a_lock_holder(at):
    with mapped_and_closed(at.seen / "job/passed") as read:
        time.sleep(0.05)
        with opened(at.seen / "job/passed", os.O_RDWR) as writer:
            os.write(writer, b"before")
            fcntl.flock(writer, fcntl.LOCK_EX)
            os.write(writer, b" and after")
        assert read()[:16] == b"before and after"


@pytest.mark.parametrize("old_name_is_missed", [False, True])
def test_a_mapping_with_no_descriptor_sees_a_write_after_a_rename_elsewhere(at, old_name_is_missed):
    with mapped_and_closed(at.seen / "job/passed") as read:
        time.sleep(0.05)
        (at.real / "job/passed").rename(at.real / "job/renamed")
        outwait_ttl()
        assert not (old_name_is_missed and (at.seen / "job/passed").exists())
        with opened(at.seen / "job/renamed", os.O_WRONLY) as writer:
            os.write(writer, b"written!")
        assert read()[:8] == b"written!"


def test_a_readers_chmod_shows_at_once_beside_a_writer(site, kit):
    at = site(kit, "--ttl", "inf", slow=False)
    warm_up(at, "job/passed")
    path = at.seen / "job/passed"
    with opened(path) as reader, opened(path, os.O_RDWR) as writer:
        os.fstat(writer)
        os.fchmod(reader, 0o600)
        assert os.fstat(writer).st_mode & 0o777 == 0o600


def test_a_readers_lock_needs_no_room_for_a_file_that_has_not_changed(mount, source):
    mounted, path = mount("--cache-size", "4M"), "sparse"
    with opened(mounted / path, os.O_WRONLY | os.O_CREAT) as writer:
        os.write(writer, b"head")
        os.ftruncate(writer, 16 << 20)
    wait_until(lambda: not mounted.status()["open_handles"], "the writer to go")
    with opened(mounted / path) as reader:
        fcntl.flock(reader, fcntl.LOCK_SH)
        assert os.pread(reader, 8, 0) == b"head\0\0\0\0"


def test_a_write_beside_a_reader_gets_the_room_of_a_file_that_was_just_closed(mount, source):
    for name in "first", "second":
        (source / name).write_bytes(noise(name, MIB))
    settle(source)
    mounted, tail = mount("--cache-size", "8M"), noise("tail", 4 * MIB)
    heads = [(mounted / name).read_bytes() for name in ("first", "second")]
    time.sleep(0.1)
    for name, head in zip(("first", "second"), heads, strict=True):
        with opened(mounted / name) as reader:
            with open(mounted / name, "ab") as writer:
                writer.write(tail)
            assert read_all(reader) == head + tail


def test_an_append_elsewhere_gets_the_room_of_a_file_that_is_about_to_be_closed(mount, source):
    head, tail = noise("log", MIB), noise("tail", 2 * MIB)
    (source / "log").write_bytes(head)
    (source / "other").write_bytes(noise("other", 6 * MIB))
    settle(source)
    mounted = mount("--cache-size", "8M", *EXPIRING)
    (mounted / "log").read_bytes()
    time.sleep(0.1)
    with opened(mounted / "log") as reader:
        read_all(other := os.open(mounted / "other", os.O_RDONLY))
        with open(source / "log", "ab") as outside:
            outside.write(tail)
        outwait_ttl()
        (closing := threading.Timer(0.3, os.close, [other])).start()
        assert os.fstat(reader).st_size == len(head + tail)
        closing.join()
        assert read_all(reader) == head + tail


def test_a_writer_that_starts_a_file_anew_and_finds_no_room_does_not_leave_a_reader(mount, source):
    (source / "model").write_bytes(noise("old", MIB))
    settle(source)
    mounted, new = mount("--cache-size", "4M", expect="refused a write"), noise("new", 8 * MIB)
    (mounted / "model").read_bytes()
    time.sleep(0.1)
    with opened(mounted / "model") as reader:
        assert outcome((mounted / "model").write_bytes, new) in (len(new), "ENOSPC")
        assert read_all(reader) == (source / "model").read_bytes()


def test_a_reader_of_a_large_file_goes_on_when_it_is_opened_again_after_an_append(mount, source):
    with open(source / "log", "wb") as log:
        log.truncate(65 * MIB)
    settle(source)
    mounted = mount(*EXPIRING)
    (mounted / "log").read_bytes()
    time.sleep(0.1)
    with opened(mounted / "log") as reader:
        for count in (1, 2):
            states.append(source / "log")
            outwait_ttl()
            lines = b"one more record\n" * count
            with opened(mounted / "log"):
                wait_until(lambda want=lines: os.pread(reader, 99, 65 * MIB) == want, "it", 10)


@pytest.mark.parametrize("side", ["here", "elsewhere"])
def test_a_mapping_with_no_descriptor_sees_a_write_under_a_bypassed_name(at, side):
    root = at.seen if side == "here" else at.real
    with mapped_and_closed(at.seen / "job/passed") as read:
        time.sleep(0.05)
        (root / "job/passed").rename(root / "bypassed-now")
        with opened(at.seen / "bypassed-now", os.O_WRONLY) as writer:
            os.write(writer, b"written!")
        assert read()[:8] == b"written!"

    def is_bypassed():
        at.check("bypassed-now")
        return not at.mount.report("ls", at.seen / "bypassed-now")[0]["cached_bytes"]

    wait_until(is_bypassed, "its copy to go with the mapping", 10)


@pytest.mark.parametrize("old_name_is_missed", [False, True])
def test_a_mapping_with_no_descriptor_sees_a_write_after_its_folder_moved(at, old_name_is_missed):
    with mapped_and_closed(at.seen / "job/passed") as read:
        time.sleep(0.05)
        (at.real / "job").rename(at.real / "out/job")
        outwait_closing()
        assert not (old_name_is_missed and (at.seen / "job").exists())
        with opened(at.seen / "out/job/passed", os.O_WRONLY) as writer:
            os.write(writer, b"written!")
        assert read()[:8] == b"written!"


@pytest.mark.parametrize("side", ["seen", "real"])
@pytest.mark.parametrize("moved", ["job", "job/passed"])
def test_a_mapping_with_no_descriptor_sees_a_write_once_its_path_is_anothers(at, moved, side):
    with mapped_and_closed(at.seen / "job/passed") as read:
        time.sleep(0.05)
        (at.real / "out" / moved).parent.mkdir(exist_ok=True)
        (at.real / moved).rename(at.real / "out" / moved)
        (at.real / "job").mkdir(exist_ok=True)
        outwait_ttl()
        (getattr(at, side) / "job/passed").write_bytes(noise("new", 600_000))
        settle(at.real / "job")
        at.check("job/passed")
        with opened(at.seen / "out/job/passed", os.O_WRONLY) as writer:
            os.write(writer, b"written!")
        assert read()[:8] == b"written!"
        at.check("job/passed")
