"""Names that an --immutable folder is known to lack. Elsewhere only the source can tell."""

import math
import os
import re
from dataclasses import dataclass

import trio
from cachetools import TTLCache

from cachefs.config import Config
from cachefs.file.node import Directory
from cachefs.fs.answers import Answers
from cachefs.fs.lifetimes import Lifetimes
from cachefs.fs.nodes import Name, Tree
from cachefs.fs.patterns import Patterns
from cachefs.fs.places import Places
from cachefs.model import Who
from cachefs.source.devices import Devices

# For this long the kernel may remember one. A flush must take each of those back.
_LENT_SECONDS = 1.0
# Others may exist unlisted: .snapshot, @GMT-..., or another spelling such as PROGRA~1 or "name.".
_LISTED_IF_THERE = re.compile(rb"(?![.@#])[ -9;-\[\]-}]*(?<![. ])")
# A longer name may be refused rather than missing. This is eCryptfs's limit; most have 255.
_SHORTEST_NAME_LIMIT = 143
_MOST_MISSES = 4096  # for one folder
_SEARCH = "search"


@dataclass
class _Proof:
    listed: float
    who: Who  # a server may hide from a listing what its caller cannot read
    folded: set[str] | None = None  # those of its names that have upper case, without it


class Absences:
    def __init__(
        self,
        config: Config,
        tree: Tree,
        places: Places,
        lifetimes: Lifetimes,
        answers: Answers,
        devices: Devices,
        bypass: Patterns,
    ) -> None:
        self._tree, self._places, self._lifetimes = tree, places, lifetimes
        self._answers, self._devices, self._bypass = answers, devices, bypass
        self._shared = config.shared
        self._lent_seconds = 0 if config.shared or bypass else min(config.ttl, _LENT_SECONDS)
        self._lent: TTLCache[Name, bool] = TTLCache(math.inf, 2 * _LENT_SECONDS)
        self._proofs: dict[Directory, _Proof] = {}
        # What the source called missing, and each folder's `losses` until then.
        self._misses: dict[Directory, tuple[int, dict[str, bytes]]] = {}

    def note_listed(self, folder: Directory, who: Who, listed: float) -> None:
        """`children` holds every name that a scan found, which began then."""
        attrs = folder.attrs
        if self._lifetimes.covers(folder) and not self._devices.is_automounter(attrs.dev):
            self._proofs[folder] = _Proof(listed, who)

    def note_name(self, folder: Directory, name: bytes) -> None:
        if folder in self._misses:
            self._misses[folder][1].pop(_fold(name), None)
        proof = self._proofs.get(folder)
        if proof and proof.folded is not None and not _is_folded(name):
            proof.folded.add(_fold(name))

    def note_missing(self, at: Name, who: Who, asked: float, losses: int) -> None:
        """The source has told this caller so. The folder had had these `losses` when we asked."""
        folder, name = at
        if not self._lifetimes.covers(folder):
            return
        if self._shared:
            self._answers.put(who, self._right_to(folder), asked)
        elif losses == folder.losses:
            if len(names := self._missed_in(folder)) < _MOST_MISSES:
                names[_fold(name)] = name
                self._misses[folder] = losses, names

    def has_listing(self, folder: Directory) -> bool:
        return self._proof(folder) is not None

    def is_missing(self, at: Name, who: Who) -> bool:
        folder, name = at
        if not self._lifetimes.covers(folder):
            return False
        if name in folder.children or len(name) > _SHORTEST_NAME_LIMIT:
            return False
        if self._missed_in(folder).get(_fold(name)) != name:
            if not (proof := self._proof(folder)) or _may_be_unlisted(folder, proof, name):
                return False
            if self._shared and not (
                who == proof.who and self._answers.is_fresh(who, self._right_to(folder))
            ):
                return False
        if self._tree.touched_since(at, trio.current_time()):
            return False
        return not (self._bypass and self._bypass.match(self._places.path(*at)))

    def lend(self, at: Name) -> float:
        """Returns how long the kernel may take this name for missing."""
        if not (self._lent_seconds and self._lifetimes.covers(at[0])):
            return 0
        self._lent[at] = True
        return self._lent_seconds

    def take_lent(self) -> list[Name]:
        """The names that the kernel may now take for missing."""
        names = list(self._lent)
        self._lent.clear()
        return names

    def dropped(self, folder: Directory) -> None:
        self._proofs.pop(folder, None)
        self._misses.pop(folder, None)

    def _missed_in(self, folder: Directory) -> dict[str, bytes]:
        """By their folded spelling: a new name may end the absence of its other spellings."""
        known = self._misses.get(folder)
        return known[1] if known and known[0] == folder.losses else {}

    def _proof(self, folder: Directory) -> _Proof | None:
        proof = self._proofs.get(folder)
        if proof and proof.listed == folder.listed and self._lifetimes.is_listed(folder):
            return proof
        return None

    def _right_to(self, folder: Directory) -> tuple[str, bytes, int]:
        return _SEARCH, self._places.path(folder), folder.id


def _may_be_unlisted(folder: Directory, proof: _Proof, name: bytes) -> bool:
    """Nothing tells whether a server ignores case, so each is taken to."""
    if proof.folded is None:
        proof.folded = {_fold(each) for each in folder.children if not _is_folded(each)}
    if not _LISTED_IF_THERE.fullmatch(name):
        return True
    return name.lower() in folder.children or _fold(name) in proof.folded


def _is_folded(name: bytes) -> bool:
    return name.isascii() and name == name.lower()


def _fold(name: bytes) -> str:
    return os.fsdecode(name).casefold()
