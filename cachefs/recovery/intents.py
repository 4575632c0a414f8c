"""Changes that must not be made twice. Each notes what it is about to do, and then how it went.

A daemon that finds such a note for a request knows that its predecessor had begun it.
"""

import contextlib
import errno
import struct
from collections.abc import AsyncIterator
from typing import NamedTuple

import trio

from cachefs.errors import os_error
from cachefs.journal import Journal, Kind
from cachefs.model import Attrs

_NOTE = struct.Struct("=Qdi")  # as in native/src/journal/pending.c; packed attributes may follow
_UNDER_WAY, _DONE = 0, -1  # any other outcome is an errno
_TICKET_SHIFT = 38


class Earlier(NamedTuple):
    size: int  # of the file before an append; once that is done, how many bytes it wrote
    began: float  # by the server's clock, or 0 if that is not known
    is_done: bool
    subject: Attrs | None  # what was to be removed or renamed


class Intent:
    """Owns the note of one request."""

    def __init__(self, journal: Journal, request: int) -> None:
        self._journal, self._request = journal, request
        self._size, self._began, self._subject = 0, 0.0, b""
        self.earlier: Earlier | None = None
        if note := journal.get(Kind.INTENT, request):
            self._size, self._began, outcome = _NOTE.unpack_from(note)
            if outcome > 0:
                raise os_error(outcome)
            self._subject = note[_NOTE.size :]
            subject = Attrs.unpack(self._subject) if self._subject else None
            self.earlier = Earlier(self._size, self._began, outcome == _DONE, subject)

    def begin(self, size: int = 0, began: float = 0, subject: Attrs | None = None) -> None:
        self._size, self._began, self._subject = size, began, subject.pack() if subject else b""
        self.note(_UNDER_WAY)

    def note_written(self, size: int) -> None:
        self._size = size

    def note(self, outcome: int) -> None:
        if self._request:
            note = _NOTE.pack(self._size, self._began, outcome) + self._subject
            self._journal.put(Kind.INTENT, self._request, note)


class Intents:
    """Owns the count of such changes that are under way, and can hold new ones back."""

    def __init__(self, journal: Journal) -> None:
        self._journal = journal
        self.under_way = 0
        self._paused: trio.Event | None = None

    def request_of(self, node: int, pid: int) -> int:
        """The id of the change that a thread has asked of a node."""
        key = (node ^ pid << _TICKET_SHIFT) % 2**64
        return int.from_bytes(self._journal.get(Kind.TICKET, key) or b"", "little")

    @contextlib.asynccontextmanager
    async def of(self, request: int) -> AsyncIterator[Intent]:
        while self._paused is not None:
            await self._paused.wait()
        intent = Intent(self._journal, request)
        self.under_way += 1
        try:
            yield intent
            intent.note(_DONE)
        except OSError as error:
            intent.note(error.errno or errno.EIO)
            raise
        finally:
            self.under_way -= 1

    def pause(self) -> None:
        """No such change begins until `go_on`."""
        self._paused = trio.Event() if self._paused is None else self._paused

    def go_on(self) -> None:
        paused, self._paused = self._paused, None
        if paused is not None:
            paused.set()
