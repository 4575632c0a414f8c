"""Cached bytes that a stream of our own writes has made uncertain.

A stat before and after a write tells it from a change made elsewhere, but a stream cannot afford
them. Its stamps then hide whatever another machine has written meanwhile. So from the first such
write the copy is provisional: it is served for one TTL, and is never saved or sent to a peer.
"""

from typing import TYPE_CHECKING

import trio

from cachefs.cache.cache import Cache
from cachefs.cache.entry import Entry
from cachefs.inodes.expiry import Expiry
from cachefs.inodes.states import FOLLOWS_SOURCE, Event, State
from cachefs.logs import chore
from cachefs.model import CHUNK, Spawn

if TYPE_CHECKING:
    from cachefs.file.open_file import OpenFile


class Provisional:
    """Owns when what we hold of one file stops being trusted, and the task that sees to it."""

    def __init__(self, file: "OpenFile", cache: Cache, expiry: Expiry, spawn: Spawn) -> None:
        self._file, self._catalog, self._index = file, cache.catalog, cache.index
        self._expiry, self._spawn = expiry, spawn
        self.expires: float | None = None
        self._is_watched = False

    @property
    def is_unobserved(self) -> bool:
        """Whether all that we hold will be dropped soon, and nobody reads it until then."""
        return self.expires is not None and not self._has_readers()

    def note_unwatched_write(self) -> None:
        if (end := self._expiry.provisional_end(self._file.node)) is None:
            return
        if entry := self._file.copy.live:
            self._catalog.mark_provisional(entry)
        elif not self._has_readers():
            return self._file.pages.mark_stale()  # its next open drops them
        if self.expires is None:
            self.expires = end
        if not self._is_watched:
            self._is_watched = True
            self._spawn(self._watch)

    def note_refusal(self) -> None:
        """A close or a sync has failed, so the source may lack writes that it seemed to take."""
        file = self._file
        if not file.writes.any:
            return
        if file.handles.are_passed_through() or (file.cached and file.copy.may_be_mapped):
            return self.note_unwatched_write()
        file.copy.drop()
        file.offer(Event.DISTRUSTED)

    def _has_readers(self) -> bool:
        return bool(self._file.handles.readers or self._file.handles.native())

    async def _watch(self) -> None:
        while self.expires is not None:
            await trio.sleep_until(self.expires)
            if self._file.is_closed:
                break
            with self._file.holding(), chore("a check of written bytes"):
                try:
                    await self._expire()
                finally:
                    if self.expires is not None and self.expires <= trio.current_time():
                        self.expires = None
        self._is_watched = False

    async def _expire(self) -> None:
        file = self._file
        if self._has_readers():
            await file.source.connect()  # if it cannot be read any more, they keep the copy
        async with file.lock.exclusive():
            await file.check.wait()
            self.expires = None
            if file.state not in (State.STABLE, State.WRITING, *FOLLOWS_SOURCE):
                return
            is_mapped = self._index.passthrough and await file.copy.is_mapped()
            self._index.recall(file.node.id)  # so that no open can slip in
            if not (is_mapped or file.handles.are_passed_through()):
                file.copy.drop()
            file.comparer.forget_witnesses()
            file.apply(Event.DISTRUSTED)
        if entry := file.cached:
            await self._repair(entry)

    async def _repair(self, entry: Entry) -> None:
        """The kernel reads this cache file by itself, so it is put right in place."""
        file, index = self._file, 0
        while True:
            await trio.lowlevel.checkpoint()  # the writer's turn
            async with file.lock.exclusive():
                await file.check.wait()
                if entry is not file.cached or file.state not in (State.STABLE, State.WRITING):
                    return
                if index >= len(entry.states):
                    break
                if await file.comparer.matching_chunk(entry, index) is None:
                    await file.updater.refetch(index * CHUNK, index * CHUNK + entry.length(index))
                    file.copy.note_new_bytes()
                    file.apply(Event.DISTRUSTED)
            index += 1
        if self.expires is None:
            entry.end_provisional()
