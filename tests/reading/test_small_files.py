"""Small files go in batches, and the fast path answers their lookups."""

import contextlib
import os
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from rig.mounts import descriptors_under, make_kernel_forget, settle, wait_until

COUNT, SIZE = 300, 5000


@pytest.fixture
def files(source):
    files = {f"file{number}": os.urandom(SIZE) for number in range(COUNT)}
    for name, data in files.items():
        (source / name).write_bytes(data)
    settle(source)
    return files


def read_all(mounted, names):
    return {name: (mounted / name).read_bytes() for name in names}


def thread_name(task):
    try:
        return (task / "comm").read_text()
    except (FileNotFoundError, ProcessLookupError):
        return None


def test_a_few_opens_fetch_no_siblings(files, mount):
    mounted = mount()
    read_all(mounted, list(files)[:10])
    assert mounted.status()["source_bytes"] == 10 * SIZE


@pytest.mark.parametrize(("size", "has_own_pages"), [(SIZE, False), (100_000, True)])
def test_nfs_is_read_directly_only_into_pages_of_the_files_own(
    source, slow, mount, size, has_own_pages
):
    """After a fork, a store to a page that it shares would leave the read's bytes behind."""
    (source / "file").write_bytes(data := os.urandom(size))
    settle(source)
    nas = slow(kind="nfs")
    mounted = mount(source=nas.path)

    def is_direct():
        for link in descriptors_under(mounted.pid, nas.path):
            with contextlib.suppress(FileNotFoundError):
                info = Path(f"/proc/{mounted.pid}/fdinfo/{link.name}").read_text()
                if int(info.split()[3], 8) & os.O_DIRECT:
                    return True
        return False

    nas.hang("read")
    with ThreadPoolExecutor(1) as pool:
        try:
            reading = pool.submit((mounted / "file").read_bytes)
            wait_until(lambda: nas.counters().faults, "the read to reach the source")
            wait_until(lambda: is_direct() == has_own_pages, "the right kind of read")
        finally:
            nas.heal()
        assert reading.result() == data


def test_batches_after_a_remount_fetch_only_what_was_damaged_or_changed(source, files, mount):
    mounted = mount()
    mounted.run("warm", mounted.path)
    mounted.stop()
    for cached in sorted(mounted.cache_files())[::30]:
        cached.write_bytes(bytes(SIZE))
    files["file299"] = os.urandom(SIZE)
    (source / "file299").write_bytes(files["file299"])
    mounted.start()
    assert read_all(mounted, files) == files
    assert mounted.status()["source_bytes"] in (10 * SIZE, 11 * SIZE)
    assert all("damaged" in line for line in mounted.warnings())
    mounted.log.write_text("")


def test_names_that_the_fast_path_answers_expire_and_follow_our_changes(source, files, mount):
    mounted = mount("--ttl", "0.5")
    deadline = time.monotonic() + 2
    while time.monotonic() < deadline:
        assert read_all(mounted, files) == files
    (mounted / "file0").unlink()
    (mounted / "file1").rename(mounted / "file2")
    assert not (mounted / "file0").exists() and not (mounted / "file1").exists()
    (source / "file3").unlink()
    (source / "file4").write_bytes(b"from elsewhere")
    time.sleep(0.6)
    assert not (mounted / "file3").exists()
    assert read_all(mounted, ["file2", "file4"]) == {
        "file2": files["file1"],
        "file4": b"from elsewhere",
    }


def is_asleep(pid):
    with contextlib.suppress(FileNotFoundError, ProcessLookupError):
        stats = [path.read_text() for path in Path(f"/proc/{pid}/task").glob("*/stat")]
        return all(stat.rpartition(") ")[2][0] == "S" for stat in stats)
    return False


def test_cached_files_that_the_kernel_forgets_open_again_without_the_source(
    source, files, slow, mount
):
    nas = slow(attr_timeout=0)
    mounted = mount("--ttl", "inf", source=nas.path)
    mounted.run("warm", mounted.path)
    assert read_all(mounted, files) == files
    for _ in range(2):
        make_kernel_forget(mounted.path)
        # A lookup can overtake the FORGET before it, and then looks like one for O_EXCL.
        wait_until(lambda: is_asleep(mounted.pid), "the daemon to take the FORGETs in")
        nas.reset()
        assert read_all(mounted, files) == files
        assert nas.counters().lookups + nas.counters().readdirs == 0
    make_kernel_forget(mounted.path)
    (source / "file0").write_bytes(b"from elsewhere")
    mounted.run("flush", mounted.path)
    assert (mounted / "file0").read_bytes() == b"from elsewhere"


def test_the_daemon_keeps_forgotten_files_over_a_pause_and_drops_them_after_the_job(files, mount):
    mounted = mount("--ttl", "inf")
    for _ in range(2):
        assert read_all(mounted, files) == files
        assert mounted.status()["nodes"] > COUNT
        make_kernel_forget(mounted.path)
    for _ in range(25):  # longer than a folder takes to be idle
        time.sleep(1)
        assert mounted.status()["nodes"] > COUNT
    wait_until(lambda: mounted.status()["nodes"] == 1, "the daemon to drop its nodes", 90)


def test_a_thread_joins_a_lone_reader_on_its_processor_and_leaves_again(files, mount):
    mounted = mount("--ttl", "inf")
    assert read_all(mounted, files) == files
    tasks = Path(f"/proc/{mounted.pid}/task")
    threads = [int(task.name) for task in tasks.iterdir() if thread_name(task) == "cachefs-fast\n"]

    def schedules():
        return {(os.sched_getscheduler(t), len(os.sched_getaffinity(t))) for t in threads}

    def read_until_a_thread_moves():
        for name in files:
            os.close(os.open(mounted / name, os.O_RDONLY))
            if (os.SCHED_IDLE, 1) in schedules():
                return True
        return False

    deadline = time.monotonic() + 60
    while not read_until_a_thread_moves():
        assert time.monotonic() < deadline
    usual = {(policy, len(os.sched_getaffinity(0))) for policy in (os.SCHED_OTHER, os.SCHED_IDLE)}
    wait_until(lambda: schedules() == usual, "the thread to leave the reader's processor")
