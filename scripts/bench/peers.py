"""Four nodes as one cache"""

import contextlib
import functools
import subprocess
import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path

from bench.results import Figure, Result
from bench.stage import (
    ATTR_TIMEOUT,
    BANDWIDTH,
    LATENCY,
    MB,
    Stage,
    finish_writeback,
    touch_free_memory,
)
from bench.timing import Lap, Work, read_files, timed, timed_together
from cachefs.peers.program import HOW_TO_INSTALL, find_nginx
from cachefs.peers.tls import identity
from rig.cluster import Cluster, Node, start_together
from rig.datasets import SmallFiles, random_bytes, shuffled
from rig.mounts import MIB, drop_pages, wait_until
from rig.slow import SlowSource

NODES, READERS = 4, 8
SMALL = 100_000
STREAM = "stream.bin"
GIGABITS = (1, 2.5, 10)
PLAIN_PORT = 8080
TRANSPORTS = {True: "with TLS", False: "without TLS"}
TO_FILE, RELAYED = "curl to a file", "curl through a second nginx to a file"
IN_THE_CLEAR = "curl to a file without TLS"
FULL = "cachefs with room for only its own share"
_PLAIN_NGINX = """
user root root; daemon off; master_process off; pid nginx.pid; error_log stderr; events {{}}
http {{
    access_log off; sendfile on;
    client_body_temp_path .; proxy_temp_path .; fastcgi_temp_path .; scgi_temp_path .;
    uwsgi_temp_path .;
    server {{ {server} }}
}}
"""
# As a node's own nginx passes on what a peer sends.
_RELAY = """
listen unix:relay.sock; proxy_buffering off; proxy_buffer_size 1m; proxy_buffers 4 1m;
location / {{ proxy_pass {url}; }}
"""


def _small(stage: Stage) -> SmallFiles:
    return SmallFiles(stage.pick(3000, 400), SMALL, stage.pick(1000, 200))


def prepare(stage: Stage) -> None:
    _small(stage).write(stage.data / "small")
    (stage.data / "large").mkdir()
    for number in range(stage.pick(20, 6)):
        (stage.data / f"large/{number:02}.bin").write_bytes(random_bytes(40 * MB))
    (stage.data / STREAM).write_bytes(random_bytes(stage.pick(512, 64) * MIB))


class _Site:
    """Each node has a client of its own for the NAS, with a quarter of the link."""

    def __init__(self, stage: Stage, cluster: Cluster, tls: bool) -> None:
        self.stage, self.cluster = stage, cluster
        self._transport = "--peer-tls" if tls else "--no-peer-tls"
        link = {"latency": LATENCY, "bandwidth": BANDWIDTH / NODES, "attr_timeout": ATTR_TIMEOUT}
        self.clients = [
            cluster.enter_context(SlowSource(stage.data, cluster.folder / f"nas{number}", **link))
            for number in range(NODES)
        ]

    def start(self, *flags: object, count: int = NODES) -> list[Node]:
        clients = enumerate(self.clients[:count])
        flags = "--cache-size", "10G", self._transport, *flags
        return start_together([self.cluster.node(n, nas.path, *flags) for n, nas in clients])

    def warm(self, nodes: Sequence[Node], folder: str) -> None:
        self.set_links(0, 0)
        for node in nodes:
            node.run("warm", "--share", node / folder)
        self.set_links(LATENCY, BANDWIDTH / NODES)
        finish_writeback(self.cluster.folder)

    def set_links(self, latency: float, bandwidth: float) -> None:
        for client in self.clients:
            client.set_link(latency, bandwidth)

    def copies(self, shares: Sequence[Work], names: Sequence[Path]) -> float:
        """How many times the NAS sends these files while the work is done."""
        for client in self.clients:
            client.reset()
        timed_together(shares)
        sent = sum(client.counters().read_bytes for client in self.clients)
        return sent / sum((self.stage.data / name).stat().st_size for name in names)

    def reading(self, node: Node, names: Sequence[Path]) -> Work:
        for name in names:
            yield from self.stage.compare(node.path, name)


@contextlib.contextmanager
def _site(stage: Stage, step: str, tls: bool = True) -> Iterator[_Site]:
    stage.say(step)
    with (
        tempfile.TemporaryDirectory(dir=stage.folder) as folder,
        Cluster(Path(folder), NODES) as cluster,
    ):
        yield _Site(stage, cluster, tls)


def _cold_copies(stage: Stage, folder: str, in_step: bool) -> float:
    with _site(stage, f"all read the same cold {folder} files") as site:
        names, shares = stage.names(folder), []
        for number, node in enumerate(site.start()):
            order = [names[at] for at in shuffled(len(names), 0 if in_step else number)]
            shares += [site.reading(node, order[start::2]) for start in range(2)]
        return site.copies(shares, names)


def _epoch_shares(stage: Stage, folder: str) -> list[float]:
    with _site(stage, f"epochs over {folder} files") as site:
        names, shares = stage.names(folder), []
        size = sum((stage.data / name).stat().st_size for name in names)
        nodes = site.start("--cache-size", int(size / 2.5))
        for epoch in range(4):
            order = [names[at] for at in shuffled(len(names), epoch)]
            readers = [
                site.reading(nodes[n % NODES], order[n :: 2 * NODES]) for n in range(2 * NODES)
            ]
            shares.append(100 * site.copies(readers, names))
        return shares


def _refetched_shares(stage: Stage) -> float:
    with _site(stage, "one node leaves the list") as site:
        nodes, names = site.start(), stage.names("small")
        site.warm(nodes, "small")
        share = nodes[-1].status()["cached_bytes"] / (SMALL * len(names))
        for node in nodes:
            node.stop()
        for node in (rest := nodes[:-1]):
            node.flags += ("--peers", ",".join(node.host for node in rest))
        readers = [site.reading(node, names) for node in start_together(rest)]
        return site.copies(readers, names) / share


def _stream(path: Path) -> Work:
    buffer = bytearray(MIB)
    with open(path, "rb", buffering=0) as file:
        while count := file.readinto(buffer):
            yield count / MB


@contextlib.contextmanager
def _plain_nginx(site: _Site, number: int, server: str) -> Iterator[Path]:
    (folder := site.cluster.folder / f"nginx{number}").mkdir()
    (folder / "data").symlink_to(site.stage.data)
    (folder / "nginx.conf").write_text(_PLAIN_NGINX.format(server=server))
    with site.cluster.networks[number].entered():
        nginx = subprocess.Popen([find_nginx(), "-p", folder, "-c", "nginx.conf"], cwd=folder)
    with nginx:
        try:
            wait_until((folder / "nginx.pid").exists, "nginx to start")
            yield folder
        finally:
            nginx.terminate()


def _streams(stage: Stage, tls: bool) -> Iterator[Result]:
    """The reader holds its own stripes. Their time counts, and their bytes do not."""
    title = f"stream from a peer {TRANSPORTS[tls]}"
    with _site(stage, f"a {title}", tls) as site, contextlib.ExitStack() as servers:
        cluster, size = site.cluster, (stage.data / STREAM).stat().st_size
        reader, peer = site.start("--peers", ",".join(cluster.hosts[:2]), count=2)
        clear, secure = (f"{cluster.hosts[1]}:{PLAIN_PORT + n}" for n in range(2))
        url, server = f"http://{clear}", f"listen {clear}; root data;"
        if tls:
            (pem := cluster.folder / "plain.pem").write_bytes(identity(bytes(32), "plain"))
            url = f"https://{secure}"
            server += f"listen {secure} ssl; ssl_protocols TLSv1.3;"
            server += f"ssl_certificate {pem}; ssl_certificate_key {pem};"
        servers.enter_context(_plain_nginx(site, 1, server))
        relay = _RELAY.format(url=url) + "proxy_ssl_protocols TLSv1.3;" * tls
        relay_socket = servers.enter_context(_plain_nginx(site, 0, relay)) / "relay.sock"
        site.set_links(0, 0)
        peer.run("warm", peer / STREAM)

        def to_a_file(origin: str, *flags: object) -> Lap:
            """No cache can do less than store what it receives."""

            def curl() -> Work:
                command = "curl", "-ksSf", "--noproxy", "*", *flags, "-o", copy
                cluster.networks[0].run(*command, f"{origin}/{STREAM}")
                yield size / MB

            copy = cluster.folder / "copy"
            touch_free_memory(2 * size)
            lap = timed(curl())
            copy.unlink()
            return lap

        def from_peer() -> Lap:
            drop_pages(reader / STREAM)  # or the timed open would
            reader.run("flush", reader / STREAM)
            reader.run("warm", "--share", reader / STREAM)
            finish_writeback(cluster.folder)
            before = reader.status()["peer_bytes"]
            touch_free_memory(2 * size)
            lap = timed(_stream(reader / STREAM))
            return Lap((reader.status()["peer_bytes"] - before) / MB, lap.start, lap.end)

        contenders = {
            TO_FILE: lambda: to_a_file(url),
            RELAYED: lambda: to_a_file(f"http://{clear}", "--unix-socket", relay_socket),
            "cachefs": from_peer,
        }
        if tls:
            contenders[IN_THE_CLEAR] = lambda: to_a_file(f"http://{clear}")
        sum(stage.compare(reader.path, STREAM))
        for gigabits in (*GIGABITS, None):
            cluster.limit_rate(1, gigabits and gigabits * 1e9)
            link = f"{gigabits:g} Gbit/s" if gigabits else "no limit"
            runs = 3 if gigabits in GIGABITS[:-1] else 7  # the cores are the limit, and they swing
            yield (race := stage.race(f"{title}, {link}", "MB/s", contenders, runs))
            yield race.speed("cachefs", TO_FILE, 0.7)
            yield race.speed(RELAYED, TO_FILE)


def _small_files(stage: Stage, tls: bool) -> Iterator[Result]:
    tree = _small(stage)
    with _site(stage, f"small files from peers {TRANSPORTS[tls]}", tls) as site:
        nodes = site.start()
        site.warm(nodes, "small")
        # The NAS's link is no limit here, so that only its distance counts.
        site.set_links(LATENCY, 0)
        reader, nas = nodes[0], site.clients[0]
        cached = [e for folder in (reader / "small").iterdir() for e in reader.report("ls", folder)]
        owned = {Path(entry["path"]).name for entry in cached if entry["cached_bytes"]}
        names = [f"small/{tree.name(number)}" for number in shuffled(tree.count)]
        names = [name for name in names if Path(name).name not in owned]

        def together(root: Path) -> Lap:
            paths = [f"{root}/{name}" for name in names]
            return timed_together([read_files(paths[n::READERS], SMALL) for n in range(READERS)])

        def from_peers(*flags: object) -> Lap:
            """The reader holds its own share, as in any group that is warm, and reads the rest."""
            reader.run("flush", reader / "small")
            site.warm([reader], "small")
            site.set_links(LATENCY, 0)
            reader.stop()
            reader.flags = (*usual_flags, *flags)
            start_together([reader])
            return together(reader.path)

        usual_flags, share = reader.flags, len(owned) * SMALL
        contenders = {
            "source": lambda: together(nas.path),
            "cachefs": from_peers,
            # No guess is made then, so each file is asked for when it is opened.
            FULL: lambda: from_peers("--cache-size", share + share // 20),
        }
        title = f"100 KB files {TRANSPORTS[tls]}, {READERS} readers"
        yield (race := stage.race(title, "files/s", contenders, runs=7))
        yield race.speed("cachefs", "source", 1)
        yield race.speed(FULL, "source")
        stage.check_tree(reader / "small", tree, range(tree.count))


def _held(stage: Stage) -> Iterator[Result]:
    with _site(stage, "data that a node holds") as site:
        nas = site.clients[0].path
        mounts = {"no peers": site.cluster.node(0, nas, peers=False).start()}
        mounts["cachefs"] = site.start()[0]
        site.set_links(0, 0)
        for mount in mounts.values():
            mount.run("warm", mount / "small", mount / STREAM)
        site.set_links(LATENCY, 0)
        finish_writeback(stage.folder)

        def small(mount: Node) -> Lap:
            return timed(read_files([str(mount / str(n)) for n in stage.names("small")] * 5, SMALL))

        def stream(mount: Node) -> Lap:
            drop_pages(mount / STREAM)
            return timed(amount for _ in range(4) for amount in _stream(mount / STREAM))

        for work, unit, lap in ("100 KB files", "files/s", small), ("stream", "MB/s", stream):
            laps = {name: functools.partial(lap, mount) for name, mount in mounts.items()}
            yield (race := stage.race(f"held, {work}", unit, laps, runs=7))
            yield race.speed("cachefs", "no peers", 0.9)


def measure(stage: Stage) -> Iterator[Result]:
    if not find_nginx():
        yield f"Not measured: it needs nginx. Install it with {HOW_TO_INSTALL}."
        return
    kinds = {"large": "40 MB files", "small": "100 KB files"}
    for folder, kind in kinds.items():
        for order, in_step in ("in one order", True), ("each in its own order", False):
            copies = _cold_copies(stage, folder, in_step)
            yield Figure(f"sent by the NAS: cold {kind}, {order}", copies, "copies", at_most=1.1)
    for folder, kind in kinds.items():
        worst = max(_epoch_shares(stage, folder)[2:])
        yield Figure(f"from the NAS in epochs 3 and 4: {kind}, 2.5 caches", worst, "%", at_most=10)
    yield Figure(
        "fetched again when a node leaves", _refetched_shares(stage), "shares", at_most=1.3
    )
    for tls in TRANSPORTS:
        yield from _streams(stage, tls)
        yield from _small_files(stage, tls)
    yield from _held(stage)
    yield (
        f"{NODES} nodes in network namespaces, on the cores of one machine. "
        f"{len(stage.names('large'))} files of 40 MB, and {_small(stage).count:,} of 100 KB. "
        "Nodes and curl use TLS unless a figure says otherwise."
    )
