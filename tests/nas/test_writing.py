"""Writing through the mount, as the server and another machine then see it."""

import mmap
import os
import shutil
import struct
import subprocess
import tempfile

import pytest
from exports import NFS
from files import (
    BIG,
    INNER,
    MIB,
    SMALL,
    comes_to,
    names,
    noise,
    opened,
    read_afresh,
    read_all,
    same,
)
from stage import CACHED

from rig.jobs import apart, outcome, together

FRESH = noise("fresh", MIB + 77)
NET_RAW = struct.pack("<5I", 0x02000001, 1 << 13, 0, 0, 0)


@pytest.mark.basic
def test_a_file_is_on_the_server_after_fsync_and_after_close(site):
    with opened(site.seen / "new", os.O_WRONLY | os.O_CREAT) as fd:
        os.write(fd, FRESH)
        os.fsync(fd)
        assert same((site.real / "new").read_bytes(), FRESH)
        os.write(fd, b"more")
    assert same(read_afresh(site.other / "new"), FRESH + b"more")
    assert same(read_afresh(site.seen / "new"), FRESH + b"more")
    assert (site.real / "new").stat().st_uid == site.stage.owner.uid


@pytest.mark.on(protocols=NFS)
def test_a_written_file_reads_back_from_the_cache(site):
    """Samba stamps it again after our close, which cannot be told from a rewrite.

    Only a write with a stat on each side may outlast the TTL. A stream has no time for those, so it
    could hide another machine's change, and must be fetched again. So must a small file: a stat
    makes the client flush, which costs more than the fetch.
    """
    site.warm("big")
    with opened(site.seen / "big", os.O_WRONLY) as fd:
        os.write(fd, SMALL)
    (site.seen / "new").write_bytes(SMALL)
    (site.seen / "stream").write_bytes(FRESH)
    site.outlast_caches()
    assert site.is_warm("big", SMALL + BIG[len(SMALL) :])
    assert same(read_afresh(site.seen / "new"), SMALL)
    assert same(read_afresh(site.seen / "stream"), FRESH)

    patient = site.anew("--ttl=1h")
    (patient.seen / "later").write_bytes(SMALL)
    assert patient.is_warm("later", SMALL)


def test_a_synchronous_write_is_on_the_server_when_it_returns(site):
    with opened(site.seen / "new", os.O_WRONLY | os.O_CREAT | os.O_SYNC) as fd:
        os.write(fd, SMALL)
        assert same((site.real / "new").read_bytes(), SMALL)


@pytest.mark.basic
def test_a_temporary_file_replaces_a_warm_one(site):
    site.warm("big")
    (site.seen / "big.tmp").write_bytes(FRESH)
    (site.seen / "big.tmp").replace(site.seen / "big")
    assert same(read_afresh(site.seen / "big"), FRESH)
    assert same(read_afresh(site.other / "big"), FRESH)
    assert comes_to(["big", "db", "empty", "small", "sub", "table.h5"], names, site.real)


def test_truncating_down_and_up_leaves_zeros(site):
    site.warm("big")
    with opened(site.seen / "big", os.O_RDWR) as fd:
        os.ftruncate(fd, 1000)
        os.pwrite(fd, b"end", MIB)
        wanted = BIG[:1000].ljust(MIB, b"\0") + b"end"
        assert same(read_all(fd), wanted)
    assert same(read_afresh(site.other / "big"), wanted)


def test_a_shared_mapping_reaches_the_server_at_msync(site):
    def change():
        with opened(site.seen / "small", os.O_RDWR) as fd, mmap.mmap(fd, 0) as mapping:
            mapping[5000:5003] = b"new"
            mapping.flush()
            return (site.real / "small").read_bytes()

    assert same(apart(change), SMALL[:5000] + b"new" + SMALL[5003:])


def test_appends_of_two_processes_lose_no_record(site):
    def log(letter):
        with opened(site.seen / "empty", os.O_WRONLY | os.O_APPEND) as fd:
            for _ in range(30):
                os.write(fd, letter * 10)

    together((log, b"a"), (log, b"b"))
    assert bytes(sorted(read_afresh(site.other / "empty"))) == b"a" * 300 + b"b" * 300


def test_exclusive_creation_loses_to_another_machine(site):
    assert not (site.seen / "claim").exists()
    (site.other / "claim").write_bytes(b"theirs")
    assert outcome(os.open, site.seen / "claim", os.O_WRONLY | os.O_CREAT | os.O_EXCL) == "EEXIST"


@pytest.mark.on(protocols=NFS)
@pytest.mark.parametrize("how", ["unlink", "replace"])
def test_a_handle_works_on_after_its_name_goes(site, how):
    with opened(site.seen / "big", os.O_RDWR) as fd:
        if how == "unlink":
            (site.seen / "big").unlink()
        else:
            (site.seen / "small").replace(site.seen / "big")
        os.pwrite(fd, b"new", 0)
        os.ftruncate(fd, MIB)
        site.outlast_caches()
        assert same(read_all(fd), b"new" + BIG[3:MIB])
        assert os.fstat(fd).st_size == MIB
    assert comes_to([], lambda: list(site.real.glob(".nfs*")))


@pytest.mark.basic
def test_a_tree_that_was_just_used_can_be_removed(site):
    """A descriptor that the daemon kept would leave a .nfs file, or a pending delete on SMB."""
    site.warm("sub/inner")
    (site.seen / "sub/deep").mkdir()
    (site.seen / "sub/deep/new").write_bytes(SMALL)
    assert same(read_afresh(site.seen / "sub/deep/new"), SMALL)
    subprocess.run(["rm", "-r", site.seen / "sub"], check=True, timeout=60)
    assert not (site.real / "sub").exists()


@pytest.mark.parametrize(("times", "size"), [(1, 100), (3, 100), (1, 2 * MIB)])
@pytest.mark.parametrize("then", ["move its folder", "write a new link", "remove its folder"])
def test_a_file_that_was_read_in_part_is_not_in_the_way(site, then, times, size):
    site.put({"set/shard": BIG * 6})
    for turn in range(times):
        with opened(site.seen / "set/shard") as fd:
            assert same(os.pread(fd, size, turn * len(BIG)), BIG[:size])
    if then == "move its folder":
        (site.seen / "set").rename(site.seen / "moved")
    elif then == "write a new link":
        os.link(site.seen / "set/shard", site.seen / "link")
        (site.seen / "link").write_bytes(SMALL)
    else:
        (site.seen / "set/shard").unlink()
        (site.seen / "set").rmdir()
    left = [path.stat().st_size for path in site.real.glob("set/*")]
    assert left == [len(SMALL)] * (then == "write a new link")


def test_a_name_can_be_used_again_at_once(site):
    for number in range(15):
        (site.seen / "again").write_bytes(b"%d" % number)
        assert (site.seen / "again").read_bytes() == b"%d" % number
        (site.seen / "again").unlink()


@pytest.mark.basic
def test_renaming_a_folder_keeps_its_files_warm(site):
    site.warm("sub/inner")
    site.outlast_caches()
    (site.seen / "sub").rename(site.seen / "moved")
    site.outlast_caches()
    assert site.is_warm("moved/inner", INNER)


@pytest.mark.on(protocols=NFS)
def test_a_file_made_read_only_is_written_through_its_first_handle(site):
    with opened(site.seen / "new", os.O_WRONLY | os.O_CREAT, 0o444) as fd:
        os.write(fd, SMALL)
    assert same((site.real / "new").read_bytes(), SMALL)
    assert (site.real / "new").stat().st_mode & 0o777 == 0o444


def test_a_copy_keeps_the_time_that_it_was_given(site):
    os.utime(site.real / "big", (1e9, 1e9))
    copy = ["cp", "--preserve=timestamps", site.real / "big", site.seen / "copy"]
    subprocess.run(copy, check=True, timeout=60)
    site.outlast_caches()
    assert (site.seen / "copy").stat().st_mtime == (site.real / "copy").stat().st_mtime == 1e9


def test_git_commits(site):
    git = "git -c safe.directory=* -c user.name=a -c user.email=a@guest"
    script = f"set -f; {git} init -q; {git} add .; {git} commit -qm first; {git} fsck"
    home = os.environ | {"HOME": "/nonexistent"}
    subprocess.run(["sh", "-ec", script], cwd=site.seen / "sub", env=home, check=True, timeout=120)


def test_fallocate_holes_and_copies_do_what_they_do_on_the_source(site):
    def exercise(path):
        reserve = subprocess.run(["fallocate", "-l", "8192", path], capture_output=True, timeout=60)
        with opened(path, os.O_RDWR | os.O_CREAT) as fd, opened(path.with_name("big")) as big:
            os.pwrite(fd, b"end", 4 * MIB)
            os.fsync(fd)
            return {
                "fallocate": reserve.returncode,
                "hole": outcome(os.lseek, fd, MIB, os.SEEK_HOLE),
                "data": outcome(os.lseek, fd, MIB, os.SEEK_DATA),
                "copied": outcome(os.copy_file_range, big, fd, 65536, 0, 0),
                "bytes": os.pread(fd, 65536, 0) == BIG[:65536],
            }

    assert exercise(site.seen / "ours") == exercise(site.source / "theirs")


def test_o_tmpfile_gets_the_sources_answer_and_tempfile_works(site):
    def make_nameless(folder):
        os.close(os.open(folder, os.O_TMPFILE | os.O_RDWR))

    assert outcome(make_nameless, site.seen) == outcome(make_nameless, site.source)
    with tempfile.TemporaryFile(dir=site.seen / "sub", buffering=0) as file:
        file.write(SMALL)
        assert same(read_all(file.fileno()), SMALL)
    assert comes_to(["inner"], names, site.real / "sub")


def test_extended_attributes_and_capabilities_get_the_sources_answers(site):
    def exercise(path):
        return {
            name: (outcome(os.setxattr, path, name, value), outcome(os.getxattr, path, name))
            for name, value in (("user.origin", b"here"), ("security.capability", NET_RAW))
        }

    assert exercise(site.seen / "small") == exercise(site.source / "big")


@pytest.mark.on(mounters=CACHED)
def test_a_protected_file_that_is_overwritten_in_place_comes_back(site):
    path = site.seen / "model.checkpoint"
    path.write_bytes(BIG)
    path.write_bytes(b"half")
    site.mount.run("restore", path)
    assert same(read_afresh(path), BIG)
    assert same((site.real / path.name).read_bytes(), BIG)


@pytest.mark.on(mounters=CACHED)
def test_a_protected_file_that_is_replaced_at_once_comes_back(site):
    path, fresh = site.seen / "last.checkpoint", site.seen / "fresh"
    path.write_bytes(BIG)
    fresh.write_bytes(b"next")
    fresh.replace(path)
    assert (site.real / path.name).read_bytes() == b"next"
    path.rename(site.seen / "aside")
    site.mount.run("restore", path)
    assert same((site.real / path.name).read_bytes(), BIG)


@pytest.mark.on(protocols=NFS)
def test_a_program_runs_by_the_sources_path_as_soon_as_it_is_closed(site):
    for number in range(16):
        shutil.copy(shutil.which("true"), site.seen / f"program{number}")
        assert outcome(subprocess.call, site.source / f"program{number}") == 0


def test_a_file_can_be_replaced_by_the_sources_path_as_soon_as_it_is_closed(site):
    for number in range(16):
        (site.source / "next").write_bytes(b"next")
        (site.seen / f"file{number}").write_bytes(b"first")
        (site.source / "next").replace(site.source / f"file{number}")
        assert (site.real / f"file{number}").read_bytes() == b"next"


def test_a_handle_writes_on_after_its_copy_is_closed(site):
    with opened(site.seen / "script", os.O_WRONLY | os.O_CREAT) as fd:
        for _ in range(3):
            os.write(fd, b"#!")
            os.close(os.dup(fd))
    assert (site.real / "script").read_bytes() == b"#!" * 3
