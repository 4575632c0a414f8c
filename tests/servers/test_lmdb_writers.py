"""LMDB's users take turns in shared memory, which those of a mount share with nobody outside it."""

import multiprocessing
import shutil

import lmdb
import pytest

from rig.jobs import Job, apart
from rig.mounts import wait_until

REFUSAL = "LMDB"


def put(env, key):
    """Whether it was committed."""
    try:
        with env.begin(write=True) as txn:
            txn.put(key, b"value")
    except lmdb.Error:
        return False
    return True


def open_and_put(folder, key):
    with lmdb.open(str(folder / "db")) as env:
        return put(env, key)


def stored(site, *keys):
    def read():
        with lmdb.open(str(site.real / "db"), readonly=True, lock=False) as env, env.begin() as txn:
            return [txn.get(key) is not None for key in keys]

    return apart(read)


@pytest.fixture
def site(machine):
    return machine(server_locks=True, expect=REFUSAL)


@pytest.mark.parametrize("writemap", [False, True])
def test_no_commit_is_lost_beside_a_user_of_the_source(site, writemap):
    opened, go = multiprocessing.Event(), multiprocessing.Event()

    def outside():
        with lmdb.open(str(site.real / "db")) as env:
            opened.set()
            go.wait()
            return put(env, b"outside")

    with Job(outside) as other:
        assert opened.wait(30)
        with lmdb.open(str(site.seen / "db"), writemap=writemap) as env:
            inside = put(env, b"inside")
        go.set()
        assert other.result(30)
    assert stored(site, b"inside", b"outside") == [inside, True]


def test_no_commit_is_lost_that_was_made_outside_since_the_open(site):
    opened, go = multiprocessing.Event(), multiprocessing.Event()

    def open_early():
        with lmdb.open(str(site.seen / "db")) as env:
            with env.begin() as txn:
                dict(txn.cursor())
            opened.set()
            go.wait()
            return put(env, b"inside")

    with Job(open_early) as writer:
        assert opened.wait(30)
        assert open_and_put(site.real, b"outside")
        go.set()
        inside = writer.result(30)
    assert stored(site, b"inside", b"outside") == [inside, True]
    wait_until(lambda: not site.mount.status()["open_handles"], "its handles to close")
    assert open_and_put(site.seen, b"again")
    assert stored(site, b"again", b"outside") == [True, True]


@pytest.mark.parametrize("missing", ["nothing", "the lock file", "the database"])
def test_a_user_of_the_source_waits_for_a_writer_and_keeps_its_commits(kit, site, missing):
    if missing == "the lock file":
        (kit / "db/lock.mdb").unlink()
    elif missing == "the database":
        shutil.rmtree(kit / "db")
    go = multiprocessing.Event()
    with Job(lambda: go.wait() and open_and_put(site.real, b"outside")) as other:
        with lmdb.open(str(site.seen / "db")) as env:
            assert put(env, b"first")
            go.set()
            other.process.join(0.5)
            assert other.process.is_alive()
            assert put(env, b"second") and put(env, b"third")
        assert other.result(30)
    assert all(stored(site, b"first", b"second", b"third", b"outside"))


def test_two_mounts_write_in_turn_and_read_at_once(site, machine):
    def read():
        with lmdb.open(str(second.seen / "db")) as env, env.begin() as txn:
            return txn.get(b"first"), put(env, b"beside")

    second, go = machine(server_locks=True, expect=REFUSAL), multiprocessing.Event()
    with Job(lambda: go.wait() and read()) as other, lmdb.open(str(site.seen / "db")) as env:
        assert put(env, b"first")
        go.set()
        value, beside = other.result(30)
        assert value == b"value"
        assert put(env, b"second")
    wait_until(lambda: not second.mount.status()["open_handles"], "its handles to close")
    assert open_and_put(second.seen, b"after")
    assert stored(site, b"first", b"second", b"beside", b"after") == [True, True, beside, True]
