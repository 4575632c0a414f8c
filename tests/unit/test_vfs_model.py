"""Random operations on the file system with no mount, with its invariants checked at each step."""

import dataclasses
import json
import os
import random
import stat

import pytest
import trio

from cachefs.cache.cache import Cache
from cachefs.config import Config
from cachefs.file import changes
from cachefs.file.node import Kernel
from cachefs.file.state import State
from cachefs.fs.nodes import Tree
from cachefs.fs.vfs import Vfs
from cachefs.journal import FdStore, Journal
from cachefs.model import Attrs, Caller
from cachefs.native.index import RelayingIndex
from cachefs.source.source import Source
from cachefs.units import Size
from rig.mounts import MIB, disk_usage

CAPACITY = 6 * MIB
SIZES = [0, 1, 5000, MIB - 1, MIB, MIB + 1, 2 * MIB + 77, 3 * MIB, 7 * MIB]


CALLER = Caller()


class Unmounted:
    def __init__(self, folder, ttl=5.0):
        config = Config(folder / "source", folder / "mount", folder / "cache", ttl=ttl)
        self.config = dataclasses.replace(config, cache_size=Size(CAPACITY), min_free=Size(0))
        self.config.source.mkdir()
        self.source = Source(self.config, 1000)
        cache = Cache(self.config, self.source, RelayingIndex(), Journal(), FdStore())
        self.records, self.catalog, self.space = cache.records, cache.catalog, cache.space

    def vfs(self, nursery):
        below = self.source, self.records, self.catalog, self.space
        return Vfs(self.config, *below, Kernel(), nursery.start_soon)


class Model:
    def __init__(self, vfs, source, rng):
        self.vfs, self.source, self.rng = vfs, source, rng
        self.io, self.table = vfs.file.io, vfs.file.handles
        self.files = {}
        self.handles = {}  # handle: (its bytes, whether it may write)
        for number, size in enumerate(SIZES):
            name = b"file%d" % number
            self.files[name] = bytearray(rng.randbytes(size))
            (source / name.decode()).write_bytes(self.files[name])

    def file(self, fh):
        return self.io.file_of(self.table.get(fh))

    async def open(self):
        name, writes = self.rng.choice(sorted(self.files)), self.rng.random() < 0.4
        node = await self.vfs.metadata.lookup(self.vfs.tree.root, name, CALLER)
        opened = await self.vfs.opener.open(node, os.O_RDWR if writes else os.O_RDONLY, CALLER)
        self.handles[opened.fh] = self.files[name], writes

    async def close(self, fh):
        await self.io.flush(self.table.get(fh))
        self.io.release(self.table.get(fh))
        del self.handles[fh]

    async def read(self, fh):
        data, size = self.handles[fh][0], self.rng.choice([1, 4096, MIB // 8, MIB + 5])
        offset = self.rng.randrange(len(data) + 10)
        assert await self.io.read(self.file(fh).node, offset, size) == data[offset : offset + size]

    async def write(self, fh):
        data, writes = self.handles[fh]
        if writes:
            new = self.rng.randbytes(self.rng.choice([1, 5000, MIB]))
            offset = self.rng.choice([0, len(data), self.rng.randrange(len(data) + MIB)])
            assert await self.io.write(self.table.get(fh), offset, new, 0, False) == len(new)
            data.extend(bytes(max(0, offset - len(data))))
            data[offset : offset + len(new)] = new

    async def truncate(self, fh):
        data, writes = self.handles[fh]
        if writes:
            size = self.rng.choice(SIZES)
            await self.io.truncate(self.table.get(fh), size)
            data[:] = data[:size].ljust(size, b"\0")

    async def rename(self):
        old, new = self.rng.choice(sorted(self.files)), b"file%d" % self.rng.randrange(40)
        if old != new and (new not in self.files or len(self.files) > 5):
            root = self.vfs.tree.root
            await self.vfs.metadata.lookup(root, new, CALLER)
            await self.vfs.names.rename((root, old), (root, new), 0, CALLER)
            self.files[new] = self.files.pop(old)

    async def chmod_elsewhere(self):
        name = self.rng.choice(sorted(self.files))
        path = self.source / name.decode()
        path.chmod(path.stat().st_mode ^ 0o001)
        await self.vfs.metadata.lookup(self.vfs.tree.root, name, CALLER)

    async def step(self):
        if not self.handles or self.rng.random() < 0.15:
            await self.rng.choice([self.open] * 6 + [self.rename] * 2 + [self.chmod_elsewhere])()
        else:
            actions = [self.read] * 6 + [self.write] * 2 + [self.truncate, self.close, self.close]
            await self.rng.choice(actions)(self.rng.choice(sorted(self.handles)))

    def pinned(self):
        """The cache file of each open handle that has one."""
        entries = {fh: self.file(fh).cached for fh in self.handles}
        return {fh: entry for fh, entry in entries.items() if entry}


@pytest.mark.parametrize("seed", range(4))
def test_random_operations_keep_the_state_pin_and_space_invariants(tmp_path, monkeypatch, seed):
    monkeypatch.setattr(changes, "SETTLE_SECONDS", 0)
    parts = Unmounted(tmp_path, ttl=0)
    config = parts.config

    async def run():
        async with trio.open_nursery() as nursery:
            vfs = parts.vfs(nursery)
            model = Model(vfs, config.source, random.Random(seed))
            for _ in range(600):
                before = model.pinned()
                await model.step()
                vfs.file.closing.tick()
                vfs.check_invariants()
                parts.space.check_invariants()
                assert not [fh for fh in before if fh in model.handles and before[fh].gone]
                assert disk_usage(config.cache_dir) <= 1.05 * CAPACITY
                rows = [dataclasses.asdict(handle) for handle in model.table]
                assert json.loads(json.dumps(rows)) == rows
            for fh in list(model.handles):
                await model.close(fh)
            assert parts.space.evictor.evictions > 0
            return model.files

    files = trio.run(run)
    assert {
        bytes(path.name, "ascii"): path.read_bytes() for path in config.source.iterdir()
    } == files


def test_forgetting_the_bottom_of_a_deep_tree_drops_all_of_it():
    def folder(number):
        return Attrs(number, 0, 0, 0, 0, stat.S_IFDIR, 2, 0, 0, 0, 0, 0)

    tree = Tree(folder(1), RelayingIndex())
    node = tree.root
    for number in range(2, 2000):
        parent, node = node, tree.create(folder(number))
        tree.add_name(parent, b"a", node)
    tree.forget(node, 0)
    assert list(tree.nodes) == [1]


def test_two_callers_that_see_a_file_settle_leave_no_entry_behind(tmp_path, monkeypatch):
    monkeypatch.setattr(changes, "SETTLE_SECONDS", 0.2)
    parts = Unmounted(tmp_path)
    (parts.config.source / "file").write_bytes(b"fresh")

    async def run():
        async with trio.open_nursery() as nursery:
            vfs = parts.vfs(nursery)
            node = await vfs.metadata.lookup(vfs.tree.root, b"file", CALLER)
            fh = (await vfs.opener.open(node, os.O_RDONLY, CALLER)).fh
            await trio.sleep(0.25)
            async with trio.open_nursery() as readers:
                for _ in range(8):
                    readers.start_soon(vfs.file.io.read, node, 0, 5)
            assert await vfs.file.io.read(node, 0, 5) == b"fresh"
            assert node.state is State.STABLE
            await trio.sleep(0.05)
            vfs.file.io.release(vfs.file.handles.get(fh))

    trio.run(run)
    assert parts.catalog.active == {}
