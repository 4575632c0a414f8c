"""The one place that changes a file's state, and the one that sends its grant."""

import os
from collections.abc import Callable, Iterable

import trio

from cachefs.cache.entry import Entry
from cachefs.file import formats
from cachefs.file.copies import Copies
from cachefs.file.modes import mode_allows, mode_decides
from cachefs.file.node import Kernel, Node, Pages, Whereabouts
from cachefs.file.open_file import OpenFile, OpenFiles
from cachefs.file.pages import PageCache
from cachefs.file.remembering import FileRecord, Remembering
from cachefs.file.state import (
    RETIRED,
    TRANSITIONS,
    Effect,
    Event,
    Facts,
    State,
    ends_caching,
    grant_for,
)
from cachefs.model import NEVER, PASSTHROUGH_MIN_SIZE, Attrs
from cachefs.native.index import MAY_OPEN, Index

# What a state becomes when the daemon that was working on it is gone.
_AFTER_RESTART = {
    State.WRITING: State.STABLE,
    State.CHECKING: State.STABLE,
    State.TWIN: State.SUPERSEDED,
}


class Lifecycle:
    def __init__(
        self,
        files: OpenFiles,
        copies: Copies,
        pages: PageCache,
        index: Index,
        whereabouts: Whereabouts,
        kernel: Kernel,
        ttl: float,
        remembering: Remembering,
    ) -> None:
        self._remembering = remembering
        self.on_change: Callable[[Node], None] = lambda node: None  # of a state or attributes
        self._files, self._copies, self._pages, self._index = files, copies, pages, index
        self._whereabouts, self._kernel = whereabouts, kernel
        self.grant_seconds: Callable[[Node], float] = lambda node: ttl
        self._applying: set[OpenFile] = set()
        files.on_change = self._send_grants

    def apply(self, node: Node, event: Event, attrs: Attrs | None = None) -> None:
        """Take the step that the table has for this event, and with it new attributes."""
        if ends_caching(node.state, event) and self._index.recall(node.id).passthrough:
            event, attrs = Event.LEFT_BEHIND, None
        node.state, effects = TRANSITIONS[node.state][event]
        file = self._files.get(node)
        if attrs:
            node.packed = attrs.pack()
        if file is None:
            self._apply_to_closed(node, effects, attrs)
            return self.on_change(node)
        self._applying.add(file)  # its grant is sent once, when all of the step is taken
        try:
            if node is file.node:
                _doubt_right(file, event, attrs or file.attrs)
                self._apply_to_open(file, effects, attrs)
        finally:
            self._applying.discard(file)
        self._send_grants(file)
        self.on_change(node)

    def offer(self, node: Node, event: Event, attrs: Attrs | None = None) -> None:
        """The same for an event that only some states care about."""
        if event in TRANSITIONS[node.state]:
            self.apply(node, event, attrs)

    def revive(self, node: Node) -> None:
        """A retired node that has no handles left has no old version to keep."""
        if node.state not in RETIRED or self._index.delegation(node.id).opens:
            return
        if file := self._files.get(node):
            file.changed()  # which lets go of a twin
        if not ((file := self._files.get(node)) and file.handles):
            self.offer(node, Event.REVIVED)

    def note_written(self, file: OpenFile) -> None:
        """A node with no name may have a newer one, which must show the write at once."""
        if not file.node.parent and file.state not in RETIRED:
            self._apply_to_node(file.node, Effect.EXPIRE_SUCCESSOR)

    def pass_on(self, file: OpenFile, successor: Node) -> None:
        """Move a file to a new node, because the old one must stay passed through."""
        old = file.node
        successor.state, successor.checked = old.state, old.checked
        successor.lookups += 1
        file.twins.append(old)
        file.node, self._files.by_node[successor.id] = successor, file
        if file.handles:
            self._files.move_handles(old.id, successor.id)
        self.apply(old, Event.OUTLIVED)
        self._remembering.forget_file(old.id)

    def resume_closed(self, node: Node, state: State, has_stale_pages: bool) -> None:
        """Give a node the state that it had under an earlier daemon."""
        node.state = _AFTER_RESTART.get(state, state)
        node.pages = Pages.STALE if has_stale_pages else Pages.CURRENT

    def resume(self, node: Node, record: FileRecord | None, twins: list[Node]) -> OpenFile:
        """The same for a file in use. It is acquired, and has no grant until `end_resuming`."""
        if record:
            self.resume_closed(node, State[record.state], False)
            node.packed = record.packed
        self._applying.add(file := self._files.acquire(node))
        file.right_is_in_doubt = not mode_allows(file.attrs, os.R_OK)
        if node.state in RETIRED:
            self._whereabouts.take_names(node)
        for twin in twins:
            twin.state, self._files.by_node[twin.id] = State.TWIN, file
            twin.lookups += 1
            file.twins.append(twin)
            self._whereabouts.take_names(twin)
        return file

    def end_resuming(self, file: OpenFile) -> None:
        self._applying.discard(file)
        self._send_grants(file)
        self.on_change(file.node)
        if file.node.pages is Pages.STALE:
            self._pages.mark_stale(file.node)

    def grant_closed(self, node: Node, entry: Entry) -> None:
        """A file that nobody has open is wholly cached."""
        # One that may be passed through needs its first bytes read, which an ordinary open does.
        may_wait = entry.attrs.size >= PASSTHROUGH_MIN_SIZE
        if (
            not may_wait
            and node.pages is not Pages.STALE
            and not self._index.delegation(node.id).opens
        ):
            self._send(node, entry, Facts(locks_stay_here=formats.locks_to_read(entry.head)))

    def stop_native_opens(self, file: OpenFile) -> None:
        """Until its next grant. None can slip in between this and a count of them."""
        self._index.recall(file.node.id)

    async def until_retired_for_kernel(self, node: Node) -> None:
        """A change of ours must show at once, also if it has come upon a rewrite."""
        await self._whereabouts.until_names_are_taken(node)

    def note_name_lost(self, node: Node) -> None:
        self._reconsider_grant(node)

    def _reconsider_grant(self, node: Node) -> None:
        if file := self._files.get(node):
            file.changed()
        else:
            self._index.recall(node.id)

    def _apply_to_closed(self, node: Node, effects: Effect, attrs: Attrs | None) -> None:
        if effects & (Effect.DROP_COPY | Effect.OUTDATE_COPY):
            self._copies.drop_closed(node, unless=attrs)
        self._index.recall(node.id)
        self._apply_to_node(node, effects)

    def _apply_to_open(self, file: OpenFile, effects: Effect, attrs: Attrs | None) -> None:
        if attrs:
            file.attrs = attrs
        entry = file.entry if attrs and file.entry and not file.entry.gone else None
        if effects & Effect.DROP_COPY or (entry and entry.attrs.size != file.attrs.size):
            self._copies.drop(file)
            file.witnesses.clear()
        elif entry:
            entry.attrs, entry.unsaved = file.attrs, True
        if effects & Effect.DROP_PAGES and file.reader:
            file.reader.descriptor.doubt_pages()
        if effects & Effect.OUTDATE_COPY:
            self._copies.outdate(file)
        self._apply_to_node(file.node, effects)

    def _apply_to_node(self, node: Node, effects: Effect) -> None:
        if effects & Effect.DROP_PAGES:
            self._pages.mark_stale(node)
        if effects & Effect.TAKE_NAMES:
            self._whereabouts.take_names(node)
        newer = effects & Effect.EXPIRE_SUCCESSOR and self._whereabouts.expire_successor(node)
        if isinstance(newer, Node) and newer is not node:
            self._reconsider_grant(newer)
            self._kernel.expire_attrs(newer.id)

    def _send_grants(self, file: OpenFile) -> None:
        node, entry = file.node, file.cached
        if file in self._applying or self._files.get(node) is not file:
            return
        self._files.due[file] = None
        self._remembering.note_file(file)
        if not file.is_loaded:
            self._index.recall(node.id)
            return
        cache_file = entry.id if entry else 0
        for twin in file.twins[:]:
            if twin in file.twins:
                self._send_to_twin(file, twin, cache_file)
        now = self._index.delegation(node.id)
        if now.file != cache_file:
            now = self._index.recall(node.id)  # so that no open can slip in
        if now.passthrough and now.file != cache_file:
            if node.state not in RETIRED:
                self._files.left_behind.add(node.id)
            self.offer(node, Event.LEFT_BEHIND)
            return
        self._send(node, entry, self._facts(file, now.opens > 0))

    def _send_to_twin(self, file: OpenFile, twin: Node, cache_file: int) -> None:
        now = self._index.delegation(twin.id)
        if now.opens and now.file == cache_file:
            if twin.packed != file.node.packed:
                twin.packed = file.node.packed
                self._kernel.expire_attrs(twin.id)
            self._send(twin, file.cached, Facts(file.is_whole, is_open_natively=True))
        else:
            file.twins.remove(twin)
            del self._files.by_node[twin.id]
            if now.opens and file.state not in RETIRED:
                self._files.left_behind.add(twin.id)
            self.apply(twin, Event.LEFT_BEHIND)
            self._whereabouts.let_go(twin, NEVER)

    def _facts(self, file: OpenFile, is_open_natively: bool) -> Facts:
        node, entry = file.node, file.cached
        has_stale_pages = node.pages is Pages.STALE or bool(file.drops)
        in_doubt = (
            file.right_is_in_doubt
            or not node.parent
            or (entry is not None and entry.is_unconfirmed)
        )
        return Facts(
            file.is_whole and not (entry and entry.hides_chunks),
            file.handles > 0,
            is_open_natively,
            file.writers > 0 or has_stale_pages or in_doubt,
            file.watch_reads_until > NEVER or file.streak is not None,
            entry is not None and self._suits_passthrough(file, entry),
            entry is not None and formats.locks_to_read(entry.head),
        )

    def _suits_passthrough(self, file: OpenFile, entry: Entry) -> bool:
        if not self._index.passthrough or entry.attrs.size < PASSTHROUGH_MIN_SIZE or file.twins:
            return False
        may_yet = trio.current_time() > file.no_passthrough_until
        return may_yet and not formats.is_written_while_read(entry.head)

    def _send(self, node: Node, entry: Entry | None, facts: Facts) -> None:
        number = self._whereabouts.shown_number(node)
        if facts.locks_stay_here and number != self._whereabouts.lock_number(node):
            facts = facts._replace(locks_stay_here=False)  # the front knows only `st_ino`
        if (grant := grant_for(node.state, facts)) is None:
            self._index.recall(node.id)
            return
        chunks: bytes | None = b""
        if entry and grant.may_read:
            chunks = None if facts.is_whole else entry.visible_states()
        packed = node.packed
        if number != int.from_bytes(packed[:8], "little"):
            packed = node.attrs._replace(ino=number).pack()
        if grant.flags & MAY_OPEN:
            self._pages.mark_used(node)
        until = node.checked + self.grant_seconds(node) if node.checked > NEVER else NEVER
        self._index.delegate(node.id, entry.id if entry else 0, packed, grant.flags, until, chunks)

    def check_invariants(self, numbers: Iterable[int]) -> None:
        """Of the files with these nodes, whose references must all have been counted."""
        for number in numbers:
            file = self._files.by_node[number]
            state, entry = file.state, file.entry if file.entry and not file.entry.gone else None
            assert number in [node.id for node in (file.node, *file.twins)]
            assert file.node.attrs == file.attrs
            assert file.node.lookups > 0, "an open file has lost its own reference"
            assert all(twin.state is State.TWIN and not twin.parent for twin in file.twins)
            assert file.users >= file.handles >= max(file.readers, file.writers, file.opening)
            assert state is not State.CHECKING or file.check is not None
            assert state is not State.WRITING or (file.last_writer and not (entry and entry.row))
            if state in (State.SUPERSEDED, State.DIVERGED):
                assert not file.node.parent and not (entry and entry.row)
            if entry and not file.gate.changing and file.check is None:
                assert state in (State.STABLE, State.WRITING, State.SUPERSEDED)
                assert entry.attrs == file.attrs


def _doubt_right(file: OpenFile, event: Event, new: Attrs) -> None:
    """A closed file that changes loses its copy, so the source is asked. An open one may not."""
    old, is_closed_by_mode = file.attrs, not mode_allows(new, os.R_OK)
    if mode_decides(new):
        file.right_is_in_doubt = is_closed_by_mode
    elif event is Event.CHANGED_WHILE_OPEN:
        file.right_is_in_doubt = True
    elif (old.mode, old.uid, old.gid) != (new.mode, new.uid, new.gid):
        file.right_is_in_doubt |= is_closed_by_mode
