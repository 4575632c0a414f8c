"""Writes by the engine: see src/transfer/writes.h. Nothing here blocks."""

from collections.abc import Callable
from typing import Any, NamedTuple

from cachefs.model import Attrs, Bytes, Who
from cachefs.native import _native, engine

NO_END = 2**63 - 1


class Spool:
    """Takes bytes to the range from `start` to `end` of one cache file. It drops all others."""

    def __init__(self, file: int, start: int, end: int) -> None:
        self.native = _native.new_spool(file, start, end)

    def add(self, offset: int, data: Bytes) -> bool:
        """False if the cache disk is too far behind."""
        return _native.add_to_spool(self.native, offset, data)

    async def finish(self, size: int) -> None:
        """Until the cache file has them all, and this size."""
        await engine.outcome(_native.finish_spool(self.native, size))


class Terms(NamedTuple):
    """How writes are made."""

    known: bytes  # the file's packed attributes
    has_stamps: bool = False  # those are the source's own
    checks: bool = False  # a write is not made if the server shows other stamps than the last
    appends: bool = False
    syncs: bool = False
    stat_seconds: float = 0  # a stat follows each write, until stats have taken this long


class Requests(NamedTuple):
    """Which requests a delegation takes. A write that it cannot make ends it."""

    node: int
    fh: int
    start: int  # each write must lie between these
    end: int
    shown_ino: int = 0
    sets_times: bool = False  # it takes a SETATTR of nothing but times
    closes: bool = False  # it takes the handle's FLUSH, and ends at its RELEASE
    magics: bytes = b""  # unless the file starts with one of these, which zeros separate


class Report(NamedTuple):
    """What has happened under a delegation."""

    spans: list[tuple[int, int, bool]]  # written, in order; and whether the spool took each
    size: int  # of the file, by those
    written: int  # bytes
    last: tuple[int, int]  # where the last write landed, or should have
    error: int  # of the last request
    has_changed: bool  # the check before the last write failed
    has_strayed: bool  # the last append did not land at `size`, and is not among the spans
    is_flushed: bool  # since the last write
    packed: bytes | None  # from a stat after the last change, or from a single write's failed check
    stat_seconds: float
    head: bytes  # the start of the last write at offset 0
    unanswered: int  # the last request, if it failed or strayed or left another size than expected
    handed_back: tuple[int, int]  # requests that it has not served, or zeros
    release: int  # the RELEASE that has ended it, which is not answered either

    @property
    def found(self) -> Attrs | None:
        return Attrs.unpack(self.packed) if self.packed else None

    def finish_requests(self, error: int) -> None:
        if self.unanswered:
            _native.answer_write(self.unanswered, error, self.last[1] - self.last[0])
        for request in filter(None, (*self.handed_back, self.release)):
            _native.replay(request)

    def answer_release(self) -> None:
        """In place of `finish_requests`."""
        _native.answer_release(self.release)


def write_one(
    fd: int, who: Who, spool: Spool | None, terms: Terms, offset: int, data: Bytes
) -> int:
    """Returns the ticket of an order that reports the fields of a `Report`."""
    return _native.write_one((who, fd, spool and spool.native, terms), offset, data)


class WriteDelegation:
    """Lets the engine serve one handle's writes without us, until it is recalled or must end."""

    def __init__(
        self,
        fd: int,
        who: Who,
        spool: Spool | None,
        terms: Terms,
        requests: Requests,
        on_end: Callable[[Report], None],
    ) -> None:
        def on_done(error: OSError | None, fields: Any) -> None:
            on_end(Report._make(fields))

        self.appends = terms.appends
        common = who, fd, spool and spool.native, terms
        self._native, ticket = _native.delegate_writes(common, requests)
        engine.when_done(ticket, on_done)

    @property
    def size(self) -> int:
        """The file's, with each write that has been answered."""
        return _native.delegated_size(self._native)

    def recall(self) -> None:
        """It ends once the request in hand is done. Later ones come to us."""
        _native.recall_writes(self._native)
