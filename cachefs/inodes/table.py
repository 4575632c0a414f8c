"""The nodes that the kernel knows, and their names. Bookkeeping never awaits, so it needs no lock.

A node stays while anybody counts a reference to it. The fast path gives references too, so a node
is dropped only after the offer of its name has been taken back.
"""

import contextlib
import errno
import itertools
import stat
from collections.abc import Callable, Iterator
from typing import Protocol

import trio

from cachefs.cache.cache import Cache
from cachefs.errors import os_error
from cachefs.inodes.immutable import Immutable
from cachefs.inodes.node import ROOT, Directory, Name, Node
from cachefs.inodes.numbers import InodeNumbers, Numbers, natural_number
from cachefs.inodes.own_changes import OwnChanges
from cachefs.inodes.states import RETIRED
from cachefs.inodes.unclaimed import Unclaimed
from cachefs.model import NEVER, Attrs, join, relative_to
from cachefs.native._native import NodeSet
from cachefs.native.index import NAMED
from cachefs.system import allotment

_HISTORY_SECONDS = 10.0
# A table that is larger than either keeps no more nodes for a later use.
_MOST_NODES, _SHARE_OF_MEMORY = 2_000_000, 0.05
_BYTES_A_NODE = 400


class NodeLog(Protocol):
    """Keeps the nodes for the next daemon, to whom the kernel's ids must mean the same."""

    generation: int  # how many daemons came before this one

    def note_node(self, node: Node, last_seen: bytes) -> None: ...

    def note_numbers(self, node: Node, numbers: Numbers) -> None: ...

    def forget_node(self, node: Node, had_numbers: bool) -> None: ...


class InodeTable:
    """Owns the nodes, their names and their lookup counts."""

    def __init__(
        self, root: Attrs, cache: Cache, immutable: Immutable, changes: OwnChanges, log: NodeLog
    ) -> None:
        self._index, self._catalog = cache.index, cache.catalog
        self._immutable, self._changes, self._log = immutable, changes, log
        self.root = Directory(ROOT, root.pack())
        self.root.count(1)
        self.nodes: NodeSet[int, Node] = NodeSet()
        self.nodes.add(self.root)
        self._index.serve_nodes(self.nodes)
        self.numbers = InodeNumbers()
        self.folder_moves = 0
        self._spare_ids = itertools.count(1 << 62 | log.generation << 40)
        self._peak = 0
        self._other_names: dict[int, list[Name]] = {}
        self._last_seen: dict[int, bytes] = {}  # the paths of nodes that have no name
        self.unclaimed = Unclaimed()
        self._most_nodes = min(_MOST_NODES, allotment.memory() * _SHARE_OF_MEMORY / _BYTES_A_NODE)
        # Names that have left the table unbeknown to the kernel, and until when it may hold them.
        self._lost_names: dict[Name, float] = {}
        self._restore: Callable[[int], Node | None] | None = None

    # Finding nodes

    def known(self, number: int) -> Node | None:
        return self.nodes.get(number) or (self._restore(number) if self._restore else None)

    def get(self, number: int) -> Node:
        if (node := self.known(number)) is None:
            raise os_error(errno.ESTALE)
        return node

    def directory(self, number: int) -> Directory:
        if not isinstance(node := self.get(number), Directory):
            raise os_error(errno.ENOTDIR)
        return node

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

    def last_with_number(self, attrs: Attrs) -> Node | None:
        """The newest node that had this inode number. It may be of another file."""
        natural = natural_number(attrs)
        return self.numbers.latest(natural) or (self.known(natural) if natural != ROOT else None)

    def current(self, attrs: Attrs) -> Node | None:
        node = self.last_with_number(attrs)
        return node if node and node.state not in RETIRED and node.attrs.nlink else None

    # Making nodes

    def create(self, attrs: Attrs, shows_own_number: bool = True) -> Node:
        """A node with no name yet."""
        number = natural = natural_number(attrs)
        if not natural or self.known(natural) or self.numbers.latest(natural):
            number = next(self._spare_ids)
        node = self.add(number, attrs)
        if natural and number != natural:
            shown = natural if shows_own_number and natural != ROOT else number
            self.set_numbers(node, Numbers(natural, shown, shown))
        return node

    def create_successor(self, old: Node) -> Node:
        """Another node for the same file."""
        node = self.add(next(self._spare_ids), old.attrs)
        self.set_numbers(node, self.numbers.of(old))
        return node

    def add(self, number: int, attrs: Attrs, lookups: int = 0) -> Node:
        kind = Directory if stat.S_ISDIR(attrs.mode) else Node
        self.nodes.add(node := kind(number, attrs.pack()))
        node.count(lookups)
        return node

    def share_locks(self, old: Node, new: Node) -> None:
        if (number := self.numbers.for_locks(old)) != self.numbers.shown(new):
            self.set_numbers(new, self.numbers.of(new)._replace(lock=number))

    def set_numbers(self, node: Node, numbers: Numbers) -> None:
        self.numbers.set(node, numbers)
        node.show_number(numbers.shown)
        self._log.note_numbers(node, numbers)

    def checkpoint(self, node: Node) -> None:
        """Its first name, its state or its attributes have changed."""
        if node.id != ROOT and self.nodes.get(node.id) is node:
            self._log.note_node(node, self._last_seen.get(node.id, b""))

    @property
    def is_restoring(self) -> bool:
        """Whether the kernel may know nodes of an earlier daemon that are not in the table yet."""
        return self._restore is not None

    def begin_restoring(self, restore: Callable[[int], Node | None]) -> None:
        self._restore = restore

    def end_restoring(self) -> None:
        self._restore = None

    async def until_restored(self) -> None:
        while self.is_restoring:
            await trio.sleep(0.05)

    # Names

    def names(self, node: Node) -> list[Name]:
        first = [(node.parent, node.name)] if node.parent else []
        return first + self._other_names.get(node.id, [])

    def spellings(self, node: Node) -> list[Name]:
        """A file with one link and several names is on a share that ignores case."""
        is_spelt_twice = node.id in self._other_names and node.attrs.nlink == 1
        return self.names(node) if is_spelt_twice else []

    def path(self, node: Node, name: bytes = b"") -> bytes:
        """Where it is in the source, or was last seen."""
        top, rest = node.route()
        return join(join(self._last_seen.get(top.id, b""), rest), name)

    def last_seen(self, node: Node) -> bytes | None:
        return self._last_seen.get(node.id)

    def last_seen_under(self, top: bytes) -> list[Node]:
        seen = self._last_seen.items()
        return [self.nodes[number] for number, path in seen if relative_to(path, top) is not None]

    def note_last_seen(self, node: Node, path: bytes) -> None:
        if self.nodes.get(node.id) is node:
            self._last_seen[node.id] = path
            self.checkpoint(node)

    def clear_last_seen(self, node: Node) -> None:
        self._last_seen.pop(node.id, None)

    def note_move(self, node: Node) -> None:
        if isinstance(node, Directory):
            self.folder_moves += 1
            self._immutable.note_folder_move()

    def add_name(self, folder: Directory, name: bytes, node: Node) -> None:
        if (old := folder.children.get(name)) is node:
            return
        if folder.missing:
            folder.missing.note_name(name)
        if old:
            self._take_name(old, folder, name)
        if node.parent is None:
            node.attach(folder, name)
            self.checkpoint(node)
        else:
            folder.children.add_link(name, node)
            self._other_names.setdefault(node.id, []).append((folder, name))

    def prefer_name(self, node: Node, at: Name) -> None:
        """Reach a hard-linked file by this name from now on. `checked` speaks of it alone."""
        if node.id in self._other_names and at in (names := self.names(node))[1:]:
            node.detach()
            names[0][0].children.add_link(names[0][1], node)
            at[0].children.remove_link(at[1])
            node.attach(*at)
            self._other_names[node.id] = [other for other in names if other != at]
            self.checkpoint(node)

    def remove_name(self, folder: Directory, name: bytes) -> None:
        if node := folder.children.get(name):
            self._take_name(node, folder, name)

    def drop_other_names(self, node: Node) -> None:
        """Keep one name of a hard-linked file. The others may well exist on the source."""
        for folder, name in self.names(node)[1:]:
            self.remove_name(folder, name)
            folder.note_unknown_name()

    def unlist(self, node: Node) -> None:
        """No name leads to this node any more. They may well exist on the source."""
        with self.holding(node):
            self._unlist(node)
            self.checkpoint(node)

    def take_lost_names(self) -> list[Name]:
        lost, self._lost_names = self._lost_names, {}
        return list(lost)

    # References

    def hold(self, node: Node) -> None:
        """Keep it until a `forget`."""
        node.count(1)

    @contextlib.contextmanager
    def holding(self, node: Node) -> Iterator[None]:
        node.count(1)
        try:
            yield
        finally:
            self.forget(node, 1)

    def lend(self, node: Node, seconds: float) -> None:
        """The kernel gets a reference, and may keep the name this long."""
        node.count(1)
        if seconds:
            node.lend_until(trio.current_time() + seconds)

    def take_back(self, node: Node) -> None:
        """Stop the fast path from answering for its name."""
        node.offer(0, NAMED)

    def forget(self, node: Node, count: int) -> None:
        if node.count(-count) <= 0:
            self._drop_if_unused(node)

    def forget_later(self, node: Node, count: int) -> None:
        """Like `forget`, but the node stays a while for the kernel to claim."""
        if node.lookups <= count and node.parent:
            node.count(-count)
            self.unclaimed.add(node.parent)
        else:
            self.forget(node, count)

    async def prune(self) -> None:
        """Drop the unclaimed nodes of idle folders. There may be a million, so it takes pauses."""
        self._changes.drop_older_than(cutoff := trio.current_time() - _HISTORY_SECONDS)
        self._lost_names = {at: end for at, end in self._lost_names.items() if end > cutoff}
        for folder in self.unclaimed.take_due(self._has_room()):
            for count, node in enumerate(folder.children.values(), 1):
                self._drop_if_unused(node)
                if count % 4096 == 0:
                    await trio.lowlevel.checkpoint()
            if not folder.children:  # or it comes up again when it loses one
                self._drop_if_unused(folder)
            await trio.lowlevel.checkpoint()

    def has_shrunk(self) -> bool:
        """Whether it is far smaller than it was when this last said so."""
        self._peak = max(self._peak, len(self.nodes))
        if self._peak < 2 * len(self.nodes) + 4096:
            return False
        self._peak = len(self.nodes)
        return True

    def _note_lost_name(self, node: Node, at: Name) -> None:
        # The kernel knows of our own changes.
        if node.lent > NEVER and not self._changes.touched_since(at, trio.current_time()):
            self._lost_names[at] = node.lent

    def _take_name(self, node: Node, folder: Directory, name: bytes) -> None:
        self.take_back(node)
        self._note_lost_name(node, (folder, name))
        others = self._other_names.pop(node.id, [])
        if (folder, name) in others:
            others.remove((folder, name))
            folder.children.remove_link(name)
        else:
            node.detach()
            if others:
                new_folder, new_name = others.pop(0)
                new_folder.children.remove_link(new_name)
                node.attach(new_folder, new_name)
        if others:
            self._other_names[node.id] = others
        self._note_left(folder)
        self.checkpoint(node)
        if not node.parent:
            self._drop_if_unused(node)

    def _unlist(self, node: Node) -> None:
        self.take_back(node)
        for at in (names := self.names(node)):
            self._note_lost_name(node, at)
            at[0].note_unknown_name()
        node.detach()
        for folder, name in self._other_names.pop(node.id, ()):
            folder.children.remove_link(name)
        for folder, _ in names:
            self._note_left(folder)

    def _note_left(self, folder: Directory) -> None:
        """Only its children may have kept it."""
        if folder.lookups <= 0 and not folder.children:
            self.unclaimed.add_idle(folder)

    def _has_room(self) -> bool:
        return len(self.nodes) <= self._most_nodes

    def _saves_a_lookup(self, node: Node) -> bool:
        """An immutable node stays though nobody uses it."""
        if not self._immutable.is_used or node.checked == NEVER or not self._has_room():
            return False
        return node.parent is not None and self._immutable.covers(
            node if isinstance(node, Directory) else node.parent
        )

    def _drop_if_unused(self, first: Node) -> None:
        pending = [first]
        while pending:
            node = pending.pop()
            if node.lookups > 0 or self.nodes.get(node.id) is not node:
                continue
            if self._saves_a_lookup(node):
                continue
            if isinstance(node, Directory) and node.children:
                self.unclaimed.add_idle(node)
                continue
            self.take_back(node)
            if node.lookups > 0:
                continue
            pending += [folder for folder, _ in self.names(node)]
            self._drop(node)

    def _drop(self, node: Node) -> None:
        self._unlist(node)
        self.nodes.discard(node)
        if isinstance(node, Directory):
            self.unclaimed.discard(node)
        if (file := self._index.delegation(node.id).file) and (when := self._index.take_use(file)):
            self._catalog.note_past_use(file, when)
        self._index.recall(node.id)
        self.clear_last_seen(node)
        self._log.forget_node(node, self.numbers.drop(node))
