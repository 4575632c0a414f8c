"""Changes of ours that move a file's ctime and leave its bytes alone, so that it stays cached."""

import contextlib
import stat
from collections.abc import AsyncIterator

import trio

from cachefs.file.files import Files
from cachefs.file.open_file import OpenFile
from cachefs.file.writes import Restamp
from cachefs.inodes.node import Directory, Node
from cachefs.source.mutations import Stamps


class StatusChange:
    """One such change: a chmod, a link, a rename or the like."""

    def __init__(self, node: Node, file: OpenFile | None, restamp: Restamp | None) -> None:
        self._node, self._file, self._restamp = node, file, restamp

    @property
    def node(self) -> Node:
        """The one that has the file's names now."""
        return self._file.node if self._file else self._node

    def decide_on_a_check(self) -> bool:
        """Whether the stamps from before it must be the server's, so that it hides no change."""
        if not self._file:
            return False
        if not (is_needed := self._file.writes.needs_the_server):
            self._file.provisional.note_unwatched_write()
        return is_needed

    async def prepare_for_loss(self) -> None:
        """Of a name, or perhaps of a right."""
        if self._file:
            await self._file.source.prepare_for_loss()

    async def restamp(self, stamps: Stamps) -> None:
        if self._restamp:
            return await self._restamp(*stamps)
        self._node.set_attrs(stamps[1])
        if isinstance(self._node, Directory):
            self._node.note_attrs_checked(trio.current_time())


@contextlib.asynccontextmanager
async def changing_status(files: Files, node: Node) -> AsyncIterator[StatusChange]:
    attrs, inodes = node.attrs, files.inodes
    with inodes.table.holding(node), inodes.own_changes.under_way(attrs.identity):
        if not stat.S_ISREG(attrs.mode):
            yield StatusChange(node, None, None)
            return
        with files.holding(node) as file:
            async with file.writes.restamping() as restamp:
                yield StatusChange(node, file, restamp)
