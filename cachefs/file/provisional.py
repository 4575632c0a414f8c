"""Cached bytes that a stream of our own writes has made uncertain.

A stat before and after a write tells it from a change made elsewhere, but a stream cannot afford
them. Its stamps then hide whatever another machine has written meanwhile. So from the first such
write the copy is provisional: it is served for one TTL, and the ledger and the peers never get it.
"""

import trio

from cachefs.cache.catalog import Catalog
from cachefs.cache.entry import Entry
from cachefs.file.access import Access
from cachefs.file.comparing import Comparing
from cachefs.file.copies import Copies
from cachefs.file.lifecycle import Lifecycle
from cachefs.file.mirror import Mirror
from cachefs.file.open_file import OpenFile, OpenFiles
from cachefs.file.state import FOLLOWS_SOURCE, Event, State
from cachefs.logs import chore
from cachefs.model import CHUNK, Spawn

_SHORTEST_SECONDS = 0.1
# Nothing expires under `--ttl inf` or --immutable.
_FOREVER_SECONDS = 1e8


class Provisional:
    def __init__(
        self,
        files: OpenFiles,
        lifecycle: Lifecycle,
        copies: Copies,
        access: Access,
        comparing: Comparing,
        mirror: Mirror,
        catalog: Catalog,
        ttl: float,
        spawn: Spawn,
    ) -> None:
        self._files, self._lifecycle, self._copies, self._access = files, lifecycle, copies, access
        self._comparing, self._mirror, self._catalog = comparing, mirror, catalog
        self._ttl, self._spawn = ttl, spawn
        self._watched: set[OpenFile] = set()

    def note_unwatched_write(self, file: OpenFile) -> None:
        if max(self._ttl, self._lifecycle.grant_seconds(file.node)) >= _FOREVER_SECONDS:
            return
        if file.entry and not file.entry.gone:
            self._catalog.mark_provisional(file.entry)
        if file.expires is None:
            file.expires = trio.current_time() + max(self._ttl, _SHORTEST_SECONDS)
        if file not in self._watched:
            self._watched.add(file)
            self._spawn(self._watch, file)

    async def _watch(self, file: OpenFile) -> None:
        while file.expires is not None:
            await trio.sleep_until(file.expires)
            if self._files.get(file.node) is not file:
                break
            with self._files.holding(file.node), chore("a check of written bytes"):
                try:
                    await self._expire(file)
                finally:
                    if file.expires is not None and file.expires <= trio.current_time():
                        file.expires = None
        self._watched.remove(file)

    async def _expire(self, file: OpenFile) -> None:
        if file.readers or self._files.native_opens(file):
            await self._access.connect(file)  # if it cannot be read any more, they keep the copy
        async with file.gate.change():
            await file.await_check()
            file.expires = None
            if file.state not in (State.STABLE, State.WRITING, *FOLLOWS_SOURCE):
                return
            is_mapped = self._files.may_pass_through and await self._comparing.is_mapped(file)
            self._lifecycle.stop_native_opens(file)
            if not (is_mapped or self._files.is_passed_through(file)):
                self._copies.drop(file)
            file.witnesses.clear()
            self._lifecycle.apply(file.node, Event.DISTRUSTED)
        if entry := file.cached:
            await self._repair(file, entry)

    async def _repair(self, file: OpenFile, entry: Entry) -> None:
        """The kernel reads this cache file by itself, so it is put right in place."""
        index = 0
        while True:
            await trio.lowlevel.checkpoint()  # the writer's turn
            async with file.gate.change():
                await file.await_check()
                await file.await_backlog()
                if entry is not file.cached or file.state not in (State.STABLE, State.WRITING):
                    return
                if index >= len(entry.states):
                    break
                if await self._comparing.matching_chunk(file, entry, index) is None:
                    start = index * CHUNK
                    await self._mirror.fetch(file, start, start + entry.length(index))
                    file.epoch += 1
                    self._lifecycle.apply(file.node, Event.DISTRUSTED)
            index += 1
        entry.is_provisional = file.expires is not None
