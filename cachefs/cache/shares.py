"""--user-share: whose files may go for whose. All calls block, and need the lock of `Records`.

Free room is anybody's. The share matters once the cache is full: a user who has it all can only
replace their own files, and a user who has less takes first from those who have more.
"""

import collections
from collections.abc import Iterator

from cachefs.cache.entry import Entry
from cachefs.cache.ledger import Row
from cachefs.cache.owners import UNKNOWN, Owners
from cachefs.cache.quota import Quota
from cachefs.cache.records import Records
from cachefs.units import Size

_EXEMPT = UNKNOWN, 0


class Shares:
    """Owns the rule of how much of the limit one user may keep."""

    def __init__(self, records: Records, owners: Owners, quota: Quota, share: Size) -> None:
        self._records, self._owners, self._quota, self._share = records, owners, quota, share

    def is_used_up(self, uid: int) -> bool:
        return uid not in _EXEMPT and self._taken()[uid] >= self._share.of(self._quota.limit)

    def own_files(self, newcomer: Entry, stalest_first: bool) -> list[Iterator[Row]]:
        """Those of no known owner count, or an old cache would never make way."""
        return [self._owners.files_of(uid, stalest_first) for uid in (UNKNOWN, newcomer.owner)]

    def excess(self) -> Iterator[Row]:
        """The stalest files of those who have more than the share, for as long as they do."""
        share = self._share.of(self._quota.limit)
        for uid, taken in self._taken().most_common():
            if taken > share and uid not in _EXEMPT:
                for row in self._owners.files_of(uid, stalest_first=True):
                    if self._taken()[uid] <= share:
                        break
                    yield row

    def _taken(self) -> collections.Counter[int]:
        taken = collections.Counter({uid: use.charge for uid, use in self._owners.usage().items()})
        claimed = list(self._records.claimed.values())
        # Not by `entry.row`, which may still be on its way to the ledger.
        for uid, charge in self._owners.charges([entry.id for entry in claimed]):
            taken[uid] -= charge
        for entry in claimed:
            taken[entry.owner] += entry.charge
        return taken
