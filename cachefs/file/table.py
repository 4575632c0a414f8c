"""The files that are in use."""

from typing import TYPE_CHECKING

from cachetools import LRUCache

from cachefs.file.deferred import Deferred
from cachefs.inodes.node import Node
from cachefs.model import Who
from cachefs.native.index import Index

if TYPE_CHECKING:
    from cachefs.file.open_file import OpenFile


class FileTable:
    """Owns which file each node has, and who opened it. An alias has its successor's file."""

    def __init__(self, index: Index, deferred: Deferred) -> None:
        self._index, self._deferred = index, deferred
        self.by_node: dict[int, OpenFile] = {}
        self.due: dict[OpenFile, None] = {}  # those that the next tick must see
        # Whose rights to use if a handle of the fast path turns out to need the source.
        self._last_opener: LRUCache[int, Who] = LRUCache(16384)

    def get(self, node: Node) -> "OpenFile | None":
        if make := self._deferred.by_node.get(node.id):
            make()
        return self.by_node.get(node.id)

    def all(self) -> "list[OpenFile]":
        self._deferred.make_all()
        return list(dict.fromkeys(self.by_node.values()))

    def add(self, node: Node, file: "OpenFile") -> None:
        self.by_node[node.id] = file

    def remove(self, node: Node) -> None:
        del self.by_node[node.id]

    def note_due(self, file: "OpenFile") -> None:
        self.due[file] = None

    def note_seen_to(self, file: "OpenFile") -> None:
        self.due.pop(file, None)

    def has_handles(self, node: Node) -> bool:
        """Whether the kernel has any."""
        file = self.get(node)
        return file.handles.any() if file else self._index.delegation(node.id).opens > 0

    def note_opener(self, number: int, who: Who) -> None:
        self._last_opener[number] = who

    def opener_of(self, node: Node) -> Who:
        """The last whom the source let open it, or else any file in its folder."""
        who = self._index.last_reader(node.id) or self._last_opener.get(node.id)
        return who or self._last_opener.get((node.parent or node).id)

    def opener_in(self, folder: Node) -> Who:
        return self._last_opener.get(folder.id)
