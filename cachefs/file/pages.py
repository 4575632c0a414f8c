"""Dropping the kernel's pages of a file without losing a write.

The kernel copies a write into its page, unlocks the page, and only then sends us the write. If the
page is dropped and read again meanwhile, it holds the old bytes for good. So around a drop we see
every read, and a write that follows a read of its range drops that range again before its reply.
"""

import math

import trio

from cachefs.file.attr_replies import AttrReplies
from cachefs.file.node import Kernel, Node, Pages
from cachefs.file.open_file import OpenFile, OpenFiles
from cachefs.file.state import FOLLOWS_SOURCE
from cachefs.model import NEVER, Spawn

# Dropping more would hold up the event loop.
_INLINE_BYTES = 8 << 20
# A write that the kernel had begun at a drop has reached us by then.
_WATCH_SECONDS = 1.0
# A page that the write covers in part may stay locked until the reply.
_BEFORE_REPLY_SECONDS = 0.05


class PageCache:
    def __init__(
        self, kernel: Kernel, attr_replies: AttrReplies, files: OpenFiles, spawn: Spawn
    ) -> None:
        self._attr_replies = attr_replies
        self._kernel, self._files, self._spawn = kernel, files, spawn

    def mark_used(self, node: Node) -> None:
        """The node may be opened from now on."""
        if node.pages is Pages.NONE:
            node.pages = Pages.CURRENT

    def mark_stale(self, node: Node) -> None:
        """They go now if the node has handles, and otherwise before its next open returns."""
        if node.pages is not Pages.NONE:
            node.pages = Pages.STALE
            if (file := self._files.get(node)) and self._files.has_handles(file):
                self._start_drop(file)

    async def make_current(self, file: OpenFile) -> None:
        while file.node.pages is Pages.STALE or file.drops:
            if file.drops:
                await next(iter(file.drops)).wait()
            elif file.attrs.size > _INLINE_BYTES or self._files.has_handles(file):
                self._start_drop(file)
            else:
                self._kernel.drop_idle_pages(file.node.id)
                file.node.pages = Pages.CURRENT
                file.changed()

    async def write_back(self, file: OpenFile) -> None:
        """Have the kernel send us what was written to mappings. Only a drop makes it do so."""
        if file.writers and file.readers:
            if not file.drops:
                self.mark_stale(file.node)
            await self.make_current(file)

    def expect_drop(self, file: OpenFile) -> None:
        """The kernel drops pages by itself when it learns a size that it did not expect."""
        if file.writers > file.opening and not file.drops:
            file.watch_reads_until = trio.current_time() + _WATCH_SECONDS
            file.changed()

    def note_read(self, file: OpenFile, offset: int, size: int) -> None:
        if file.writers and (file.watch_reads_until > NEVER or file.state in FOLLOWS_SOURCE):
            start, end = file.watched_reads or (offset, offset)
            file.watched_reads = min(start, offset), max(end, offset + size)

    async def before_write_reply(self, file: OpenFile, offset: int, size: int, moved: bool) -> None:
        """`moved` says that an append landed elsewhere than at the kernel's `offset`."""
        read, file.watched_reads = file.watched_reads, None
        if moved or (read and read[0] < offset + size and offset < read[1]):
            watch_until = file.watch_reads_until
            with trio.move_on_after(_BEFORE_REPLY_SECONDS):
                await self._start_drop(file, offset, 0 if moved else size).wait()
                if watch_until < math.inf and not file.drops:
                    # No other write can have begun, so this drop needs no watch of its own.
                    file.watch_reads_until = watch_until
                    file.changed()

    def tick(self, file: OpenFile) -> None:
        if NEVER < file.watch_reads_until < trio.current_time():
            file.watch_reads_until = NEVER
            file.changed()

    def _start_drop(self, file: OpenFile, offset: int = 0, length: int = 0) -> trio.Event:
        file.drops.add(done := trio.Event())
        if not offset and not length:
            file.node.pages = Pages.CURRENT
        if file.writers:
            file.watch_reads_until = math.inf
        file.changed()
        waits = not offset and not length and self._attr_replies.is_under_way(file.node)
        self._spawn(self._drop, self._files.acquire(file.node), done, offset, length, waits)
        return done

    async def _drop(
        self, file: OpenFile, done: trio.Event, offset: int, length: int, waits: bool
    ) -> None:
        try:
            if waits:
                await self._attr_replies.let_pass(file.node)
            await self._kernel.drop_pages(file.node.id, offset, length)
        finally:
            file.drops.remove(done)
            if not file.drops and file.watch_reads_until > NEVER:
                file.watch_reads_until = trio.current_time() + _WATCH_SECONDS
            file.changed()
            done.set()
            self._files.release(file)
