"""Showing the kernel that a file has grown elsewhere, without letting a reader get zeros.

The kernel pads a file's last page with zeros. When a reply shows it a larger size, it takes the
size first and drops the pages afterwards, and meanwhile other readers get the padding as data. So
we drop the pages first, and no reply shows the size until then. But the kernel ignores the replies
that it had asked for before a drop, and a read that waits for one would end at the old size. So
after the drop we tell it the size unasked.
"""

import dataclasses
from typing import TYPE_CHECKING

import trio

from cachefs.inodes.inodes import Inodes
from cachefs.inodes.node import Node
from cachefs.model import Spawn

if TYPE_CHECKING:
    from cachefs.file.open_file import OpenFile

# During a truncation the kernel writes no dirty page back, and a notification may wait for one.
_BEFORE_TRUNCATION_SECONDS = 1.0


@dataclasses.dataclass(eq=False)
class _NewSize:
    size: int
    is_sent: bool = False
    is_outdated: bool = False
    done: trio.Event = dataclasses.field(default_factory=trio.Event)


class Growth:
    """Owns the new sizes of one file that the kernel is being told of."""

    def __init__(self, file: "OpenFile", inodes: Inodes, spawn: Spawn) -> None:
        self._file, self._inodes, self._spawn = file, inodes, spawn
        self._under_way: list[_NewSize] = []

    @property
    def hides_size(self) -> bool:
        return bool(self._under_way)

    def begin(self) -> None:
        """The file may be larger than the kernel knows."""
        file = self._file
        if not file.pages.have_readers:
            return file.pages.mark_stale()
        self._under_way.append(new := _NewSize(file.visible_attrs().size))
        self._inodes.expiry.withhold(file.node)
        self._spawn(self._tell, file.hold(), file.node, file.pages.drop_at_once(), new)

    async def until_size_shows(self) -> None:
        """A read, a write or a truncation must not call this, since the drop may wait for them."""
        while self._under_way:
            await self._under_way[0].done.wait()

    async def before_truncation_reply(self) -> None:
        """That reply has a newer size, so ours should come before it or not at all."""
        for new in self._under_way:
            new.is_outdated = True
        with trio.move_on_after(_BEFORE_TRUNCATION_SECONDS):
            for new in [new for new in self._under_way if new.is_sent]:
                await new.done.wait()

    async def _tell(self, file: "OpenFile", node: Node, dropped: trio.Event, new: _NewSize) -> None:
        try:
            await dropped.wait()
            if not new.is_outdated and 0 < new.size <= file.visible_attrs().size:
                new.is_sent = True
                await self._inodes.kernel.extend(node.id, new.size)
        finally:
            self._under_way.remove(new)
            self._inodes.expiry.release(node)
            file.changed()
            new.done.set()
            file.release()
