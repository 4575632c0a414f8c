"""Small files on their way here, so that each comes once however many want it.

A job's open, a batch of its siblings and several peers may all want one file within a moment. A
large file's chunks need none of this: all who want one share its load.
"""

import contextlib
from collections.abc import Iterable, Iterator

import trio
from cachetools import TTLCache

from cachefs.native import small_files
from cachefs.native.small_files import Body
from cachefs.peers.wire import Want

# Long enough for the ledger to hear of a file. A node with no room serves its peers from these.
_RECENT_SECONDS = 3.0
_RECENT_BYTES = 32 << 20
_OVERHEAD_BYTES = 512


class Flight:
    """Owns the result of one fetch, for all who wait for it. Most have nobody."""

    __slots__ = ("_data", "_landed", "body", "is_urgent", "sender")

    def __init__(self, sender: str | None, body: Body | None) -> None:
        self.sender, self.body = sender, body  # no sender for the source
        self.is_urgent = False  # a job waits for its body
        self._landed: trio.Event | None = None
        self._data: bytes | None = None

    def hurry(self) -> None:
        self.is_urgent = True

    def land(self, data: bytes | None) -> None:
        if self._landed is not None:
            self._data = small_files.bytes_of(self.body) if self.body else data
            self._landed.set()

    async def result(self) -> bytes | None:
        """It must be under way."""
        if self._landed is None:
            self._landed = trio.Event()
        await self._landed.wait()
        return self._data


class SingleFlight:
    """Owns the fetches of small files that are under way, and the bytes of the latest."""

    def __init__(self) -> None:
        self.under_way: dict[Want, Flight] = {}
        self.recent: TTLCache[Want, bytes] = TTLCache(
            _RECENT_BYTES, _RECENT_SECONDS, getsizeof=lambda data: len(data) + _OVERHEAD_BYTES
        )

    def __contains__(self, want: Want) -> bool:
        return want in self.under_way or want in self.recent

    async def join(self, want: Want) -> bytes | None:
        """None once nobody is getting it."""
        while flight := self.under_way.get(want):
            if (data := await flight.result()) is not None:
                return data
        return self.recent.get(want)

    def start(self, want: Want, sender: str | None, body: Body | None = None) -> Flight:
        """With a `body`, that is where its bytes arrive."""
        self.under_way[want] = flight = Flight(sender, body)
        return flight

    def land(self, want: Want, data: bytes | None = None) -> None:
        flight = self.under_way.pop(want)
        flight.land(data)
        if data is not None and flight.sender is None:
            self.recent[want] = data

    @contextlib.contextmanager
    def leading(self, wants: Iterable[Want], sender: str | None) -> Iterator[dict[Want, bytes]]:
        """What is put in the dictionary goes to those who have joined."""
        wants, arrived = set(wants), dict[Want, bytes]()
        for want in wants:
            self.start(want, sender)
        try:
            yield arrived
        finally:
            for want in wants:
                self.land(want, arrived.get(want))
