"""The size limit, and how much of it is used."""

import os

from cachefs.cache.catalog import Catalog
from cachefs.cache.entry import BLOCK
from cachefs.cache.records import Records
from cachefs.cache.sweep import Sweep

_FOLDER_BYTES = 4 * BLOCK
_NGINX_BYTES, _BYTES_A_MEMBER = 32 << 10, 128
_NO_LIMIT = 1 << 62


class Quota:
    """Owns the limit: the least of --cache-size, what the disk has, and what other caches leave.

    Only the event loop changes it. Any thread may read it.
    """

    def __init__(
        self,
        catalog: Catalog,
        records: Records,
        sweep: Sweep,
        capacity: int,
        min_free: int,
        members: int = 0,
    ) -> None:
        """`members` is the size of the group, whose nginx keeps its files in the cache folder."""
        self._catalog, self._records, self._sweep = catalog, records, sweep
        self.capacity, self.min_free = capacity, min_free
        self._folder_bytes = _FOLDER_BYTES + (members and _NGINX_BYTES + _BYTES_A_MEMBER * members)
        # The ledger's journal can grow as large as the ledger. Several disks each keep a copy.
        self._ledgers = 2 if (disks := records.store.disk_count) == 1 else 2 + disks
        self.disk_limit = capacity  # lower while the disk has less to give
        self.allowance = _NO_LIMIT  # what it may take without asking other caches
        self._ceiling = _NO_LIMIT  # what asking them could raise that to
        self._reclaimable = 0  # what unmounted caches would give back to the disk

    @property
    def used(self) -> int:
        overhead = (
            self._ledgers * self._records.ledger.size + self._sweep.shard_bytes + self._folder_bytes
        )
        return self._records.charged + overhead

    @property
    def overhead(self) -> int:
        """The part of `used` that is not file data."""
        return self.used - self._records.charged

    @property
    def is_counted(self) -> bool:
        """Until the sweep has found the files that the ledger lacks, `used` may be too low."""
        return not self._sweep.uncounted_shards

    @property
    def limit_alone(self) -> int:
        """The limit if no other cache were mounted."""
        return min(self.capacity, self.disk_limit + self._reclaimable)

    @property
    def limit(self) -> int:
        return max(0, min(self.limit_alone, self._ceiling))

    @property
    def free(self) -> int:
        return max(0, self.limit - self.used)

    @property
    def usable(self) -> int:
        """The part of the limit that can be used without asking other caches."""
        return max(0, min(self.disk_limit, self._ceiling, self.allowance))

    def fits(self, size: int) -> bool:
        # In this order: a thread notes what it is freeing before it lowers what is used.
        return self.used + self._records.freeing + size <= self.usable

    def is_short(self, size: int) -> bool:
        """Whether it will not fit even once the files that are being freed are gone."""
        return self.used + size > self.usable

    def is_over(self) -> bool:
        return self.used > self.limit_alone

    def take_measure(self, disk: os.statvfs_result) -> None:
        """The disk may already show any part of the reserved room. Within that, the limit stays."""
        most = self.used + disk.f_bavail * disk.f_frsize - self.min_free - self._records.ledger.size
        least = most - self._catalog.unwritten()
        self.disk_limit = max(0, min(self.capacity, most, max(least, self.disk_limit)))

    def allow(self, allowance: int, ceiling: int, reclaimable: int) -> None:
        """Set what the other caches of a budget leave to this one."""
        self.allowance, self._ceiling, self._reclaimable = allowance, ceiling, reclaimable
