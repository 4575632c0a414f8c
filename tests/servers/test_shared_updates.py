"""Programs on two machines that take turns by a lock lose no update."""

import contextlib
import multiprocessing
import os
import sqlite3
import time

import filelock
import pytest

from rig.jobs import Job, together

pytestmark = pytest.mark.also_plain
TURNS = 15


def on_both(function, here, there):
    """Two processes on each machine, which start together."""
    start = multiprocessing.get_context("fork").Barrier(4)

    def call(folder):
        start.wait(60)
        return function(folder)

    return together(*((call, site.seen) for site in (here, there, here, there)))


def test_a_counter_under_filelock(here, there):
    def count(folder):
        for _ in range(TURNS):
            with filelock.FileLock(folder / "counter.lock", timeout=100, poll_interval=0.005):
                value = int.from_bytes((folder / "small").read_bytes()[:8], "big")
                time.sleep(0.002)
                (folder / "small").write_bytes((value + 1).to_bytes(8, "big"))

    first = int.from_bytes((here.real / "small").read_bytes()[:8], "big")
    for site in (here, there):
        site.warm("small")
    on_both(count, here, there)
    assert int.from_bytes((here.real / "small").read_bytes(), "big") - first == 4 * TURNS


@pytest.mark.parametrize("journal", ["delete", "persist"])
def test_sqlite_writers(here, there, journal):
    def connect(folder):
        return contextlib.closing(sqlite3.connect(folder / "sql", 100, isolation_level=None))

    def count(folder):
        with connect(folder) as db:
            db.execute(f"PRAGMA journal_mode = {journal}")
            for _ in range(TURNS):
                db.executescript("BEGIN IMMEDIATE; UPDATE counter SET n = n + 1; COMMIT")

    with connect(here.real) as db:
        db.executescript("CREATE TABLE counter (n); INSERT INTO counter VALUES (0)")
    on_both(count, here, there)
    with connect(here.real) as db:
        assert db.execute("PRAGMA integrity_check").fetchall() == [("ok",)]
        assert db.execute("SELECT n FROM counter").fetchall() == [(4 * TURNS,)]


def test_a_dataset_is_prepared_once(here, there):
    """The steps of `download_and_prepare` in Hugging Face's datasets."""

    def prepare(folder):
        assert "prepared" not in os.listdir(folder)
        assert not (folder / "prepared").exists()
        looked.wait(60)
        with filelock.FileLock(folder / "builder.lock", timeout=100):
            if builds := not (folder / "prepared").exists():
                (folder / "prepared.incomplete").mkdir()
                (folder / "prepared.incomplete/train").write_bytes(b"rows")
                (folder / "prepared.incomplete").rename(folder / "prepared")
        assert "prepared" in os.listdir(folder)
        assert (folder / "prepared/train").read_bytes() == b"rows"
        return builds

    looked = multiprocessing.get_context("fork").Barrier(4)
    assert sum(on_both(prepare, here, there)) == 1


def test_a_neighbours_polling_hides_no_new_name_from_the_next_holder(here):
    def poll():
        while True:
            (here.seen / "sub/done").exists()

    os.listdir(here.seen / "sub")
    with Job(poll):
        time.sleep(0.1)
        (here.real / "sub/done").touch()
        with filelock.FileLock(here.seen / "builder.lock"):
            assert (here.seen / "sub/done").exists()
