"""Opening files: who may, and which kind of handle they get."""

import errno
import os
from typing import NamedTuple

import trio

from cachefs.access.access import Access
from cachefs.errors import SourceChanged
from cachefs.file.files import Files
from cachefs.file.handles import Handle
from cachefs.file.open_file import OpenFile
from cachefs.inodes.node import Node
from cachefs.inodes.states import CACHING, FOLLOWS_SOURCE, RETIRED, Event, State
from cachefs.model import NEVER, Caller, may_read, may_write
from cachefs.native.index import joined_to
from cachefs.quirks.quirks import Quirks
from cachefs.vfs.estale_retry import EstaleRetry, check_current
from cachefs.vfs.preparing import Preparer


class Opened(NamedTuple):
    fh: int
    direct: bool = False  # every read and write comes to us


class Opener:
    """Takes an open from the check of its rights to a handle of Python or of the fast path."""

    def __init__(
        self,
        files: Files,
        access: Access,
        retry: EstaleRetry,
        preparer: Preparer,
        quirks: Quirks,
    ) -> None:
        self._files, self._kernel, self._index = files, files.inodes.kernel, files.cache.index
        self._access, self._retry = access, retry
        self._preparer, self._quirks = preparer, quirks

    async def open(self, node: Node, flags: int, caller: Caller) -> Opened:
        if flags & os.O_TRUNC and not may_write(flags):
            flags |= os.O_RDWR
        if caller.insists and (node.state in RETIRED or may_write(flags)):
            await self._retry.revive(node)
        was_open = (known := self._files.get(node)) is not None and known.copy.is_loaded
        self._retry.check(node, may_write(flags), caller)
        with self._files.holding(node) as file:
            await file.writes.recall()
            attrs, allowed_at = file.attrs, await self._check_right(node, file, flags, caller)
            opened = await self._open(node, file, flags, caller, was_open)
            if file.attrs.size != attrs.size:
                self._kernel.expire_attrs(node.id)
            if caller.who:
                self._access.passes.note_open(caller.who, node, attrs, allowed_at)
            return opened

    async def _check_right(self, node: Node, file: OpenFile, flags: int, caller: Caller) -> float:
        if not caller.who:
            await self._access.permissions.check_mounters_open(file, flags, caller)
            return NEVER
        allowed_at = await self._access.permissions.check_open(file.node, flags, caller)
        self._files.table.note_opener(node.id, caller.who)
        return allowed_at

    async def _open(
        self, node: Node, file: OpenFile, flags: int, caller: Caller, was_open: bool
    ) -> Opened:
        file.source.act_as(caller.who if may_read(flags) else file.source.who or caller.who)
        await self._preparer.bring_up_to_date(file, caller)
        # Pages of a file that left the cache go too, so that what the counters say is so.
        # A reader that reopens it for each record keeps what the kernel has read ahead.
        if not was_open and not (file.copy.entry and file.copy.entry.is_complete):
            if not (file.handles.count or file.handles.opens_to_read) and file.state in CACHING:
                file.pages.mark_stale()
        await self._quirks.before_open(file, flags, caller)
        fetched = 0
        if not may_write(flags) and not file.memory.is_used:
            fetched = await self._preparer.prepare_to_read(file, caller, recheck=was_open)
            if fh := await self._preparer.open_natively(node, file, caller, fetched):
                return Opened(fh)
        joins = self._retry.may_join_passthrough(node, flags, caller)
        if file.node is not node and not joins:
            raise SourceChanged
        handle = self._files.handles.begin(file, flags, caller.who)
        try:
            if not joins:
                self._retry.leave_passthrough(file, caller)
            await self._prepare_handle(handle, caller)
        except BaseException:
            self._files.handles.abandon(handle)
            raise
        if joins:
            fh = self._files.handles.hand_over(handle, is_direct=True)
            return Opened(joined_to(fh, self._index.open(node.id)), True)
        self._index.count_fetched(node.id, fetched)
        return self.hand_over(handle)

    def hand_over(self, handle: Handle) -> Opened:
        is_direct = self._is_direct(handle.file)
        return Opened(self._files.handles.hand_over(handle, is_direct), is_direct)

    def _is_direct(self, file: OpenFile) -> bool:
        return self._kernel.maps_direct_files and _skips_pages(file, file.handles.writers)

    async def _prepare_handle(self, handle: Handle, caller: Caller) -> None:
        file, writes = handle.file, may_write(handle.flags)
        if writes and not file.memory.is_used:
            await self._prepare_to_write(handle, caller)
        elif handle.flags & os.O_TRUNC:
            file.memory.truncate(0)
        if not self._is_direct(file):
            if _skips_pages(file, file.handles.writers - writes):
                file.pages.mark_stale()
            await file.pages.make_current()
        check_current(file, caller)

    async def _prepare_to_write(self, handle: Handle, caller: Caller) -> None:
        async def open_writer() -> None:
            await handle.writer(insist=caller.insists)
            await handle.prepare_for_mapping()

        file = handle.file
        if handle.flags & os.O_TRUNC:
            await open_writer()
            return await self._empty(handle, caller)
        try:
            # Many readers open for writing. If they can be served, an outage must not stop them.
            if may_read(handle.flags) and file.copy.entry and file.copy.entry.is_complete:
                await self._files.source.link.unless_away(open_writer)
            else:
                await open_writer()
        except OSError as error:
            if error.errno != errno.EROFS:
                raise
            if not await self._quirks.opens_to_write_in_vain(file.node, caller.who):
                raise
        if may_read(handle.flags):
            await self._preparer.prepare_to_read(file, caller, recheck=False)

    async def _empty(self, handle: Handle, caller: Caller) -> None:
        check_current(file := handle.file, caller)
        # Kernels before 5.18 keep the pages of a file that an open truncates.
        file.pages.mark_stale()
        await file.pages.make_current()
        if file.state is State.SETTLING and file.handles.count == 1:
            # Every byte will be ours, so it does not matter who wrote it a moment ago.
            file.apply(Event.RESTED)
        with trio.CancelScope(shield=True):
            await handle.truncate(0)


def _skips_pages(file: OpenFile, writers: int) -> bool:
    """Whether a handle must see each change made elsewhere. Beside writers, that takes a drop."""
    return file.state is State.BYPASSED or (file.state in FOLLOWS_SOURCE and not writers)
