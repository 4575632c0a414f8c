"""Changes to one file in use. Each goes to the source, and then to the cache file."""

import contextlib
import fcntl
import os
import time
from collections.abc import Callable
from typing import TypeVar

import trio

from cachefs import logs
from cachefs.cache import eviction
from cachefs.cache.content import MAX_CACHED_SIZE, Content
from cachefs.cache.entry import ABSENT, BLOCK, HOLE, READY, RESERVED, WRITTEN, Entry
from cachefs.cache.eviction import Claim
from cachefs.errors import SourceChanged
from cachefs.model import CHUNK, Attrs, Who, chunk_count
from cachefs.storage.source_file import SourceFile

T = TypeVar("T")

# A stat before and after each write tells our changes from those made elsewhere. On a network
# that doubles the trips, so a stream of writes gets as many stats as fit in this share of its
# time, after a first allowance.
_STAT_SHARE = 0.03
_STAT_ALLOWANCE_SECONDS = 0.01
# After this long, the client's attribute cache is not trusted to show a change.
_SYNC_AFTER_SECONDS = 1.0
_LARGE_WRITE = 128 << 10


class Writing:
    def __init__(self, content: Content, is_passed_through: Callable[[], bool]) -> None:
        self._content, self._context = content, content.context
        self._is_passed_through = is_passed_through
        self._allowance = _STAT_ALLOWANCE_SECONDS
        self._trip_seconds = 0.0
        self._last: tuple[SourceFile, Who] | None = None

    async def write(self, file: SourceFile, who: Who, offset: int, data: bytes) -> int:
        content = self._content
        async with content.gate.change():
            await self._prepare(file, who)
            # The kernel names an offset even for an append; the source picks its own.
            at_end = offset == content.attrs.size or content.live or content.stale
            append = bool(file.flags & os.O_APPEND) and at_end

            def write(fd: int) -> int:
                if file.flags & os.O_APPEND:
                    flags = fcntl.fcntl(fd, fcntl.F_GETFL) & ~os.O_APPEND
                    with contextlib.suppress(PermissionError):  # the file is append-only
                        fcntl.fcntl(fd, fcntl.F_SETFL, flags | os.O_APPEND * append)
                count = os.pwrite(fd, data, offset)
                if count >= _LARGE_WRITE:
                    # The mount and the cache file hold these pages too.
                    os.posix_fadvise(fd, offset, count, os.POSIX_FADV_DONTNEED)
                return count

            if offset >= content.attrs.size and not self._is_passed_through():
                count, after = await self._extend(file, who, write, offset, data)
            else:
                count, after = await self._apply(file, who, write)
                await self._mirror(max(content.attrs.size, offset + count), offset, data[:count])
            self._context.source.bytes_written += count
            size = max(content.attrs.size, offset + count)
            self._finish(size, after)
            return count

    async def truncate(self, file: SourceFile, who: Who, size: int) -> None:
        async with self._content.gate.change():
            await self._prepare(file, who)
            self._allowance = _STAT_ALLOWANCE_SECONDS
            _, after = await self._apply(file, who, lambda fd: os.ftruncate(fd, size))
            await self._mirror(size)
            self._finish(size, after)

    async def stamp(self) -> None:
        """Learn the stamps that our writes left. Until then the entry cannot be saved."""
        content = self._content
        if content.unstamped:
            async with content.gate.change():
                await self.stamp_locked()

    async def stamp_locked(self) -> None:
        content = self._content
        if content.unstamped and self._last:
            file, who = self._last
            try:
                after = await self._context.source.ask(who, lambda: file.stat(True), content.key())
            except OSError:
                content.mark_stale()
                after = None
            self._finish(content.attrs.size, after)

    def restamp(self, before: Attrs | None, after: Attrs) -> None:
        """Follow a change of ours that left the bytes alone. The caller holds the gate."""
        content = self._content
        if before:
            self._compare(before)
        if content.stale:
            # The size and mtime are another version's.
            after = after._replace(size=content.attrs.size, mtime=content.attrs.mtime)
        content.unstamped = False
        content.changed_at = trio.current_time()
        self._finish(content.attrs.size, after)

    async def finish(self) -> None:
        """Hash what was written, once the last writer has left, so that it can be saved."""
        content, entry = self._content, self._content.entry
        while entry and not entry.gone and not entry.condemned and entry.count(WRITTEN):
            async with content.gate.fetch():
                if (index := entry.states.find(WRITTEN)) < 0:
                    break
                try:
                    digest = await self._context.hash_chunk(entry, index)
                except OSError as error:
                    content.drop_entry(entry, error)
                    return
                entry.set(index, READY, digest)
        if entry and not content.unstamped and not content.gate.changing:
            entry.being_written = False

    async def _prepare(self, file: SourceFile, who: Who) -> None:
        content = self._content
        idle = trio.current_time() - content.changed_at
        self._allowance = min(_STAT_ALLOWANCE_SECONDS, self._allowance + _STAT_SHARE * min(idle, 1))
        if idle > _SYNC_AFTER_SECONDS and not content.unstamped:
            # This also waits for a source that is away, and renews a descriptor that died with it.
            self._compare(
                await self._context.source.ask(who, lambda: file.stat(True), content.key())
            )
        if content.entry and not content.entry.gone:
            self._context.catalog.unsave(content.entry)

    async def _apply(
        self, file: SourceFile, who: Who, change: Callable[[int], T]
    ) -> tuple[T, Attrs | None]:
        """Returns the change's result, and the attributes after it if there was time to ask."""
        content = self._content
        watched = not content.live and not content.stale
        check_before = watched and not content.unstamped
        check_after = watched and self._allowance > 0
        before: list[Attrs] = []

        def call() -> tuple[T, Attrs | None]:
            started = time.monotonic()
            if check_before:
                before.append(file.stat(sync=False))
            spent = time.monotonic() - started
            with file.borrowed() as fd:
                result = change(fd)
            started, after = time.monotonic(), None
            if check_after:
                with contextlib.suppress(OSError):
                    after = file.stat(sync=False)
            self._allowance -= spent + time.monotonic() - started
            return result, after

        self._forget_last()
        self._last = file.share(), who
        try:
            outcome = await self._context.source.change(who, call)
        except OSError:
            await self._recover(file, who)
            raise
        finally:
            content.changes += 1
            content.changed_at = trio.current_time()
        if before:
            self._compare(before[0])
        return outcome

    async def _extend(
        self, file: SourceFile, who: Who, write: Callable[[int], int], offset: int, data: bytes
    ) -> tuple[int, Attrs | None]:
        """Nobody sees bytes past the end, so the cache takes them while the source does."""
        content, failure = self._content, None
        started = trio.current_time()
        head_start = trio.move_on_after(self._trip_seconds / 4)

        async def mirror() -> None:
            # Until the bytes are on the wire, the source's write needs the processor more.
            with head_start:
                await trio.sleep_forever()
            await self._mirror(offset + len(data), offset, data)

        async with trio.open_nursery() as nursery:
            nursery.start_soon(mirror)
            try:
                count, after = await self._apply(file, who, write)
            except OSError as error:
                failure = error
            self._trip_seconds = trio.current_time() - started
            head_start.cancel()
        content.diverged = content.stale
        if content.entry and (failure or content.stale or count < len(data)):
            content.drop_entry(content.entry)
        if failure:
            raise failure
        return count, after

    async def _recover(self, file: SourceFile, who: Who) -> None:
        """A failed change may have been applied in part, so no cached byte can be trusted."""
        content = self._content
        if content.entry:
            content.drop_entry(content.entry)
        content.unstamped = not content.live
        with trio.move_on_after(_SYNC_AFTER_SECONDS) as scope, contextlib.suppress(OSError):
            scope.shield = True
            after = await self._context.source.ask(who, lambda: file.stat(True), content.key())
            if not content.stale:
                self._finish(after.size, after)

    def _forget_last(self) -> None:
        if self._last:
            self._last[0].close()
            self._last = None

    def _compare(self, found: Attrs) -> None:
        content = self._content
        try:
            if not content.live:
                content.check(found)
        except SourceChanged:
            content.mark_stale()

    def _finish(self, size: int, after: Attrs | None) -> None:
        content = self._content
        if after and after.size != size and not content.live:
            content.mark_stale()
            after = None
        content.unstamped = after is None and not content.live and not content.stale
        if after is None:
            now = time.time_ns()
            blocks = max(content.attrs.blocks, -(-size // 512))
            after = content.attrs._replace(size=size, mtime=now, ctime=now, blocks=blocks)
        if not content.unstamped:
            self._forget_last()
        content.attrs = after._replace(dev=content.attrs.dev, ino=content.attrs.ino)
        if (entry := content.entry) and entry.attrs.size != content.attrs.size:
            content.drop_entry(entry)
        elif entry:
            entry.attrs, entry.unsaved = content.attrs, True
        content.publish()

    async def _mirror(self, size: int, offset: int = 0, data: bytes = b"") -> None:
        """Make the cache file follow. What it cannot take is marked as not there."""
        content, space = self._content, self._context.space
        if content.stale or size > MAX_CACHED_SIZE:
            content.diverged = content.stale
            if content.entry:
                content.drop_entry(content.entry)
            return
        if not (entry := content.current_entry(written=not content.attrs.size)):
            return
        self._context.catalog.unsave(entry)
        if not size:
            entry.standing = (
                eviction.WRITTEN if entry.standing <= eviction.PROVEN else entry.standing
            )
        only_written = entry.standing < eviction.NEW and not self._is_passed_through()
        claim = Claim.MODEST if only_written else Claim.OPEN
        old_size = entry.attrs.size
        if not space.materialize(entry):
            entry.resize(size)
            entry.replace(0, len(entry.states), HOLE, ABSENT)
            return
        # Nobody may read the new size from the cache file before it has it.
        content.attrs = content.attrs._replace(size=min(size, old_size))
        content.publish()
        entry.resize(size)
        pieces, complete = self._plan(entry, old_size, offset, len(data), claim)
        if not complete and self._is_passed_through():
            # Its readers cannot be told of a gap, so they keep the file as it was before.
            logs.fault(entry.path, "no room for a write: passed-through readers keep the old bytes")
            content.drop_entry(entry)
            return
        store, view = self._context.catalog.store, memoryview(data)

        def mirror() -> None:
            for start, end in pieces:
                store.write(entry.id, start, view[start - offset : end - offset])
            if size != old_size and not (pieces and pieces[-1][1] == size):
                store.resize(entry.id, size)

        try:
            with trio.CancelScope(shield=True):
                await self._context.on_disk(mirror)
        except OSError as error:
            content.store_failed(entry, error)
            content.drop_entry(entry)
            return
        for start, _ in pieces:
            entry.set(start // CHUNK, WRITTEN)

    def _plan(
        self, entry: Entry, old_size: int, offset: int, length: int, claim: Claim
    ) -> tuple[list[tuple[int, int]], bool]:
        """Get room for a change. Returns the ranges to write, and whether those are all."""
        catalog, space = self._context.catalog, self._context.space
        # A last chunk that grew is charged in full, though its new part is only a hole.
        growth = max(0, entry.footprint() - entry.charge)
        fits = space.make_room(entry, growth, claim)
        if not fits and growth:
            index = old_size // CHUNK
            entry.slack += -(-(old_size % CHUNK) // BLOCK) * BLOCK
            entry.set(index, ABSENT)
        catalog.recharge(entry)
        pieces, complete = [], fits or not growth
        for index in range(offset // CHUNK, chunk_count(offset + length) if length else 0):
            first = index * CHUNK
            start, end = max(offset, first), min(offset + length, first + CHUNK)
            state, needed = entry.states[index], entry.room_needed(index)
            replaces_all = start == first and end == first + entry.length(index)
            if (state >= READY or replaces_all) and space.make_room(entry, needed, claim):
                pieces.append((start, end))
                if needed or state < READY:
                    entry.set(index, RESERVED)
            else:
                entry.set(index, ABSENT if needed else RESERVED)
                complete = False
            catalog.recharge(entry)
        return pieces, complete
