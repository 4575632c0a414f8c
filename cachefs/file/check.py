"""When an open file's stamps move: do its handles read on, or does their version end?

No sample proves that a file is unchanged. So a cached chunk is in doubt until its hash has matched
the source's bytes, and it is hidden from readers once bytes from after the change may be beside it.
"""

import functools
from collections.abc import Awaitable, Callable
from typing import TYPE_CHECKING

import trio

from cachefs.cache.cache import Cache
from cachefs.cache.entry import Entry
from cachefs.errors import SourceChanged
from cachefs.file.attr_replies import AttrReplies
from cachefs.file.ports import LockHolders
from cachefs.file.revalidator import Revalidator, Verdict
from cachefs.inodes.states import RETIRED, Event, State
from cachefs.logs import chore
from cachefs.model import CHUNK, NEVER, Attrs, Spawn

if TYPE_CHECKING:
    from cachefs.file.open_file import OpenFile

# An append up to this size is fetched at once, which keeps a whole copy whole.
_SMALL_APPEND = 4 * CHUNK
# Up to this size a file that was touched is compared, rather than taken for rewritten.
_SMALL_FILE = 64 * CHUNK
# With more cached than this, a chunk is compared when it is next read: a log's append costs little.
COMPARED_AT_ONCE = 16 * CHUNK


class Check:
    """Owns how current one file's attributes are, and the check that runs while it is CHECKING."""

    def __init__(
        self,
        file: "OpenFile",
        revalidator: Revalidator,
        attr_replies: AttrReplies,
        cache: Cache,
        locks: LockHolders,
        spawn: Spawn,
    ) -> None:
        self._file, self._revalidator, self._attr_replies = file, revalidator, attr_replies
        self._catalog, self._index = cache.catalog, cache.index
        self._locks, self._spawn = locks, spawn
        self.stamped_at = NEVER  # when the source was asked for the file's `attrs`
        self.has_unknown_size = False  # until the check ends: the last daemon was writing it
        self.was_cut_off = False  # it may have grown, and was out of reach before we had followed
        self.mixtures = 0  # counts the checks after which a chunk in memory may be out of date
        self._running: trio.Event | None = None
        self._seen_meanwhile: tuple[Attrs, float] | None = None
        self._may_have_grown = False  # as far as that check knows yet
        self._is_unmapped = False  # as a check has just found
        self._confirming = trio.Lock()  # so that the reads of one doubted chunk compare it once

    @property
    def is_running(self) -> bool:
        return self._running is not None

    @property
    def has_rested(self) -> bool:
        """Whether it is SETTLING, and may be cached if the source shows no further change."""
        return not self._revalidator.seconds_to_rest(self._file.node)

    async def wait(self) -> None:
        while self._running is not None:
            await self._running.wait()

    def note_stamped(self, asked: float) -> None:
        self.stamped_at = asked

    def note_cut_off(self) -> None:
        self.was_cut_off = True

    def note_writer_closed(self) -> None:
        self._revalidator.note_writer_closed(self._file.node)

    def observe(self, found: Attrs, asked: float) -> None:
        """Take in attributes that the source showed, unless we know more than they can."""
        file = self._file
        is_changing = file.lock.is_exclusive or file.state is State.WRITING
        if not is_changing and max(file.writes.latest, self.stamped_at) <= asked:
            self._take(found, asked)

    async def notice(self, found: Attrs) -> None:
        """The same for a caller who has kept our own changes out. It waits for the outcome."""
        if self._file.is_closed:  # a load that was cancelled at the close may still get here
            return
        asked = trio.current_time()
        self._take(found, asked)
        await self.wait()
        if self._is_unmapped:  # that check left them to us, who hold the lock
            self._take(found, asked)
            await self.wait()

    async def notice_by_own_call(self, found: Attrs) -> None:
        """The call may have followed the file to a new name, which a check does not do."""
        if self._file.handles.any() and not self._file.source.any():
            with chore("an open of a changed file"):
                await self._file.source.connect()
        await self.notice(found)

    async def ask_source(self, sync: bool = True) -> None:
        async with self._file.lock.shared():
            await self.notice(await self._file.source.stat(sync))

    def follow(self, verdict: Verdict, found: Attrs, asked: float) -> None:
        if verdict is Verdict.CHECK:
            self.start()
        elif verdict is Verdict.CHECK_IF_MAPPED:
            self._start(functools.partial(self._check_if_mapped, found, asked))

    def start(self) -> None:
        self._start(self._check)

    async def confirm(self) -> None:
        """Before a new open trusts a copy that was only likely to be the same."""
        file = self._file
        async with file.lock.shared():
            await self.wait()
            if file.state is State.STABLE and file.cached and file.cached.is_unconfirmed:
                self._start(self._confirm)
                await self.wait()

    async def confirm_chunk(self, entry: Entry, index: int) -> bytes | None:
        """A hidden chunk's bytes if they are still the source's, or None to be asked again."""
        file = self._file
        async with self._confirming:
            if entry.is_hidden(index) and file.state not in RETIRED:
                await file.fetcher.connect()
            async with file.lock.shared():
                await self.wait()
                if entry is not file.cached or not entry.is_hidden(index):
                    return None
                if file.state in RETIRED:
                    raise SourceChanged
                if (data := await file.comparer.matching_chunk(entry, index)) is None:
                    await self._end_at_mismatch(entry)
                return data

    def learn_own_writes(self, until_alone: Callable[[], Awaitable[None]]) -> None:
        """The last daemon was changing it, so whatever stamps it has now are taken for ours."""
        file = self._file

        async def learn() -> None:
            try:
                await until_alone()
                found = await file.source.stat(sync=True)
                if file.cached and found.size > file.attrs.size:
                    await self._follow_growth(found.size)
                elif file.cached:
                    await file.updater.resize(found.size)
            finally:
                self.has_unknown_size = False
            file.writes.note_now()
            self.stamped_at = trio.current_time()
            file.offer(Event.MATCHED, found)
            self._attr_replies.announce(file.node)

        self.has_unknown_size = True
        self._start(learn)

    def _take(self, found: Attrs, asked: float) -> None:
        if self._file.state is State.CHECKING:
            self._seen_meanwhile = found, asked
            return
        is_unmapped, self._is_unmapped = self._is_unmapped, False
        verdict = self._revalidator.take(self._file.node, found, asked, not is_unmapped)
        self.follow(verdict, found, asked)

    def _start(self, decide: Callable[[], Awaitable[None]]) -> None:
        self._running, self._may_have_grown = trio.Event(), True
        self._file.apply(Event.CHANGED_WHILE_OPEN)
        self._spawn(self._run, self._file.hold(), decide)

    async def _run(self, file: "OpenFile", decide: Callable[[], Awaitable[None]]) -> None:
        try:
            await file.copy.load()
            with chore("a comparison with the source"):
                await decide()
            if file.state is State.CHECKING and self._may_have_grown:
                self.note_cut_off()
            self._end_version(None)
        finally:
            running, self._running = self._running, None
            assert running is not None
            running.set()
            seen, self._seen_meanwhile = self._seen_meanwhile, None
            if seen:
                self.observe(*seen)
            file.release()

    async def _check(self, is_mapped: bool = False) -> None:
        file, asked = self._file, trio.current_time()
        try:
            found = await file.source.stat(sync=True)
        except SourceChanged:
            if file.source.any():
                raise
            found = file.attrs  # it has left its name, which changes no byte
        self.stamped_at = asked
        has_moved, has_grown = found.stamps != file.attrs.stamps, found.size > file.attrs.size
        self._may_have_grown = has_grown
        if has_moved and not await self._may_go_on(found, is_mapped):
            return await self._give_way_to(found)
        entry = file.cached
        is_mixing = has_grown or file.handles.writers > 0 or not (entry and entry.is_complete)
        if has_moved and is_mixing and entry:
            entry.mark_mixed()
            file.changed()
        if has_grown:
            await self._follow_growth(found.size)
        if file.state is not State.CHECKING:
            return
        file.apply(Event.MATCHED, found)
        self._attr_replies.announce(file.node)
        if has_moved and is_mixing and not (file.is_whole and entry and not entry.hides_chunks):
            self.mixtures += 1
            file.apply(Event.DISTRUSTED)

    async def _may_go_on(self, found: Attrs, is_mapped: bool) -> bool:
        """Whether its handles take the new stamps. What was not compared is left in doubt."""
        file = self._file
        known, entry, comparer = file.attrs, file.cached, file.comparer
        if found.size < known.size or (found.size > known.size and self._is_only_a_log()):
            return False  # comparing a shared log would cost each write a fetch
        is_complete = entry is not None and entry.is_complete
        # A touch, a rewrite in place, or a server that stamps our own write late.
        was_touched = found.size == known.size > 0 and found.mtime != known.mtime
        is_small = known.size <= _SMALL_FILE
        may_be_ours = file.writes.any or self._revalidator.may_be_late_stamp(file.node, found)
        if was_touched and not (may_be_ours or (is_small and is_complete)):
            return False
        if entry:
            self._catalog.mark_unconfirmed(entry)
        is_explained = await self._was_moved_or_chmoded(found)
        if is_explained and is_complete and not (file.handles.writers or is_mapped):
            return True  # they read on in their version, and no other byte can join it
        if comparer.has_no_evidence():
            return is_explained or (was_touched and is_small)
        if not await comparer.ends_match():
            return False
        # The kernel reads a passed-through handle's chunks without asking us.
        is_urgent = is_mapped or file.handles.are_passed_through() or (was_touched and is_small)
        is_cheap = entry is not None and entry.held() <= COMPARED_AT_ONCE
        return not (is_urgent or is_cheap) or await comparer.all_match()

    async def _check_if_mapped(self, found: Attrs, asked: float) -> None:
        if await self._file.copy.is_mapped():
            await self._check(is_mapped=True)
        else:
            self._is_unmapped = True
            self._seen_meanwhile = self._seen_meanwhile or (found, asked)
            self._file.offer(Event.MATCHED)

    async def _confirm(self) -> None:
        if await self._file.comparer.all_match():
            self._file.offer(Event.MATCHED)
        else:
            await self._end_mixture()

    async def _end_at_mismatch(self, entry: Entry) -> None:
        self._catalog.mark_unconfirmed(entry)  # its handles have had some of each version
        await self.wait()
        if self._file.state is State.STABLE:
            self._start(self._end_mixture)
            await self.wait()
        elif self._file.state is State.WRITING:
            self._file.apply(Event.REWRITTEN)

    async def _end_mixture(self) -> None:
        if entry := self._file.cached:
            self._catalog.mark_unconfirmed(entry)
        await self._give_way_to(await self._file.source.stat(sync=True))

    async def _give_way_to(self, found: Attrs) -> None:
        await self._file.source.prepare_for_loss()  # a newer node may take its names
        self._end_version(found)

    async def _was_moved_or_chmoded(self, found: Attrs) -> bool:
        """These move the ctime alone."""
        known = self._file.attrs
        if found.stamps[:2] != known.stamps[:2]:
            return False
        return _status(found) != _status(known) or await self._file.source.has_left_its_name()

    async def _follow_growth(self, size: int) -> None:
        file = self._file
        start = file.attrs.size
        is_small = size - start <= _SMALL_APPEND and file.is_whole
        if not file.cached or not (is_small or file.handles.are_passed_through()):
            return await file.updater.extend_unfetched(size)
        await file.source.connect()
        if reader := file.source.reader:
            reader.descriptor.doubt_pages()  # the client may not have dropped its last one yet
        await file.updater.refetch(start, size)

    def _is_only_a_log(self) -> bool:
        return self._has_only_writers() and not self._file.copy.may_be_mapped

    def _has_only_writers(self) -> bool:
        return self._file.writes.any and not self._file.handles.any_read_only()

    def _end_version(self, found: Attrs | None) -> None:
        """Unless the check has ended already."""
        node = self._file.node
        if node.state is not State.CHECKING:
            return
        would_follow = self._has_only_writers() or self._locks.is_locked(node)
        if found and would_follow and not self._index.delegation(node.id).passthrough:
            self._revalidator.follow_source(node, Event.CONTESTED, found)
            self._attr_replies.announce(node)
        else:
            self._file.apply(Event.REWRITTEN)


def _status(attrs: Attrs) -> tuple[int, ...]:
    return attrs.mode, attrs.uid, attrs.gid, attrs.nlink
