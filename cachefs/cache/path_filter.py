"""A Bloom filter of the ledger's paths, so that the open of a cold file need not wait for a query.

A path that it wrongly leaves out would only be fetched again.
"""

import collections

from cachefs.cache.ledger import Ledger

_BITS = 1 << 23  # at a million files, one path in twenty is wrongly let in
_ROWS_A_STEP = 2000


class PathFilter:
    """Owns those bits. Any thread may add a path."""

    def __init__(self, ledger: Ledger) -> None:
        self._ledger, self._bits = ledger, bytearray(_BITS // 8)
        self._read_up_to: int | None = 0  # the last id of an earlier run's rows, until all are in
        self._moves = collections.deque[None]()  # one for each that the ledger has yet to follow

    def may_hold(self, path: bytes) -> bool:
        if self._read_up_to is not None or self._moves:
            return True
        one, other = _places(path)
        return bool(self._bits[one >> 3] >> (one & 7) & self._bits[other >> 3] >> (other & 7) & 1)

    def add(self, path: bytes) -> None:
        for place in _places(path):
            self._bits[place >> 3] |= 1 << (place & 7)

    def expect_move(self) -> None:
        self._moves.append(None)

    # These block, and need the lock of `Records`.

    def note_move(self, new: bytes) -> None:
        for row in self._ledger.under(new):
            self.add(row.path)
        self._moves.pop()

    def read_on(self) -> None:
        """A step for each query that found a path missing, so a warm mount takes none."""
        if self._read_up_to is not None:
            rows = self._ledger.paths_after(self._read_up_to, _ROWS_A_STEP)
            for _, path in rows:
                self.add(path)
            self._read_up_to = rows[-1][0] if len(rows) == _ROWS_A_STEP else None


def _places(path: bytes) -> tuple[int, int]:
    digest = hash(path)
    return digest % _BITS, (digest >> 32) % _BITS
