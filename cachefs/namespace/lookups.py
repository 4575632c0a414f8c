"""Looking a name up in the cheapest way that is still right."""

import stat

import trio

from cachefs.errors import SourceChanged
from cachefs.file.files import Files
from cachefs.inodes.inodes import Inodes
from cachefs.inodes.node import Directory, Name, Node
from cachefs.inodes.states import State
from cachefs.model import Caller
from cachefs.namespace.negatives import NegativeCache
from cachefs.namespace.refresher import Refresher
from cachefs.namespace.scan_ahead import ScanAhead
from cachefs.source import protected
from cachefs.source.source import Source


class Lookups:
    """Answers from the table, from the negative cache, from a scan, or else from a stat."""

    def __init__(
        self,
        inodes: Inodes,
        files: Files,
        negatives: NegativeCache,
        refresher: Refresher,
        scan_ahead: ScanAhead,
        source: Source,
    ) -> None:
        self._table, self._expiry, self._files = inodes.table, inodes.expiry, files
        self._negatives, self._refresher, self._scan_ahead = negatives, refresher, scan_ahead
        self._source = source

    def may_be_in_the_way(self, at: Name) -> bool:
        """Whether the kernel's lookup may be for mkdir, O_EXCL or the like, which EEXIST would end.

        FUSE does not say. But from Linux 5.11 such a call has the name looked up even if the kernel
        holds it, which gives it away. Otherwise only files, and folders among many in use, are
        taken from a scan: a trip for each would slow every epoch.
        """
        node = at[0].children.get(at[1])
        if node is None or node.state is State.VIRTUAL or self._expiry.is_immutable(node):
            return False
        now = trio.current_time()
        return node.lent > now or not (stat.S_ISREG(node.attrs.mode) or at[0].busy_until > now)

    async def lookup(
        self, folder: Directory, name: bytes, caller: Caller, anew: bool = False
    ) -> Node | None:
        """The node of a name, or None. It must be claimed before the next await."""
        if not anew and (node := self._refresher.fresh(folder, name, caller.who)):
            return node
        at = folder, name
        if protected.is_store(name) or self._negatives.is_missing(at, caller.who):
            return None
        with self._table.holding(folder):
            while True:
                if not await self._source.link.unless_away(lambda: self._learn(at, caller, anew)):
                    is_known, node = await self._refresher.last_known(at, caller.who)
                    if is_known:
                        return node
                    await self._refresher.refresh_name(at, caller)
                node = folder.children.get(name)
                if not node or node.state is not State.CHECKING:
                    return node
                await self._files.await_check(node)
                if folder.children.get(name) is node:
                    return node

    async def lookup_for_kernel(self, at: Name, caller: Caller, anew: bool) -> Node | None:
        """mkdir, link and the like get no second try if the lookup of their new name is sent back.

        So in a folder that has moved, a name that is missing both there and under the old path is
        called missing, which is right whichever the caller meant.

        Nor is a name sent back that the kernel holds. It would only ask again, without resolving
        the path anew, and a change would then pass for a second try and land in the moved folder.
        """
        path = self._table.path(*at)
        try:
            return await self.lookup(*at, caller, anew)
        except SourceChanged:
            if caller.insists:
                raise
            known = at[0].children.get(at[1])
            is_held = known is not None and known.lookups > 0
            if not is_held and await self._source.exists(caller.who, path):
                raise
            node = await self.lookup(*at, caller._replace(insists=True), anew)
            if node and not is_held:
                raise
            return node

    async def _learn(self, at: Name, caller: Caller, anew: bool) -> None:
        began = trio.current_time()
        await self._scan_ahead.before_asking(at, caller.who)
        if (node := self._refresher.fresh(*at, caller.who)) and (not anew or node.checked >= began):
            return
        if self._negatives.is_missing(at, caller.who):
            return
        asked, losses = trio.current_time(), at[0].losses
        await self._refresher.refresh_name(at, caller, anew)
        self._scan_ahead.after_asking(at[0])
        if at[1] not in at[0].children:
            self._negatives.note_missing(at, caller.who, asked, losses)
            await self._scan_ahead.after_miss(at[0], caller.who)
