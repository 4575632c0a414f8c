"""The cached files: finding, saving and removing them, and counting the room they take.

Nothing here awaits, so nothing needs a lock.
"""

import concurrent.futures
import os
import secrets
import time
from collections.abc import Callable

import xxhash

from cachefs import logs
from cachefs.cache import eviction
from cachefs.cache.entry import HOLE, RESERVED, WRITTEN, Entry
from cachefs.cache.leases import Leases
from cachefs.errors import cause
from cachefs.model import CHUNK, PACKING, PASSTHROUGH_MIN_SIZE, Attrs, chunk_count, relative_to
from cachefs.storage.ledger import PINNED, Ledger, Row
from cachefs.storage.pins import Pins
from cachefs.storage.store import SHARD_BITS, Store

# Freeing a large file's pages and blocks would stall the event loop.
_FREE_IN_THREAD_FROM = 4 << 20


def _history_key(path: bytes) -> int:
    return xxhash.xxh3_64_intdigest(path) >> 1


def stored_attrs(row: Row) -> Attrs | None:
    return Attrs.unpack(row.attrs) if len(row.attrs) == PACKING.size else None


class Catalog:
    def __init__(
        self,
        store: Store,
        leases: Leases,
        same_version: Callable[[Attrs, Attrs], bool],
        clock: Callable[[], float] = time.time,
    ) -> None:
        self.store, self.leases, self.clock = store, leases, clock
        self.pins = Pins(store.path)
        self.ledger = Ledger(store.path)
        self._same_version = same_version
        self.run = secrets.randbits(62)
        self.active: dict[int, Entry] = {}
        self._by_path: dict[bytes, Entry] = {}
        # Files that have left the ledger, but that the kernel still reads or maps.
        self.doomed: dict[int, int] = {}
        self._seen_mapped: set[int] = set()
        self.charged = self.ledger.totals().charge
        self.problem: str | None = None
        # Each run starts a shard of its own, so it never meets a crashed run's leftovers.
        last_shard = max([self.ledger.last_id() >> SHARD_BITS, *store.shards()])
        self._next_id = last_shard + 1 << SHARD_BITS
        self._closer = concurrent.futures.ThreadPoolExecutor(1, "cachefs-free")

    def load(self, path: bytes, attrs: Attrs, leased: int = 0) -> Entry | None:
        """The entry for this version, if any. `leased` is the file that its node has now."""
        row = self.ledger.by_id(leased) if leased else None
        if row is None or leased in self.active:
            row, leased = self.ledger.by_path(path), 0
        if row is None:
            return None
        found = stored_attrs(row)
        # A file that another node still uses is of no use: a write would reach that node too.
        is_free = leased or (row.id not in self.active and self.leases.revoke(row.id))
        usable = is_free and found and self._same_version(found, attrs)
        entry = Entry.from_row(row, attrs, self.run) if usable else None
        if entry is None or not self._matches_disk(entry, row.checked_by != self.run):
            self.discard(row)
            return None
        if path and path != entry.path:
            self.discard_path(path)
            entry.path, entry.unsaved = path, True
        self.active[entry.id] = self._by_path[entry.path] = entry
        return entry

    def create(self, path: bytes, attrs: Attrs, written: bool = False) -> Entry:
        """An empty entry. With no path it serves only the handles that are open now."""
        if path:
            self.discard_path(path)
        entry = self.create_first(path, attrs)
        standing = eviction.WRITTEN if written else eviction.NEW
        if path and not written:
            history = self.ledger.history(_history_key(path))
            standing, entry.third_last_use, entry.prior_use = history
            # A file that only lent its room comes back with the standing it had.
            standing = eviction.PROVEN if standing > eviction.NEW else eviction.NEW
        if entry.standing != PINNED:
            entry.standing = standing
        return entry

    def create_first(self, path: bytes, attrs: Attrs) -> Entry:
        """Like `create`, for a path that is known to have no entry, and whose past is no matter."""
        entry = Entry(
            self._next_id, path, attrs, PINNED if self.pins.covering(path) else eviction.NEW
        )
        self._next_id += 1
        self.active[entry.id] = entry
        entry.last_use, entry.condemned = self.clock(), not path
        if path:
            self._by_path[path] = entry
        return entry

    def note_use(self, entry: Entry) -> None:
        use = entry.standing, entry.prior_use, entry.last_use
        entry.standing, entry.prior_use, entry.last_use = eviction.after_use(*use, self.clock())
        entry.unsaved = True

    def note_past_uses(self, uses: dict[int, float]) -> None:
        """When files were last used, for those that have no entry in memory."""
        files = [file for file in uses if file not in self.active]
        known = self.ledger.uses(files)
        self.ledger.set_uses({f: eviction.after_use(*use, uses[f]) for f, use in known.items()})

    def recharge(self, entry: Entry) -> None:
        """Count the room that an entry's chunks take now."""
        if not entry.gone:
            footprint = entry.footprint()
            self.charged += footprint - entry.charge
            entry.charge = footprint

    def save(self, *entries: Entry) -> None:
        rows = []
        for entry in entries:
            savable = entry.exists and not (entry.condemned or entry.gone or entry.being_written)
            if entry.unsaved and savable and not entry.count(WRITTEN):
                entry.row, entry.unsaved = entry.to_row(self.run), False
                rows.append(entry.row)
        if rows:
            self.ledger.save(*rows)

    def save_active(self) -> None:
        """Bring the ledger up to date with the files in use."""
        for entry in self.active.values():
            self.save(entry)

    def unsave(self, entry: Entry) -> None:
        """Take an entry out of the ledger for good, before a write makes its row untrue."""
        entry.being_written = entry.unsaved = True
        if entry.row:
            entry.row = None
            self.ledger.delete(entry.id)
            self.ledger.commit()

    def close(self, entry: Entry) -> None:
        """The entry leaves memory, and stays in the ledger if it is worth it."""
        if entry.gone:
            return
        if entry.condemned or not entry.exists or entry.being_written or entry.count(WRITTEN):
            if not entry.condemned:
                self._remember(entry, entry.standing)
            self.remove(entry)
            return
        if entry.slack or entry.count(RESERVED):
            self._measure(entry)
        self.save(entry)
        self._deactivate(entry)

    def condemn(self, entry: Entry) -> None:
        """No later open may find this entry. Those who use it now go on."""
        entry.condemned = True
        if entry.row:
            entry.row = None
            self.ledger.delete(entry.id)
        if self._by_path.get(entry.path) is entry:
            del self._by_path[entry.path]

    def remove(self, entry: Entry) -> None:
        if not entry.gone:
            self.condemn(entry)
            self._deactivate(entry)
            self.bury(entry.id, entry.charge)

    def discard(self, row: Row) -> None:
        """Drop a file that is out of date, as soon as nobody uses it."""
        if entry := self.active.get(row.id):
            self.condemn(entry)
            return
        self.ledger.delete(row.id)
        self.bury(row.id, row.charge)

    def discard_path(self, path: bytes, unless: Attrs | None = None) -> None:
        if entry := self._by_path.get(path):
            if not (unless and self._same_version(entry.attrs, unless)):
                self.condemn(entry)
        elif row := self.ledger.by_path(path):
            found = stored_attrs(row)
            if not (unless and found and self._same_version(found, unless)):
                self.discard(row)

    def why_kept(self, file: int, size: int) -> str | None:
        """Why a file must stay. If there is no reason, this has ended its leases."""
        entry = self.active.get(file)
        if (entry and entry.is_open) or not self.leases.revoke(file):
            return "open"
        return "mapped" if self.may_be_mapped(file, size) else None

    def may_be_mapped(self, file: int, size: int) -> bool:
        # Even with passthrough off: a mapping may date from an earlier run.
        mapped = size >= PASSTHROUGH_MIN_SIZE and self.store.is_mapped(file)
        if mapped:
            self._seen_mapped.add(file)
        return mapped

    def mapped_files(self) -> set[int]:
        candidates = self._seen_mapped.union(self.leases.take_passed())
        self._seen_mapped = set(filter(self.store.is_mapped, candidates))
        return self._seen_mapped

    def evict(self, row: Row, only_lent: bool = False) -> None:
        """Drop a file for which `why_kept` just found no reason."""
        self._remember(row, row.standing if only_lent else eviction.NEW)
        if entry := self.active.get(row.id):
            self.remove(entry)
        else:
            self.discard(row)

    def bury(self, file: int, charge: int) -> None:
        """Delete a file that has no row, or leave it to a later call while it is in use."""
        self.doomed[file] = charge
        if self.why_kept(file, charge):
            return
        try:
            if charge < _FREE_IN_THREAD_FROM:
                self.store.unlink(file)
            else:
                self._closer.submit(os.close, self.store.detach(file))
        except FileNotFoundError:
            pass
        except OSError as error:
            self.report(error)
            return
        self.charged -= self.doomed.pop(file)

    def bury_doomed(self) -> None:
        for file, charge in list(self.doomed.items()):
            self.bury(file, charge)

    def move(self, old: bytes, new: bytes, is_folder: bool) -> None:
        """Follow a rename that we made."""
        self.discard_path(new)
        if is_folder:
            for row in self.ledger.under(new):
                self.discard(row)
        self.ledger.move(old, new)
        for path in list(self._by_path) if is_folder else {old} & self._by_path.keys():
            if (rest := relative_to(path, old)) is not None:
                entry = self._by_path.pop(path)
                entry.path = new + b"/" + rest if rest else new
                if taken := self._by_path.get(entry.path):
                    self.condemn(taken)
                self._by_path[entry.path] = entry
        if self.pins.paths:
            self.apply_pins(new)

    def apply_pins(self, top: bytes) -> None:
        """Bring the standings at and under a path in line with the pins."""
        self.ledger.set_standing(top, eviction.PROVEN, only_from=PINNED)
        inside = [pin for pin in self.pins.paths if relative_to(pin, top) is not None]
        for path in [top] if self.pins.covering(top) else inside:
            self.ledger.set_standing(path, PINNED)
        for entry in self._by_path.values():
            pinned = self.pins.covering(entry.path)
            entry.standing = PINNED if pinned else min(entry.standing, eviction.PROVEN)

    def find(self, path: bytes) -> Entry | None:
        return self._by_path.get(path)

    def is_filling(self, shard: int) -> bool:
        """Whether a thread may be about to create a file in this shard."""
        return any(file >> SHARD_BITS == shard for file in self.active)

    def report(self, error: OSError) -> None:
        """The cache disk failed. Nothing more is stored until upkeep finds it well."""
        self.problem = f"the cache disk failed: {cause(error)}"
        logs.fault(bytes(self.store.cache_dir), self.problem)

    def recount(self) -> None:
        unsaved = sum(e.charge - (e.row.charge if e.row else 0) for e in self.active.values())
        self.charged = self.ledger.totals().charge + unsaved + sum(self.doomed.values())

    def _remember(self, file: Row | Entry, standing: int) -> None:
        self.ledger.remember(_history_key(file.path), standing, file.prior_use, file.last_use)

    def _deactivate(self, entry: Entry) -> None:
        entry.gone = True
        del self.active[entry.id]
        if self._by_path.get(entry.path) is entry:
            del self._by_path[entry.path]

    def _measure(self, entry: Entry) -> None:
        try:
            allocated = self.store.stat(entry.id).st_blocks * 512
        except OSError:
            return
        entry.slack = max(0, allocated - (entry.footprint() - entry.slack))
        entry.unsaved = True
        self.recharge(entry)

    def _matches_disk(self, entry: Entry, from_earlier_run: bool) -> bool:
        try:
            stat = self.store.stat(entry.id)
            if from_earlier_run and stat.st_size != entry.attrs.size:
                return False
            if from_earlier_run and entry.count(HOLE):
                for start, end in self.store.extents(entry.id, entry.attrs.size):
                    entry.replace(start // CHUNK, chunk_count(end), HOLE, RESERVED)
        except OSError:
            return False
        if from_earlier_run:
            # A crash leaves chunks on the disk that the ledger never heard of.
            entry.slack += max(0, stat.st_blocks * 512 - entry.footprint())
            self.recharge(entry)
        return True
