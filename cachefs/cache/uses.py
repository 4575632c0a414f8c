"""Writing the uses that the fast path and the preload library saw to the ledger.

After a shuffled epoch each lies on other pages, and a million take half a minute of CPU. So few are
written while a job opens files, and the rest when it stops. Eviction does not wait for them: it
asks for its candidates' own.
"""

import functools
import time

import trio

from cachefs.cache.records import Records

_SHARE_BESIDE_A_JOB, _SHARE = 0.005, 0.25  # of a core
_SLICE_SECONDS = 0.02  # others get the lock in between
_FEW = 64  # they wait for the next commit


class UseCollector:
    """Owns the CPU time that writing them may still take."""

    def __init__(self, records: Records) -> None:
        self._records, self._index = records, records.index
        self._credit, self._opens = 0.0, 0

    async def take_turn(self, period: float) -> bool:
        """Spend their share of the seconds between two turns. Returns whether that is used up."""
        before = self._opens
        self._opens = self._index.counters().cached_opens + self._index.shared.counts().lent_opens
        share = _SHARE if self._opens == before else _SHARE_BESIDE_A_JOB
        write = functools.partial(self._write, min(_SLICE_SECONDS, share * period))
        self._credit = min(0, self._credit) + share * period
        while self._credit > 0 and (spent := await self._records.call(write)):
            self._credit -= spent
            await trio.sleep(0.001)
        return self._credit <= 0

    # These block, and need the lock of `Records`.

    def collect(self, seconds: float) -> int:
        deadline, count = time.monotonic() + seconds, 0
        while (uses := self._index.take_uses()) is not None:
            self._records.note_uses(dict(uses))
            count += len(uses)
            if time.monotonic() > deadline:
                break
        return count

    def _write(self, seconds: float) -> float:
        """Returns the CPU time of many uses, with their commit, which can cost far more."""
        began = time.thread_time()
        if self.collect(seconds) <= _FEW:
            return 0
        self._records.ledger.commit()
        return time.thread_time() - began
