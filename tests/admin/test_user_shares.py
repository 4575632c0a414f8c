"""Who uses a shared mount's room, and --user-share."""

import os
import random
import subprocess

import pytest
from adminkit import ALICE, BOB, refusal

from rig.mounts import MIB, settle, wait_until

SETS = {"bob": (6, 2 * MIB), "large": (15, 2 * MIB), "small": (300, 100 << 10)}


@pytest.fixture(scope="session")
def sets(public):
    for name, (count, size) in SETS.items():
        (folder := public / "shares" / name).mkdir(parents=True)
        for number in range(count):
            (folder / str(number)).write_bytes(random.Random(number).randbytes(size))
    settle(folder)
    return folder.parent


def by_user(mounted, **options):
    lines = mounted.report("status", mounted.path, "--by-user", **options)
    return {line["uid"]: line for line in lines}


def cached_mib(mounted, user):
    return by_user(mounted).get(user.uid, {"cached_bytes": 0})["cached_bytes"] / MIB


def read_as(user, *paths):
    subprocess.run(["cat", *paths], stdout=subprocess.DEVNULL, check=True, **user.options)


def test_by_user_shows_room_and_open_files_and_lasts_a_remount(mount, sets, as_user, spawn):
    mounted = mount("--shared", source=sets)
    read_as(BOB, *(mounted / "bob").iterdir())
    mounted.run("warm", mounted / "small", **as_user(ALICE))
    read_as(ALICE, mounted / "bob/0")
    holder = spawn(["sh", "-c", f"exec sleep 100 < {mounted / 'bob/1'}"], **ALICE.options)
    wait_until(lambda: by_user(mounted)[ALICE.uid]["open_handles"] == 1, "the open to show")

    lines = by_user(mounted)
    assert lines[ALICE.uid]["open_files"] == [str(mounted / "bob/1")]
    assert (lines[BOB.uid]["cached_bytes"], lines[BOB.uid]["open_handles"]) == (12 * MIB, 0)
    assert (lines[ALICE.uid]["cached_files"], len(lines)) == (300, 2)
    assert by_user(mounted, **as_user(BOB)).keys() == {BOB.uid}
    assert str(ALICE.uid) in mounted.run("status", "--by-user").stdout

    holder.kill()
    holder.wait()
    mounted.remount()
    mounted.run("flush", mounted / "bob/0")
    assert cached_mib(mounted, BOB) == 10


@pytest.mark.parametrize("greedy", ["large", "small"])
def test_one_users_warm_stops_at_their_share(mount, sets, as_user, greedy):
    mounted = mount("--shared", "--cache-size", "20M", "--user-share", "40%", source=sets)
    mounted.run("warm", mounted / "bob", *(mounted / f"large/{n}" for n in range(3)))  # as root
    assert "--user-share" in refusal("warm", mounted / greedy, **as_user(ALICE))
    assert 6 <= cached_mib(mounted, ALICE) <= 10.5  # the share, and what its last victim left free
    for _ in range(4):
        read_as(ALICE, *(mounted / greedy).iterdir())
    assert by_user(mounted)[0]["cached_bytes"] >= 8 * MIB


def test_free_room_is_anybodys_until_another_user_needs_it(mount, sets, as_user):
    mounted = mount("--shared", "--cache-size", "20M", "--user-share", "50%", source=sets)
    mounted.run("warm", mounted / "large", check=False, **as_user(ALICE))
    assert cached_mib(mounted, ALICE) >= 18
    read_as(BOB, *(mounted / f"bob/{number}" for number in range(4)))
    wait_until(lambda: cached_mib(mounted, BOB) == 8, "Bob's files to be cached")


def test_a_cache_from_before_has_no_owner_and_makes_way(mount, sets, as_user):
    mounted = mount("--cache-size", "20M", source=sets)
    mounted.run("warm", mounted / "large", check=False)
    assert by_user(mounted).keys() == {os.geteuid()}
    mounted.flags = (*mounted.flags, "--shared", "--user-share", "10%")
    mounted.remount()
    assert by_user(mounted).keys() == {None}
    mounted.run("warm", mounted / "bob", **as_user(BOB))
    assert cached_mib(mounted, BOB) == 12


def test_a_share_needs_a_shared_mount_and_a_size(sets, point, places):
    assert "--shared" in refusal("mount", sets, point, *places, "--user-share", "40%")
    for bad in ("0%", "40", "140%"):
        assert "--user-share" in refusal("mount", sets, point, "--user-share", bad, code=2)
