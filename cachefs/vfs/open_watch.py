"""Keeps handles that stay open in touch with the source. A warm one would never ask by itself.

- Its file is opened on the source, so that an append is still found after a delete or a replace.
- If the kernel reads it without us, or has many of its pages, its stamps are polled.
- If its file is out of reach, nobody can tell whether that had grown. It then gets an error, as on
  NFS.
"""

import collections
import dataclasses
import math
import resource
import secrets
from collections.abc import Awaitable, Callable, Sequence
from typing import TypeVar

import trio

from cachefs import logs
from cachefs.config import Config
from cachefs.errors import SOURCE_FAULTS, SourceChanged, tolerate
from cachefs.file.check import COMPARED_AT_ONCE
from cachefs.file.files import Files
from cachefs.file.handles import Handle
from cachefs.file.open_file import OpenFile
from cachefs.inodes.inodes import Inodes
from cachefs.inodes.node import ROOT, Node
from cachefs.inodes.states import RETIRED, State
from cachefs.logs import chore
from cachefs.model import Attrs, Who
from cachefs.namespace.refresher import Refresher
from cachefs.native.index import Index
from cachefs.source.source import Source
from cachefs.system import ticks

T = TypeVar("T")

_POLL_SECONDS = 0.25
_SHORTEST_WAIT_SECONDS = 0.1
_CALLS_AT_ONCE = 32
_MOST_DESCRIPTORS = 1024


@dataclasses.dataclass(slots=True)
class _Watched:
    since: float
    due: float
    is_lost: bool = False
    has_failed: bool = False


class OpenWatch:
    """Owns when each open file is next looked at, and which of them are out of reach."""

    def __init__(
        self,
        config: Config,
        inodes: Inodes,
        files: Files,
        refresher: Refresher,
        index: Index,
        source: Source,
    ) -> None:
        self._ttl, self._inodes, self._table = config.delegation_seconds, inodes, inodes.table
        self._files, self._lifecycle, self._refresher = files, files.lifecycle, refresher
        self._index, self._source = index, source
        self._watched: dict[int, _Watched] = {}  # by node
        self._held: set[int] = set()
        self._most_held = min(
            _MOST_DESCRIPTORS, resource.getrlimit(resource.RLIMIT_NOFILE)[0] // 16
        )
        self._round_seconds = 0.0
        self._doomed: dict[bytes, Node] = {}

    async def run(self) -> None:
        while True:
            await ticks.tick(_POLL_SECONDS)
            due = self._find_due()
            if self._watched:
                ticks.stir()
            if due and not self._source.link.problem:
                began = trio.current_time()
                with chore("a check of the open files"):
                    await self._look_at(due)
                took = trio.current_time() - began
                self._round_seconds = max(took, 0.9 * self._round_seconds)
            self._find_stranded()
            await _for_each(self._fail_handles, self._find_failing())

    async def before_attrs(self, node: Node) -> None:
        """The kernel asks for these before it tells a reader that a file ends."""
        if node.id not in self._watched or not self._has_strayed(node):
            return
        with tolerate(SOURCE_FAULTS):
            await self._source.link.unless_away(lambda: self._follow([node]))
        if self._is_overdue(node):
            raise SourceChanged

    async def before_direct_read(self, handle: Handle, offset: int, size: int) -> None:
        """For a handle that skips the page cache it does not ask, even once the file has rested."""
        file = handle.file
        if file.state is State.STABLE and offset + size > file.attrs.size:
            await self._refresher.revalidate(file.node, handle.who)
        if offset >= file.attrs.size:
            await self.before_attrs(file.node)

    def is_lost(self, node: Node) -> bool:
        return (watched := self._watched.get(node.id)) is not None and watched.is_lost

    def take_doomed(self, name: bytes) -> Node | None:
        """The node for which we are having this name looked up: see `_fail_handles`."""
        return self._doomed.pop(name, None) if self._doomed else None

    def _find_due(self) -> list[Node]:
        now, known = trio.current_time(), self._watched
        first = now + max(_SHORTEST_WAIT_SECONDS, self._ttl / 10)
        by_node = self._files.table.by_node
        read_by_us = [number for number, file in by_node.items() if file.handles.readers]
        self._watched = {
            number: known.get(number) or _Watched(now, first)
            for number in (*self._index.open_nodes(), *read_by_us)
        }
        self._held.intersection_update(self._watched)
        self._lifecycle.forget_all_but(self._watched)
        due = []
        for number, watched in self._watched.items():
            if watched.due <= now and (node := self._table.nodes.get(number)):
                # Early enough for the next round to end within the TTL.
                watched.due = now + self._ttl - 2 * (_POLL_SECONDS + self._round_seconds)
                watched.is_lost = watched.is_lost and self._has_strayed(node)
                if not watched.is_lost and not self._inodes.expiry.is_immutable(node):
                    due.append(node)
        return due

    async def _look_at(self, due: list[Node]) -> None:
        polled = [self._files.current(node) for node in due if self._needs_polling(node)]
        await _for_each(self._revalidate, await self._find_changed(polled))
        await _for_each(
            self._check_left_behind, [n for n in due if n.id in self._lifecycle.left_behind]
        )
        await self._follow([node for node in due if self._has_strayed(node)])
        unheld = [node for node in due if node.id not in self._held]
        await _for_each(self._hold, unheld[: self._most_held - len(self._held)])

    def _needs_polling(self, node: Node) -> bool:
        return self._index.delegation(node.id).passthrough or node.attrs.size > COMPARED_AT_ONCE

    async def _find_changed(self, nodes: list[Node]) -> list[Node]:
        """Those that may have. A call for each would keep Python busy for longer than the TTL."""
        changed: list[Node] = []
        by_user = collections.defaultdict[Who, list[Node]](list)
        for node in nodes:
            if node.state is State.STABLE:
                (by_user[self._files.table.opener_of(node)] if node.parent else changed).append(
                    node
                )

        async def compare(batch: tuple[Who, list[Node]]) -> None:
            who, some = batch
            found = await self._source.stat_paths(who, list(map(self._table.path, some)))
            for node, attrs in zip(some, found, strict=True):
                if attrs is None or attrs.version != node.attrs.version:
                    changed.append(node)

        size = math.ceil(len(nodes) / _CALLS_AT_ONCE)
        batches = [
            (who, some[start : start + size])
            for who, some in by_user.items()
            for start in range(0, len(some), size)
        ]
        await _for_each(compare, batches)
        return changed

    async def _revalidate(self, node: Node) -> None:
        self._inodes.expiry.expire(node)
        await self._refresher.revalidate(node, self._files.table.opener_of(node))

    def _find_stranded(self) -> None:
        """A lost cache file serves its readers well until the file changes."""
        for node in filter(None, map(self._table.nodes.get, self._lifecycle.left_behind)):
            if newer := self._table.current(node.attrs):
                self._strand_if_changed(node, newer.attrs)

    async def _check_left_behind(self, node: Node) -> None:
        who, path = self._files.table.opener_of(node), self._table.path(node)
        if found := (await self._source.stat_paths(who, [path]))[0]:
            self._strand_if_changed(node, found)

    def _strand_if_changed(self, node: Node, found: Attrs) -> None:
        held = node.attrs
        if found.identity == held.identity and (found.size, found.mtime) != (held.size, held.mtime):
            self._lifecycle.strand_node(node)

    def _has_strayed(self, node: Node) -> bool:
        """Whether its name, or one above it, is gone through no change of ours."""
        node = self._files.current(node)
        is_placed = node.route()[0].id == ROOT
        file = self._files.get(node)
        is_cut_off = node.state in RETIRED and file is not None and file.check.was_cut_off
        is_current = node.state is State.STABLE or is_cut_off
        return not is_placed and is_current and node.attrs.nlink > 0

    async def _follow(self, nodes: list[Node]) -> None:
        nodes = [node for node in nodes if not self.is_lost(node)]
        unopened = [node for node in nodes if not (node.parent or self._has_descriptor(node))]
        missing = await self._inodes.paths.search_for(list(map(self._files.current, unopened)))

        async def follow(node: Node) -> None:
            try:
                if self._files.current(node) in missing:
                    raise SourceChanged
                with self._files.holding(node) as file:
                    await self._connect(file, insist=True)
                    await file.check.ask_source(sync=False)
            except (SourceChanged, PermissionError):
                if watched := self._watched.get(node.id):
                    watched.is_lost = True

        await _for_each(follow, nodes)

    def _has_descriptor(self, node: Node) -> bool:
        file = self._files.get(node)
        return file is not None and file.source.any() is not None

    async def _hold(self, node: Node) -> None:
        self._held.add(node.id)
        if self._files.current(node).state is State.STABLE and not self.is_lost(node):
            with self._files.holding(node) as file:
                await self._connect(file, insist=False)

    async def _connect(self, file: OpenFile, insist: bool) -> None:
        await file.copy.load()
        file.source.keep_reader()
        await file.fetcher.connect(insist=insist)

    def _is_overdue(self, node: Node) -> bool:
        """Until a handle is as old as the TTL, it need not know of any change."""
        if (watched := self._watched.get(node.id)) is None or not watched.is_lost:
            return False
        age = trio.current_time() - watched.since
        is_old = age >= max(self._ttl - _POLL_SECONDS, _SHORTEST_WAIT_SECONDS)
        return is_old and self._has_strayed(node)

    def _find_failing(self) -> list[Node]:
        lost = [number for number, watched in self._watched.items() if watched.is_lost]
        nodes = filter(None, map(self._table.nodes.get, {*lost, *self._lifecycle.stranded}))
        return [
            node
            for node in nodes
            if (node.id in self._lifecycle.stranded or self._is_overdue(node))
            and self._index.delegation(node.id).passthrough
            and node.id in self._watched
            and not self._watched[node.id].has_failed
        ]

    async def _fail_handles(self, node: Node) -> None:
        """No request of a passed-through handle could carry an error.

        But the kernel gives EIO for an inode once a lookup has shown it as another kind of file.
        """
        self._watched[node.id].has_failed = True
        is_stranded = node.id in self._lifecycle.stranded
        why = "its cache file has missed a change" if is_stranded else "it is gone from the source"
        path = self._inodes.paths.key_of(self._table.path(node))
        logs.fault(path, f"{why}, so its passed-through readers get EIO")
        self._doomed[name := b".cachefs-" + secrets.token_hex().encode()] = node
        with self._table.holding(node):
            await self._inodes.kernel.look_up(name)
        self._doomed.pop(name, None)


async def _for_each(work: Callable[[T], Awaitable[None]], items: Sequence[T]) -> None:
    """What the source fails to tell now is asked again in a later round."""
    pending = iter(items)

    async def take_turns() -> None:
        for item in pending:
            with chore("a check of an open file"):
                await work(item)

    async with trio.open_nursery() as nursery:
        for _ in range(min(len(items), _CALLS_AT_ONCE)):
            nursery.start_soon(take_turns)
