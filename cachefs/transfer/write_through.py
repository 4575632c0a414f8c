"""The `Writer` of file/ports.py. Each change goes to the source, and then to the cache file."""

import contextlib
import os
from collections.abc import AsyncIterator, Awaitable, Callable

import trio

from cachefs.cache.catalog import Catalog
from cachefs.errors import SOURCE_FAULTS, tolerate
from cachefs.file.handles import Handle
from cachefs.file.open_file import OpenFile
from cachefs.file.ports import Change, Span
from cachefs.inodes.kernel import Kernel
from cachefs.inodes.states import RETIRED, Event, State
from cachefs.model import Bytes, Spawn
from cachefs.native.streaks import Streak
from cachefs.source.chunks import Changed
from cachefs.source.source_file import Outcome, SourceFile, Watch
from cachefs.transfer import streaks
from cachefs.transfer.copy_updater import CopyUpdater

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


class WriteThrough:
    """Owns how much time one file's writes may yet spend on stats."""

    def __init__(
        self, file: OpenFile, updater: CopyUpdater, catalog: Catalog, kernel: Kernel, spawn: Spawn
    ) -> None:
        self._file, self._updater, self._catalog = file, updater, catalog
        self._kernel, self._spawn = kernel, spawn
        self._stat_allowance = 0.0

    async def write(
        self,
        writer: SourceFile,
        offset: int,
        data: Bytes,
        sync: bool,
        before: Callable[[int], None] | None = None,
    ) -> Outcome:
        file = self._file

        async def attempt(watch: Watch) -> Outcome:
            start = file.attrs.size if writer.flags & os.O_APPEND else offset
            async with self._room(max(file.attrs.size, start + len(data)), start, len(data)):
                if before:
                    before(start)
                write = writer.write(offset, data, sync, watch)
                outcome = await self._apply(writer, write, (start, start + len(data)))
            if self._copy_follows and outcome.offset != start:
                await file.writes.doubt(writer, outcome.after)
                return outcome
            size = max(file.attrs.size, outcome.offset + outcome.length)
            if self._copy_follows:
                await self._updater.follow_write(size, start, [data[: outcome.length]])
            await file.writes.conclude(writer, size, outcome.after)
            return outcome

        return await self._change(writer, attempt)

    async def truncate(self, writer: SourceFile, size: int) -> None:
        async def attempt(watch: Watch) -> Outcome:
            async with self._room(size, 0, 0):
                truncate = writer.truncate(size, watch._replace(stat_after=True))
                outcome = await self._apply(writer, truncate, (0, 0))
            if self._copy_follows:
                await self._updater.resize(size)
            await self._file.writes.conclude(writer, size, outcome.after)
            return outcome

        await self._change(writer, attempt)

    async def alter(self, writer: SourceFile, span: Span, size: int, change: Change) -> Outcome:
        async def attempt(watch: Watch) -> Outcome:
            known = self._file.attrs.size
            most = max(known, size)
            async with self._room(most, span[0], max(0, min(span[1], most) - span[0])):
                outcome = await self._apply(writer, change(watch._replace(stat_after=True)), span)
            reached = max(known, min(size, outcome.offset + outcome.length))
            if self._copy_follows:
                end = min(span[1], outcome.offset + outcome.length, reached)
                await self._updater.follow_unseen(reached, span[0], end)
            await self._file.writes.conclude(writer, reached, outcome.after)
            return outcome

        return await self._change(writer, attempt)

    def expect_more(self, handle: Handle, writer: SourceFile, flags: int, pause: float) -> None:
        seconds_to_stat = -self._stat_allowance / _STREAK_STAT_SHARE
        terms = streaks.terms_for(handle, writer, flags, pause, seconds_to_stat)
        if terms and (streak := self._kernel.begin_streak(terms)):
            may_stat = seconds_to_stat <= terms.seconds
            follow = self._follow_streak
            streaks.begin(
                handle, writer, streak, lambda: follow(writer, streak, may_stat), self._spawn
            )

    @property
    def _copy_follows(self) -> bool:
        return self._file.state in (State.STABLE, State.WRITING)

    async def _follow_streak(self, writer: SourceFile, streak: Streak, may_stat: bool) -> None:
        """The streak has the lock."""
        file = self._file
        try:
            outcome = await writer.write_streak(streak, may_stat)
        except OSError:
            file.writes.set_streak(None)
            file.writes.wrote(writer, streak.end)
            await self._recover(writer, (streak.start, streak.end))
            raise
        if not streak.has_written:
            return
        self._earn_stats(_STREAK_STAT_SHARE)
        self._note_change(outcome)
        if outcome.length and self._copy_follows:
            await self._updater.follow_write(streak.end, streak.start, streak.take())
        file.writes.set_streak(None)
        file.provisional.note_unwatched_write()
        await file.writes.conclude(writer, streak.end, None if streak.strayed else outcome.after)
        if streak.strayed and self._copy_follows:
            await file.writes.doubt(writer, outcome.after)

    async def _change(self, writer: SourceFile, attempt: Change) -> Outcome:
        await self._file.copy.load()
        async with self._file.lock.exclusive():
            outcome = await self._change_alone(writer, attempt)
        await self._file.writes.until_visible()
        return outcome

    async def _change_alone(self, writer: SourceFile, attempt: Change) -> Outcome:
        file = self._file
        await file.check.wait()
        idle = trio.current_time() - max(file.writes.latest, file.check.stamped_at)
        self._earn_stats(_STAT_SHARE)
        if idle > _SYNC_AFTER_SECONDS and file.state is not State.WRITING:
            # This also waits for a source that is away, and renews a descriptor that died.
            await file.check.notice(await writer.stat(True))
        for _ in range(_ATTEMPTS):
            try:
                return await self._attempt(attempt, file.state is State.STABLE)
            except Changed as changed:
                await file.check.notice(changed.found)
        # An append needs no quiet moment: where it lands shows what came before it.
        if not (writer.flags & os.O_APPEND and file.handles.are_passed_through()):
            file.offer(Event.CONTESTED)
        return await self._attempt(attempt, False)

    async def _attempt(self, attempt: Change, check_first: bool) -> Outcome:
        file = self._file
        if holder := file.source.lock_holder:
            holder.insist_on_locks()
        if entry := file.copy.live:
            await self._catalog.unsave(entry)
        stat_after = self._copy_follows and self._stat_allowance > 0
        outcome = await attempt(Watch(file.attrs if check_first else None, stat_after))
        if not (check_first and outcome.after):
            file.provisional.note_unwatched_write()
        return outcome

    @contextlib.asynccontextmanager
    async def _room(self, size: int, offset: int, length: int) -> AsyncIterator[None]:
        secured = await self._updater.secure_room(size, offset, length)
        try:
            yield
        finally:
            if secured and (entry := self._file.cached):
                self._catalog.set_aside(entry, -secured)

    async def _apply(self, writer: SourceFile, change: Awaitable[Outcome], span: Span) -> Outcome:
        try:
            outcome = await change
        except Changed:
            raise
        except OSError:
            await self._recover(writer, span)
            raise
        self._note_change(outcome)
        return outcome

    def _earn_stats(self, share: float) -> None:
        file = self._file
        if not file.writes.any:
            held = file.cached.held() if file.cached else 0
            self._stat_allowance = _STAT_ALLOWANCE_SECONDS + held * _STAT_SECONDS_A_BYTE
        elif self._stat_allowance < _STAT_ALLOWANCE_SECONDS:
            earned = share * min(trio.current_time() - file.writes.latest, 1)
            self._stat_allowance = min(_STAT_ALLOWANCE_SECONDS, self._stat_allowance + earned)

    def _note_change(self, outcome: Outcome) -> None:
        self._stat_allowance -= outcome.stat_seconds
        self._file.writes.note_change()

    async def _recover(self, writer: SourceFile, span: Span) -> None:
        """A failed change may have been applied to any part of this span."""
        file, found = self._file, None
        file.writes.note_now()
        if not file.handles.are_passed_through():
            file.copy.drop()
        file.writes.wrote(writer, file.attrs.size)
        with trio.move_on_after(_SYNC_AFTER_SECONDS) as scope, tolerate(SOURCE_FAULTS):
            scope.shield = True
            found = await writer.stat(True)
        if file.cached and not found:
            self._updater.give_up()
        elif file.cached and found:
            await self._updater.follow_unseen(found.size, span[0], min(span[1], found.size))
        if found and file.state not in RETIRED:
            file.writes.stamped(found)
