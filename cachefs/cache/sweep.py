"""Finds cache files with no row and rows with no file. All calls need the lock of `Records`."""

import contextlib
import time
from collections.abc import Iterator

from cachefs.cache.ledger import Row
from cachefs.cache.records import Records
from cachefs.cache.store import SHARD_BITS

_UNCOUNTED_SECONDS = 0.2
_RECHARGE_SECONDS = 0.05
# While none changes, this many shards are looked at for each turn, however large the cache is.
_QUIET_SHARDS_A_TURN = 32
# One that is being filled or emptied changes all the time. It is listed only every so many turns.
_BUSY_NANOS, _TURNS_FOR_A_BUSY_SHARD = 10**9, 10
# In place of an mtime, for a shard that was never swept: it is due at once, or it is new.
_DUE, _NEW = 0, 1


class Sweep:
    """Owns which shards have been compared with the ledger, and the room of their folders."""

    def __init__(self, records: Records) -> None:
        self._records, self._store, self._ledger = records, records.store, records.ledger
        self.shard_bytes = 0
        # The ledger knows none of their files.
        self.uncounted_shards: set[int] = set()
        self._vanished: list[int] = []
        # For each shard, the mtime of its folder at the last sweep.
        self._swept: dict[int, int] = {}
        self._turns = 0
        self.start_over()

    def take_vanished(self) -> Iterator[int]:
        """The claimed files that another program has deleted. This needs no lock."""
        while self._vanished:
            yield self._vanished.pop()

    def start_over(self) -> None:
        self._turns_to_skip = 0
        self._to_recharge = self._ledger.partly_cached()
        self._swept = dict.fromkeys(self._ledger.shards(), _DUE)
        self.uncounted_shards = self._store.shards().keys() - self._swept.keys()
        # A shard of files in use may have lost both its rows and its folder.
        self._swept |= dict.fromkeys(
            (file >> SHARD_BITS for file in list(self._records.claimed)), _DUE
        )

    def go_on(self, most_shards: int) -> bool:
        """Returns whether any shard had changed."""
        deadline = time.monotonic() + _RECHARGE_SECONDS
        while self._to_recharge and time.monotonic() < deadline:
            self._recharge(self._to_recharge.pop())
        if self._turns_to_skip:
            self._turns_to_skip -= 1
            return False
        folders = self._store.shards()
        self.shard_bytes = sum(stat.st_blocks * 512 for stat in folders.values())
        uncounted, deadline = self.uncounted_shards, time.monotonic() + _UNCOUNTED_SECONDS
        uncounted.intersection_update(folders)
        for shard in folders.keys() - self._swept.keys():
            self._swept[shard] = _DUE if shard in uncounted else _NEW
        times = {
            shard: folders[shard].st_mtime_ns if shard in folders else -1 for shard in self._swept
        }
        changed = [shard for shard, mtime in times.items() if self._swept[shard] != mtime]
        self._turns_to_skip = 0 if changed else len(folders) // _QUIET_SHARDS_A_TURN
        # Those never swept come first, and of those the newest.
        changed.sort(key=lambda shard: (self._swept[shard], -shard))
        self._turns += 1
        due = [shard for shard in changed if not self._can_wait(shard, times[shard])]
        for rank, shard in enumerate(due):
            if rank >= most_shards and not (shard in uncounted and time.monotonic() < deadline):
                continue
            self._sweep(shard)
            uncounted.discard(shard)
            # A change within the same tick of the clock would leave the mtime as it is.
            self._swept[shard] = times[shard] - (time.time_ns() - times[shard] < 10**8)
            if shard not in folders:
                del self._swept[shard]
        return bool(changed)

    def _can_wait(self, shard: int, mtime: int) -> bool:
        is_busy = 0 <= time.time_ns() - mtime < _BUSY_NANOS
        return is_busy and self._swept[shard] != _DUE and self._turns % _TURNS_FOR_A_BUSY_SHARD > 0

    def _sweep(self, shard: int) -> None:
        records = self._records
        # A claimed file may have no row yet. Those that are made during the listing do not count.
        in_use = [each for each in list(records.claimed.values()) if each.id >> SHARD_BITS == shard]
        made = {entry.id for entry in in_use if entry.exists}
        files, rows = self._store.files_in(shard), self._ledger.in_shard(shard)
        if self._ledger.failure:
            return
        claimed = set(records.claimed)
        for file in files - rows - claimed - records.unlisted.keys():
            with contextlib.suppress(FileNotFoundError):
                charge = self._store.stat(file).st_blocks * 512
                records.refund(-charge)
                records.discard(Row(file, b"", charge, 0, 0, 0, 0.0, 0.0))
        for file in (rows | made) - files:
            records.index.withdraw(file)
            records.discard_file(file)
            if file in claimed:
                self._vanished.append(file)
        if not files and not any(file >> SHARD_BITS == shard for file in list(records.claimed)):
            self._store.remove_shard(shard)

    def _recharge(self, file: int) -> None:
        """A crash can leave a partly cached file larger than its row says."""
        if file not in self._records.claimed and (row := self._ledger.by_id(file)):
            with contextlib.suppress(FileNotFoundError):
                extra = self._store.stat(file).st_blocks * 512 - row.charge
                if extra > 0:
                    self._ledger.save(row._replace(charge=row.charge + extra))
                    self._records.refund(-extra)
