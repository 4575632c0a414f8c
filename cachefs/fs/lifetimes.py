"""How long an answer from the source holds: for the TTL, or under --immutable until a flush.

A lock and a job's start end all answers early: what came before them is *in doubt*. The source's
client has a cache of its own, so a later answer may be just as old. It will do for a `stat`, as on
NFS. But a cached copy is opened only once the server itself has *vouched* for the file.
"""

import contextlib
import math
from collections.abc import Iterator

import trio

from cachefs.config import Config
from cachefs.file.node import Directory, Kernel, Node
from cachefs.fs.nodes import Name, Tree
from cachefs.fs.patterns import Patterns
from cachefs.model import NEVER, Spawn
from cachefs.native.index import Index
from cachefs.source.devices import Devices

# While the tree has more nodes than this, immutable ones are forgotten like any other.
_MOST_NODES = 2_000_000
_NAMES_A_BATCH = 256
_PATIENCE_SECONDS = 2.0
_MOST_CLIENT_SECONDS = 60  # for which NFS keeps attributes by default


class Lifetimes:
    def __init__(
        self,
        config: Config,
        immutable: Patterns,
        tree: Tree,
        index: Index,
        devices: Devices,
        kernel: Kernel,
        spawn: Spawn,
    ) -> None:
        self._patterns, self._has_patterns = immutable, bool(immutable)
        self._tree, self._index, self._kernel, self._spawn = tree, index, kernel, spawn
        self._ttl, self._grant_seconds = config.ttl, config.delegation_seconds
        self._shared = config.shared
        self._covered: dict[Directory, bool] = {}
        self._folder_moves = tree.folder_moves
        self._devices, self._flushed = devices, NEVER
        self._locks: list[float] = []  # when each was taken
        self._job_began = self.doubted_before = trio.current_time()
        self._announce_doubt()

    def covers(self, folder: Directory) -> bool:
        """Whether all that is in a folder is immutable, and so the list of its names too."""
        if not self._has_patterns:
            return False
        if self._folder_moves != self._tree.folder_moves:
            self._covered, self._folder_moves = {}, self._tree.folder_moves
        if (covered := self._covered.get(folder)) is None:
            top, path = self._tree.route(folder)
            covered = top is self._tree.root and self._patterns.match_all_in(path)
            self._covered[folder] = covered
        return covered

    def is_immutable(self, node: Node) -> bool:
        if not self._has_patterns:
            return False
        if isinstance(node, Directory):
            return self.covers(node)
        return node.parent is not None and all(map(self._matches, self._tree.names(node)))

    def holds(self, node: Node, asked: float) -> bool:
        """Whether what the source showed of a node at that time can still be trusted."""
        if trio.current_time() - asked < self._ttl and asked > self.doubted_before:
            return True
        return asked > NEVER and self.is_immutable(node)

    def is_vouched(self, node: Node) -> bool:
        """Whether the server has shown it since the last cause for doubt."""
        vouched, since = node.vouched, self.doubted_before
        # An open on the source itself asks the server, however long its client keeps attributes.
        if self._devices.longest_cache_seconds > _MOST_CLIENT_SECONDS:
            since = max(since, trio.current_time() - max(self._ttl, _MOST_CLIENT_SECONDS))
        return vouched > since or (vouched > NEVER and self.is_immutable(node))

    def true_at(self, device: int, asked: float, from_server: bool) -> float:
        """The latest time at which an answer is sure to have been the server's."""
        return asked if from_server else asked - self._devices.cache_seconds(device)

    def vouch(self, node: Node, asked: float, true_at: float) -> None:
        """After a node was expired, no answer from the client's cache counts, however late."""
        if true_at > node.vouched and (node.vouched > NEVER or true_at == asked):
            node.vouched = true_at

    def vouch_for_new(self, node: Node, asked: float, true_at: float) -> None:
        """A flush could not expire the nodes that were yet to be made."""
        if true_at < self._flushed:
            node.vouched = NEVER
        else:
            node.vouched = asked if self.is_immutable(node) else true_at

    def note_flush(self) -> None:
        self._flushed = trio.current_time()

    def note_new_job(self) -> None:
        self._job_began = trio.current_time()
        self._announce_doubt()

    @contextlib.contextmanager
    def under_lock(self) -> Iterator[None]:
        self._locks.append(since := trio.current_time())
        self._announce_doubt()
        try:
            yield
        finally:
            self._locks.remove(since)
            self._announce_doubt()

    def is_listed(self, folder: Directory) -> bool:
        return folder.listed is not None and self.holds(folder, folder.listed)

    def grant_seconds(self, node: Node) -> float:
        """For how long after its check the front may answer for it."""
        return self.vouched_seconds(node) if self.is_vouched(node) else NEVER

    def vouched_seconds(self, node: Node) -> float:
        """On a shared mount a grant also stands for rights, which end with the TTL."""
        return math.inf if not self._shared and self.is_immutable(node) else self._grant_seconds

    def keeps(self, node: Node) -> bool:
        """Whether a node that nobody uses stays, because it saves a question to the source."""
        if not self._has_patterns or node.checked == NEVER or len(self._tree.nodes) > _MOST_NODES:
            return False
        return node.parent is not None and self.covers(
            node if isinstance(node, Directory) else node.parent
        )

    @contextlib.contextmanager
    def moving(self, tops: list[Node]) -> Iterator[None]:
        """What enters an immutable tree may be stale, and what leaves was given out for ever."""
        before = self._immutable_under(tops)
        yield
        if crossed := before ^ self._immutable_under(tops):
            self._expire(crossed)

    async def expire_in_kernel(self, names: list[Name]) -> None:
        """The kernel locks a folder to forget a name, so this gives up behind a call that hangs."""
        for start in range(0, len(names), _NAMES_A_BATCH):
            batch = [(folder.id, name) for folder, name in names[start : start + _NAMES_A_BATCH]]
            with trio.move_on_after(_PATIENCE_SECONDS) as scope:
                await self._kernel.expire_names(batch)
            if scope.cancelled_caught:
                return

    def expire_under(self, folder: Directory) -> None:
        self._expire(set(self._tree.walk(folder)))

    def let_go(self, node: Node) -> None:
        """An immutable node was flushed."""
        self._tree.drop_other_names(node)  # or a check of one name would vouch for all
        if node.parent:
            self._tree.unclaimed[node.parent] = trio.current_time()

    def dropped(self, folder: Directory) -> None:
        self._covered.pop(folder, None)

    def _announce_doubt(self) -> None:
        self.doubted_before = max([self._job_began, *self._locks])
        self._index.doubt_until(self.doubted_before + self._grant_seconds)

    def _matches(self, at: Name) -> bool:
        if self.covers(at[0]):
            return True
        top, path = self._tree.route(at[0])
        return top is self._tree.root and self._patterns.match((path + b"/" + at[1]).lstrip(b"/"))

    def _immutable_under(self, tops: list[Node]) -> set[Node]:
        if not self._has_patterns:
            return set()
        return {node for top in tops for node in self._tree.walk(top) if self.is_immutable(node)}

    def _expire(self, nodes: set[Node]) -> None:
        names = []
        for node in nodes:
            if node.parent and not isinstance(node, Directory):
                names += [(folder.id, name) for folder, name in self._tree.names(node)]
            self._tree.expire_all_of(node)
            self._kernel.expire_attrs(node.id)
        self._spawn(self._kernel.expire_names, names)
