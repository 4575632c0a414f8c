"""--protect and `cachefs restore`."""

import mmap
import os
import signal
import time

import pytest

from reading.probes import describe, noise, opened, read_all, run
from rig.jobs import Job, outcome
from rig.mounts import MIB, wait_until


@pytest.fixture
def at(site, stock):
    flags = ("--protect", "*.ckpt", "--protect", "best*", "--protect-count", "3")
    return site(stock.folder(), *flags, slow=False)


def kept(mounted, path):
    return mounted.report("restore", path, "--list")


def save(path, text):
    path.with_name("next").write_text(text)
    path.with_name("next").rename(path)


def test_a_deleted_file_comes_back_whole_with_its_attributes(at):
    path, data = at.seen / "model.ckpt", noise("model", 2 * MIB)
    path.write_bytes(data)
    path.chmod(0o640)
    before = describe(at.real)
    (at.seen / "scratch").write_text("not protected")
    with opened(path) as fd:
        path.unlink()
        assert read_all(fd) == data
    (at.seen / "scratch").unlink()
    assert os.listdir(at.seen) == os.listdir(at.real) == []
    assert not path.exists()
    [entry] = kept(at.mount, at.seen)
    assert (entry["path"], entry["size"], entry["reason"]) == (str(path), len(data), "deleted")
    assert at.mount.report("restore", path)["restored"] == [str(path)]
    assert describe(at.seen) == describe(at.real) == before
    assert kept(at.mount, path) == []


def test_replaced_versions_are_kept_up_to_the_count_and_restored_by_id(at):
    path = at.seen / "best"
    for length in range(1, 7):
        save(path, "v" * length)
    entries = {entry["size"]: entry for entry in kept(at.mount, path)}
    assert sorted(entries) == [3, 4, 5]
    assert {entry["reason"] for entry in entries.values()} == {"replaced"}
    path.rename(at.seen / "aside")
    at.mount.run("restore", path)
    assert path.read_text() == "v" * 5
    path.rename(at.seen / "aside")
    at.mount.run("restore", path, "--id", entries[3]["id"])
    assert path.read_text() == "v" * 3


def test_a_restore_spares_a_file_that_was_renamed_into_place(at):
    path = at.seen / "model.ckpt"
    save(path, "old")
    save(path, "newer")
    refused = at.mount.run("restore", path, check=False)
    assert refused.returncode == 1 and "model.ckpt" in refused.stderr
    assert path.read_text() == "newer"
    assert [entry["size"] for entry in kept(at.mount, path)] == [3]
    assert at.mount.run("restore", at.seen / "never.ckpt", check=False).returncode == 1


def test_rm_r_works_and_a_restore_makes_the_folders_again(at):
    (at.seen / "run/deep").mkdir(parents=True)
    names = ("run/a.ckpt", os.fsdecode(b"run/deep/\xff\n" + b"n" * 248 + b".ckpt"))
    for name in (*names, "run/notes"):
        (at.seen / name).write_bytes(os.fsencode(name))
    run("rm", "-r", at.seen / "run")
    assert os.listdir(at.real) == []
    at.mount.run("restore", at.seen / "run")
    assert [(at.seen / name).read_bytes() for name in names] == list(map(os.fsencode, names))
    assert not (at.real / "run/notes").exists()


def test_kept_files_are_hidden_outlive_a_remount_and_expire(mount, source):
    mounted = mount("--protect", "*.ckpt")
    save(mounted / "model.ckpt", "weights")
    (mounted / "model.ckpt").unlink()
    deleted_at = time.time()
    [store] = source.iterdir()
    assert store.name == f".cachefs-kept-{os.geteuid()}"
    assert os.listdir(mounted.path) == []
    assert not (mounted / store.name).exists()
    mounted.remount()
    assert len(kept(mounted, mounted / "model.ckpt")) == 1

    def contents():
        return {path.read_bytes() for path in store.rglob("*") if path.is_file()}

    assert b"weights" in contents()
    mounted.stop()
    time.sleep(max(0, deleted_at + 2.1 - time.time()))
    mounted = mount("--protect", "*.ckpt", "--protect-age", "2s")
    save(mounted / "other.ckpt", "fresh")
    (mounted / "other.ckpt").unlink()
    assert b"fresh" in contents()
    wait_until(lambda: b"weights" not in contents(), "the old file to expire", 10)


OLD = noise("old checkpoint", 2 * MIB + 5)


def write_through_a_mapping(fd):
    with mmap.mmap(fd, 0) as mapped:
        mapped[:4] = b"half"
        mapped.flush()


def copy_into(fd):
    with opened(os.readlink(f"/proc/self/fd/{fd}").replace(".ckpt", ".other")) as other:
        os.copy_file_range(other, fd, 4, 0, 0)


DAMAGES = {
    "O_TRUNC": lambda path, fd: path.write_bytes(b"half"),
    "truncate": lambda path, fd: os.truncate(path, 9),
    "ftruncate": lambda path, fd: os.ftruncate(fd, 0),
    "write": lambda path, fd: [os.pwrite(fd, b"half", at) for at in (MIB, 0, 2 * MIB)],
    "mapping": lambda path, fd: write_through_a_mapping(fd),
    "hole": lambda path, fd: run("fallocate", "--punch-hole", "--length=8192", path),
    "copy": lambda path, fd: copy_into(fd),
    "another link": lambda path, fd: path.with_suffix(".link").write_bytes(b"half"),
}


@pytest.mark.parametrize("damage", DAMAGES)
def test_a_file_that_is_overwritten_in_place_comes_back_and_nothing_is_lost(at, damage):
    path, real = at.seen / "model.ckpt", at.real / "model.ckpt"
    path.write_bytes(OLD)
    path.with_suffix(".other").write_bytes(b"half")
    path.chmod(0o640)
    os.link(path, path.with_suffix(".link"))
    os.chown(path, 4242, 4243)
    os.setxattr(path, "user.epoch", b"7")
    before = real.stat()
    with opened(path, os.O_RDWR) as fd:
        DAMAGES[damage](path, fd)
        assert read_all(fd) == (half := real.read_bytes()) != OLD
    assert (real.stat().st_ino, real.stat().st_nlink) == (before.st_ino, 2)
    assert [(each["reason"], each["size"]) for each in kept(at.mount, path)] == [
        ("overwritten", len(OLD))
    ]
    at.mount.run("restore", path)
    assert path.read_bytes() == real.read_bytes() == OLD
    for field in ("st_mode", "st_uid", "st_gid", "st_mtime_ns"):
        assert getattr(path.stat(), field) == getattr(before, field)
    assert os.getxattr(path, "user.epoch") == b"7"
    path.rename(at.seen / "aside")
    at.mount.run("restore", path)
    assert path.read_bytes() == half


def test_appends_and_a_writers_changes_to_its_own_bytes_keep_nothing(at):
    with open(path := at.seen / "model.ckpt", "wb", buffering=0) as file:
        file.write(b"header, body")
        os.pwrite(file.fileno(), b"HEADER", 0)
    with open(path, "ab") as file:
        file.write(b", more")
    with opened(path, os.O_WRONLY) as fd:
        os.ftruncate(fd, 100)
        os.pwrite(fd, b"tail", 50)
    assert kept(at.mount, path) == []


def test_a_restore_of_a_folder_rolls_back_no_file_that_is_there(at):
    for text in ("old", "new"):
        (at.seen / "a.ckpt").write_text(text)
        (at.seen / "b.ckpt").write_text(text)
    (at.seen / "b.ckpt").unlink()
    assert at.mount.report("restore", at.seen)["skipped"] == [str(at.seen / "a.ckpt")]
    assert [(at.seen / name).read_text() for name in ("a.ckpt", "b.ckpt")] == ["new", "new"]


@pytest.mark.parametrize("server_copy", [True, False])
def test_a_daemon_that_dies_as_it_keeps_a_file_keeps_it_whole_and_once(
    mount, slow, source, server_copy
):
    (source / "model.ckpt").write_bytes(OLD)
    nas = slow(server_copy=server_copy)
    mounted = mount("--protect", "*.ckpt", source=nas.path, expect="took over")
    path = mounted / "model.ckpt"

    def save_in_place():
        with opened(path, os.O_WRONLY) as fd:
            os.pwrite(fd, b"half", 0)
            mounted.adopt().crash()
            os.pwrite(fd, b"half", MIB)

    nas.hang("fsync", ".cachefs-kept")
    with Job(save_in_place) as job:
        wait_until(lambda: nas.counters().faults, "the copy")
        assert kept(mounted, path) == [] and (source / "model.ckpt").read_bytes() == OLD
        assert (nas.counters().written_bytes < MIB) == server_copy
        os.kill(mounted.pid, signal.SIGKILL)
        nas.heal()
        wait_until(lambda: job.ends_within(0), "the save")
        job.result()
    assert len(kept(mounted.adopt(), path)) == 1
    mounted.run("restore", path)
    assert path.read_bytes() == OLD


def test_a_file_that_cannot_be_kept_is_not_overwritten(mount, attach, work):
    small = attach("-t", "tmpfs", "-o", "size=3M", "small", work / "small")
    (small / "model.ckpt").write_bytes(OLD)
    mounted = mount("--protect", "*.ckpt", source=small)
    assert outcome((mounted / "model.ckpt").write_bytes, b"half") == "ENOSPC"
    assert (small / "model.ckpt").read_bytes() == (mounted / "model.ckpt").read_bytes() == OLD
    assert list(small.glob(".cachefs-kept-*/*")) == []
