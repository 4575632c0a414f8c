"""The link to the source: calls in threads, retries, and whether it answers."""

import collections
import errno
import math
import os
import time
from collections.abc import Awaitable, Callable
from typing import TypeVar

import trio

from cachefs import logs, meters
from cachefs.config import Config
from cachefs.errors import SOURCE_FAULTS, UNREACHABLE, SourceChanged, cause, os_error, tolerate
from cachefs.journal import Journal
from cachefs.model import CHUNK, Who
from cachefs.native import engine, runs
from cachefs.source.in_flight import InFlightChanges
from cachefs.source.paths import Paths
from cachefs.source.stopwatch import Stopwatch
from cachefs.system import ticks
from cachefs.system.threads import Threads

T = TypeVar("T")

# How long a hung source may keep a caller from what the cache holds.
GRACE_SECONDS = 2.0

PASSING = UNREACHABLE | {errno.EIO, errno.ESTALE, errno.EAGAIN, errno.EINTR}
# An error that lasts this long while the source's root answers belongs to the file.
_FILE_ERROR_SECONDS = 10.0
_FIRST_DELAY, _LAST_DELAY = 0.05, 2.0
_WATCH_SECONDS = 0.5
_FETCH_MEMORY_SECONDS = 10.0
_QUICK_SECONDS = 0.1
_LONGEST_FETCH_SECONDS, _FETCHES_IN_TURN = 1.0, 16


class Link:
    """Owns the threads that wait for the source, and what is known of its health and speed.

    Only this package makes calls through it.
    """

    def __init__(self, paths: Paths, config: Config, journal: Journal) -> None:
        self._paths, self.in_flight = paths, InFlightChanges(journal)
        self.timeout = config.source_timeout
        self._grace = min(GRACE_SECONDS, self.timeout / 2)
        self._bytes_read = 0
        self.bytes_written = 0
        self.busy = Stopwatch()
        # Separate threads, so that stuck reads leave room for lookups, and both for changes.
        self._metadata = Threads(64)
        self._data = Threads(96)
        self._changes = Threads(64)
        self._probes = Threads(4)
        self._bandwidth = config.bandwidth
        self._link_free_at = 0.0
        self._slowest_fetch = 0.0, 0.0  # its seconds, and when it ended
        self._chunk_seconds = collections.deque[float](maxlen=4)
        self._fetching, self._fetching_until = Stopwatch(), 0.0
        self._recent_seconds = self._recent_fetches = 0.0
        # A group compares its members' links. That costs two calls a second while this fetches.
        self.times_round_trips = bool(config.peers)
        self._round_trips = collections.deque[float](maxlen=2)
        self._running: dict[object, float] = {}
        self._probing: set[float] = set()  # since when each probe has waited for the server
        self._answered = 0.0
        self._outage: str | None = None
        self._doubted = False
        engine.start()

    @property
    def problem(self) -> str | None:
        if problem := self._paths.overmount.problem or self._outage:
            return problem
        # A client answers some calls from its own cache, which says nothing of its server.
        probed = time.monotonic() - min(self._probing.copy(), default=math.inf)
        return "not answering" if max(self._silence(), probed) > GRACE_SECONDS else None

    @property
    def bytes_read(self) -> int:
        return self._bytes_read + runs.bytes_fetched()

    @property
    def is_quick(self) -> bool:
        """Whether a fetch may go ahead with no word to us, and is unlikely to be overdue."""
        return not (self._bandwidth or self._outage) and self.fetch_seconds < _QUICK_SECONDS

    @property
    def chunks_a_fetch(self) -> int:
        """How many may be fetched at once, since a reader waits for all of them."""
        seconds = min(self._chunk_seconds, default=0.0)
        least = CHUNK / self._bandwidth * _FETCHES_IN_TURN if self._bandwidth else 1e-6
        return int(min(_LONGEST_FETCH_SECONDS, self.timeout / 8) / max(least, seconds))

    @property
    def fetch_seconds(self) -> float:
        """About the longest that a chunk has taken lately, with its wait for --bandwidth."""
        seconds, ended = self._slowest_fetch
        return seconds * math.exp((ended - time.monotonic()) / _FETCH_MEMORY_SECONDS)

    @property
    def pace(self) -> float:
        """Seconds from one fetch's end to the next lately. A queue does not lengthen it.

        Many fetches at once would hide that the source is far, so it is at least a round trip.
        """
        spacing = self._recent_seconds / self._recent_fetches if self._recent_fetches else 0.0
        return max(spacing, min(self._round_trips.copy(), default=0.0))

    def count_read(self, size: int, seconds: float = 0.0) -> None:
        """For what `fetch` has not counted."""
        self._bytes_read += size
        self.busy.add(seconds)

    def count_written(self, size: int) -> None:
        self.bytes_written += size

    async def unless_away(self, work: Callable[[], Awaitable[object]]) -> bool:
        """Do some work, unless the source is or turns out to be away. Returns whether it was."""
        if not self.problem:
            with trio.move_on_after(self._grace):
                await work()
                return True
        return False

    async def unless_lost(self, work: Callable[[], Awaitable[object]]) -> None:
        """The same for work that may take long while the source answers. It must be resumable."""
        while not await self.unless_away(work) and not self.problem:
            pass

    async def ask(self, who: Who, call: Callable[[], T], about: bytes) -> T:
        """Make a call that changes nothing. It is retried, and its caller may leave."""
        with self.busy:
            return await self._retry(self._in_thread(who, call, self._metadata), about)

    async def ask_engine(self, attempt: Callable[[], Awaitable[T]], about: bytes) -> T:
        """Like `ask`. Each `attempt` submits an order, and waits for its `engine.outcome`."""
        with self.busy:
            return await self._retry(attempt, about)

    async def fetch(self, who: Who, call: Callable[[], T], about: bytes, size: int) -> T:
        """Like `ask`, for a call that moves `size` bytes of file data."""
        return await self.fetch_by_engine(self._in_thread(who, call, self._data), about, size)

    async def fetch_by_engine(
        self, attempt: Callable[[], Awaitable[T]], about: bytes, size: int
    ) -> T:
        """Like `ask_engine`, for an order that moves `size` bytes of file data."""
        result = await self.fetch_run(attempt, about, size, 1)
        self._bytes_read += size
        return result

    async def fetch_run(
        self, attempt: Callable[[], Awaitable[T]], about: bytes, size: int, chunks: int
    ) -> T:
        """The same for an order of native/runs.py, which counts its own bytes."""
        started = time.monotonic()
        if self._bandwidth:
            now = trio.current_time()
            start = max(now, self._link_free_at)
            self._link_free_at = start + size / self._bandwidth
            with self.busy, self._fetching:
                await trio.sleep_until(start)
        try:
            with self.busy, self._fetching:
                result = await self._retry(attempt, about)
        except OSError as error:
            if not isinstance(error, SourceChanged | PermissionError | engine.DiskHung):
                logs.fault(os.path.join(self._paths.path, about), f"source: {cause(error)}")
            raise
        seconds = min((time.monotonic() - started) / chunks, _FETCH_MEMORY_SECONDS)
        if size >= CHUNK:
            self._chunk_seconds.append(seconds)
        self._slowest_fetch = max(seconds, 0.9 * self.fetch_seconds), time.monotonic()
        before, self._fetching_until = self._fetching_until, self._fetching.seconds
        self._recent_seconds = 0.9 * self._recent_seconds + self._fetching_until - before
        self._recent_fetches = 0.9 * self._recent_fetches + chunks
        return result

    async def change(self, who: Who, call: Callable[[], T]) -> T:
        """Make a call that changes the source. It runs once, and to its end.

        A failed change may have been applied, or may report an earlier write that was lost, so
        its error always goes to the caller.
        """

        def change() -> T:
            self._paths.overmount.look(self._paths.mount)
            self._paths.overmount.refuse()
            with self.in_flight.changing():
                return call()

        try:
            with self.busy:
                while self._outage:
                    await trio.sleep(_WATCH_SECONDS)
                return await self._changes.run(lambda: self._run(who, change), may_leave=False)
        except OSError as error:
            self._doubted |= error.errno in PASSING
            raise

    async def change_by_engine(self, attempt: Callable[[], Awaitable[T]]) -> T:
        """Like `change`, for an order in LANE_CHANGE."""
        try:
            with self.busy:
                while self._outage:
                    await trio.sleep(_WATCH_SECONDS)
                self._paths.overmount.look(self._paths.mount)
                self._paths.overmount.refuse()
                with trio.CancelScope(shield=True):
                    result = await attempt()
                return result
        except OSError as error:
            self._doubted |= error.errno in PASSING
            raise

    def note_change(self, seconds: float, error: int) -> None:
        """One that a worker has made unasked. Raises what `change` would have."""
        self.busy.add(seconds)
        self._doubted |= error in PASSING
        if error:
            raise os_error(error)
        self._paths.overmount.look(self._paths.mount)
        self._paths.overmount.refuse()

    async def watch(self) -> None:
        """Probe the source's root whenever there is reason to doubt it."""
        outage = logs.Spell(self._paths.path, "source: ")
        while True:
            fetched = self._fetching.seconds
            await ticks.tick(_WATCH_SECONDS)
            doubt = self._doubted or bool(self._outage) or self._has_slow_calls()
            doubt |= self.times_round_trips and self._fetching.seconds > fetched
            self._doubted = False
            engine.meter_source_calls()
            with trio.move_on_after(GRACE_SECONDS):
                await self._probe(doubt)
            outage.note(problem := self.problem)
            if problem or doubt:
                ticks.stir()

    async def check(self) -> None:
        """Make `problem` tell whether the source answers now."""
        if not self.problem:
            with trio.move_on_after(GRACE_SECONDS + _WATCH_SECONDS):
                await self._probe(True)

    async def _probe(self, doubt: bool) -> None:
        def probe() -> None:
            with tolerate(SOURCE_FAULTS):
                self._paths.reattach()
            if doubt:
                self._probing.add(started := time.monotonic())
                try:
                    self._run(None, lambda: self._paths.stat(self._paths.root, sync=True))
                    self._round_trips.append(time.monotonic() - started)
                finally:
                    self._probing.clear()

        try:
            await self._probes.run(probe, may_leave=True)
            self._outage = None
        except OSError as error:
            if error.errno not in SOURCE_FAULTS:  # it must not end the daemon
                logs.fault(self._paths.path, f"source: {cause(error)}")
            self._outage = cause(error) if error.errno in PASSING else None

    def _has_slow_calls(self) -> bool:
        return time.monotonic() - self._call_times()[0] > _WATCH_SECONDS

    def _silence(self) -> float:
        """How long calls have been waiting with no answer to any."""
        return max(0, time.monotonic() - max(self._call_times()))

    def _call_times(self) -> tuple[float, float]:
        """When the oldest call under way began, or infinity; and when the last one ended."""
        oldest, answered = engine.source_times()
        starts = [*list(self._running.values())[:1], oldest or math.inf]
        return min(starts), max(answered, self._answered)

    def _run(self, who: Who, call: Callable[[], T]) -> T:
        token = object()
        self._running[token] = time.monotonic()
        try:
            return self._paths.run_as(who, call)
        finally:
            self._answered = time.monotonic()
            meters.source_calls.note(self._answered - self._running.pop(token))

    def _in_thread(
        self, who: Who, call: Callable[[], T], threads: Threads
    ) -> Callable[[], Awaitable[T]]:
        return lambda: threads.run(lambda: self._run(who, call), may_leave=True)

    async def _retry(self, attempt: Callable[[], Awaitable[T]], about: bytes) -> T:
        delay, seconds_left = _FIRST_DELAY, _FILE_ERROR_SECONDS
        while True:
            try:
                return await attempt()
            except OSError as error:
                if error.errno not in PASSING or isinstance(error, SourceChanged | engine.DiskHung):
                    raise
                self._doubted = True
                if self._outage or error.errno in UNREACHABLE:
                    seconds_left = _FILE_ERROR_SECONDS
                elif seconds_left <= 0:
                    logs.fault(os.path.join(self._paths.path, about), f"source: {cause(error)}")
                    raise
            await trio.sleep(delay)
            seconds_left -= delay
            delay = min(2 * delay, _LAST_DELAY)
