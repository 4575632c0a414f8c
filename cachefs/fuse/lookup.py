"""LOOKUP. FUSE does not say which call it is for, so that is inferred from what came before."""

import stat

from pyfuse3 import EntryAttributes, RequestContext

from cachefs.config import Config
from cachefs.fuse.entries import Entries
from cachefs.fuse.guard import Guard
from cachefs.fuse.relink import Relinker
from cachefs.fuse.sent_back import Call, Request
from cachefs.inodes.node import Directory, Name, Node
from cachefs.model import Caller, Identity, Spawn
from cachefs.vfs.vfs import Vfs

_PREPARATIONS = 16  # of a name that keeps being deleted and made again


class KernelLookups:
    """Answers the kernel's lookups, and prepares for the call that will follow."""

    def __init__(
        self, config: Config, vfs: Vfs, guard: Guard, entries: Entries, spawn: Spawn
    ) -> None:
        self._vfs, self._table, self._namespace = vfs, vfs.inodes.table, vfs.namespace
        self._guard, self._entries, self._shared = guard, entries, config.shared
        self._relinker = Relinker(vfs.inodes, spawn)

    async def answer(self, folder: int, name: bytes, ctx: RequestContext) -> EntryAttributes:
        if doomed := self._vfs.open_watch.take_doomed(name):
            entry = self._entries.claim(doomed)
            entry.st_mode, entry.entry_timeout = stat.S_IFIFO, 0
            return entry
        request = Request(Call.LOOKUP, (folder,), (name,))
        with self._guard.sent_back.trying(ctx.pid, request) as insists:
            return await self._answer(folder, name, ctx, insists)

    async def _answer(
        self, folder: int, name: bytes, ctx: RequestContext, insists: bool
    ) -> EntryAttributes:
        namespace, sent_back, thread = self._namespace, self._guard.sent_back, ctx.pid
        with self._guard.change():
            at, caller = (self._table.directory(folder), name), self._guard.caller(ctx, insists)
            namespace.scan_ahead.note_lookups(at[0], caller.who)
            again = sent_back.get(thread) if caller.insists else None
            is_opening = again is not None and again.is_opening
            prepares = again is not None and (is_opening or not self._is_file(again.looked_up))
            anew = not self._shared and namespace.lookups.may_be_in_the_way(at)
            # A second try follows its folders wherever they are, so they must be the right ones.
            anew |= (
                insists
                and (known := at[0].children.get(name)) is not None
                and not self._is_file(known.id)
            )
            node = None if is_opening or anew else namespace.refresher.fresh(*at, caller.who)
            node = None if prepares and node and self._is_file(node.id) else node
        if node is None:
            with self._guard.question(thread):
                node = await self._look_up(at, caller, anew, prepares, is_opening)
        sent_back.note_lookup(thread, (folder, name), node, insists)
        if node is None:
            missing = EntryAttributes()
            missing.entry_timeout = namespace.negatives.lend(at)
            return missing
        if caller.who:
            self._note_allowed(at, node, caller.who, thread)
            if stat.S_IFMT(node.attrs.mode) in (stat.S_IFIFO, stat.S_IFSOCK):
                with self._guard.question(thread), self._table.holding(node):
                    await self._vfs.access.permissions.check_endpoint(node, thread, caller)
                    return self._entries.claim(node)
        if self._vfs.files.hides_size(node):
            with self._guard.question(thread):
                return await self._entries.claim_file(node)
        return self._entries.claim(node)

    def _note_allowed(self, at: Name, node: Node, who: Identity, thread: int) -> None:
        access = self._vfs.access
        if (node.parent, node.name) == at:
            access.passes.note_lookup(thread, who, node, access.cache.looked_up_at(at, who))
        if isinstance(node, Directory):
            self._relinker.allowed(node, who)

    async def _look_up(
        self, at: Name, caller: Caller, anew: bool, prepares: bool, is_opening: bool
    ) -> Node | None:
        (folder, name), lookups = at, self._namespace.lookups
        try:
            node = await lookups.lookup_for_kernel(at, caller, anew)
        except PermissionError:
            if caller.who and isinstance(known := folder.children.get(name), Directory):
                self._relinker.refused(known, caller.who)
                self._table.take_back(known)  # so that the relinker sees its next visitor
            raise
        for _ in range(_PREPARATIONS if prepares else 0):
            if not (node and self._is_file(node.id)):
                break
            with self._table.holding(folder):
                if ready := await self._vfs.retry.prepare(at, caller.who, is_opening):
                    return ready
                node = await lookups.lookup(folder, name, caller)
        return node

    def _is_file(self, number: int) -> bool:
        return (node := self._table.nodes.get(number)) is not None and stat.S_ISREG(node.attrs.mode)
