"""How much room the files take that were used since some time: what a job needs of its cache."""

import time

from cachefs.admin.report import Report
from cachefs.cache.cache import Cache
from cachefs.cache.entry import BLOCK
from cachefs.cache.ledger import PINNED

_COLLECTING_SECONDS = 5.0
_SUMS = f"SELECT count(*), total(size + (-size & {BLOCK - 1})), total(charge) FROM files"


class Needs:
    """Adds up what the ledger holds of those files, and what the cache has lost of them."""

    def __init__(self, cache: Cache) -> None:
        self._records, self._catalog, self._quota = cache.records, cache.catalog, cache.space.quota

    async def since(self, when: float) -> Report:
        records, deadline = self._records, time.monotonic() + _COLLECTING_SECONDS
        self._catalog.close_idle_entries()
        self._catalog.save_active()
        while time.monotonic() < deadline and await records.call(self._collect_uses):
            pass
        rowless = {e.path: e.attrs.size for e in self._catalog.active.values() if not e.row}
        report = await records.call(lambda: self._add_up(when, rowless))
        return report | {"limit_bytes": self._quota.limit, "capacity_bytes": self._quota.capacity}

    # These block, and need the lock of `Records`.

    def _collect_uses(self) -> bool:
        if (uses := self._records.index.take_uses()) is not None:
            self._records.note_uses(dict(uses))
        return uses is not None

    def _add_up(self, when: float, rowless: dict[bytes, int]) -> Report:
        ledger = self._records.ledger
        lost = {path: (room, files) for path, room, files in self._records.losses.since(when)}
        lost |= {path: (size, 1) for path, size in rowless.items()}
        lost = {path: figures for path, figures in lost.items() if not ledger.by_path(path)}
        used, pinned = (
            next(iter(ledger.read(f"{_SUMS} WHERE {condition}", *values)), (0, 0, 0))
            for condition, *values in (
                (f"standing < {PINNED} AND last_use >= ?", when),
                (f"standing = {PINNED}",),
            )
        )
        return {
            "files": round(used[0] + pinned[0] + sum(files for _, files in lost.values())),
            "whole_bytes": int(used[1]) + sum(room for room, _ in lost.values()),
            "held_bytes": int(used[2]),
            "pinned_bytes": int(pinned[2]),
        }
