"""--protect and `cachefs restore`."""

import os
import time

import pytest

from reading.probes import describe, noise, opened, read_all, run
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


def test_a_restore_never_overwrites(at):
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
