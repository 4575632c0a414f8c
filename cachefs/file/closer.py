"""What happens to a file once its users have left, and the chores for those in use."""

from typing import TYPE_CHECKING

import trio

from cachefs.cache.cache import Cache
from cachefs.cache.rounds import Rounds
from cachefs.file.letting_go import disconnect
from cachefs.file.lifecycle import Lifecycle
from cachefs.file.ports import FileLog
from cachefs.file.table import FileTable
from cachefs.inodes.states import Event, State
from cachefs.model import CHUNK, USE_GAP_SECONDS, Spawn

if TYPE_CHECKING:
    from cachefs.file.open_file import OpenFile

_MAX_LINGERING = 128
_FILES_A_TICK = 16
_IDLE_FILES_A_TICK = 2 * _MAX_LINGERING
_STAMP_AFTER_SECONDS = 0.25
_RAMP_AFTER_SECONDS = 1.0


class Closer:
    """Owns the files that have no users, and decides when each is forgotten."""

    def __init__(
        self, files: FileTable, lifecycle: Lifecycle, cache: Cache, log: FileLog, spawn: Spawn
    ) -> None:
        self._files, self._lifecycle, self._log, self._spawn = files, lifecycle, log, spawn
        self._catalog, self._index = cache.catalog, cache.index
        # The next open may be of the same run, as when a reader reopens a file for each record.
        self._lingering: dict[OpenFile, None] = {}
        # Some have handles of the fast path, whose close nothing reports.
        self._idle: set[OpenFile] = set()
        self._rounds, self._idle_rounds = Rounds(files.by_node), Rounds(self._idle)

    def knows(self, file: "OpenFile") -> bool:
        return self._files.get(file.node) is file

    def tick(self) -> None:
        """See to the files that have changed or await a deadline, and to a few others in turn."""
        files, now = self._files, trio.current_time()
        in_turn = {files.by_node[node]: None for node in self._rounds.take(_FILES_A_TICK)}
        idle = dict.fromkeys(self._idle_rounds.take(_IDLE_FILES_A_TICK))
        for file in files.due | idle | in_turn:
            if self.knows(file):
                self._see_to(file, now, file in in_turn)
            if not _awaits_deadline(file, now):
                files.note_seen_to(file)

    def note_idle(self, file: "OpenFile") -> None:
        if not self.knows(file):
            return
        self._idle.add(file)
        opens = file.handles.opens_to_read
        if opens < 2:
            file.fetcher.pause()
        is_partial = file.state is State.STABLE and file.attrs.size > CHUNK and not file.is_whole
        if file.writes.any or not (
            is_partial and opens and file.source.reader and file.node.parent
        ):
            return self.close(file)
        self._linger(file)
        if len(self._lingering) > _MAX_LINGERING:
            self._stop_lingering(oldest := next(iter(self._lingering)))
            self.close(oldest)
        if _use_is_over(file):
            if file.fetcher.loading:
                self._spawn(self._close_after_loads, file)
            else:
                self.close(file)
        elif opens < 2 and file.source.hinders_other_machines:
            self._spawn(disconnect, file)

    def close_idle(self) -> None:
        """Close now what only waits for another open, or for the next tick."""
        for file in list(self._idle):
            self.close(file)

    def close(self, file: "OpenFile") -> None:
        """Forget a file that has no users. If it is too early for that, `tick` tries again."""
        if file.users or not self.knows(file):
            return
        self._stop_lingering(file)
        file.fetcher.cancel()
        entry = file.copy.live
        entry = entry if entry and not (entry.is_outdated or entry.is_unconfirmed) else None
        if file.state is State.WRITING or (entry and entry.being_written):
            return file.writes.finish_soon()
        # No row can stand for a provisional copy, so it stays in memory until it expires.
        is_provisional = entry is not None and entry.is_provisional
        awaits_expiry = is_provisional and file.provisional.expires is not None and file.copy.key()
        if awaits_expiry or file.retries.are_due:
            self._linger(file)  # so that its room can be taken meanwhile
        if file.fetcher.loading or file.retries.are_due:
            return
        if awaits_expiry:
            return None if file.handles.native() else file.source.close_reader()
        if not self._is_needed_natively(file, entry is not None and not is_provisional):
            self._forget(file)

    def _is_needed_natively(self, file: "OpenFile", is_reusable: bool) -> bool:
        """Whether handles of the fast path depend on something that only we hold."""
        is_loaded = file.copy.is_loaded
        if is_loaded:
            file.changed()
        is_findable = is_reusable and file.is_whole and not file.aliases and file.copy.key()
        if is_loaded and not is_findable and not file.handles.native():
            self._index.recall(file.node.id)  # so that no open can slip in
        if not file.handles.native():
            if file.state is State.FOLLOWING:
                file.apply(Event.CLOSED)
            return False
        if file.source.keeps_reader or file.copy.right_is_in_doubt:
            return True
        return not is_findable and (is_loaded or file.source.reader is not None)

    def _forget(self, file: "OpenFile") -> None:
        if file.copy.right_is_in_doubt:
            file.copy.drop()
        file.source.close_reader()
        self._files.remove(file.node)
        self._files.note_seen_to(file)
        self._log.forget_file(file.node.id)
        self._idle.discard(file)
        file.copy.close()
        for alias in file.aliases:
            self._lifecycle.release_alias(alias)
        self._lifecycle.detach(file.node, max(file.writes.latest, file.check.stamped_at))

    def _linger(self, file: "OpenFile") -> None:
        self._lingering.pop(file, None)
        self._lingering[file] = None
        self._catalog.add_idler(file.copy)

    def _stop_lingering(self, file: "OpenFile") -> None:
        self._lingering.pop(file, None)
        self._catalog.remove_idler(file.copy)

    def _see_to(self, file: "OpenFile", now: float, is_its_turn: bool) -> None:
        file.pages.tick(now)
        file.retries.tick(now)
        if file.users:
            self._idle.discard(file)
        if file.state is State.WRITING and now - file.writes.latest > _STAMP_AFTER_SECONDS:
            file.writes.finish_soon()
        elif not file.users:
            if file not in self._lingering or now - file.left_at > USE_GAP_SECONDS:
                self.close(file)
        elif file.handles.readers and now - file.opened_at > _RAMP_AFTER_SECONDS:
            # Each try of a file that found no room costs a search.
            if is_its_turn or not (file.copy.entry and file.copy.entry.was_refused):
                file.fetcher.read_ahead()

    async def _close_after_loads(self, file: "OpenFile") -> None:
        await file.fetcher.until_loaded(file.fetcher.loading)
        if _use_is_over(file):
            self.close(file)


def _awaits_deadline(file: "OpenFile", now: float) -> bool:
    is_young = now - max(file.opened_at, file.writes.latest) <= _RAMP_AFTER_SECONDS
    has_timer = file.pages.are_watched or file.retries.are_due
    return has_timer or file.state is State.WRITING or (is_young and file.handles.readers > 0)


def _use_is_over(file: "OpenFile") -> bool:
    """Then the next open is another epoch's, however soon it comes."""
    return file.handles.opens_to_read <= 1 and file.fetcher.was_read_through
