"""The dataset of the peers' tests, and ways to read it and to question a node."""

import contextlib
import functools
import http.client
import os
import re
import ssl
import tempfile
import time

from cachefs.model import Identity
from cachefs.peers import key, nginx_conf, tls, wire
from cachefs.peers.hosts import DEFAULT_PORT
from cachefs.peers.ring import Ring, route_of
from cachefs.peers.wire import Ask, Want
from rig.mounts import MIB, wait_until

LARGE = [f"large/{number}.bin" for number in range(4)]
SMALL = [f"small/{number:03}.jpg" for number in range(160)]
ODD = ['odd/a b;"$host" %2e?#\n.bin', os.fsdecode(b"odd/\xff\xfe"), "odd/empty", "odd/one chunk"]
SIZES = {
    **dict.fromkeys(LARGE, 9 * MIB + 123),
    **dict.fromkeys(SMALL, 100_000),
    **dict(zip(ODD, (5 * MIB, 700_000, 0, MIB), strict=True)),
}


def size_of(names):
    return sum(SIZES[name] for name in names)


def read(node, original, names):
    for name in names:
        assert (node / name).read_bytes() == (original / name).read_bytes(), name


def owned_by(group, number, names, hosts=None):
    """Those whose first stripe this node owns."""
    ring = Ring([f"{host}:{DEFAULT_PORT}" for host in hosts or group.hosts])
    return [name for name in names if ring.owner(route_of(os.fsencode(name), 0)) == number]


def ran_late(nodes):
    return any(re.search("too slow|does not answer", node.log.read_text()) for node in nodes)


def again_if_late(test):
    """On an overloaded machine a healthy peer misses its deadline, and the NAS rightly steps in.

    A run that fails after that is made again with a new group. One of three must pass in full.
    """

    @functools.wraps(test)
    def run(cluster, **fixtures):
        groups = []

        def start(*arguments):
            groups.append(cluster(*arguments))
            return groups[-1]

        for tries_left in 2, 1, 0:
            try:
                return test(start, **fixtures)
            except AssertionError:
                if not tries_left or not groups or not ran_late(groups[-1].nodes):
                    raise

    return run


def await_problem(node, peer, text):
    wait_until(lambda: text in node.problems().get(peer.host, ""), f"a problem with {text!r}")


def want_of(root, name, offset=0, length=None):
    found = (root / name).stat()
    version = found.st_ino, found.st_size, found.st_mtime_ns, found.st_ctime_ns
    return Want(os.fsencode(name), *version, offset, length or found.st_size)


def question(tree, *wants, age=0, uid=0, only_stored=False):
    who = Identity(uid, uid, ())
    return Ask(tree, "192.0.2.99:1", time.time() - age, who, wants, only_stored).encode()


def proof_of(group, body):
    return {"X-Proof": key.Key(group.key).load().prove("ask", body)}


def request(group, body, headers, url=wire.URL, method="POST"):
    """The status, the verdict and the body that its first node answers a key's holder with."""
    node, seed = group.nodes[0], key.Key(group.key).load().derive("tls")
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    context.check_hostname, context.verify_mode = False, ssl.CERT_NONE
    with tempfile.NamedTemporaryFile(buffering=0) as pem:
        pem.write(tls.identity(seed, nginx_conf.TLS_NAME))
        context.load_cert_chain(pem.name)
    link = http.client.HTTPSConnection(node.host, DEFAULT_PORT, timeout=30, context=context)
    with node.network.entered(), contextlib.closing(link):
        link.request(method, url, body, headers)
        reply = link.getresponse()
        verdict = reply.getheader("X-Answer", "- -").split()[1]
        return reply.status, verdict, reply.read()
