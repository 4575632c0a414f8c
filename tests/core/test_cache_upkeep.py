"""The cache keeps what it should, gives back what it should, and never holds up the mount."""

import os
import shutil
import signal
import time

import pytest

from core.states import EXPIRING, SIZES, outwait_ttl, warm_up
from reading.probes import cache_usage, noise, opened, read_afresh
from reading.sites import Site
from rig.mounts import MIB, drop_pages, make_kernel_forget, wait_until


@pytest.mark.parametrize("use", ["written", "read"])
def test_a_rename_onto_the_old_path_of_an_open_file_leaves_other_files_cached(mount, kit, use):
    mounted = mount("--ttl", "inf", source=kit)
    at = Site(kit, mounted.path, mounted)
    old, new = (kit / "out/a").read_bytes(), (kit / "staging/a").read_bytes()
    mounted.run("pin", at.seen / "log")
    warm_up(at, "out/a", "staging/a", "job/warm", "job/passed")
    with opened(at.seen / "out/a", os.O_RDWR) as fd:
        if use == "written":
            os.pwrite(fd, b"ours", 0)
            old = b"ours" + old[4:]
        (kit / "out").rename(kit / "away")
        (at.seen / "staging").rename(at.seen / "out")
        assert os.pread(fd, MIB, 0) == old
    wait_until(lambda: not mounted.status()["open_handles"], "the handle to go")
    assert read_afresh(at.seen / "out/a") == (kit / "out/a").read_bytes() == new
    assert (kit / "away/a").read_bytes() == old
    mounted.remount()
    at.warm("log", "job/warm", "job/passed", "out/a")
    assert mounted.status()["source_bytes"] == 0


@pytest.mark.parametrize("noticed", ["by a lookup", "by a listing", "after a remount"])
def test_the_room_of_a_pinned_folder_that_is_deleted_elsewhere_is_given_back(mount, kit, noticed):
    mounted = mount(*EXPIRING, source=kit)
    left = mounted.report("pin", mounted.path)["cached_bytes"] - sum(SIZES.values())
    if noticed == "after a remount":
        mounted.remount()
    shutil.rmtree(kit / "job")
    outwait_ttl()
    if noticed == "by a lookup":
        assert not (mounted / "job").exists()
    else:
        assert "job" not in os.listdir(mounted.path)

    def given_back():
        status = mounted.status()
        return status["pinned_bytes"] == status["cached_bytes"] == left

    wait_until(given_back, "the room to be given back", 15)
    wait_until(lambda: cache_usage(mounted) < left + MIB, "the cache files to go")


def test_the_mount_goes_on_when_the_kernel_forgets_70_000_files_at_once(
    attach, source, mount, start_job
):
    """That is more than the largest request can name."""
    attach("-t", "tmpfs", "tmpfs", source)
    for number in range(70_000):
        os.mknod(f"{source}/{number}")
    mounted, job = mount("--ttl", "inf"), start_job()

    def is_known_whole():
        """A machine that trims its caches may make the kernel forget some too early."""
        assert len(os.listdir(mounted.path)) == 70_000
        return mounted.status()["nodes"] > 70_000

    wait_until(is_known_whole, "all nodes to be known at once", 120)
    os.kill(mounted.pid, signal.SIGSTOP)
    try:
        make_kernel_forget(mounted.path)
    finally:
        os.kill(mounted.pid, signal.SIGCONT)
    # The kernel lets a few other requests go ahead of each batch.
    for number in range(40):
        job((mounted / f"new{number}").write_text, "alive")
    assert (source / "new39").read_text() == "alive"


@pytest.mark.parametrize(
    "flags", [(), ("--no-passthrough",), ("--no-fast-path",)], ids=["default", "fast", "python"]
)
def test_jobs_are_served_from_the_source_while_the_cache_disk_hangs(
    mount, slow, kit, work, start_job, flags
):
    (work / "platter").mkdir()
    disk, nas = slow(work / "platter"), slow(kit)
    hung = "the cache disk is not answering$"
    mounted = mount(*flags, source=nas.path, cache=disk.path / "cache", expect=hung)
    at, job = Site(kit, mounted.path, mounted, nas), start_job()
    cached = ["job/warm", "job/passed", "log"]
    at.warm(*cached)
    wait_until(lambda: not mounted.status()["open_handles"], "the cold handles to go")
    drop_pages(*mounted.cache_files())

    def problem():
        return mounted.report("status", mounted.path, timeout=30)["cache_problem"]

    def check(*names):
        for name in names:
            same = job(read_afresh, at.seen / name) == (kit / name).read_bytes()
            assert same, name

    disk.hang()
    try:
        check("job/cold")
        wait_until(problem, "status to name a cache_problem")
        assert disk.counters().faults > 0
        check(*cached, "page")
        for name in ("checkpoint", "job/warm", "log"):
            job((at.seen / name).write_bytes, noise(f"new {name}", MIB + 5))
            assert (kit / name).read_bytes() == noise(f"new {name}", MIB + 5)
            check(name)
        job(os.rename, at.seen / "checkpoint", at.seen / "best")
        job(os.unlink, at.seen / "page")
        assert problem()
    finally:
        disk.heal()

    def all_cached():
        at.fetched()
        check(*cached, "job/cold", "best")
        return at.fetched() == 0

    wait_until(all_cached, "caching to resume", 60)
    wait_until(lambda: not problem(), "the cache_problem to clear")


def test_a_folder_that_turns_up_elsewhere_takes_only_its_own_copies(mount, kit):
    """Or, in an outage, the old folder's name would lead to the new one's bytes."""
    mounted = mount("--ttl=0", source=kit)  # so that no scan finds both folders at once
    at = Site(kit, mounted.path, mounted)
    warm_up(at, "out/a")
    (kit / "out").rename(kit / "away")
    (kit / "staging").rename(kit / "out")
    warm_up(at, "out/a")
    time.sleep(0.8)  # while the daemon has the file in use, it would save its copy again
    (at.seen / "away").stat()
    mounted.remount()
    at.warm("out/a")
    assert mounted.status()["source_bytes"] == 0
