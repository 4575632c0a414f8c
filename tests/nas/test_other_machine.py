"""Changes that another machine makes, and what is open here while it does.

Some run on NFS only. Samba refuses to replace an open file, and the SMB client has no modes and
knows a folder by its path alone.
"""

import mmap
import os
import time

import pytest
from exports import NFS
from files import (
    BIG,
    INNER,
    SMALL,
    append,
    comes_to,
    names,
    noise,
    opened,
    read_afresh,
    read_all,
    same,
)
from stage import CACHED

from rig.jobs import Job, apart, outcome

NEXT = noise("next", len(BIG))


@pytest.mark.basic
def test_new_rewritten_replaced_and_deleted_files_show(site):
    site.warm("big", "small", "sub/inner")
    assert "new" not in names(site.seen)
    site.outlast_caches()
    (site.other / "new").write_bytes(b"new")
    (site.other / "big").write_bytes(NEXT)
    (site.other / "small.tmp").write_bytes(b"replaced")
    (site.other / "small.tmp").replace(site.other / "small")
    (site.other / "sub/inner").unlink()
    assert comes_to(True, lambda: "new" in names(site.seen))
    assert comes_to(NEXT, read_afresh, site.seen / "big")
    assert comes_to(b"replaced", read_afresh, site.seen / "small")
    assert comes_to("ENOENT", read_afresh, site.seen / "sub/inner")


def test_a_rewrite_with_the_same_size_and_mtime_shows(site):
    """Samba reports the mtime as the ctime too. Where no stamp tells, it takes a flush."""

    def stamps():
        found = (site.source / "big").stat()
        return found.st_ino, found.st_size, found.st_mtime_ns, found.st_ctime_ns

    site.warm("big")
    old_stamps = stamps()
    before = (site.other / "big").stat()
    (site.other / "big").write_bytes(NEXT)
    os.utime(site.other / "big", ns=(before.st_atime_ns, before.st_mtime_ns))
    if site.protocol == "smb" and site.mount:
        site.outlast_caches()
        assert stamps() == old_stamps, "this server does tell, so no flush should be needed"
        site.command("flush", site.seen / "big")
    assert comes_to(NEXT, read_afresh, site.seen / "big")


def test_renamed_files_and_folders_show(site):
    site.warm("big", "sub/inner")
    site.outlast_caches()
    (site.other / "big").rename(site.other / "large")
    (site.other / "sub").rename(site.other / "moved")
    assert comes_to(names(site.real), names, site.seen)
    assert comes_to(BIG, read_afresh, site.seen / "large")
    assert comes_to(INNER, read_afresh, site.seen / "moved/inner")
    assert comes_to("ENOENT", read_afresh, site.seen / "sub/inner")


@pytest.mark.basic
def test_an_open_handle_follows_an_append(site):
    site.warm("big")
    number = (site.seen / "big").stat().st_ino
    with opened(site.seen / "big") as fd:
        append(site.other / "big", b"record")
        assert comes_to(b"record", os.pread, fd, 100, len(BIG))
        assert (site.seen / "big").stat().st_ino == number


@pytest.mark.on(protocols=NFS)
def test_a_cold_mapping_outlives_a_chmod(site):
    def read_across_the_change():
        with opened(site.seen / "large") as fd, mmap.mmap(fd, 0, prot=mmap.PROT_READ) as mapping:
            (site.other / "large").chmod(0o640)
            assert comes_to(0o640, lambda: (site.seen / "large").stat().st_mode & 0o777)
            return same(mapping[:], BIG * 12)

    site.put({"large": BIG * 12})
    assert apart(read_across_the_change)


@pytest.mark.basic
def test_a_reader_goes_on_after_its_file_is_renamed(site):
    with opened(site.seen / "big") as fd:
        (site.other / "big").rename(site.other / "large")
        site.outlast_caches()
        assert same(read_all(fd), BIG)


@pytest.mark.on(protocols=NFS)
@pytest.mark.parametrize("moved", ["sub/inner", "sub"], ids=["file", "folder"])
def test_a_writer_goes_on_after_a_rename(site, moved):
    with opened(site.seen / "sub/inner", os.O_RDWR) as fd:
        os.pwrite(fd, b"one", 0)
        os.fsync(fd)
        (site.other / moved).rename(site.other / "moved")
        site.outlast_caches()
        os.pwrite(fd, b"two", 3)
        assert same(read_all(fd), b"onetwo" + INNER[6:])
    path = site.real / ("moved/inner" if moved == "sub" else "moved")
    assert same(path.read_bytes(), b"onetwo" + INNER[6:])


@pytest.mark.on(protocols=NFS)
@pytest.mark.parametrize("how", ["unlink", "replace"])
def test_a_reader_keeps_its_version_or_fails_when_the_file_goes(site, how):
    with opened(site.seen / "big") as fd:
        if how == "unlink":
            (site.other / "big").unlink()
        else:
            (site.other / "small").replace(site.other / "big")
        assert comes_to("ENOENT" if how == "unlink" else SMALL, read_afresh, site.seen / "big")
        got = outcome(read_all, fd)
        assert got in ("ESTALE", "EIO") or same(got, BIG)


@pytest.mark.basic
@pytest.mark.on(protocols=NFS)
def test_a_job_stays_in_its_folder_when_another_takes_the_name(site):
    def job():
        os.chdir(site.seen / "sub")
        assert names(".") == ["inner"]
        (site.other / "sub").rename(site.other / "old")
        (site.other / "sub").mkdir()
        (site.other / "sub/inner").write_bytes(b"the next run's")
        site.outlast_caches()
        os.unlink("inner")
        append("result", b"ours")
        return names(".")

    assert apart(job) == names(site.real / "old") == ["result"]
    assert names(site.real / "sub") == ["inner"]


@pytest.mark.on(protocols=NFS, mounters=CACHED)
def test_a_status_file_that_is_replaced_often_is_read_whole(site):
    """The server deletes the old file under its readers, so the bare client gives ESTALE too.

    That excuses only a read during which the file was replaced.
    """

    def publish():
        for number in range(60):
            (site.other / "status.tmp").write_bytes(bytes([number]) * 500)
            (site.other / "status.tmp").replace(site.other / "status")
            time.sleep(0.05 if number % 10 else 0.5)

    site.put({"status": b"\xff" * 500})
    undisturbed = 0
    with Job(publish) as writer:
        while not writer.ends_within(0.01):
            before = (site.real / "status").read_bytes()
            data = outcome((site.seen / "status").read_bytes)
            was_replaced = (site.real / "status").read_bytes() != before
            undisturbed += not was_replaced
            if not (was_replaced and data == "ESTALE"):
                assert isinstance(data, bytes), data
                assert same(data, (data[:1] or b"?") * 500)
        writer.result()
    assert undisturbed
    assert comes_to(bytes([59]) * 500, outcome, (site.seen / "status").read_bytes)


def test_a_folder_that_was_used_here_can_be_removed_and_made_again(site):
    site.warm("sub/inner")
    assert names(site.seen / "sub") == ["inner"]
    site.outlast_caches()
    (site.other / "sub/inner").unlink()
    (site.other / "sub").rmdir()
    (site.other / "sub").mkdir()
    (site.other / "sub/second").write_bytes(b"second")
    assert comes_to(["second"], names, site.seen / "sub")
    (site.seen / "sub/third").write_bytes(b"third")
    assert names(site.real / "sub") == ["second", "third"]


def test_a_file_that_takes_a_deleted_ones_inode_number_is_another_file(site):
    site.warm("big")
    site.outlast_caches()
    (site.other / "big").unlink()
    (site.other / "heir").write_bytes(NEXT)
    assert comes_to(NEXT, read_afresh, site.seen / "heir")
    assert comes_to("ENOENT", read_afresh, site.seen / "big")


@pytest.mark.basic
@pytest.mark.on(mounters=CACHED)
def test_a_new_file_with_a_deleted_ones_number_size_and_mtime_has_its_own_bytes(site):
    """Unpacking shards of one size does that, and SMB has no ctime to tell them apart."""
    site.warm("big")
    with opened(site.seen / "big", os.O_PATH):
        before = (site.real / "big").stat()
        # A rewrite and a rename give what a reused number would, and every time.
        (site.real / "big").write_bytes(NEXT)
        os.utime(site.real / "big", ns=(before.st_atime_ns, before.st_mtime_ns))
        (site.real / "big").rename(site.real / "shard")
        time.sleep(3)
        assert same(read_afresh(site.seen / "shard"), NEXT)


@pytest.mark.basic
@pytest.mark.on(mounters=CACHED)
def test_a_new_folder_with_a_deleted_ones_number_has_its_own_bytes(site):
    """As when the next version of those shards is unpacked under another name."""
    sizes = {"big": len(BIG), "deep/small": 5000}
    site.put({f"v1/{name}": noise(1, size) for name, size in sizes.items()})
    for name, size in sizes.items():
        assert same(read_afresh(site.seen / "v1" / name), noise(1, size))
    with opened(site.seen / "v1", os.O_PATH):
        for name, size in sizes.items():
            before = (path := site.real / "v1" / name).stat()
            path.write_bytes(noise(2, size))
            os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))
        (site.real / "v1").rename(site.real / "v2")
        time.sleep(3)
        for name, size in sizes.items():
            assert same(read_afresh(site.seen / "v2" / name), noise(2, size))


def _follow(path, start, end):
    """The bytes between these offsets, each as it was first read."""
    found = b""
    with opened(path) as fd:
        while start + len(found) < end:
            found += os.pread(fd, 4096, start + len(found))
    return found


@pytest.mark.on(mounters=["alice"])
def test_readers_that_follow_a_log_together_get_no_zeros(site):
    """Each kernel on the way pads the last page, and learns of a new size before it drops that."""
    lines = [b"line %d\n" % number for number in range(300)]
    path = site.anew("--ttl=0", "--no-passthrough", options=["actimeo=0"]).seen / "big"
    read_afresh(path)
    span = len(BIG), len(BIG) + sum(map(len, lines))
    with Job(_follow, path, *span) as one, Job(_follow, path, *span) as other:
        for line in lines:
            append(site.other / "big", line)
            time.sleep(0.02)
        assert one.result() == other.result() == b"".join(lines)


@pytest.mark.on(mounters=["alice"])
def test_the_read_that_finds_an_append_gets_it(site):
    path = site.anew("--ttl=0", "--no-passthrough", options=["actimeo=0"]).seen / "big"
    with opened(path) as fd:
        read_all(fd)
        append(site.other / "big", b"more")
        assert os.pread(fd, 100, len(BIG)) == b"more"
