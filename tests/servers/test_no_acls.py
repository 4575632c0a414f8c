"""A source with no POSIX ACLs, as NFSv4 is, under a plain user's mount."""

import os
import subprocess
import time

import pytest

from admin.adminkit import CAROL, NOBODY, attempt

STEPS = [
    ("list", "sub"),
    ("read", "sub/inner"),
    ("access", "sub/inner"),
    ("append", "sub/inner"),
    ("create", "sub/new"),
    ("read", "small"),
    ("append", "big"),
]


@pytest.mark.parametrize("acls", [True, False], ids=["acls", "no_acls"])
def test_a_plain_user_has_the_sources_rights_to_a_colleagues_files(
    kit, slow, mount, work, fuse_device, as_user, acls
):
    for name, mode in (("sub", 0o755), ("sub/inner", 0o644), ("small", 0o640), ("big", 0o666)):
        os.chown(kit / name, CAROL.uid, CAROL.gid)
        (kit / name).chmod(mode)
    nas, home = slow(kit, no_acls=not acls), work / "home"
    for folder in (home, home / "mount"):
        folder.mkdir()
        os.chown(folder, NOBODY.uid, NOBODY.gid)
    fuse_device(0o666)
    made = mount(source=nas.path, path=home / "mount", cache=home / "cache", **as_user(NOBODY))

    wanted = attempt(NOBODY, nas.path, *STEPS)
    assert wanted[0] == ["inner"]
    assert attempt(NOBODY, made.path, *STEPS) == wanted


def test_the_top_folders_acl_holds_and_ends_within_the_ttl(kit, mount, work, fuse_device, as_user):
    def grant(rights):
        subprocess.run(["setfacl", "-m", f"u:{NOBODY.uid}:{rights}", kit], check=True)

    kit.chmod(0o750)
    grant("rx")
    for folder in (home := work / "home", home / "mount"):
        folder.mkdir()
        os.chown(folder, NOBODY.uid, NOBODY.gid)
    fuse_device(0o666)
    places = {"source": kit, "path": home / "mount", "cache": home / "cache"}
    made = mount("--ttl=1", **places, **as_user(NOBODY))
    reads = [("read", "small")] * 3
    assert attempt(NOBODY, made.path, *reads) == attempt(NOBODY, kit, *reads) != ["EACCES"] * 3
    grant("-")
    time.sleep(1.1)
    assert attempt(NOBODY, made.path, *reads) == ["EACCES"] * 3
    grant("rx")
