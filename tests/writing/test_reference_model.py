"""Random operations on a tree, checked against dictionaries. MODEL_SEEDS=50 runs more seeds."""

import dataclasses
import errno
import itertools
import os
import random
import time

import pytest

from reading.probes import check_limit, forget, noise, opened, read_afresh
from rig.mounts import MIB, settle, wait_until

SEEDS = range(int(os.environ.get("MODEL_SEEDS", "1")))
LIMIT = 6 * MIB
TTL = 0.1
FOLDERS = ("a", "b", "c")
SIZES = {"tiny": 300, "small": 70_000, "medium": 700_000, "large": 2 * MIB + 77}
NAMES = [f"{folder}/{name}" for folder in FOLDERS for name in SIZES]
SPARE_FOLDERS = 3


@dataclasses.dataclass(eq=False)
class File:
    data: bytes
    # Aged and never changed, so the mount must hold its handles to this one version.
    pristine: bool = False
    # Changed or removed from outside, so its handles may fail.
    stale: bool = False


@dataclasses.dataclass(eq=False)
class Handle:
    fd: int
    file: File
    writable: bool


def build_folder(path):
    path.mkdir()
    files = {name: File(noise(path.name + name, size), True) for name, size in SIZES.items()}
    for name, file in files.items():
        (path / name).write_bytes(file.data)
    return files


class Model:
    def __init__(self, work, source, seed):
        self.rng, self.source, self.mount = random.Random(seed), source, None
        self.handles, self.files, self.evictions = [], {}, 0
        self.graves = (work / f"grave{number}" for number in itertools.count())
        for folder in FOLDERS:
            self.adopt(folder, build_folder(source / folder))
        spares = [work / f"spare{number}" for number in range(SPARE_FOLDERS)]
        self.spares = [(path, build_folder(path)) for path in spares]

    def adopt(self, folder, files):
        self.files |= {f"{folder}/{name}": file for name, file in files.items()}

    def pick(self, items):
        return self.rng.choice(items) if items else None

    def some_file(self):
        if not self.files:
            self.create()
        return self.pick(sorted(self.files))

    def some_bytes(self):
        return self.rng.randbytes(self.rng.randint(1, self.rng.choice(list(SIZES.values()))))

    def read_whole(self):
        name = self.pick(NAMES)
        if name in self.files:
            assert read_afresh(self.mount / name) == self.files[name].data, name
        else:
            assert not (self.mount / name).exists(), name

    def list_folder(self):
        folder = self.pick(FOLDERS)
        seen = {f"{folder}/{e.name}": e.stat().st_size for e in os.scandir(self.mount / folder)}
        assert seen == {n: len(f.data) for n, f in self.files.items() if n[0] == folder}

    def open(self):
        name, writable = self.some_file(), self.rng.random() < 0.4
        fd = os.open(self.mount / name, os.O_RDWR if writable else os.O_RDONLY)
        self.handles.append(Handle(fd, self.files[name], writable))

    def close(self, handle=None):
        if handle := handle or self.pick(self.handles):
            self.handles.remove(handle)
            os.close(handle.fd)

    def close_all(self):
        while self.handles:
            self.close()

    def read_handle(self):
        if handle := self.pick(self.handles):
            data = handle.file.data
            start, length = self.rng.randint(0, len(data)), self.rng.randint(1, MIB)
            forget(handle.fd)
            try:
                assert os.pread(handle.fd, length, start) == data[start : start + length]
            except OSError as error:
                if not (handle.file.stale and error.errno in (errno.ESTALE, errno.EIO)):
                    raise

    def write_handle(self):
        if handle := self.pick([handle for handle in self.handles if handle.writable]):
            file, data = handle.file, self.some_bytes()
            start = self.rng.randint(0, min(len(file.data) + 5000, 2 * MIB))
            assert os.pwrite(handle.fd, data, start) == len(data)
            file.data = (
                file.data[:start].ljust(start, b"\0") + data + file.data[start + len(data) :]
            )
            file.pristine = False

    def create(self):
        name, data = self.pick(NAMES), self.some_bytes()
        (self.mount / name).write_bytes(data)
        file = self.files.setdefault(name, File(data))
        file.data, file.pristine = data, False

    def append(self):
        name, data = self.some_file(), self.rng.randbytes(5000)
        with opened(self.mount / name, os.O_WRONLY | os.O_APPEND) as fd:
            os.write(fd, data)
        self.files[name].data += data
        self.files[name].pristine = False

    def truncate(self):
        name, size = self.some_file(), self.rng.randint(0, 2 * MIB)
        os.truncate(self.mount / name, size)
        file = self.files[name]
        file.data, file.pristine = file.data[:size].ljust(size, b"\0"), False

    def rename(self):
        old, new = self.some_file(), self.pick(NAMES)
        (self.mount / old).rename(self.mount / new)
        self.files[new] = self.files.pop(old)
        self.files[new].pristine = False

    def unlink(self):
        name = self.some_file()
        (self.mount / name).unlink()
        del self.files[name]

    def swap_folders(self):
        one, other = self.rng.sample(FOLDERS, 2)
        for old, new in ((one, "aside"), (other, one), ("aside", other)):
            (self.mount / old).rename(self.mount / new)
        swapped = {one: other, other: one}
        self.files = {swapped.get(n[0], n[0]) + n[1:]: f for n, f in self.files.items()}

    def lose(self, name):
        """Take a file out of the model. Only a pristine file's readers are promised a version."""
        if file := self.files.pop(name, None):
            file.stale = True
            for handle in [handle for handle in self.handles if handle.file is file]:
                if handle.writable or not file.pristine:
                    self.close(handle)

    def change_outside(self):
        name, how = self.pick(NAMES), self.pick(["rewrite", "replace", "delete"])
        self.lose(name)
        if how != "rewrite":
            (self.source / name).unlink(missing_ok=True)
        if how != "delete":
            self.files[name] = File(self.some_bytes())
            (self.source / name).write_bytes(self.files[name].data)
        time.sleep(TTL * 1.5)

    def swap_folder_outside(self):
        """The one outside change that brings files old enough to be cached at once."""
        folder, (spare, files) = self.pick(FOLDERS), self.spares.pop()
        for name in SIZES:
            self.lose(f"{folder}/{name}")
        (self.source / folder).rename(next(self.graves))
        spare.rename(self.source / folder)
        self.adopt(folder, files)
        time.sleep(TTL * 1.5)

    def flush(self):
        """Also checks the pins: no open file has less in the cache afterwards."""
        folder = self.pick(FOLDERS)
        held = {handle.file for handle in self.handles}
        names = [name for name, file in self.files.items() if file in held and name[0] == folder]

        def cached():
            entries = self.mount.report("ls", self.mount / folder) if names else []
            return {entry["path"]: entry["cached_bytes"] for entry in entries}

        before = cached()
        self.mount.run("flush", self.mount / folder)
        after = cached()
        for path in (str(self.mount / name) for name in names):
            assert after[path] >= before[path], path

    def await_idle(self):
        self.close_all()
        status = {}

        def idle():
            status.update(self.mount.status())
            return status["open_handles"] == status["pinned_bytes"] == 0

        wait_until(idle, "every handle and pin to go", 10)
        self.evictions += status["evictions"]

    def remount(self):
        self.await_idle()
        self.mount.remount()

    def plan(self):
        counts = {
            self.read_whole: 90,
            self.list_folder: 20,
            self.open: 40,
            self.close: 25,
            self.read_handle: 80,
            self.write_handle: 30,
            self.create: 12,
            self.append: 8,
            self.truncate: 8,
            self.rename: 8,
            self.unlink: 4,
            self.swap_folders: 4,
            self.change_outside: 8,
            self.swap_folder_outside: SPARE_FOLDERS,
            self.flush: 2,
            self.remount: 1,
        }
        return self.rng.sample(list(counts), sum(counts.values()), counts=counts.values())

    def check_source(self):
        paths = self.source.glob("*/*")
        found = {str(path.relative_to(self.source)): path.read_bytes() for path in paths}
        assert found.keys() == self.files.keys()
        assert [name for name, file in self.files.items() if found[name] != file.data] == []


@pytest.mark.parametrize("seed", SEEDS)
def test_random_operations_match_the_model_within_the_size_limit(mount, work, source, seed):
    model = Model(work, source, seed)
    model.mount = mount("--cache-size", "6M", "--ttl", f"{TTL}s", expect="changed")
    settle(source)
    try:
        for operation in model.plan():
            print(operation.__name__)
            operation()
            model.check_source()
            check_limit(model.mount, LIMIT)
    finally:
        model.close_all()
    model.await_idle()
    assert model.evictions > 0
