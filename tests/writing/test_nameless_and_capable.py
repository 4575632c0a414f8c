"""O_TMPFILE, and files with capabilities."""

import errno
import os
import struct

import pytest

from admin.adminkit import ALICE, attempt
from reading.probes import opened, read_all, run
from rig.jobs import outcome

CAPABILITY = "security.capability"
NET_RAW = struct.pack("<5I", 0x02000001, 1 << 13, 0, 0, 0)
needs_tmpfile = pytest.mark.skipif(
    tuple(map(int, os.uname().release.split(".")[:2])) < (6, 1), reason="FUSE_TMPFILE is in 6.1"
)


def give_name(fd, path):
    with opened("/proc/self/fd") as descriptors:
        os.link(str(fd), path, src_dir_fd=descriptors, follow_symlinks=True)


@needs_tmpfile
@pytest.mark.parametrize("access", [os.O_RDWR, os.O_WRONLY])
@pytest.mark.parametrize("crashes", [False, True])
def test_a_file_that_is_made_with_no_name_gets_one_later(mount, source, access, crashes):
    mounted = mount(expect="took over")
    with opened(mounted.path, os.O_TMPFILE | access) as fd:
        if crashes:
            mounted.crash()
        os.write(fd, b"first")
        os.fchmod(fd, 0o640)
        assert os.fstat(fd).st_nlink == 0 and os.listdir(source) == os.listdir(mounted.path) == []
        with opened(f"/proc/self/fd/{fd}") as again:
            assert read_all(again) == b"first"
        give_name(fd, mounted / "named")
        os.write(fd, b", second")
        assert os.path.samestat(os.fstat(fd), (mounted / "named").stat())
    for folder in (source, mounted.path):
        assert (folder / "named").read_bytes() == b"first, second"
        found = (folder / "named").stat()
        assert (found.st_nlink, found.st_mode & 0o777) == (1, 0o640)


@needs_tmpfile
def test_a_nameless_file_has_the_sources_errors(mount, slow):
    with opened((mounted := mount()).path, os.O_TMPFILE | os.O_RDWR | os.O_EXCL) as fd:
        assert outcome(give_name, fd, mounted / "named") == "ENOENT"
    nas, how = slow(), os.O_TMPFILE | os.O_RDWR
    assert outcome(os.open, mount(source=nas.path).path, how) == outcome(os.open, nas.path, how)


def test_capabilities_are_copied_and_end_with_a_write(mount, source):
    (source / "ping").write_bytes(b"program")
    (source / "ping").chmod(0o777)
    os.setxattr(source / "ping", CAPABILITY, NET_RAW)
    mounted = mount("--shared")
    run("cp", "-a", mounted / "ping", mounted / "copy")
    for folder in (mounted.path, source):
        assert os.getxattr(folder / "copy", CAPABILITY) == NET_RAW
    assert attempt(ALICE, mounted.path, ("append", "copy")) == [None]
    for folder in (mounted.path, source):
        assert outcome(os.getxattr, folder / "copy", CAPABILITY) == "ENODATA"


def test_writes_do_not_each_ask_the_source_for_capabilities(mount, slow, source):
    (source / "old").write_bytes(b"old")
    mounted = mount(source=(nas := slow()).path)
    nas.fail(errno.EPERM, "xattr")
    with opened(mounted / "old", os.O_WRONLY) as fd:
        for _ in range(100):
            os.pwrite(fd, b"x", 0)
    (mounted / "new").write_bytes(b"new")
    assert nas.counters().faults <= 1
