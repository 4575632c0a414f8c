"""On a shared mount the fast path answers a job that reads on and on. The source still decides."""

import os
import subprocess
import time

import pytest
from adminkit import ALICE, BOB, TEAM

from cachefs.source.link import GRACE_SECONDS
from rig.jobs import Job, apart, outcome
from rig.mounts import settle, wait_until

TTL = 0.6
NAMES = [f"outer/inner/{number}" for number in range(40)]


@pytest.fixture
def nas(slow, source):
    (source / "outer/inner").mkdir(parents=True)
    for name in NAMES:
        (source / name).write_bytes(name.encode())
    settle(source)
    return slow(source)


def become(user, groups=None):
    os.setgroups(user.groups if groups is None else groups)
    os.setresgid(user.gid, user.gid, user.gid)
    os.setresuid(user.uid, user.uid, 0)


def read(path):
    with open(path, "rb", buffering=0) as file:
        return file.read()


def epoch(folder, names=NAMES):
    return {outcome(read, folder / name) == name.encode() for name in names}


def test_within_the_ttl_the_source_is_not_asked_again(nas, mount):
    made = mount("--shared", "--ttl=1h", source=nas.path)

    def job():
        become(BOB)
        assert epoch(made.path) == epoch(made.path) == {True}
        nas.reset()
        assert epoch(made.path) == {True}
        return nas.counters().opens

    assert apart(job) == 0


def test_no_right_outlasts_the_ttl_while_the_source_is_away(nas, mount):
    made = mount("--shared", f"--ttl={TTL}", source=nas.path, expect="not answering")

    def job():
        become(BOB)
        return epoch(made.path, NAMES[:1])

    assert apart(job) == {True}
    nas.hang()
    (nas.backing / NAMES[0]).chmod(0o600)
    time.sleep(TTL)
    with Job(job) as reader:
        assert not reader.ends_within(GRACE_SECONDS + 2)
        nas.heal()
        assert reader.result() == {False}


LOSSES = {
    "the file's mode": lambda nas: (nas.backing / NAMES[0]).chmod(0o600),
    "the file's ACL": lambda nas: subprocess.run(
        ["setfacl", "-m", f"u:{BOB.uid}:-", nas.backing / NAMES[0]], check=True
    ),
    "its folder's mode": lambda nas: (nas.backing / "outer/inner").chmod(0o700),
    "the mode of a folder above": lambda nas: (nas.backing / "outer").chmod(0o700),
    "a server's rule for the folder": lambda nas: nas.deny(BOB.uid, "outer/inner/"),
    "a server's rule for one file": lambda nas: nas.deny(BOB.uid, NAMES[0]),
}


@pytest.mark.parametrize("loss", LOSSES)
@pytest.mark.parametrize("by", ["path", "working folder", "descriptor"])
def test_a_lost_right_ends_a_running_jobs_reads_within_the_ttl(nas, mount, work, loss, by):
    made = mount("--shared", f"--ttl={TTL}", source=nas.path)
    (work / "signs").mkdir(0o777)
    (work / "signs").chmod(0o777)

    def job():
        become(BOB)
        os.chdir(made / "outer/inner")
        held = os.open("0", os.O_PATH)
        path = {"path": made / NAMES[0], "working folder": "0"}.get(by, f"/proc/self/fd/{held}")
        assert epoch(made.path) == epoch(made.path) == {True}
        (work / "signs/reading").touch()
        last_success = 0
        while not (work / "signs/stop").exists():
            outcome(read, "1")
            started = time.monotonic()
            if outcome(read, path) == NAMES[0].encode():
                last_success = started
        return last_success

    with Job(job) as reader:
        wait_until(lambda: (work / "signs/reading").exists() or reader.ends_within(0), "the job")
        time.sleep(TTL)
        LOSSES[loss](nas)
        lost = time.monotonic()
        time.sleep(2 * TTL)
        (work / "signs/stop").touch()
        assert 0 < reader.result() < lost + TTL


def test_one_users_right_is_no_other_users(nas, mount):
    os.chown(nas.backing / NAMES[0], ALICE.uid, ALICE.gid)
    (nas.backing / NAMES[0]).chmod(0o600)
    settle(nas.backing)
    made = mount("--shared", "--ttl=1h", source=nas.path)

    def job():
        answers = []
        for user in (ALICE, BOB, ALICE):
            os.setresuid(0, 0, 0)
            become(user)
            epoch(made.path)
            answers.append((epoch(made.path, NAMES[:1]), epoch(made.path, NAMES[1:])))
        return answers

    assert apart(job) == [({True}, {True}), ({False}, {True}), ({True}, {True})]


def test_a_process_that_leaves_a_group_loses_its_rights(nas, mount):
    os.chown(nas.backing / NAMES[0], 0, TEAM)
    (nas.backing / NAMES[0]).chmod(0o640)
    settle(nas.backing)
    made = mount("--shared", f"--ttl={TTL}", source=nas.path)

    def job():
        become(BOB)
        before = epoch(made.path) | epoch(made.path)
        os.setresuid(0, 0, 0)
        become(BOB, groups=[])
        time.sleep(TTL)
        return before, epoch(made.path, NAMES[1:]), epoch(made.path, NAMES[:1])

    assert apart(job) == ({True}, {True}, {False})


def test_a_chmod_through_the_mount_holds_at_once(nas, mount):
    made = mount("--shared", "--ttl=1h", source=nas.path)

    def job():
        answers = []
        for name in (NAMES[0], "outer"):
            become(BOB)
            answers.append(epoch(made.path, NAMES[1:]) | epoch(made.path, NAMES[1:]))
            epoch(made.path)
            os.setresuid(0, 0, 0)
            (made / name).chmod(0o700)
            become(BOB)
            answers.append(epoch(made.path, NAMES[:1] if name == NAMES[0] else NAMES))
            os.setresuid(0, 0, 0)
        return answers

    assert apart(job) == [{True}, {False}, {True}, {False}]


def test_more_identities_than_the_fast_path_has_numbers_stay_apart(nas, mount):
    for number, name in enumerate(NAMES):
        os.chown(nas.backing / name, 40000 + number, 0)
        (nas.backing / name).chmod(0o400)
    settle(nas.backing)
    made = mount("--shared", "--ttl=1h", source=nas.path)

    def job():
        readable = {}
        for number in range(len(NAMES)):
            os.setresuid(0, 0, 0)
            os.setresuid(40000 + number, 40000 + number, 0)
            tried = [NAMES[number], NAMES[number], NAMES[number - 32]]
            readable[number] = [epoch(made.path, [name]) for name in tried]
        return readable

    assert apart(job) == {number: [{True}, {True}, {False}] for number in range(len(NAMES))}
