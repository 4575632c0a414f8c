"""The nodes that the kernel knows, and their names. Pure bookkeeping."""

import contextlib
import errno
import itertools
import math
import stat
from collections.abc import Callable, Hashable, Iterator

import trio
import xxhash

from cachefs.cache.leases import Leases
from cachefs.errors import SourceChanged, os_error
from cachefs.model import Attrs

ROOT = 1
NEVER = -math.inf

LIVE = 1  # served as the source would serve it: it is bypassed or still changing
BYPASS = 2
RETIRED = 4  # the source has moved on; only the handles that it has keep it
NO_PASSTHROUGH = 8
TAINTED = 16  # the kernel's pages of it may be wrong
VIRTUAL = 32  # it is not on the source
OUTDATED = 64  # a change made elsewhere may have overtaken the kernel's pages of it

_TOUCH_SECONDS = 10.0


class Node:
    """One version of a file. There can be millions, so it is as small as it can be."""

    __slots__ = ("checked", "flags", "id", "lookups", "name", "packed", "parent")

    def __init__(self, number: int, packed: bytes) -> None:
        self.id = number
        self.packed = packed
        self.parent: Directory | None = None
        self.name = b""
        self.checked = NEVER  # when the source last showed it under its name
        self.lookups = 0  # the kernel's references, and our own
        self.flags = 0

    @property
    def attrs(self) -> Attrs:
        return Attrs.unpack(self.packed)


class Directory(Node):
    __slots__ = ("attrs_checked", "children", "listed", "losses", "usage")

    def __init__(self, number: int, packed: bytes) -> None:
        super().__init__(number, packed)
        self.children: dict[bytes, Node] = {}
        self.attrs_checked = NEVER
        self.listed: float | None = None  # when it was scanned, while `children` holds every name
        self.losses = 0  # counts the children that went without being deleted
        self.usage: object = None  # how busy it is; see listing.py


class Tree:
    def __init__(self, root: Attrs, leases: Leases, on_drop: Callable[[Node], None]) -> None:
        self.root = Directory(ROOT, root.pack())
        self.root.lookups = 1
        self.nodes: dict[int, Node] = {ROOT: self.root}
        self._leases, self._on_drop = leases, on_drop
        self._spare_ids = itertools.count(1 << 62)
        self._peak = 0
        self._hard_linked: dict[tuple[int, int], Node] = {}
        self._other_names: dict[int, list[tuple[Directory, bytes]]] = {}
        # Folders that may hold nodes which the kernel never asked for, and when they were used.
        self.unclaimed: dict[Directory, float] = {}
        # When our own changes last touched a name or a file. An older answer is worthless.
        self._touched: dict[Hashable, float] = {}
        self._touches_dropped = NEVER
        self.folder_moves = 0
        self.folders_moving = 0

    def get(self, number: int) -> Node:
        if (node := self.nodes.get(number)) is None:
            raise os_error(errno.ESTALE)
        return node

    def directory(self, number: int) -> Directory:
        if not isinstance(node := self.get(number), Directory):
            raise os_error(errno.ENOTDIR)
        return node

    def path(self, node: Node, name: bytes | None = None) -> bytes:
        """The path in the source of a node, or of a name in it."""
        names = [] if name is None else [name]
        while node is not self.root:
            if (parent := node.parent) is None:
                raise SourceChanged
            names.append(node.name)
            node = parent
        return b"/".join(reversed(names))

    def find(self, path: bytes) -> Node | None:
        """The node that a path has in the table, however long ago that was checked."""
        node: Node | None = self.root
        for name in path.split(b"/") if path else []:
            node = node.children.get(name) if isinstance(node, Directory) else None
        return node

    def walk(self, top: Node) -> Iterator[Node]:
        """A node and all that the table has under it."""
        pending = [top]
        while pending:
            yield (node := pending.pop())
            if isinstance(node, Directory):
                pending += node.children.values()

    def create(self, attrs: Attrs) -> Node:
        """A node with no name yet. It has the source's inode number if that is free."""
        number = attrs.ino
        if attrs.dev or number >> 62:
            number = xxhash.xxh3_64_intdigest(b"%d:%d" % attrs.identity) >> 2
        if not number or number in self.nodes:
            number = next(self._spare_ids)
        kind = Directory if stat.S_ISDIR(attrs.mode) else Node
        self.nodes[number] = node = kind(number, attrs.pack())
        if attrs.nlink > 1 and kind is Node:
            self._hard_linked[attrs.identity] = node
        return node

    def hard_linked(self, attrs: Attrs) -> Node | None:
        return self._hard_linked.get(attrs.identity) if attrs.nlink > 1 else None

    def names(self, node: Node) -> list[tuple[Directory, bytes]]:
        first = [(node.parent, node.name)] if node.parent else []
        return first + self._other_names.get(node.id, [])

    def add_name(self, folder: Directory, name: bytes, node: Node) -> None:
        if (old := folder.children.get(name)) is node:
            return
        folder.children[name] = node
        if old:
            self._take_name(old, folder, name)
        if node.parent is None:
            node.parent, node.name = folder, name
        else:
            self._other_names.setdefault(node.id, []).append((folder, name))
            self._hard_linked[node.attrs.identity] = node

    def prefer_name(self, node: Node, at: tuple[Directory, bytes]) -> None:
        """Reach a hard-linked file by this one of its names from now on."""
        names = self.names(node)
        if at in names[1:]:
            node.parent, node.name = at
            self._other_names[node.id] = [other for other in names if other != at]

    def remove_name(self, folder: Directory, name: bytes) -> None:
        if node := folder.children.pop(name, None):
            self._take_name(node, folder, name)

    def take_back(self, node: Node) -> None:
        """Stop the fast path from answering for its names, and count the references it gave."""
        for folder, name in self.names(node):
            node.lookups += self._leases.take_back_name(folder.id, name)

    def expire(self, node: Node) -> None:
        """Have the source asked at the next lookup."""
        node.checked = NEVER
        self.take_back(node)

    def retire(self, node: Node) -> None:
        """No name leads to this node any more. They may well exist on the source."""
        node.flags |= RETIRED
        self._unlist(node)
        self._drop_if_unused(node)

    @contextlib.contextmanager
    def holding(self, node: Node) -> Iterator[None]:
        node.lookups += 1
        try:
            yield
        finally:
            self.forget(node, 1)

    def forget(self, node: Node, count: int) -> None:
        node.lookups -= count
        self._drop_if_unused(node)

    def forget_later(self, node: Node, count: int) -> None:
        """Like `forget`, but the node stays a while for the kernel to claim."""
        if node.lookups <= count and node.parent:
            # Below 0 it owes references that the fast path gave, which `take_back` counts.
            node.lookups -= count
            self.unclaimed[node.parent] = trio.current_time()
        else:
            self.forget(node, count)

    def prune(self, folder: Directory) -> Iterator[None]:
        """Drop a folder's unclaimed nodes. Yields now and then, as there may be a million."""
        self.unclaimed.pop(folder, None)
        for count, node in enumerate(list(folder.children.values()), 1):
            self._drop_if_unused(node)
            if count % 4096 == 0:
                yield
        self._drop_if_unused(folder)

    def compact(self) -> bool:
        """A dict never shrinks by itself. Returns whether there was much to give back."""
        self._peak = max(self._peak, len(self.nodes))
        if self._peak < 2 * len(self.nodes) + 4096:
            return False
        self.nodes, self._peak = dict(self.nodes.items()), len(self.nodes)
        for node in self.nodes.values():
            if isinstance(node, Directory):
                node.children = dict(node.children.items())
        return True

    @contextlib.contextmanager
    def changing(self, *keys: Hashable) -> Iterator[None]:
        """Mark (folder, name) pairs and file identities while a change of ours is under way."""
        self._touched.update(dict.fromkeys(keys, math.inf))
        try:
            yield
        finally:
            self.touch(*keys)

    def touch(self, *keys: Hashable) -> None:
        self._touched.update(dict.fromkeys(keys, trio.current_time()))

    def touched_since(self, key: Hashable, time: float) -> bool:
        return self._touched.get(key, self._touches_dropped) > time

    def expire_touches(self) -> None:
        cutoff = trio.current_time() - _TOUCH_SECONDS
        if old := [time for time in self._touched.values() if time < cutoff]:
            self._touches_dropped = max(old)
            self._touched = {key: time for key, time in self._touched.items() if time >= cutoff}

    def _take_name(self, node: Node, folder: Directory, name: bytes) -> None:
        node.lookups += self._leases.take_back_name(folder.id, name)
        names = self.names(node)
        names.remove((folder, name))
        node.parent, node.name = names[0] if names else (None, b"")
        if names[1:]:
            self._other_names[node.id] = names[1:]
        else:
            self._other_names.pop(node.id, None)
        if not names:
            self._drop_if_unused(node)

    def _unlist(self, node: Node) -> None:
        self.take_back(node)
        for folder, name in self.names(node):
            del folder.children[name]
            folder.listed = None
            folder.losses += 1
        node.parent = None
        self._other_names.pop(node.id, None)
        if self._hard_linked and self._hard_linked.get(identity := node.attrs.identity) is node:
            del self._hard_linked[identity]

    def _drop_if_unused(self, first: Node) -> None:
        pending = [first]
        while pending:
            node = pending.pop()
            if node.lookups > 0 or self.nodes.get(node.id) is not node:
                continue
            self.take_back(node)
            if node.lookups > 0:
                continue
            if isinstance(node, Directory) and node.children:
                self.unclaimed.setdefault(node, NEVER)
                continue
            pending += [folder for folder, _ in self.names(node)]
            self._unlist(node)
            del self.nodes[node.id]
            self._on_drop(node)
