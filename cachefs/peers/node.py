"""This node as a member of its group: the parts, put together."""

import os
from typing import Any

import trio
import xxhash

from cachefs.config import Config
from cachefs.model import Spawn, relative_to
from cachefs.peers import hosts, key
from cachefs.peers.asking import Asking
from cachefs.peers.client import Client
from cachefs.peers.flights import Flights
from cachefs.peers.listener import Listener, Question, Reply
from cachefs.peers.member import Member
from cachefs.peers.nginx import Nginx
from cachefs.peers.origin import GroupOrigin
from cachefs.peers.serving import Serving
from cachefs.peers.stock import Stock
from cachefs.source.source import Source
from cachefs.vfs.vfs import Vfs

FOLDER = "peers"
_FOLDER_BYTES, _FOLDER_BYTES_A_MEMBER = 32 << 10, 128  # its room in the size limit
_TICK_SECONDS = 0.1
_START_SECONDS = 3.0


def tree_id(source: Source) -> str:
    """The same on all nodes that mount one folder, wherever they mount it."""
    mount, place, server = source.mount, source.path, b""
    if mount:
        share = b""
        if mount.is_remote and mount.source.startswith(b"//"):
            server, _, share = mount.source[2:].lower().partition(b"/")
        elif mount.is_remote and b":" in mount.source:
            server, _, share = mount.source.rpartition(b":")
        place = b"/".join([share, mount.root, relative_to(source.path, mount.path) or b""])
    # A server has many names, so its name counts only where no inode number can tell.
    mark = b"%d" % source.first_attrs.ino if source.devices.has_real_inodes(0) else server
    return xxhash.xxh3_128_hexdigest(os.path.normpath(b"/" + place.lstrip(b"/")) + b"\0" + mark)


class Peers:
    """Owns nginx, and the parts that ask peers and answer them."""

    def __init__(self, config: Config, vfs: Vfs, spawn: Spawn) -> None:
        source = vfs.source
        assert config.peer_address and config.peer_key and config.nginx
        secret = key.Key(config.peer_key)
        tree, link = tree_id(source), source.link
        self._nginx = nginx = Nginx(
            config.nginx,
            vfs.cache.store.path / FOLDER,
            list(map(hosts.parse_address, config.peers)),
            hosts.parse_address(config.peer_address),
            secret,
            config.peer_tls,
            Listener(self._reply),
        )
        client, flights = Client(nginx.outbound, secret, config.peer_tls), Flights()
        self._asking = asking = Asking(
            config.peers, config.peer_address, tree, nginx, client, link, spawn
        )
        source.group = origin = GroupOrigin(asking, flights, source, spawn)
        vfs.cache.space.folder_bytes += _FOLDER_BYTES + _FOLDER_BYTES_A_MEMBER * len(config.peers)
        self._stock = Stock(vfs, flights, bool(config.bandwidth))
        self._serving = Serving(secret, tree, config.shared, asking, origin, self._stock, spawn)

    async def run(self) -> None:
        async with trio.open_nursery() as nursery:
            nursery.start_soon(self._nginx.run)
            nursery.start_soon(self._asking.run)
            while True:
                await trio.sleep(_TICK_SECONDS)
                self._stock.tick()

    async def await_start(self) -> None:
        """Until the first status can say whether nginx runs."""
        with trio.move_on_after(_START_SECONDS):
            await self._nginx.first_try.wait()

    def stop(self) -> None:
        self._nginx.stop()

    def counters(self) -> dict[str, Any]:
        return {"peer_bytes": self._asking.received_bytes, "served_bytes": self._serving.sent_bytes}

    def health(self) -> dict[str, Any]:
        members = list(map(self._describe, self._asking.members))
        return {"peers": members, "peer_problem": self._nginx.problem}

    def _describe(self, member: Member) -> dict[str, Any]:
        is_me = member is self._asking.me
        problem = self._nginx.problem if is_me else member.problem
        is_known = is_me or member.was_checked.is_set()
        health = "down" if problem else "up" if is_known else "unknown"
        return {"address": member.name, "health": health, "problem": problem, "self": is_me}

    async def _reply(self, question: Question) -> Reply:
        return await self._serving.reply(question)
