"""The list of peers as users type it, and the ring against the real nginx."""

import contextlib
import http.client
import resource
import socket
import subprocess

import pytest

from cachefs.peers import hosts, nginx_conf, wire
from cachefs.peers.program import Features, find_nginx
from cachefs.peers.ring import Ring, route_of
from rig.cluster import Namespace
from rig.mounts import cachefs, wait_until


def on_default_port(*names):
    return tuple(f"{name}:{hosts.DEFAULT_PORT}" for name in names)


@pytest.mark.parametrize(
    ("text", "members"),
    [
        (" A, b.Example. ,,a", on_default_port("a", "b.example")),
        ("gpu[08-10,3],x", on_default_port("gpu08", "gpu09", "gpu10", "gpu3", "x")),
        ("r[1-2]n[1-2]-ib:81", ("r1n1-ib:81", "r1n2-ib:81", "r2n1-ib:81", "r2n2-ib:81")),
        (
            "[0::1]:5,::1 127.0.0.[1-2]",
            ("[::1]:5", *on_default_port("[::1]", "127.0.0.1", "127.0.0.2")),
        ),
    ],
)
def test_lists(text, members):
    assert hosts.parse_list(text) == members


def test_a_host_file(tmp_path):
    lines = "\ufeff# nodes\r\nn1 slots=8\r\n\r\nN1\r\nn[2-3]:9 # two\r\n"
    (tmp_path / "hosts").write_text(lines, encoding="utf-8")
    assert hosts.parse_list(f"@{tmp_path}/hosts") == (*on_default_port("n1"), "n2:9", "n3:9")
    (tmp_path / "hosts").write_bytes(b"# nodes\rn1 slots = 8 # one\rn2\tmax-slots =8\r")
    assert hosts.parse_list(f"@{tmp_path}/hosts") == on_default_port("n1", "n2")


@pytest.mark.parametrize(
    ("text", "problem"),
    [
        ("[" * 400_000, "is not a host name"),
        ("n" + "[1-1000]" * 50_000, "at most 1,024 nodes"),
        ("n" + "[1]" * 100_000, "is not a host name"),
        (" ".join(f"n[{a}-{b}]" for a in range(400) for b in range(500, 1000)), "16,384 names"),
        ("n1\n" * 1_500_000, "larger than 4 MiB"),
    ],
    ids=["brackets", "product", "long name", "overlaps", "large"],
)
def test_a_host_file_past_the_limits_is_refused_in_a_line_and_in_little_memory(
    tmp_path, text, problem
):
    (tmp_path / "hosts").write_text(text)
    done = cachefs(
        *("mount", tmp_path / "none", tmp_path / "mount", "--peers", f"@{tmp_path}/hosts"),
        check=False,
        timeout=20,
        preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_DATA, (256 << 20, 256 << 20)),
    )
    assert problem in done.stderr and len(done.stderr) < 1000


def test_a_host_file_may_name_each_node_once_for_each_core(tmp_path):
    (tmp_path / "hosts").write_text("".join(f"n{number}\n" * 128 for number in range(1024)))
    assert len(hosts.parse_list(f"@{tmp_path}/hosts")) == 1024


@pytest.mark.parametrize(
    "text",
    [
        *(
            "",
            ",",
            "a;b",
            "a{",
            "$host",
            "a'",
            "a#b",
            "-a",
            "a..b",
            "unix:80",
            "a/b",
            "é",
            "x" * 300,
        ),
        *("a:", "a:0", "a:65536", "a:b", "1.2.3", "0.0.0.0", "[fe80::1%a;]:1", "@/nowhere", "@/"),
        *("n[2-1]", "n[a]", "n[1-2", "n[]", "n[1-999999999]", "n[1-999]m[1-999]k[1-999]"),
    ],
)
def test_bad_lists_are_refused(text):
    with pytest.raises(ValueError):
        hosts.parse_list(text)


def test_a_node_finds_itself_by_name_or_by_what_it_is_told(monkeypatch):
    monkeypatch.setattr(socket, "gethostname", lambda: "GPU2.example")
    monkeypatch.setattr(hosts, "resolve", lambda members: {member: [] for member in members})
    members = hosts.parse_list("gpu[1-3],twin:1,twin:2")
    assert hosts.find_self(members, None) == members[1]
    assert hosts.find_self(members, "GPU3") == members[2]
    assert hosts.find_self(members, "twin:2") == "twin:2"
    for listed, told, problem in (
        (members, "twin", "could be"),
        (members, "gpu1:5", "not in the list"),
        (members[2:], None, "not in the list"),
    ):
        with pytest.raises(ValueError, match=problem):
            hosts.find_self(listed, told)


def test_the_ring_names_the_owner_and_the_stand_in_that_nginx_picks(privileges, tmp_path):
    names = hosts.parse_list("127.0.0.[1-9]:7000,127.0.0.1:[7001-7003],[::1]:7000")
    members, ring = list(map(hosts.parse_address, names)), Ring(names)
    config = nginx_conf.render(members, [hosts.Address("127.0.0.1", 9)], Features(False, False))
    config = config.replace("$upstream_status", "$upstream_addr")
    config = config.replace(f"listen unix:{nginx_conf.OUTBOUND}", "listen 127.0.0.1:80")
    (tmp_path / "nginx.conf").write_text(config)
    routes = [route_of(b"%d" % number, 0) for number in range(500)]
    routes += map(ring.route_to, range(len(names)))
    with contextlib.closing(Namespace()) as network, network.entered():
        command = [find_nginx(), "-p", tmp_path, "-c", "nginx.conf"]
        with subprocess.Popen(command, cwd=tmp_path) as nginx, contextlib.ExitStack() as stack:
            stack.callback(nginx.kill)
            wait_until((tmp_path / "nginx.pid").exists, "nginx to start")
            link = stack.enter_context(contextlib.closing(http.client.HTTPConnection("127.0.0.1")))
            for route in routes:
                link.request("POST", wire.URL, b"", {"X-Route": route})
                (reply := link.getresponse()).read()
                stand_in = ring.owner(route, (owner := ring.owner(route)).__ne__)
                assert reply.getheader("X-Tried") == f"{names[owner]}, {names[stand_in]}"
    assert [ring.owner(route) for route in routes[500:]] == list(range(len(names)))
