"""With --shared, each user gets the answer that the source would give them."""

import os
import shutil
import subprocess
import time

import lmdb
import pytest
from adminkit import ALICE, BOB, CAROL, ROOT, TEAM, User, attempt, mounts_at

from rig.mounts import MIB, settle, wait_until

USERS = (ROOT, ALICE, BOB, CAROL)
# Each is (name, mode, group, ACL), and belongs to ALICE.
FOLDERS = [
    ("closed", 0o700, ALICE.gid, None),
    ("team", 0o2770, TEAM, None),
    ("pass-only", 0o711, ALICE.gid, None),
    ("list-only", 0o744, ALICE.gid, None),
    ("acl-folder", 0o700, ALICE.gid, f"u:{CAROL.uid}:rwx,d:u:{BOB.uid}:rw"),
    ("sticky", 0o1777, ALICE.gid, None),
]
FILES = [
    ("public", 0o644, ALICE.gid, None),
    ("private", 0o600, ALICE.gid, None),
    ("private.big", 0o600, ALICE.gid, None),
    ("for-team", 0o660, TEAM, None),
    ("not-for-team", 0o604, TEAM, None),
    ("acl-allows", 0o600, ALICE.gid, f"u:{CAROL.uid}:rw"),
    ("acl-denies", 0o644, ALICE.gid, f"u:{BOB.uid}:-"),
    ("acl-group", 0o600, ALICE.gid, f"g:{TEAM}:r"),
    *((f"{folder[0]}/inside", 0o644, ALICE.gid, None) for folder in FOLDERS),
]
FILE_NAMES = [entry[0] for entry in FILES]
FOLDER_NAMES = [entry[0] for entry in FOLDERS]
LOOKS = [
    *((look, name) for name in FILE_NAMES for look in ("stat", "read", "access", "getxattr")),
    *(("open_rw", name) for name in FILE_NAMES),
    *((look, name) for name in FOLDER_NAMES for look in ("list", "access")),
    *(("stat", f"{name}/missing") for name in FOLDER_NAMES),
]


def furnish(root):
    root.mkdir(exist_ok=True)
    for name in FOLDER_NAMES:
        (root / name).mkdir()
    for name in FILE_NAMES:
        (root / name).write_bytes(name.encode() * (MIB // 8 if name.endswith(".big") else 10))
        os.setxattr(root / name, "user.note", name.encode())
    for name, mode, group, acl in FOLDERS + FILES:
        os.chown(root / name, ALICE.uid, group)
        os.chmod(root / name, mode)
        if acl:
            subprocess.run(["setfacl", "-m", acl, root / name], check=True)
    return root


@pytest.fixture(scope="module")
def guarded(public):
    settle(furnish(public / "guarded"))
    yield public / "guarded"
    shutil.rmtree(public / "guarded")


def differences(user, mounted, truth, steps):
    ours, theirs = attempt(user, mounted.path, *steps), attempt(user, truth, *steps)
    return [
        f"uid {user.uid} {step}: {got}, where the source gives {wanted}"
        for step, got, wanted in zip(steps, ours, theirs, strict=True)
        if got != wanted
    ]


def test_modes_groups_acls_and_closed_parents_answer_as_on_the_source(mount, guarded):
    mounted = mount("--shared", source=guarded)
    assert attempt(CAROL, guarded, ("read", "private")) == ["EACCES"]
    cold_then_warm = (*reversed(USERS), *USERS)
    assert [d for user in cold_then_warm for d in differences(user, mounted, guarded, LOOKS)] == []

    status = mounted.status()
    assert status["cached_files"] == len(FILES) == len(list(mounted.cache_files()))
    assert status["source_bytes"] == sum(os.path.getsize(guarded / name) for name in FILE_NAMES)
    assert {"nosuid", "nodev"} <= set(mounts_at(mounted.path)[0]["options"].split(","))
    store = mounted.cache / "cachefs-store"
    peeks = [("read", str(path)) for path in store.rglob("*") if path.is_file()]
    assert set(attempt(CAROL, store, ("list", "."), *peeks)) == {"EACCES"}


def test_changes_succeed_and_fail_as_on_the_source_and_belong_to_the_caller(mount, source, work):
    twin = furnish(work / "twin")
    furnish(source)
    mounted = mount("--shared")
    found = []
    for user in (CAROL, BOB, ALICE):
        steps = []
        for folder in FOLDER_NAMES:
            for action in ("create", "mkdir", "symlink"):
                name = f"{folder}/{action}-{user.uid}"
                steps += [(action, name), ("stat", name)]
            steps += [("rename", f"{folder}/create-{CAROL.uid}", "renamed"), ("list", folder)]
        for name in FILE_NAMES:
            steps += [("append", name), ("truncate", name, 5), ("setxattr", name), ("read", name)]
            steps += [("utime", name), ("chown", name, -1, TEAM), ("chown", name, BOB.uid, -1)]
            steps += [("chmod", name, 0o640), ("link", name, f"link-{user.uid}"), ("stat", name)]
        steps += [("unlink", f"{folder}/inside") for folder in FOLDER_NAMES]
        found += differences(user, mounted, twin, steps)
    assert found == []

    def contents(root):
        names = sorted(str(path.relative_to(root)) for path in root.rglob("*"))
        acls = subprocess.check_output(["getfacl", "-Pn", *names], cwd=root)
        return names, acls, attempt(ROOT, root, *(("stat", name) for name in names))

    assert contents(source) == contents(twin)
    assert (source / f"team/create-{BOB.uid}").stat()[4:6] == (BOB.uid, TEAM)


def test_rules_that_only_the_server_knows_hold_for_cached_and_open_files(mount, slow, guarded):
    nas = slow(guarded, squash_root=True)
    nas.deny(BOB.uid, "public")
    nas.deny(CAROL.uid, "sticky")
    mounted = mount("--shared", source=nas.path)
    reads = [("read", name) for name in FILE_NAMES] + [("list", name) for name in FOLDER_NAMES]
    assert attempt(BOB, nas.path, ("read", "public")) == ["EACCES"]
    assert attempt(ROOT, nas.path, ("read", "private")) == ["EACCES"]

    assert differences(ALICE, mounted, nas.path, reads * 2) == []
    assert mounted.status()["cached_files"] == len(FILES)
    with (mounted / "public").open("rb"):
        assert [d for user in USERS for d in differences(user, mounted, nas.path, reads)] == []


def test_a_server_that_allows_more_than_the_mode_says_is_believed(mount, slow, guarded):
    nas = slow(guarded)
    nas.allow(CAROL.uid, "private")
    mounted = mount("--shared", source=nas.path)
    reads = [("read", "private"), ("read", "private.big")]
    assert "EACCES" not in attempt(CAROL, nas.path, *reads)
    users = (CAROL, BOB, CAROL)
    assert [d for user in users for d in differences(user, mounted, nas.path, reads)] == []


def test_one_user_with_fewer_groups_does_not_ride_on_their_own_earlier_open(mount, guarded):
    mounted = mount("--shared", source=guarded)
    reads = [("read", "for-team"), ("read", "acl-group"), ("read", "team/inside")] * 2
    assert "EACCES" not in attempt(BOB, mounted.path, *reads)
    assert set(attempt(User(BOB.uid, BOB.gid), mounted.path, *reads)) == {"EACCES"}


def test_a_withdrawn_permission_takes_effect_within_the_ttl(mount, slow, source):
    nas = slow(furnish(source))
    mounted = mount("--shared", "--ttl", "0.5", source=nas.path)
    settle(source)
    names = ("public", "acl-allows", "pass-only/inside", "acl-folder/inside", "sticky/inside")
    reads = [("read", name) for name in names]
    assert "EACCES" not in attempt(CAROL, mounted.path, *reads, *reads)
    wait_until(lambda: mounted.status()["cached_files"] == len(names), "the files to be cached")
    assert "EACCES" not in attempt(CAROL, mounted.path, *reads)

    (source / "public").chmod(0o640)
    (source / "pass-only").chmod(0o700)
    subprocess.run(["setfacl", "-b", source / "acl-allows", source / "acl-folder"], check=True)
    nas.deny(CAROL.uid, "sticky/inside")
    time.sleep(0.7)
    assert "EACCES" not in attempt(ALICE, mounted.path, *reads)
    assert attempt(CAROL, mounted.path, *reads) == ["EACCES"] * len(reads)


def test_a_symlink_swapped_in_on_the_source_gives_a_user_no_more_rights(mount, source, work):
    vault = work / "vault"
    vault.mkdir(mode=0o700)
    (vault / "file").write_text("for root only")
    (source / "folder").mkdir()
    for name in ("folder/file", "file"):
        (source / name).write_text("anybody's")
    for name in ("folder", "folder/file", "file"):
        os.chown(source / name, CAROL.uid, CAROL.gid)
    mounted = mount("--shared", "--ttl", "inf")
    assert "EACCES" not in attempt(CAROL, mounted.path, ("stat", "folder/file"), ("stat", "file"))

    (source / "folder").rename(source / "old")
    (source / "folder").symlink_to(vault)
    (source / "file").unlink()
    (source / "file").symlink_to(vault / "file")
    before = (vault / "file").stat()
    steps = [("create", "folder/new"), ("list", "folder")]
    for name in ("folder/file", "file"):
        steps += [("read", name), ("append", name), ("truncate", name, 0), ("chmod", name, 0o666)]
    outcomes = attempt(CAROL, mounted.path, *steps, ("unlink", "folder/file"))

    assert (vault / "file").stat() == before
    assert os.listdir(vault) == ["file"]
    assert attempt(ROOT, vault, ("read", "file"))[0] not in outcomes


def test_a_mount_that_is_not_shared_is_closed_to_other_users(mount, guarded):
    mounted = mount(source=guarded)
    assert (mounted / "public").read_bytes() == (guarded / "public").read_bytes()
    assert attempt(ALICE, mounted.path, ("read", "public"), ("list", ".")) == ["EACCES"] * 2


def test_the_right_to_a_new_version_is_no_right_to_the_cached_old_one(mount, source):
    (source / "file").write_bytes(b"secret")
    (source / "file").chmod(0o600)
    settle(source)
    mounted = mount("--shared", "--ttl", "inf")
    assert (mounted / "file").read_bytes() == b"secret"
    assert attempt(CAROL, mounted.path, ("stat", "file"), ("read", "file"))[1] == "EACCES"
    (source / "file").write_bytes(b"public")
    (source / "file").chmod(0o644)
    assert attempt(CAROL, mounted.path, ("read", "file")) == attempt(
        CAROL, source, ("read", "file")
    )


def test_nobody_may_truncate_the_lock_of_anothers_lmdb(mount):
    mounted = mount("--shared")
    with lmdb.open(str(mounted / "db")):
        assert attempt(CAROL, mounted.path, ("truncate", "db/lock.mdb", 0)) == ["EACCES"]
