"""Once a week, a slow `verify`: it finds the bytes that a disk spoils under the same stamps.

The ledger notes how far a pass has come, so short mounts add up to whole passes.
"""

import json
import os
import time
from typing import NamedTuple

import trio

from cachefs import logs
from cachefs.admin.verify import Verifier
from cachefs.cache.disk import DiskHung
from cachefs.cache.records import Records
from cachefs.errors import cause
from cachefs.file.files import Files
from cachefs.transfer.traffic import Traffic

_PERIOD_SECONDS = 7 * 86400.0
_IDLE_BYTES_A_SECOND = 32 << 20
# It never stops altogether: a job that reads for weeks needs it most.
_BUSY_BYTES_A_SECOND = 2 << 20
_LEAST_BYTES = 256 << 10  # what a small file counts as, for its share of the processor
_NOTE_SECONDS = 10.0
_LONGEST_SLEEP_SECONDS = 600.0  # the clock may be set meanwhile
_NOTE = b"scrub"


class _Progress(NamedTuple):
    began: float  # the latest pass, in Unix time
    after: str | None  # the last path that it has checked, or None once it has ended


class Scrubber:
    """Owns how far the pass has come, and its pace."""

    def __init__(
        self, verifier: Verifier, records: Records, files: Files, traffic: Traffic
    ) -> None:
        self._verifier, self._records = verifier, records
        self._files, self._traffic = files, traffic
        self._last_counts: object = None
        self._running, self._turn = trio.CancelScope(), trio.Lock()

    async def run(self) -> None:
        with self._running:
            async with self._turn:
                while True:
                    wait = _LONGEST_SLEEP_SECONDS
                    try:
                        wait = min(wait, await self._scrub_if_due())
                    except DiskHung:
                        pass  # upkeep reports it
                    except OSError as error:
                        folder = bytes(self._records.store.cache_dir)
                        logs.fault(folder, f"the scrub has to pause: {cause(error)}")
                    await trio.sleep(wait)

    async def stop(self) -> None:
        """Returns once it has left the cache folder alone."""
        self._running.cancel()
        await self._turn.acquire()

    async def _scrub_if_due(self) -> float:
        """Returns how long to wait before the next call."""
        records, now = self._records, time.time()
        progress = _parse(await records.call(lambda: records.ledger.note(_NOTE)))
        if progress is None or progress.began > now:
            self._note(_Progress(now, None))
        elif progress.after is not None:
            await self._go_on(progress.began, progress.after)
        elif now < progress.began + _PERIOD_SECONDS:
            return progress.began + _PERIOD_SECONDS - now
        else:
            await self._go_on(now, "")
        return _NOTE_SECONDS

    async def _go_on(self, began: float, after: str) -> None:
        noted_at = trio.current_time()
        async for page in self._records.pages_under(self._verifier.root, os.fsencode(after)):
            for row in page:
                await trio.lowlevel.checkpoint()
                await self._verifier.check(row, self._pause)
                if trio.current_time() - noted_at > _NOTE_SECONDS:
                    noted_at = trio.current_time()
                    self._note(_Progress(began, os.fsdecode(row.path)))
        self._note(_Progress(began, None))

    async def _pause(self, size: int) -> None:
        rate = _BUSY_BYTES_A_SECOND if self._are_jobs_at_work() else _IDLE_BYTES_A_SECOND
        await trio.sleep(max(size, _LEAST_BYTES) / rate)

    def _are_jobs_at_work(self) -> bool:
        """Any open file counts, since the reads of one that is passed through leave no trace."""
        index, traffic, before = self._records.index, self._traffic, self._last_counts
        self._last_counts = index.counters(), traffic.hits, traffic.misses, traffic.cached_opens
        return self._last_counts != before or bool(self._files.table.by_node or index.open_nodes())

    def _note(self, progress: _Progress) -> None:
        text = json.dumps(progress._asdict()).encode()
        self._records.post(lambda: self._records.ledger.set_note(_NOTE, text))


def _parse(note: bytes | None) -> _Progress | None:
    try:
        progress = _Progress(**json.loads(note or b""))
    except (ValueError, TypeError):
        return None
    is_sound = isinstance(progress.began, float) and isinstance(progress.after, str | None)
    return progress if is_sound else None
