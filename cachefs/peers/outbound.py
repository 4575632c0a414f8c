"""The half of a member that asks its peers. It needs no cache, so the cache can be built on it."""

import os

import xxhash

from cachefs.cache import folder
from cachefs.config import Config
from cachefs.model import Spawn, relative_to
from cachefs.peers import hosts
from cachefs.peers.client import Client
from cachefs.peers.key import Key
from cachefs.peers.membership import Membership
from cachefs.peers.nginx import Nginx
from cachefs.peers.origin import GroupOrigin
from cachefs.peers.single_flight import SingleFlight
from cachefs.source.source import Source

FOLDER = "peers"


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


class Outbound:
    """Owns this node's key, its nginx and its view of the other members."""

    def __init__(self, config: Config, source: Source, spawn: Spawn) -> None:
        assert config.peer_address and config.peer_key and config.nginx
        self.key, self.tree = Key(config.peer_key), tree_id(source)
        self.nginx = nginx = Nginx(
            config.nginx,
            config.cache_dir / folder.FOLDER / FOLDER,
            list(map(hosts.parse_address, config.peers)),
            hosts.parse_address(config.peer_address),
            self.key,
            config.peer_tls,
        )
        client = Client(nginx.outbound, self.key, config.peer_tls)
        self.membership = Membership(
            config.peers, config.peer_address, self.tree, nginx, client, source.link, spawn
        )
        self.flights = SingleFlight()
        self.origin = GroupOrigin(self.membership, self.flights, source, spawn)
