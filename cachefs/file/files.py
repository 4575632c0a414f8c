"""The package, put together."""

import contextlib
import stat
from collections.abc import Awaitable, Callable, Iterator
from typing import TypeVar

import trio

from cachefs.cache.cache import Cache
from cachefs.file.attr_replies import AttrReplies
from cachefs.file.closer import Closer
from cachefs.file.deferred import Deferred
from cachefs.file.delegator import Delegator
from cachefs.file.handles import Handle, HandleTable
from cachefs.file.lifecycle import Lifecycle
from cachefs.file.open_file import OpenFile
from cachefs.file.ports import Engine, FileLog, LockHolders
from cachefs.file.revalidator import Revalidator, Verdict
from cachefs.file.table import FileTable
from cachefs.inodes.inodes import Inodes
from cachefs.inodes.node import Directory, Node
from cachefs.inodes.states import Event, State
from cachefs.logs import chore
from cachefs.model import Attrs, Spawn, Who, may_write
from cachefs.source.source import Source
from cachefs.source.source_file import SourceFile
from cachefs.source.targets import Target

T = TypeVar("T")


class Files:
    """Brings a file into use, and does what works alike whether a node is in use or not."""

    def __init__(
        self,
        inodes: Inodes,
        source: Source,
        cache: Cache,
        engine: Engine,
        locks: LockHolders,
        log: FileLog,
        spawn: Spawn,
    ) -> None:
        self.inodes, self.source, self.cache = inodes, source, cache
        self.engine, self.locks, self.log, self.spawn = engine, locks, log, spawn
        self.deferred = Deferred()
        self.table = table = FileTable(cache.index, self.deferred)
        self.get = table.get
        self.handles = HandleTable(cache.catalog, self.deferred, log)
        self.attr_replies = AttrReplies(inodes.kernel)
        self.delegator = Delegator(cache.index, inodes)
        self.lifecycle = Lifecycle(table, self.delegator, inodes, cache, log)
        self.revalidator = Revalidator(table, self.lifecycle, cache.index, source.clocks)
        self.closer = Closer(table, self.lifecycle, cache, log, spawn)

    def acquire(self, node: Node) -> OpenFile:
        """Its file, held until a `release`."""
        if (file := self.get(node)) is None:
            self.cache.index.end_fetch_permit(node.id)
            self.table.add(node, file := OpenFile(node, self))
            self.inodes.table.hold(node)
        return file.hold()

    @contextlib.contextmanager
    def holding(self, node: Node) -> Iterator[OpenFile]:
        file = self.acquire(node)
        try:
            yield file
        finally:
            file.release()

    def begin_new(
        self, node: Node, descriptor: SourceFile, flags: int, who: Who, number: int = 0
    ) -> Handle:
        """The first handle of a file that we have just made."""
        with self.holding(node) as file:
            file.source.act_as(who)
            file.check.note_stamped(trio.current_time())
            with file.changing():
                file.copy.start_empty()
                handle = self.handles.begin(file, flags, who, number)
            handle.attach(descriptor)
            if may_write(flags):
                handle.note_write()
            return handle

    def current(self, node: Node) -> Node:
        """The node that has the names of an alias, or else itself."""
        return file.node if (file := self.get(node)) else node

    def visible_attrs(self, node: Node) -> Attrs:
        file = None if node.state is State.STABLE else self.get(node)
        return file.visible_attrs() if file and file.node is node else node.attrs

    def hides_size(self, node: Node) -> bool:
        return (file := self.get(node)) is not None and file.growth.hides_size

    async def until_size_shows(self, node: Node) -> None:
        """Just before a reply with its attributes: see growth.py."""
        if self.hides_size(node):
            with self.holding(node) as file:
                await file.growth.until_size_shows()

    async def reach(self, node: Node, call: Callable[[Target], Awaitable[T]], insist: bool) -> T:
        """Make a call on a node by its name, or through a descriptor once it has none."""
        if file := self.get(node):
            return await file.source.reach(call, insist)
        return await self.inodes.paths.reach(node, call, insist)

    async def await_check(self, node: Node) -> None:
        with self.holding(node) as file:
            await self.source.link.unless_lost(file.check.wait)

    def observe(self, node: Node, found: Attrs, asked: float) -> None:
        """Give a node the attributes that the source showed, unless they are old news."""
        if self.inodes.own_changes.touched_since(found.identity, asked):
            return
        if isinstance(node, Directory):
            if asked >= node.attrs_checked:
                node.set_attrs(found)
                node.note_attrs_checked(asked)
        elif not stat.S_ISREG(found.mode):
            node.set_attrs(found)
        else:
            if node.state is State.SETTLING:
                self.match_bypass(node)
            self._observe_file(node, found, asked)

    def match_bypass(self, node: Node, is_unmapped: bool = False) -> None:
        """After a file has got a name."""
        bypass, table = self.inodes.bypass, self.inodes.table
        if not (bypass and node.parent and stat.S_ISREG(node.attrs.mode)):
            return
        matches = any(bypass.match(table.path(*at)) for at in table.names(node))
        if matches != (node.state is State.BYPASSED):
            with self.holding(node) as file:
                is_read_directly = file.handles.are_passed_through() or (
                    not is_unmapped and self.revalidator.may_be_mapped(node)
                )
                if matches and is_read_directly:
                    # Its readers need its cache file. Until they go, each use asks the source.
                    self.inodes.expiry.expire(node)
                    file.changed()
                    if not is_unmapped:
                        self.spawn(self._bypass_unless_mapped, file.hold())
                else:
                    self.lifecycle.offer(node, Event.BYPASS if matches else Event.UNBYPASS)

    async def _bypass_unless_mapped(self, file: OpenFile) -> None:
        try:
            with chore("a look for a mapping"):
                await file.copy.load()
                if not await file.copy.is_mapped():
                    self.match_bypass(file.node, is_unmapped=True)
        finally:
            file.release()

    def _observe_file(self, node: Node, found: Attrs, asked: float) -> None:
        if file := self.get(node):
            if file.node is node:
                file.check.observe(found, asked)
        elif (verdict := self.revalidator.take(node, found, asked)) is not Verdict.DONE:
            with self.holding(node) as file:
                file.check.follow(verdict, found, asked)
