"""Our own changes to a file move its stamps. This tells them from changes made elsewhere."""

import contextlib
import time
from collections.abc import AsyncIterator, Awaitable, Callable
from typing import TYPE_CHECKING

import trio

from cachefs.cache.entry import READY, WRITTEN, Entry
from cachefs.inodes.paths import PathResolver
from cachefs.inodes.states import FOLLOWS_SOURCE, RETIRED, Event, State
from cachefs.logs import chore
from cachefs.model import CHUNK, NEVER, Attrs, Spawn
from cachefs.native import engine, runs
from cachefs.native.writes import WriteDelegation
from cachefs.source.source_file import SourceFile

if TYPE_CHECKING:
    from cachefs.file.open_file import OpenFile

Restamp = Callable[[Attrs, Attrs], Awaitable[None]]

_HASHED_AT_ONCE = 4  # chunks


class OwnWrites:
    """Owns when we last wrote to a file, and what is left to learn of that: stamps and hashes."""

    def __init__(self, file: "OpenFile", paths: PathResolver, spawn: Spawn) -> None:
        self._file, self._paths, self._spawn = file, paths, spawn
        self.latest = NEVER
        self.last_writer: SourceFile | None = None  # while it is WRITING
        # Meanwhile the file's attributes and entry lack the writes that the engine makes.
        self.delegation: WriteDelegation | None = None
        self._is_finishing = False

    @property
    def any(self) -> bool:
        return self.latest > NEVER

    @property
    def appends(self) -> bool:
        """Whether the engine may be making a write that cannot be repeated."""
        return self.delegation is not None and self.delegation.appends

    @property
    def needs_the_server(self) -> bool:
        """For its stamps. The client's may be old, which is harmless with no copy at stake."""
        file = self._file
        if file.handles.readers or file.handles.native():
            return True
        entry = file.copy.live
        return entry is not None and not (entry.is_provisional and file.handles.writers)

    def note_now(self) -> None:
        self.latest = trio.current_time()

    def note_change(self) -> None:
        """The source has just taken one."""
        self.note_now()
        self._file.copy.note_new_bytes()
        self._file.comparer.forget_witnesses()
        self._file.note_written()

    def begin_delegation(self, writer: SourceFile, delegation: WriteDelegation) -> None:
        self.delegation = delegation
        self.wrote(writer, self._file.attrs.size)

    def end_delegation(self) -> None:
        self.delegation = None
        if self._file.cached:
            self._file.changed()

    async def recall(self) -> None:
        """Until its attributes and its copy show each write that has been answered."""
        if self.delegation:
            await self._file.lock.await_change()

    def wrote(self, writer: SourceFile, size: int) -> None:
        """We do not know its new stamps yet."""
        file, now = self._file, time.time_ns()
        blocks = max(file.attrs.blocks, -(-size // 512))
        if self.last_writer is not writer:
            self._forget_writer()
            self.last_writer = writer.share()
        file.apply(Event.WROTE, file.attrs._replace(size=size, mtime=now, ctime=now, blocks=blocks))
        if file.state in FOLLOWS_SOURCE or file.state in RETIRED:
            self._forget_writer()

    def stamped(self, found: Attrs) -> None:
        self._file.check.note_stamped(trio.current_time())
        self._file.apply(Event.STAMPED, found)
        self._forget_writer()

    async def conclude(self, writer: SourceFile, size: int, after: Attrs | None) -> None:
        """The file should have this size now. `after` is from a stat that followed the change."""
        file, is_sure = self._file, after is not None and after.size == size
        if not (is_sure and file.state in (State.STABLE, State.WRITING)):
            self.wrote(writer, size)
        if after and is_sure and file.state not in RETIRED:
            self.stamped(after)
        elif after and file.state is State.WRITING:
            await self.doubt(writer, after)

    async def doubt(self, writer: SourceFile, found: Attrs | None) -> None:
        """Another machine has changed the size between our writes."""
        file = self._file
        with contextlib.closing(writer.share()):
            if file.state is State.WRITING:
                self.stamped(file.attrs)
            with chore("a stat after writes"):
                return await file.check.notice(found or await writer.stat(True))
            file.offer(Event.REWRITTEN)

    async def until_visible(self) -> None:
        """A change of ours must show at once, also if it has come upon a rewrite."""
        await self._paths.until_names_are_taken(self._file.node)

    @contextlib.asynccontextmanager
    async def restamping(self) -> AsyncIterator[Restamp]:
        """For a change that leaves its bytes alone. Yields a function for the stamps around it."""
        await self._file.copy.load()
        async with self._file.lock.exclusive():
            await self._stamp()
            await self._file.check.wait()
            yield self._restamp
        await self.until_visible()

    async def stamp(self) -> None:
        """Learn the stamps that our writes left. Until then the entry cannot be saved."""
        if self._file.state is State.WRITING:
            async with self._file.lock.exclusive():
                await self._stamp()

    async def finish(self) -> None:
        """After writes: learn their stamps and, once no writer is left, their hashes."""
        file = self._file
        await self.stamp()
        if not (entry := file.copy.entry) or file.handles.writers:
            return
        while entry.count(WRITTEN) and not (entry.gone or entry.is_outdated):
            async with file.lock.shared():
                await file.check.wait()
                if (index := entry.states.find(WRITTEN)) < 0:
                    break
                try:
                    await self._hash_some(entry, index)
                except OSError as error:
                    if entry is file.copy.entry:
                        file.copy.drop(error)
                    return
        if file.state is State.STABLE and not file.lock.is_exclusive:
            entry.end_writing()

    def finish_soon(self) -> None:
        """At a pause in its writes, and after its last writer."""
        file = self._file
        if self.delegation:
            return self.delegation.recall()
        if file.handles.writers and file.provisional.is_unobserved:
            return  # a stat would only make the client send the writes that it is gathering
        if not self._is_finishing and (file.state is State.WRITING or file.copy.entry):
            self._is_finishing = True
            self._spawn(self._finish, self._file.hold())

    async def _finish(self, file: "OpenFile") -> None:
        try:
            await self.finish()
        finally:
            file.release()
            self._is_finishing = False

    async def _hash_some(self, entry: Entry, first: int) -> None:
        file, states = self._file, entry.states[first : first + _HASHED_AT_ONCE]
        count, size = len(states) - len(states.lstrip(bytes([WRITTEN]))), entry.attrs.size
        block = runs.new_block(min(count * CHUNK, size - first * CHUNK))
        hashes = await engine.outcome(runs.reread_block(block, entry.id, first * CHUNK))
        if not file.check.is_running and size == entry.attrs.size:
            with file.changing():
                for index, digest in enumerate(hashes, first):
                    if entry.states[index] == WRITTEN:
                        entry.set(index, READY, digest)

    async def _stamp(self) -> None:
        file = self._file
        if file.state is not State.WRITING or not (writer := self.last_writer):
            return
        found = None
        with chore("a stat after writes"):
            found = await writer.stat(self.needs_the_server)
        if found is None:
            self._forget_writer()
            file.offer(Event.REWRITTEN)
        elif found.size == file.attrs.size:
            self.stamped(found)
        else:
            await self.doubt(writer, found)

    async def _restamp(self, before: Attrs, after: Attrs) -> None:
        file = self._file
        await file.check.wait()
        file.check.note_stamped(trio.current_time())
        known = file.attrs
        is_ours_alone = before.stamps == known.stamps and after.size == known.size
        if not is_ours_alone and file.state not in RETIRED:
            if before.mtime == known.mtime != after.mtime:  # or it would look like a rewrite
                file.offer(Event.STAMPED, known._replace(mtime=after.mtime))
            await file.check.notice_by_own_call(after)
        if not is_ours_alone or file.state in RETIRED:
            # The stamps go with the bytes that we hold. The rest is the file's own.
            known = file.attrs
            after = after._replace(size=known.size, mtime=known.mtime, ctime=known.ctime)
        file.offer(Event.STAMPED, after)

    def _forget_writer(self) -> None:
        if self.last_writer:
            self.last_writer.close()
            self.last_writer = None
