"""The server's rules hold through the mount. SMB has one login and no modes, so most is NFS."""

import fcntl
import os
import subprocess

import pytest
from exports import NFS
from files import SMALL, append, comes_to, names, opened, read_afresh, same
from people import ALICE, BOB, CAROL, ROOT, TEAM

from rig.jobs import outcome


@pytest.mark.basic
def test_a_colleagues_open_folder_can_be_read_but_not_changed(site):
    site.put({"bobs/notes": SMALL}, BOB)
    assert names(site.seen / "bobs") == ["notes"]
    assert same(read_afresh(site.seen / "bobs/notes"), SMALL)
    assert outcome(append, site.seen / "bobs/notes", b"x") == "EACCES"
    assert outcome((site.seen / "bobs/new").mkdir) == "EACCES"


def test_a_colleagues_private_file_cannot_be_read(site):
    site.put({"secret": SMALL}, BOB, 0o600)
    assert outcome(read_afresh, site.seen / "secret") == "EACCES"


@pytest.mark.on(protocols=NFS)
def test_a_warm_file_closes_when_its_owner_takes_the_right_away(site):
    site.put({"notes": SMALL}, BOB)
    assert same(read_afresh(site.seen / "notes"), SMALL)
    BOB.call((site.other / "notes").chmod, 0o600)
    assert comes_to("EACCES", read_afresh, site.seen / "notes")


@pytest.mark.on(mounters=("bare", "shared"))
def test_one_warm_file_of_many_closes_when_the_server_takes_the_right_away(site):
    """An SMB client sees no new mode and no new ctime: only an open tells."""
    notes = [f"bobs/{number}" for number in range(12)]
    site.put(dict.fromkeys(notes, SMALL), BOB)
    for name in notes:
        assert same(read_afresh(site.seen / name), SMALL)
    BOB.call((site.real / notes[-1]).chmod, 0o600)
    assert comes_to("EACCES", read_afresh, site.source / notes[-1])
    site.outlast_caches()
    for name in notes[:-1]:
        assert same(read_afresh(site.seen / name), SMALL)
    assert same(outcome(read_afresh, site.seen / notes[-1]), "EACCES")


@pytest.mark.on(protocols=NFS, mounters=("bare", "alice", "shared"))
def test_a_supplementary_group_gives_its_rights(site):
    site.put({"plans": b"plans"}, BOB, 0o660)
    ROOT.call(os.chown, site.real / "plans", BOB.uid, TEAM)
    append(site.seen / "plans", b" and more")
    assert read_afresh(site.seen / "plans") == b"plans and more"


@pytest.mark.on(protocols=NFS, mounters=("bare", "shared"))
def test_a_right_that_only_the_servers_acl_gives_holds(site):
    site.put({"granted": SMALL}, BOB, 0o600)
    grant = ["setfacl", "-m", f"u:{ALICE.uid}:r", site.real / "granted"]
    BOB.call(subprocess.run, grant, check=True, timeout=30)
    assert same(read_afresh(site.seen / "granted"), SMALL)
    assert CAROL.call(outcome, read_afresh, site.seen / "granted") == "EACCES"


@pytest.mark.on(protocols=NFS, mounters=("bare", "alice", "shared"))
def test_an_acl_gives_the_right_to_write_and_then_takes_all(site):
    def grant(rights):
        command = ["setfacl", "-m", f"u:{ALICE.uid}:{rights}", site.real / "plans"]
        BOB.call(subprocess.run, command, check=True, timeout=30)

    site.put({"plans": b"plans"}, BOB, 0o644)
    grant("rw")
    append(site.seen / "plans", b" and more")
    assert read_afresh(site.seen / "plans") == b"plans and more"
    grant("-")
    assert comes_to("EACCES", read_afresh, site.seen / "plans")


@pytest.mark.on(protocols=NFS, mounters=("bare", "alice", "shared"))
def test_a_warm_handle_takes_a_lock_after_chmod_0(site):
    read_afresh(site.seen / "small")
    with opened(site.seen / "small") as fd:
        (site.seen / "small").chmod(0)
        assert outcome(fcntl.flock, fd, fcntl.LOCK_SH) is None


@pytest.mark.on(protocols=NFS, mounters=("bare", "shared"))
def test_one_users_warm_file_stays_closed_to_others_and_to_squashed_root(site):
    site.put({"secret": SMALL}, ALICE, 0o600)
    assert same(read_afresh(site.seen / "secret"), SMALL)
    for user in (BOB, ROOT):
        assert user.call(outcome, read_afresh, site.seen / "secret") == "EACCES"


@pytest.mark.on(protocols=NFS, mounters=["shared"])
@pytest.mark.parametrize("flags", [(), ("--immutable=*",)], ids=["mutable", "immutable"])
def test_a_right_to_list_follows_a_chmod_long_before_the_client_would_ask(site, flags):
    site = site.anew("--ttl=1", *flags)
    for mode, expected in (0o755, ["inner"]), (0o711, "EACCES"), (0o755, ["inner"]):
        ROOT.call((site.real / "sub").chmod, mode)
        site.outlast_caches()
        assert BOB.call(outcome, os.listdir, site.seen / "sub") == expected


@pytest.mark.on(protocols=NFS, mounters=("bare", "shared"))
def test_a_private_folder_works_for_its_owner_alone(site):
    (site.seen / "private").mkdir(0o700)
    (site.seen / "private/notes").write_bytes(SMALL)
    site.outlast_caches()
    assert same(read_afresh(site.seen / "private/notes"), SMALL)
    assert BOB.call(outcome, read_afresh, site.seen / "private/notes") == "EACCES"


@pytest.mark.on(protocols=NFS, mounters=("bare", "shared"))
def test_each_user_owns_what_they_make(site):
    site.real.chmod(0o1777)
    BOB.call((site.seen / "bobs").write_bytes, b"x")
    assert (site.real / "bobs").stat().st_uid == BOB.uid
    assert CAROL.call(outcome, (site.seen / "bobs").unlink) == "EPERM"


@pytest.mark.on(mounters=("root", "alice"))
def test_a_mount_of_one_user_is_closed_to_others(site):
    assert BOB.call(outcome, read_afresh, site.seen / "small") == "EACCES"
