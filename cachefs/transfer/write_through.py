"""Each change of a file goes to the source, and then to the cache file."""

import os
from collections.abc import Awaitable, Callable
from typing import TypeVar

import trio

from cachefs.cache.catalog import Catalog
from cachefs.errors import SOURCE_FAULTS, tolerate
from cachefs.file.open_file import OpenFile
from cachefs.file.ports import Change, Span
from cachefs.inodes.states import RETIRED, Event, State
from cachefs.model import Bytes
from cachefs.native.writes import Report, Terms
from cachefs.source.chunks import Changed
from cachefs.source.source_file import Outcome, SourceFile, Watch
from cachefs.transfer.copy_updater import CopyUpdater, Room
from cachefs.transfer.stat_allowance import StatAllowance

T = TypeVar("T")
_Attempt = Callable[[SourceFile, Watch], Awaitable[T]]

# After this long, the client's attribute cache is not trusted to show a change.
_SYNC_AFTER_SECONDS = 1.0
_ATTEMPTS = 3


class WriteThrough:
    """The `Writer` of file/ports.py. It puts the steps of one file's changes in order."""

    def __init__(
        self, file: OpenFile, updater: CopyUpdater, allowance: StatAllowance, catalog: Catalog
    ) -> None:
        self._file, self._updater = file, updater
        self._allowance, self._catalog = allowance, catalog

    async def write(
        self,
        writer: SourceFile,
        offset: int,
        data: Bytes,
        sync: bool,
        before: Callable[[int], None] | None = None,
    ) -> Span:
        file, appends = self._file, bool(writer.flags & os.O_APPEND)

        async def attempt(writer: SourceFile, watch: Watch) -> Span:
            known, room = file.attrs, Room()
            start = known.size if appends else offset
            end = start + len(data)
            hides_nothing = not known.size and not start  # every byte will be this write's
            checks = watch.expected is not None and not hides_nothing
            seconds = self._allowance.seconds * watch.stat_after
            terms = Terms(known.pack(), False, checks, appends, sync, seconds)
            if self._copy_follows:
                room = await self._updater.reserve(max(known.size, end), start, end, insists=True)
            with room:
                if before:
                    before(start)
                write = writer.write(start, data, terms, room.spool)
                report = await self._apply(writer, write, (start, end))
                await self.settle(writer, room, report, watch.expected is not None)
            return report.last

        return await self._change(writer, attempt)

    async def truncate(self, writer: SourceFile, size: int) -> None:
        async def attempt(writer: SourceFile, watch: Watch) -> None:
            with await self._updater.secure_room(size, 0, 0):
                truncate = writer.truncate(size, watch._replace(stat_after=True))
                outcome = await self._apply(writer, truncate, (0, 0))
            self._note_change(outcome.stat_seconds)
            if self._copy_follows:
                await self._updater.resize(size)
            await self._conclude(writer, size, watch, outcome)

        await self._change(writer, attempt)

    async def alter(self, writer: SourceFile, span: Span, size: int, change: Change) -> Outcome:
        async def attempt(writer: SourceFile, watch: Watch) -> Outcome:
            known = self._file.attrs.size
            most = max(known, size)
            with await self._updater.secure_room(most, span[0], min(span[1], most)):
                changing = change(writer, watch._replace(stat_after=True))
                outcome = await self._apply(writer, changing, span)
            self._note_change(outcome.stat_seconds)
            reached = max(known, min(size, outcome.offset + outcome.length))
            if self._copy_follows:
                end = min(span[1], outcome.offset + outcome.length, reached)
                await self._updater.follow_unseen(reached, span[0], end)
            await self._conclude(writer, reached, watch, outcome)
            return outcome

        return await self._change(writer, attempt)

    async def settle(
        self, writer: SourceFile, room: Room, report: Report, was_checked: bool
    ) -> None:
        """Take in what the engine has written. The caller has the lock."""
        file, size, after = self._file, report.size, report.found
        if report.written:
            self._note_change(report.stat_seconds)
        if report.spans and self._copy_follows:
            await self._updater.follow(room, size, report.spans, report.head)
        if not (was_checked and after):
            file.provisional.note_unwatched_write()
        if not report.has_strayed:
            await file.writes.conclude(writer, size, after)
        elif self._copy_follows:
            if report.spans:
                file.writes.wrote(writer, size)
            await file.writes.doubt(writer, after)
        else:
            await file.writes.conclude(writer, max(size, report.last[1]), after)

    async def recover(self, writer: SourceFile, size: int, span: Span) -> None:
        """A failed change may have been applied to any part of this span."""
        file, found = self._file, None
        file.writes.note_now()
        if not file.handles.are_passed_through():
            file.copy.drop()
        file.writes.wrote(writer, size)
        with trio.move_on_after(_SYNC_AFTER_SECONDS) as scope, tolerate(SOURCE_FAULTS):
            scope.shield = True
            found = await writer.stat(True)
        if file.cached and not found:
            self._updater.give_up()
        elif file.cached and found:
            await self._updater.follow_unseen(found.size, span[0], min(span[1], found.size))
        if found and file.state not in RETIRED:
            file.writes.stamped(found)

    @property
    def _copy_follows(self) -> bool:
        return self._file.state in (State.STABLE, State.WRITING)

    async def _change(self, writer: SourceFile, attempt: _Attempt[T]) -> T:
        await self._file.copy.load()
        async with self._file.lock.exclusive():
            outcome = await self._change_alone(self._file.source.past_locks(writer), attempt)
        await self._file.writes.until_visible()
        return outcome

    async def _change_alone(self, writer: SourceFile, attempt: _Attempt[T]) -> T:
        file = self._file
        await file.check.wait()
        idle = trio.current_time() - max(file.writes.latest, file.check.stamped_at)
        self._allowance.earn()
        if idle > _SYNC_AFTER_SECONDS and file.state is not State.WRITING:
            # This also waits for a source that is away, and renews a descriptor that died.
            await file.check.notice(await writer.stat(True))
        for _ in range(_ATTEMPTS):
            try:
                checks = file.state is State.STABLE and not file.provisional.is_unobserved
                return await self._attempt(writer, attempt, checks)
            except Changed as changed:
                await file.check.notice(changed.found)
        # An append needs no quiet moment: where it lands shows what came before it.
        if not (writer.flags & os.O_APPEND and file.handles.are_passed_through()):
            file.offer(Event.CONTESTED)
        return await self._attempt(writer, attempt, False)

    async def _attempt(self, writer: SourceFile, attempt: _Attempt[T], check_first: bool) -> T:
        file = self._file
        if holder := file.source.lock_holder:
            holder.insist_on_locks()
        if entry := file.copy.live:
            await self._catalog.unsave(entry)
        return await attempt(writer, Watch(file.attrs if check_first else None, self._copy_follows))

    async def _apply(self, writer: SourceFile, change: Awaitable[T], span: Span) -> T:
        try:
            return await change
        except Changed:
            raise
        except OSError:
            await self.recover(writer, self._file.attrs.size, span)
            raise

    def _note_change(self, stat_seconds: float) -> None:
        self._allowance.spend(stat_seconds)
        self._file.writes.note_change()

    async def _conclude(
        self, writer: SourceFile, size: int, watch: Watch, outcome: Outcome
    ) -> None:
        if not (watch.expected and outcome.after):
            self._file.provisional.note_unwatched_write()
        await self._file.writes.conclude(writer, size, outcome.after)
