"""The locks that stay on the node: those of HDF5's and LMDB's readers."""

import errno
import fcntl
import os

import h5py
import lmdb
import pytest

from reading.probes import opened
from reading.sites import ARRAY, RECORDS
from rig.jobs import apart, outcome
from rig.locks import KINDS, flock, held, is_free, posix, take
from rig.mounts import settle, wait_until


def last_row(site, mode="r"):
    with h5py.File(site.seen / "table.h5", mode) as table:
        return table["rows"][-1]


def test_a_warm_hdf5_open_makes_no_trip_and_works_during_an_outage(here):
    here.warm("table.h5")
    last_row(here)
    here.nas.reset()
    assert [last_row(here) for _ in range(20)] == [ARRAY[-1]] * 20
    assert here.nas.counters().calls == 0
    here.nas.hang()
    assert apart(last_row, here, seconds=30) == ARRAY[-1]


@pytest.mark.also_plain
def test_a_warm_hdf5_reader_and_a_writer_on_one_node_exclude_each_other(here):
    here.warm("table.h5")
    with opened(here.seen / "table.h5") as reader:
        fcntl.flock(reader, fcntl.LOCK_SH)
        assert outcome(apart, last_row, here, "r+") == "EAGAIN"
    wait_until(lambda: is_free(flock, here.seen / "table.h5"), "the reader's lock to end")
    wait_until(lambda: is_free(flock, here.real / "table.h5"), "the probe's lock to end")
    with held(flock, here.seen / "table.h5"):
        assert outcome(apart, last_row, here) == "EAGAIN"


@pytest.mark.also_plain
def test_an_hdf5_writer_keeps_out_one_on_another_machine(here, there):
    there.warm("table.h5")
    with held(flock, here.seen / "table.h5"):
        assert outcome(apart, last_row, there, "r+") == "EAGAIN"


@pytest.mark.also_plain
def test_a_writer_opens_a_file_that_a_warm_reader_has_locked(here):
    here.warm("big")
    with opened(here.seen / "big") as reader:
        fcntl.flock(reader, fcntl.LOCK_SH)
        with opened(here.seen / "big", os.O_RDWR) as writer:
            assert outcome(flock, writer) == "EAGAIN"
            os.pwrite(writer, b"new", 0)
        assert os.pread(reader, 3, 0) == b"new"


def test_lmdbs_locks_never_reach_the_source(here):
    def read():
        with lmdb.open(str(here.seen / "db")) as env, env.begin() as txn:
            return dict(txn.cursor()) == RECORDS

    here.nas.reset()
    assert apart(read)
    assert here.nas.counters().locks == 0


def test_status_says_that_locks_reach_the_source(here):
    assert is_free(flock, here.seen / "small")
    assert here.mount.status()["locks"] == "source"


@pytest.mark.also_plain
def test_a_source_with_no_locks_refuses_them_and_hdf5_does_without(machine):
    site = machine(server_locks=True)
    site.nas.fail(errno.ENOSYS, "lock")
    for lock in KINDS:
        assert outcome(take, lock, site.seen / "small") == "ENOSYS"
    assert [last_row(site, mode) for mode in ("r", "r", "r+")] == [ARRAY[-1]] * 3


def test_another_machine_opens_an_hdf5_file_as_soon_as_its_writer_has_closed_it(here):
    here.nas.set_link(latency=0.02)
    try:
        with h5py.File(here.seen / "table.h5", "r+") as table:
            table["rows"][-1] = -1
            apart(len, "a child that closes its copy of the descriptor")
            assert not is_free(flock, here.real / "table.h5")
        with opened(here.real / "table.h5") as fd:
            assert outcome(flock, fd) is None
    finally:
        here.nas.set_link(latency=0)


def test_a_small_hdf5_file_from_an_earlier_mount_opens_with_no_lock_on_the_source(kit, machine):
    with h5py.File(kit / "tiny.h5", "w") as table:
        table["rows"] = [7]
    settle(kit)
    site = machine(server_locks=True)
    site.warm("tiny.h5")
    site.mount.remount()
    site.nas.reset()
    with h5py.File(site.seen / "tiny.h5") as table:
        assert table["rows"][0] == 7
    assert site.nas.counters().locks == 0


def test_on_nfs_flock_and_fcntl_locks_exclude_each_other(machine):
    site = machine(server_locks=True, kind="nfs")
    site.warm("table.h5")
    with opened(site.seen / "table.h5") as reader:
        fcntl.flock(reader, fcntl.LOCK_SH)
        assert not is_free(posix, site.seen / "table.h5")
    for name, one, other in (("small", flock, posix), ("big", posix, flock)):
        with held(one, site.seen / name):
            assert not is_free(other, site.seen / name)
