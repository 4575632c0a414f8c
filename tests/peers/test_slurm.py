"""--peers slurm: whose nodes, at which addresses, and on which port."""

import json
import os
import socket
from concurrent.futures import ThreadPoolExecutor

import pytest
from peerkit import SMALL, size_of

from admin.adminkit import NOBODY, User
from cachefs.peers import slurm
from cachefs.peers.hosts import DEFAULT_PORT
from rig.cluster import start_together

# As `scontrol --oneliner show node` of Slurm 23.11 prints it, less some of the figures.
NODE_LINE = (
    "NodeName={name} Arch=x86_64 CoresPerSocket=8  CPUAlloc=8 CPUEfctv=16 CPUTot=16 CPULoad=0.01 "
    "AvailableFeatures=(null) ActiveFeatures=(null) Gres=gpu:8 NodeAddr={address} "
    "NodeHostName=ip-{name} Version=23.11.4 OS=Linux 5.14.0 #1 SMP Thu Sep 10 02:14:15 UTC 2020  "
    "RealMemory=64000 State=MIXED Partitions=gpu  AllocTRES= Comment=was NodeAddr=elsewhere\n"
)


def in_job(nodes, me, step=None, **more):
    """The environment of a task, or with no step that of the batch script."""
    env = {name: value for name, value in os.environ.items() if "SLURM" not in name}
    env |= {"SLURM_JOB_NODELIST": nodes, "SLURMD_NODENAME": me}
    return env | ({"SLURM_STEP_NODELIST": step} if step else {}) | more


def path_with_scontrol(folder, script):
    (program := folder / "scontrol").write_text(f"#!/bin/sh\n{script}\n")
    program.chmod(0o755)
    return f"{folder}:{os.environ['PATH']}"


def hosts_of(status):
    return [peer["address"].rpartition(":")[0] for peer in status["peers"]]


def test_a_step_on_some_of_the_jobs_nodes_warms_all_the_data_between_them(cluster, slow, dataset):
    nas, group = slow(dataset), cluster(3)
    envs = {n: in_job("192.0.2.[1-3]", group.hosts[n], "192.0.2.[2-3]") for n in (1, 2)}
    nodes = [group.node(n, nas.path, "--peers", "slurm", env=env) for n, env in envs.items()]
    reports = [node.report("warm", "--share", node / "small") for node in start_together(nodes)]
    assert sum(report["cached_bytes"] for report in reports) == size_of(SMALL)
    assert nas.counters().read_bytes == size_of(SMALL)


def test_warm_share_in_a_batch_script_says_that_the_other_shares_are_left(cluster, dataset):
    env = in_job("192.0.2.[1-3]", "192.0.2.1")
    node = cluster(1).node(0, dataset, "--peers", "slurm", env=env).start()
    done = node.run("warm", "--share", node / "small")
    assert done.stdout.startswith("Warmed this node's share: ")
    assert "the rest belongs to 2 other nodes, with 0 up" in done.stderr
    report = node.report("warm", "--share", node / "small")
    assert (report["other_nodes"], report["other_nodes_up"]) == (2, 0)


@pytest.mark.parametrize(
    ("step", "more", "expected"),
    [
        ("n[2-3]", {}, ["n2", "n3"]),
        (None, {}, ["n1", "n2", "n3"]),
        # sbatch passes on the variables of the step that it was called in.
        ("n[2,9]", {}, ["n1", "n2", "n3"]),
        ("n3", {}, ["n1", "n2", "n3"]),
        # The shell of salloc, and the helpers of mpirun on all nodes but its own.
        ("n2", {"SLURM_STEP_ID": "4294967290"}, ["n1", "n2", "n3"]),
        ("n[2-3]", {"OMPI_COMM_WORLD_SIZE": "3"}, ["n1", "n2", "n3"]),
    ],
)
def test_the_group_is_the_step_only_if_the_command_runs_as_that_step(
    monkeypatch, tmp_path, step, more, expected
):
    monkeypatch.setattr(os, "environ", in_job("n[1-3]", "n2", step, PATH=str(tmp_path), **more))
    members, me, _ = slurm.group("Slurm:81", pytest.fail)
    assert (members, me) == (tuple(f"{name}:81" for name in expected), "n2:81")


def test_nodes_whose_names_only_slurm_knows_meet_at_their_addresses(
    cluster, dataset, work, hosts_file
):
    group = cluster(2)
    lines = [NODE_LINE.format(name=f"GPU-{n}", address=host) for n, host in enumerate(group.hosts)]
    (work / "nodes").write_text("".join(lines))
    asked = '[ "$*" = "--all --oneliner show node GPU-[0-1]" ]'
    path = path_with_scontrol(work, f"{asked} && cat {work}/nodes")
    envs = [in_job("GPU-[0-1]", f"GPU-{n}", "GPU-[0-1]", PATH=path) for n in range(2)]
    nodes = [group.node(n, dataset, "--peers", "slurm", env=env) for n, env in enumerate(envs)]
    nodes[1].flags += "--peer-address", "GPU-1"
    reader, _ = start_together(nodes)
    for name in SMALL[:30]:
        assert (reader / name).read_bytes() == (dataset / name).read_bytes()
    assert hosts_of(status := reader.status()) == group.hosts and status["peer_bytes"]


def test_with_no_answer_from_slurm_a_node_says_so_and_goes_by_the_names(
    cluster, dataset, work, hosts_file
):
    hosts_file.write_text("192.0.2.1 n1 n2\n")  # so only Slurm's variable tells which this is
    script = "echo 'slurm_load_node error: Unable to contact slurm controller' >&2; exit 1"
    env = in_job("n[1-2]", "n2", PATH=path_with_scontrol(work, script))
    node = cluster(1).node(0, dataset, env=env)
    flags = "--cache-dir", node.cache, "--log-file", node.log, "--summary", "-"
    done = node.run("run", dataset, *node.flags, "--peers", "slurm", *flags, "--", "true")
    assert "Unable to contact slurm controller" in done.stderr
    summary = json.loads(done.stdout)
    assert hosts_of(summary) == ["n1", "n2"] and summary["peers"][1]["self"]


def test_two_users_on_the_same_nodes_each_have_a_group(
    cluster, dataset, work, as_user, fuse_device
):
    fuse_device(0o666)
    group, groups = cluster(2), []
    for user in NOBODY, User(1, 1):  # fusermount3 needs users who have names
        (home := work / f"home{user.uid}").mkdir()
        group.folder, nodes = home, []
        for number, host in enumerate(group.hosts):
            job = {"SLURM_JOB_NODELIST": "192.0.2.[1-2]", "SLURMD_NODENAME": host}
            options = as_user(user, HOME=str(home), **job)
            nodes.append(group.node(number, dataset, "--peers", "slurm", peers=False, **options))
            nodes[-1].path.mkdir()
        for path in home, *(node.path for node in nodes):
            os.chown(path, user.uid, user.gid)
        groups.append(nodes)
    with ThreadPoolExecutor() as threads:
        list(threads.map(start_together, groups))
    for node in group.nodes:
        assert [peer["health"] for peer in node.status()["peers"]] == ["up", "up"]


def test_a_job_whose_port_is_taken_says_so_before_its_command_starts(cluster, dataset):
    node = cluster(2, expect="cannot listen").node(0, dataset)
    flags = *node.flags, "--cache-dir", node.cache, "--log-file", node.log, "--quiet"
    with node.network.entered(), socket.create_server((node.host, DEFAULT_PORT)):
        done = node.run("run", dataset, *flags, "--", "sh", "-c", "echo started >&2")
    complaint, last = done.stderr.splitlines()[-2:]
    assert f"cannot listen on {node.host}:{DEFAULT_PORT}: Address already in use" in complaint
    assert "another port" in complaint and last == "started"
