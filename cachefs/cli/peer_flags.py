"""What --peers and its companions come to."""

import dataclasses
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from cachefs.cli import places
from cachefs.config import Config
from cachefs.errors import UserError

if TYPE_CHECKING:
    from cachefs.peers.hosts import Listing

NAMES = ("peers", "peer_address", "peer_key", "peer_tls")


def settle(
    mountpoint: Path,
    peers: "Listing | None",
    peer_address: str | None,
    peer_key: str | None,
    peer_tls: bool,
) -> dict[str, Any]:
    """The fields of Config. The default key is made here."""
    if not peers:
        companions = {"address": peer_address, "key": peer_key}
        if given := next((name for name, value in companions.items() if value), None):
            raise UserError(f"--peer-{given} needs --peers")
        return {}
    from cachefs.peers import hosts, key, program

    if not (nginx := program.find_nginx()):
        raise UserError(f"--peers needs nginx. Install it with {program.HOW_TO_INSTALL}")
    # The daemon would start them through itself, and nginx would keep the mount busy.
    for needed in nginx, Path(sys.executable), Path(__file__).parents[1]:
        if any(step.resolve().is_relative_to(mountpoint) for step in (needed, *needed.parents)):
            raise UserError(f"{needed} is inside the mount point, and --peers needs it outside")
    program.examine(nginx, peer_tls)
    told = peer_address if peer_address and peer_address != peers.my_name else peers.me
    try:
        me = hosts.find_self(peers.members, told)
    except ValueError as error:
        raise UserError(str(error)) from None
    key_file = places.resolved(peer_key or str(key.default_path()))
    if key_file.is_relative_to(mountpoint):  # the daemon would read it through itself
        raise UserError(
            f"the peer key {key_file} is inside the mount point; give another with --peer-key"
        )
    if not peer_key:
        key.make_unless_there(key_file)
    key.Key(key_file).load()
    return {
        "peers": peers.members,
        "peer_address": me,
        "peer_key": key_file,
        "peer_tls": peer_tls,
        "nginx": nginx,
    }


def on_own_ports(configs: Sequence[Config]) -> list[Config]:
    """Each further source of a job is a group of its own, one port higher."""

    def moved(member: str, step: int) -> str:
        from cachefs.peers import hosts

        host, port = hosts.parse_address(member)
        if port + step > 65535:
            raise UserError(f"each source needs a port of its own, and {member} leaves too few")
        return str(hosts.Address(host, port + step))

    steps = {source: step for step, source in enumerate(sorted(each.source for each in configs))}
    return [
        dataclasses.replace(
            config,
            peers=tuple(moved(member, steps[config.source]) for member in config.peers),
            peer_address=config.peer_address and moved(config.peer_address, steps[config.source]),
        )
        for config in configs
    ]
