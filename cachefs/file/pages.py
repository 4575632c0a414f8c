"""Dropping the kernel's pages of a file without losing a write.

The kernel copies a write into its page, unlocks the page, and only then sends us the write. If the
page is dropped and read again meanwhile, it holds the old bytes for good. So around a drop we see
every read, and a write that follows a read of its range drops that range again before its reply.
"""

import math
from typing import TYPE_CHECKING

import trio

from cachefs.file.attr_replies import AttrReplies
from cachefs.inodes.kernel import Kernel
from cachefs.inodes.node import PageState
from cachefs.inodes.states import FOLLOWS_SOURCE
from cachefs.model import NEVER, Spawn

if TYPE_CHECKING:
    from cachefs.file.open_file import OpenFile

# Dropping more would hold up the event loop.
_INLINE_BYTES = 8 << 20
# A write that the kernel had begun at a drop has reached us by then.
_WATCH_SECONDS = 1.0
# A page that the write covers in part may stay locked until the reply.
_BEFORE_REPLY_SECONDS = 0.05


class PageCache:
    """Owns the drops of one file's pages that are under way, and the watch on its reads."""

    def __init__(
        self, file: "OpenFile", kernel: Kernel, attr_replies: AttrReplies, spawn: Spawn
    ) -> None:
        self._file, self._kernel = file, kernel
        self._attr_replies, self._spawn = attr_replies, spawn
        self._drops: set[trio.Event] = set()
        self._watch_until = NEVER
        self._watched_reads: tuple[int, int] | None = None  # their span, since the last write

    @property
    def are_stale(self) -> bool:
        return self._file.node.pages is PageState.STALE or bool(self._drops)

    @property
    def are_watched(self) -> bool:
        """Whether every read must come to Python."""
        return self._watch_until > NEVER

    @property
    def are_quiet(self) -> bool:
        return not (self._drops or self.are_watched)

    @property
    def have_readers(self) -> bool:
        handles = self._file.handles
        return handles.any() and bool(handles.readers or handles.native())

    def mark_stale(self) -> None:
        """They go now if a handle can read them, and otherwise before the next open returns."""
        node = self._file.node
        node.note_pages_stale()
        if node.pages is PageState.STALE and self.have_readers:
            self._start_drop()

    def drop_at_once(self) -> trio.Event:
        """Also if that voids a reply under way. The event is set when they are gone."""
        return self._start_drop(spares_replies=False)

    async def make_current(self) -> None:
        file = self._file
        while self.are_stale:
            if self._drops:
                await next(iter(self._drops)).wait()
            elif file.attrs.size > _INLINE_BYTES or file.handles.any():
                self._start_drop()
            else:
                self._kernel.drop_idle_pages(file.node.id)
                file.node.note_pages_dropped()
                file.changed()

    async def write_back(self) -> None:
        """Have the kernel send us what was written to mappings. Only a drop makes it do so."""
        if self._file.handles.writers and self._file.handles.readers:
            if not self._drops:
                self.mark_stale()
            await self.make_current()

    def note_read(self, offset: int, size: int) -> None:
        if self._file.handles.writers and (self.are_watched or self._file.state in FOLLOWS_SOURCE):
            start, end = self._watched_reads or (offset, offset)
            self._watched_reads = min(start, offset), max(end, offset + size)

    async def before_write_reply(self, offset: int, size: int, moved: bool) -> None:
        """`moved` says that an append landed elsewhere than at the kernel's `offset`."""
        read, self._watched_reads = self._watched_reads, None
        if moved or (read and read[0] < offset + size and offset < read[1]):
            until = self._watch_until
            with trio.move_on_after(_BEFORE_REPLY_SECONDS):
                await self._start_drop(offset, 0 if moved else size).wait()
                if until < math.inf and not self._drops:
                    # No other write can have begun, so this drop needs no watch of its own.
                    self._watch(until)

    def tick(self, now: float) -> None:
        if NEVER < self._watch_until < now:
            self._watch(NEVER)

    def _watch(self, until: float) -> None:
        self._watch_until = until
        self._file.changed()

    def _start_drop(
        self, offset: int = 0, length: int = 0, spares_replies: bool = True
    ) -> trio.Event:
        file, is_whole = self._file, not offset and not length
        self._drops.add(done := trio.Event())
        if is_whole:
            file.node.note_pages_dropped()
        self._watch(math.inf if file.handles.writers else self._watch_until)
        waits = is_whole and spares_replies and self._attr_replies.is_under_way(file.node)
        self._spawn(self._drop, file.hold(), done, offset, length, waits)
        return done

    async def _drop(
        self, file: "OpenFile", done: trio.Event, offset: int, length: int, waits: bool
    ) -> None:
        try:
            if waits:
                await self._attr_replies.let_pass(file.node)
            await self._kernel.drop_pages(file.node.id, offset, length)
        finally:
            self._drops.remove(done)
            is_last = not self._drops and self.are_watched
            self._watch(trio.current_time() + _WATCH_SECONDS if is_last else self._watch_until)
            done.set()
            file.release()
