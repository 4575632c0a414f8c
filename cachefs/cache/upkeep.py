"""Keeps the ledger, the cache folder and the disk in step, whatever happens to them."""

import contextlib
import functools
import itertools
from collections.abc import Callable

import trio

from cachefs import logs
from cachefs.cache.catalog import Catalog
from cachefs.cache.disk import DiskHung
from cachefs.cache.placement import Room
from cachefs.cache.records import Records
from cachefs.cache.sharing import Demand
from cachefs.cache.space import Space
from cachefs.cache.sweep import Sweep
from cachefs.cache.uses import UseCollector
from cachefs.errors import CACHE_DISK_FAULTS, UserError, tolerate
from cachefs.native import engine
from cachefs.system import ticks

TICK_SECONDS = 0.5
_SLICE_SECONDS = 0.02
_SHARDS_A_TICK = 4
_FILES_A_TICK = 512
_PROBE_TICKS = 10
_HISTORY_TICKS = 60
# The files remembered after eviction, for each file cached.
_HISTORY_FACTOR = 4
_HISTORY_MINIMUM = 256
_PROBE_BYTES = 1 << 16
_BACK_UP_TICKS = 600
_CLOSING_SECONDS = 3.0


class Upkeep:
    """Owns the cache's periodic work: measuring, shrinking, sweeping and repairing."""

    def __init__(self, catalog: Catalog, records: Records, space: Space, sweep: Sweep) -> None:
        self._catalog, self._records, self._space = catalog, records, space
        self._store, self._ledger = records.store, records.ledger
        self._sweep, self._spread = sweep, space.spread
        self._notes: list[tuple[bytes, str]] = []  # for the log, which is the loop's
        self._rows_are_lost = self._has_had_work = False
        self._uses = UseCollector(records)
        self._running, self._turn = trio.CancelScope(), trio.Lock()

    def start(self) -> None:
        """Clear up where a crashed run was storing, before anything else is stored. Blocks."""
        self._records.run_now(lambda: self._sweep.go_on(2))
        self._records.run_now(functools.partial(self._shrink, 0.5))

    async def run(self) -> None:
        with self._running:
            async with self._turn, trio.open_nursery() as nursery:
                if self._spread:
                    nursery.start_soon(self._spread.watch)
                await self._run()

    async def _run(self) -> None:
        with tolerate(CACHE_DISK_FAULTS):  # the first tick reports it
            await self._meet_demands()
        for tick in itertools.count():
            await ticks.tick(TICK_SECONDS)
            try:
                await self._tick(tick)
            except OSError as error:
                self._catalog.report(error)
            except UserError as error:
                self._catalog.note_failure(str(error))
            self._take_findings()
            self._catalog.trouble.note(self._space.problem)
            if self._has_had_work or self._catalog.problem or self._records.unlisted:
                self._has_had_work = False
                ticks.stir()

    async def close(self) -> None:
        def close() -> None:
            self._uses.collect(_CLOSING_SECONDS)
            for file in self._records.unlisted:
                with tolerate(CACHE_DISK_FAULTS):
                    self._store.unlink(file)
            self._space.sharing.close()
            self._ledger.close()
            self._store.close()

        self._running.cancel()
        await self._turn.acquire()  # a tick's calls on the disk go on, cancelled or not
        for entry in list(self._catalog.active.values()):
            self._catalog.close(entry)
        self._catalog.note_closing()
        engine.keep_off_disk(True)  # a queued store must not use the folder's closed descriptor
        with contextlib.suppress(DiskHung):
            await self._records.call(close)

    async def _tick(self, tick: int) -> None:
        catalog, records = self._catalog, self._records
        await self._space.measure()
        catalog.save_active(_FILES_A_TICK)
        was_failing = catalog.failure is not None
        await records.call(functools.partial(self._keep_up, tick, was_failing))
        if was_failing:
            catalog.note_failure(None)
        await self._meet_demands()
        await self._evict_while(self._space.quota.is_over, self._space.evictor.shrink)
        for room in self._spread.placement.short_rooms() if self._spread else ():
            await self._restore_min_free(room)
        if await self._uses.take_turn(TICK_SECONDS):
            self._has_had_work = True
        if tick % _PROBE_TICKS == 0:
            with contextlib.suppress(FileNotFoundError):
                await records.disk.run(self._store.probe)

    async def _restore_min_free(self, room: Room) -> None:
        assert self._spread
        goal, among = self._records.freed - room.left, self._spread.neighbours(room)
        shrink = functools.partial(self._space.evictor.shrink_among, among)
        await self._evict_while(lambda: self._records.freed < goal, shrink)

    async def _meet_demands(self) -> None:
        for demand in await self._space.sharing.keep_up():
            await self._meet(demand)

    async def _meet(self, demand: Demand) -> None:
        space, before = self._space, self._space.quota.used
        evict = functools.partial(space.evictor.make_way, outranked_before=demand.outranked_before)
        await self._evict_while(lambda: space.quota.used > demand.keep, evict)
        if space.quota.used < before:
            self._has_had_work = True
            await space.sharing.keep_up()

    async def _evict_while(
        self, is_over: Callable[[], bool], evict: Callable[[float, Callable[[], bool]], bool]
    ) -> None:
        """A slice at a time, so that readers get the lock in between."""
        while is_over():
            self._catalog.close_idle_entries()
            if not await self._records.call(lambda: evict(_SLICE_SECONDS, is_over)):
                break
            await trio.sleep(0.001)

    def _take_findings(self) -> None:
        catalog = self._catalog
        while self._notes:
            logs.fault(*self._notes.pop(0))
        for file in self._sweep.take_vanished():
            if entry := catalog.active.get(file):
                catalog.remove(entry)
            else:  # it was closed meanwhile, which has given it a row
                catalog.discard_file(file)
        if self._rows_are_lost:
            self._rows_are_lost = False
            for entry in catalog.active.values():
                entry.lose_row()
        if error := self._records.take_error():
            catalog.report(error)

    # All that follows blocks, and needs the lock of `Records`.

    def _keep_up(self, tick: int, is_failing: bool) -> None:
        ledger, pins = self._ledger, self._records.pins
        self._records.delete_unlisted(_FILES_A_TICK)
        if not self._store.is_intact():
            note = "the cache folder was deleted; made it anew"
            self._notes.append((bytes(self._store.cache_dir), note))
            self._store.repair()
            self._sweep.start_over()
        if is_failing or ledger.failure:
            self._shrink(_SLICE_SECONDS)
            self._store.try_storing(_PROBE_BYTES)
        if ledger.failure or not ledger.path.exists():
            self._notes.append((bytes(ledger.path), ledger.failure or "the ledger was deleted"))
            self._records.reopen_ledger()
            self._rows_are_lost = True
            self._sweep.start_over()
        if pins.paths and not pins.file.exists():
            pins.replace(pins.paths)
        if tick % _HISTORY_TICKS == 0:
            ledger.trim_history(_HISTORY_FACTOR * ledger.totals().files + _HISTORY_MINIMUM)
        ledger.commit()
        if self._spread and tick % _BACK_UP_TICKS == _BACK_UP_TICKS // 10 and not ledger.failure:
            self._spread.copies.snapshot()
        if not ledger.failure:
            self._has_had_work |= self._sweep.go_on(_SHARDS_A_TICK)

    def _shrink(self, seconds: float) -> bool:
        return self._space.evictor.shrink(seconds, self._space.quota.is_over)
