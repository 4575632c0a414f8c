"""This node as a member of its group: the parts, put together."""

from typing import Any

import trio

from cachefs.config import Config
from cachefs.model import Spawn
from cachefs.peers.listener import Listener
from cachefs.peers.member import Member
from cachefs.peers.outbound import Outbound
from cachefs.peers.server import Server
from cachefs.peers.stock import Stock
from cachefs.system import ticks
from cachefs.vfs.vfs import Vfs

_TICK_SECONDS = 0.1
_START_SECONDS = 3.0


class Peers:
    """Owns the running of a member: the half that asks its peers, and the half that answers."""

    def __init__(self, config: Config, vfs: Vfs, outbound: Outbound, spawn: Spawn) -> None:
        self._nginx, self._membership = outbound.nginx, outbound.membership
        self._stock = Stock(vfs, outbound.flights, bool(config.bandwidth))
        self._server = Server(outbound, config.shared, self._stock, spawn)

    async def run(self) -> None:
        async with trio.open_nursery() as nursery:
            nursery.start_soon(self._nginx.run, Listener(self._server.reply))
            nursery.start_soon(self._membership.run)
            while True:
                await trio.sleep(_TICK_SECONDS)
                self._stock.tick()
                ticks.stir()  # a peer may ask at any moment

    async def await_start(self) -> None:
        """Until the first status can say whether nginx runs."""
        with trio.move_on_after(_START_SECONDS):
            await self._nginx.first_try.wait()

    def stop(self) -> None:
        self._nginx.stop()

    def counters(self) -> dict[str, Any]:
        return {
            "peer_bytes": self._membership.received_bytes,
            "served_bytes": self._server.sent_bytes,
        }

    def health(self) -> dict[str, Any]:
        members = list(map(self._describe, self._membership.members))
        return {"peers": members, "peer_problem": self._nginx.problem}

    def _describe(self, member: Member) -> dict[str, Any]:
        is_me = member is self._membership.me
        problem = self._nginx.problem if is_me else member.problem
        is_known = is_me or member.was_checked.is_set()
        health = "down" if problem else "up" if is_known else "unknown"
        return {"address": member.name, "health": health, "problem": problem, "self": is_me}
