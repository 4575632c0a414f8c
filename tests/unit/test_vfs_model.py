"""Random operations on the file system with no mount, with its invariants checked at each step."""

import dataclasses
import os
import random
import stat

import pytest
import trio

from cachefs.cache.cache import Cache
from cachefs.config import Config
from cachefs.file import revalidator
from cachefs.file.invariants import Invariants
from cachefs.inodes.states import State
from cachefs.journal import FdStore, Journal
from cachefs.model import Attrs, Caller
from cachefs.native.index import RelayingIndex
from cachefs.recovery.checkpoint import Checkpoint
from cachefs.source.source import Source
from cachefs.units import Size
from cachefs.vfs.vfs import Vfs
from rig.mounts import MIB, disk_usage

CAPACITY = 6 * MIB
SIZES = [0, 1, 5000, MIB - 1, MIB, MIB + 1, 2 * MIB + 77, 3 * MIB, 7 * MIB]


CALLER = Caller()


class NoKernel:
    maps_direct_files = expires_folders = False

    def expire_attrs(self, node):
        pass

    def drop_idle_pages(self, node):
        pass

    async def drop_pages(self, node, offset=0, length=0):
        pass

    async def extend(self, node, size):
        pass

    async def expire_names(self, names):
        pass


def look_up(vfs, name):
    return vfs.namespace.lookups.lookup(vfs.inodes.table.root, name, CALLER)


class Unmounted:
    def __init__(self, folder, ttl=5.0):
        config = Config(folder / "source", folder / "mount", folder / "cache", ttl=ttl)
        self.config = dataclasses.replace(
            config, cache_size=Size(CAPACITY), min_free=Size(0), fast_path=False
        )
        self.config.source.mkdir()
        self.source = Source(self.config, 1000)
        self.cache = cache = Cache(self.config, self.source, RelayingIndex(), Journal(), FdStore())
        self.records, self.catalog, self.space = cache.records, cache.catalog, cache.space

    def vfs(self, nursery):
        below, log = (self.source, self.cache, NoKernel()), Checkpoint(Journal())
        return Vfs(self.config, *below, None, log, nursery.start_soon)


class Model:
    def __init__(self, vfs, source, rng):
        self.vfs, self.source, self.rng = vfs, source, rng
        self.io, self.table = vfs.io, vfs.files.handles
        self.files = {}
        self.handles = {}  # handle: (its bytes, whether it may write)
        for number, size in enumerate(SIZES):
            name = b"file%d" % number
            self.files[name] = bytearray(rng.randbytes(size))
            (source / name.decode()).write_bytes(self.files[name])

    def file(self, fh):
        return self.table.get(fh).file

    async def open(self):
        name, writes = self.rng.choice(sorted(self.files)), self.rng.random() < 0.4
        node = await look_up(self.vfs, name)
        opened = await self.vfs.opener.open(node, os.O_RDWR if writes else os.O_RDONLY, CALLER)
        self.handles[opened.fh] = self.files[name], writes

    async def close(self, fh):
        await self.io.flush(self.table.get(fh))
        await self.io.release(self.table.get(fh))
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
            await self.table.get(fh).truncate(size)
            data[:] = data[:size].ljust(size, b"\0")

    async def rename(self):
        old, new = self.rng.choice(sorted(self.files)), b"file%d" % self.rng.randrange(40)
        if old != new and (new not in self.files or len(self.files) > 5):
            root = self.vfs.inodes.table.root
            await look_up(self.vfs, new)
            await self.vfs.namespace.mutations.rename((root, old), (root, new), 0, CALLER)
            self.files[new] = self.files.pop(old)

    async def chmod_elsewhere(self):
        name = self.rng.choice(sorted(self.files))
        path = self.source / name.decode()
        path.chmod(path.stat().st_mode ^ 0o001)
        await look_up(self.vfs, name)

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
    monkeypatch.setattr(revalidator, "SETTLE_SECONDS", 0)
    parts = Unmounted(tmp_path, ttl=0)
    config = parts.config

    async def run():
        async with trio.open_nursery() as nursery:
            vfs = parts.vfs(nursery)
            model = Model(vfs, config.source, random.Random(seed))
            invariants = Invariants(vfs.files)
            for _ in range(600):
                before = model.pinned()
                await model.step()
                vfs.files.closer.tick()
                invariants.check()
                parts.space.check_invariants()
                assert not [fh for fh in before if fh in model.handles and before[fh].gone]
                assert disk_usage(config.cache_dir) <= 1.05 * CAPACITY
            for fh in list(model.handles):
                await model.close(fh)
            assert parts.space.evictor.evictions > 0
            return model.files

    files = trio.run(run)
    assert {
        bytes(path.name, "ascii"): path.read_bytes() for path in config.source.iterdir()
    } == files


def test_forgetting_the_bottom_of_a_deep_tree_drops_all_of_it(tmp_path):
    def folder(number):
        return Attrs(number, 0, 0, 0, 0, stat.S_IFDIR, 2, 0, 0, 0, 0, 0)

    async def run():
        async with trio.open_nursery() as nursery:
            table = Unmounted(tmp_path).vfs(nursery).inodes.table
            node = table.root
            for number in range(2, 2000):
                parent, node = node, table.create(folder(number))
                table.add_name(parent, b"a", node)
            table.forget(node, 0)
            assert list(table.nodes) == [1]

    trio.run(run)


def test_two_callers_that_see_a_file_settle_leave_no_entry_behind(tmp_path, monkeypatch):
    monkeypatch.setattr(revalidator, "SETTLE_SECONDS", 0.2)
    parts = Unmounted(tmp_path)
    (parts.config.source / "file").write_bytes(b"fresh")

    async def run():
        async with trio.open_nursery() as nursery:
            vfs = parts.vfs(nursery)
            node = await look_up(vfs, b"file")
            fh = (await vfs.opener.open(node, os.O_RDONLY, CALLER)).fh
            await trio.sleep(0.25)
            async with trio.open_nursery() as readers:
                for _ in range(8):
                    readers.start_soon(vfs.io.read, node, 0, 5)
            assert await vfs.io.read(node, 0, 5) == b"fresh"
            assert node.state is State.STABLE
            await trio.sleep(0.05)
            vfs.files.handles.release(vfs.files.handles.get(fh))

    trio.run(run)
    assert parts.catalog.active == {}
