"""What happens to a file once its users have left, and the chores for those in use."""

import trio

from cachefs.cache.catalog import Catalog
from cachefs.cache.entry import ABSENT
from cachefs.cache.rounds import Rounds
from cachefs.file.copies import Copies
from cachefs.file.filling import Filling
from cachefs.file.lifecycle import Lifecycle
from cachefs.file.node import Whereabouts
from cachefs.file.open_file import OpenFile, OpenFiles
from cachefs.file.pages import PageCache
from cachefs.file.reading import Reading
from cachefs.file.remembering import Remembering
from cachefs.file.state import Event, State
from cachefs.file.writing import Writing
from cachefs.model import CHUNK, NEVER, USE_GAP_SECONDS, Spawn

_MAX_LINGERING = 128
_FILES_A_TICK = 16
_IDLE_FILES_A_TICK = 2 * _MAX_LINGERING
_STAMP_AFTER_SECONDS = 0.25
_RAMP_AFTER_SECONDS = 1.0


class Closing:
    def __init__(
        self,
        files: OpenFiles,
        lifecycle: Lifecycle,
        copies: Copies,
        filling: Filling,
        reading: Reading,
        writing: Writing,
        pages: PageCache,
        catalog: Catalog,
        whereabouts: Whereabouts,
        spawn: Spawn,
        remembering: Remembering,
    ) -> None:
        self._remembering = remembering
        self._files, self._lifecycle, self._copies = files, lifecycle, copies
        self._filling, self._reading, self._writing, self._pages = filling, reading, writing, pages
        self._catalog, self._whereabouts, self._spawn = catalog, whereabouts, spawn
        # The next open may be of the same run, as when a reader reopens a file for each record.
        self._lingering: dict[OpenFile, None] = {}
        # Those with no users. Some have native handles, whose close nothing reports.
        self._idle: set[OpenFile] = set()
        self._rounds, self._idle_rounds = Rounds(files.by_node), Rounds(self._idle)
        files.on_idle = self._leave

    def tick(self) -> None:
        """See to the files that have changed or await a deadline, and to a few others in turn."""
        files, now = self._files, trio.current_time()
        in_turn = {files.by_node[node]: None for node in self._rounds.take(_FILES_A_TICK)}
        idle = dict.fromkeys(self._idle_rounds.take(_IDLE_FILES_A_TICK))
        for file in files.due | idle | in_turn:
            if files.get(file.node) is file:
                self._see_to(file, now, file in in_turn)
            if not _awaits_deadline(file, now):
                files.due.pop(file, None)

    def close_idle(self) -> None:
        """Close now what only waits for another open, or for the next tick."""
        for file in list(self._idle):
            self.close(file)

    def close_idle_entries(self) -> None:
        for file in self._lingering:
            is_idle = not (file.users or file.fill.loads or self._files.native_opens(file))
            if is_idle and file.entry:
                self._filling.pause(file)
                self._copies.close(file)
                file.changed()

    def finish_soon(self, file: OpenFile) -> None:
        if not file.is_finishing:
            file.is_finishing = True
            self._spawn(self._finish, self._files.acquire(file.node))

    def close(self, file: OpenFile) -> None:
        """Forget a file that has no users. If it is too early for that, `tick` tries again."""
        if file.users or self._files.get(file.node) is not file:
            return
        self._lingering.pop(file, None)
        self._filling.cancel(file)
        self._reading.drop_spilled(file)
        entry = file.entry if file.entry and not file.entry.gone else None
        is_reusable = entry and not (entry.is_outdated or entry.is_unconfirmed)
        if file.state is State.WRITING or (entry and is_reusable and entry.being_written):
            return self.finish_soon(file)
        # No row can stand for a provisional copy, so it stays in memory until it expires.
        is_provisional = entry and is_reusable and entry.is_provisional
        may_linger = is_provisional and file.expires is not None and self._copies.key(file.node)
        if may_linger or file.no_passthrough_until > NEVER:
            self._lingering[file] = None  # so that its room can be taken meanwhile
        if file.fill.loads or file.no_passthrough_until > NEVER:
            return
        if may_linger:
            return None if self._files.native_opens(file) else file.close_reader()
        is_reusable = is_reusable and not is_provisional
        if file.is_loaded:
            file.changed()
        is_findable = (
            is_reusable and file.is_whole and not file.twins and self._copies.key(file.node)
        )
        if file.is_loaded and not is_findable and not self._files.native_opens(file):
            self._lifecycle.stop_native_opens(file)
        if self._files.native_opens(file):
            if file.keeps_reader or file.right_is_in_doubt:
                return
            if not is_findable and (file.is_loaded or file.reader):
                return
        elif file.state is State.FOLLOWING:
            self._lifecycle.apply(file.node, Event.CLOSED)
        if file.right_is_in_doubt:
            self._copies.drop(file)
        file.close_reader()
        del self._files.by_node[file.node.id]
        self._remembering.forget_file(file.node.id)
        self._idle.discard(file)
        self._files.due.pop(file, None)
        self._copies.close(file)
        for twin in file.twins:
            del self._files.by_node[twin.id]
            self._lifecycle.apply(twin, Event.LEFT_BEHIND)
            self._whereabouts.let_go(twin, NEVER)
        self._whereabouts.let_go(file.node, max(file.written_at, file.stamped_at))

    def _see_to(self, file: OpenFile, now: float, is_its_turn: bool) -> None:
        self._pages.tick(file)
        is_awaited = file.awaited_opens > 0 and now < file.awaited_until
        if NEVER < file.no_passthrough_until < now and not is_awaited:
            file.no_passthrough_until = NEVER
            file.changed()
        if file.users:
            self._idle.discard(file)
        if file.state is State.WRITING and now - file.written_at > _STAMP_AFTER_SECONDS:
            self.finish_soon(file)
        elif not file.users:
            if file not in self._lingering or now - file.left_at > USE_GAP_SECONDS:
                self.close(file)
        elif file.readers and now - file.opened_at > _RAMP_AFTER_SECONDS:
            # Each try of a file that found no room costs a search.
            if is_its_turn or not (file.entry and file.entry.was_refused):
                self._filling.encourage(file)

    def _leave(self, file: OpenFile) -> None:
        self._idle.add(file)
        file.left_at = trio.current_time()
        if file.opens < 2:
            self._filling.pause(file)
        is_partial = file.state is State.STABLE and file.attrs.size > CHUNK and not file.is_whole
        if not (is_partial and file.opens and file.reader and file.node.parent) or file.was_written:
            return self.close(file)
        if file.opens < 2:
            self._reading.drop_spilled(file)
        self._lingering.pop(file, None)
        self._lingering[file] = None
        if len(self._lingering) > _MAX_LINGERING:
            del self._lingering[oldest := next(iter(self._lingering))]
            self.close(oldest)
        if _was_read_through(file):
            if file.fill.loads:
                self._spawn(self._close_after_loads, file)
            else:
                self.close(file)

    async def _close_after_loads(self, file: OpenFile) -> None:
        for load in list(file.fill.loads.values()):
            await load.finished.wait()
        if _was_read_through(file):
            self.close(file)

    async def _finish(self, file: OpenFile) -> None:
        try:
            await self._writing.finish(file)
        finally:
            self._files.release(file)
            file.is_finishing = False


def _awaits_deadline(file: OpenFile, now: float) -> bool:
    is_young = now - max(file.opened_at, file.written_at) <= _RAMP_AFTER_SECONDS
    has_timer = max(file.watch_reads_until, file.no_passthrough_until) > NEVER
    return has_timer or file.state is State.WRITING or (is_young and file.readers > 0)


def _was_read_through(file: OpenFile) -> bool:
    """Whether its use is over, so that the next open is another epoch's, however soon it comes."""
    if not file.entry or file.opens > 1:
        return False
    absent = file.entry.count(ABSENT)
    return not absent or (file.entry.was_refused and file.fill.visits >= absent)
