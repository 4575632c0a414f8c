"""The cache is damaged between mounts, or under a live one."""

import contextlib
import os
import random
import shutil
import subprocess

import pytest
from faultkit import (
    BIG,
    BIG_SIZE,
    SMALL,
    await_cached,
    cache_file_of,
    check,
    fetched,
    flip,
    tampering,
    total_size,
)

from rig.mounts import MIB, cachefs, disk_usage, settle, wait_until

NAMES = BIG + SMALL
CLEANED = (
    "(dropped its cached copy|the cache disk failed): No such file or directory$"
    "|the cache folder was deleted; made it anew$|the ledger was deleted$"
    "|the ledger failed: (attempt to write a readonly database|disk I/O error)$"
    "|dropped its cached copy: another program changed the cache file$"  # it went during a read
)


def test_cache_files_damaged_between_mounts_are_fetched_again(mount, nas, dataset):
    mounted = mount(source=nas.path, expect="big[0-4]|small[0-2]")
    await_cached(mounted, nas, dataset, NAMES)
    mounted.stop()
    copy = {name: cache_file_of(mounted, dataset / name) for name in NAMES}

    flip(copy["big0"], MIB + 7)
    flip(copy["big1"], BIG_SIZE - 1)
    flip(copy["small0"], 0)
    with tampering(copy["big2"]) as file:
        file.seek(MIB - 5000)
        file.write(bytes(10_000))
    with tampering(copy["big3"]) as file:
        file.truncate(MIB + 100)
    with tampering(copy["small1"]) as file:
        file.truncate(0)
    with tampering(copy["big4"]) as file:
        file.seek(0, os.SEEK_END)
        file.write(b"bytes past the end")
    copy["small2"].unlink()

    mounted.start()
    assert fetched(mounted, nas, dataset, ["big5", *SMALL[3:]]) == 0
    assert fetched(mounted, nas, dataset, ["big0"]) >= MIB
    await_cached(mounted, nas, dataset, NAMES)
    check(mounted, dataset, NAMES)


def garble(ledger):
    ledger.write_bytes(random.Random(1).randbytes(ledger.stat().st_size))


def garble_behind_the_header(ledger):
    with ledger.open("r+b") as file:
        file.seek(4096)
        file.write(random.Random(2).randbytes(ledger.stat().st_size - 4096))


def test_a_garbled_or_missing_ledger_costs_only_the_cached_data(mount, nas, dataset):
    mounted = mount(source=nas.path, expect="(?i)ledger|pins")
    store = mounted.cache / "cachefs-store"
    await_cached(mounted, nas, dataset, NAMES)
    for damage in (garble, garble_behind_the_header, os.unlink):
        mounted.stop()
        damage(store / "ledger.db")
        (store / "pins.json").write_text('{"cut off')
        mounted.start()
        await_cached(mounted, nas, dataset, NAMES)
        wait_until(
            lambda: disk_usage(mounted.cache) < total_size(NAMES) + 2 * MIB,
            f"the files that {damage.__name__} orphaned to go",
        )


def test_verify_drops_the_bad_chunks_of_a_live_mount(mount, nas, dataset):
    mounted = mount(source=nas.path, expect="big0|small0")
    await_cached(mounted, nas, dataset, NAMES)
    assert mounted.report("verify", mounted.path) == {
        "checked_files": len(NAMES),
        "checked_bytes": total_size(NAMES),
        "bad_chunks": 0,
        "bad_files": [],
    }

    flip(cache_file_of(mounted, dataset / "big0"), 2 * MIB)
    flip(cache_file_of(mounted, dataset / "small0"), 99)
    found = mounted.report("verify", mounted.path)
    assert found["bad_chunks"] == 2
    assert sorted(found["bad_files"]) == [str(mounted / "big0"), str(mounted / "small0")]

    assert fetched(mounted, nas, dataset, BIG[1:] + SMALL[1:]) == 0
    assert fetched(mounted, nas, dataset, ["big0", "small0"]) > 0
    assert mounted.report("verify", mounted.path)["bad_chunks"] == 0


def test_reads_stay_right_and_caching_resumes_after_a_tmp_cleaner(mount, nas, dataset):
    mounted = mount(source=nas.path, expect=CLEANED)
    store = mounted.cache / "cachefs-store"
    # The daemon makes and removes files during a sweep; a cleaner passes over those.
    sweeps = [
        lambda: [path.unlink(missing_ok=True) for path in list(mounted.cache_files())],
        lambda: [path.unlink(missing_ok=True) for path in store.iterdir() if path.is_file()],
        lambda: shutil.rmtree(store / "data", ignore_errors=True),
        lambda: shutil.rmtree(mounted.cache, ignore_errors=True),
    ]
    await_cached(mounted, nas, dataset, NAMES)
    for sweep in sweeps:
        mounted.run("flush", mounted / "big1")
        with (mounted / "big0").open("rb") as warm, (mounted / "big1").open("rb") as cold:
            heads = {warm: warm.read(100), cold: cold.read(100)}
            sweep()
            for file, head in heads.items():
                same = head + file.read() == (dataset / os.path.basename(file.name)).read_bytes()
                assert same
        await_cached(mounted, nas, dataset, NAMES)

    def is_all_stored():
        """What was read ahead while the disk was failing may have answered once more."""
        check(mounted, dataset, NAMES)
        return mounted.status()["cached_bytes"] == total_size(NAMES)

    wait_until(is_all_stored, "all files to be stored again")
    assert disk_usage(mounted.cache) >= total_size(BIG[2:])
    mounted.remount()
    assert fetched(mounted, nas, dataset, BIG[2:]) == 0


@pytest.mark.parametrize("restarts", [0, 2])
def test_an_open_file_keeps_its_number_after_a_cleaner_and_tail_follows_it(
    mount, source, work, request, restarts
):
    (source / "log").write_bytes(b"line\n" * MIB)
    settle(source)
    mounted = mount("--ttl=0.2", expect=f"{CLEANED}|has missed a change")
    mounted.run("warm", log := mounted / "log")
    request.addfinalizer((stack := contextlib.ExitStack()).close)
    reader, number = stack.enter_context(log.open("rb")), log.stat().st_ino
    output = stack.enter_context((shown := work / "shown").open("wb"))
    tail = subprocess.Popen(["tail", "-n1", "-s0.05", "-F", log], stdout=output)
    stack.callback(tail.wait)
    stack.callback(tail.kill)
    wait_until(shown.read_bytes, "tail to start")
    shutil.rmtree(mounted.cache / "cachefs-store/data")
    wait_until(lambda: log.read_bytes() and any(mounted.cache_files()), "it to be cached anew")
    for _ in range(restarts):
        mounted.restart()
    assert log.stat().st_ino == os.fstat(reader.fileno()).st_ino == number
    reader.close()
    with (source / "log").open("ab") as file:
        file.write(b"last\n")
    wait_until(lambda: shown.read_bytes().endswith(b"last\n"), "tail to show the new line")


def test_status_and_unmount_work_with_the_cache_folder_gone(mount, dataset):
    mounted = mount(source=dataset, expect=CLEANED)
    check(mounted, dataset, NAMES)
    shutil.rmtree(mounted.cache, ignore_errors=True)
    assert mounted.status()["source"] == str(dataset)
    mounted.stop()
    assert not os.path.ismount(mounted.path)


def test_other_files_in_the_cache_folder_are_never_deleted(mount, dataset, work):
    cache = work / "scratch"
    theirs = ["thesis.tex", "ledger.db", "format", "data/00/00.chunks", "data/results.csv"]
    for name in theirs:
        (cache / name).parent.mkdir(parents=True, exist_ok=True)
        (cache / name).write_text(name)
    mode = cache.stat().st_mode

    mounted = mount("--cache-size", "5M", source=dataset, cache=cache, expect="(?i)ledger")
    check(mounted, dataset, NAMES)
    mounted.run("flush", mounted.path)
    mounted.stop()
    garble(cache / "cachefs-store/ledger.db")
    mounted.start()
    check(mounted, dataset, NAMES)
    mounted.stop()

    assert [(cache / name).read_text() for name in theirs] == theirs
    assert cache.stat().st_mode == mode


def test_a_cache_in_a_newer_format_is_refused_and_left_alone(mount, dataset):
    mounted = mount(source=dataset, expect="format")
    check(mounted, dataset, NAMES)
    mounted.stop()
    (mounted.cache / "cachefs-store/format").write_text("2\n")

    def contents():
        return {path: path.read_bytes() for path in mounted.cache.rglob("*") if path.is_file()}

    before = contents()
    places = ("--cache-dir", mounted.cache, "--log-file", mounted.log)
    refused = cachefs("mount", dataset, mounted.path, *places, check=False)
    assert refused.returncode == 1
    assert "format" in refused.stderr
    untouched = contents() == before
    assert untouched
    assert not os.path.ismount(mounted.path)


def test_an_open_file_still_counts_when_a_cleaner_deletes_it_with_the_ledger(mount, nas, dataset):
    mounted = mount(source=nas.path, expect="the ledger was deleted$")
    await_cached(mounted, nas, dataset, ["big0"])
    wait_until(lambda: not mounted.status()["open_handles"], "the cold handle to go")
    ledger = mounted.cache / "cachefs-store/ledger.db"
    with (mounted / "big0").open("rb"):
        cache_file_of(mounted, dataset / "big0").unlink()
        ledger.unlink()
        wait_until(ledger.exists, "a new ledger")
        assert mounted.status()["used_bytes"] >= BIG_SIZE
    wait_until(lambda: mounted.status()["used_bytes"] < BIG_SIZE, "its room to come back")


def test_the_room_of_a_file_in_use_comes_back_when_it_is_deleted_with_the_ledger(
    mount, nas, dataset
):
    """It has no row in the new ledger while the sweep passes, and gets one afterwards."""
    mounted = mount(source=nas.path, expect="the ledger was deleted$")
    ledger = mounted.cache / "cachefs-store/ledger.db"
    with (mounted / "big0").open("rb") as cold:
        cold.read()
        cached = cache_file_of(mounted, dataset / "big0")
        ledger.unlink()
        cached.unlink()
        wait_until(ledger.exists, "a new ledger")
    wait_until(lambda: mounted.status()["used_bytes"] < BIG_SIZE, "its room to come back", 10)


def test_the_files_of_a_lost_ledger_go_before_any_is_added(mount, nas, dataset):
    mounted = mount("--cache-size", "20M", source=nas.path)
    mounted.stop()
    for shard in range(1, 101):  # each mount that stored a file has left a folder
        (folder := mounted.cache / f"cachefs-store/data/{shard:x}").mkdir()
        (folder / f"{shard << 12:x}.chunks").write_bytes(os.urandom(MIB // 6))
    mounted.start()
    check(mounted, dataset, BIG)
    assert disk_usage(mounted.cache) <= 20 * MIB
    await_cached(mounted, nas, dataset, BIG[:3])
