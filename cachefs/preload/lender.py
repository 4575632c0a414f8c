"""The package, put together."""

import errno
import itertools
import os
import time
from typing import Any

import trio
from cachetools import LRUCache

from cachefs.config import Config
from cachefs.errors import CACHE_DISK_FAULTS, UserError, explain, tolerate
from cachefs.inodes.patterns import Patterns
from cachefs.journal import FdStore
from cachefs.logs import chore
from cachefs.model import Attrs, Spawn
from cachefs.native.table import (
    MISSES_USE_MOUNT,
    OPENS_BY_PATH,
    OPENS_HOLD_NAMES,
    TAKES_BYTES,
    Hint,
)
from cachefs.preload import table_file
from cachefs.preload.immutables import Immutables
from cachefs.preload.misses import Miss, Misses
from cachefs.preload.writers import Writers
from cachefs.system import ticks
from cachefs.vfs.vfs import Vfs

_HELD = "table 1"
# The library diverts nothing once the daemon has been silent for this long.
_DEADLINE_SECONDS = 5.0
_BUSY_POLL_SECONDS, _IDLE_POLL_SECONDS = 0.02, 0.05
_BUSY_SECONDS = 1.0
_UPKEEP_SECONDS = 0.1
_LOAD_WAIT_SECONDS = 0.1
_ROWS_A_PAGE = 512
_PATHS_SHOWN = 10


class Lender:
    """Owns the shared table's life, and hears what the libraries of the mount's jobs tell."""

    def __init__(self, config: Config, vfs: Vfs, fd_store: FdStore, spawn: Spawn) -> None:
        """It takes an earlier daemon's table at once, since the files that jobs hold must stay."""
        self._config, self._vfs, self._fd_store, self._spawn = config, vfs, fd_store, spawn
        self._cache, self._records = vfs.cache, vfs.cache.records
        self._table, self._key_of = vfs.cache.index.shared, vfs.inodes.paths.key_of
        roots = [bytes(config.mountpoint), *config.source_spellings]
        self._immutable = Patterns(config.immutable, roots)
        self._misses, self._immutables = Misses(vfs), Immutables(vfs, self._immutable)
        self._loaded, self._may_spool = trio.Event(), False
        self._is_closed = False
        self._read_past = LRUCache[bytes, float](_PATHS_SHOWN)
        self._outside = LRUCache[bytes, float](_PATHS_SHOWN)
        self._fd = fd_store.inherit(_HELD)
        if self._fd is not None:
            self._table.take_over(self._fd)
            self._begin(self._fd)

    async def lend(self, devices: tuple[int, int]) -> str:
        """The table's file, for a job that starts. `devices` are the source's and the mount's."""
        try:
            if self._fd is None:
                self._fd = self._create(devices)
                self._begin(self._fd)
            path = table_file.name(self._fd, self._table.tag)
        except OSError as error:
            raise UserError(f"no table in {table_file.FOLDER}: {explain(error)}") from None
        with trio.move_on_after(_LOAD_WAIT_SECONDS):
            await self._loaded.wait()
        self._table.doubt_checks()
        self._renew()
        return str(path)

    async def settle(self, seconds: float) -> None:
        """For a job that ends: wait that long at most for what it has read to be cached."""
        if self._table:
            self._take_hints()
            with trio.move_on_after(seconds):
                while not (self._misses.is_idle and self._immutables.is_idle):
                    await trio.sleep(_BUSY_POLL_SECONDS / 4)

    def close(self) -> None:
        self._is_closed = True
        if self._table:
            self._table.renew(0, 0, 0, 0)
            with tolerate(CACHE_DISK_FAULTS):
                table_file.path_of(self._table.tag).unlink()

    def counters(self) -> dict[str, Any]:
        """They span the mount's daemons."""
        counts = self._table.counts()
        reasons = {why: getattr(counts, why) for why in ("cold", "written", "changing", "other")}
        return {
            "preload_processes": counts.processes,
            "preload_opens": counts.lent_opens,
            "preload_open_bytes": counts.lent_bytes,
            "preload_check_seconds": round(counts.check_nanos / 1e9, 3),
            "preload_read_bytes": counts.own_read_bytes,
            "direct_opens": sum(reasons.values()),
            "direct_open_bytes": counts.direct_bytes,
            "direct_reasons": reasons,
        }

    def paths(self) -> dict[str, list[str]]:
        """Some that jobs have read past the cache, the latest first."""
        if self._table:
            self._take_hints()
        lists = {"direct_paths": self._read_past, "outside_paths": self._outside}
        return {
            name: [os.fsdecode(path) for path, _ in sorted(seen.items(), key=lambda it: -it[1])]
            for name, seen in lists.items()
        }

    def _create(self, devices: tuple[int, int]) -> int:
        config, source = self._config, self._vfs.source
        as_typed = config.source_as_typed if config.source_as_typed != config.source else None
        data = self._cache.store.path / "data"
        paths = source.path, bytes(as_typed or b""), bytes(config.mountpoint), bytes(data)
        fd = table_file.create()
        try:
            self._table.create(fd, devices, paths)
        except OSError:
            os.close(fd)
            raise
        self._fd_store.hold(_HELD, fd)
        return fd

    def _begin(self, fd: int) -> None:
        config = self._config
        self._may_spool = not config.peers and table_file.has_room_to_spare()
        self._records.loans.begin(self._key_of(b""), self._vfs.inodes.bypass, self._immutable)
        writers = Writers(self._table, config.source, config.mountpoint)
        self._spawn(self._listen, fd)
        for task in self._keep_offers_up, self._misses.run, self._immutables.run, writers.run:
            self._spawn(task)

    def _renew(self) -> None:
        config = self._config
        terms = OPENS_BY_PATH * bool(config.immutable)
        terms |= MISSES_USE_MOUNT * bool(config.peers or not self._loaded.is_set())
        terms |= TAKES_BYTES * (self._may_spool and self._misses.expects_room)
        terms |= OPENS_HOLD_NAMES * self._vfs.source.devices.opens_hold_names(0)
        seconds = 0 if self._cache.disk.hangs else _DEADLINE_SECONDS
        ahead = round(self._vfs.source.clocks.ahead(0))
        self._table.renew(seconds, config.delegation_seconds, terms, ahead)

    async def _listen(self, fd: int) -> None:
        heard, path = trio.current_time(), table_file.path_of(self._table.tag)
        while True:
            ticks.stir()  # a job may be at work without any request
            self._renew()
            if not (self._is_closed or os.access(path, os.F_OK)):
                with tolerate(CACHE_DISK_FAULTS | {errno.EEXIST}):  # the next job is told
                    table_file.name(fd, self._table.tag)
            if self._take_hints() or self._cache.space.evictor.awaited.orders:
                heard = trio.current_time()
            is_busy = trio.current_time() - heard < _BUSY_SECONDS
            await trio.sleep(_BUSY_POLL_SECONDS if is_busy else _IDLE_POLL_SECONDS)

    def _take_hints(self) -> bool:
        catalog, key_of, opened = self._cache.catalog, self._key_of, []
        for kind, path, fields, data in (hints := self._table.take_hints()):
            if kind == Hint.MOVED:
                old, new = path.split(b"\0")
                catalog.move(key_of(old), key_of(new), catalog.next_id)
            elif kind == Hint.DROPPED:
                catalog.note_name_lost(key_of(path))
            elif kind == Hint.IN_THE_WAY:
                self._vfs.files.closer.close_idle()
            elif kind == Hint.ASKED_OF_IMMUTABLE:
                self._immutables.note_open(path)
            elif kind == Hint.LEADS_OUTSIDE:
                self._outside[path] = time.monotonic()
            elif kind == Hint.READ_PAST:
                self._read_past[path] = time.monotonic()
                opened.append(path)
            else:
                self._misses.add(Miss(path, Attrs(*fields), data, kind == Hint.WANTED))
                opened.append(path)
        self._cache.space.evictor.awaited.note_opens(map(key_of, opened), catalog.clock())
        return bool(hints)

    async def _keep_offers_up(self) -> None:
        records, loans = self._records, self._records.loans
        with chore("filling the shared table"):
            await self._offer_under(self._key_of(b""))
        self._loaded.set()
        while True:
            await trio.sleep(_UPKEEP_SECONDS)
            with chore("keeping the shared table up"):
                if records.backlog or self._table.mirrored:
                    await records.call(self._end_mirrors)
                while loans.moved:
                    await self._offer_under(loans.moved.popleft())

    async def _offer_under(self, top: bytes) -> None:
        records, after = self._records, b""

        def offer_page() -> bytes:
            page = list(itertools.islice(records.ledger.under(top, after, "*"), _ROWS_A_PAGE))
            records.loans.note_saved(page)
            return page[-1].path if len(page) == _ROWS_A_PAGE else b""

        while after := await records.call(offer_page):
            pass

    def _end_mirrors(self) -> None:
        """Blocks. Once no reader is left, a write need not find room in the cache."""
        for file in list(self._table.mirrored):
            if not self._table.is_mirrored(file) or self._records.loans.recall(file):
                self._table.mirrored.discard(file)
