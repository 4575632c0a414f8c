"""Showing the kernel that a file has grown elsewhere, without letting a reader get zeros.

The kernel pads a file's last page with zeros. When a reply shows it a larger size, it takes the
size first and drops the pages afterwards, and meanwhile other readers get the padding as data. So
we drop the pages first, and no reply shows the size until then. But the kernel ignores the replies
that it had asked for before a drop, and a read that waits for one would end at the old size. So
after the drop we tell it the size unasked.
"""

from typing import TYPE_CHECKING

import trio

from cachefs.inodes.inodes import Inodes
from cachefs.inodes.node import Node
from cachefs.model import Spawn

if TYPE_CHECKING:
    from cachefs.file.open_file import OpenFile

# During a truncation the kernel writes no dirty page back, and a notification may wait for one.
_BEFORE_TRUNCATION_SECONDS = 1.0


class Growth:
    """Owns the new sizes of one file that the kernel is being told of."""

    def __init__(self, file: "OpenFile", inodes: Inodes, spawn: Spawn) -> None:
        self._file, self._inodes, self._spawn = file, inodes, spawn
        # Each with its size, or None if a truncation has outdated that.
        self._under_way: dict[trio.Event, int | None] = {}
        self._sent: set[trio.Event] = set()

    @property
    def hides_size(self) -> bool:
        return bool(self._under_way)

    def begin(self) -> None:
        """The file has just got larger attributes."""
        file, done = self._file, trio.Event()
        if not file.pages.have_readers:
            return file.pages.mark_stale()
        self._under_way[done] = file.attrs.size
        self._inodes.expiry.withhold(file.node)
        self._spawn(self._tell, file.hold(), file.node, file.pages.drop_at_once(), done)

    async def until_size_shows(self) -> None:
        """Not for a request that has locked a page, nor for a truncation."""
        while self._under_way:
            await next(iter(self._under_way)).wait()

    async def before_truncation_reply(self) -> None:
        """That reply has a newer size, which none of ours may follow."""
        self._under_way = dict.fromkeys(self._under_way)
        with trio.move_on_after(_BEFORE_TRUNCATION_SECONDS):
            for done in list(self._sent):
                await done.wait()

    async def _tell(
        self, file: "OpenFile", node: Node, dropped: trio.Event, done: trio.Event
    ) -> None:
        try:
            await dropped.wait()
            if (size := self._under_way[done]) and size <= file.attrs.size:
                self._sent.add(done)
                await self._inodes.kernel.extend(node.id, size)
        finally:
            del self._under_way[done]
            self._sent.discard(done)
            self._inodes.expiry.release(node)
            file.changed()
            done.set()
            file.release()
