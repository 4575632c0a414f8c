"""Keeps the ledger, the cache folder and the disk in step, whatever happens to them."""

import contextlib
import itertools
import secrets
import time

import trio

from cachefs import logs
from cachefs.cache.catalog import Catalog
from cachefs.cache.space import Space
from cachefs.errors import UserError

TICK_SECONDS = 0.5
_SLICE_SECONDS = 0.02
_SHARDS_A_TICK = 4
_HISTORY_TICKS = 60
# The files remembered after eviction, for each file cached.
_HISTORY_FACTOR = 4
_HISTORY_MINIMUM = 256
_PROBE_FILE = 0
# The uses that the fast path saw reach the ledger in this share of the time, since they compete
# with the job for the processor. Eviction does not wait for that: it asks for its candidates' own.
_USES_SHARE = 0.02
_CLOSING_SECONDS = 3.0


class Upkeep:
    def __init__(self, catalog: Catalog, space: Space) -> None:
        self._catalog, self._space = catalog, space
        # For each shard, the mtime of its folder at the last sweep. 0 asks for a thorough one.
        self._swept: dict[int, int] = {}
        self._forget_sweeps()

    def start(self) -> None:
        """Clear up where a crashed run was storing, before anything else is stored."""
        self._sweep_some(2)
        self._space.shrink(0.5)

    async def run(self) -> None:
        for tick in itertools.count():
            await trio.sleep(TICK_SECONDS)
            try:
                self.tick()
                while self._space.shrink(_SLICE_SECONDS):
                    await trio.sleep(0.001)
            except OSError as error:
                self._catalog.report(error)
            except UserError as error:
                self._catalog.problem = str(error)
            if problem := self._space.problem:
                logs.fault(bytes(self._catalog.store.cache_dir), problem)
            if tick % _HISTORY_TICKS == 0:
                ledger = self._catalog.ledger
                ledger.trim_history(_HISTORY_FACTOR * ledger.totals().files + _HISTORY_MINIMUM)

    def tick(self) -> None:
        catalog = self._catalog
        self._space.measure_disk()
        catalog.bury_doomed()
        if not catalog.store.is_intact():
            logs.fault(bytes(catalog.store.cache_dir), "the cache folder was deleted; made it anew")
            catalog.store.repair()
            self._forget_sweeps()
        if catalog.problem or catalog.ledger.failure:
            self._space.shrink(_SLICE_SECONDS)
            self._probe_disk()
            catalog.problem = None
        if catalog.ledger.failure or not catalog.ledger.path.exists():
            self._restart_ledger()
        if catalog.pins.paths and not catalog.pins.file.exists():
            catalog.pins.replace(catalog.pins.paths)
        self._collect_uses(_USES_SHARE * TICK_SECONDS)
        catalog.save_active()
        catalog.ledger.commit()
        if not catalog.ledger.failure:
            self._sweep_some(_SHARDS_A_TICK)

    def close(self) -> None:
        self._collect_uses(_CLOSING_SECONDS)
        for entry in list(self._catalog.active.values()):
            self._catalog.close(entry)
        for file in self._catalog.doomed:
            with contextlib.suppress(OSError):
                self._catalog.store.unlink(file)
        self._catalog.ledger.close()
        self._catalog.store.close()

    def _collect_uses(self, seconds: float) -> None:
        deadline = time.monotonic() + seconds
        while (uses := self._catalog.leases.take_uses()) is not None:
            self._catalog.note_past_uses(dict(uses))
            if time.monotonic() > deadline:
                return

    def _probe_disk(self) -> None:
        store = self._catalog.store
        store.unlink(_PROBE_FILE)
        store.put(_PROBE_FILE, bytes(1 << 16))
        store.unlink(_PROBE_FILE)

    def _restart_ledger(self) -> None:
        """Go on as after a crash: rows since the last commit are lost, and no hash is trusted."""
        catalog = self._catalog
        logs.fault(bytes(catalog.ledger.path), catalog.ledger.failure or "the ledger was deleted")
        catalog.ledger.reopen()
        catalog.run = secrets.randbits(62)
        for file in (*catalog.active, *catalog.doomed):
            catalog.ledger.delete(file)
        for entry in catalog.active.values():
            entry.row, entry.unsaved = None, True
            if not entry.condemned and (rival := catalog.ledger.by_path(entry.path)):
                catalog.discard(rival)
        catalog.recount()
        self._forget_sweeps()

    def _forget_sweeps(self) -> None:
        self._swept = dict.fromkeys(self._catalog.ledger.shards(), 0)

    def _sweep_some(self, most: int) -> None:
        folders = self._catalog.store.shards()
        self._space.shard_bytes = sum(stat.st_blocks * 512 for stat in folders.values())
        times = {
            shard: folders[shard].st_mtime_ns if shard in folders else -1
            for shard in folders.keys() | self._swept.keys()
        }
        changed = [shard for shard, mtime in times.items() if self._swept.get(shard) != mtime]
        # Those never swept come first, and of those the newest.
        changed.sort(key=lambda shard: (self._swept.get(shard, 0), -shard))
        for shard in changed[:most]:
            self._sweep(shard, thorough=self._swept.get(shard) == 0)
            # A change within the same tick of the clock would leave the mtime as it is.
            self._swept[shard] = times[shard] - (time.time_ns() - times[shard] < 10**8)
            if shard not in folders:
                del self._swept[shard]

    def _sweep(self, shard: int, thorough: bool) -> None:
        """Delete files that have no row, and rows that have no file."""
        catalog, store = self._catalog, self._catalog.store
        files, rows = store.files_in(shard), catalog.ledger.in_shard(shard)
        if catalog.ledger.failure:
            return
        for file in files - rows.keys() - catalog.active.keys() - catalog.doomed.keys():
            with contextlib.suppress(FileNotFoundError):
                charge = store.stat(file).st_blocks * 512
                catalog.charged += charge
                catalog.bury(file, charge)
        for file in rows.keys() - files:
            catalog.leases.withdraw(file)
            if entry := catalog.active.get(file):
                catalog.remove(entry)
            elif row := catalog.ledger.by_id(file):
                catalog.discard(row)
        if thorough:
            for file in (files & rows.keys()) - catalog.active.keys():
                if rows[file]:
                    self._recharge(file)
        if not files and not catalog.is_filling(shard):
            store.remove_shard(shard)

    def _recharge(self, file: int) -> None:
        """A crash can leave a partly cached file larger than its row says."""
        catalog = self._catalog
        if row := catalog.ledger.by_id(file):
            with contextlib.suppress(FileNotFoundError):
                extra = catalog.store.stat(file).st_blocks * 512 - row.charge
                if extra > 0:
                    catalog.ledger.save(row._replace(charge=row.charge + extra))
                    catalog.charged += extra
