"""An interrupted make, an LMDB built in small commits, and SQLite."""

import contextlib
import os
import signal
import sqlite3
import subprocess

import lmdb
import pytest

from reading.probes import noise, python
from rig.mounts import MIB, wait_until

MAKEFILE = """
model.checkpoint: weights
\tcat weights > $@.tmp && mv $@.tmp $@ && touch saved && exec sleep 100
"""


def interrupt_training(folder, weights, number):
    (folder / "Makefile").write_text(MAKEFILE)
    (folder / "model.checkpoint").write_text("an earlier checkpoint")
    os.utime(folder / "model.checkpoint", (1, 1))
    (folder / "weights").write_bytes(weights)
    with subprocess.Popen(
        ["make", "-C", folder],
        stderr=subprocess.PIPE,
        text=True,
        start_new_session=True,
        # A shell starts background jobs with SIGINT ignored, and make would inherit that.
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
    ) as make:
        try:
            wait_until((folder / "saved").exists, "the trainer to save")
        finally:
            os.killpg(make.pid, number)
        assert "model.checkpoint'" in make.communicate(timeout=30)[1]
    assert make.returncode != 0
    return sorted(os.listdir(folder))


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM], ids=["SIGINT", "SIGTERM"])
def test_the_checkpoint_that_an_interrupted_make_deletes_is_restored(site, stock, work, number):
    at, weights = site(stock.folder(), "--protect", "*.checkpoint"), noise("weights", 2 * MIB)
    direct = interrupt_training(work, weights, number)
    assert direct == ["Makefile", "saved", "weights"]
    assert interrupt_training(at.seen, weights, number) == direct
    at.mount.run("restore", at.seen / "model.checkpoint")
    assert (at.real / "model.checkpoint").read_bytes() == weights
    at.check("model.checkpoint")


@pytest.fixture
def at(site, stock):
    return site(stock.folder(), "--protect", "*.checkpoint")


def build_lmdb(path, records, **options):
    """Returns how often the map had to grow."""
    pending, growths = list(records.items()), 0
    with lmdb.open(str(path), map_size=64 * 1024, **options) as env:
        while pending:
            try:
                with env.begin(write=True) as txn:
                    txn.cursor().putmulti(pending[:25])
                del pending[:25]
            except lmdb.MapFullError:
                env.set_mapsize(env.info()["map_size"] * 2)
                growths += 1
    return growths


def read_lmdb(path):
    with lmdb.open(str(path), readonly=True, lock=False) as env, env.begin() as txn:
        return dict(txn.cursor())


@pytest.mark.parametrize("writemap", [False, True], ids=["write", "writemap"])
def test_an_lmdb_built_in_small_commits_opens_whole_from_the_source(at, work, writemap):
    records = {noise(number, 8).hex().encode(): noise(number, 3000) for number in range(750)}
    direct = build_lmdb(work / "db", records, writemap=writemap)
    assert build_lmdb(at.seen / "db", records, writemap=writemap) == direct >= 5
    assert read_lmdb(at.real / "db") == read_lmdb(at.seen / "db") == read_lmdb(work / "db")
    assert read_lmdb(at.real / "db") == records


def test_the_daemon_maps_no_source_file(at):
    with lmdb.open(str(at.seen / "db"), writemap=True, map_size=MIB) as env:
        with env.begin(write=True) as txn:
            txn.put(b"key", b"value")
        with open(f"/proc/{at.mount.pid}/maps") as maps:
            assert str(at.mount.source) not in maps.read()


def use_sqlite(path, journal):
    second_writer = """if True:
        import sqlite3, sys
        try:
            with sqlite3.connect(sys.argv[1], timeout=0) as db:
                db.execute("DELETE FROM rows WHERE id % 2")
            print("deleted")
        except sqlite3.OperationalError as error:
            print(error)
    """
    with contextlib.closing(sqlite3.connect(path)) as db, db:
        db.execute(f"PRAGMA journal_mode = {journal}")
        db.execute("CREATE TABLE rows (id INTEGER PRIMARY KEY, data BLOB)")
        db.executemany("INSERT INTO rows VALUES (?, ?)", [(n, noise(n, 9000)) for n in range(80)])
    reader = sqlite3.connect(f"file:{path}?mode=ro", uri=True)
    with contextlib.closing(reader), contextlib.closing(sqlite3.connect(path)) as db:
        events = reader.execute("SELECT count(*) FROM rows").fetchall()
        with db:
            db.execute("UPDATE rows SET data = 'changed' WHERE id < 5")
            events.append(python(second_writer, path))
        events.append(python(second_writer, path))
        return events + reader.execute("SELECT count(*) FROM rows").fetchall()


def dump_sqlite(path):
    with contextlib.closing(sqlite3.connect(path)) as db:
        assert db.execute("PRAGMA integrity_check").fetchall() == [("ok",)]
        return list(db.iterdump())


@pytest.mark.parametrize("journal", ["delete", "wal"])
def test_sqlite_commits_and_locks_as_on_the_source(at, work, journal):
    direct = use_sqlite(work / "db", journal)
    assert direct == [(80,), "database is locked", "deleted", (40,)]
    assert use_sqlite(at.seen / "db", journal) == direct
    assert dump_sqlite(at.real / "db") == dump_sqlite(work / "db")
