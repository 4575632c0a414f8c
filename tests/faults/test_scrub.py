"""Bytes that the disk itself spoils, and the two that look for them: the scrub and `verify`."""

import contextlib
import errno
import json
import mmap
import os
import sqlite3
import threading
import time
from concurrent.futures import ThreadPoolExecutor

from faultkit import BIG, SMALL, await_cached, cache_file_of, check, fetched

from cachefs.control import client
from rig.mounts import MIB, drop_pages, settle, wait_until

WEEK = 7 * 86400


@contextlib.contextmanager
def ledger_of(mounted):
    path = mounted.cache / "cachefs-store/ledger.db"
    with contextlib.closing(sqlite3.connect(path)) as ledger, ledger:
        yield ledger


def scrub_note(mounted):
    with ledger_of(mounted) as ledger:
        (row,) = ledger.execute("SELECT value FROM notes WHERE name = ?", [b"scrub"])
    return json.loads(row[0])


def make_scrub_due(mounted, seconds):
    note = json.dumps({"began": time.time() - WEEK + seconds, "after": None}).encode()
    with ledger_of(mounted) as ledger:
        ledger.execute("INSERT OR REPLACE INTO notes VALUES (?, ?)", [b"scrub", note])


def spoil(image, copy, offset):
    """Change a bit beneath the file system: the file keeps its stamps, and its good pages."""
    with copy.open("rb") as file, image.open("r+b") as disk:
        os.fsync(file.fileno())
        with mmap.mmap(disk.fileno(), 0) as blocks:
            at = blocks.find(os.pread(file.fileno(), 64, offset))
            assert at > 0
            blocks[at] ^= 1


def bytes_read_by(pid):
    with open(f"/proc/{pid}/io") as counts:
        return int(dict(line.split(": ") for line in counts)["read_bytes"])


def test_the_scrub_finds_what_the_disk_spoils(mount, nas, dataset, ext4, work):
    mounted = mount(source=nas.path, cache=ext4("32M") / "cache", expect="(big0|small1).*damaged")
    names = BIG[:2] + SMALL[:2]
    await_cached(mounted, nas, dataset, names)
    mounted.stop()
    make_scrub_due(mounted, seconds=10)  # a busy machine needs that long to spoil them first
    mounted.start()
    assert fetched(mounted, nas, dataset, names) == 0  # this mount has hashed them now
    wait_until(lambda: not mounted.status()["open_handles"], "the handles to go")
    copies = [cache_file_of(mounted, dataset / name) for name in ("big0", "small1")]
    spoil(work / "disk.img", copies[0], 2 * MIB)
    spoil(work / "disk.img", copies[1], 0)

    nas.reset()
    wait_until(lambda: len(mounted.warnings()) == 2, "the scrub to find both")
    assert nas.counters().calls == 0
    drop_pages(*copies)
    assert MIB <= fetched(mounted, nas, dataset, names) < 2 * MIB
    mounted.stop()
    note = scrub_note(mounted)
    assert note["after"] is None and note["began"] > time.time() - 600

    mounted.start()
    before = bytes_read_by(mounted.pid)
    time.sleep(1.5)
    assert bytes_read_by(mounted.pid) - before < MIB, "it scrubbed again at once"
    mounted.stop()


def test_the_kernels_pages_of_a_spoiled_chunk_go_with_it(mount, nas, dataset, ext4, work):
    cache, truth = ext4("32M") / "cache", (dataset / "big0").read_bytes()[:100]
    mounted = mount("--no-passthrough", source=nas.path, cache=cache, expect="big0.*damaged")
    await_cached(mounted, nas, dataset, ["big0"])
    wait_until(lambda: not mounted.status()["open_handles"], "the cold handle to go")
    spoil(work / "disk.img", copy := cache_file_of(mounted, dataset / "big0"), 0)
    drop_pages(copy, mounted / "big0")
    with (mounted / "big0").open("rb") as held:
        assert os.pread(held.fileno(), 100, 0) != truth
        assert mounted.report("verify", mounted.path)["bad_chunks"] == 1
        wait_until(lambda: os.pread(held.fileno(), 100, 0) == truth, "the right bytes", 5)
    mounted.stop()


def test_verify_finds_no_damage_while_files_are_evicted_and_replaced(mount, source):
    """Small files take the tails of large ones, which are fetched again, and others are saved."""
    shards, samples = ["shard0", "shard1"], [f"sample{number}" for number in range(6)]
    for name in shards + samples:
        (source / name).write_bytes(os.urandom(MIB) * (16 if name in shards else 1))
    settle(source)
    mounted = mount("--cache-size", "30M")
    found, done = client.Locator().mountpoint(str(mounted.path)), threading.Event()

    def read():
        while not done.is_set():
            check(mounted, source, shards + samples)

    def save():
        while not done.wait(0.05):
            (mounted / "next").write_bytes(os.urandom(2 * MIB))
            (mounted / "next").rename(mounted / "best")

    with ThreadPoolExecutor() as pool:
        jobs, reports, end = [pool.submit(read), pool.submit(save)], [], time.monotonic() + 4
        try:
            while time.monotonic() < end:
                reports.append(client.call(found, "verify"))
        finally:
            done.set()
    for job in jobs:
        job.result()
    assert any(report["checked_files"] for report in reports)
    assert [report for report in reports if report["bad_chunks"]] == []


def test_verify_takes_neither_a_deleted_file_nor_a_refusal_for_damage(
    mount, slow, nas, dataset, work
):
    (work / "platter").mkdir()
    disk = slow(work / "platter")
    mounted = mount("--no-passthrough", source=nas.path, cache=disk.path / "cache")
    await_cached(mounted, nas, dataset, BIG[:2])
    disk.fail(errno.ENOENT, ops="open", match=".chunks")
    assert mounted.report("verify", mounted.path)["bad_chunks"] == 0
    disk.heal()
    disk.fail(errno.ENFILE, ops="open", match=".chunks")
    refused = mounted.run("verify", mounted.path, check=False)
    assert refused.returncode == 1 and os.strerror(errno.ENFILE) in refused.stderr
    disk.heal()
    assert fetched(mounted, nas, dataset, BIG[:2]) == 0
