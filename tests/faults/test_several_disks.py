"""A cache on two disks: their room adds up, and the fault of one costs only its own files."""

import errno
import os
import shutil
import subprocess

import pytest
from faultkit import BIG, BIG_SIZE, SMALL, await_cached, check, fetched, fill_up, free_bytes

from rig.mounts import MIB, cachefs, disk_usage, drop_pages, report, settle, wait_until

ALL = BIG + SMALL
TROUBLE = "(?i)cache disk|dropped its cached copy|deleted"


@pytest.fixture(autouse=True)
def _own_default_places(attach):
    attach("-t", "tmpfs", "-o", "mode=755", "tmpfs", "/var/cache")


@pytest.fixture
def disks(attach, work):
    return [attach("-t", "tmpfs", "-o", "size=16m", "tmpfs", work / name) for name in "ab"]


@pytest.fixture
def on(mount, nas):
    def start(first, second, *flags, **options):
        flags = "-o", f"cache_dir={second}/cache", *flags
        return mount(*flags, source=nas.path, cache=first / "cache", **options)

    return start


def held_by(disk, dataset):
    contents = {path.read_bytes() for path in disk.rglob("*.chunks") if path.stem != "0"}
    return [name for name in ALL if (dataset / name).read_bytes() in contents]


def problems(mounted):
    return mounted.status()["disk_problems"]


def test_room_adds_up_and_lasts_through_a_crash_and_a_remount(on, disks, nas, dataset):
    mounted = on(*disks, "--cache-size", "90%", expect="took over")
    assert mounted.status()["capacity_bytes"] == int(0.9 * 32 * MIB)
    await_cached(mounted, nas, dataset, ALL)
    assert [len(set(held_by(disk, dataset)) & set(BIG)) for disk in disks] == [3, 3]
    mounted.run("warm", mounted.path)
    mounted.crash()
    assert fetched(mounted, nas, dataset, ALL) == 0
    mounted.stop()

    # The disks alone hold all that is needed.
    shutil.rmtree("/var/cache/cachefs")
    mounted.start()
    assert fetched(mounted, nas, dataset, ALL) == 0
    mounted.stop()
    (cache,) = report("caches", "--prune", nas.path)
    assert cache["disks"] == [str(disk / "cache") for disk in disks]
    assert [list(disk.glob("cache/*")) for disk in disks] == [[], []]


def test_the_size_is_the_total_and_min_free_holds_on_each(on, disks, nas, dataset):
    full = "disk is full|takes no files: No space left"  # the hog may leave no byte
    mounted = on(*disks, "--cache-size", "14M", "--min-free", "4M", expect=full)
    for _ in range(2):
        check(mounted, dataset, ALL)
        assert sum(map(disk_usage, disks)) <= 14 * MIB
    wait_until(lambda: not mounted.status()["open_handles"], "the files to close")
    kept = held_by(disks[1], dataset)

    (disks[0] / "hog").write_bytes(bytes(min(free_bytes(disks[0]), 11 * MIB)))
    wait_until(lambda: free_bytes(disks[0]) >= 4 * MIB, "the first disk to get its room back")
    assert set(kept) <= set(held_by(disks[1], dataset))
    for _ in range(2):
        check(mounted, dataset, ALL)
        assert min(map(free_bytes, disks)) >= 4 * MIB - (128 << 10)  # the ledger's copy
    assert mounted.status()["cached_bytes"] >= 2 * BIG_SIZE


def test_small_files_fill_both_disks_and_a_new_dataset_takes_over_on_both(mount, disks, source):
    for name in "old", "new":
        (source / name).mkdir()
        for number in range(200):
            (source / name / str(number)).write_bytes(os.urandom(100_000))
    settle(source)
    flags = "--cache-dir", disks[1] / "cache", "--cache-size", "100%", "--min-free", "3M"
    mounted = mount(*flags, cache=disks[0] / "cache", expect="disk is full")
    for name in "old", "new":
        assert mounted.report("warm", mounted / name)["cached_bytes"] == 200 * 100_000
        assert min(map(free_bytes, disks)) >= 3 * MIB - (256 << 10)  # the ledger's copy
        assert min(map(disk_usage, disks)) >= 8 * MIB
    check(mounted, source, ["new/0", "old/0"])


def test_two_caches_of_one_disk_each_join_and_part_with_their_data(on, mount, disks, nas, dataset):
    for disk, names in zip(disks, (BIG[:3], BIG[2:]), strict=True):
        alone = mount(source=nas.path, cache=disk / "cache")
        alone.run("pin", *(alone / name for name in names))
        alone.stop()
    both = on(*disks)
    assert fetched(both, nas, dataset, BIG) == 0
    assert both.status()["pinned_bytes"] == len(BIG) * BIG_SIZE
    both.stop()
    assert fetched(alone.start(), nas, dataset, BIG[3:]) == 0


def test_a_first_disk_that_is_not_mounted_costs_its_files_until_it_is(
    on, disks, nas, dataset, work
):
    mounted = on(*disks, expect="nothing is mounted")
    await_cached(mounted, nas, dataset, ALL)
    first, second = (held_by(disk, dataset) for disk in disks)
    mounted.stop()

    (work / "aside").mkdir()
    subprocess.run(["mount", "--move", disks[0], work / "aside"], check=True)
    try:
        mounted.start()
        assert str(disks[0]) in problems(mounted)[0] and not os.listdir(disks[0])
        assert fetched(mounted, nas, dataset, second) == 0
        assert cachefs("status", "--check", mounted.path).returncode == 0
        mounted.stop()
    finally:
        subprocess.run(["mount", "--move", work / "aside", disks[0]], check=True)
    assert fetched(mounted.start(), nas, dataset, first + second) == 0


def test_the_environment_names_several_disks_and_doctor_checks_each(disks):
    folders = [str(disk / "cache") for disk in disks]
    findings = report("doctor", env=os.environ | {"CACHEFS_CACHE_DIR": ":".join(folders) + ":"})
    details = [finding["detail"] for finding in findings if finding["check"] == "cache disk"]
    assert [detail.split()[0] for detail in details] == list(map(str, disks))


def test_a_disk_that_others_have_filled_is_passed_over(on, disks, nas, dataset):
    mounted = on(*disks, expect=TROUBLE)
    fill_up(disks[0])
    await_cached(mounted, nas, dataset, BIG[:4] + SMALL)


@pytest.mark.parametrize("fault", ["fails", "read-only", "hangs"])
def test_a_first_disk_that_breaks_costs_only_its_own_files(on, slow, work, nas, dataset, fault):
    first, second = work / "platter", work / "second"
    first.mkdir()
    disk = slow(first)
    mounted = on(disk.path, second, "--no-passthrough", expect=TROUBLE)
    await_cached(mounted, nas, dataset, BIG[:4])
    lost, kept = held_by(first, dataset), held_by(second, dataset)
    assert lost and kept

    drop_pages(*(path for path in mounted.cache_files() if path.stem != "0"))
    if fault == "hangs":
        disk.hang("lookup,getattr,open,read,write,create,statfs,readdir")
    elif fault == "fails":
        disk.fail(errno.EIO)
    else:
        disk.fail(errno.EROFS, "write,create,mkdir,unlink,setattr")
    try:
        check(mounted, dataset, lost)
        wait_until(lambda: problems(mounted), "status to name the disk", 60)
        wait_until(lambda: not mounted.status()["cache_problem"], "the other disk to work")
        assert fetched(mounted, nas, dataset, kept + lost * (fault == "read-only")) == 0
        await_cached(mounted, nas, dataset, ALL)
    finally:
        disk.heal()
    wait_until(lambda: not problems(mounted), "the disk to be taken back")
    check(mounted, dataset, ALL)
