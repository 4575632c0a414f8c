"""The names that one folder is known to lack. namespace/negatives.py says when that counts."""

import os
import re
from collections.abc import Collection

from cachefs.model import Who

# Others may exist unlisted: .snapshot, @GMT-..., or another spelling such as PROGRA~1 or "name.".
_LISTED_IF_THERE = re.compile(rb"(?![.@#])[ -9;-\[\]-}]*(?<![. ])")
_MOST_MISSES = 4096


class MissingNames:
    """Owns the source's word on a folder's missing names: single misses, and a whole listing.

    Nothing tells whether a server ignores case, so each is taken to.
    """

    def __init__(self) -> None:
        self.listed: float | None = None
        self.listed_by: Who = None  # a server may hide from a listing what its caller cannot read
        self._folded: set[str] | None = None  # the folder's names that have upper case, without it
        self._misses: dict[str, bytes] = {}
        self._losses = 0  # the folder's, when the misses were noted

    def note_listing(self, listed: float, who: Who) -> None:
        self.listed, self.listed_by, self._folded = listed, who, None

    def note_miss(self, name: bytes, losses: int) -> None:
        if losses != self._losses:
            self._misses, self._losses = {}, losses
        if len(self._misses) < _MOST_MISSES:
            self._misses[_fold(name)] = name

    def note_name(self, name: bytes) -> None:
        """A new name may end the absence of its other spellings."""
        self._misses.pop(_fold(name), None)
        if self._folded is not None and not _is_folded(name):
            self._folded.add(_fold(name))

    def was_missed(self, name: bytes, losses: int) -> bool:
        return losses == self._losses and self._misses.get(_fold(name)) == name

    def may_be_unlisted(self, name: bytes, names: Collection[bytes]) -> bool:
        if self._folded is None:
            self._folded = {_fold(each) for each in names if not _is_folded(each)}
        if not _LISTED_IF_THERE.fullmatch(name):
            return True
        return name.lower() in names or _fold(name) in self._folded


def _is_folded(name: bytes) -> bool:
    return name.isascii() and name == name.lower()


def _fold(name: bytes) -> str:
    return os.fsdecode(name).casefold()
