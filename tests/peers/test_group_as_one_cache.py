"""A group reads the NAS once, and holds more than one node can."""

import os
import random

from peerkit import LARGE, ODD, SIZES, SMALL, again_if_late, read, size_of

from rig.cluster import start_together
from rig.jobs import together
from rig.mounts import MIB, disk_usage, settle


@again_if_late
def test_four_nodes_that_read_the_same_cold_data_fetch_it_once(cluster, slow, dataset):
    # One client would read a page again if another node's open dropped it.
    group, clients = cluster(4), [slow(dataset, latency=0.001) for _ in range(4)]
    nodes = start_together([group.node(n, nas.path) for n, nas in enumerate(clients)])
    for names in LARGE + ODD, SMALL:
        for nas in clients:
            nas.reset()
        together(*((read, node, dataset, names) for node in nodes))
        copies = sum(nas.counters().read_bytes for nas in clients) / size_of(names)
        assert copies <= 1.1
    states = [node.status() for node in nodes]
    received = sum(state["peer_bytes"] for state in states)
    assert size_of(SIZES) < received <= sum(state["served_bytes"] for state in states)


@again_if_late
def test_warm_share_warms_the_group_and_a_node_that_leaves_costs_its_share(cluster, slow, dataset):
    nas, total = slow(dataset), size_of(SIZES)
    nodes = cluster(3).start(nas.path, "--cache-size", "1G")
    reports = [node.report("warm", "--share", node.path) for node in nodes]
    assert all(0 < report["cached_bytes"] == report["total_bytes"] for report in reports)
    assert sum(report["total_bytes"] for report in reports) == total
    assert nas.counters().read_bytes == total
    assert [node.status()["peer_bytes"] for node in nodes] == [0, 0, 0]

    for node in nodes:
        node.stop()
        node.flags += ("--peers", f"{nodes[1].host},{nodes[0].host}")
    nas.reset()
    for node in start_together(nodes[:2]):
        read(node, dataset, SIZES)
    assert nas.counters().read_bytes == reports[2]["total_bytes"]
    assert nodes[0].report("warm", "--share", nodes[0].path)["shortfall_bytes"] == 0


@again_if_late
def test_data_larger_than_a_cache_stays_in_the_group_within_limits_and_pins(cluster, slow, dataset):
    names = LARGE + SMALL
    nas, limit = slow(dataset), int(size_of(names) / 1.7)
    nodes = cluster(4).start(nas.path, "--cache-size", limit)
    nodes[0].run("pin", nodes[0] / ODD[1], nodes[0] / ODD[3])
    for epoch in range(4):
        nas.reset()
        order = random.Random(epoch).sample(names, len(names))
        together(*((read, node, dataset, order[n::4]) for n, node in enumerate(nodes)))
        assert epoch < 2 or nas.counters().read_bytes <= 0.1 * size_of(names)
        for node in nodes:  # a walk can count a file and also the one that then took its room
            assert any(disk_usage(node.cache) <= limit for _ in range(5)), disk_usage(node.cache)
    pinned = [entry for entry in nodes[0].report("ls", nodes[0] / "odd") if entry["pinned_by"]]
    assert sum(entry["cached_bytes"] for entry in pinned) == SIZES[ODD[1]] + SIZES[ODD[3]]


@again_if_late
def test_one_open_file_larger_than_a_cache_spreads_over_the_group(cluster, slow, source):
    data = random.Random(1).randbytes(64 * MIB)
    (source / "data.mdb").write_bytes(data)
    settle(source)
    nas = slow()
    nodes = cluster(3).start(nas.path, "--cache-size", "44M")

    def epoch(fd, seed):
        os.posix_fadvise(fd, 0, 0, os.POSIX_FADV_DONTNEED)
        for index in random.Random(seed).sample(range(64), 64):
            start = index * MIB + random.Random(seed + index).randrange(MIB // 2)
            assert os.pread(fd, 50_000, start) == data[start : start + 50_000]

    files = [os.open(node / "data.mdb", os.O_RDONLY) for node in nodes]
    try:
        for seed in 100, 200:
            nas.reset()
            together(*((epoch, fd, seed + n) for n, fd in enumerate(files)))
    finally:
        for fd in files:
            os.close(fd)
    assert nas.counters().read_bytes == 0
