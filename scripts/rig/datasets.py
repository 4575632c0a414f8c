"""Seeded datasets in the formats that training jobs read, and readers for them."""

import contextlib
import hashlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path

import h5py
import lmdb
import numpy as np
from numpy.typing import NDArray

Records = NDArray[np.uint8]
Reader = Callable[[int], Records]


def random_bytes(size: int, seed: int = 0) -> bytes:
    return np.random.default_rng(seed).bytes(size)


def records(count: int, size: int) -> Records:
    return np.frombuffer(random_bytes(count * size), np.uint8).reshape(count, size)


def shuffled(count: int, seed: int = 0) -> list[int]:
    return np.random.default_rng(seed).permutation(count).tolist()


def write_large_files(folder: Path, count: int, size: int) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    for number in range(count):
        (folder / f"{number:03}.bin").write_bytes(random_bytes(size, seed=number))


@dataclass(frozen=True)
class SmallFiles:
    """A tree whose names and contents follow from the files' numbers."""

    count: int
    size: int
    per_folder: int = 1000

    def name(self, number: int) -> str:
        return f"{number // self.per_folder:04}/{number:07}.bin"

    def content(self, number: int) -> bytes:
        return hashlib.shake_128(b"%d" % number).digest(self.size)

    def write(self, root: Path, start: int = 0) -> None:
        for number in range(start, self.count):
            path = root / self.name(number)
            if number == start or number % self.per_folder == 0:
                path.parent.mkdir(parents=True, exist_ok=True)
            path.write_bytes(self.content(number))


def _write_hdf5(path: Path, data: Records) -> None:
    with h5py.File(path, "w") as file:
        file["records"] = data


@contextlib.contextmanager
def _open_hdf5(path: Path) -> Iterator[Reader]:
    with h5py.File(path, "r") as file:
        yield file["records"].__getitem__


def _write_lmdb(path: Path, data: Records) -> None:
    room = 2 * data.nbytes + (16 << 20)
    with lmdb.open(str(path), map_size=room, sync=False) as env, env.begin(write=True) as txn:
        for number, record in enumerate(data):
            txn.put(b"%08d" % number, record.tobytes())


@contextlib.contextmanager
def _open_lmdb(path: Path) -> Iterator[Reader]:
    with lmdb.open(str(path), readonly=True, lock=False) as env, env.begin() as txn:
        yield lambda number: np.frombuffer(txn.get(b"%08d" % number), np.uint8)


def _write_files(path: Path, data: Records) -> None:
    path.mkdir()
    for number, record in enumerate(data):
        (path / f"{number:07}.bin").write_bytes(record.tobytes())


@contextlib.contextmanager
def _open_files(path: Path) -> Iterator[Reader]:
    yield lambda number: np.frombuffer((path / f"{number:07}.bin").read_bytes(), np.uint8)


@dataclass(frozen=True)
class Format:
    title: str
    name: str
    write: Callable[[Path, Records], None]
    open: Callable[[Path], contextlib.AbstractContextManager[Reader]]
    large_files: tuple[str, ...] = ()


HDF5 = Format("HDF5", "data.h5", _write_hdf5, _open_hdf5, ("data.h5",))
LMDB = Format("LMDB", "data.lmdb", _write_lmdb, _open_lmdb, ("data.lmdb/data.mdb",))
FILES = Format("small files", "files", _write_files, _open_files)
