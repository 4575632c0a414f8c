"""Epochs over shards that are a large part of the cache, with no pause between them."""

import os
import random

import pytest

from reading.probes import check_limit, forget, noise, opened, read_all
from reading.sites import Site
from rig.mounts import MIB, settle

SHARD, LIMIT = 6 * MIB, 18 * MIB
NAMES = [str(number) for number in range(9)]


@pytest.fixture(scope="module")
def shards(stock):
    root = stock.folder()
    for name in NAMES:
        (root / name).write_bytes(noise(name, SHARD))
    settle(root)
    return root


@pytest.fixture
def at(mount, slow, shards):
    nas = slow(shards)
    mounted = mount("--cache-size", LIMIT, source=nas.path)
    return Site(shards, mounted.path, mounted, nas)


def hit_bytes(at, names):
    at.fetched()
    at.warm(*names)
    return len(names) * SHARD - at.fetched()


@pytest.mark.parametrize("order", ["in order", "shuffled"])
def test_a_few_large_shards_hit_nine_tenths_of_the_cached_share(at, order):
    rng, names, hits = random.Random(1), NAMES[:6], []
    for _ in range(4):
        hits.append(hit_bytes(at, names if order == "in order" else rng.sample(names, 6)))
        check_limit(at.mount, LIMIT)
    assert min(hits[2:]) >= 0.9 * LIMIT, hits


def test_a_streamed_shard_gets_room_when_its_reader_goes_back(at):
    at.warm(*NAMES, *NAMES)
    with opened(at.seen / NAMES[5]) as fd:
        for _ in range(3):
            at.fetched()
            forget(fd)
            assert read_all(fd) == noise(NAMES[5], SHARD)
        assert at.fetched() == 0


@pytest.mark.parametrize("earlier_passes", [0, 1])
def test_a_reader_that_reopens_a_file_for_each_record_is_one_use(at, earlier_passes):
    at.warm(*NAMES[2:] * earlier_passes)
    at.mount.run("flush", at.mount.path)
    at.warm(*NAMES[:2])
    at.fetched()
    for name in NAMES[2:]:
        data = noise(name, SHARD)
        for offset in range(0, SHARD, MIB // 2):
            with opened(at.seen / name) as fd:
                assert os.pread(fd, 4096, offset) == data[offset : offset + 4096]
    assert at.fetched() <= len(NAMES[2:]) * (SHARD + earlier_passes * MIB)
    assert hit_bytes(at, NAMES[:2]) >= 1.5 * SHARD
