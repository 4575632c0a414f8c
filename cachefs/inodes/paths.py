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

from cachefs.cache.cache import Cache
from cachefs.config import Config
from cachefs.errors import SourceChanged
from cachefs.inodes.kernel import Kernel
from cachefs.inodes.node import ROOT, Directory, Name, Node
from cachefs.inodes.own_changes import OwnChanges
from cachefs.inodes.table import InodeTable
from cachefs.logs import chore
from cachefs.model import NEVER, Attrs, Spawn, join
from cachefs.source.paths import Moved, Place
from cachefs.source.source import Source
from cachefs.source.targets import NameIn

T = TypeVar("T")

_ATTEMPTS = 12
_ATTEMPTS_BY_NAME = 3
_SEARCH_AGAIN_SECONDS = 5.0
_SPARE_SECONDS = 1.0


class PathResolver:
    """Owns which nodes are lost or being moved, and makes calls on wherever a node is now."""

    def __init__(
        self,
        config: Config,
        table: InodeTable,
        changes: OwnChanges,
        source: Source,
        cache: Cache,
        kernel: Kernel,
        spawn: Spawn,
    ) -> None:
        self._table, self._changes, self._source = table, changes, source
        self._catalog, self._index = cache.catalog, cache.index
        self._prefix = source.path.rstrip(b"/") + b"/"
        self._kernel, self._ttl, self._spawn = kernel, config.ttl, spawn
        # Until when the kernel may still reach a node by a name that it has lost.
        self._doubted: dict[Node, float] = {}
        # For each lost node, the id of the first copy at its last path that cannot be its own.
        self._lost_at: dict[Node, int] = {}
        self._stale_in_kernel: dict[Node, Name] = {}  # the old names of lost folders
        self._moving: dict[Node, trio.Event] = {}
        # The nodes whose old names the kernel is being told of, and until when to wait for that.
        self._leaving: dict[int, tuple[trio.Event, float]] = {}
        self._searching = trio.Lock()
        self._not_found: TTLCache[int, bool] = TTLCache(4096, _SEARCH_AGAIN_SECONDS)

    def key_of(self, path: bytes) -> bytes:
        """What the cache calls a path in the source."""
        return self._prefix + path if path else self._source.path

    def path_of(self, key: bytes) -> bytes:
        """The reverse, for a file."""
        return key[len(self._prefix) :]

    def key(self, node: Node, name: bytes = b"") -> bytes:
        """The same for a node, or a name in it. Empty if it is lost."""
        top, path = node.route()
        return self.key_of(join(path, name) if name else path) if top.id == ROOT else b""

    def keys(self, node: Node) -> list[bytes]:
        return [key for at in self._table.names(node) if (key := self.key(*at))]

    def place(self, node: Node) -> Place:
        top, path = node.route()
        if top.id == ROOT:
            return Place(None, path, node.attrs)
        if isinstance(top, Directory) and (anchor := top.attrs.identity) in self._source.anchors:
            return Place(anchor, path, node.attrs)
        if (seen := self._table.last_seen(top)) is None:
            raise SourceChanged
        return Place(None, join(seen, path), node.attrs)

    def has_lost_a_name(self, node: Node) -> bool:
        """Whether the kernel may still reach it by a name that it no longer has."""
        return node in self._doubted and self._doubted[node] > trio.current_time()

    def is_doubted(self, node: Node) -> bool:
        """Whether the path by which the kernel reached it may lead elsewhere by now."""
        return bool(self._doubted) and any(map(self.has_lost_a_name, node.lineage()))

    async def reach(self, node: Node, call: Callable[[Place], Awaitable[T]], insist: bool) -> T:
        """Make a call on its place. Only if told to `insist` is a node that moved followed."""
        table, was_doubted = self._table, self.is_doubted(node)
        for attempt in range(_ATTEMPTS):
            moves, (top, _) = table.folder_moves, node.route()
            if is_lost := top.id != ROOT:
                await self._expire_old_name(top)
            if not insist and is_lost and (not isinstance(top, Directory) or self.is_doubted(top)):
                break
            if not insist and not was_doubted and self.is_doubted(node):
                break  # it has moved, and was found again meanwhile
            place = self.place(node)
            try:
                return await call(place)
            except Moved as moved:
                if moved.place is not place:
                    raise  # it concerns the other end of a rename or a link
            is_same = not await self._await_own_moves(node) and self.place(node)[:2] == place[:2]
            if is_same and (moves == table.folder_moves or attempt >= _ATTEMPTS_BY_NAME):
                with table.holding(node):
                    await self._look_for(node, insist, attempt >= _ATTEMPTS_BY_NAME)
        raise SourceChanged

    async def reach_name(self, at: Name, call: Callable[[NameIn], Awaitable[T]], insist: bool) -> T:
        """The same for a name in a folder."""
        return await self.reach(at[0], lambda place: call(NameIn(place, at[1])), insist)

    async def change_name(
        self, at: Name, call: Callable[[NameIn], Awaitable[T]], insist: bool
    ) -> T:
        """The same for a call that makes, removes or moves the name."""

        def checked(name: NameIn) -> Awaitable[T]:
            self.check_way_to(at[0], insist)
            return call(name)

        return await self.reach_name(at, checked, insist)

    def check_way_to(self, folder: Node | None, insist: bool) -> None:
        """Send back a change's first try in a folder that has moved, also once it has been found.

        The kernel may have walked the old path just before it learnt the new one.
        """
        if folder and not insist and self.is_doubted(folder):
            raise SourceChanged

    async def search_for(self, nodes: list[Node]) -> set[Node]:
        """One search for many files that have left their names. Returns those that it missed."""
        seen = {node: path for node in nodes if (path := self._table.last_seen(node))}
        lost = {node: Place(None, path, node.attrs) for node, path in seen.items()}
        found = await self._source.search(None, list(lost.values())) if lost else {}
        for node, place in lost.items():
            if place in found and not node.parent:
                self._table.note_last_seen(node, found[place])
        return {node for node in nodes if not node.parent and lost.get(node) not in found}

    @contextlib.contextmanager
    def moving(self, nodes: list[Node]) -> Iterator[None]:
        """From before we rename nodes on the source until the table has followed."""
        done = trio.Event()
        self._moving.update(dict.fromkeys(nodes, done))
        try:
            yield
        finally:
            for node in nodes:
                self._moving.pop(node, None)
                self._table.note_move(node)
            done.set()

    def lose_name(self, at: Name) -> None:
        """The source has something else under this name, or nothing."""
        if not (node := at[0].children.get(at[1])):
            return
        table, path = self._table, self._table.path(*at)
        with table.holding(node), table.holding(at[0]):
            table.remove_name(*at)
            at[0].expire_listing()
            self._doubted[node] = trio.current_time() + self._ttl + _SPARE_SECONDS
            if not node.parent:
                table.note_last_seen(node, path)
                table.note_move(node)
                if isinstance(node, Directory) and node.lent > trio.current_time():
                    self._stale_in_kernel[node] = at
                self._lost_at[node] = self._catalog.next_id
                self._catalog.note_nameless(self._index.recall(node.id).file)
                if node.lookups > 1 and node.attrs.identity in self._source.anchors:
                    self._spawn(self._announce, node)

    def give_name(self, at: Name, node: Node) -> None:
        """The source shows a known node under a new name."""
        table = self._table
        last_seen = None if node.parent else table.last_seen(node)
        table.clear_last_seen(node)
        table.add_name(*at, node)
        table.note_move(node)
        if (below := self._lost_at.pop(node, 0)) and last_seen:
            self._catalog.move(self.key_of(last_seen), self.key(node), below)

    def note_moved_onto(self, at: Name) -> None:
        """By us, with older copies, which a node that was lost there must not take for its own."""
        for node in self._table.last_seen_under(self._table.path(*at)):
            self._lost_at.pop(node, None)

    def remember_path(self, node: Node) -> None:
        """It is about to lose its names, but its handles may need the source later."""
        if node.parent:
            self._table.note_last_seen(node, self._table.path(node))

    def take_names(self, node: Node) -> None:
        self.remember_path(node)
        if names := [(folder.id, name) for folder, name in self._table.names(node)]:
            self._tell_kernel(node, names)
        self._table.unlist(node)

    async def until_names_are_taken(self, node: Node) -> None:
        """From the kernel too, so that the next call by path reaches the file's newer node."""
        if node.id in self._leaving:
            told, deadline = self._leaving[node.id]
            with trio.move_on_at(deadline):  # the kernel may wait for our caller's locks
                await told.wait()

    def tick(self) -> None:
        now, nodes = trio.current_time(), self._table.nodes
        doubted = self._doubted.items()
        self._doubted = {n: until for n, until in doubted if until > now and nodes.get(n.id) is n}
        self._stale_in_kernel = {n: at for n, at in self._stale_in_kernel.items() if n.lent > now}
        self._lost_at = {n: below for n, below in self._lost_at.items() if nodes.get(n.id) is n}

    def _tell_kernel(self, node: Node, names: list[tuple[int, bytes]]) -> None:
        async def tell() -> None:
            await self._kernel.expire_names(names)
            self._leaving.pop(node.id, None)
            told.set()

        told = trio.Event()
        self._leaving[node.id] = told, trio.current_time() + _SPARE_SECONDS
        self._spawn(tell)

    async def _expire_old_name(self, folder: Node) -> None:
        """After this, only a handle or a working directory can lead a call into a lost folder."""
        if at := self._stale_in_kernel.pop(folder, None):
            if not ((newer := at[0].children.get(at[1])) and newer.lent > NEVER):
                self._tell_kernel(folder, [(at[0].id, at[1])])
        await self.until_names_are_taken(folder)

    async def _await_own_moves(self, node: Node) -> bool:
        moves = [self._moving[each] for each in node.lineage() if each in self._moving]
        for done in moves:
            await done.wait()
        return bool(moves)

    async def _look_for(self, node: Node, insist: bool, distrust_names: bool) -> None:
        """Learn why a node was not at its place, so that the next attempt goes elsewhere."""
        if node.id == ROOT:
            raise SourceChanged
        if not (folder := node.parent):
            return await self._search(node, insist)
        at, asked, found = (folder, node.name), trio.current_time(), None

        def look_up(name: NameIn) -> Awaitable[Attrs | None]:
            return self._source.look_up(None, name, True)

        if not distrust_names:
            with contextlib.suppress(SourceChanged, PermissionError):
                found = await self.reach_name(at, look_up, insist)
        is_there = found is not None and self._source.devices.same_file(node.attrs, found)
        is_ours = self._changes.touched_since(at, asked) and node in self._moving
        if not is_there and not is_ours and folder.children.get(at[1]) is node:
            if found or insist or not self.is_doubted(folder):
                self.lose_name(at)

    async def _search(self, node: Node, insist: bool) -> None:
        self._source.anchors.drop(node.attrs.identity)
        async with self._searching:
            seen = self._table.last_seen(node)
            if node.parent:
                return
            if seen is None or not insist or node.id in self._not_found:
                raise SourceChanged
            lost = Place(None, seen, node.attrs)
            if path := (await self._source.search(None, [lost])).get(lost):
                if not node.parent:
                    self._table.note_last_seen(node, path)
            else:
                self._not_found[node.id] = True

    async def _announce(self, folder: Node) -> None:
        """Until the kernel looks a moved folder up by its new name, getcwd fails in it."""
        with chore("a look for a moved folder"):
            place = Place(folder.attrs.identity, b"", folder.attrs)
            if (path := await self._source.path_of_anchor(None, place)) and not folder.parent:
                await self._kernel.look_up(path)
