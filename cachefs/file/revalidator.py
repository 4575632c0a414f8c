"""Changes made elsewhere: what the source shows of a file, turned into events."""

import enum
import math
import stat

import trio
from cachetools import LRUCache, TTLCache

from cachefs.file.lifecycle import Lifecycle
from cachefs.file.table import FileTable
from cachefs.inodes.node import Node, PageState
from cachefs.inodes.states import CACHING, FOLLOWS_SOURCE, Event, State
from cachefs.model import NEVER, PASSTHROUGH_MIN_SIZE, SETTLE_SECONDS, Attrs, agree
from cachefs.native.index import Index
from cachefs.source.clocks import Clocks

# A server may stamp our writes this long after we close the file.
_LATE_STAMP_SECONDS = 5.0
_REMEMBERED_SECONDS = 60.0


class Verdict(enum.Enum):
    """What is left to do. check.py does it."""

    DONE = enum.auto()
    CHECK = enum.auto()
    CHECK_IF_MAPPED = enum.auto()


class Revalidator:
    """Owns when each file that changed a moment ago will have rested. Nothing here awaits."""

    def __init__(
        self, files: FileTable, lifecycle: Lifecycle, index: Index, clocks: Clocks
    ) -> None:
        self._files, self._lifecycle, self._index, self._clocks = files, lifecycle, index, clocks
        self._closed_by_writer: LRUCache[int, float] = LRUCache(16384)  # by the server's clock
        self._rests_at: TTLCache[int, float] = TTLCache(math.inf, _REMEMBERED_SECONDS)

    def seconds_to_rest(self, node: Node) -> float:
        """How long a SETTLING file must yet stay as it is."""
        if node.state is not State.SETTLING:
            return math.inf
        return max(0, self._rests_at.get(node.id, NEVER) - trio.current_time())

    def is_recent(self, attrs: Attrs) -> bool:
        return self._clocks.age(attrs) < SETTLE_SECONDS

    def may_be_mapped(self, node: Node) -> bool:
        """A passed-through mapping outlives its handle."""
        was_read = node.state in CACHING and node.pages is not PageState.NONE
        return self._index.passthrough and was_read and node.attrs.size >= PASSTHROUGH_MIN_SIZE

    def follow_source(self, node: Node, event: Event, found: Attrs) -> None:
        self._start_settling(node, found)
        self._lifecycle.offer(node, event, found)

    def first_seen(self, node: Node, attrs: Attrs) -> None:
        if stat.S_ISREG(attrs.mode) and node.state is State.STABLE:
            if self._start_settling(node, attrs):
                self._lifecycle.apply(node, Event.LOOKED_RECENT, attrs)

    def resume_settling(self, node: Node) -> None:
        """An earlier daemon had seen it change."""
        self._start_settling(node, node.attrs)

    def note_seen_again(self, node: Node, found: Attrs) -> None:
        """A write between two looks at a file shows what time it is on the server."""
        is_write = found.mtime == found.ctime != node.attrs.ctime
        if is_write and node.state is State.STABLE and node.checked > NEVER:
            self._clocks.note_change(found, trio.current_time() - node.checked)

    def note_writer_closed(self, node: Node) -> None:
        self._closed_by_writer[node.id] = self._clocks.now(node.attrs.dev)

    def may_be_late_stamp(self, node: Node, found: Attrs) -> bool:
        closed = self._closed_by_writer.get(node.id, NEVER)
        return abs(found.mtime / 1e9 - closed) < _LATE_STAMP_SECONDS

    def take(self, node: Node, found: Attrs, asked: float, may_be_mapped: bool = True) -> Verdict:
        """Take in attributes, as far as no byte must be compared for that."""
        state, file, known = node.state, self._files.get(node), node.attrs
        if state is not State.STABLE and state not in FOLLOWS_SOURCE:
            return Verdict.DONE
        is_ours = file and file.writes.latest > file.check.stamped_at and found.size == known.size
        if found.stamps == known.stamps or (is_ours and state in FOLLOWS_SOURCE):
            if not agree(found.pack(), node.packed):
                self._restamp(node, found)
            if state is State.SETTLING and asked >= self._rests_at.get(node.id, NEVER):
                self._rest(node)
        elif state is State.STABLE and self._stop_opens(node):
            return Verdict.CHECK
        elif state is State.STABLE and may_be_mapped and self._spares_a_mapping(node, found):
            return Verdict.CHECK_IF_MAPPED
        elif file and file.handles.any():
            self._start_settling(node, found)
            self._lifecycle.apply(node, Event.CHANGED_WHILE_OPEN, found)
        else:
            self._lifecycle.apply(node, Event.CHANGED_WHILE_CLOSED, found)
            if self._start_settling(node, found):
                self._lifecycle.offer(node, Event.LOOKED_RECENT, found)
            elif state is State.SETTLING:
                self._rest(node)
        if file:
            file.check.note_stamped(asked)
        return Verdict.DONE

    def _restamp(self, node: Node, found: Attrs) -> None:
        if node.state in FOLLOWS_SOURCE:
            self._start_settling(node, found)
        self._lifecycle.apply(node, Event.STAMPED, found)

    def _rest(self, node: Node) -> None:
        self._rests_at.pop(node.id, None)
        self._lifecycle.apply(node, Event.RESTED)

    def _stop_opens(self, node: Node) -> bool:
        """Keep the fast path from opening it. Returns whether it has handles."""
        file, delegated = self._files.get(node), self._index.delegation(node.id).file
        if delegated and not (file and file.copy.is_loaded):
            self._index.withdraw(delegated)
        elif delegated:
            self._index.recall(node.id)
        return self._files.has_handles(node)

    def _spares_a_mapping(self, node: Node, found: Attrs) -> bool:
        """A harmless change must not end one."""
        known = node.attrs
        is_harmless = found.size > known.size or found.stamps[:2] == known.stamps[:2]
        return is_harmless and self.may_be_mapped(node)

    def _start_settling(self, node: Node, attrs: Attrs) -> bool:
        """Returns whether its ctime is recent."""
        if (age := self._clocks.age(attrs)) < SETTLE_SECONDS:
            self._rests_at[node.id] = trio.current_time() + SETTLE_SECONDS - age
        return age < SETTLE_SECONDS
