"""The threads whose last call got ESTALE, so that what they ask next is probably its second try."""

import enum
import time
from typing import NamedTuple

from cachefs.journal import Journal, Kind
from cachefs.native.index import Index

_SECOND_TRY_SECONDS = 5.0


class Call(enum.IntEnum):
    """What a request tells of the system call behind it."""

    ON_HANDLE = enum.auto()  # the kernel does not repeat these
    QUERY = enum.auto()  # it changes nothing
    OPEN = enum.auto()
    ANY = enum.auto()


class SentBack(NamedTuple):
    call: Call
    looked_up: int  # the last node that a lookup has given it since
    until: float

    @property
    def is_opening(self) -> bool:
        return self.call is Call.OPEN


class SentBacks:
    """The kernel gives no third try, so this outlives the daemon."""

    def __init__(self, journal: Journal) -> None:
        self._journal = journal
        self._threads: dict[int, SentBack] = {}
        for thread, (call, looked_up, _) in journal.load_all(Kind.SENT_BACK):
            self._set(thread, SentBack(Call(call), looked_up, _deadline()))

    def get(self, thread: int) -> SentBack | None:
        if (found := self._threads.get(thread)) and found.until <= time.monotonic():
            self.end(thread)
        return self._threads.get(thread)

    def add(self, thread: int, call: Call) -> None:
        self.end(thread)
        while self._threads and not self.get(next(iter(self._threads))):
            pass
        self._set(thread, SentBack(call, 0, _deadline()))

    def note_lookup(self, thread: int, node: int) -> None:
        if found := self.get(thread):
            call = Call.ANY if found.is_opening and not node else found.call
            self._set(thread, SentBack(call, node, found.until))

    def note_change(self, thread: int) -> None:
        """A change is never the second try of a query, so it must not follow a moved folder."""
        if (found := self.get(thread)) and found.call is Call.QUERY:
            self.end(thread)

    def end(self, thread: int) -> None:
        """An open or a change that succeeds is its call's last request."""
        if self._threads.pop(thread, None):
            Index.relay_thread(thread, False)
            self._journal.drop(Kind.SENT_BACK, thread)

    def _set(self, thread: int, value: SentBack) -> None:
        self._threads[thread] = value
        Index.relay_thread(thread, True)  # its lookups prepare the second try, and its open ends it
        self._journal.save(Kind.SENT_BACK, thread, (int(value.call), *value[1:]))


def _deadline() -> float:
    return time.monotonic() + _SECOND_TRY_SECONDS
