"""The nodes that the kernel knows, and their names. Pure bookkeeping."""

import contextlib
import errno
import itertools
import math
import stat
from collections.abc import Callable, Hashable, Iterator

import trio
import xxhash

from cachefs.errors import os_error
from cachefs.file.node import Directory, Node
from cachefs.file.state import RETIRED
from cachefs.model import NEVER, Attrs
from cachefs.native.index import Index

ROOT = 1

_TOUCH_SECONDS = 10.0

Name = tuple[Directory, bytes]


def natural_number(attrs: Attrs) -> int:
    if attrs.ino and (attrs.dev or attrs.ino >> 62):
        return xxhash.xxh3_64_intdigest(b"%d:%d" % attrs.identity) >> 2
    return attrs.ino


class Tree:
    def __init__(self, root: Attrs, index: Index, generation: int = 0) -> None:
        self.root = Directory(ROOT, root.pack())
        self.root.lookups = 1
        self.nodes: dict[int, Node] = {ROOT: self.root}
        self._index = index
        self.on_drop: Callable[[Node], None] = lambda node: None
        self.on_name: Callable[[Directory, bytes], None] = lambda folder, name: None
        self.keeps: Callable[[Node], bool] = lambda node: False  # though nobody uses it
        self.on_change: Callable[[Node], None] = lambda node: None  # of its first name
        self.on_numbers: Callable[[Node], None] = lambda node: None
        # While the kernel may know nodes of an earlier daemon that are not in the table yet.
        self.recall: Callable[[int], Node | None] | None = None
        self._spare_ids = itertools.count(1 << 62 | generation << 40)
        self._peak = 0
        # A node's id is its file's inode number if that is free. These are for when it was not:
        # the latest node for each such number, and for each such node, it and the one it shows.
        self._latest: dict[int, Node] = {}
        self._numbers: dict[int, tuple[int, int]] = {}
        self._lock_numbers: dict[int, int] = {}  # where it is not the number shown
        self._other_names: dict[int, list[Name]] = {}
        # Folders that may hold nodes which the kernel never asked for, and when they were used.
        self.unclaimed: dict[Directory, float] = {}
        # When our own changes last touched a name or a file. An older answer is worthless.
        self._touched: dict[Hashable, float] = {}
        self._touches_dropped = NEVER
        self.folder_moves = 0
        # Names that have left the table unbeknown to the kernel, and until when it may hold them.
        self._lost_names: dict[Name, float] = {}

    def known(self, number: int) -> Node | None:
        return self.nodes.get(number) or (self.recall(number) if self.recall else None)

    async def until_all_recalled(self) -> None:
        while self.recall:
            await trio.sleep(0.05)

    def get(self, number: int) -> Node:
        if (node := self.known(number)) is None:
            raise os_error(errno.ESTALE)
        return node

    def directory(self, number: int) -> Directory:
        if not isinstance(node := self.get(number), Directory):
            raise os_error(errno.ENOTDIR)
        return node

    def route(self, node: Node) -> tuple[Node, bytes]:
        """The root, or else the first node above that has no name; and the path from there."""
        names = []
        while node.parent:
            names.append(node.name)
            node = node.parent
        return node, b"/".join(reversed(names))

    def lineage(self, node: Node) -> Iterator[Node]:
        """A node and the folders above it."""
        yield node
        while node.parent:
            yield (node := node.parent)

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

    def create(self, attrs: Attrs, shows_own_number: bool = True) -> Node:
        """A node with no name yet."""
        number = natural = natural_number(attrs)
        if not natural or self.known(natural) or natural in self._latest:
            number = next(self._spare_ids)
        node = self.restore(number, attrs.pack(), attrs.mode)
        if natural and number != natural:
            shown = natural if shows_own_number and natural != ROOT else number
            self.set_numbers(node, natural, shown, shown)
        return node

    def restore(self, number: int, packed: bytes, mode: int = 0) -> Node:
        """The same with an id that is settled."""
        kind = Directory if stat.S_ISDIR(mode or Attrs.unpack(packed).mode) else Node
        self.nodes[number] = node = kind(number, packed)
        return node

    def create_successor(self, old: Node) -> Node:
        """Another node for the same file."""
        node = self.restore(next(self._spare_ids), old.packed)
        self.set_numbers(node, *self.numbers(old) or (old.id, old.id, old.id))
        return node

    def share_locks(self, old: Node, new: Node) -> None:
        if (number := self.lock_number(old)) != self.shown_number(new):
            self.set_numbers(new, *self._numbers.get(new.id, (new.id, new.id)), number)

    def numbers(self, node: Node) -> tuple[int, int, int] | None:
        """Its inode number, the one that it shows and that of its locks, unless all are its id."""
        numbers = self._numbers.get(node.id)
        return (*numbers, self.lock_number(node)) if numbers else None

    def set_numbers(self, node: Node, natural: int, shown: int, lock: int) -> None:
        self._latest[natural], self._numbers[node.id] = node, (natural, shown)
        if lock != shown:
            self._lock_numbers[node.id] = lock
        self.on_numbers(node)

    def lock_number(self, node: Node) -> int:
        return self._lock_numbers.get(node.id) or self.shown_number(node)

    def shown_number(self, node: Node) -> int:
        return self._numbers[node.id][1] if node.id in self._numbers else node.id

    def last_with_number(self, attrs: Attrs) -> Node | None:
        """The newest node that had this inode number. It may be of another file."""
        natural = natural_number(attrs)
        return self._latest.get(natural) or (self.known(natural) if natural != ROOT else None)

    def current(self, attrs: Attrs) -> Node | None:
        node = self.last_with_number(attrs)
        return node if node and node.state not in RETIRED and node.attrs.nlink else None

    def names(self, node: Node) -> list[Name]:
        first = [(node.parent, node.name)] if node.parent else []
        return first + self._other_names.get(node.id, [])

    def spellings(self, node: Node) -> list[Name]:
        """A file with one link and several names is on a share that ignores case."""
        is_spelt_twice = node.id in self._other_names and node.attrs.nlink == 1
        return self.names(node) if is_spelt_twice else []

    def add_name(self, folder: Directory, name: bytes, node: Node) -> None:
        if (old := folder.children.get(name)) is node:
            return
        folder.children[name] = node
        self.on_name(folder, name)
        if old:
            self._take_name(old, folder, name)
        if node.parent is None:
            node.parent, node.name = folder, name
            self.on_change(node)
        else:
            self._other_names.setdefault(node.id, []).append((folder, name))

    def prefer_name(self, node: Node, at: Name) -> None:
        """Reach a hard-linked file by this name from now on. `checked` speaks of it alone."""
        if node.id in self._other_names and at in (names := self.names(node))[1:]:
            self.take_back(node)
            node.parent, node.name = at
            self._other_names[node.id] = [other for other in names if other != at]
            self.on_change(node)

    def remove_name(self, folder: Directory, name: bytes) -> None:
        if node := folder.children.pop(name, None):
            self._take_name(node, folder, name)

    def drop_other_names(self, node: Node) -> None:
        """Keep one name of a hard-linked file. The others may well exist on the source."""
        for folder, name in self.names(node)[1:]:
            self.remove_name(folder, name)
            folder.listed = None
            folder.losses += 1

    def take_back(self, node: Node) -> None:
        """Stop the fast path from answering for its names, and count the references it gave."""
        for folder, name in self.names(node):
            self._take_back_name(node, folder, name)

    def take_lost_names(self) -> list[Name]:
        lost, self._lost_names = self._lost_names, {}
        return list(lost)

    def expire(self, node: Node) -> None:
        """Have the server asked at the next lookup or open."""
        node.checked = node.vouched = NEVER
        if node.parent and not isinstance(node, Directory):  # this ends its grant's time
            self._index.offer_names(node.parent.id, [(node.name, node.id)], NEVER)
        self.take_back(node)

    def expire_all_of(self, node: Node) -> None:
        """The same for its attributes and its listing too."""
        self.expire(node)
        if isinstance(node, Directory):
            node.attrs_checked = NEVER
            node.listed = None if node.listed is None else NEVER
            node.losses += 1  # which voids a scan that is under way

    def expect_new(self, path: bytes) -> Name:
        """This path was made behind the tree's back. Returns the first name that it lacks."""
        folder = self.root
        for name in path.split(b"/"):
            if not isinstance(child := folder.children.get(name), Directory):
                break
            folder = child
        folder.listed, folder.attrs_checked = None, NEVER
        folder.losses += 1
        self.touch((folder, name))
        return folder, name

    def hold(self, node: Node) -> None:
        """Keep it until a `forget`."""
        node.lookups += 1

    def unlist(self, node: Node) -> None:
        """No name leads to this node any more. They may well exist on the source."""
        with self.holding(node):
            self._unlist(node)
            self.on_change(node)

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
            # Below 0 it lacks the references that the fast path gave, which `take_back` counts.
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

    def note_past_touch(self, key: Hashable, time: float) -> None:
        if time > self._touched.get(key, self._touches_dropped):
            self._touched[key] = time

    def touched_since(self, key: Hashable, time: float) -> bool:
        return self._touched.get(key, self._touches_dropped) > time

    def expire_touches(self) -> None:
        cutoff = trio.current_time() - _TOUCH_SECONDS
        self._lost_names = {at: end for at, end in self._lost_names.items() if end > cutoff}
        if old := [time for time in self._touched.values() if time < cutoff]:
            self._touches_dropped = max(old)
            self._touched = {key: time for key, time in self._touched.items() if time >= cutoff}

    def _take_back_name(self, node: Node, folder: Directory, name: bytes) -> None:
        lookups, seconds = self._index.take_back_name(folder.id, name)
        if lookups:
            node.lookups += lookups
            node.lent = max(node.lent, trio.current_time() + seconds)

    def _note_lost_name(self, node: Node, at: Name) -> None:
        # The kernel knows of our own changes.
        if node.lent > NEVER and not self.touched_since(at, trio.current_time()):
            self._lost_names[at] = node.lent

    def _take_name(self, node: Node, folder: Directory, name: bytes) -> None:
        self._take_back_name(node, folder, name)
        self._note_lost_name(node, (folder, name))
        names = self.names(node)
        names.remove((folder, name))
        node.parent, node.name = names[0] if names else (None, b"")
        if names[1:]:
            self._other_names[node.id] = names[1:]
        else:
            self._other_names.pop(node.id, None)
        self.on_change(node)
        if not names:
            self._drop_if_unused(node)

    def _unlist(self, node: Node) -> None:
        self.take_back(node)
        for folder, name in self.names(node):
            self._note_lost_name(node, (folder, name))
            del folder.children[name]
            folder.listed = None
            folder.losses += 1
        node.parent = None
        self._other_names.pop(node.id, None)

    def _drop_if_unused(self, first: Node) -> None:
        pending = [first]
        while pending:
            node = pending.pop()
            if node.lookups > 0 or self.nodes.get(node.id) is not node or self.keeps(node):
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
            self.on_drop(node)
            self._lock_numbers.pop(node.id, None)
            if numbers := self._numbers.pop(node.id, None):
                if self._latest.get(numbers[0]) is node:
                    del self._latest[numbers[0]]
