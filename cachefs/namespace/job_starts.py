"""A job sees all that was done before it started, also on a mount that was there already."""

import contextlib

import trio

from cachefs.errors import SourceChanged
from cachefs.inodes.inodes import Inodes
from cachefs.inodes.node import ROOT, Directory, Name
from cachefs.model import Caller
from cachefs.namespace.lookups import Lookups

_SLACK_SECONDS = 1.0  # the kernel starts a timeout only when it has read our reply
_CHECKERS = 16


class JobStarts:
    """Puts all that is known in doubt when a job starts."""

    def __init__(self, inodes: Inodes, lookups: Lookups) -> None:
        self._inodes, self._kernel = inodes, inodes.kernel
        self._lookups = lookups

    async def begin(self) -> None:
        """One deadline ends what we know. Only what the kernel holds now is expired by name."""
        table, expiry = self._inodes.table, self._inodes.expiry
        expiry.note_new_job()
        await table.until_restored()
        cutoff = trio.current_time() - _SLACK_SECONDS
        lent = {node for node in table.nodes.values() if node.lent > cutoff}
        folders: list[tuple[Name, Directory]] = []
        names = [at for at in table.take_lost_names() if at[0].children.get(at[1]) not in lent]
        self._kernel.expire_attrs(ROOT)
        for node in lent:
            if expiry.is_immutable(node):
                continue
            if isinstance(node, Directory):
                self._kernel.expire_attrs(node.id)
                if not self._kernel.expires_folders:
                    folders += [(at, node) for at in table.names(node)]
                    continue
            names += table.names(node)
        async with trio.open_nursery() as nursery:
            for _ in range(min(_CHECKERS, len(folders))):
                nursery.start_soon(self._find_gone, folders, names)
        await self._inodes.invalidator.expire_in_kernel(names)

    async def _find_gone(self, folders: list[tuple[Name, Directory]], gone: list[Name]) -> None:
        """An old kernel ends the mounts on a name that it forgets, so it keeps the true ones."""
        while folders:
            at, folder = folders.pop()
            with contextlib.suppress(SourceChanged, PermissionError):
                if await self._lookups.lookup(*at, Caller(), anew=True) is not folder:
                    gone.append(at)
