"""Each change behaves as on a local disk, and is on the source when its call returns."""

import ctypes
import errno
import fcntl
import mmap
import os
import stat

import pytest

from reading.probes import describe, fails_with, libc, noise, opened, python, read_all
from rig.mounts import MIB

CREATE = os.O_RDWR | os.O_CREAT
AT_FDCWD, RENAME_NOREPLACE, RENAME_EXCHANGE = -100, 1, 2


@pytest.fixture
def at(anywhere, stock):
    at = anywhere(stock.folder())
    yield at
    assert describe(at.seen) == describe(at.real)


def both(at, name):
    return at.seen / name, at.real / name


def renameat2(old, new, flags):
    if libc.renameat2(AT_FDCWD, bytes(old), AT_FDCWD, bytes(new), flags):
        raise OSError(ctypes.get_errno(), "renameat2")


def test_each_write_is_on_the_source_when_it_returns(at):
    data = b""
    with opened(at.seen / "file", CREATE) as fd:
        for size in (1, 4095, MIB, 2 * MIB + 3):
            data += noise(size, size)
            assert os.write(fd, noise(size, size)) == size
            assert (at.real / "file").read_bytes() == data
            assert os.fstat(fd).st_size == len(data)
        os.fsync(fd)
        os.fdatasync(fd)
        assert read_all(fd) == data
    with opened(at.seen) as folder:
        os.fsync(folder)


def test_open_flags_append_truncate_and_exclude(at):
    path = at.seen / "file"
    path.write_bytes(b"a long first version")
    path.write_bytes(b"short")
    with opened(path, os.O_WRONLY | os.O_APPEND) as fd:
        os.write(fd, b"er")
        with fails_with(errno.EBADF):
            os.read(fd, 1)
    with fails_with(errno.EEXIST):
        os.open(path, CREATE | os.O_EXCL)
    with opened(path, CREATE | os.O_SYNC) as fd:
        os.write(fd, b"S")
    assert [p.read_bytes() for p in both(at, "file")] == [b"Shorter"] * 2


def test_creating_through_a_dangling_symlink_makes_its_target(at):
    (at.seen / "link").symlink_to("target")
    (at.seen / "link").write_text("data")
    assert os.readlink(at.real / "link") == "target"
    assert (at.real / "target").read_text() == "data"


def test_an_absolute_symlink_made_in_the_mount_reads_back_as_written(anywhere, stock):
    at = anywhere(stock.folder())
    (at.seen / "epoch3").write_text("weights")
    (at.seen / "best").symlink_to(at.seen / "epoch3")
    assert os.readlink(at.seen / "best") == str(at.seen / "epoch3")
    assert [p.read_text() for p in both(at, "best")] == ["weights"] * 2


@pytest.mark.parametrize("umask", [0, 0o027])
def test_new_names_get_their_mode_less_the_umask(at, umask):
    previous = os.umask(umask)
    try:
        os.close(os.open(at.seen / "file", CREATE, 0o666))
        os.mkdir(at.seen / "folder", 0o777)
        os.mkfifo(at.seen / "pipe", 0o666)
    finally:
        os.umask(previous)
    for name, mode in (("file", 0o666), ("folder", 0o777), ("pipe", 0o666)):
        assert [stat.S_IMODE(p.stat().st_mode) for p in both(at, name)] == [mode & ~umask] * 2


def test_a_file_created_read_only_takes_writes_through_its_handle(at):
    with opened(at.seen / "object", CREATE | os.O_EXCL, 0o444) as fd:
        os.write(fd, b"written anyway")
        os.ftruncate(fd, 7)
    for path in both(at, "object"):
        assert (path.read_bytes(), stat.S_IMODE(path.stat().st_mode)) == (b"written", 0o444)


def test_folders_come_and_go(at):
    (at.seen / "a/b").mkdir(parents=True)
    assert (at.real / "a/b").is_dir()
    assert (at.seen / "a").stat().st_nlink == (at.real / "a").stat().st_nlink
    with fails_with(errno.EEXIST):
        (at.seen / "a").mkdir()
    with fails_with(errno.ENOTEMPTY):
        (at.seen / "a").rmdir()
    with fails_with(errno.EISDIR):
        (at.seen / "a").unlink()
    (at.seen / "a/b").rmdir()
    assert [os.listdir(p) for p in both(at, "a")] == [[], []]
    (at.seen / "a/b").write_text("a file this time")


def test_rename_moves_replaces_and_refuses_as_posix_says(at):
    for name in ("full", "empty", "moved"):
        (at.seen / name).mkdir()
    for name in ("one", "two", "full/file"):
        (at.seen / name).write_text(name)
    inode = (at.seen / "one").stat().st_ino
    (at.seen / "one").rename(at.seen / "moved/one")
    (at.seen / "moved/one").rename(at.seen / "two")
    assert (at.seen / "two").stat().st_ino == inode
    assert [p.read_text() for p in both(at, "two")] == ["one"] * 2
    for old, new, code in (
        ("moved", "full", errno.ENOTEMPTY),
        ("two", "full", errno.EISDIR),
        ("full", "two", errno.ENOTDIR),
        ("full", "full/below", errno.EINVAL),
        ("one", "three", errno.ENOENT),
    ):
        with fails_with(code):
            (at.seen / old).rename(at.seen / new)
    (at.seen / "full").rename(at.seen / "empty")
    assert [p.read_text() for p in both(at, "empty/file")] == ["full/file"] * 2
    assert sorted(os.listdir(at.seen)) == ["empty", "moved", "two"]


def test_rename_can_exchange_or_refuse_to_replace(at):
    (at.seen / "file").write_text("file")
    (at.seen / "other").write_text("other")
    (at.seen / "folder").mkdir()
    (at.seen / "folder/inner").write_text("inner")
    with fails_with(errno.EEXIST):
        renameat2(at.seen / "other", at.seen / "file", RENAME_NOREPLACE)
    renameat2(at.seen / "other", at.seen / "free", RENAME_NOREPLACE)
    renameat2(at.seen / "file", at.seen / "folder", RENAME_EXCHANGE)
    (at.seen / "file/inner").write_text("rewritten")
    assert [p.read_text() for p in both(at, "folder")] == ["file"] * 2
    assert [p.read_text() for p in both(at, "file/inner")] == ["rewritten"] * 2


def test_hard_links_share_data_and_count_their_names(at):
    first, second, third = (at.seen / name for name in ("first", "second", "third"))
    first.write_text("old")
    os.link(first, second)
    os.link(first, third)
    second.write_text("new data")
    assert (first.read_text(), first.stat().st_nlink) == ("new data", 3)
    assert first.samefile(second) and (at.real / "first").samefile(at.real / "second")
    third.unlink()
    first.unlink()
    assert second.stat().st_nlink == 1
    second.write_text("the last name still works")
    assert (at.real / "second").read_text() == "the last name still works"


@pytest.mark.parametrize("kind", ["touch", "mkdir"])
def test_mode_owner_and_times_can_be_set(at, kind):
    path = at.seen / "name"
    getattr(path, kind)()
    os.chown(path, 1234, -1)
    os.chown(path, -1, 5678)
    path.chmod(0o2751)
    os.utime(path, ns=(1_000_000_001, 1_600_000_000_123_456_789))
    for info in map(os.stat, both(at, "name")):
        assert (info.st_uid, info.st_gid, stat.S_IMODE(info.st_mode)) == (1234, 5678, 0o2751)
        assert (info.st_atime_ns, info.st_mtime_ns) == (1_000_000_001, 1_600_000_000_123_456_789)
    os.utime(path)
    assert path.stat().st_mtime_ns == (at.real / "name").stat().st_mtime_ns > 1.7e18


def test_a_symlinks_own_owner_and_times_can_be_set(at):
    (at.seen / "target").touch()
    before = describe(at.real)["target"]
    (at.seen / "link").symlink_to("target")
    os.lchown(at.seen / "link", 1234, 5678)
    os.utime(at.seen / "link", ns=(5, 7), follow_symlinks=False)
    assert [(p.lstat().st_uid, p.lstat().st_mtime_ns) for p in both(at, "link")] == [(1234, 7)] * 2
    assert describe(at.real)["target"] == before


def test_writes_and_new_names_move_the_mtime(at):
    (at.seen / "folder").mkdir()
    (at.seen / "file").write_text("x")
    for name in ("folder", "file"):
        os.utime(at.seen / name, (0, 0))
        assert (at.seen / name).stat().st_mtime == 0
    (at.seen / "folder/new").touch()
    with opened(at.seen / "file", os.O_WRONLY) as fd:
        os.write(fd, b"y")
    for name in ("folder", "file"):
        assert (at.seen / name).stat().st_mtime_ns == (at.real / name).stat().st_mtime_ns > 0


def test_extended_attributes_are_set_listed_and_removed(at):
    path = at.seen / "file"
    path.touch()
    with fails_with(errno.ENODATA):
        os.getxattr(path, "user.note")
    for value in (b"\0binary\xff", b""):
        os.setxattr(path, "user.note", value)
        assert [os.getxattr(p, "user.note") for p in both(at, "file")] == [value] * 2
    with fails_with(errno.EEXIST):
        os.setxattr(path, "user.note", b"again", os.XATTR_CREATE)
    with fails_with(errno.ENODATA):
        os.setxattr(path, "user.absent", b"new", os.XATTR_REPLACE)
    assert os.listxattr(path) == ["user.note"]
    os.removexattr(path, "user.note")
    assert [os.listxattr(p) for p in both(at, "file")] == [[], []]


def test_a_shared_mapping_reaches_the_source_at_msync_and_at_close(at):
    with opened(at.seen / "file", CREATE) as fd:
        os.ftruncate(fd, 2 * MIB)
        with mmap.mmap(fd, 0) as mapping:
            mapping[MIB - 2 : MIB + 2] = b"sync"
            mapping.flush()
            assert (at.real / "file").read_bytes()[MIB - 2 : MIB + 2] == b"sync"
            os.pwrite(fd, b"write", 10)
            assert mapping[10:15] == b"write"
            mapping[-5:] = b"close"
    assert (at.real / "file").read_bytes()[-5:] == b"close"


def test_posix_fallocate_extends_with_zeros(at):
    with opened(at.seen / "file", CREATE) as fd:
        os.write(fd, b"head")
        os.posix_fallocate(fd, 0, 20_000)
    assert [p.read_bytes() for p in both(at, "file")] == [b"head".ljust(20_000, b"\0")] * 2


def test_odd_names_can_be_made_renamed_and_removed(at):
    old, new = at.seen / os.fsdecode(b"\xff\n"), at.seen / ("n" * 255)
    old.write_text("odd")
    old.rename(new)
    assert os.listdir(at.real) == [new.name]
    with fails_with(errno.ENAMETOOLONG):
        new.rename(at.seen / ("n" * 256))
    new.unlink()
    assert os.listdir(at.real) == []


@pytest.mark.parametrize("lock", ["flock", "lockf"])
def test_locks_hold_between_processes(at, lock):
    code = f"""if True:
        import fcntl, sys
        try:
            fcntl.{lock}(open(sys.argv[1], "r+"), fcntl.LOCK_EX | fcntl.LOCK_NB)
            print("taken")
        except BlockingIOError:
            print("busy")
    """
    with opened(at.seen / "file", CREATE) as fd:
        getattr(fcntl, lock)(fd, fcntl.LOCK_EX)
        assert python(code, at.seen / "file") == "busy"
    assert python(code, at.seen / "file") == "taken"
