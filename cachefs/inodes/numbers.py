"""Inode numbers. A node's id is its file's inode number, unless another node has that id."""

from typing import NamedTuple

import xxhash

from cachefs.inodes.node import Node
from cachefs.model import Attrs


def natural_number(attrs: Attrs) -> int:
    if attrs.ino and (attrs.dev or attrs.ino >> 62):
        return xxhash.xxh3_64_intdigest(b"%d:%d" % attrs.identity) >> 2
    return attrs.ino


class Numbers(NamedTuple):
    natural: int
    shown: int  # its `st_ino`, which an alias shares
    lock: int  # the `st_ino` of its file's first node


class InodeNumbers:
    """Owns the numbers of the few nodes whose id is not their file's inode number."""

    def __init__(self) -> None:
        self._by_id: dict[int, Numbers] = {}
        self._latest: dict[int, Node] = {}  # by natural number

    def of(self, node: Node) -> Numbers:
        return self._by_id.get(node.id) or Numbers(node.id, node.id, node.id)

    def shown(self, node: Node) -> int:
        return self._by_id[node.id].shown if node.id in self._by_id else node.id

    def for_locks(self, node: Node) -> int:
        return self._by_id[node.id].lock if node.id in self._by_id else node.id

    def latest(self, natural: int) -> Node | None:
        return self._latest.get(natural)

    def set(self, node: Node, numbers: Numbers) -> None:
        self._latest[numbers.natural], self._by_id[node.id] = node, numbers

    def drop(self, node: Node) -> bool:
        """Returns whether it had numbers of its own."""
        numbers = self._by_id.pop(node.id, None)
        if numbers and self._latest.get(numbers.natural) is node:
            del self._latest[numbers.natural]
        return numbers is not None
