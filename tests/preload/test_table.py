"""The shared table across jobs, daemons and damage."""

import contextlib
import os
import signal
import sqlite3
import time
from pathlib import Path

from preloadkit import LARGE, SMALL, content

from rig.mounts import MIB, wait_until


def cache_file(at, size):
    [path] = [p for p in at.job.cache.glob("*/*/data/*/*.chunks") if p.stat().st_size == size]
    return path


def spoil(path, keeps_seal):
    with open(path, "r+b") as file:
        file.write(b"spoilt")
    if keeps_seal:  # as the disk itself would
        os.utime(path, (0, path.stat().st_ctime + 3600))


def test_the_next_job_is_lent_what_the_last_one_read_unless_it_is_damaged(start):
    sizes = {"small": SMALL, "large": LARGE, "rotten": SMALL + 1, "huge": 65 * MIB}
    with start() as at:
        with open(at.real / "huge", "wb") as file:
            file.writelines([content(MIB)] * 65)
        at.put({name: content(sizes[name]) for name in ("small", "large", "rotten")})
        at.job.warm(at.seen / "large")
        at.job.warm(at.seen / "huge")
        at.sh("cat small rotten > /dev/null")
        table = Path(at.job.env["CACHEFS_PRELOAD_1"].split()[1])
    wait_until(lambda: not table.exists(), "the table to go")
    spoil(cache_file(at, sizes["rotten"]), keeps_seal=True)

    at = start(expect="damaged")
    with at.reading_nothing():
        for name in "small", "large":
            assert at(f"open({name!r}, 'rb').read()") == content(sizes[name])
        at.until_lent("small", "large", "huge")
    assert at("open('rotten', 'rb').read()") == content(sizes["rotten"])
    at.until_lent("rotten")
    assert at("open('rotten', 'rb').read()") == content(sizes["rotten"])


def test_a_cache_file_that_is_overwritten_or_deleted_is_fetched_again(start):
    at = start(expect="damaged|dropped|changed")
    at.cache({"overwritten": content(SMALL), "deleted": content(SMALL + 1)})
    spoil(cache_file(at, SMALL), keeps_seal=False)
    cache_file(at, SMALL + 1).unlink()
    for name, size in ("overwritten", SMALL), ("deleted", SMALL + 1):
        wanted = f"(opened({name!r}), open({name!r}, 'rb').read())"

        def is_lent(wanted=wanted, size=size):
            place, data = at(wanted)
            assert data == content(size)
            return place == "cache"

        wait_until(is_lent, "a new copy")


def test_loans_outlive_the_daemon_and_none_is_made_without_one(start):
    at = start(expect="took over")
    at.cache({str(number): b"%d" % number for number in range(3)})
    at("held = os.open('0', os.O_RDONLY)")
    first = at.job.status()
    os.kill(first["pid"], signal.SIGKILL)
    wait_until(lambda: at.job.status()["pid"] != first["pid"], "the next daemon")
    at.until_lent("1", "2")
    assert at.job.ask("flush", at.seen / "0")["spared_files"] == 1
    assert at("os.read(held, 9), os.fstat(held).st_ino") == (b"0", (at.seen / "0").stat().st_ino)

    status = at.job.status()
    assert status["preload_opens"] > first["preload_opens"]
    stopped = [*status["keepers"], status["pid"]]
    for pid in stopped:
        os.kill(pid, signal.SIGSTOP)
    try:
        wait_until(lambda: at("opened('1')") == "source", "the deadline to pass")
    finally:
        for pid in reversed(stopped):
            os.kill(pid, signal.SIGCONT)
    at.until_lent("1")


def test_a_running_process_follows_the_table_as_it_grows(start):
    at = start()
    at("opened('.')")
    # Long paths fill the library's first mapping with few files.
    folder = "/".join(["x" * 250] * 12)
    (at.real / folder).mkdir(parents=True)
    at.put({f"{folder}/{number}": b"%d" % number for number in range(2100)})
    at.job.warm(at.seen)
    at.until_lent(f"{folder}/2099")
    at(f"os.chdir({folder!r})")
    with at.reading_nothing():
        assert at("[n for n in range(2100) if open(str(n)).read() != str(n)]") == []


def test_eviction_hears_of_the_librarys_opens(start):
    with start() as at:
        at.put({name: content(SMALL) for name in ("read", "unread")})
        at.job.warm(at.seen)
        began = time.time()
        time.sleep(0.1)  # the table's clock is coarse
        at.until_lent("read")
    [ledger] = at.job.cache.glob("*/*/ledger.db")
    with contextlib.closing(sqlite3.connect(ledger)) as db:
        used = db.execute("SELECT path FROM files WHERE last_use > ?", [began]).fetchall()
    assert used == [(bytes(at.seen / "read"),)]


def test_under_a_namespace_the_library_lends_on_top_of_the_mount(start):
    at = start("--namespace")
    at.cache({"file": content(SMALL)})
    at("fd = os.open('file', os.O_RDONLY)")
    assert at("behind(fd), os.fstat(fd)[:7] == os.stat('file')[:7]") == ("cache", True)
    at.sh("printf new | dd of=file conv=notrunc status=none")
    assert at("os.read(fd, 3), behind(fd)") == (b"new", "mount")

    other = start("--no-preload", "--ttl", "4")
    assert "LD_PRELOAD" not in other.job.env
    assert other("opened('file')") == "mount"
