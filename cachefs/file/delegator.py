"""Telling the fast path what it may answer for a file."""

from typing import TYPE_CHECKING

from cachefs.cache.entry import Entry
from cachefs.inodes.inodes import Inodes
from cachefs.inodes.node import Node, PageState
from cachefs.inodes.states import Facts, terms_for
from cachefs.model import PASSTHROUGH_MIN_SIZE
from cachefs.native.index import MAY_OPEN, MAY_STAT, Index, Reach
from cachefs.quirks import formats

if TYPE_CHECKING:
    from cachefs.file.open_file import OpenFile


class Delegator:
    """Gathers the facts that `terms_for` needs. Nobody else gives a delegation."""

    def __init__(self, index: Index, inodes: Inodes) -> None:
        self._index, self._numbers, self._expiry = index, inodes.table.numbers, inodes.expiry

    def for_closed(self, node: Node, entry: Entry) -> None:
        """A file that nobody has open is wholly cached."""
        # One that may be passed through needs its first bytes read, which an ordinary open does.
        may_pass = self._index.passthrough and entry.attrs.size >= PASSTHROUGH_MIN_SIZE
        now = self._index.delegation(node.id)
        if may_pass or node.pages is PageState.STALE:
            if now.file == entry.id:
                self._index.recall(node.id)
        elif now.file == entry.id or not now.opens:
            self._send(node, entry, Facts(locks_stay_here=formats.of(entry.head).locks_to_read))

    def for_stored(self, node: Node, file: int, size: int, digest: int) -> None:
        """A small file that nobody has open, and whose cache file its next open is to hash."""
        may_pass = self._index.passthrough and size >= PASSTHROUGH_MIN_SIZE
        if not may_pass and node.pages is not PageState.STALE:
            node.note_pages_used()
            self._index.delegate_unchecked(node.id, file, digest)

    def for_coming(self, node: Node, file: int) -> None:
        """A small file is being fetched. Only the order that does so may open it."""
        self._delegate(node, file, MAY_STAT, Reach.ALL_CHUNKS)

    def for_alias(self, file: "OpenFile", alias: Node) -> None:
        self._send(alias, file.cached, Facts(file.is_whole, is_open_natively=True))

    def for_open(self, file: "OpenFile", is_open_natively: bool) -> None:
        entry = file.cached
        is_unconfirmed = entry is not None and entry.is_unconfirmed
        in_doubt = file.copy.right_is_in_doubt or not file.node.parent or is_unconfirmed
        facts = Facts(
            is_whole=entry is not None and entry.is_whole and not entry.hides_chunks,
            is_held=file.handles.count > 0,
            is_open_natively=is_open_natively,
            needs_python_to_open=file.handles.writers > 0 or file.pages.are_stale or in_doubt,
            needs_python_to_read=file.pages.are_watched or file.writes.delegation is not None,
            suits_passthrough=entry is not None and self._suits_passthrough(file, entry),
            locks_stay_here=entry is not None and formats.of(entry.head).locks_to_read,
        )
        self._send(file.node, entry, facts)

    def _suits_passthrough(self, file: "OpenFile", entry: Entry) -> bool:
        if not self._index.passthrough or entry.attrs.size < PASSTHROUGH_MIN_SIZE or file.aliases:
            return False
        return file.retries.allow_passthrough and not formats.of(entry.head).is_written_while_read

    def _send(self, node: Node, entry: Entry | None, facts: Facts) -> None:
        if facts.locks_stay_here and self._numbers.shown(node) != self._numbers.for_locks(node):
            facts = facts._replace(locks_stay_here=False)  # the fast path knows only `st_ino`
        if (terms := terms_for(node.state, facts)) is None:
            self._index.recall(node.id)
            return
        reach = Reach.NO_CHUNKS
        if entry and terms.may_read:
            reach = Reach.ALL_CHUNKS if facts.is_whole else Reach.READY_CHUNKS
        if terms.flags & MAY_OPEN:
            node.note_pages_used()
        self._delegate(node, entry.id if entry else 0, terms.flags, reach)

    def _delegate(self, node: Node, file: int, flags: int, reach: Reach) -> None:
        self._index.delegate(node.id, file, node.packed, flags, reach)
        self._expiry.publish(node)
