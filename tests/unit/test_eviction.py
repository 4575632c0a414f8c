"""The eviction policy on traces, in virtual time, with the real ledger and real reservations."""

import random

import pytest

from rig.mounts import MIB
from rig.simulator import Group, Simulator

CAPACITY = 200 * MIB
HOUR = 3600


@pytest.fixture
def cache(tmp_path):
    simulator = Simulator(tmp_path, CAPACITY)
    yield simulator
    simulator.close()


def dataset(name, total, mixed=False):
    rng, files = random.Random(name), []
    while total > 0:
        size = min(total, int(MIB * 2 ** rng.uniform(-4, 3)) if mixed else 2 * MIB)
        files.append((f"/{name}/{len(files)}", size))
        total -= size
    return files


def shuffled(files, seed):
    return random.Random(seed).sample(files, len(files))


@pytest.mark.parametrize("mixed", [False, True], ids=["equal", "mixed"])
@pytest.mark.parametrize("order", [lambda files, _: files, shuffled], ids=["in_order", "shuffled"])
def test_data_twice_the_cache_hits_42_percent_from_the_third_epoch(cache, order, mixed):
    files = dataset("train", 2 * CAPACITY, mixed)
    rates = [cache.epoch(order(files, epoch)) for epoch in range(10)]
    assert min(rates[2:]) >= 0.42, rates


@pytest.mark.parametrize("pace", [0.001, 10], ids=["short", "long"])
@pytest.mark.parametrize("order", [lambda files, _: files, shuffled], ids=["in_order", "shuffled"])
@pytest.mark.parametrize("times", [2, 3, 5])
@pytest.mark.parametrize("cached", [1.5, 3, 12])
def test_hits_reach_nine_tenths_of_the_cached_share_by_the_third_epoch(
    cache, cached, times, order, pace
):
    limit, cache.pace = 48 * MIB, pace
    cache.space.quota.allow(limit, limit, 0)
    files = [(f"/{number}", int(limit / cached)) for number in range(int(times * cached))]
    rates = [cache.epoch(order(files, epoch)) for epoch in range(5)]
    assert min(rates[2:]) >= 0.9 * cached / len(files), rates


@pytest.mark.parametrize("pace", [0.001, 10], ids=["short", "long"])
def test_new_shards_take_over_and_outlast_one_pass_over_others(cache, pace):
    cache.pace = pace
    old, new, scan = ([(f"/{name}/{n}", 60 * MIB) for n in range(3)] for name in "abc")
    rates = [cache.epoch(shuffled(files, n)) for n, files in enumerate([old] * 3 + [new] * 4)]
    assert rates[-1] == 1, rates
    cache.epoch(scan)
    assert cache.epoch(new) >= 0.75
    assert cache.epoch(new) == 1


def test_two_jobs_at_once_share_a_stable_resident_set(cache):
    one, other = dataset("one", CAPACITY, mixed=True), dataset("other", CAPACITY)
    rates = [cache.epoch(shuffled(one + other, epoch)) for epoch in range(8)]
    assert min(rates[2:]) >= 0.42, rates


def test_epochs_that_last_hours_do_not_look_idle(cache):
    files, rates = dataset("train", 2 * CAPACITY), []
    for _ in range(6):
        hits = 0
        for file in files:
            cache.now += 5 * HOUR / len(files)
            hits += cache.read(*file)
        rates.append(hits / (2 * CAPACITY))
    assert min(rates[2:]) >= 0.42, rates


@pytest.mark.parametrize("mixed", [False, True], ids=["equal", "mixed"])
def test_a_new_dataset_that_fits_is_cached_by_its_fourth_pass(cache, mixed):
    for _ in range(3):
        cache.epoch(dataset("old", CAPACITY))
    new = dataset("new", int(0.9 * CAPACITY), mixed)
    rates = [cache.epoch(shuffled(new, epoch)) for epoch in range(4)]
    assert rates[1] < 0.5
    assert rates[3] >= 0.9, rates


def test_a_new_dataset_replaces_yesterdays_data_in_one_pass(cache):
    for _ in range(3):
        cache.epoch(dataset("old", CAPACITY))
    cache.now += 24 * HOUR
    new = dataset("new", int(0.9 * CAPACITY), mixed=True)
    assert [cache.epoch(shuffled(new, epoch)) for epoch in range(2)] == [0, 1]


@pytest.mark.parametrize("passes", [1, 3])
def test_one_pass_over_other_files_leaves_the_working_set(cache, passes):
    working = dataset("train", int(0.9 * CAPACITY))
    for _ in range(passes):
        cache.epoch(working)
    cache.epoch(dataset("scan", 3 * CAPACITY, mixed=True))
    assert cache.epoch(working) >= 0.95


def test_a_working_set_returns_after_one_huge_file_took_its_room(cache):
    working = dataset("train", int(0.9 * CAPACITY))
    for _ in range(2):
        cache.epoch(working)
    cache.read("/huge", int(0.9 * CAPACITY))
    rates = [cache.epoch(working) for _ in range(2)]
    assert rates[0] < 0.5
    assert rates[1] == 1


def test_a_small_file_does_not_cost_a_huge_one_its_place(cache):
    cache.read("/huge", CAPACITY)
    cache.read("/small", MIB)
    assert cache.read("/huge", CAPACITY) >= 0.9 * CAPACITY


@pytest.mark.parametrize(
    ("nodes", "size"),
    [(4, MIB), (4, 20 * MIB), (64, 3 * MIB)],
    ids=["small", "striped", "64_nodes"],
)
def test_a_group_holds_data_that_is_far_larger_than_one_cache(tmp_path, nodes, size):
    capacity = CAPACITY if nodes == 4 else CAPACITY // 3
    files = [(f"/{number}", size) for number in range(int(0.625 * nodes * capacity / size))]
    with Group(tmp_path, nodes, capacity) as group:
        from_nas = [group.epoch(files, seed) for seed in range(4)]
        for node in group.nodes:
            node.space.check_invariants()
    assert from_nas[0] == 1
    assert max(from_nas[2:]) <= 0.02, from_nas


def test_a_group_keeps_what_it_owns_though_replicas_hide_its_uses(tmp_path):
    files = [(f"/{number}", MIB) for number in range(60)]
    with Group(tmp_path, 4, 30 * MIB) as group:
        from_nas = [group.epoch(files, seed) for seed in range(20)]
    assert from_nas[1:] == [0] * 19


def test_replicas_take_the_room_of_owned_files_that_have_fallen_out_of_use(tmp_path):
    old, new = (
        [(f"/{name}{number}", MIB) for number in range(count)]
        for name, count in (("old", 56), ("new", 20))
    )
    with Group(tmp_path, 2, 30 * MIB) as group:
        for seed in range(3):
            group.epoch(old, seed)
        for seed in range(24):
            group.epoch(new, seed)
        served = sum(group.served)
        assert group.epoch(new, 24) == 0
        assert sum(group.served) == served
