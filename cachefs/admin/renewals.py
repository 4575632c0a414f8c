"""Asking the source about announced files just before the job would have to.

On a mount, a file may wait in the window for longer than the TTL. With the preload library, each
open would go to the source. So the daemon makes that check a moment earlier, and vouches for it.
"""

from collections.abc import Mapping

import trio

from cachefs.admin.order import Item, Order
from cachefs.errors import SOURCE_FAULTS, tolerate
from cachefs.inodes.node import Node
from cachefs.model import Who, relative_to
from cachefs.vfs.vfs import Vfs

_CALLS_AT_ONCE, _FILES_A_CALL = 32, 4
_ROUND_SECONDS = 0.05
# A round sees to the files that the job will open within this share of the TTL.
_LEAD_SHARE, _LONGEST_LEAD_SECONDS = 0.25, 2.0
_FEWEST_FILES = 32
_IDLE_SECONDS = 30.0  # a job that has opened nothing for this long costs the source no more


class Renewals:
    """Owns the measure of how fast one job goes through its order."""

    def __init__(self, vfs: Vfs, order: Order, nodes: Mapping[Item, Node], who: Who) -> None:
        self._inodes, self._refresher = vfs.inodes, vfs.namespace.refresher
        self._source, self._shared = vfs.source, vfs.cache.index.shared
        self._order, self._nodes, self._who = order, nodes, who
        self._clock, self._calls = vfs.cache.catalog.clock, trio.CapacityLimiter(_CALLS_AT_ONCE)

    async def run(self) -> None:
        order, ttl = self._order, self._inodes.expiry.ttl
        lead = min(_LEAD_SHARE * ttl, _LONGEST_LEAD_SECONDS)
        passes, pace, then = 0, 0.0, trio.current_time()
        while lead >= _ROUND_SECONDS:
            await trio.sleep(_ROUND_SECONDS)
            seconds, then = trio.current_time() - then, trio.current_time()
            # A moving average of the files that it opens in `lead` seconds.
            pace = pace * max(0, 1 - seconds / lead) + order.passes - passes
            passes = order.passes
            if self._clock() - order.progressed < _IDLE_SECONDS:
                await self._renew(order.around_front(_FEWEST_FILES + round(pace)), lead / 2)

    async def _renew(self, items: list[Item], margin: float) -> None:
        """Those that would be fresh for less than `margin` seconds more."""
        async with trio.open_nursery() as nursery:
            if self._shared.counts().processes_on_source and not self._who:
                top = self._inodes.paths.key_of(b"")
                paths = [relative_to(item.key, top) or b"" for item in items]
                due = [path for path in paths if self._shared.needs_check(path, margin)]
                for start in range(0, len(due), _FILES_A_CALL):
                    nursery.start_soon(self._vouch, due[start : start + _FILES_A_CALL])
            else:
                soon = trio.current_time() + margin
                for item in items:
                    if self._inodes.expiry.delegation_end(self._nodes[item]) < soon:
                        nursery.start_soon(self._refresh, item)

    async def _refresh(self, item: Item) -> None:
        async with self._calls:
            if node := self._nodes.get(item):
                with self._inodes.table.holding(node), tolerate(SOURCE_FAULTS):
                    await self._refresher.refresh(node, self._who)

    async def _vouch(self, paths: list[bytes]) -> None:
        async with self._calls:
            checks = list(map(self._shared.begin_check, paths))
            with tolerate(SOURCE_FAULTS):
                found = await self._source.stat_paths(None, paths, True)
                for check, attrs in zip(checks, found, strict=True):
                    # The library knows no device number but that of the source's root.
                    if check and attrs and not attrs.dev:
                        self._shared.vouch(check, attrs.version)
