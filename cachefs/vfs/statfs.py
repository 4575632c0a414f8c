"""The source's free space, without waiting for the source."""

import os

import trio

from cachefs.errors import SOURCE_FAULTS, tolerate
from cachefs.model import NEVER, Spawn
from cachefs.source.source import Source

_FRESH_SECONDS = 1.0
# Some libraries call statfs at each open, so it waits no longer than this.
_PATIENCE_SECONDS = 0.05


class Statfs:
    """Owns the source's latest answer."""

    def __init__(self, source: Source, spawn: Spawn) -> None:
        self._source, self._spawn = source, spawn
        self._latest, self._asked, self._arrived = source.first_statvfs, NEVER, trio.Event()

    async def get(self) -> os.statvfs_result:
        if (age := trio.current_time() - self._asked) > _FRESH_SECONDS:
            self._asked, self._arrived = float("inf"), trio.Event()
            self._spawn(self._refresh)
            if age > 10 * _FRESH_SECONDS:
                with trio.move_on_after(_PATIENCE_SECONDS):
                    await self._arrived.wait()
        return self._latest

    async def _refresh(self) -> None:
        with tolerate(SOURCE_FAULTS):
            self._latest = await self._source.statvfs(None)
        self._asked = trio.current_time()
        self._arrived.set()
