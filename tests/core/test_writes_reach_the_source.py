"""What a program writes is on the source where it put it, and the writer hears of a refusal."""

import errno
import mmap
import os

import pytest

from core import states
from core.jobs import FORK, outcome, repeating
from core.states import BYPASSING, warm_up
from reading.probes import check_limit, noise, opened, read_all
from reading.sites import Site
from rig.mounts import MIB, wait_until


@pytest.mark.parametrize("state", ["bypassed", "just changed", "cold", "warm"])
def test_a_mapping_of_a_file_opened_for_appending_changes_it_in_place(anywhere, kit, state):
    at = anywhere(kit, *BYPASSING)
    name = "bypassed" if state == "bypassed" else "page"
    if state == "just changed":
        (at.real / name).write_bytes(noise("changed", 4096))
    if state == "warm":
        warm_up(at, name)
    expected = bytearray((at.real / name).read_bytes())
    with open(at.seen / name, "a+b", buffering=0) as file, mmap.mmap(file.fileno(), 0) as mapping:
        for offset in (7, 4095):
            mapping[offset] = expected[offset] = expected[offset] ^ 1
            mapping.flush()
            assert (at.real / name).stat().st_size == len(expected)
            assert (at.real / name).read_bytes() == expected
            file.write(b"appended")
            expected += b"appended"
    assert (at.real / name).read_bytes() == expected
    at.check(name)


@pytest.mark.parametrize("how", ["write", "mapping"])
@pytest.mark.parametrize(
    ("name", "neighbour"), [("state-lock", None), ("state-lock", "state"), ("lock.mdb", None)]
)
def test_a_file_named_and_sized_like_an_lmdb_lock_is_an_ordinary_file(
    anywhere, stock, name, neighbour, how
):
    at = anywhere(stock.folder(), *BYPASSING)
    if neighbour:
        (at.seen / neighbour).touch()
    expected = b"precious".ljust(4096, b"\0")
    with opened(at.seen / name, os.O_RDWR | os.O_CREAT) as fd:
        os.ftruncate(fd, 4096)
        if how == "write":
            os.write(fd, b"precious")
        else:
            with mmap.mmap(fd, 0) as mapping:
                mapping[:8] = b"precious"
        os.fsync(fd)
        assert (at.real / name).read_bytes() == expected
    assert (at.real / name).read_bytes() == (at.seen / name).read_bytes() == expected
    (at.seen / name).rename(at.seen / "renamed")
    assert (at.real / "renamed").read_bytes() == expected


@pytest.mark.parametrize("name", ["job/warm", "bypassed"])
@pytest.mark.parametrize("mode", ["O_RDONLY", "O_WRONLY", "O_RDWR"])
def test_an_error_at_close_goes_to_the_handle_that_wrote(site, kit, name, mode):
    at = site(kit, *BYPASSING)
    warm_up(at, name)
    bystander = os.open(at.seen / name, getattr(os, mode))
    writer = os.open(at.seen / name, os.O_WRONLY)
    os.write(writer, b"over the quota")
    at.nas.fail(errno.EDQUOT, ops="flush", match=name)
    closes = {"bystander": outcome(os.close, bystander), "writer": outcome(os.close, writer)}
    assert closes == {"bystander": None, "writer": "EDQUOT"}


@pytest.mark.parametrize("name", ["bypassed", "bypassed-new", "job/cold"])
@pytest.mark.parametrize("flag", ["O_SYNC", "O_DSYNC"])
def test_a_synchronous_write_is_synced_before_it_returns(site, kit, name, flag):
    at = site(kit, *BYPASSING)
    with (
        opened(at.seen / name, os.O_WRONLY | os.O_CREAT | getattr(os, flag)) as synchronous,
        opened(at.seen / name, os.O_WRONLY) as ordinary,
    ):
        for _ in range(2):
            at.nas.reset()
            os.write(ordinary, b"can wait")
            assert at.nas.counters().fsyncs == 0
            os.write(synchronous, b"cannot wait")
            assert at.nas.counters().fsyncs > 0


def write_and_read_back(fd, data):
    os.pwrite(fd, data, 0)
    os.fsync(fd)
    return read_all(fd)[: len(data)] == data


@pytest.mark.parametrize("held_up", ["open", "rename"])
@pytest.mark.parametrize("state", ["cold", "warm", "truncated", "written", "created"])
def test_a_writer_whose_folder_is_renamed_during_its_open_reads_its_own_bytes(
    site, kit, start_job, state, held_up
):
    at = site(kit, *BYPASSING, expect="source")
    writer, mover = start_job(), start_job()
    name = "warm" if state == "truncated" else state
    flags = os.O_RDWR | {"truncated": os.O_TRUNC, "created": os.O_CREAT}.get(state, 0)
    warm_up(at, "job/warm", "job/written")
    (at.seen / "job").rename(at.seen / "out/job")
    writer(os.chdir, at.seen / "out/job")
    writer(os.stat, "cold")
    fds = []
    if state == "written":
        fds.append(writer(os.open, name, flags))
        writer(os.write, fds[0], b"earlier")
    opening = writer, os.open, name, flags, 0o644
    renaming = mover, os.rename, at.seen / "out", at.seen / "moved"
    if held_up == "open":
        at.nas.hang(ops="open,create", match=f"job/{name}")
        first, second = opening, renaming
    else:
        # The source has made the change by the time that it is asked about the new name.
        at.nas.hang(ops="getattr", match="/moved")
        first, second = renaming, opening
    first[0].begin(*first[1:])
    wait_until(lambda: at.nas.counters().faults or first[0].is_done(), "the first call")
    second[0].begin(*second[1:])
    second[0].is_done(0.3)  # it may also wait for the first
    at.nas.heal()
    mover.result()
    fds.append(writer.result())
    for fd in fds:
        assert writer(write_and_read_back, fd, noise(fd, 10_000))
        assert (at.real / "moved/job" / name).read_bytes()[:10_000] == noise(fd, 10_000)
    at.check(f"moved/job/{name}")


@pytest.mark.parametrize("offset", [0, 1_500_000], ids=["overwrite", "append"])
def test_a_write_that_outgrows_the_cache_fails_or_shows_to_a_passed_through_reader(
    mount, kit, offset
):
    mounted = mount("--cache-size", "4M", source=kit, expect="room|space")
    if mounted.status()["read_path"] != "passthrough":
        pytest.skip("needs passthrough")
    at, expected = Site(kit, mounted.path, mounted), bytearray((kit / "log").read_bytes())
    at.warm("log")
    wait_until(lambda: not mounted.status()["open_handles"], "the cold handle to go")
    with opened(at.seen / "log") as reader:
        assert mounted.status()["passthrough_opens"] == 1
        with opened(at.seen / "log", os.O_WRONLY) as writer:
            # The last is a small one, for which the cache has room.
            writes = [(offset + n * MIB // 2, MIB // 2) for n in range(12)] + [(5, 100)]
            for start, length in writes:
                data = noise(start, length)
                count = outcome(os.pwrite, writer, data, start)
                if isinstance(count, int):
                    expected = expected.ljust(start, b"\0")
                    expected[start : start + count] = data[:count]
                on_source = (kit / "log").read_bytes() == expected
                assert on_source, f"the write at {start} gave {count}"
                shown = read_all(reader) == expected
                assert shown, f"the reader missed the write at {start}"
        check_limit(mounted, 4 * MIB)
    at.check("log")


def open_and_read(folder, number):
    with opened(folder / str(number.value)) as fd:
        os.pread(fd, 8, 0)


def test_no_first_write_is_lost_while_others_open_a_file_that_just_changed(anywhere, stock):
    at, number, lost = anywhere(stock.folder(), *BYPASSING), FORK.RawValue("q"), []
    (at.real / "0").touch()
    with repeating(open_and_read, at.seen, number, processes=3):
        for name in range(1, 100):
            (at.real / str(name)).write_bytes(bytes(4096))
            wait_until((at.seen / str(name)).exists, "a listing that lacks it to expire")
            with (
                opened(at.seen / str(name), os.O_RDWR) as fd,
                mmap.mmap(fd, 0, access=mmap.ACCESS_READ) as mapping,
            ):
                number.value = name
                os.utime(at.real / str(name), (name, name))
                assert mapping[:8] == bytes(8)
                os.pwrite(fd, b"written!", 0)
                if mapping[:8] != b"written!":
                    lost.append(name)
    assert lost == []


def open_and_read_at(path, offset):
    return os.pread(os.open(path, os.O_RDONLY), 8, offset)


@pytest.mark.parametrize("change", [states.chmod, states.touch])
def test_a_first_write_is_not_lost_to_an_open_that_is_still_dropping_the_pages(
    site, stock, start_job, change
):
    """The kernel drops pages in order, so a read of the first one holds up the rest of a drop."""
    at, far = site(stock.folder(), *BYPASSING, expect="source"), 3 * MIB
    writer, reader, opener = start_job(), start_job(), start_job()
    (at.real / "file").write_bytes(bytes(4 * MIB))
    writing = writer(os.open, at.seen / "file", os.O_RDWR)
    reading = reader(os.open, at.seen / "file", os.O_RDONLY)
    assert writer(os.pread, writing, 8, far) == bytes(8)

    # Each pause lets a call get as far as it can. None of them need wait, or finish.
    at.nas.hang(ops="read")
    reader.begin(os.pread, reading, 8, 0)
    reader.is_done(0.15)
    change(at.real / "file")
    opener.begin(open_and_read_at, at.seen / "file", far)
    opener.is_done(0.15)
    at.nas.hang(ops="getattr,write")
    writer.begin(os.pwrite, writing, b"written!", far)
    writer.is_done(0.15)
    at.nas.heal("read")
    opener.is_done(0.15)
    at.nas.heal()

    assert (reader.result(), writer.result()) == (bytes(8), 8)
    assert opener.result() in (bytes(8), b"written!")
    assert (at.real / "file").read_bytes()[far : far + 8] == b"written!"
    assert writer(os.pread, writing, 8, far) == reader(os.pread, reading, 8, far) == b"written!"


MAPPINGS = []  # a job's


def map_and_write(path):
    fd = os.open(path, os.O_RDWR)
    MAPPINGS.append(mmap.mmap(fd, 0))
    MAPPINGS[-1][:8] = b"written!"
    return fd


def unmap_and_close(fd):
    MAPPINGS.pop().close()
    os.close(fd)


def test_an_fsync_outlasts_the_handle_that_carried_its_mapped_pages(site, kit, start_job):
    at = site(kit, *BYPASSING, expect="source")
    first, last = start_job(), start_job()
    syncing = first(map_and_write, at.seen / "page")
    # The kernel writes mapped pages back through the handle that was mapped last.
    carrying = last(map_and_write, at.seen / "page")
    at.nas.hang(ops="fsync")
    first.begin(os.fsync, syncing)
    wait_until(lambda: at.nas.counters().faults, "the fsync to reach the source")
    last.begin(unmap_and_close, carrying)
    last.is_done(1)
    first.is_done(0.2)
    at.nas.heal()
    assert (first.result(), last.result()) == (None, None)
    assert (at.real / "page").read_bytes()[:8] == b"written!"


@pytest.mark.parametrize("name", ["page", "new"])
def test_a_mapping_of_an_appender_needs_no_rights_after_the_open(site, kit, name):
    at = site(kit, *BYPASSING)
    with open(at.seen / name, "a+b", buffering=0) as file:
        file.write(bytes(100))
        at.nas.fail(errno.EACCES, ops="open")
        with mmap.mmap(file.fileno(), 0) as mapping:
            mapping[:8] = b"written!"
            mapping.flush()
    assert (at.real / name).read_bytes()[:8] == b"written!"


def test_an_fsync_of_a_warm_reader_needs_no_rights_after_the_open(site, kit):
    at = site(kit, *BYPASSING)
    warm_up(at, "page")
    with opened(at.seen / "page") as fd:
        at.nas.fail(errno.EACCES, ops="open")
        os.fsync(fd)


def test_a_link_with_a_bypassed_name_shows_the_source_as_it_is(anywhere, kit):
    at = anywhere(kit, *BYPASSING)
    warm_up(at, "page")
    os.link(at.seen / "page", at.seen / "bypassed-link")
    for _ in range(2):
        at.check("bypassed-link")
        states.append(at.real / "page")
