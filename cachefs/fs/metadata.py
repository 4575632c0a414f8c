"""Lookups and attributes: what the source shows, turned into nodes."""

import contextlib
import errno
import stat
from collections.abc import AsyncIterator, Callable

import trio

from cachefs.cache.catalog import stored_attrs
from cachefs.errors import SourceChanged, os_error
from cachefs.fs import lmdb
from cachefs.fs.answers import Answers
from cachefs.fs.live import LiveNodes
from cachefs.fs.nodes import BYPASS, LIVE, NEVER, RETIRED, VIRTUAL, Directory, Node
from cachefs.fs.open_files import OpenFiles
from cachefs.fs.patterns import Patterns
from cachefs.model import SIGNIFICANT_BYTES, Attrs, Who
from cachefs.storage import kept
from cachefs.storage.source_tree import Page

FOREVER = float(1 << 30)
# Jobs wait for files that other machines write, and stale answers should not outlast an outage.
_SHORT_SECONDS = 1.0
LOOKUP = "lookup"

Restamp = Callable[[Attrs | None, Attrs], None]


def _agree(one: bytes, other: bytes) -> bool:
    return one == other or one[:SIGNIFICANT_BYTES] == other[:SIGNIFICANT_BYTES]


class Metadata:
    def __init__(
        self, files: OpenFiles, answers: Answers, bypass: Patterns, ttl: float, shared: bool
    ) -> None:
        self.files, self.answers, self.bypass = files, answers, bypass
        self.tree, self.context, self.source = files.tree, files.context, files.context.source
        self.ttl, self.shared = ttl, shared
        self.stat_seconds = 0.0  # what a single stat has cost lately
        self.live = LiveNodes(files)

    def timeouts(self, node: Node) -> tuple[float, float]:
        """How long the kernel may keep the node's name, and its attributes."""
        # The kernel's names are common to all users, so on a shared mount it keeps none.
        name = 0 if self.shared or node.flags & BYPASS else self._time_left(node.checked)
        if isinstance(node, Directory):
            return name, self._time_left(node.attrs_checked)
        file = self.files.by_node.get(node.id)
        return name, 0 if node.flags & LIVE or (file and file.content.unstamped) else FOREVER

    @property
    def missing_timeout(self) -> float:
        return 0 if self.shared or self.bypass else min(self.ttl, _SHORT_SECONDS)

    def fresh(self, folder: Directory, name: bytes, who: Who) -> Node | None:
        """The node of this name, if the source need not be asked."""
        node = folder.children.get(name)
        if node is None or node.flags & BYPASS:
            return None
        if not node.flags & VIRTUAL and not trio.current_time() - node.checked < self.ttl:
            return None
        if self.shared and not self.answers.is_fresh(who, (LOOKUP, self.tree.path(folder, name))):
            return None
        return node

    async def lookup(self, folder: Directory, name: bytes, who: Who) -> Node | None:
        """The node of a name, or None. It must be claimed before the next await."""
        if node := self.fresh(folder, name, who):
            return node
        if kept.is_store(name):
            return None
        with self.tree.holding(folder):
            if not await self.answers.briefly(lambda: self._refresh_name(folder, name, who)):
                known, node = self._recall(folder, name, who)
                if known:
                    return node
                await self._refresh_name(folder, name, who)
            return folder.children.get(name)

    async def revalidate(self, node: Node, who: Who) -> None:
        """Bring up to date those attributes that can go stale."""
        file = self.files.by_node.get(node.id)
        if isinstance(node, Directory):
            expired = not trio.current_time() - node.attrs_checked < self.ttl
            if expired and (node.parent or node is self.tree.root):
                await self.answers.briefly(lambda: self._refresh_folder(node, who))
        elif file and file.content.unstamped:
            await self.answers.briefly(file.writing.stamp)
        elif node.flags & LIVE and not (file and file.local is not None):
            await self.answers.briefly(lambda: self.refresh_live(node, who))

    async def refresh_live(self, node: Node, who: Who) -> None:
        file = self.files.by_node.get(node.id)
        asked, sync = trio.current_time(), bool(node.flags & BYPASS)
        if file and (descriptor := file.any_descriptor):
            descriptor.share()
            try:
                attrs = await self.source.ask(file.content.who, lambda: descriptor.stat(sync), b"")
            finally:
                descriptor.close()
        elif not node.parent:
            return
        else:
            path = self.tree.path(node)
            found = await self._stat(path, who)
            if not found or not self._is_same_file(node, found):
                if self.tree.touched_since((node.parent, node.name), asked) or not node.parent:
                    return
                self.tree.retire(node)
                raise SourceChanged
            attrs = found
        if not self.is_ours_newer(node, attrs, asked):
            self.live.follow(node, attrs, asked)

    def observe(self, folder: Directory, name: bytes, attrs: Attrs, asked: float) -> bool:
        """Take in what the source showed under a name. False if a change of ours outdated it."""
        tree, old = self.tree, folder.children.get(name)
        if tree.touched_since((folder, name), asked):
            return False
        if old and (old.checked > asked or old.flags & VIRTUAL):
            return True
        if old and type(old) is Node and not old.flags & LIVE:
            if _agree(attrs.pack(), old.packed):
                old.checked = asked
                self.offer(old)
                return True
        node = old if old and self._is_same_file(old, attrs) else tree.hard_linked(attrs)
        if node and not self._update(node, attrs, asked):
            self._supersede(node, attrs)
            node = None
        if node is None:
            if tree.touched_since(attrs.identity, asked):
                return False
            if old := folder.children.get(name):
                self._supersede(old, attrs)
            node = self.new_node(folder, name, attrs)
            self.live.mark_if_changing(node, attrs)
        tree.add_name(folder, name, node)
        node.checked = asked
        return True

    def offer(self, node: Node) -> None:
        """Let the fast path answer lookups of a file's name for what is left of its TTL."""
        if node.parent and not self.shared and node.checked > NEVER:
            seconds = node.checked + self.ttl - trio.current_time()
            self.context.catalog.leases.offer_names(node.parent.id, [(node.name, node.id)], seconds)

    def forget(self, node: Node, count: int) -> None:
        """The kernel drops references to a node, usually because it is short of memory.

        The next epoch will ask for a cached file again, so it stays while its folder is in use.
        """
        if node.parent and not node.flags and self.context.catalog.leases.state(node.id).file:
            self.tree.forget_later(node, count)
            self.offer(node)
        else:
            self.tree.forget(node, count)

    def confirm(self, folder: Directory, page: Page, asked: float) -> Page:
        """`observe` in bulk, for files that have not changed. Returns the other entries."""
        find, touched_since = folder.children.get, self.tree.touched_since
        offers, others = [], []
        for entry in page:
            node = find(entry[0])
            if (
                type(node) is Node
                and not node.flags
                and node.parent is folder
                and node.checked <= asked
                and _agree(node.packed, entry[1])
                and not touched_since((folder, entry[0]), asked)
            ):
                node.checked = asked
                offers.append((node.name, node.id))
            else:
                others.append(entry)
        seconds = asked + self.ttl - trio.current_time()
        self.context.catalog.leases.offer_names(folder.id, offers, seconds)
        return others

    def observe_missing(self, folder: Directory, name: bytes, asked: float) -> bool:
        if self.tree.touched_since((folder, name), asked):
            return False
        node = folder.children.get(name)
        if node and node.checked <= asked and not node.flags & VIRTUAL:
            self.context.catalog.discard_path(self.context.key(self.tree.path(node)))
            with self.tree.holding(node):
                self.tree.remove_name(folder, name)
                self.retire(node)
        return True

    def new_node(self, folder: Directory, name: bytes, attrs: Attrs) -> Node:
        node = self.tree.create(attrs)
        if self._is_bypassed(folder, name, attrs):
            node.flags = LIVE | BYPASS
        self.tree.add_name(folder, name, node)
        self.tree.unclaimed[folder] = node.checked = trio.current_time()
        if isinstance(node, Directory):
            node.attrs_checked = node.checked
        return node

    def _is_bypassed(self, folder: Directory, name: bytes, attrs: Attrs) -> bool:
        if not self.bypass or not stat.S_ISREG(attrs.mode):
            return False
        return self.bypass.match(self.tree.path(folder, name))

    def is_wrongly_bypassed(self, node: Node) -> bool:
        """Whether a rename has moved a file into a --bypass pattern, or out of one."""
        if not node.parent or node.flags & VIRTUAL:
            return False
        return self._is_bypassed(node.parent, node.name, node.attrs) != bool(node.flags & BYPASS)

    @contextlib.asynccontextmanager
    async def own_change(self, node: Node) -> AsyncIterator[Restamp]:
        """For a change of ours that moves a file's ctime and leaves its bytes alone.

        Yields a function that takes the attributes from before and after it.
        """

        def restamp(_: Attrs | None, after: Attrs) -> None:
            node.packed = after.pack()
            if isinstance(node, Directory):
                node.attrs_checked = trio.current_time()

        with self.tree.holding(node), self.tree.changing(node.attrs.identity):
            if not stat.S_ISREG(node.attrs.mode):
                yield restamp
                return
            with self.files.using(node) as file:
                async with file.content.gate.change():
                    await file.writing.stamp_locked()
                    yield file.writing.restamp
                file.publish()

    def _time_left(self, checked: float) -> float:
        age = trio.current_time() - checked
        if age < self.ttl:
            return min(self.ttl - age, FOREVER)
        return min(self.ttl, _SHORT_SECONDS) if self.source.problem else 0

    def _recall(self, folder: Directory, name: bytes, who: Who) -> tuple[bool, Node | None]:
        """With the source away: whether we know the answer to a lookup, and what it is."""
        path = self.tree.path(folder, name)
        if self.shared and not self.answers.knows(who, (LOOKUP, path)):
            return False, None
        if node := folder.children.get(name):
            return True, node
        key, ledger = self.context.key(path), self.context.catalog.ledger
        attrs = stored_attrs(row) if (row := ledger.by_path(key)) else None
        if not attrs and next(ledger.under(key), None):
            # A folder with cached files. Inode number 0 lets the real one take its place later.
            attrs = folder.attrs._replace(ino=0)
        if attrs:
            node = self.new_node(folder, name, attrs)
            node.checked = NEVER
            if isinstance(node, Directory):
                node.attrs_checked = NEVER
            return True, node
        # Any other name may be new, and a job must not take a checkpoint for missing.
        return lmdb.data_name(name) in folder.children, None

    async def _refresh_name(self, folder: Directory, name: bytes, who: Who) -> None:
        tree = self.tree
        while True:
            path, moves, asked = tree.path(folder, name), tree.folder_moves, trio.current_time()
            attrs = await self._stat(path, who)
            self.stat_seconds += (min(trio.current_time() - asked, 0.1) - self.stat_seconds) / 8
            moved = tree.folders_moving or moves != tree.folder_moves
            if attrs:
                taken = tree.path(folder, name) == path and self.observe(folder, name, attrs, asked)
            else:
                taken = not moved and self.observe_missing(folder, name, asked)
            # While a change of ours is under way, the table holds what was true before it.
            if taken or (attrs and name in folder.children):
                if self.shared:
                    self.answers.put(who, (LOOKUP, path), asked)
                return
            await trio.sleep(0.002)

    async def _stat(self, path: bytes, who: Who) -> Attrs | None:
        sync = self.bypass.match(path)

        def call() -> Attrs | None:
            try:
                return self.source.tree.stat(path, sync)
            except FileNotFoundError:
                return None

        try:
            return await self.source.ask(who, call, path)
        except PermissionError:
            self.answers.drop(who, (LOOKUP, path))
            raise

    async def _refresh_folder(self, folder: Directory, who: Who) -> None:
        tree, asked, moves = self.tree, trio.current_time(), self.tree.folder_moves
        try:
            attrs = await self._stat(tree.path(folder), who)
        except (PermissionError, SourceChanged):
            return  # a process may stay in a folder that it could no longer reach
        if attrs and (folder is tree.root or self._is_same_file(folder, attrs)):
            self._update(folder, attrs, asked)
        elif not (tree.folders_moving or moves != tree.folder_moves or not folder.parent):
            if not tree.touched_since((folder.parent, folder.name), asked):
                tree.retire(folder)
                raise os_error(errno.ESTALE)

    def _is_same_file(self, node: Node, attrs: Attrs) -> bool:
        known = node.attrs
        if stat.S_IFMT(known.mode) != stat.S_IFMT(attrs.mode):
            return False
        if isinstance(node, Directory):
            return not known.ino or (
                known.dev == attrs.dev and self.source.tree.same_file(known, attrs)
            )
        return known.identity == attrs.identity

    def is_ours_newer(self, node: Node, attrs: Attrs, asked: float) -> bool:
        if file := self.files.by_node.get(node.id):
            content = file.content
            if content.unstamped or content.gate.changing or content.changed_at > asked:
                return True
            if file.local is not None:
                return True
        return self.tree.touched_since(attrs.identity, asked)

    def _update(self, node: Node, attrs: Attrs, asked: float) -> bool:
        """Give a node newer attributes. False if they are those of another version."""
        if self.is_ours_newer(node, attrs, asked):
            return True
        if isinstance(node, Directory):
            if asked >= node.attrs_checked:
                node.packed, node.attrs_checked = attrs.pack(), asked
        elif node.flags & LIVE:
            self.live.follow(node, attrs, asked)
        elif not _agree(attrs.pack(), node.packed):
            # Some sources change a mode or an owner and keep the ctime. The cache outlives that.
            return False
        return True

    def _supersede(self, node: Node, attrs: Attrs) -> None:
        key = self.context.key(self.tree.path(node)) if node.parent else b""
        self.retire(node)
        self.context.catalog.discard_path(key, unless=attrs)

    def retire(self, node: Node) -> None:
        if not node.flags & RETIRED:
            self.context.catalog.leases.forget(node.id)
            file = self.files.by_node.get(node.id)
            self.tree.retire(node)
            if file:
                file.publish()
                self.files.end_run(file)
