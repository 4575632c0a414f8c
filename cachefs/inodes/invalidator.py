"""Ending the life of names early, in the table and in the kernel's cache alike."""

import collections
import contextlib
from collections.abc import Callable, Iterator

import trio

from cachefs.inodes.expiry import Expiry
from cachefs.inodes.kernel import Kernel
from cachefs.inodes.node import Directory, Name, Node
from cachefs.inodes.own_changes import OwnChanges
from cachefs.inodes.table import InodeTable
from cachefs.model import NEVER, Spawn

_NAMES_A_BATCH = 256
_PATIENCE_SECONDS = 2.0
_MOST_NEIGHBOURS = 4096


class Invalidator:
    """Decides which names an event outdates, and takes them back from the kernel."""

    def __init__(
        self, table: InodeTable, expiry: Expiry, changes: OwnChanges, kernel: Kernel, spawn: Spawn
    ) -> None:
        self._table, self._expiry, self._changes = table, expiry, changes
        self._kernel, self._spawn = kernel, spawn
        self._misnamed = collections.Counter[Node]()

    def is_misnamed(self, node: Node) -> bool:
        """Whether the kernel may still reach it by a spelling that a change of ours has ended."""
        return node in self._misnamed

    async def expire_in_kernel(self, names: list[Name]) -> None:
        """The kernel locks a folder to forget a name, so this gives up behind a call that hangs."""
        for start in range(0, len(names), _NAMES_A_BATCH):
            batch = [(folder.id, name) for folder, name in names[start : start + _NAMES_A_BATCH]]
            with trio.move_on_after(_PATIENCE_SECONDS) as scope:
                await self._kernel.expire_names(batch)
            if scope.cancelled_caught:
                return

    async def flush(self, top: Node, take_negatives: Callable[[], list[Name]]) -> None:
        """All under `top`. That is how changes show under --ttl inf or --immutable."""
        table, names = self._table, []
        self._expiry.void_rights()
        for count, node in enumerate(table.walk(top), 1):
            self._expiry.expire_all_of(node)
            if isinstance(node, Directory):
                self._kernel.expire_attrs(node.id)
            elif node.lookups:
                names += table.names(node)
            if self._expiry.is_immutable(node):
                table.drop_other_names(node)  # or a check of one name would vouch for all
                if node.parent:
                    table.unclaimed.add(node.parent)
            if count % _NAMES_A_BATCH == 0:
                await trio.lowlevel.checkpoint()
        await self.expire_in_kernel(names + _without_folders(take_negatives()))

    async def expire_name(self, node: Node) -> None:
        self._expiry.expire(node)
        await self.expire_in_kernel(_without_folders(self._table.names(node)))

    async def expire_neighbours(self, node: Node) -> None:
        """The names that begin as this file's does: a lock on it often guards those."""
        names = []
        if folder := node.parent:
            folder.expire_attrs()
            folder.expire_listing()
            folder.set_times(folder.checked, NEVER)
            stem = node.name.lstrip(b".").partition(b".")[0]
            is_short = len(folder.children) <= _MOST_NEIGHBOURS
            for name, other in folder.children.items() if is_short else ():
                if other is not node and other.checked > NEVER and name.startswith(stem):
                    self._expiry.expire(other)
                    names.append((folder, name))
        await self.expire_in_kernel(_without_folders(names))

    def take_spellings(self, node: Node, names: list[Name]) -> None:
        """A change through another spelling has ended these.

        That change holds their folder's lock, so the kernel forgets them only after it has
        returned. Until then the calls that reach the node are sent back.
        """

        async def tell() -> None:
            await self._kernel.expire_names([(folder.id, name) for folder, name in names])
            self._misnamed -= collections.Counter([node])
            self._expiry.release(node)

        self._misnamed[node] += 1
        self._expiry.withhold(node)
        self._spawn(tell)

    def expire_under(self, folder: Directory) -> None:
        self._expire(set(self._table.walk(folder)))

    def expect_new(self, path: bytes) -> Name:
        """This path was made behind the table's back. Returns the first name that it lacks."""
        folder = self._table.root
        for name in path.split(b"/"):
            if not isinstance(child := folder.children.get(name), Directory):
                break
            folder = child
        folder.note_unknown_name()
        folder.expire_attrs()
        self._changes.touch((folder, name))
        return folder, name

    @contextlib.contextmanager
    def crossing_immutable(self, tops: list[Node]) -> Iterator[None]:
        """What enters an immutable tree may be stale, and what leaves was given out for ever."""
        before = self._immutable_under(tops)
        yield
        if crossed := before ^ self._immutable_under(tops):
            self._expire(crossed)

    def _immutable_under(self, tops: list[Node]) -> set[Node]:
        if not self._expiry.has_immutable:
            return set()
        nodes = (node for top in tops for node in self._table.walk(top))
        return set(filter(self._expiry.is_immutable, nodes))

    def _expire(self, nodes: set[Node]) -> None:
        names = []
        for node in nodes:
            if node.parent and not isinstance(node, Directory):
                names += [(folder.id, name) for folder, name in self._table.names(node)]
            self._expiry.expire_all_of(node)
            self._kernel.expire_attrs(node.id)
        self._spawn(self._kernel.expire_names, names)


def _without_folders(names: list[Name]) -> list[Name]:
    """Before Linux 6.2, forgetting a folder's name would end the mounts on it."""
    return [at for at in names if not isinstance(at[0].children.get(at[1]), Directory)]
