"""h5py, LMDB and numpy read through the mount from several processes."""

import multiprocessing
import random

import h5py
import lmdb
import numpy as np
import pytest

from reading.sites import ARRAY, RECORDS


def block(number):
    return slice(number * 1000, (number + 1) * 1000)


def open_hdf5(folder):
    rows = h5py.File(folder / "table.h5")["rows"]
    return rows.file, lambda n: np.array_equal(rows[block(n)], ARRAY[block(n)])


def open_memmap(folder):
    rows = np.load(folder / "array.npy", mmap_mode="r")
    return rows.base, lambda n: np.array_equal(rows[block(n)], ARRAY[block(n)])


def open_lmdb(folder, lock=True):
    env = lmdb.open(str(folder / "db"), readonly=True, lock=lock)

    def is_right(number):
        with env.begin() as txn:
            return txn.get(b"%05d" % number) == RECORDS[b"%05d" % number]

    return env, is_right


def open_lmdb_without_lock(folder):
    return open_lmdb(folder, lock=False)


def in_four_processes(work):
    workers = [multiprocessing.get_context("fork").Process(target=work) for _ in range(4)]
    for worker in workers:
        worker.start()
    for worker in workers:
        worker.join()
    assert [worker.exitcode for worker in workers] == [0] * 4


def read_shuffled(is_right):
    assert all(map(is_right, random.sample(range(200), 200)))


@pytest.mark.parametrize("opener", [open_hdf5, open_memmap, open_lmdb, open_lmdb_without_lock])
def test_datasets_read_right_from_several_processes(site, kit, opener):
    at = site(kit, slow=False)
    for _ in ("cold", "warm"):
        in_four_processes(lambda: read_shuffled(opener(at.seen)[1]))


# LMDB forbids the use of a locking environment after fork.
@pytest.mark.parametrize("opener", [open_hdf5, open_memmap, open_lmdb_without_lock])
def test_forked_workers_read_through_their_parents_handle(site, kit, opener):
    at = site(kit, slow=False)
    for _ in ("cold", "warm"):
        handle, is_right = opener(at.seen)
        in_four_processes(lambda is_right=is_right: read_shuffled(is_right))
        read_shuffled(is_right)
        handle.close()
