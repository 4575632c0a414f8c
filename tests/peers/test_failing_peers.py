"""Whatever is wrong with a peer, readers get the right bytes, and it is used once it is back."""

import contextlib
import http.server
import os
import random
import shutil
import signal
import socket
import threading
import time

import pytest
from peerkit import LARGE, SMALL, again_if_late, await_problem, owned_by, ran_late, read

from cachefs.cache.seals import seal
from cachefs.peers.hosts import DEFAULT_PORT
from rig.cluster import await_peers, start_together
from rig.jobs import together
from rig.mounts import MIB, settle, stopped, wait_until


def uses_peer(reader, peer, dataset, names):
    """Whether the reader gets some of these from the peer now."""
    await_peers(reader, [peer])
    reader.run("flush", reader.path)
    before = reader.status()["peer_bytes"]
    read(reader, dataset, names)
    return reader.status()["peer_bytes"] > before


def test_a_peer_that_starts_late_hangs_crawls_or_vanishes_is_set_aside_and_taken_back(
    cluster, dataset
):
    group = cluster(2)
    names = owned_by(group, 1, LARGE)[:1] + owned_by(group, 1, SMALL)[:8]
    reader, peer = group.node(0, dataset).start(), group.node(1, dataset)
    read(reader, dataset, names)
    await_problem(reader, peer, "cannot be reached")
    peer.start()

    @contextlib.contextmanager
    def changed(change, bad, good):
        change(1, bad)
        yield
        change(1, good)

    faults = {
        "hung daemon": stopped(peer.pid),
        "slow link": changed(group.limit_rate, 2e6, None),
        "no link": changed(group.plug, False, True),
    }
    for name, fault in faults.items():
        wait_until(lambda: uses_peer(reader, peer, dataset, names), f"its use before {name}", 90)
        reader.run("flush", reader.path)
        with fault:
            read(reader, dataset, names)
            assert peer.host in reader.problems(), name
    wait_until(lambda: uses_peer(reader, peer, dataset, names), "its use at the end", 90)


@again_if_late
def test_the_next_peer_stands_in_for_a_dead_one(cluster, slow, dataset):
    nas, group = slow(dataset), cluster(3)
    nodes, names = group.start(nas.path), owned_by(group, 2, SMALL)
    nodes[2].destroy()
    wait_until(lambda: not nodes[2].nginx_pids(), "its nginx to end")
    for node in nodes[:2]:
        read(node, dataset, names)
    assert all(node.status()["peer_bytes"] for node in nodes[:2])
    assert nas.counters().read_bytes <= 1.3 * 100_000 * len(SMALL)


def test_nginx_comes_back_after_a_kill_a_cleaner_and_a_busy_port(cluster, dataset):
    group = cluster(2, expect="nginx|cannot listen|deleted|ledger|cache disk|cached copy")
    names = owned_by(group, 1, SMALL)[:4]
    reader, peer = group.node(0, dataset).start(), group.node(1, dataset)
    with peer.network.entered(), socket.create_server((peer.host, DEFAULT_PORT)):
        peer.start()
        assert "Address already in use" in peer.status()["peer_problem"]
        read(peer, dataset, SMALL[:8])

    def kill_nginx():
        os.kill(peer.nginx_pids()[0], signal.SIGKILL)

    for harm in kill_nginx, lambda: shutil.rmtree(peer.cache, ignore_errors=True), lambda: None:
        wait_until(lambda: uses_peer(reader, peer, dataset, names), "the peer to serve")
        harm()
    assert len(peer.nginx_pids()) == 1


def test_a_damaged_or_short_copy_on_a_peer_is_fetched_from_the_source(cluster, dataset):
    group = cluster(2, expect="damaged")
    reader, peer = group.start(dataset)
    names = LARGE[:2] + owned_by(group, 1, SMALL)[:8]
    peer.run("warm", *(peer / name for name in names))
    for number, file in enumerate(sorted(peer.cache_files())):
        size = file.stat().st_size
        with open(file, "r+b") as opened:
            for offset in range(77, size, MIB):
                os.pwrite(opened.fileno(), b"damage", offset)
            opened.truncate(size // 2 + 1 if number % 2 else size)
            seal(opened.fileno())  # as when the disk spoils it, or the peer would notice by itself
    read(reader, dataset, names)
    assert "a reply from this peer was damaged" in reader.log.read_text()


@pytest.mark.parametrize(
    ("ours", "theirs", "of_the_key"),
    [("--peer-tls", "--no-peer-tls", "its key"), ("--no-peer-tls", "--peer-tls", "another key")],
)
def test_peers_with_another_key_tree_or_transport_are_told_apart(
    cluster, dataset, source, work, ours, theirs, of_the_key
):
    group = cluster(4)
    (other_key := work / "other.key").touch(0o600)
    other_key.write_text("another secret, just as long")
    shutil.copytree(dataset / "small", source / "small")
    reader, *others = nodes = [
        group.node(0, dataset, ours),
        group.node(1, dataset, ours, "--peer-key", other_key),
        group.node(2, source, ours),
        group.node(3, dataset, theirs),
    ]
    for node in nodes:
        node.start()
    for peer, problem in zip(others, (of_the_key, "another tree", "peer-tls"), strict=True):
        await_problem(reader, peer, problem)
    read(reader, dataset, SMALL[:20])
    assert [node.status()["served_bytes"] for node in others] == [0, 0, 0]


@pytest.mark.parametrize(("status", "problem"), [(404, "another version"), (200, "no proof")])
def test_another_program_on_a_peers_port_is_not_believed(cluster, dataset, status, problem):
    class Stranger(http.server.BaseHTTPRequestHandler):
        def do_POST(self):
            self.rfile.read(int(self.headers["Content-Length"]))
            self.send_response(status)
            self.send_header("X-Answer", "0123 ok")
            self.send_header("Content-Length", "0")
            self.end_headers()

    group = cluster(2)
    reader, absent = group.node(0, dataset, "--no-peer-tls"), group.node(1, dataset)
    with absent.network.entered():
        server = http.server.HTTPServer((absent.host, DEFAULT_PORT), Stranger)
    with server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        read(reader.start(), dataset, SMALL[:20])
        await_problem(reader, absent, problem)
        server.shutdown()


def test_nodes_with_different_lists_or_no_room_still_read_the_right_bytes(cluster, dataset):
    group = cluster(3)
    other = "--peers", ",".join(group.hosts[:2]), "--cache-size", "1M"
    nodes = start_together([group.node(0, dataset), group.node(1, dataset, *other)])
    for node in nodes:
        read(node, dataset, LARGE[:1] + SMALL[:40])


@again_if_late
def test_a_change_on_the_source_or_through_any_node_shows_on_all(cluster, source):
    names = [f"{kind}{number}" for kind in "sl" for number in range(6)]

    def write(root, mark):
        for name in names:
            before = (source / name).stat() if (source / name).exists() else None
            (root / name).write_bytes((mark + name).encode() * (MIB if name[0] == "l" else 1000))
            if before:
                os.utime(root / name, ns=(before.st_atime_ns, before.st_mtime_ns))
        settle(source)
        time.sleep(0.1)

    write(source, "a")
    nodes = cluster(2).start(source, "--ttl", "0.5")
    for mark, root in ("b", source), ("c", nodes[1].path), (None, None):
        before = sum(node.status()["peer_bytes"] for node in nodes)
        for node in nodes:
            read(node, source, names)
        assert sum(node.status()["peer_bytes"] for node in nodes) > before
        if mark:
            write(root, mark)


def test_a_peer_that_is_far_from_the_source_is_set_aside_though_it_fetches_much_at_once(
    cluster, slow, source
):
    group, far = cluster(2), slow(attr_timeout=600)
    names = owned_by(group, 1, [f"{number}.bin" for number in range(240)])
    for name in names:
        (source / name).write_bytes(random.Random(name).randbytes(MIB + 1))
    settle(source)
    reader, peer = start_together([group.node(0, slow().path), group.node(1, far.path)])
    peer.run("ls", peer.path)
    far.set_link(latency=0.2)
    together(*((read, reader, source, names[start::12]) for start in range(12)))
    assert ran_late([reader])
    assert reader.status()["peer_bytes"] < 0.6 * len(names) * MIB
