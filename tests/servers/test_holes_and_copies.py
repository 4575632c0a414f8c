"""fallocate, SEEK_HOLE, SEEK_DATA and copy_file_range do what they do on the source."""

import ctypes
import errno
import os

import pytest

from reading.probes import fails_with, libc, opened, read_afresh, read_all
from rig.jobs import outcome
from rig.mounts import MIB, settle

KEEP_SIZE, PUNCH_HOLE, ZERO_RANGE = 1, 2, 16
CREATE = os.O_RDWR | os.O_CREAT


def fallocate(fd, mode, offset, length):
    """The call itself, as aria2c makes it. posix_fallocate would fall back to writing."""
    if libc.fallocate(fd, mode, ctypes.c_long(offset), ctypes.c_long(length)):
        raise OSError(code := ctypes.get_errno(), os.strerror(code))


def layout(fd):
    offsets = range(0, 10 * MIB, MIB // 2)
    return [outcome(os.lseek, fd, at, to) for at in offsets for to in (os.SEEK_DATA, os.SEEK_HOLE)]


def write_islands(fd):
    os.ftruncate(fd, 8 * MIB)
    for offset in (MIB, 5 * MIB):
        os.pwrite(fd, b"x" * MIB, offset)


def copy(source, target, size, start=0, to=0):
    done = 0
    while done < size and (more := os.copy_file_range(source, target, size - done, start, to)):
        done, start, to = done + more, start + more, to + more
    return done


@pytest.fixture(scope="module")
def sparse(stock):
    folder = stock.folder()
    with opened(folder / "islands", CREATE) as fd:
        write_islands(fd)
    settle(folder)
    return folder


@pytest.mark.parametrize(("mode", "size"), [(0, 2 * MIB), (KEEP_SIZE, 0)], ids=["grow", "keep"])
def test_fallocate_reserves_room_on_the_source(anywhere, kit, mode, size):
    with opened(anywhere(kit).seen / "new", CREATE) as fd:
        fallocate(fd, mode, 0, 2 * MIB)
        assert os.fstat(fd).st_size == (kit / "new").stat().st_size == size
        assert (kit / "new").stat().st_blocks * 512 >= 2 * MIB
        assert read_all(fd) == bytes(size)


@pytest.mark.parametrize("mode", [PUNCH_HOLE | KEEP_SIZE, ZERO_RANGE], ids=["punch", "zero"])
def test_a_warm_reader_sees_the_zeros(anywhere, kit, mode):
    site, wanted = anywhere(kit), bytearray((kit / "big").read_bytes())
    wanted[1000 : 1000 + 2 * MIB] = bytes(2 * MIB)
    site.warm("big")
    with opened(site.seen / "big") as reader:
        with opened(site.seen / "big", os.O_WRONLY) as writer:
            fallocate(writer, mode, 1000, 2 * MIB)
        assert os.pread(reader, len(wanted), 0) == wanted
    assert read_afresh(site.seen / "big") == (kit / "big").read_bytes() == wanted


@pytest.mark.also_plain
def test_fallocate_passes_on_the_sources_errors_and_works_again_after_them(here):
    with opened(here.seen / "new", CREATE) as fd:
        for code in (errno.ENOSPC, errno.EOPNOTSUPP):
            here.nas.fail(code, "write", times=1)
            with fails_with(code):
                fallocate(fd, 0, 0, MIB)
            assert os.fstat(fd).st_size == 0
        fallocate(fd, 0, 0, MIB)
    assert (here.real / "new").stat().st_size == MIB


def test_holes_are_where_the_source_has_them_cold_and_warm(anywhere, sparse):
    site = anywhere(sparse)
    with opened(sparse / "islands") as fd:
        wanted = layout(fd)
    assert wanted[:2] == [MIB, 0]
    for _ in ("cold", "warm"):
        with opened(site.seen / "islands") as fd:
            assert layout(fd) == wanted
        site.warm("islands")


def test_a_writer_finds_its_own_holes(anywhere, kit):
    with opened(anywhere(kit).seen / "new", CREATE) as fd, opened(kit / "new") as real:
        write_islands(fd)
        assert layout(fd) == layout(real)


@pytest.mark.also_plain
def test_a_copy_inside_the_mount_is_the_servers_own(machine):
    site = machine(server_copy=True)
    data = (site.real / "big").read_bytes()
    with opened(site.seen / "big") as source, opened(site.seen / "copy", CREATE) as target:
        assert copy(source, target, 2 * len(data)) == len(data)
        assert os.fstat(target).st_size == len(data)
    seen = site.nas.counters()
    assert (seen.copied_bytes, seen.written_bytes) == (len(data), 0)
    assert read_afresh(site.seen / "copy") == (site.real / "copy").read_bytes() == data


@pytest.mark.parametrize("slow_source", [False, True], ids=["server copy", "no server copy"])
def test_a_copy_into_a_warm_file_shows_at_once(anywhere, kit, slow_source):
    site, wanted = anywhere(kit, slow=slow_source), bytearray((kit / "big").read_bytes())
    wanted[MIB - 7 : MIB + 499_993] = (kit / "sub/inner").read_bytes()[5:500_005]
    site.warm("big")
    with opened(site.seen / "big") as reader:
        with opened(site.seen / "sub/inner") as source, opened(site.seen / "big", CREATE) as target:
            assert copy(source, target, 500_000, 5, MIB - 7) == 500_000
        assert os.pread(reader, len(wanted), 0) == wanted
    assert read_afresh(site.seen / "big") == (kit / "big").read_bytes() == wanted
