"""The one place that changes a file's state, by the table in inodes/states.py."""

import contextlib
from collections.abc import Collection, Iterator
from typing import TYPE_CHECKING

from cachefs.cache.cache import Cache
from cachefs.file.copy import discard_copy
from cachefs.file.delegator import Delegator
from cachefs.file.ports import FileLog
from cachefs.file.table import FileTable
from cachefs.inodes.inodes import Inodes
from cachefs.inodes.node import Node
from cachefs.inodes.states import RETIRED, TRANSITIONS, Effect, Event, State, ends_caching
from cachefs.model import NEVER, Attrs

if TYPE_CHECKING:
    from cachefs.file.open_file import OpenFile


class Lifecycle:
    """Owns each file's state, and which nodes stand for it. After each step it publishes both."""

    def __init__(
        self, files: FileTable, delegator: Delegator, inodes: Inodes, cache: Cache, log: FileLog
    ) -> None:
        self._files, self._delegator, self._inodes, self._log = files, delegator, inodes, log
        self._cache, self._index = cache, cache.index
        # Nodes that are passed through to a lost cache file, and those that have missed a write.
        self.left_behind, self.stranded = set[int](), set[int]()
        self._unpublished: set[OpenFile] = set()

    def apply(self, node: Node, event: Event, attrs: Attrs | None = None) -> None:
        """Take the step that the table has for this event, and with it new attributes."""
        if ends_caching(node.state, event) and self._index.recall(node.id).passthrough:
            event, attrs = Event.LEFT_BEHIND, None
        state, effects = TRANSITIONS[node.state][event]
        node.set_state(state)
        if attrs:
            node.set_attrs(attrs)
        if (file := self._files.get(node)) is None:
            self._apply_to_closed(node, effects, attrs)
        else:
            with self.publishing_once(file):
                if node is file.node:
                    self._apply_to_open(file, event, effects, attrs)
        self._inodes.table.checkpoint(node)

    def offer(self, node: Node, event: Event, attrs: Attrs | None = None) -> None:
        """The same for an event that only some states care about."""
        if event in TRANSITIONS[node.state]:
            self.apply(node, event, attrs)

    def restore(self, node: Node, state: State) -> None:
        node.set_state(state)

    def revive(self, node: Node) -> None:
        """A retired node that has no handles left has no old version to keep."""
        if node.state not in RETIRED or self._index.delegation(node.id).opens:
            return
        if file := self._files.get(node):
            self.publish(file)  # which lets go of an alias
        if not ((file := self._files.get(node)) and file.handles.count):
            self.offer(node, Event.REVIVED)

    def note_written(self, file: "OpenFile") -> None:
        """A node with no name may have a newer one, which must show the write at once."""
        if not file.node.parent and file.state not in RETIRED:
            self._expire_successor(file.node)

    def pass_on(self, file: "OpenFile", successor: Node) -> None:
        """Move a file to a new node, because the old one must stay passed through."""
        old = file.node
        successor.set_state(old.state)
        successor.note_checked(old.checked)
        self._attach(file, successor)
        file.aliases.append(old)
        file.node = successor
        self.apply(old, Event.OUTLIVED)
        self._log.forget_file(old.id)

    def restore_alias(self, file: "OpenFile", alias: Node) -> None:
        alias.set_state(State.ALIAS)
        self._attach(file, alias)
        file.aliases.append(alias)
        self._inodes.paths.take_names(alias)

    def detach(self, node: Node, known_at: float = NEVER) -> None:
        """It no longer stands for a file in use. Answers from before `known_at` are old."""
        self._inodes.own_changes.note_past(node.attrs.identity, known_at)
        self._inodes.table.forget_later(node, 1)

    def release_alias(self, alias: Node) -> None:
        self._files.remove(alias)
        self.apply(alias, Event.LEFT_BEHIND)
        self.detach(alias)

    def note_left_behind(self, node: Node) -> None:
        self.left_behind.add(node.id)

    def strand(self, file: "OpenFile") -> None:
        self.stranded.update(node.id for node in (file.node, *file.aliases))

    def strand_node(self, node: Node) -> None:
        self.stranded.add(node.id)

    def forget_all_but(self, open_nodes: Collection[int]) -> None:
        self.stranded.intersection_update(open_nodes)
        self.left_behind.intersection_update(open_nodes)

    def republish(self, node: Node) -> None:
        if file := self._files.get(node):
            self.publish(file)
        else:
            self._index.recall(node.id)

    @contextlib.contextmanager
    def publishing_once(self, file: "OpenFile") -> Iterator[None]:
        """The fast path must not see half of a step."""
        self._unpublished.add(file)
        try:
            yield
        finally:
            self._unpublished.discard(file)
        self.publish(file)

    def publish(self, file: "OpenFile") -> None:
        """Bring a file's delegations, and what the next daemon would know of it, up to date."""
        node, entry = file.node, file.cached
        if file in self._unpublished or self._files.get(node) is not file:
            return
        self._files.note_due(file)
        file.fetcher.note_change()
        self._log.note_file(file)
        if not file.copy.is_loaded:
            self._index.recall(node.id)
            return
        cache_file = entry.id if entry else 0
        for alias in file.aliases[:]:
            if alias in file.aliases:
                self._publish_alias(file, alias, cache_file)
        now = self._index.delegation(node.id)
        if now.file != cache_file:
            now = self._index.recall(node.id)  # so that no open can slip in
        if now.passthrough and now.file != cache_file:
            if node.state not in RETIRED:
                self.left_behind.add(node.id)
            self.offer(node, Event.LEFT_BEHIND)
        else:
            self._delegator.for_open(file, now.opens > 0)

    def _publish_alias(self, file: "OpenFile", alias: Node, cache_file: int) -> None:
        now = self._index.delegation(alias.id)
        if now.opens and now.file == cache_file:
            if alias.packed != file.node.packed:
                alias.set_attrs(file.node.attrs)
                self._inodes.kernel.expire_attrs(alias.id)
            self._delegator.for_alias(file, alias)
        else:
            file.aliases.remove(alias)
            if now.opens and file.state not in RETIRED:
                self.left_behind.add(alias.id)
            self.release_alias(alias)

    def _attach(self, file: "OpenFile", node: Node) -> None:
        self._inodes.table.hold(node)
        self._files.add(node, file)

    def _apply_to_closed(self, node: Node, effects: Effect, attrs: Attrs | None) -> None:
        if effects is Effect.NONE:  # the usual case, in which the tests below would cost the most
            self._index.recall(node.id)
            return
        if effects & (Effect.DROP_COPY | Effect.OUTDATE_COPY):
            discard_copy(self._cache, self._inodes.paths, node, unless=attrs)
        self._index.recall(node.id)
        if effects & Effect.DROP_PAGES:
            node.note_pages_stale()
        self._apply_to_names(node, effects)

    def _apply_to_open(
        self, file: "OpenFile", event: Event, effects: Effect, attrs: Attrs | None
    ) -> None:
        file.copy.doubt_right_after(event, attrs or file.attrs)
        is_larger = attrs is not None and attrs.size > file.attrs.size
        has_grown_elsewhere = is_larger and event not in (Event.WROTE, Event.STAMPED)
        file.attrs = attrs or file.attrs
        entry = file.copy.live if attrs else None
        if effects & Effect.DROP_COPY or (entry and entry.attrs.size != file.attrs.size):
            file.copy.drop()
            file.comparer.forget_witnesses()
        elif entry:
            entry.set_attrs(file.attrs)
        if effects & Effect.OUTDATE_COPY:
            file.copy.outdate()
        if effects & Effect.DROP_PAGES and (reader := file.source.reader):
            reader.descriptor.doubt_pages()
        if has_grown_elsewhere:
            file.growth.begin()
        elif effects & Effect.DROP_PAGES:
            file.pages.mark_stale()
        self._apply_to_names(file.node, effects)

    def _apply_to_names(self, node: Node, effects: Effect) -> None:
        if effects & Effect.TAKE_NAMES:
            self._inodes.paths.take_names(node)
        if effects & Effect.EXPIRE_SUCCESSOR:
            self._expire_successor(node)

    def _expire_successor(self, node: Node) -> None:
        if newer := self._inodes.table.current(node.attrs):
            self._inodes.expiry.expire(newer)
            if newer is not node:
                self.republish(newer)
                self._inodes.kernel.expire_attrs(newer.id)
