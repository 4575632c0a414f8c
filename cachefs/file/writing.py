"""Our own changes to a file. Each goes to the source, and then to the cache file."""

import contextlib
import functools
import os
import time
from collections.abc import AsyncIterator, Awaitable, Callable

import trio

from cachefs.cache.catalog import Catalog
from cachefs.cache.disk import Disk
from cachefs.cache.entry import READY, WRITTEN
from cachefs.cache.store import Store
from cachefs.errors import SOURCE_FAULTS, tolerate
from cachefs.file.changes import Changes
from cachefs.file.copies import Copies
from cachefs.file.lifecycle import Lifecycle
from cachefs.file.mirror import Mirror, Span
from cachefs.file.open_file import OpenFile, OpenFiles
from cachefs.file.provisional import Provisional
from cachefs.file.state import FOLLOWS_SOURCE, RETIRED, Event, State
from cachefs.logs import chore
from cachefs.model import CHUNK, Attrs, Bytes
from cachefs.native.streaks import Streak
from cachefs.source.chunks import Changed
from cachefs.source.source_file import Outcome, SourceFile, Watch

# A stat before and after each write tells our changes from those made elsewhere. On a network
# that doubles the trips, so a stream of writes gets as many stats as fit in this share of its
# pauses, after a first allowance.
_STAT_SHARE = 0.03
_STREAK_STAT_SHARE = 0.01  # of all of its time, since we do not see its pauses
_STAT_ALLOWANCE_SECONDS = 0.01
# Going without stats costs a file its cached copy, so the allowance grows by about what it would
# take to fetch that again.
_STAT_SECONDS_A_BYTE = 1e-9
# After this long, the client's attribute cache is not trusted to show a change.
_SYNC_AFTER_SECONDS = 1.0
_ATTEMPTS = 3
_MIRRORED = (State.STABLE, State.WRITING)

Change = Callable[[Watch], Awaitable[Outcome]]
Restamp = Callable[[Attrs, Attrs], Awaitable[None]]


class Writing:
    def __init__(
        self,
        files: OpenFiles,
        lifecycle: Lifecycle,
        changes: Changes,
        copies: Copies,
        mirror: Mirror,
        provisional: Provisional,
        catalog: Catalog,
        store: Store,
        disk: Disk,
    ) -> None:
        self._files, self._lifecycle, self._changes = files, lifecycle, changes
        self._copies, self._mirror, self._catalog = copies, mirror, catalog
        self._provisional, self._store, self._disk = provisional, store, disk

    async def write(
        self,
        file: OpenFile,
        writer: SourceFile,
        offset: int,
        data: Bytes,
        sync: bool,
        before: Callable[[int], None] | None = None,
    ) -> Outcome:
        appends = writer.flags & os.O_APPEND

        async def attempt(watch: Watch) -> Outcome:
            start = file.attrs.size if appends else offset
            size = max(file.attrs.size, start + len(data))
            async with self._room(file, size, start, len(data)):
                if before:
                    before(start)
                write = writer.write(offset, data, sync, watch)
                outcome = await self._apply(file, writer, write, (start, start + len(data)))
            end, landed_right = outcome.offset + outcome.length, outcome.offset == start
            if file.state in _MIRRORED and not landed_right:
                await self._doubt(file, writer, outcome.after)
                return outcome
            size = max(file.attrs.size, end)
            if file.state in _MIRRORED:
                await self._mirror.follow_write(file, size, start, [data[: outcome.length]])
            await self._conclude(file, writer, size, outcome.after)
            return outcome

        return await self._change(file, writer, attempt)

    async def note_landed(self, file: OpenFile, writer: SourceFile, size: int) -> None:
        """An earlier daemon's append. The next must start after it, or could be taken for it."""
        async with file.gate.change():
            if file.state in FOLLOWS_SOURCE or file.state in RETIRED:  # the others are checked
                self._wrote(file, writer, max(file.attrs.size, size))

    def seconds_to_stat(self, file: OpenFile) -> float:
        """How long a streak must last to earn the next stat."""
        return -file.stat_allowance / _STREAK_STAT_SHARE

    async def follow_streak(
        self, file: OpenFile, writer: SourceFile, streak: Streak, may_stat: bool
    ) -> None:
        """The caller holds the gate."""
        try:
            outcome = await writer.write_streak(streak, may_stat)
        except OSError:
            file.streak = None
            self._wrote(file, writer, streak.end)
            await self._recover(file, writer, (streak.start, streak.end))
            raise
        if not streak.has_written:
            return
        self._earn_stats(file, _STREAK_STAT_SHARE)
        self._note_change(file, outcome)
        if outcome.length and file.state in _MIRRORED:
            await self._mirror.follow_write(file, streak.end, streak.start, streak.take())
        file.streak = None
        self._provisional.note_unwatched_write(file)
        await self._conclude(file, writer, streak.end, None if streak.strayed else outcome.after)
        if streak.strayed and file.state in _MIRRORED:
            await self._doubt(file, writer, outcome.after)

    async def truncate(self, file: OpenFile, writer: SourceFile, size: int) -> None:
        async def attempt(watch: Watch) -> Outcome:
            async with self._room(file, size, 0, 0):
                truncate = writer.truncate(size, watch._replace(stat_after=True))
                outcome = await self._apply(file, writer, truncate, (0, 0))
            if file.state in _MIRRORED:
                await self._mirror.follow(file, size)
            await self._conclude(file, writer, size, outcome.after)
            return outcome

        await self._change(file, writer, attempt)

    async def alter(
        self, file: OpenFile, writer: SourceFile, span: Span, size: int, change: Change
    ) -> Outcome:
        """A change that the source makes by itself, so that we do not see its bytes.

        It rewrites `span` at most, and makes the file `size` long at most, unless it is longer.
        """

        async def attempt(watch: Watch) -> Outcome:
            known = file.attrs.size
            most = max(known, size)
            async with self._room(file, most, span[0], max(0, min(span[1], most) - span[0])):
                altering = change(watch._replace(stat_after=True))
                outcome = await self._apply(file, writer, altering, span)
            reached = max(known, min(size, outcome.offset + outcome.length))
            if file.state in _MIRRORED:
                end = min(span[1], outcome.offset + outcome.length, reached)
                await self._mirror.follow_unseen(file, reached, span[0], end)
            await self._conclude(file, writer, reached, outcome.after)
            return outcome

        return await self._change(file, writer, attempt)

    @contextlib.asynccontextmanager
    async def restamping(self, file: OpenFile) -> AsyncIterator[Restamp]:
        """For a change that leaves its bytes alone. Yields a function for the stamps around it."""

        async def restamp(before: Attrs, after: Attrs) -> None:
            await self._changes.await_check(file)
            known, file.stamped_at = file.attrs, trio.current_time()
            is_ours_alone = before.stamps == known.stamps and after.size == known.size
            if not is_ours_alone and file.state not in RETIRED:
                if before.mtime == known.mtime != after.mtime:  # or it would look like a rewrite
                    self._lifecycle.offer(
                        file.node, Event.STAMPED, known._replace(mtime=after.mtime)
                    )
                await self._changes.notice_by_own_call(file, after)
            if not is_ours_alone or file.state in RETIRED:
                # The stamps go with the bytes that we hold. The rest is the file's own.
                known = file.attrs
                after = after._replace(size=known.size, mtime=known.mtime, ctime=known.ctime)
            self._lifecycle.offer(file.node, Event.STAMPED, after)

        await self._copies.load(file)
        async with file.gate.change():
            await self._stamp(file)
            await self._changes.await_check(file)
            yield restamp
        await self._lifecycle.until_retired_for_kernel(file.node)

    async def stamp(self, file: OpenFile) -> None:
        """Learn the stamps that our writes left. Until then the entry cannot be saved."""
        if file.state is State.WRITING:
            async with file.gate.change():
                await self._stamp(file)

    async def finish(self, file: OpenFile) -> None:
        """After writes: learn their stamps and, once no writer is left, their hashes."""
        await self.stamp(file)
        await file.await_backlog()
        entry = file.entry
        if not entry or file.writers:
            return
        while entry.count(WRITTEN) and not (entry.gone or entry.is_outdated):
            async with file.gate.fetch():
                await self._changes.await_check(file)
                if (index := entry.states.find(WRITTEN)) < 0:
                    break
                span = entry.id, index * CHUNK, entry.length(index)
                try:
                    digest = await self._disk.run(functools.partial(self._store.hash, *span))
                except OSError as error:
                    if entry is file.entry:
                        self._copies.drop(file, error)
                    return
                if file.check is None and span[2] == entry.length(index):
                    entry.set(index, READY, digest)
        if file.state is State.STABLE and not file.gate.changing:
            entry.being_written = False

    async def _change(self, file: OpenFile, writer: SourceFile, attempt: Change) -> Outcome:
        await self._copies.load(file)
        outcome = await self._change_in_turn(file, writer, attempt)
        await self._lifecycle.until_retired_for_kernel(file.node)
        return outcome

    async def _change_in_turn(self, file: OpenFile, writer: SourceFile, attempt: Change) -> Outcome:
        async with file.gate.change():
            await self._changes.await_check(file)
            idle = trio.current_time() - max(file.written_at, file.stamped_at)
            self._earn_stats(file, _STAT_SHARE)
            if idle > _SYNC_AFTER_SECONDS and file.state is not State.WRITING:
                # This also waits for a source that is away, and renews a descriptor that died.
                await self._changes.notice(file, await writer.stat(True))
            for _ in range(_ATTEMPTS):
                try:
                    return await self._attempt(file, attempt, file.state is State.STABLE)
                except Changed as changed:
                    await self._changes.notice(file, changed.found)
            # An append needs no quiet moment: where it lands shows what came before it.
            if not (writer.flags & os.O_APPEND and self._files.is_passed_through(file)):
                self._lifecycle.offer(file.node, Event.CONTESTED)
            return await self._attempt(file, attempt, False)

    async def _attempt(self, file: OpenFile, attempt: Change, check_first: bool) -> Outcome:
        if file.lock_holder:
            file.lock_holder.insist_on_locks()
        if file.entry and not file.entry.gone:
            await self._catalog.unsave(file.entry)
        stat_after = file.state in _MIRRORED and file.stat_allowance > 0
        outcome = await attempt(Watch(file.attrs if check_first else None, stat_after))
        if not (check_first and outcome.after):
            self._provisional.note_unwatched_write(file)
        return outcome

    @contextlib.asynccontextmanager
    async def _room(
        self, file: OpenFile, size: int, offset: int, length: int
    ) -> AsyncIterator[None]:
        secured = await self._mirror.secure_room(file, size, offset, length)
        try:
            yield
        finally:
            self._mirror.give_back(file, secured)

    async def _apply(
        self, file: OpenFile, writer: SourceFile, change: Awaitable[Outcome], span: Span
    ) -> Outcome:
        try:
            outcome = await change
        except Changed:
            raise
        except OSError:
            await self._recover(file, writer, span)
            raise
        self._note_change(file, outcome)
        return outcome

    def _earn_stats(self, file: OpenFile, share: float) -> None:
        if not file.was_written:
            held = file.cached.held() if file.cached else 0
            file.stat_allowance = _STAT_ALLOWANCE_SECONDS + held * _STAT_SECONDS_A_BYTE
        elif file.stat_allowance < _STAT_ALLOWANCE_SECONDS:
            earned = share * min(trio.current_time() - file.written_at, 1)
            file.stat_allowance = min(_STAT_ALLOWANCE_SECONDS, file.stat_allowance + earned)

    def _note_change(self, file: OpenFile, outcome: Outcome) -> None:
        file.epoch += 1
        file.written_at = trio.current_time()
        file.witnesses.clear()
        file.stat_allowance -= outcome.stat_seconds
        self._lifecycle.note_written(file)

    async def _recover(self, file: OpenFile, writer: SourceFile, span: Span) -> None:
        """A failed change may have been applied to any part of this span."""
        file.written_at, found = trio.current_time(), None
        if not self._files.is_passed_through(file):
            self._copies.drop(file)
        self._wrote(file, writer, file.attrs.size)
        with trio.move_on_after(_SYNC_AFTER_SECONDS) as scope, tolerate(SOURCE_FAULTS):
            scope.shield = True
            found = await writer.stat(True)
        if file.cached and not found:
            self._mirror.give_up(file)
        elif file.cached and found:
            await self._mirror.follow_unseen(file, found.size, span[0], min(span[1], found.size))
        if found and file.state not in RETIRED:
            self._stamped(file, found)

    async def _conclude(
        self, file: OpenFile, writer: SourceFile, size: int, after: Attrs | None
    ) -> None:
        is_sure = after is not None and after.size == size
        if not (is_sure and file.state is State.STABLE):
            self._wrote(file, writer, size)
        if after and is_sure and file.state not in RETIRED:
            self._stamped(file, after)
        elif after and file.state is State.WRITING:
            await self._doubt(file, writer, after)

    async def _stamp(self, file: OpenFile) -> None:
        if file.state is not State.WRITING or not (writer := file.last_writer):
            return
        found = None
        with chore("a stat after writes"):
            found = await writer.stat(True)
        if found is None:
            self._forget_writer(file)
            return self._lifecycle.offer(file.node, Event.REWRITTEN)
        if found.size == file.attrs.size:
            self._stamped(file, found)
        else:
            await self._doubt(file, writer, found)

    async def _doubt(self, file: OpenFile, writer: SourceFile, found: Attrs | None) -> None:
        """Another machine has changed the size between our writes."""
        with contextlib.closing(writer.share()):
            if file.state is State.WRITING:
                self._stamped(file, file.attrs)
            with chore("a stat after writes"):
                return await self._changes.notice(file, found or await writer.stat(True))
            self._lifecycle.offer(file.node, Event.REWRITTEN)

    def _wrote(self, file: OpenFile, writer: SourceFile, size: int) -> None:
        now, blocks = time.time_ns(), max(file.attrs.blocks, -(-size // 512))
        guess = file.attrs._replace(size=size, mtime=now, ctime=now, blocks=blocks)
        if file.last_writer is not writer:
            self._forget_writer(file)
            file.last_writer = writer.share()
        self._lifecycle.apply(file.node, Event.WROTE, guess)
        if file.state in FOLLOWS_SOURCE or file.state in RETIRED:
            self._forget_writer(file)

    def _stamped(self, file: OpenFile, found: Attrs) -> None:
        file.stamped_at = trio.current_time()
        self._lifecycle.apply(file.node, Event.STAMPED, found)
        self._forget_writer(file)

    def _forget_writer(self, file: OpenFile) -> None:
        if file.last_writer:
            file.last_writer.close()
            file.last_writer = None
