"""What an earlier cachefs really wrote opens whole and warm. Needs the git history."""

import importlib.util
import os
import shutil
from pathlib import Path

import pytest

from reading.probes import describe, noise, opened
from reading.sites import Site
from release.releases import check_out
from rig.mounts import MIB, report, settle, wait_until

EARLIER, LAST = "19a20f7", "6daf5bd"
ODD_NAME = os.fsdecode(b"odd \xff\n")
SIZES = {
    "pinned/large": 3 * MIB + 123,
    "pinned/deep/small": 20_000,
    "plain/large": 2 * MIB,
    "plain/empty": 0,
    "plain/patched": MIB + 1,
    f"plain/{ODD_NAME}": 100,
    "before/inner": 600_000,
}


@pytest.fixture(scope="module")
def earlier(tmp_path_factory):
    """A folder from which `python -m cachefs` runs the earlier code."""
    return check_out(EARLIER, tmp_path_factory.mktemp("earlier"))


@pytest.fixture(scope="module")
def last(tmp_path_factory):
    """The same for the first release that kept a list of caches, and had hand-over 1."""
    return check_out(LAST, tmp_path_factory.mktemp("last"))


def populate(source):
    for name, size in SIZES.items():
        (source / name).parent.mkdir(parents=True, exist_ok=True)
        (source / name).write_bytes(noise(os.fsencode(name), size))
    os.link(source / "plain/large", source / "plain/linked")
    with open(source / "sparse", "wb") as file:
        file.write(noise("sparse", MIB))
        file.truncate(600 * MIB)
    (source / "partial").write_bytes(noise("partial", MIB) * 40)
    settle(source)


def read_head(path):
    with opened(path) as fd:
        return os.pread(fd, 4096, 0)


def work_with(at):
    at.mount.run("pin", at.seen / "pinned")
    at.mount.run("warm", at.seen / "sparse")
    at.warm(*SIZES, "plain/linked")
    read_head(at.seen / "partial")
    (at.seen / "before").rename(at.seen / "after")
    (at.seen / "plain/written").write_bytes(noise("written", MIB + 5))
    with opened(at.seen / "plain/patched", os.O_WRONLY) as fd:
        os.pwrite(fd, b"patch", MIB - 2)
    for version in ("replaced", "deleted"):
        (at.seen / "next").write_text(version)
        (at.seen / "next").rename(at.seen / "plain/best.ckpt")
    (at.seen / "plain/best.ckpt").unlink()
    wait_until(lambda: not at.mount.status()["open_handles"], "the handles to close")
    settle(at.real)


def test_a_cache_pins_and_protected_files_of_an_earlier_version_open_whole_and_warm(
    earlier, source, slow, mount
):
    populate(source)
    nas = slow()
    old = mount("--protect", "*.ckpt", source=nas.path, cwd=earlier)
    if "--no-fast-path" not in old.flags:
        assert str(earlier) in Path(f"/proc/{old.pid}/maps").read_text()
    work_with(Site(source, old.path, old, nas))
    before, kept = old.status(), old.report("restore", old.path, "--list")
    assert sorted(entry["reason"] for entry in kept) == ["deleted", "replaced"]
    old.options = {}  # from here on, the commands are today's
    old.stop()
    (found,) = report("caches", old.cache)  # it is in no list yet
    assert (found["source"], found["pins"]) == (str(nas.path), 1)

    nas.reset()
    new = mount("--protect", "*.ckpt", source=nas.path, path=old.path, cache=old.cache)
    assert str(earlier) not in Path(f"/proc/{new.pid}/maps").read_text()
    status = new.status()
    assert status["pins"] == [str(new / "pinned")]
    assert status["pinned_bytes"] == SIZES["pinned/large"] + SIZES["pinned/deep/small"]
    assert status["cached_bytes"] >= before["cached_bytes"]
    assert new.report("verify", new.path)["bad_chunks"] == 0
    for folder in ("pinned", "plain", "after"):
        assert describe(new / folder) == describe(source / folder)
    with opened(new / "sparse") as fd:
        assert os.pread(fd, 3 * MIB, 0) == noise("sparse", MIB) + bytes(2 * MIB)
    assert nas.counters().read_bytes == 0

    (partial,) = new.report("ls", new / "partial")
    assert 0 < partial["cached_bytes"] < partial["size"]
    Site(source, new.path).check("partial")
    assert nas.counters().read_bytes <= partial["size"] - partial["cached_bytes"]

    assert new.report("flush", new / "pinned")["freed_bytes"] == 0
    assert new.report("restore", new.path, "--list") == kept
    for entry in kept:
        new.run("restore", entry["path"], "--id", entry["id"])
        assert Path(entry["path"]).read_text() == entry["reason"]
        Path(entry["path"]).rename(new / entry["reason"])


def test_the_list_of_caches_of_the_last_release_is_read(last, local_disk, source, mount):
    local_disk("/var/cache", mode=0o755)
    (source / "file").write_bytes(noise("file", 3 * MIB))
    settle(source)
    old = mount(cwd=last)  # its cache is in no default place, so only the list leads there
    assert str(last) in Path(f"/proc/{old.pid}/maps").read_text()
    old.run("warm", old.path)
    old.stop()

    def entry(**options):
        return [each for each in report("caches", **options) if each["folder"] == str(old.cache)]

    (now,), (then,) = entry(), entry(cwd=last)
    assert now.items() >= then.items()
    assert (now["source"], now["used_bytes"] // MIB) == (str(source), 3)
    new = mount(cache=old.cache)
    assert (new / "file").read_bytes() == noise("file", 3 * MIB)
    assert new.status()["source_bytes"] == 0


def test_a_mount_of_the_last_release_refuses_a_restart_and_serves_on(last, work, source, mount):
    installed = shutil.copytree(last, work / "installed")
    old = mount(cwd=installed)
    with open(old / "file", "w+b", buffering=0) as file:
        file.write(b"before")
        shutil.rmtree(installed / "cachefs")
        shutil.copytree(
            Path(importlib.util.find_spec("cachefs").origin).parent, installed / "cachefs"
        )
        refused = old.run("restart", old.path, check=False)
        assert refused.returncode == 1 and "unmount, and mount again" in refused.stderr
        assert old.status()["pid"] == old.pid
        file.write(b" and after")
    assert (source / "file").read_bytes() == b"before and after"
    old.remount()
    assert (
        str(installed / "cachefs/native/_native.cpython")
        in Path(f"/proc/{old.pid}/maps").read_text()
    )
    assert (old / "file").read_bytes() == b"before and after"
