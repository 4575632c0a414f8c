"""The cache disk is small, full, out of inodes, read-only or failing."""

import errno
import os
import subprocess

import pytest
from faultkit import (
    BIG,
    BIG_SIZE,
    CROWD,
    SMALL,
    await_cached,
    await_no_problem,
    await_problem,
    check,
    fetched,
    fill_up,
    free_bytes,
)

from rig.mounts import MIB, drop_pages, wait_until


def test_a_disk_smaller_than_the_cache_size_never_fails_a_read(tmpfs, mount, nas, dataset):
    cache = tmpfs("size=8m") / "cache"
    mounted = mount("--cache-size", "1G", source=nas.path, cache=cache, expect="(?i)space|disk")
    for _ in range(3):
        check(mounted, dataset, BIG + SMALL)
    assert BIG_SIZE <= mounted.status()["cached_bytes"] <= 8 * MIB


def test_caching_resumes_after_the_disk_fills_up_from_outside(ext4, mount, nas, dataset):
    disk = ext4("48M")
    mounted = mount(source=nas.path, cache=disk / "cache", expect="(?i)space|full")
    hog = fill_up(disk)
    for _ in range(2):
        check(mounted, dataset, BIG + SMALL)
    problem = await_problem(mounted, "cache_problem").lower()
    assert "space" in problem or "full" in problem

    hog.unlink()
    await_cached(mounted, nas, dataset, BIG + SMALL)
    await_no_problem(mounted, "cache_problem")


def test_a_write_reaches_the_source_and_reads_back_with_the_cache_disk_full(tmpfs, mount, source):
    disk = tmpfs("size=8m")
    mounted = mount(cache=disk / "cache", expect="(?i)space|full")
    head, tail = os.urandom(MIB + 5), os.urandom(3 * MIB)
    with (mounted / "checkpoint").open("wb", buffering=0) as file:
        file.write(head)
        fill_up(disk)
        assert file.write(tail) == len(tail)
    whole = (source / "checkpoint").read_bytes() == head + tail
    assert whole
    check(mounted, source, ["checkpoint"])


def test_caching_resumes_after_the_disk_runs_out_of_inodes(tmpfs, mount, slow, crowded):
    nas = slow(crowded)
    disk = tmpfs("size=64m,nr_inodes=100")
    mounted = mount(source=nas.path, cache=disk / "cache", expect="(?i)space|inode")
    hogs = [disk / f"hog{number}" for number in range(os.statvfs(disk).f_ffree)]
    for hog in hogs:
        hog.touch()
    check(mounted, crowded, BIG + CROWD)
    await_problem(mounted, "cache_problem")

    subprocess.run(["mount", "-o", "remount,nr_inodes=10000", disk], check=True)
    await_cached(mounted, nas, crowded, BIG + SMALL)
    await_no_problem(mounted, "cache_problem")


def disk_fault(code):
    """What the log may say of it. SQLite has words of its own."""
    return (
        f"(the cache disk failed|dropped its cached copy): {os.strerror(code)}$"
        "|the ledger failed: (disk I/O error|unable to open database file)$"
    )


@pytest.mark.parametrize(
    ("code", "ops"),
    [(errno.EROFS, "write,create,mkdir,unlink,setattr"), (errno.EIO, "all")],
    ids=["read-only", "EIO"],
)
def test_reads_go_on_from_the_source_while_the_cache_disk_fails(
    mount, slow, nas, dataset, work, code, ops
):
    (work / "platter").mkdir()
    disk = slow(work / "platter")
    cache = disk.path / "cache"
    mounted = mount("--no-passthrough", source=nas.path, cache=cache, expect=disk_fault(code))
    early, late = BIG[:2] + SMALL[:2], BIG[2:4] + SMALL[2:4]
    await_cached(mounted, nas, dataset, early)

    held = os.open(mounted / "big0", os.O_RDONLY)
    try:
        drop_pages(*mounted.cache_files())
        disk.fail(code, ops=ops)
        os.posix_fadvise(held, 0, 0, os.POSIX_FADV_DONTNEED)
        same = os.pread(held, BIG_SIZE + 1, 0) == (dataset / "big0").read_bytes()
        assert same
    finally:
        os.close(held)
    for _ in range(2):
        check(mounted, dataset, early + late)
    # SQLite hides the errno, so the cause is named only once upkeep has tried the disk itself.
    cause = os.strerror(code)
    wait_until(lambda: cause in await_problem(mounted, "cache_problem"), f"status to say {cause}")

    disk.heal()
    await_cached(mounted, nas, dataset, early + late)
    await_no_problem(mounted, "cache_problem")


def test_a_passed_through_handle_gets_the_cache_disks_own_eio(mount, slow, nas, dataset, work):
    (work / "platter").mkdir()
    disk = slow(work / "platter")
    mounted = mount(source=nas.path, cache=disk.path / "cache", expect=disk_fault(errno.EIO))
    await_cached(mounted, nas, dataset, ["big0"])
    wait_until(lambda: not mounted.status()["open_handles"], "the cold handle to go")
    passed = mounted.status()["passthrough_opens"]
    with (mounted / "big0").open("rb", buffering=0) as file:
        assert mounted.status()["passthrough_opens"] == passed + 1
        drop_pages(*mounted.cache_files())
        disk.fail(errno.EIO, ops="read", match=".chunks")
        with pytest.raises(OSError) as failure:
            file.read(MIB)
        assert failure.value.errno == errno.EIO
        disk.heal()
    check(mounted, dataset, ["big0"])


def test_min_free_holds_when_another_program_takes_the_space(tmpfs, mount, nas, dataset):
    disk = tmpfs("size=40m")
    flags = ("--cache-size", "30M", "--min-free", "12M")
    mounted = mount(*flags, source=nas.path, cache=disk / "cache", expect="(?i)space|free")
    await_cached(mounted, nas, dataset, BIG)

    (disk / "hog").write_bytes(bytes(18 * MIB))
    wait_until(lambda: free_bytes(disk) >= 12 * MIB, "the idle mount to give space back")
    assert fetched(mounted, nas, dataset, BIG) > 0
    wait_until(lambda: free_bytes(disk) >= 12 * MIB, "the free space to hold under reads")
    assert mounted.status()["cached_bytes"] >= BIG_SIZE
