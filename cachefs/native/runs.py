"""Runs of a file's bytes, and the READs that the fast path parks on them: src/transfer/runs.h."""

from typing import NamedTuple

from cachefs.model import Attrs, Who
from cachefs.native import _native

_NOTHING_HELD = (1 << 64) - 1

# _native.pyi describes these.
new_block = _native.new_block
store_block = _native.store_block
reread_block = _native.reread_block
open_watches = _native.open_watches
take_stirred = _native.take_stirred
begin_watch = _native.begin_watch
end_watch = _native.end_watch
ring_at = _native.ring_at
revoke_permit = _native.revoke_permit
bytes_fetched = _native.bytes_fetched


class Fetched(NamedTuple):
    size: int
    is_that_version: bool
    digests: list[int]  # of each chunk


class Reads(NamedTuple):
    """Those that the fast path has taken."""

    spans: list[tuple[int, int]]  # offsets and sizes, of as many as it had room for
    size: int
    uncached: int  # how many got bytes that are not stored
    has_waited: bool
    fetch_seconds: float  # spent under a permit


class Run:
    """Owns a range of a node's bytes. If the node is watched, READs are answered from it."""

    def __init__(
        self, node: int, offset: int, size: int, is_cached: bool, holds_the_end: bool = False
    ) -> None:
        """If it `holds_the_end`, a READ of its last byte waits for `let_through`."""
        self.offset, self.size = offset, size
        held_from = offset + size - 1 if holds_the_end else _NOTHING_HELD
        self._run = _native.begin_run(node, offset, size, is_cached, held_from)

    def fetch(self, block: memoryview, version: Attrs | None, fd: int, who: Who) -> int:
        """An order that reports a `Fetched`. It delivers the block if that is whole and right."""
        stamps = version.stamps if version else (0, 0, 0)
        return _native.fetch_run(self._run, block, bool(version), stamps, fd, who)

    def deliver(self, block: memoryview) -> None:
        _native.deliver_run(self._run, block)

    def stop(self) -> bool:
        """End its fetch after the present chunk. False if it has been delivered."""
        return _native.stop_run(self._run)

    def let_through(self) -> None:
        _native.let_run_through(self._run)

    def end(self) -> None:
        """The READs that still wait go to Python."""
        _native.end_run(self._run)


def take_reads(node: int) -> Reads:
    """It also sends Python the READs that have been parked too long."""
    return Reads(*_native.take_reads(node))


def permit(node: int, seconds: float, version: Attrs, fd: int, who: Who) -> int:
    """Let the fast path fetch what a READ asks for. Its ticket is done once `fd` is out of use."""
    return _native.permit(node, seconds, version.stamps, fd, who)
