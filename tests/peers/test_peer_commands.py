"""The flags' errors, and the group in status, top, doctor, the metrics and a job's summary."""

import json
import os
import re
import shutil
import signal
import socket
import struct
import subprocess
import sys
import urllib.request

from peerkit import SMALL, await_problem, owned_by, read

from admin.adminkit import NOBODY
from cachefs.peers.hosts import DEFAULT_PORT
from cachefs.peers.program import find_nginx
from rig.cluster import await_peers, start_together
from rig.mounts import wait_until


def test_bad_flags_are_refused_with_their_cause(cluster, dataset, work, attach, monkeypatch):
    group = cluster(1)
    node = group.node(0, dataset)

    def refusal(*flags):
        places = "--cache-dir", node.cache, "--log-file", node.log
        env = {name: value for name, value in os.environ.items() if "SLURM" not in name}
        done = node.run("mount", dataset, node.path, *places, *flags, check=False, env=env)
        assert done.returncode
        return done.stderr

    (short := work / "short").touch(0o600)
    (readable := work / "readable").write_text("x" * 32)
    readable.chmod(0o640)
    assert "needs --peers" in refusal("--peer-key", group.key)
    assert "not a host name" in refusal("--peers", "192.0.2.1;")
    assert "SLURM_JOB_NODELIST" in refusal("--peers", "slurm")
    assert "not in the list" in refusal("--peers", "192.0.2.[7-8]")
    assert "16 to 4096 bytes" in refusal("--peers", node.host, "--peer-key", short)
    assert "chmod 600" in refusal("-o", f"peers={node.host},peer_key={readable},peer_tls")
    (node.path / "bin").mkdir(parents=True)
    shutil.copy(find_nginx(), node.path / "bin")
    with monkeypatch.context() as patch:
        patch.setenv("PATH", f"{node.path}/bin", prepend=":")
        assert "nginx is inside the mount" in refusal("--peers", node.host, "--peer-key", group.key)
    (hidden := work / "hidden").touch(0o600)
    while nginx := find_nginx():
        attach("--bind", hidden, nginx)
    assert "apt install nginx" in refusal("--peers", node.host)

    alone = group.node(0, dataset, peers=False).start()
    assert [alone.status()[key] for key in ("peer_bytes", "served_bytes", "peers")] == [0, 0, []]
    assert alone.network.run("ss", "-Hltun", capture_output=True).stdout == ""


def test_the_group_shows_in_every_report(cluster, dataset):
    group = cluster(3)
    reader, peer = start_together(
        [group.node(0, dataset, "--metrics", "127.0.0.1:9101"), group.node(1, dataset)]
    )
    read(reader, dataset, owned_by(group, 1, SMALL)[:10])
    await_problem(reader, group.node(2, dataset), "cannot be reached")
    status = reader.status()
    assert 0 < status["peer_bytes"] <= peer.status()["served_bytes"]
    assert [each["self"] for each in status["peers"]] == [True, False, False]
    for command in ("status", reader.path), ("top", reader.path, "--once"), ("doctor", dataset):
        shown = " ".join(reader.run(*command, check=False).stdout.split())
        assert " of 3 up" in shown and "192.0.2.3:7377" in shown, command
    direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    with reader.network.entered(), direct.open("http://127.0.0.1:9101/metrics") as reply:
        lines = reply.read().decode().splitlines()
    values = {line.rpartition(" ")[0]: line.rpartition(" ")[2] for line in lines}
    label = f'mountpoint="{reader.path}"'
    assert float(values[f"cachefs_peer_bytes_total{{{label}}}"]) == status["peer_bytes"]
    assert float(values[f'cachefs_peer_up{{{label},peer="192.0.2.3:7377"}}']) == 0
    assert float(values[f'cachefs_peer_up{{{label},peer="192.0.2.1:7377"}}']) == 1


def test_a_job_with_two_sources_joins_a_group_for_each(cluster, dataset, work):
    group = cluster(2)
    peer = group.node(1, dataset / "small", "--peers", "192.0.2.[1-2]:7378").start()
    flags = "--peers", "192.0.2.[1-2]", "--peer-key", group.key, "--summary", work / "summary"
    flags += "--cache-dir", work / "job-cache", "--log-file", work / "job-log"
    script = f"cat {dataset}/small/* | wc -c"
    job = "run", dataset / "small", dataset / "large", *flags, "--", "sh", "-c", script
    done = group.node(0, dataset).run(*job)
    assert int(done.stdout) == 100_000 * len(SMALL)
    assert "peers: received" in done.stderr
    summary = json.loads((work / "summary").read_text())
    assert 0 < summary["peer_bytes"] <= peer.status()["served_bytes"]
    assert len(summary["peers"]) == 4


def test_a_plain_users_job_gets_files_from_a_peer_and_is_then_lent_them(
    cluster, dataset, work, as_user, fuse_device
):
    fuse_device(0o666)
    group, options = cluster(2), as_user(NOBODY)
    peer, node = (group.node(number, dataset / "small", **options) for number in (1, 0))
    peer.path.mkdir()
    for path in work, peer.path, group.key:
        os.chown(path, NOBODY.uid, NOBODY.gid)
    peer.start()
    flags = *node.flags, "--cache-dir", node.cache, "--log-file", node.log
    job = "run", dataset / "small", *flags, "--summary", work / "summary", "--"
    files, summaries = sorted((dataset / "small").iterdir()), []
    truth = subprocess.check_output(["md5sum", *files], text=True)
    for _ in "cold", "warm":
        assert node.run(*job, "md5sum", *files).stdout == truth
        summaries.append(json.loads((work / "summary").read_text()))
    cold, warm = summaries
    assert cold["peer_bytes"] > 0 == cold["direct_opens"]
    assert warm["preload_opens"] > 0 == warm["peer_bytes"] + warm["source_bytes"]


def test_a_restarted_daemon_has_one_nginx_and_serves_again(cluster, dataset):
    group = cluster(2, expect="took over|cannot listen|peer key")
    reader, peer = group.start(dataset)
    names, first = owned_by(group, 1, SMALL)[:10], peer.nginx_pids()
    # It starts even with no key to be had, as when the home folder is away.
    shutil.move(group.key, aside := group.key.with_suffix(".aside"))
    os.kill(peer.pid, signal.SIGKILL)
    read(reader, dataset, names[:5])
    read(peer, dataset, names[:1])
    wait_until(lambda: "peer key" in (peer.status()["peer_problem"] or ""), "its complaint")
    shutil.move(aside, group.key)
    wait_until(lambda: not peer.status()["peer_problem"], "its nginx")
    assert len(now := peer.nginx_pids()) == 1 and now != first
    await_peers(reader, [peer])
    before = reader.status()["peer_bytes"]
    read(reader, dataset, names[5:])
    assert reader.status()["peer_bytes"] > before


def test_names_work_even_if_a_nodes_own_is_a_loopback_and_another_is_unknown(
    cluster, dataset, hosts_file
):
    group = cluster(2)
    nodes = [group.node(n, dataset, "--peers", "node[0-2].invalid") for n in range(2)]
    for me, node in enumerate(nodes):
        hosts_file.write_text(
            f"127.0.1.1 node{me}.invalid\n{group.hosts[1 - me]} node{1 - me}.invalid\n"
        )
        node.start()
        wait_until(lambda node=node: not node.status()["peer_problem"], "its nginx")
    hosts_file.write_text("")  # or a node that looks its peers up again would get the other's table
    unknown = {"node2.invalid": "its name does not resolve"}
    wait_until(lambda: all(node.problems() == unknown for node in nodes), "them to meet", 90)
    for node in nodes:
        read(node, dataset, SMALL[:30])
    assert all(node.status()["peer_bytes"] for node in nodes)


def test_a_node_listens_in_each_family_that_its_peers_know_names_by(cluster, dataset, hosts_file):
    """DNS has both, and a node's own line in /etc/hosts hides one from it."""
    group = cluster(2)
    nodes = [group.node(n, dataset, "--peers", "node[0-1].invalid") for n in range(2)]
    for me, node in enumerate(nodes):
        node.network.ip(f"address add fd00::{me + 1}/64 dev eth0 nodad")
        lines = [f"{host} node{n}.invalid" for n, host in enumerate(group.hosts)]
        hosts_file.write_text("\n".join([*lines, f"fd00::{2 - me} node{1 - me}.invalid\n"]))
        node.start()
        wait_until(lambda node=node: not node.status()["peer_problem"], "its nginx")
        with node.network.entered():
            socket.create_connection((f"fd00::{me + 1}", DEFAULT_PORT), 30).close()
    wait_until(lambda: not any(node.problems() for node in nodes), "them to meet")
    read(nodes[0], dataset, SMALL[:30])
    assert nodes[0].status()["peer_bytes"]
    assert "cannot be reached" not in nodes[0].log.read_text()


def test_an_nginx_with_capabilities_ends_with_a_killed_daemon(
    cluster, dataset, work, as_user, fuse_device
):
    """Its exec clears the signal that a parent's death sends."""
    fuse_device(0o666)
    (home := work / "home").mkdir()
    nginx = shutil.copy(find_nginx(), home)
    may_bind_low_ports = struct.pack("<5I", 0x02000001, 1 << 10, 0, 0, 0)
    os.setxattr(nginx, "security.capability", may_bind_low_ports)
    group = cluster(1, expect="took over|cannot listen")
    group.folder, options = home, as_user(NOBODY, PATH=f"{home}:{os.environ['PATH']}")
    node = group.node(0, dataset, **options)
    node.path.mkdir()
    for path in home, node.path, group.key:
        os.chown(path, NOBODY.uid, NOBODY.gid)
    node.start()
    wait_until(lambda: not node.status()["peer_problem"], "its nginx")

    def listeners():
        shown = node.network.run("ss", "-Hltnp", capture_output=True).stdout
        return set(map(int, re.findall(r"pid=(\d+)", shown)))

    (first,) = listeners()
    try:
        os.kill(node.pid, signal.SIGKILL)
        wait_until(lambda: listeners() - {first}, "the next daemon's nginx")
    finally:
        if first in listeners():
            os.kill(first, signal.SIGKILL)


def test_a_mount_with_no_peers_loads_none_of_their_code():
    script = "import sys, cachefs.cli.peer_flags as flags; flags.settle(*[None] * 5); "
    script += "sys.exit('cachefs.peers' in sys.modules)"
    subprocess.run([sys.executable, "-c", script], check=True)
