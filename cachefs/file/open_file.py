"""A regular file while anything uses it."""

import contextlib
from collections.abc import Iterator
from typing import TYPE_CHECKING

import trio

from cachefs.cache.entry import Entry
from cachefs.file.check import Check
from cachefs.file.comparer import Comparer
from cachefs.file.copy import CachedCopy
from cachefs.file.descriptors import Descriptors
from cachefs.file.growth import Growth
from cachefs.file.handles import FileHandles
from cachefs.file.memory import Memory
from cachefs.file.overwrites import Overwrites
from cachefs.file.pages import PageCache
from cachefs.file.provisional import Provisional
from cachefs.file.retries import Retries
from cachefs.file.rwlock import RWLock
from cachefs.file.writes import OwnWrites
from cachefs.inodes.node import Node
from cachefs.inodes.states import Event, State
from cachefs.model import Attrs

if TYPE_CHECKING:
    from cachefs.file.files import Files


class OpenFile:
    """Owns the count of a file's users, and its parts. Each part owns one kind of fact about it.

    `Lifecycle` alone writes `node`, `attrs` and `aliases`.
    """

    def __init__(self, node: Node, files: "Files") -> None:
        self.node, self.attrs = node, node.attrs
        # Earlier nodes of this file that are still passed through. They share its cache file.
        self.aliases: list[Node] = []
        self.users = 0  # handles and calls under way
        self.opened_at = self.left_at = trio.current_time()
        self._lifecycle, self._closer = files.lifecycle, files.closer

        inodes, cache, log, spawn = files.inodes, files.cache, files.log, files.spawn
        self.lock = RWLock()
        self.handles = FileHandles(self, cache.index)
        self.retries = Retries(self)
        self.source = Descriptors(self, files.table.opener_of(node), files.source, inodes.paths)
        self.copy = CachedCopy(self, cache, inodes.paths)
        self.memory = Memory(self, log)
        self.pages = PageCache(self, inodes.kernel, files.attr_replies, spawn)
        self.growth = Growth(self, inodes, spawn)
        self.comparer = Comparer(self, cache)
        self.check = Check(self, files.revalidator, files.attr_replies, cache, files.locks, spawn)
        self.writes = OwnWrites(self, inodes.paths, spawn)
        self.provisional = Provisional(self, cache, inodes.expiry, spawn)
        self.overwrites = Overwrites(self, inodes, files.source, log)
        self.fetcher, self.writer, self.write_delegator, self.updater = files.engine.attach(self)

    @property
    def state(self) -> State:
        return self.node.state

    @property
    def cached(self) -> Entry | None:
        """Its entry, if that has a cache file."""
        entry = self.copy.entry
        return entry if entry and entry.exists and not entry.gone else None

    @property
    def is_whole(self) -> bool:
        return (entry := self.cached) is not None and entry.is_whole

    @property
    def is_closed(self) -> bool:
        return not self._closer.knows(self)

    def visible_attrs(self) -> Attrs:
        if self.memory.is_used:
            return self.attrs._replace(size=len(self.memory.data))
        delegation = self.writes.delegation
        return self.attrs._replace(size=delegation.size) if delegation else self.attrs

    def hold(self) -> "OpenFile":
        """Until a `release`. A task that works on a file holds it."""
        self.users += 1
        return self

    def release(self) -> None:
        self.users -= 1
        if not self.users:
            self.left_at = trio.current_time()
            self._closer.note_idle(self)

    @contextlib.contextmanager
    def holding(self) -> Iterator["OpenFile"]:
        try:
            yield self.hold()
        finally:
            self.release()

    def apply(self, event: Event, attrs: Attrs | None = None) -> None:
        self._lifecycle.apply(self.node, event, attrs)

    def offer(self, event: Event, attrs: Attrs | None = None) -> None:
        self._lifecycle.offer(self.node, event, attrs)

    def changed(self) -> None:
        """One of the facts that its delegation depends on has changed."""
        self._lifecycle.publish(self)

    def changing(self) -> contextlib.AbstractContextManager[None]:
        """For many such changes, which are then published together."""
        return self._lifecycle.publishing_once(self)

    def note_written(self) -> None:
        self._lifecycle.note_written(self)

    def strand_readers(self) -> None:
        """Its cache file has missed a change, and the kernel reads that by itself."""
        self._lifecycle.strand(self)
