"""Nobody reads through a peer what they could not read on the source."""

import contextlib
import os
import socket
import ssl
import subprocess
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from peerkit import LARGE, SMALL, owned_by, proof_of, question, read, request, want_of

from admin.adminkit import ALICE, CAROL, NOBODY
from cachefs.cli import mount_options
from cachefs.cli.mount import mount
from cachefs.config import Config
from cachefs.peers.hosts import DEFAULT_PORT
from cachefs.peers.outbound import tree_id
from cachefs.peers.wire import http_range
from cachefs.source.source import Source
from rig.cluster import await_peers, start_together
from rig.jobs import apart, outcome
from rig.mounts import MIB, settle
from rig.plain_user import become


def tree_of(folder):
    return apart(lambda: tree_id(Source(Config(folder, folder, folder), 1024)))


def test_a_node_answers_only_proven_questions_about_its_source(cluster, source, work):
    (source / "file").write_bytes(data := os.urandom(3 * MIB))
    (source / "small").write_bytes(b"inside")
    (work / "outside").write_bytes(b"outside")
    (source / "link").symlink_to(work / "outside")
    (source / "up").symlink_to("..")
    settle(work)
    group = cluster(1)
    node, tree = group.start(source)[0], tree_of(source)

    def proven(*wants, headers=None, tree=tree, **options):
        body = question(tree, *wants, **options)
        return request(group, body, proof_of(group, body) | (headers or {}))

    chunk, small = want_of(source, "file", MIB, MIB), want_of(source, "small")
    assert proven(small, only_stored=True) == (200, "ok", b"")
    assert node.status()["source_bytes"] == 0
    node.run("warm", node.path)
    assert proven(small, only_stored=True) == (200, "ok", b"inside")
    right = data[MIB : 2 * MIB]
    assert proven(chunk, headers={"Range": http_range([chunk])}) == (206, "ok", right)
    assert proven(small) == (200, "ok", b"inside")
    for headers in {}, {"Range": "bytes=0-"}, {"Range": http_range([chunk]), "If-Range": '"x"'}:
        assert proven(chunk, headers=headers) == (200, "ok", right)

    body = question(tree, small)
    for headers in {}, {"X-Proof": "0" * 64}, proof_of(group, question(tree, chunk)):
        assert request(group, body, headers) == (403, "-", b"")
    assert proven(small, age=1000) == (200, "expired", b"")
    assert proven(small, tree="other") == (200, "tree", b"")
    for field in "ino", "mtime", "ctime":
        assert proven(small._replace(**{field: getattr(small, field) + 1})) == (200, "ok", b"")

    outside = want_of(work, "outside")
    for path in b"link", b"up/outside":
        assert proven(outside._replace(path=path)) == (200, "ok", b"")
    for path in b"../outside", bytes(work / "outside"), b"", b"small\0":
        assert proven(outside._replace(path=path)) == (422, "-", b"")
    assert proven(chunk._replace(length=2 * MIB)) == (422, "-", b"")
    stored = next(node.cache_files())
    for url in f"/files/{stored.parent.name}/{stored.name}", "/nginx.conf", "/alone":
        assert request(group, None, {}, url, "GET")[0] == 404


def test_one_question_gets_a_run_of_chunks_within_a_stripe(cluster, source):
    with open(source / "file", "wb") as file:
        file.write(os.urandom(5 * MIB))
        file.seek(6 * MIB)  # the cache file has no bytes for a hole either
        file.write(os.urandom(MIB + 5))
    data = (source / "file").read_bytes()
    settle(source)
    group = cluster(1)
    group.start(source)
    tree = tree_of(source)
    chunks = [want_of(source, "file", n * MIB, min(MIB, len(data) - n * MIB)) for n in range(8)]

    def ask(run, named=None):
        body = question(tree, *run)
        headers = proof_of(group, body) | {"Range": http_range(named or run)}
        while (reply := request(group, body, headers))[1] == "pending":
            pass
        return reply

    assert ask(chunks[:4]) == (206, "ok", data[: 4 * MIB])
    assert ask(chunks[1:3], named=chunks[:4]) == (200, "ok", data[MIB : 3 * MIB])
    assert ask(chunks[4:])[1:] == ("ok", data[4 * MIB :])
    other = chunks[1]._replace(path=b"other")
    for run in chunks[3:5], chunks[:3:2], chunks[1::-1], [chunks[0], other]:
        assert ask(run) == (422, "-", b"")


def test_a_stream_asks_once_for_most_stripes(cluster, source):
    (source / "file").write_bytes(os.urandom(96 * MIB))
    settle(source)
    group = cluster(2)
    reader, peer = group.start(source, "--no-peer-tls")  # so that its questions can be counted
    peer.run("warm", peer.path)
    before = reader.status()["peer_bytes"]
    with recording(group.networks[1], only=b'[["file",') as questions:
        read(reader, source, ["file"])
    assert 0 < len(questions) < (reader.status()["peer_bytes"] - before) / MIB * 0.6


@contextlib.contextmanager
def recording(network, only=b""):
    """All that crosses a node's cable."""
    packets, is_over = [], threading.Event()
    with network.entered():
        tap = socket.socket(socket.AF_PACKET, socket.SOCK_RAW, socket.htons(3))
        tap.bind(("eth0", 0))
    tap.settimeout(0.2)

    def listen():
        while True:
            try:
                if only in (packet := tap.recv(1 << 17)):
                    packets.append(packet)
            except TimeoutError:
                if is_over.is_set():
                    return

    (thread := threading.Thread(target=listen)).start()
    with tap:
        try:
            yield packets
        finally:
            is_over.set()
            thread.join()


@pytest.mark.parametrize("tls", [False, True], ids=["no-peer-tls", "default"])
def test_the_key_never_crosses_the_wire_and_by_default_no_name_or_byte(cluster, dataset, tls):
    group = cluster(2)
    names, secret = owned_by(group, 1, SMALL)[:4], group.key.read_bytes()
    with recording(group.networks[0]) as packets:
        reader, peer = group.start(dataset, *["--no-peer-tls"] * (not tls))
        read(reader, dataset, names + LARGE[:2])
        before = reader.status()["peer_bytes"]
        for node in reader, peer:  # each keeps its transport
            node.restart()
        for node, other in (reader, peer), (peer, reader):
            await_peers(node, [other])
        reader.run("flush", reader.path)
        read(reader, dataset, names)
    assert before > 0
    wire = b"".join(packets)
    assert (b"POST /cachefs" in wire) != tls
    assert any(name.encode() in wire for name in names) != tls
    assert any((dataset / name).read_bytes()[:32] in wire for name in names) != tls
    shown = [Path(f"/proc/{pid}/cmdline").read_bytes() for pid in (peer.pid, *peer.nginx_pids())]
    config = (peer.cache / "cachefs-store/peers/nginx.conf").read_bytes()
    assert not any(secret in text for text in (wire, config, *shown))
    if tls:
        stranger = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
        stranger.check_hostname, stranger.verify_mode = False, ssl.CERT_NONE
        with reader.network.entered():
            link = stranger.wrap_socket(socket.create_connection((peer.host, DEFAULT_PORT), 30))
        with link:
            link.sendall(b"POST /cachefs/3 HTTP/1.0\r\nContent-Length: 0\r\n\r\n")
            assert b" 400 " in link.recv(100)


@pytest.mark.parametrize(
    ("flags", "variables", "tls"),
    [
        (["-o", "no_peer_tls"], {}, False),
        ([], {"CACHEFS_NO_PEER_TLS": "1"}, False),
        ([], {"CACHEFS_NO_PEER_TLS": "0"}, True),
        ([], {"CACHEFS_PEER_TLS": "0"}, False),
        ([], {"CACHEFS_PEER_TLS": ""}, True),
        (["--peer-tls"], {"CACHEFS_NO_PEER_TLS": "1"}, True),
        (["--no-peer-tls"], {"CACHEFS_PEER_TLS": "1"}, False),
    ],
)
def test_a_variable_or_fstab_turns_tls_off_and_the_command_line_wins(
    monkeypatch, flags, variables, tls
):
    monkeypatch.setattr(os, "environ", os.environ | variables)
    context = mount.make_context("mount", mount_options.expand(["source", "point", *flags]))
    assert context.params["peer_tls"] is tls


def test_on_shared_mounts_of_a_root_squashed_source_each_user_keeps_their_rights(
    cluster, slow, source
):
    sizes = {f"small{number}": 5000 for number in range(40)} | {"a": 9 * MIB, "b": 9 * MIB}
    for name, size in sizes.items():
        (source / name).write_bytes(os.urandom(size))
        os.chown(source / name, ALICE.uid, ALICE.gid)
        (source / name).chmod(0o600)
    for number in range(20):
        (source / f"public{number}").write_bytes(b"for all")
    settle(source)
    nas = slow(squash_root=True)
    nodes = cluster(2).start(nas.path, "--shared")

    def read_as(user, node, names):
        become(user.uid)
        return [outcome((node / name).read_bytes) for name in names]

    data = [(source / name).read_bytes() for name in sizes]
    assert apart(read_as, ALICE, nodes[0], sizes) == data
    assert nodes[0].status()["peer_bytes"] > 0
    # These start a prefetch of their siblings, with Carol's rights.
    public = [f"public{number}" for number in range(20)]
    before = nodes[1].status()["peer_bytes"]
    assert apart(read_as, CAROL, nodes[1], [*public, *sizes]) == [b"for all"] * 20 + ["EACCES"] * 42
    assert nodes[1].status()["peer_bytes"] - before < 5000
    assert apart(read_as, ALICE, nodes[1], sizes) == data


def test_a_shared_node_asks_the_source_before_it_acts_for_a_peers_user(cluster, slow, source):
    names = [f"large{number}" for number in range(12)]
    for name, size in (dict.fromkeys(names, MIB + 1) | {"small": 5000}).items():
        (source / name).write_bytes(os.urandom(size))
        os.chown(source / name, ALICE.uid, ALICE.gid)
        (source / name).chmod(0o600)
    (source / "link").symlink_to("small")
    settle(source)
    nas, group = slow(squash_root=True), cluster(1)
    node, tree = group.start(nas.path, "--shared")[0], tree_of(nas.path)

    def ask(user, want):
        body = question(tree, want, uid=user.uid)
        while (reply := request(group, body, proof_of(group, body)))[1] == "pending":
            pass
        return reply[2]

    def read_as_alice(name):
        become(ALICE.uid)
        return outcome((node / name).read_bytes) == (source / name).read_bytes()

    # With Kerberos, a user may read on one node and not on another. That is not Alice's loss.
    def pester(want, is_over):
        while not is_over.is_set():
            ask(CAROL, want)

    for name in names:
        with ThreadPoolExecutor(4) as threads:
            is_over = threading.Event()
            for _ in range(4):
                threads.submit(pester, want_of(nas.path, name, MIB, 1), is_over)
            command = ["cmp", node / name, source / name]
            done = subprocess.run(command, capture_output=True, **ALICE.options)
            is_over.set()
        assert (done.returncode, done.stderr) == (0, b"")

    # With no inode number, a file of Carol's own can have had the name and the stamps.
    assert apart(read_as_alice, "small")
    small = want_of(nas.path, "small")._replace(ino=0)
    large = want_of(nas.path, names[0], 0, MIB)._replace(ino=0)
    for want in small, small._replace(path=b"link"), large:
        assert len(ask(ALICE, want)) == want.length
        assert ask(CAROL, want) == b""


@pytest.mark.parametrize("shared", [["--shared"], []])
def test_roots_mount_refuses_a_key_that_a_user_holds(cluster, dataset, shared):
    group = cluster(1)
    os.chown(group.key, CAROL.uid, CAROL.gid)
    node = group.node(0, dataset)
    flags = *shared, "--peers", node.host, "--peer-key", group.key, "--cache-dir", node.cache
    done = node.run("mount", dataset, node.path, *flags, "--log-file", node.log, check=False)
    assert done.returncode and "must belong to root" in done.stderr


def test_plain_users_make_one_key_together_and_paths_stay_text(
    cluster, dataset, work, as_user, fuse_device
):
    fuse_device(0o666)
    (home := work / ('a "home"; $host {#\\ ' + "long" * 30)).mkdir()
    os.chown(home, NOBODY.uid, NOBODY.gid)
    group = cluster(3)
    group.folder, options = home, as_user(NOBODY, HOME=str(home))
    peers = "--peers", "192.0.2.[1-3]:7400"
    nodes = [group.node(n, dataset, *peers, peers=False, **options) for n in range(3)]
    for node in nodes:
        node.path.mkdir()
        os.chown(node.path, NOBODY.uid, NOBODY.gid)
    start_together(nodes)
    assert os.listdir(home / ".config/cachefs") == ["peer.key"]
    assert (home / ".config/cachefs/peer.key").stat().st_mode & 0o777 == 0o600
    assert Path(f"/proc/{nodes[0].nginx_pids()[0]}").stat().st_uid == NOBODY.uid

    def read_all():
        become(NOBODY.uid)
        read(nodes[0], dataset, LARGE[:2] + SMALL[:10])

    apart(read_all)
    assert nodes[0].status()["peer_bytes"] > MIB
