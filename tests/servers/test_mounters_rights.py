"""On a plain user's mount the source decides what that user may do, also with what is cached."""

import fcntl
import os
import shutil
import subprocess
import time

import pytest

from admin.adminkit import CAROL, NOBODY, attempt
from reading.probes import opened
from rig.jobs import Job, apart, outcome
from rig.mounts import settle, wait_until

TTL = 0.3
TRIES = [("read",), ("access",), ("open_rw",), ("append",), ("truncate", 3), ("read",)]


@pytest.fixture
def own_mount(mount, work, fuse_device, as_user):
    def start(source, ttl=TTL):
        for folder in (home := work / "home", home / "mount"):
            folder.mkdir()
            os.chown(folder, NOBODY.uid, NOBODY.gid)
        fuse_device(0o666)
        places = {"source": source, "path": home / "mount", "cache": home / "cache"}
        return mount(f"--ttl={ttl}", **places, **as_user(NOBODY))

    return start


def nobodys(function):
    def call():
        os.setgroups([])
        os.setresgid(*[NOBODY.gid] * 3)
        os.setresuid(*[NOBODY.uid] * 3)
        return function()

    return call


def as_nobody(function):
    return apart(nobodys(function))


def put(path, owner, mode, rights=None):
    if not path.exists():
        shutil.copy(shutil.which("true"), path)
    os.chown(path, owner.uid, owner.gid)
    path.chmod(mode)
    if rights:
        subprocess.run(["setfacl", "-m", f"u:{NOBODY.uid}:{rights}", path], check=True)


def test_an_acl_gives_and_takes_rights_as_on_the_source(own_mount, source):
    cases = {"writes": (0o644, "rw"), "denied": (0o755, "-"), "reads": (0o744, "r")}
    cases |= {"runs": (0o744, "rx"), "not runnable": (0o755, "r"), "blind": (0o600, "w")}
    for side in ("direct", "mounted"):
        (source / side / "closed").mkdir(parents=True)
        put(source / side / "closed", CAROL, 0o755, "-")
        for name, (mode, rights) in cases.items():
            put(source / side / name, CAROL, mode, rights)
    made = own_mount(source)

    def outcomes(folder):
        runs = as_nobody(lambda: [outcome(subprocess.call, folder / name) for name in cases])
        steps = [(action, name, *more) for name in cases for action, *more in TRIES]
        return runs, attempt(NOBODY, folder, ("open", "closed", os.O_DIRECTORY), *steps)

    assert outcomes(made / "mounted") == outcomes(source / "direct")


def test_a_right_that_only_the_server_grants_holds(own_mount, source, slow):
    (source / "theirs").mkdir()
    put(source / "theirs/file", CAROL, 0o600)
    put(source / "theirs", CAROL, 0o700)
    nas = slow(no_acls=True)
    nas.allow(NOBODY.uid, "theirs")
    made = own_mount(nas.path)
    steps = [("list", "theirs"), *[(action, "theirs/file") for action in ("read", "open_rw") * 2]]
    assert "EACCES" not in (wanted := attempt(NOBODY, nas.path, *steps))
    assert attempt(NOBODY, made.path, *steps) == wanted


def test_a_cached_file_is_refused_within_the_ttl_though_a_handle_is_open(own_mount, source):
    for name in ("held", "closed"):
        put(source / name, CAROL, 0o644)
    settle(source)
    made = own_mount(source)

    def deny():
        for name in ("held", "closed"):
            put(source / name, CAROL, 0o644, "-")

    def reader():
        reads = [outcome((made / name).read_bytes) for name in ("held", "closed")]
        with opened(made / "held") as fd:
            (signs / "open").touch()
            wait_until((signs / "denied").exists, "the change")
            reads += [outcome((made / name).read_bytes) for name in ("held", "closed") * 2]
            reads.append(os.read(fd, 1 << 20))
        time.sleep(0.6)
        return [*reads, outcome((made / "held").read_bytes)]

    (signs := source.parent / "signs").mkdir()
    signs.chmod(0o777)
    with Job(nobodys(reader)) as job:
        wait_until(lambda: (signs / "open").exists() or job.ends_within(0), "the reader")
        deny()
        time.sleep(2 * TTL)
        (signs / "denied").touch()
        data = (source / "held").read_bytes()
        assert job.result() == [data, data, *["EACCES"] * 4, data, "EACCES"]


def test_a_chmod_through_the_mount_holds_for_what_is_cached(own_mount, source):
    (source / "folder").mkdir()
    for name in ("file", "folder/inner", "folder", "."):
        put(source / name, NOBODY, 0o755)
    settle(source)
    made = own_mount(source, ttl="1h")

    def job():
        file, inner = made / "file", made / "folder/inner"
        assert file.read_bytes() == inner.read_bytes() and os.listdir(inner.parent)
        file.chmod(0o655)
        answers = [outcome(subprocess.call, file)]
        file.chmod(0o200)
        inner.parent.chmod(0)
        answers += [outcome(file.read_bytes), outcome(os.listdir, inner.parent)]
        wait_until(lambda: outcome(inner.read_bytes) == "EACCES", "the folder to close", 5)
        with opened(made / "new", os.O_WRONLY | os.O_CREAT) as fd:
            os.fchmod(fd, 0o100)
            for _ in range(2):
                os.write(fd, b"data")
                os.close(os.dup(fd))
        return [*answers, outcome((made / "new").read_bytes)]

    assert as_nobody(job) == ["EACCES"] * 4
    assert (source / "new").read_bytes() == b"datadata"
    assert (source / "new").stat().st_mode & 0o777 == 0o100


LOSSES = {
    "chmod": lambda path: path.chmod(0),
    "unlink": lambda path: (path.chmod(0), path.unlink()),
    "rename": lambda path: path.rename(path.with_name("moved")).chmod(0),
}


def test_a_warm_handle_takes_locks_after_its_file_lost_its_mode_or_name(own_mount, source):
    for name in (*LOSSES, "."):
        put(source / name, NOBODY, 0o755)
    settle(source)
    made = own_mount(source, ttl="1h")

    def lock_after(loss):
        (made / loss).read_bytes()
        with opened(made / loss) as fd, opened(source / loss, os.O_RDWR) as rival:
            LOSSES[loss](made / loss)
            time.sleep(0.6)  # the daemon lets go of what it thinks that nobody needs
            return [
                outcome(lock, each, kind | fcntl.LOCK_NB)
                for lock in (fcntl.flock, fcntl.lockf)
                for each, kind in ((fd, fcntl.LOCK_SH), (rival, fcntl.LOCK_EX))
            ]

    wanted = [None, "EAGAIN"] * 2
    assert as_nobody(lambda: list(map(lock_after, LOSSES))) == [wanted] * len(LOSSES)
