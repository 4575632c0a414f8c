"""Fetching the small files that a job has not opened yet, because it has opened their siblings.

A guess that the job never opens is wasted. So the files and the bytes that wait unused stay below a
share of what the job has read, in each folder and in all together. Within that bound, a folder gets
only a few guesses at first. More follow if those are used, as by a reader that goes in order, or
once the job has opened so much of the folder that it is likely to want the rest, as in a shuffled
epoch. Guesses take only free room.
"""

import bisect
import itertools
from collections.abc import Iterator
from dataclasses import dataclass, field

import trio

from cachefs.cache.eviction import Claim
from cachefs.file.files import Files
from cachefs.inodes.node import Directory, Node
from cachefs.logs import chore
from cachefs.model import CHUNK, NEVER, Spawn, Who
from cachefs.namespace.scanner import BYTES_A_NAME, Scanner
from cachefs.native import small_files
from cachefs.transfer.prefetch import BYTECODE_FOLDER, Prefetcher
from cachefs.transfer.small_files import SmallFiles

_UNUSED_SHARE = 0.4
_LEAST_READ_SHARE = 0.95  # of each file's bytes: a job that takes less has read less than we count
_OPENS_TO_START = 16
_FIRST_GUESSES, _GUESSES_A_USE = 4, 2
_LIKELY_SHARE = 0.2  # of a folder
_IN_ORDER_SHARE = 0.6  # of the steps between misses
_NAMES_AN_OPEN = 64  # pay for a listing
_NAMES_A_TURN = 1024
_MOST_FILES, _MOST_BYTES = 256, 32 * CHUNK  # on their way
_ORDERS = 16  # for one tick's guesses
_SPARE_ROOM = 4 * CHUNK
_TICK_SECONDS = 0.02
_BUSY_SECONDS, _FORGOTTEN_AFTER_SECONDS = 1.0, 60.0


@dataclass(slots=True)
class _Account:
    """What a job has opened, and what was guessed and not opened."""

    files: int = 0
    size: int = 0
    unused_files: int = 0
    unused_size: int = 0

    def allows(self, size: int) -> bool:
        has_files = self.unused_files + 1 <= _UNUSED_SHARE * self.files
        return has_files and self.unused_size + size <= _UNUSED_SHARE * self.size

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
    held_back: Node | None = None  # for lack of credit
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
        self._is_in_group = files.cache.group is not None
        self._total, self._folders = _Account(), dict[tuple[int, Who], _Siblings]()
        self._unused: dict[int, tuple[_Siblings, int]] = {}  # by node, with its size
        self._due: dict[_Siblings, None] = {}
        self._loading, self._active_at = 0, NEVER
        self._rest: trio.CancelScope | None = None

    def note_miss(self, node: Node, who: Who) -> None:
        """A job's open has had to ask for this file."""
        if not self._is_used:
            return
        folder = node.parent
        assert folder
        if not self._folders:
            self._spawn(self._watch)
        if not (siblings := self._folders.get((folder.id, who))):
            siblings = self._folders[folder.id, who] = _Siblings(folder, who)
        name = node.name
        siblings.misses += 1
        siblings.ascents += name > siblings.last_miss
        siblings.last_miss = name
        siblings.suffixes.add(_suffix(name))
        self._note_open(siblings, node.attrs.size)
        self._active_at = trio.current_time()
        if self._rest:
            self._rest.cancel()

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

    def _take_uses(self) -> None:
        for number in small_files.take_open_log():
            if guess := self._unused.pop(number, None):
                siblings, size = guess
                self._total.note_guess(-1, size)
                siblings.account.note_guess(-1, size)
                self._note_open(siblings, size)
                self._active_at = trio.current_time()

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
            self._spawn(self._load, nodes, who)

    def _choose(self, siblings: _Siblings) -> Iterator[tuple[Node, int]]:
        """Each is charged as it is yielded."""
        folder, account = siblings.folder, siblings.account
        is_bytecode = folder.name == BYTECODE_FOLDER
        if account.files < _OPENS_TO_START and not is_bytecode:
            return
        if siblings.names is None and not self._find_names(siblings, is_bytecode):
            return
        is_likely = is_bytecode or account.files >= _LIKELY_SHARE * siblings.length
        most = _FIRST_GUESSES + _GUESSES_A_USE * (account.files - siblings.misses)
        for node in self._candidates(siblings):
            size = node.attrs.size
            is_allowed = self._total.allows(size) and (is_bytecode or account.allows(size))
            if not is_allowed or not (is_likely or account.unused_files < most):
                siblings.held_back = node
                return
            self._total.note_guess(1, size)
            account.note_guess(1, size)
            self._unused[node.id] = siblings, size
            yield node, size

    def _candidates(self, siblings: _Siblings) -> Iterator[Node]:
        assert siblings.names is not None
        first, siblings.held_back = siblings.held_back, None
        names = itertools.chain([first.name] if first else (), siblings.names)
        for count, name in enumerate(names):
            node = siblings.folder.children.get(name)
            if node and not self._index.delegation(node.id).file and node.id not in self._unused:
                if _suffix(name) in siblings.suffixes and self._small.takes(node):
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

    async def _load(self, nodes: list[Node], who: Who) -> None:
        run = len(nodes) if self._is_in_group else -(-len(nodes) // _ORDERS)
        try:
            with chore("a prefetch"):
                await self._prefetcher.load_batch(nodes, who, Claim.FREE, None, bool(who), run)
        finally:
            self._loading -= len(nodes)


def _suffix(name: bytes) -> bytes:
    """A job may read the labels that lie beside images, and not the images."""
    _, dot, suffix = name.rpartition(b".")
    return suffix if dot and not suffix.isdigit() else b""
