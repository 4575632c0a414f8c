"""Fetching the small files that a job has not opened yet, because it has opened their siblings.

A guess that the job never opens is wasted. So the files and the bytes that wait unused stay below a
share of what the job has read, in each folder and in all together. Within that bound, a folder gets
only a few guesses at first. More follow if those are used, as by a reader that goes in order, or
once the job has opened so much of the folder that it is likely to want the rest, as in a shuffled
epoch. Guesses take only free room.

What peers have stored costs the source only an open. So in a group the guesses are bolder, and ask
for nothing else, for as long as the peers turn out to have most of them.
"""

import bisect
import itertools
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

import trio

from cachefs.cache.eviction import Claim
from cachefs.file.files import Files
from cachefs.inodes.node import Directory, Node
from cachefs.logs import chore
from cachefs.model import CHUNK, NEVER, Spawn, Who, size_and_mode
from cachefs.namespace.scanner import BYTES_A_NAME, Scanner
from cachefs.native import small_files
from cachefs.source.group import Need
from cachefs.transfer.prefetch import Prefetcher
from cachefs.transfer.siblings import BYTECODE_FOLDER
from cachefs.transfer.small_files import Pace, SmallFiles

_LEAST_READ_SHARE = 0.95  # of each file's bytes: a job that takes less has read less than we count
_OPENS_TO_START = 16
_FIRST_GUESSES, _GUESSES_A_USE = 4, 2
_IN_ORDER_SHARE = 0.6  # of the steps between misses
_NAMES_AN_OPEN = 64  # pay for a listing
_NAMES_A_TURN = 1024
_MOST_FILES, _MOST_BYTES = 256, 32 * CHUNK  # on their way
_ORDERS = 16  # for one tick's guesses
_FILES_A_QUESTION = 8  # in a group each order costs Python as much as several files
_SPARE_ROOM = 4 * CHUNK
_TICK_SECONDS = 0.02
_BUSY_SECONDS, _FORGOTTEN_AFTER_SECONDS = 1.0, 60.0


class _Terms(NamedTuple):
    need: Need
    unused_share: float  # of what the job has read
    likely_share: float  # of a folder: a job that has opened this much is likely to want the rest


_FROM_SOURCE, _FROM_PEERS = _Terms(Need.SOON, 0.4, 0.2), _Terms(Need.IF_STORED, 2.0, 0.03)


@dataclass(slots=True)
class _Account:
    """What a job has opened, and what was guessed and not opened."""

    files: int = 0
    size: int = 0
    unused_files: int = 0
    unused_size: int = 0

    def allows(self, size: int, share: float) -> bool:
        has_files = self.unused_files + 1 <= share * self.files
        return has_files and self.unused_size + size <= share * self.size

    def note_open(self, size: int) -> None:
        self.files += 1
        self.size += size

    def note_guess(self, count: int, size: int) -> None:
        self.unused_files += count
        self.unused_size += count * size


@dataclass(slots=True, eq=False)
class _Siblings:
    """How a job goes through one folder."""

    folder: Directory
    who: Who
    account: _Account = field(default_factory=_Account)
    misses: int = 0
    ascents: int = 0  # the misses whose name sorts after that of the one before
    last_miss: bytes = b""
    suffixes: set[bytes] = field(default_factory=set)
    names: Iterator[bytes] | None = None  # those yet to be considered
    held_back: bytes = b""  # for lack of credit
    length: int = 0


class Guesser:
    """Owns the accounts, and which guesses are unused."""

    def __init__(
        self,
        files: Files,
        scanner: Scanner,
        small: SmallFiles,
        prefetcher: Prefetcher,
        spawn: Spawn,
        is_used: bool,
    ) -> None:
        self._is_used = is_used
        self._scanner, self._small, self._prefetcher = scanner, small, prefetcher
        self._space, self._index = files.cache.space, files.cache.index
        self._link, self._spawn = files.source.link, spawn
        self._replicas, self._key = files.cache.replicas, files.inodes.paths.key
        self._terms = self._first_terms = _FROM_PEERS if files.cache.group else _FROM_SOURCE
        self._total, self._folders = _Account(), dict[tuple[int, Who], _Siblings]()
        self._unused: dict[int, tuple[_Siblings, int]] = {}  # by node, with its size
        self._due: dict[_Siblings, None] = {}
        self._least_run = _FILES_A_QUESTION if files.cache.group else 1
        self._loading, self._active_at = 0, NEVER
        self._rest: trio.CancelScope | None = None

    def note_misses(self, nodes: list[Node], who: Who) -> None:
        """A job's opens have had to ask for these files."""
        if not (self._is_used and nodes):
            return
        for node in nodes:
            if folder := node.parent:
                self._note_miss(folder, node.name, size_and_mode(node.packed)[0], who)
        self._active_at = trio.current_time()
        if self._rest:
            self._rest.cancel()

    def _note_miss(self, folder: Directory, name: bytes, size: int, who: Who) -> None:
        if not self._folders:
            self._spawn(self._watch)
        if not (siblings := self._folders.get((folder.id, who))):
            siblings = self._folders[folder.id, who] = _Siblings(folder, who)
        siblings.misses += 1
        siblings.ascents += name > siblings.last_miss
        siblings.last_miss = name
        siblings.suffixes.add(_suffix(name))
        self._note_open(siblings, size)

    def _note_open(self, siblings: _Siblings, size: int) -> None:
        self._total.note_open(size)
        siblings.account.note_open(size)
        self._due[siblings] = None

    async def _watch(self) -> None:
        small_files.keep_open_log(True)
        while (idle := trio.current_time() - self._active_at) < _FORGOTTEN_AFTER_SECONDS:
            if idle < _BUSY_SECONDS:
                await trio.sleep(_TICK_SECONDS)
            else:
                with trio.move_on_after(_FORGOTTEN_AFTER_SECONDS - idle) as self._rest:
                    await trio.sleep_forever()
                self._rest = None
            self._take_uses()
            self._guess()
        small_files.keep_open_log(False)
        self._total, self._folders, self._unused, self._due = _Account(), {}, {}, {}
        self._terms = self._first_terms

    def _take_uses(self) -> None:
        for number in small_files.take_open_log():
            if number in self._unused:
                self._note_open(*self._refund(number))
                self._active_at = trio.current_time()

    def _refund(self, number: int) -> tuple[_Siblings, int]:
        siblings, size = self._unused.pop(number)
        self._total.note_guess(-1, size)
        siblings.account.note_guess(-1, size)
        return siblings, size

    def _guess(self) -> None:
        small, space = self._small, self._space
        if not self._due:
            return
        room = space.quota.free - _SPARE_ROOM - small.bytes
        if (
            room <= 0
            or space.problem
            or self._link.problem
            or small.heads.share < _LEAST_READ_SHARE
        ):
            return self._due.clear()
        room, count = min(room, _MOST_BYTES - small.bytes), _MOST_FILES - self._loading
        chosen: dict[Who, list[Node]] = {}
        for siblings in list(self._due):
            if room <= 0 or count <= 0:
                break
            del self._due[siblings]
            for node, size in self._choose(siblings):
                chosen.setdefault(siblings.who, []).append(node)
                room, count = room - size, count - 1
                if room <= 0 or count <= 0:
                    self._due[siblings] = None
                    break
        for who, nodes in chosen.items():
            self._loading += len(nodes)
            self._spawn(self._load, nodes, who, self._terms.need)

    def _choose(self, siblings: _Siblings) -> Iterator[tuple[Node, int]]:
        """Each is charged as it is yielded."""
        folder, account = siblings.folder, siblings.account
        is_bytecode = folder.name == BYTECODE_FOLDER
        if account.files < _OPENS_TO_START and not is_bytecode:
            return
        if siblings.names is None and not self._find_names(siblings, is_bytecode):
            return
        is_likely = is_bytecode or account.files >= self._terms.likely_share * siblings.length
        most = _FIRST_GUESSES + _GUESSES_A_USE * (account.files - siblings.misses)
        share = self._terms.unused_share
        for node in self._candidates(siblings):
            size = size_and_mode(node.packed)[0]
            is_allowed = self._total.allows(size, share) and (
                is_bytecode or account.allows(size, share)
            )
            if not is_allowed or not (is_likely or account.unused_files < most):
                siblings.held_back = node.name
                return
            self._total.note_guess(1, size)
            account.note_guess(1, size)
            self._unused[node.id] = siblings, size
            yield node, size

    def _candidates(self, siblings: _Siblings) -> Iterator[Node]:
        assert siblings.names is not None
        first, siblings.held_back = siblings.held_back, b""
        names = itertools.chain([first] if first else (), siblings.names)
        for count, name in enumerate(names):
            node = siblings.folder.children.get(name)
            if node and not self._index.delegation(node.id).file and node.id not in self._unused:
                if _suffix(name) in siblings.suffixes and self._small.takes(node):
                    if self._terms is _FROM_SOURCE or self._replicas.is_remote(self._key(node), 0):
                        yield node
            if count == _NAMES_A_TURN:
                self._due[siblings] = None
                return

    def _find_names(self, siblings: _Siblings, is_urgent: bool) -> bool:
        """False if they are not known yet."""
        folder = siblings.folder
        if folder.listed is not None:
            as_listed = sorted(folder.children.items(), key=lambda child: child[1].id)
            self._put_in_order(siblings, [name for name, _ in as_listed])
            return True
        if is_urgent or folder.attrs.size // BYTES_A_NAME <= _NAMES_AN_OPEN * siblings.misses:
            siblings.names = iter(())
            self._spawn(self._list, siblings)
        return False

    async def _list(self, siblings: _Siblings) -> None:
        with chore("a prefetch"):
            scan = await self._scanner.scan(siblings.folder, siblings.who)
            self._put_in_order(siblings, scan.names)
            self._due[siblings] = None

    def _put_in_order(self, siblings: _Siblings, names: list[bytes]) -> None:
        """A job that does not go by name is likely to go by the listing, or in no order."""
        if siblings.misses > 1 and siblings.ascents >= _IN_ORDER_SHARE * siblings.misses:
            names = sorted(names)
            place = bisect.bisect(names, siblings.last_miss)
            names = names[place:] + names[:place]
        siblings.names, siblings.length = iter(names), len(names)

    async def _load(self, nodes: list[Node], who: Who, need: Need) -> None:
        pace, ready = Pace(max(self._least_run, -(-len(nodes) // _ORDERS)), need), set[Node]()
        with chore("a prefetch"):
            ready = await self._prefetcher.load_batch(nodes, who, Claim.FREE, None, bool(who), pace)
        self._loading -= len(nodes)
        if need is Need.IF_STORED:
            # One that the job has opened meanwhile is no longer among the unused.
            lacking = [node for node in nodes if node not in ready and node.id in self._unused]
            for node in lacking:
                self._refund(node.id)
            if 2 * len(lacking) > len(nodes):
                self._fall_back_on_source()

    def _fall_back_on_source(self) -> None:
        if self._terms is _FROM_PEERS:
            self._terms = _FROM_SOURCE
            for siblings in self._folders.values():
                siblings.names = None


def _suffix(name: bytes) -> bytes:
    """A job may read the labels that lie beside images, and not the images."""
    _, dot, suffix = name.rpartition(b".")
    return suffix if dot and not suffix.isdigit() else b""
