"""cachefs pin and unpin."""

import errno
import os

from cachefs.admin.report import Report
from cachefs.admin.warm import Plan, Warmer
from cachefs.cache.entry import BLOCK
from cachefs.cache.eviction import Claim
from cachefs.errors import SOURCE_FAULTS, PathError, UserError, tolerate
from cachefs.model import CHUNK, Who, relative_to
from cachefs.units import show_size
from cachefs.vfs.vfs import Vfs


class Pinner:
    """Pins only what fits, and fetches it."""

    def __init__(self, warmer: Warmer, vfs: Vfs) -> None:
        self._warmer, self._paths, self._links = warmer, vfs.inodes.paths, vfs.namespace.links
        self._records, self._catalog = vfs.cache.records, vfs.cache.catalog
        self._space, self._pins = vfs.cache.space, self._catalog.pins
        self._root = self._paths.key_of(b"")

    async def pin(self, paths: list[bytes], who: Who, progress: Report) -> Report:
        async with self._warmer.planned(paths, who, progress) as plan:
            if plan.errors:
                raise PathError(*plan.errors[0])
            needed = self._room_for_unpinned(plan)
            # First by the whole limit, so that other caches give up nothing for a hopeless pin.
            await self._require_room(needed, self._space.quota.capacity)
            async with self._space.sharing.asking(needed, plan.started):
                await self._require_room(needed, self._space.quota.limit)
                added = set(map(self._paths.key_of, plan.tops)) - self._pins.paths
                await self._catalog.change_pins(self._root, add=added)
                report = await self._warmer.fetch(plan, Claim.OPEN)
            if report["shortfall_bytes"]:
                await self._catalog.change_pins(self._root, remove=added)
            return report

    async def _require_room(self, needed: int, limit: int) -> None:
        pinned = (await self._records.call(self._records.ledger.totals)).pinned
        room = limit - (self._space.quota.used - self._catalog.charged) - pinned
        if needed > room:
            raise UserError(
                f"cannot pin: it does not fit. It needs {show_size(needed)}, and the cache "
                f"has {show_size(max(0, room))} beside its other pins: "
                f"{show_size(needed - room)} short"
            )

    async def unpin(self, paths: list[bytes], who: Who) -> Report:
        removed: set[bytes] = set()
        for path in paths:
            key = self._paths.key_of(path)
            if not (under := self._pins_under(key)):
                with tolerate(SOURCE_FAULTS | {errno.EXDEV}):
                    key = self._paths.key(await self._links.resolve(path, who)) or key
            if not (under := under or self._pins_under(key)):
                above = self._pins.covering(key)
                reason = f"it stays for the pin on {os.fsdecode(above)}" if above else None
                raise PathError(path, reason or "it is not pinned")
            removed |= under
        await self._catalog.change_pins(self._root, remove=removed)
        inner = (relative_to(key, self._root) or b"" for key in sorted(removed))
        return {"unpinned": list(map(os.fsdecode, inner))}

    def _pins_under(self, key: bytes) -> set[bytes]:
        return {pin for pin in self._pins.paths if relative_to(pin, key) is not None}

    def _room_for_unpinned(self, plan: Plan) -> int:
        total = 0
        for node in plan.files:
            attrs = node.attrs
            if (key := self._paths.key(node)) and not self._pins.covering(key):
                # A sparse file needs no more than a chunk around each of its blocks.
                size = min(attrs.size, attrs.blocks * 512 + CHUNK) if attrs.blocks else attrs.size
                total += -(-size // BLOCK) * BLOCK
        return total
