"""Going round a table a part at a time, so that a chore's cost does not grow with it."""

from collections.abc import Collection
from typing import Generic, TypeVar

Key = TypeVar("Key")


class Rounds(Generic[Key]):
    """Owns the keys that have not had their turn in this round."""

    def __init__(self, table: Collection[Key]) -> None:
        self._table = table
        self._left: list[Key] = []

    def take(self, most: int) -> list[Key]:
        """The keys whose turn it is: all of them, if the table is no larger than `most`."""
        if len(self._table) <= most or not self._left:
            self._left = list(self._table)
        turn = self._left[-most:]
        del self._left[-most:]
        return [key for key in turn if key in self._table]
