"""Where each node is on the source, also after another machine has moved it.

A node is reached by its path, and the source checks that the same file is there. One that has
left its name is *lost*. A lost folder keeps its children, and is reached through a descriptor or
found by a search.
"""

import contextlib
from collections.abc import Awaitable, Callable, Iterator
from typing import TypeVar

import trio
from cachetools import TTLCache

from cachefs.cache.catalog import Catalog
from cachefs.errors import SourceChanged
from cachefs.file.node import Directory, Kernel, Node
from cachefs.fs.nodes import Name, Tree
from cachefs.logs import chore
from cachefs.model import NEVER, Attrs, Spawn, join
from cachefs.source.paths import Moved, Place
from cachefs.source.source import NameIn, Source

T = TypeVar("T")

_ATTEMPTS = 12
_ATTEMPTS_BY_NAME = 3
_SEARCH_AGAIN_SECONDS = 5.0
_SPARE_SECONDS = 1.0


def _nothing(_: object) -> None:
    pass


class Places:
    def __init__(
        self, tree: Tree, source: Source, catalog: Catalog, kernel: Kernel, ttl: float, spawn: Spawn
    ) -> None:
        self._tree, self._source, self._catalog = tree, source, catalog
        self._kernel, self._ttl, self._spawn = kernel, ttl, spawn
        self.on_name_lost: Callable[[Node], None] = _nothing
        self.on_folder_found: Callable[[bytes], None] = _nothing
        self._last_seen: dict[int, bytes] = {}  # the paths of lost nodes
        # Until when the kernel may still reach a node by a name that it has lost.
        self._doubted: dict[int, float] = {}
        self._moving: dict[Node, trio.Event] = {}
        self._leaving: dict[int, trio.Event] = {}  # retired nodes that the kernel has names for
        self._searching = trio.Lock()
        self._not_found: TTLCache[int, bool] = TTLCache(4096, _SEARCH_AGAIN_SECONDS)

    def path(self, node: Node, name: bytes = b"") -> bytes:
        """Where it is, or was last seen."""
        top, rest = self._tree.route(node)
        return join(join(self._last_seen.get(top.id, b""), rest), name)

    def key_of(self, path: bytes) -> bytes:
        """What the ledger calls a path in the source."""
        root = self._source.path
        return root.rstrip(b"/") + b"/" + path if path else root

    def key(self, node: Node, name: bytes = b"") -> bytes:
        """The same for a node, or a name in it. Empty if it is lost."""
        top, path = self._tree.route(node)
        return self.key_of(join(path, name)) if top is self._tree.root else b""

    def keys(self, node: Node) -> list[bytes]:
        return [key for at in self._tree.names(node) if (key := self.key(*at))]

    def shown_number(self, node: Node) -> int:
        return self._tree.shown_number(node)

    def lock_number(self, node: Node) -> int:
        return self._tree.lock_number(node)

    def place(self, node: Node) -> Place:
        top, path = self._tree.route(node)
        if top is self._tree.root:
            return Place(None, path, node.attrs)
        if isinstance(top, Directory) and (anchor := top.attrs.identity) in self._source.anchors:
            return Place(anchor, path, node.attrs)
        if (seen := self._last_seen.get(top.id)) is None:
            raise SourceChanged
        return Place(None, join(seen, path), node.attrs)

    def has_lost_a_name(self, node: Node) -> bool:
        """Whether the kernel may still reach it by a name that it no longer has."""
        return self._doubted.get(node.id, NEVER) > trio.current_time()

    def is_doubted(self, node: Node) -> bool:
        """Whether the path by which the kernel reached it may lead elsewhere by now."""
        return bool(self._doubted) and any(map(self.has_lost_a_name, self._tree.lineage(node)))

    async def reach(self, node: Node, call: Callable[[Place], Awaitable[T]], insist: bool) -> T:
        for attempt in range(_ATTEMPTS):
            moves, (top, _) = self._tree.folder_moves, self._tree.route(node)
            is_lost = top is not self._tree.root
            if not insist and is_lost and (not isinstance(top, Directory) or self.is_doubted(top)):
                break
            place = self.place(node)
            try:
                return await call(place)
            except Moved as moved:
                if moved.place is not place:
                    raise  # it concerns the other end of a rename or a link
            is_same = not await self._await_own_moves(node) and self.place(node)[:2] == place[:2]
            if is_same and (moves == self._tree.folder_moves or attempt >= _ATTEMPTS_BY_NAME):
                with self._tree.holding(node):
                    await self._look_for(node, insist, attempt >= _ATTEMPTS_BY_NAME)
        raise SourceChanged

    async def search_for(self, nodes: list[Node]) -> set[Node]:
        """One search for many files that have left their names. Returns those that it missed."""
        seen = {node: path for node in nodes if (path := self._last_seen.get(node.id))}
        lost = {node: Place(None, path, node.attrs) for node, path in seen.items()}
        found = await self._source.search(None, list(lost.values())) if lost else {}
        for node, place in lost.items():
            if place in found and not node.parent:
                self.note_last_seen(node, found[place])
        return {node for node in nodes if not node.parent and lost.get(node) not in found}

    @contextlib.contextmanager
    def moving(self, nodes: list[Node]) -> Iterator[None]:
        """From before we rename nodes on the source until the tree has followed."""
        done = trio.Event()
        self._moving.update(dict.fromkeys(nodes, done))
        try:
            yield
        finally:
            for node in nodes:
                self._moving.pop(node, None)
            self._tree.folder_moves += any(isinstance(node, Directory) for node in nodes)
            done.set()

    def lose_name(self, at: Name) -> None:
        """The source has something else under this name, or nothing."""
        if not (node := at[0].children.get(at[1])):
            return
        path = self.path(*at)
        with self._tree.holding(node), self._tree.holding(at[0]):
            self._tree.remove_name(*at)
            at[0].listed = None if at[0].listed is None else NEVER
            self._doubted[node.id] = trio.current_time() + self._ttl + _SPARE_SECONDS
            if not node.parent:
                self.note_last_seen(node, path)
                self._tree.folder_moves += isinstance(node, Directory)
                self.on_name_lost(node)
                if node.lookups > 1 and node.attrs.identity in self._source.anchors:
                    self._spawn(self._announce, node)

    def give_name(self, at: Name, node: Node) -> None:
        """The source shows a known node under a new name."""
        was_lost, old_key = not node.parent, self.key_of(self.path(node))
        was_seen = self._last_seen.pop(node.id, None) is not None
        self._tree.add_name(*at, node)
        if was_lost and (was_seen or isinstance(node, Directory)):
            self._tree.folder_moves += isinstance(node, Directory)
            self._catalog.move(old_key, self.key(node))

    def doubt_spellings(self, node: Node) -> None:
        """A change through one spelling ends the others, so nobody may remember any."""
        if names := self._tree.spellings(node):
            self._tree.take_back(node)
            for folder, _ in names:
                folder.listed = None
            self._spawn(self._kernel.expire_names, [(folder.id, name) for folder, name in names])

    def drop_other_spellings(self, at: Name) -> None:
        """We took this name from its file."""
        node = at[0].children.get(at[1])
        for other in self._tree.spellings(node) if node else ():
            if other != at:
                self._catalog.discard_path(self.key(*other))
                self._tree.remove_name(*other)

    def rename(self, at: Name, node: Node) -> None:
        """We moved it here."""
        self._last_seen.pop(node.id, None)
        if isinstance(node, Directory):
            self._tree.unlist(node)
        self._tree.add_name(*at, node)

    def remember_path(self, node: Node) -> None:
        """It is about to lose its names, but its handles may need the source later."""
        if node.parent:
            self._last_seen[node.id] = self.path(node)

    def note_last_seen(self, node: Node, path: bytes) -> None:
        self._last_seen[node.id] = path
        self._tree.on_change(node)

    def take_names(self, node: Node) -> None:
        self.remember_path(node)
        if names := [(folder.id, name) for folder, name in self._tree.names(node)]:
            self._leaving[node.id] = told = trio.Event()
            self._spawn(self._tell_kernel, node, names, told)
        self._tree.unlist(node)

    async def until_names_are_taken(self, node: Node) -> None:
        if (told := self._leaving.get(node.id)) is not None:
            with trio.move_on_after(_SPARE_SECONDS):  # the kernel may wait for our caller's locks
                await told.wait()

    def expire_successor(self, node: Node) -> Node | None:
        if newer := self._tree.current(node.attrs):
            self._tree.expire(newer)
        return newer

    def let_go(self, node: Node, known_at: float) -> None:
        self._tree.note_past_touch(node.attrs.identity, known_at)
        self._tree.forget_later(node, 1)

    def dropped(self, node: Node) -> None:
        self._last_seen.pop(node.id, None)
        self._doubted.pop(node.id, None)

    def tick(self) -> None:
        now = trio.current_time()
        self._doubted = {node: until for node, until in self._doubted.items() if until > now}

    async def _tell_kernel(
        self, node: Node, names: list[tuple[int, bytes]], told: trio.Event
    ) -> None:
        await self._kernel.expire_names(names)
        self._leaving.pop(node.id, None)
        told.set()

    async def _await_own_moves(self, node: Node) -> bool:
        moves = [self._moving[each] for each in self._tree.lineage(node) if each in self._moving]
        for done in moves:
            await done.wait()
        return bool(moves)

    async def _look_for(self, node: Node, insist: bool, distrust_names: bool) -> None:
        """Learn why a node was not at its place, so that the next attempt goes elsewhere."""
        if node is self._tree.root:
            raise SourceChanged
        if not (folder := node.parent):
            return await self._search(node, insist)
        name, asked, found = node.name, trio.current_time(), None

        def look_up(place: Place) -> Awaitable[Attrs | None]:
            return self._source.look_up(None, NameIn(place, name), True)

        if not distrust_names:
            with contextlib.suppress(SourceChanged, PermissionError):
                found = await self.reach(folder, look_up, insist)
        is_there = found is not None and self._source.devices.same_file(node.attrs, found)
        is_ours = self._tree.touched_since((folder, name), asked) and node in self._moving
        if not is_there and not is_ours and folder.children.get(name) is node:
            if found or insist or not self.is_doubted(folder):
                self.lose_name((folder, name))

    async def _search(self, node: Node, insist: bool) -> None:
        self._source.anchors.drop(node.attrs.identity)
        async with self._searching:
            seen = self._last_seen.get(node.id)
            if node.parent:
                return
            if seen is None or not insist or node.id in self._not_found:
                raise SourceChanged
            lost = Place(None, seen, node.attrs)
            if path := (await self._source.search(None, [lost])).get(lost):
                if not node.parent:
                    self.note_last_seen(node, path)
            else:
                self._not_found[node.id] = True

    async def _announce(self, folder: Node) -> None:
        """Until the kernel looks a moved folder up by its new name, getcwd fails in it."""
        with chore("a look for a moved folder"):
            place = Place(folder.attrs.identity, b"", folder.attrs)
            if (path := await self._source.path_of_anchor(None, place)) and not folder.parent:
                self.on_folder_found(path)
