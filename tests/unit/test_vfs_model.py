"""Random operations on the file system with no mount, with its invariants checked at each step."""

import os
import random
import stat

import pytest
import trio

from cachefs.cache.catalog import Catalog
from cachefs.cache.context import Context
from cachefs.cache.leases import Leases
from cachefs.cache.space import Space
from cachefs.config import Config
from cachefs.fs import live
from cachefs.fs.kernel import Kernel
from cachefs.fs.nodes import Tree
from cachefs.fs.vfs import Vfs
from cachefs.model import Attrs
from cachefs.storage.source import Source
from cachefs.storage.source_tree import SourceTree
from cachefs.storage.store import Store
from rig.mounts import MIB, disk_usage

CAPACITY = 6 * MIB
SIZES = [0, 1, 5000, MIB - 1, MIB, MIB + 1, 2 * MIB + 77, 3 * MIB, 7 * MIB]


def assemble(folder):
    config = Config(folder / "source", folder / "mount", folder / "cache")
    config.source.mkdir()
    tree = SourceTree(bytes(config.source))
    catalog = Catalog(Store(config.cache_dir), Leases(), tree.same_version)

    def make_vfs(nursery):
        context = Context(Source(tree, 1000), catalog, Space(catalog, CAPACITY, 0), nursery)
        return Vfs(config, context, Kernel())

    return config, catalog, make_vfs


class Model:
    def __init__(self, vfs, rng):
        self.vfs, self.rng = vfs, rng
        self.files = {}
        self.handles = {}  # handle: (its bytes, whether it may write)
        for number, size in enumerate(SIZES):
            name = b"file%d" % number
            self.files[name] = bytearray(rng.randbytes(size))
            (vfs.config.source / name.decode()).write_bytes(self.files[name])

    async def open(self):
        name, writes = self.rng.choice(sorted(self.files)), self.rng.random() < 0.4
        node = await self.vfs.metadata.lookup(self.vfs.tree.root, name, None)
        opened = await self.vfs.opener.open(node, os.O_RDWR if writes else os.O_RDONLY, None)
        self.handles[opened.fh] = self.files[name], writes

    async def close(self, fh):
        await self.vfs.handles.flush(fh)
        self.vfs.handles.release(fh)
        del self.handles[fh]

    async def read(self, fh):
        data, size = self.handles[fh][0], self.rng.choice([1, 4096, MIB // 8, MIB + 5])
        offset = self.rng.randrange(len(data) + 10)
        assert await self.vfs.handles.read(fh, offset, size) == data[offset : offset + size]

    async def write(self, fh):
        data, writes = self.handles[fh]
        if writes:
            new = self.rng.randbytes(self.rng.choice([1, 5000, MIB]))
            offset = self.rng.choice([0, len(data), self.rng.randrange(len(data) + MIB)])
            assert await self.vfs.handles.write(fh, offset, new) == len(new)
            data.extend(bytes(max(0, offset - len(data))))
            data[offset : offset + len(new)] = new

    async def truncate(self, fh):
        data, writes = self.handles[fh]
        if writes:
            size, handle = self.rng.choice(SIZES), self.vfs.handles.get(fh)
            await self.vfs.attributes.truncate(handle.file.node, size, handle, None)
            data[:] = data[:size].ljust(size, b"\0")

    async def rename(self):
        old, new = self.rng.choice(sorted(self.files)), b"file%d" % self.rng.randrange(40)
        if old != new and (new not in self.files or len(self.files) > 5):
            root = self.vfs.tree.root
            await self.vfs.metadata.lookup(root, new, None)
            await self.vfs.names.rename((root, old), (root, new), 0, None)
            self.files[new] = self.files.pop(old)

    async def step(self):
        if not self.handles or self.rng.random() < 0.15:
            await self.rng.choice([self.open, self.open, self.open, self.rename])()
        else:
            actions = [self.read] * 6 + [self.write] * 2 + [self.truncate, self.close, self.close]
            await self.rng.choice(actions)(self.rng.choice(sorted(self.handles)))

    def pinned(self):
        """The cache file of each open handle that has one."""
        entries = {fh: self.vfs.handles.get(fh).file.content.entry for fh in self.handles}
        return {fh: entry for fh, entry in entries.items() if entry}


@pytest.mark.parametrize("seed", range(4))
def test_random_operations_keep_the_pin_and_space_invariants(tmp_path, monkeypatch, seed):
    monkeypatch.setattr(live, "SETTLE_SECONDS", 0)
    config, _, make_vfs = assemble(tmp_path)

    async def run():
        async with trio.open_nursery() as nursery:
            vfs = make_vfs(nursery)
            model = Model(vfs, random.Random(seed))
            for _ in range(600):
                before = model.pinned()
                await model.step()
                vfs.files.tick()
                vfs.context.space.check_invariants()
                assert not [fh for fh in before if fh in model.handles and before[fh].gone]
                assert disk_usage(config.cache_dir) <= 1.05 * CAPACITY
            for fh in list(model.handles):
                await model.close(fh)
            assert vfs.context.space.evictions > 0
            return model.files

    files = trio.run(run)
    assert {
        bytes(path.name, "ascii"): path.read_bytes() for path in config.source.iterdir()
    } == files


def test_forgetting_the_bottom_of_a_deep_tree_drops_all_of_it():
    def folder(number):
        return Attrs(number, 0, 0, 0, 0, stat.S_IFDIR, 2, 0, 0, 0, 0, 0)

    tree = Tree(folder(1), Leases(), lambda node: None)
    node = tree.root
    for number in range(2, 2000):
        parent, node = node, tree.create(folder(number))
        tree.add_name(parent, b"a", node)
    tree.forget(node, 0)
    assert list(tree.nodes) == [1]


def test_two_callers_that_see_a_file_settle_leave_no_entry_behind(tmp_path, monkeypatch):
    monkeypatch.setattr(live, "SETTLE_SECONDS", 0.2)
    config, catalog, make_vfs = assemble(tmp_path)
    (config.source / "file").write_bytes(b"fresh")

    async def run():
        async with trio.open_nursery() as nursery:
            vfs = make_vfs(nursery)
            node = await vfs.metadata.lookup(vfs.tree.root, b"file", None)
            fh = (await vfs.opener.open(node, os.O_RDONLY, None)).fh
            await trio.sleep(0.25)
            async with trio.open_nursery() as readers:
                for _ in range(8):
                    readers.start_soon(vfs.handles.read, fh, 0, 5)
            assert await vfs.handles.read(fh, 0, 5) == b"fresh"
            await trio.sleep(0.05)
            vfs.handles.release(fh)

    trio.run(run)
    assert catalog.active == {}
