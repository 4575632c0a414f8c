"""cachefs restore: list and bring back what --protect kept, with the caller's own rights."""

import os

from cachefs.admin.report import Report
from cachefs.config import Config
from cachefs.errors import PathError, UserError, about
from cachefs.inodes.inodes import Inodes
from cachefs.model import Who
from cachefs.source.protected import OVERWRITTEN, Kept
from cachefs.source.source import Source


class Restorer:
    """Chooses among the kept versions. source/ moves them."""

    def __init__(self, config: Config, inodes: Inodes, source: Source) -> None:
        self._read_only, self._inodes, self._source = config.read_only, inodes, source

    async def list_kept(self, path: bytes, who: Who) -> list[Report]:
        return [
            {
                "id": kept.id,
                "path": os.fsdecode(kept.path),
                "size": kept.size,
                "kept_at": kept.kept_at,
                "reason": kept.reason,
            }
            for kept in await self._find(path, who)
        ]

    async def restore(self, top: bytes, who: Who, wanted: object) -> Report:
        """`wanted` is an id, or None for the newest version of each file."""
        if self._read_only:
            raise UserError("the mount is read-only")
        found = reversed(await self._find(top, who))
        newest = {kept.path: kept for kept in found if wanted in (None, kept.id)}
        if not newest:
            raise PathError(top, "nothing is kept for it" + (" with this id" if wanted else ""))
        restored, taken = [], []
        for path, kept in sorted(newest.items()):
            with about(path):
                try:
                    # Of a folder's files most were overwritten on purpose.
                    replaces = path == top and kept.reason == OVERWRITTEN
                    await self._source.restore(who, kept, replaces)
                except FileExistsError:
                    taken.append(path)
                    continue
            await self._announce(path)
            restored.append(path)
        if not restored:
            reason = "it exists; move it away first"
            raise PathError(taken[0], reason)
        return {
            "restored": list(map(os.fsdecode, restored)),
            "skipped": list(map(os.fsdecode, taken)),
        }

    async def _find(self, path: bytes, who: Who) -> list[Kept]:
        with about(path):
            return await self._source.find_kept(who, path)

    async def _announce(self, path: bytes) -> None:
        """Make the restored name show at once, whatever was remembered of it."""
        folder, name = self._inodes.invalidator.expect_new(path)
        if replaced := folder.children.get(name):
            self._inodes.expiry.expire(replaced)
        await self._source.link.unless_away(
            lambda: self._inodes.kernel.expire_names([(folder.id, name)])
        )
