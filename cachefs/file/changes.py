"""Changes made elsewhere: what the source shows of a file, turned into events."""

import functools
import math
from collections.abc import Awaitable, Callable

import trio
from cachetools import LRUCache

from cachefs.cache.catalog import Catalog
from cachefs.cache.entry import Entry
from cachefs.errors import SourceChanged
from cachefs.file.access import Access
from cachefs.file.attr_replies import AttrReplies
from cachefs.file.comparing import Comparing
from cachefs.file.copies import Copies
from cachefs.file.lifecycle import Lifecycle
from cachefs.file.mirror import Mirror
from cachefs.file.node import Node, Pages
from cachefs.file.open_file import OpenFile, OpenFiles
from cachefs.file.pages import PageCache
from cachefs.file.state import FOLLOWS_SOURCE, RETIRED, Event, State
from cachefs.logs import chore
from cachefs.model import CHUNK, NEVER, PASSTHROUGH_MIN_SIZE, SETTLE_SECONDS, Attrs, Spawn, agree
from cachefs.native.index import Index
from cachefs.source.clocks import Clocks

# An append up to this size is fetched at once, which keeps a whole copy whole.
_SMALL_APPEND = 4 * CHUNK
# Up to this size a file that was touched is compared, rather than taken for rewritten.
_SMALL_FILE = 64 * CHUNK
# With more cached than this, a chunk is compared when it is next read: a log's append costs little.
COMPARED_AT_ONCE = 16 * CHUNK
# A server may stamp our writes this long after we close the file.
_LATE_STAMP_SECONDS = 5.0


class Changes:
    def __init__(
        self,
        files: OpenFiles,
        lifecycle: Lifecycle,
        copies: Copies,
        access: Access,
        comparing: Comparing,
        mirror: Mirror,
        pages: PageCache,
        catalog: Catalog,
        index: Index,
        clocks: Clocks,
        attr_replies: AttrReplies,
        spawn: Spawn,
    ) -> None:
        self._files, self._lifecycle, self._copies, self._access = files, lifecycle, copies, access
        self._comparing, self._mirror, self._pages = comparing, mirror, pages
        self._catalog, self._index, self._spawn = catalog, index, spawn
        self._attr_replies = attr_replies
        # Whether a process here holds a lock on it.
        self.is_locked: Callable[[Node], bool] = lambda node: False
        self._clocks = clocks
        self._closed_by_writer: LRUCache[int, float] = LRUCache(16384)  # by the server's clock
        self._unmapped: LRUCache[int, bool] = LRUCache(1024)  # as a check has just found
        self._rests_at: dict[int, float] = {}
        self._seen_during_check: dict[OpenFile, tuple[Attrs, float]] = {}

    def seconds_to_rest(self, node: Node) -> float:
        """How long a SETTLING file must yet stay as it is."""
        if node.state is not State.SETTLING:
            return math.inf
        return max(0, self._rests_at.get(node.id, NEVER) - trio.current_time())

    def is_recent(self, attrs: Attrs) -> bool:
        return self._clocks.age(attrs) < SETTLE_SECONDS

    def follow_source(self, file: OpenFile, event: Event, found: Attrs) -> None:
        self._start_settling(file.node, found)
        self._lifecycle.offer(file.node, event, found)

    def first_seen(self, node: Node) -> None:
        if node.state is State.STABLE and self._start_settling(node, node.attrs):
            self._lifecycle.apply(node, Event.LOOKED_RECENT, node.attrs)

    def note_writer_closed(self, file: OpenFile) -> None:
        self._closed_by_writer[file.node.id] = self._clocks.now(file.attrs.dev)

    def note_seen_again(self, node: Node, found: Attrs) -> None:
        """A write between two looks at a file shows what time it is on the server."""
        is_write = found.mtime == found.ctime != node.attrs.ctime
        if is_write and node.state is State.STABLE and node.checked > NEVER:
            self._clocks.note_change(found, trio.current_time() - node.checked)

    def dropped(self, node: Node) -> None:
        self._rests_at.pop(node.id, None)

    def is_ours_newer(self, node: Node, asked: float) -> bool:
        """Whether we know more than an answer can that was asked for then."""
        if file := self._files.get(node):
            is_changing = file.gate.changing or file.state is State.WRITING
            return is_changing or max(file.written_at, file.stamped_at) > asked
        return False

    def observe(self, node: Node, found: Attrs, asked: float) -> None:
        """Take in attributes that the source showed, unless they are old news."""
        if not self.is_ours_newer(node, asked):
            self._take(node, found, asked)

    async def notice(self, file: OpenFile, found: Attrs) -> None:
        """The same for a caller who has kept our own changes out. It waits for the outcome."""
        asked = trio.current_time()
        self._take(file.node, found, asked)
        await self.await_check(file)
        if file.node.id in self._unmapped:  # that check left them to us, who hold the gate
            self._take(file.node, found, asked)
            await self.await_check(file)

    async def notice_by_own_call(self, file: OpenFile, found: Attrs) -> None:
        """The call may have followed the file to a new name, which a check does not do."""
        if self._files.has_handles(file) and not self._access.descriptor(file):
            with chore("an open of a changed file"):
                await self._access.connect(file)
        await self.notice(file, found)

    async def await_check(self, file: OpenFile) -> None:
        await file.await_check()

    async def confirm(self, file: OpenFile) -> None:
        """Before a new open trusts a copy that was only likely to be the same."""
        async with file.gate.fetch():
            await self.await_check(file)
            if file.state is State.STABLE and file.cached and file.cached.is_unconfirmed:
                self._start_check(file, self._confirm)
                await self.await_check(file)

    async def confirm_chunk(self, file: OpenFile, entry: Entry, index: int) -> bytes | None:
        """A hidden chunk's bytes, if they are still the source's. The caller holds the gate."""
        await file.await_check()
        if entry is not file.cached or not entry.is_hidden(index):
            return None
        if file.state in RETIRED:
            raise SourceChanged
        if (data := await self._comparing.matching_chunk(file, entry, index)) is None:
            self._catalog.mark_unconfirmed(entry)  # its handles have had some of each version
            await file.await_check()
            if file.state is State.STABLE:
                self._start_check(file, self._end_mixture)
                await file.await_check()
            elif file.state is State.WRITING:
                self._lifecycle.apply(file.node, Event.REWRITTEN)
        return data

    def check_again(self, file: OpenFile) -> None:
        self._start_check(file, self._check)

    def learn_own_writes(self, file: OpenFile, until_alone: Callable[[], Awaitable[None]]) -> None:
        """The last daemon was changing it, so whatever stamps it has now are taken for ours."""

        async def learn(file: OpenFile) -> None:
            try:
                await until_alone()
                found = await self._access.stat(file, sync=True)
                if file.cached and found.size > file.attrs.size:
                    await self._follow_growth(file, found.size)
                elif file.cached:
                    await self._mirror.follow(file, found.size)
            finally:
                file.has_unknown_size = False
            file.written_at = file.stamped_at = trio.current_time()
            self._lifecycle.offer(file.node, Event.MATCHED, found)
            self._attr_replies.announce(file.node)

        file.has_unknown_size = True
        self._start_check(file, learn)

    def _take(self, node: Node, found: Attrs, asked: float) -> None:
        state, file, known = node.state, self._files.get(node), node.attrs
        if state is State.CHECKING and file:
            self._seen_during_check[file] = found, asked
        if state is not State.STABLE and state not in FOLLOWS_SOURCE:
            return
        is_ours = bool(file and file.written_at > file.stamped_at and found.size == known.size)
        if found.stamps == known.stamps or (is_ours and state in FOLLOWS_SOURCE):
            if not agree(found.pack(), node.packed):
                self._restamp(node, found)
            if state is State.SETTLING and asked >= self._rests_at.get(node.id, NEVER):
                self._rest(node)
        elif state is State.STABLE and self._stop_opens(node):
            with self._files.holding(node) as held:
                self._start_check(held, self._check)
            return
        elif state is State.STABLE and self._may_be_mapped(node, found):
            with self._files.holding(node) as held:
                self._start_check(held, functools.partial(self._check_if_mapped, found, asked))
            return
        elif file and self._files.has_handles(file):
            self._start_settling(node, found)
            self._lifecycle.apply(node, Event.CHANGED_WHILE_OPEN, found)
        else:
            self._lifecycle.apply(node, Event.CHANGED_WHILE_CLOSED, found)
            if self._start_settling(node, found):
                self._lifecycle.offer(node, Event.LOOKED_RECENT, found)
            elif state is State.SETTLING:
                self._rest(node)
        if file:
            file.stamped_at = asked

    def _restamp(self, node: Node, found: Attrs) -> None:
        if node.state in FOLLOWS_SOURCE:
            self._start_settling(node, found)
        self._lifecycle.apply(node, Event.STAMPED, found)

    def _rest(self, node: Node) -> None:
        self.dropped(node)
        self._lifecycle.apply(node, Event.RESTED)

    def _stop_opens(self, node: Node) -> bool:
        """Keep the front from opening it. Returns whether it has handles."""
        file, granted = self._files.get(node), self._index.delegation(node.id).file
        if granted and not (file and file.is_loaded):
            self._index.withdraw(granted)
        elif granted:
            self._index.recall(node.id)
        return self._files.has_handles(file) if file else self._index.delegation(node.id).opens > 0

    def _may_be_mapped(self, node: Node, found: Attrs) -> bool:
        """A passed-through mapping outlives its handle, and a harmless change must not end it."""
        known = node.attrs
        if self._unmapped.pop(node.id, False) or not self._files.may_pass_through:
            return False
        is_harmless = found.size > known.size or found.stamps[:2] == known.stamps[:2]
        return is_harmless and known.size >= PASSTHROUGH_MIN_SIZE and node.pages is not Pages.NONE

    def _start_settling(self, node: Node, attrs: Attrs) -> bool:
        """Returns whether its ctime is recent."""
        if (age := self._clocks.age(attrs)) < SETTLE_SECONDS:
            self._rests_at[node.id] = trio.current_time() + SETTLE_SECONDS - age
        return age < SETTLE_SECONDS

    def _start_check(self, file: OpenFile, decide: Callable[[OpenFile], Awaitable[None]]) -> None:
        file.check = trio.Event()
        self._lifecycle.apply(file.node, Event.CHANGED_WHILE_OPEN)
        self._spawn(self._run_check, self._files.acquire(file.node), decide)

    async def _run_check(
        self, file: OpenFile, decide: Callable[[OpenFile], Awaitable[None]]
    ) -> None:
        try:
            await self._copies.load(file)
            await file.await_backlog()
            with chore("a comparison with the source"):
                await decide(file)
            if file.state is State.CHECKING:
                self._end_version(file, None)
        finally:
            check, file.check = file.check, None
            assert check is not None
            check.set()
            if seen := self._seen_during_check.pop(file, None):
                self.observe(file.node, *seen)
            self._files.release(file)

    async def _check(self, file: OpenFile, is_mapped: bool = False) -> None:
        asked = trio.current_time()
        try:
            found = await self._access.stat(file, sync=True)
        except SourceChanged:
            if self._access.descriptor(file):
                raise
            found = file.attrs  # it has left its name, which changes no byte
        file.stamped_at = asked
        has_moved, has_grown = found.stamps != file.attrs.stamps, found.size > file.attrs.size
        if has_moved and not await self._may_go_on(file, found, is_mapped):
            return self._end_version(file, found)
        entry = file.cached
        is_mixing = has_grown or file.writers > 0 or not (entry and entry.is_complete)
        if has_moved and is_mixing and entry:
            entry.is_mixed = True
            file.changed()
        if has_grown:
            await self._follow_growth(file, found.size)
        if file.state is not State.CHECKING:
            return
        self._lifecycle.apply(file.node, Event.MATCHED, found)
        self._attr_replies.announce(file.node)
        if has_grown:
            self._pages.expect_drop(file)
        if has_moved and is_mixing and not (file.is_whole and entry and not entry.hides_chunks):
            file.fill.spilled_epoch = -1
            self._lifecycle.apply(file.node, Event.DISTRUSTED)

    async def _may_go_on(self, file: OpenFile, found: Attrs, is_mapped: bool) -> bool:
        """Whether its handles take the new stamps. What was not compared is left in doubt."""
        known, entry, comparing = file.attrs, file.cached, self._comparing
        if found.size < known.size or (found.size > known.size and self._is_only_a_log(file)):
            return False  # comparing a shared log would cost each write a fetch
        is_complete = entry is not None and entry.is_complete
        # A touch, a rewrite in place, or a server that stamps our own write late.
        was_touched = found.size == known.size > 0 and found.mtime != known.mtime
        is_small = known.size <= _SMALL_FILE
        if was_touched and not (self._may_be_ours(file, found) or (is_small and is_complete)):
            return False
        if entry:
            self._catalog.mark_unconfirmed(entry)
        is_explained = await self._was_moved_or_chmoded(file, found)
        if is_explained and is_complete and not (file.writers or is_mapped):
            return True  # they read on in their version, and no other byte can join it
        if comparing.has_no_evidence(file):
            return is_explained or (was_touched and is_small)
        if not await comparing.ends_match(file):
            return False
        # The kernel reads a passed-through handle's chunks without asking us.
        is_urgent = is_mapped or self._files.is_passed_through(file) or (was_touched and is_small)
        is_cheap = entry is not None and entry.held() <= COMPARED_AT_ONCE
        return not (is_urgent or is_cheap) or await comparing.all_match(file)

    async def _check_if_mapped(self, found: Attrs, asked: float, file: OpenFile) -> None:
        if await self._comparing.is_mapped(file):
            await self._check(file, is_mapped=True)
        else:
            self._unmapped[file.node.id] = True
            self._seen_during_check.setdefault(file, (found, asked))
            self._lifecycle.offer(file.node, Event.MATCHED)

    async def _confirm(self, file: OpenFile) -> None:
        if await self._comparing.all_match(file):
            self._lifecycle.offer(file.node, Event.MATCHED)
        else:
            await self._end_mixture(file)

    async def _end_mixture(self, file: OpenFile) -> None:
        if file.cached:
            self._catalog.mark_unconfirmed(file.cached)
        self._end_version(file, await self._access.stat(file, sync=True))

    def _may_be_ours(self, file: OpenFile, found: Attrs) -> bool:
        closed = self._closed_by_writer.get(file.node.id, NEVER)
        return file.was_written or abs(found.mtime / 1e9 - closed) < _LATE_STAMP_SECONDS

    async def _was_moved_or_chmoded(self, file: OpenFile, found: Attrs) -> bool:
        """These move the ctime alone."""
        if found.stamps[:2] != file.attrs.stamps[:2]:
            return False
        return _status(found) != _status(file.attrs) or await self._access.has_left_its_name(file)

    async def _follow_growth(self, file: OpenFile, size: int) -> None:
        start, entry = file.attrs.size, file.cached
        is_small = size - start <= _SMALL_APPEND and file.is_whole
        if not entry or not (is_small or self._files.is_passed_through(file)):
            return await self._mirror.extend_unfetched(file, size)
        await self._access.connect(file)
        await self._mirror.fetch(file, start, size)

    def _is_only_a_log(self, file: OpenFile) -> bool:
        may_be_mapped = file.may_be_mapped and self._files.may_pass_through
        return self._has_only_writers(file) and not may_be_mapped

    def _has_only_writers(self, file: OpenFile) -> bool:
        return file.was_written and not self._files.has_read_only_handles(file)

    def _end_version(self, file: OpenFile, found: Attrs | None) -> None:
        if file.state is not State.CHECKING:
            return
        would_follow = self._has_only_writers(file) or self.is_locked(file.node)
        can_follow = found and not self._index.delegation(file.node.id).passthrough
        if found and would_follow and can_follow:
            self.follow_source(file, Event.CONTESTED, found)
            self._attr_replies.announce(file.node)
        else:
            self._lifecycle.apply(file.node, Event.REWRITTEN)


def _status(attrs: Attrs) -> tuple[int, ...]:
    return attrs.mode, attrs.uid, attrs.gid, attrs.nlink
