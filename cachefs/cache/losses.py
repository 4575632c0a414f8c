"""How much the files hold that were used, and that the cache has evicted or had no room for."""

from collections.abc import Iterator

import xxhash

from cachefs.cache.entry import BLOCK
from cachefs.cache.ledger import Row

_MOST_FILES = 8192


class Losses:
    """Owns a sample of those files. It needs the lock of `Records`.

    A file is in it with the chance of its room over a threshold, and then counts as at least that
    threshold. The chance is drawn from its path, so a file that is lost again counts once.
    """

    def __init__(self) -> None:
        self._threshold = BLOCK
        self._files: dict[bytes, tuple[int, float]] = {}  # each one's room and last use

    def note(self, row: Row) -> None:
        if self._is_sampled(row.path, room := row.size + -row.size % BLOCK):
            self._files[row.path] = room, row.last_use
            while len(self._files) > _MOST_FILES:
                self._threshold *= 2
                self._files = {p: v for p, v in self._files.items() if self._is_sampled(p, v[0])}

    def since(self, when: float) -> Iterator[tuple[bytes, int, float]]:
        """Each sampled path, with the room and the number of files that it stands for."""
        for path, (room, last_use) in self._files.items():
            if last_use >= when:
                yield path, max(room, self._threshold), max(1, self._threshold / room)

    def _is_sampled(self, path: bytes, room: int) -> bool:
        return xxhash.xxh32_intdigest(path) * self._threshold < room << 32
