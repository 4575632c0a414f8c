"""Changes of ours that move a file's ctime and leave its bytes alone, so that it stays cached."""

import contextlib
import stat
from collections.abc import AsyncIterator

import trio

from cachefs.errors import SOURCE_FAULTS, tolerate
from cachefs.file.access import Access
from cachefs.file.lifecycle import Lifecycle
from cachefs.file.node import Directory, Node
from cachefs.file.open_file import OpenFile, OpenFiles
from cachefs.file.state import Event
from cachefs.file.writing import Restamp, Writing
from cachefs.fs.nodes import Tree
from cachefs.native.index import Index
from cachefs.source.anchors import Anchors
from cachefs.source.source import Stamps


class OwnChange:
    def __init__(self, node: Node, file: OpenFile | None, restamp: Restamp | None) -> None:
        self._node, self._file, self._restamp = node, file, restamp

    @property
    def node(self) -> Node:
        """The one that has the file's names now."""
        return self._file.node if self._file else self._node

    async def restamp(self, stamps: Stamps) -> None:
        if self._restamp:
            return await self._restamp(*stamps)
        self._node.packed = stamps[1].pack()
        if isinstance(self._node, Directory):
            self._node.attrs_checked = trio.current_time()


class OwnChanges:
    def __init__(
        self,
        tree: Tree,
        files: OpenFiles,
        lifecycle: Lifecycle,
        access: Access,
        writing: Writing,
        index: Index,
        anchors: Anchors,
    ) -> None:
        self._tree, self._files, self._lifecycle = tree, files, lifecycle
        self._access, self._writing, self._index, self._anchors = access, writing, index, anchors

    @contextlib.asynccontextmanager
    async def to(self, node: Node) -> AsyncIterator[OwnChange]:
        attrs = node.attrs
        with self._tree.holding(node), self._tree.changing(attrs.identity):
            if not stat.S_ISREG(attrs.mode):
                yield OwnChange(node, None, None)
                return
            with self._files.holding(node) as file:
                async with self._writing.restamping(file) as restamp:
                    yield OwnChange(node, file, restamp)

    def outlives_name(self, node: Node) -> bool:
        """Whether it has users or other links."""
        if isinstance(node, Directory):
            return False
        is_used = self._files.get(node) is not None or self._index.delegation(node.id).opens > 0
        return is_used or node.attrs.nlink > 1

    async def prepare_for_loss(self, node: Node) -> None:
        """Within `to`, for a file that is about to lose a name, or may lose a right."""
        if not (file := self._files.get(node)):
            return
        if not self._files.has_handles(file):
            if file.users == 1 and not file.awaited_opens:
                file.close_reader()
            return
        file.keeps_reader = True
        has_readers = self._files.has_read_only_handles(file)
        if not (file.reader if has_readers else self._access.descriptor(file)):
            with tolerate(SOURCE_FAULTS):  # its handles will have no other way to reach it
                await self._access.connect(file)

    def note_deleted(self, node: Node, is_last_name: bool) -> None:
        """We took the last name that we know of."""
        attrs = node.attrs
        if isinstance(node, Directory):
            self._anchors.drop(attrs.identity)
        if is_last_name and stat.S_ISREG(attrs.mode):
            self._lifecycle.offer(node, Event.STAMPED, attrs._replace(nlink=0))
        elif is_last_name:
            node.packed = attrs._replace(nlink=0).pack()
        self._lifecycle.note_name_lost(node)
