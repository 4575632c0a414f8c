"""Nodes on one machine: each has a network namespace, and a switch that leads nowhere else."""

import contextlib
import ctypes
import os
import secrets
import subprocess
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

from rig.mounts import Mount, wait_until

_CLONE_NEWNET = 0x40000000
_libc = ctypes.CDLL(None, use_errno=True)


class Namespace:
    """It lasts until it is closed and its processes have ended. Needs root."""

    def __init__(self) -> None:
        def make() -> int:
            if _libc.unshare(_CLONE_NEWNET):
                raise OSError(ctypes.get_errno(), "cannot make a network namespace")
            return os.open("/proc/thread-self/ns/net", os.O_RDONLY)

        with ThreadPoolExecutor(1) as thread:
            self._fd = thread.submit(make).result()
        self.path = f"/proc/{os.getpid()}/fd/{self._fd}"
        self.ip("link set lo up")

    def close(self) -> None:
        os.close(self._fd)

    @contextlib.contextmanager
    def entered(self) -> Iterator[None]:
        """This thread's sockets and children are in it meanwhile."""
        with open("/proc/thread-self/ns/net") as home:
            _enter(self._fd)
            try:
                yield
            finally:
                _enter(home.fileno())

    def run(self, *command: object, **options: Any) -> subprocess.CompletedProcess[str]:
        with self.entered():
            return subprocess.run(list(map(str, command)), check=True, text=True, **options)

    def ip(self, *lines: str) -> None:
        self.run("ip", "-batch", "-", input="\n".join(lines) + "\n")


def _enter(fd: int) -> None:
    if _libc.setns(fd, _CLONE_NEWNET):
        raise OSError(ctypes.get_errno(), "cannot enter a network namespace")


class Node(Mount):
    """A mount whose commands run in a namespace."""

    def __init__(self, network: Namespace, host: str, *args: Any, **options: Any):
        super().__init__(*args, **options)
        self.network, self.host = network, host

    def run(self, *args: object, **options: Any) -> subprocess.CompletedProcess[str]:
        with self.network.entered():
            return super().run(*args, **options)

    def report(self, *args: object, **options: Any) -> Any:
        with self.network.entered():
            return super().report(*args, **options)

    def status(self) -> dict[str, Any]:
        with self.network.entered():
            return super().status()

    def destroy(self) -> None:
        with self.network.entered():
            super().destroy()

    def problems(self) -> dict[str, str]:
        """What is wrong with each peer that is not up, by its host."""
        peers = [peer for peer in self.status()["peers"] if peer["health"] != "up"]
        return {peer["address"].rpartition(":")[0]: peer["problem"] or "" for peer in peers}

    def nginx_pids(self) -> list[int]:
        """The processes that run in its nginx's folder."""
        folder, found = f"{self.cache}/cachefs-store/peers", []
        for process in Path("/proc").glob("[0-9]*"):
            with contextlib.suppress(OSError):
                if os.readlink(process / "cwd").removesuffix(" (deleted)") == folder:
                    found.append(int(process.name))
        return found


class Cluster(contextlib.ExitStack):
    def __init__(self, folder: Path, count: int) -> None:
        super().__init__()
        self.folder, self.key = folder, folder / "peer.key"
        self.hosts = [f"192.0.2.{number + 1}" for number in range(count)]
        self.networks: list[Namespace] = []
        self.nodes: list[Node] = []

    def __enter__(self) -> "Cluster":
        self.key.touch(0o600)
        self.key.write_text(secrets.token_hex(32))
        self.switch = switch = self.enter_context(contextlib.closing(Namespace()))
        switch.ip("link add name switch type bridge", "link set switch up")
        for number, host in enumerate(self.hosts):
            self.networks.append(network := self.enter_context(contextlib.closing(Namespace())))
            switch.ip(
                f"link add name port{number} type veth peer name eth0 netns {network.path}",
                f"link set port{number} master switch up",
            )
            network.ip(f"address add {host}/24 dev eth0", "link set eth0 up")
        return self

    def node(
        self, number: int, source: Path, *flags: object, peers: bool = True, **options: Any
    ) -> Node:
        """Not started yet. Its flags come after the group's, and so win."""
        if peers:
            flags = "--peers", ",".join(self.hosts), "--peer-key", self.key, *flags
        places = (self.folder / f"{kind}{len(self.nodes)}" for kind in ("mount", "cache"))
        node = Node(self.networks[number], self.hosts[number], source, *places, *flags, **options)
        self.nodes.append(node)
        self.callback(node.destroy)
        return node

    def start(self, source: Path, *flags: object, **options: Any) -> list[Node]:
        """A mount on each node."""
        count = len(self.hosts)
        return start_together([self.node(n, source, *flags, **options) for n in range(count)])

    def limit_rate(self, number: int, bits_a_second: float | None) -> None:
        """Of what a node sends."""
        bucket = ["tbf", "rate", f"{bits_a_second or 0:.0f}", "latency", "50ms"]
        bucket += ["burst", max(int((bits_a_second or 0) / 8000), 1 << 17)]
        shaper = bucket if bits_a_second else ["pfifo"]
        self.networks[number].run("tc", "qdisc", "replace", "dev", "eth0", "root", *shaper)

    def plug(self, number: int, is_in: bool) -> None:
        """Unplugged, a node's packets vanish with no word to their sender."""
        self.switch.ip(f"link set port{number} {'master switch' if is_in else 'nomaster'}")


def start_together(nodes: list[Node]) -> list[Node]:
    """Returns once each takes all the others for up."""
    with ThreadPoolExecutor(len(nodes)) as threads:
        list(threads.map(Node.start, nodes))
    for node in nodes:
        await_peers(node, nodes)
    return nodes


def await_peers(node: Node, peers: list[Node]) -> None:
    hosts = {peer.host for peer in peers}
    wait_until(lambda: not hosts & node.problems().keys(), f"{node.host} to find its peers")
