"""Linux 4.18 and older container profiles, which lack openat2 and the calls that came with it."""

import errno
import os
import subprocess
import sys

import pytest

from admin.adminkit import ALICE, CAROL, NOBODY, TEAM, attempt
from reading.probes import describe, opened, read_afresh, run
from rig.jobs import outcome
from rig.seccomp import FIRST_AFTER_4_18, failing

FILTERS = {
    "new": None,
    "4.18": failing(errno.ENOSYS, from_number=FIRST_AFTER_4_18),
    "container": failing(errno.EPERM, "openat2", "faccessat2"),
}
CHANGES = """
mkdir -p made/deep; cp big made/deep/copy; echo more >> small; ln small hard; ln -s small soft
mv sub made/moved; chmod 600 made/moved/inner; setfattr -n user.note -v x big; rm -r db
"""
READ_BATCH = """
import os, sys, time
from cachefs.model import Attrs
from cachefs.native import engine, small_files

def body(name):
    # The version that the name leads to, so that only its open can refuse it.
    path = os.path.join(sys.argv[1], name)
    found = os.stat(path if os.path.exists(path) else sys.argv[1])
    version = Attrs(found.st_ino, 4, found.st_mtime_ns, found.st_ctime_ns, *[0] * 8)
    return small_files.new_body(name.encode(), version.pack(), 4, 0, 0, 0)

folder, bodies = os.open(sys.argv[1], os.O_PATH), {name: body(name) for name in sys.argv[2:]}
engine.start()
before = os.listdir("/proc/self/fd")
small_files.read(None, folder, b"", list(bodies.values()), False)
while any(small_files.state_of(each) < small_files.ARRIVED for each in bodies.values()):
    time.sleep(0.01)
assert os.listdir("/proc/self/fd") == before
print(*(name for name, each in bodies.items() if small_files.bytes_of(each)))
"""


@pytest.fixture(params=FILTERS)
def old_mount(request, mount):
    return lambda *flags, **options: mount(*flags, preexec_fn=FILTERS[request.param], **options)


def test_reading_and_writing_work(old_mount, kit):
    made = old_mount(source=kit)
    assert describe(made.path) == describe(kit)
    run("sh", "-ec", CHANGES, cwd=made.path)
    assert (kit / "made/deep/copy").read_bytes() == (kit / "big").read_bytes()
    assert describe(made.path) == describe(kit)


def test_a_shared_mount_gives_each_user_the_sources_rights(old_mount, kit):
    (kit / "small").chmod(0o600)
    steps = [(act, name) for act in ("read", "access", "append") for name in ("big", "small")]
    made = old_mount("--shared", source=kit)
    assert attempt(CAROL, made.path, *steps) == attempt(CAROL, kit, *steps)


def test_no_call_follows_a_symlink_that_took_a_folders_place(old_mount, kit, work):
    outside = work / "outside"
    (outside / "deep").mkdir(parents=True)
    (kit / "sub/deep").mkdir()
    (outside / "deep/secret").write_bytes(b"secret")
    before, made = describe(outside), old_mount("--ttl=inf", source=kit)
    with opened(made / "sub/deep", os.O_PATH) as deep:
        (kit / "sub").rename(kit / "old")
        (kit / "sub").symlink_to(outside)
        # By a path, the kernel itself would follow the link once it had seen it.
        assert outcome(os.open, "secret", os.O_RDONLY, dir_fd=deep) in ("ENOENT", "ESTALE")
        outcome(os.mkdir, "made", dir_fd=deep)
        outcome(os.unlink, "secret", dir_fd=deep)
    assert describe(outside) == before


@pytest.mark.parametrize("kernel", FILTERS)
def test_batches_of_small_files_are_read_and_stay_beneath_their_folder(
    privileges, kernel, source, work
):
    (source / "a/b").mkdir(parents=True)
    for path in (source / "top", source / "a/b/deep", work / "outside"):
        path.write_bytes(b"data")
    (source / "folder").symlink_to("a")
    (source / "file").symlink_to("top")
    refused = ["folder/b/deep", "file", "../outside", "a/../../outside", work / "outside"]
    refused += ["a/missing/deep", "a/" + "n" * 300]
    command = [sys.executable, "-c", READ_BATCH, source, "top", "a/b/deep", *refused]
    read = subprocess.check_output(command, preexec_fn=FILTERS[kernel], text=True, timeout=60)
    assert read.split() == ["top", "a/b/deep"]


@pytest.mark.parametrize(
    ("code", "call", "flags", "reason"),
    [
        (errno.EPERM, "statx", [], "the statx system call"),
        (errno.ENOSYS, "statx", [], "the statx system call"),
        (errno.EPERM, "unshare", [], "the unshare system call"),
        (errno.EPERM, "setgroups", ["--shared"], "cannot act as other users"),
    ],
)
def test_what_the_kernel_cannot_do_is_refused_with_the_reason(mount, code, call, flags, reason):
    with pytest.raises(AssertionError, match=f"exited 1: cachefs: .*{reason}"):
        mount(*flags, preexec_fn=failing(code, call))


def test_a_private_read_only_mount_needs_neither_unshare_nor_setgroups(mount, kit):
    made = mount("--read-only", source=kit, preexec_fn=failing(errno.EPERM, "unshare", "setgroups"))
    assert read_afresh(made / "big") == (kit / "big").read_bytes()


@pytest.mark.parametrize("mode", [0o777, 0o700], ids=["takes", "gives"])
def test_a_shared_mount_follows_an_acl_on_a_program_a_fifo_and_a_folder(old_mount, source, mode):
    (source / "program").touch()
    (source / "folder").mkdir()
    os.mkfifo(source / "fifo")
    rights = "r" if mode == 0o777 else "rwx"
    for path in source.iterdir():
        path.chmod(mode)
        run("setfacl", "-m", f"u:{CAROL.uid}:{rights},g:{TEAM}:{rights}", path)
    steps = [("access", "program"), ("access", "folder"), ("open", "fifo", os.O_RDWR)]
    made = old_mount("--shared")
    for user in CAROL, ALICE, NOBODY:
        assert attempt(user, made.path, *steps) == attempt(user, source, *steps)
