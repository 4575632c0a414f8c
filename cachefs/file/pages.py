"""Dropping the kernel's pages of a file without losing a write.

The kernel copies a write into its page, unlocks the page, and only then sends us the write. If the
page is dropped and read again meanwhile, it holds the old bytes for good. So around a drop we see
every read, and a write that follows a read of its range drops that range again before its reply.

The kernel also pads a file's last page with zeros. When a reply shows it a larger size, it takes
the size first and drops the pages afterwards, so that other readers can get the padding as data.
So when a file grows elsewhere, no reply shows its size until we have dropped the pages. The kernel
then ignores the replies that it was waiting for, so we also tell it the size unasked.
"""

import math
from typing import TYPE_CHECKING

import trio

from cachefs.file.attr_replies import AttrReplies
from cachefs.inodes.inodes import Inodes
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
# During a truncation the kernel writes no dirty page back, and so cannot drop one.
_BEFORE_TRUNCATION_SECONDS = 1.0


class PageCache:
    """Owns the drops of one file's pages that are under way, and the watch on its reads."""

    def __init__(
        self, file: "OpenFile", inodes: Inodes, attr_replies: AttrReplies, spawn: Spawn
    ) -> None:
        self._file, self._kernel, self._expiry = file, inodes.kernel, inodes.expiry
        self._attr_replies, self._spawn = attr_replies, spawn
        self._drops: set[trio.Event] = set()
        self._growths: set[trio.Event] = set()  # that the kernel is being told of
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
    def hide_size(self) -> bool:
        """Whether a reply must not show the file's size yet."""
        return bool(self._growths)

    def mark_stale(self, has_grown: bool = False) -> None:
        """They go now if a handle can read them, and otherwise before the next open returns."""
        file = self._file
        file.node.note_pages_stale()
        if file.handles.any() and (file.handles.readers or file.handles.native()):
            if has_grown:
                self._start_growth()
            elif file.node.pages is PageState.STALE:
                self._start_drop()

    async def until_size_shows(self) -> None:
        """Not for a request that has locked a page."""
        while self._growths:
            await next(iter(self._growths)).wait()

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

    async def before_truncation_reply(self) -> None:
        """A size that we are telling the kernel must not arrive after this one."""
        with trio.move_on_after(_BEFORE_TRUNCATION_SECONDS):
            await self.until_size_shows()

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

    def _start_growth(self) -> None:
        file, node, size = self._file.hold(), self._file.node, self._file.attrs.size

        async def grow() -> None:
            try:
                await dropped.wait()
                if file.attrs.size >= size:
                    await self._kernel.extend(node.id, size)
            finally:
                self._growths.remove(done)
                self._expiry.release(node)
                file.changed()
                done.set()
                file.release()

        self._growths.add(done := trio.Event())
        self._expiry.withhold(node)
        dropped = self._start_drop()
        self._spawn(grow)

    def _start_drop(self, offset: int = 0, length: int = 0) -> trio.Event:
        file, is_whole = self._file, not offset and not length
        self._drops.add(done := trio.Event())
        if is_whole:
            file.node.note_pages_dropped()
        self._watch(math.inf if file.handles.writers else self._watch_until)
        waits = is_whole and not self._growths and self._attr_replies.is_under_way(file.node)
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
