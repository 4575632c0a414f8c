"""Gives back the room of pinned files that the source has lost. Eviction never would."""

import functools

import trio
from cachetools import LRUCache

from cachefs.cache.cache import Cache
from cachefs.cache.ledger import PINNED
from cachefs.inodes.inodes import Inodes
from cachefs.inodes.node import Directory
from cachefs.logs import chore
from cachefs.model import Attrs, join, relative_to
from cachefs.source.source import Source
from cachefs.system import ticks

_ROUND_SECONDS = 600.0
_PAUSE_SECONDS = 0.25
_MOST_SUSPECTS = 4096
_ROWS_A_CALL = 1024


class PinAudit:
    """Owns the list of folders that are due for a look."""

    def __init__(self, source: Source, cache: Cache, inodes: Inodes) -> None:
        self._source, self._records = source, cache.records
        self._table, self._paths = inodes.table, inodes.paths
        self._suspects: dict[bytes, bool] = {}  # folders, and whether to go below them
        self._audited: LRUCache[bytes, Attrs] = LRUCache(65536)

    def suspect(self, folder: Directory) -> None:
        """It was listed, or lacks a name."""
        if self._records.pins.paths and len(self._suspects) < _MOST_SUSPECTS:
            if (key := self._paths.key(folder)) and self._concerns_pins(key):
                self._suspects.setdefault(self._table.path(folder), False)

    async def run(self) -> None:
        next_round = trio.current_time() + _ROUND_SECONDS
        while True:
            await ticks.tick(_PAUSE_SECONDS)
            if trio.current_time() > next_round and self._records.pins.paths:
                next_round, self._suspects[b""] = trio.current_time() + _ROUND_SECONDS, True
            while self._suspects and not self._source.link.problem:
                with chore("a check of pinned files"):
                    await self._audit(*self._suspects.popitem())

    def _concerns_pins(self, key: bytes) -> bool:
        pins = self._records.pins
        return bool(pins.covering(key)) or any(relative_to(pin, key) for pin in pins.paths)

    async def _audit(self, path: bytes, goes_below: bool) -> None:
        key = self._paths.key_of(path)
        found, names = await self._source.names_if_changed(None, path, self._audited.get(path))
        if names is not None and not names and not path:
            return  # an empty source is more likely one that is not mounted
        if names is None and not goes_below:
            return
        after: bytes | None = b""
        while after is not None:
            step = functools.partial(self._drop_others, key, names, after)
            after, folders = await self._records.call(step)
            for name in folders if goes_below else ():
                if self._concerns_pins(self._paths.key_of(below := join(path, name))):
                    self._suspects[below] = True
        self._audited[path] = found

    def _drop_others(
        self, key: bytes, names: set[bytes] | None, after: bytes
    ) -> tuple[bytes | None, list[bytes]]:
        """Blocks. Returns where to go on, and the folders that it passed."""
        records, folders = self._records, list[bytes]()
        rows = records.ledger.under(key, after)
        for _ in range(_ROWS_A_CALL):
            if (row := next(rows, None)) is None:
                return None, folders
            name, is_folder, _ = (relative_to(row.path, key) or b"").partition(b"/")
            after = row.path
            if names is not None and name not in names:
                if row.priority == PINNED and row.id not in records.claimed:
                    records.discard(row)
            elif is_folder:
                folders.append(name)
                after = key.rstrip(b"/") + b"/" + name + b"/" + b"\xff" * 256
                rows = records.ledger.under(key, after)
        return after, folders
