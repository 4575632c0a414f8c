"""The files that have locks. Each is kept by the number that it first showed, so all of its nodes
share them.
"""

import collections
import contextlib
import fcntl
from collections.abc import Iterator
from typing import Protocol

import trio

from cachefs.file.open_file import OpenFile
from cachefs.inodes.node import Node
from cachefs.inodes.numbers import InodeNumbers
from cachefs.locks.table import END, Lock, LockTable
from cachefs.source.source_file import SourceFile


class FastLocks(Protocol):
    """The fast path keeps the shared flocks that delegations allow, until Python claims them."""

    def claim_locks(self, number: int) -> list[tuple[int, int]]:
        """The owner and the handle of each lock that it kept."""

    def unclaim_locks(self, number: int) -> None: ...

    def watch_closes(self, node: int) -> None: ...

    def unwatch_closes(self, node: int, count: int) -> None:
        """It reports a node's closes until each request that watched it is counted off here."""

    async def catch_up(self) -> None:
        """Wait until each close that has returned to its caller has reached `Locks`."""


class LockLog(Protocol):
    """Keeps locks for the next daemon."""

    def note_locks(self, file: "LockedFile") -> None: ...

    def forget_locks(self, number: int) -> None: ...

    def forget_fast_lock(self, owner: int) -> None: ...

    def are_lost(self, descriptor: SourceFile) -> bool: ...

    def note_lost(self, descriptor: SourceFile, are_lost: bool) -> None: ...


class Holding:
    """One file's flocks on the source, or its range locks. `SourceLocks` alone writes it."""

    def __init__(self) -> None:
        self.table = LockTable()
        self.descriptor: SourceFile | None = None
        self.file: OpenFile | None = None  # whose reads and writes go through the descriptor
        self.may_have_lapsed = False


class LockedFile:
    """Owns the locks that this node's processes have on one file."""

    def __init__(self, number: int, log: LockLog) -> None:
        self.number, self.table, self._log = number, LockTable(), log
        self.users = 0
        self.changed = trio.lowlevel.ParkingLot()
        self.watches: collections.Counter[int] = collections.Counter()  # by node
        self.holdings = {is_flock: Holding() for is_flock in (False, True)}
        self.turn = trio.Lock()  # to call the source
        self.refused: dict[tuple[int, ...], float] = {}  # when, by the kind and range asked for
        self.guard = contextlib.ExitStack()  # while a lock may guard other files
        self._waiters = 0
        self._ended_unflushed = False  # a read-only handle's close writes back no mapped pages

    @property
    def involves_source(self) -> bool:
        return self._waiters > 0 or any(not lock.is_local for lock in self.table.held)

    def for_source(self, is_flock: bool, *more: Lock) -> list[Lock]:
        return [
            lock._replace(kind=fcntl.F_WRLCK) if lock.is_sole else lock
            for lock in (*self.table.held, *more)
            if lock.is_flock == is_flock and not lock.is_local
        ]

    def on_range(self, start: int, end: int) -> list[Lock]:
        """The fcntl locks on exactly these bytes."""
        locks = (lock for lock in self.table.held if not lock.is_flock)
        return [lock for lock in locks if (lock.start, lock.end) == (start, end)]

    def set(self, lock: Lock) -> None:
        self.table.set(lock)
        self.checkpoint()
        self.changed.unpark_all()
        if not self.table.held:
            self.guard.close()

    def checkpoint(self) -> None:
        """The source holds at least these locks: it is asked before, and told after."""
        self._log.note_locks(self)

    @contextlib.contextmanager
    def awaited(self, lock: Lock) -> Iterator[None]:
        self._waiters += not lock.is_local
        try:
            yield
        finally:
            self._waiters -= not lock.is_local

    def note_closed(self, fh: int) -> None:
        held = self.table.held
        self._ended_unflushed |= any((lock.fh, lock.kind) == (fh, fcntl.F_WRLCK) for lock in held)

    def take_unflushed(self) -> bool:
        was_unflushed, self._ended_unflushed = self._ended_unflushed, False
        return was_unflushed


class LockedFiles:
    """Owns which files Python keeps the locks of, and which nodes and handles lead to each."""

    def __init__(self, numbers: InodeNumbers, fast_path: FastLocks, log: LockLog) -> None:
        self._numbers, self.fast_path, self._log = numbers, fast_path, log
        self._files: dict[int, LockedFile] = {}
        # The kernel may forget a node before we hear of its last close, so this is our own.
        self._by_node: dict[int, int] = {}
        self._by_handle: dict[int, int] = {}  # for locks that the fast path kept at first
        self._handles_of: dict[int, list[int]] = collections.defaultdict(list)

    def get(self, node: Node) -> LockedFile | None:
        return self._files.get(self._numbers.for_locks(node))

    def is_locked(self, node: Node) -> bool:
        return (file := self.get(node)) is not None and file.involves_source

    def number_of(self, node: int, fh: int = -1) -> int | None:
        """A lock that the fast path kept may be on a node that has sent us no request."""
        return self._by_node.get(node, self._by_handle.get(fh))

    @contextlib.contextmanager
    def using(self, node: Node) -> Iterator[LockedFile]:
        file = self.enter(self._numbers.for_locks(node))
        self.watch(file, node.id, 0)
        try:
            yield file
        finally:
            self.leave(file)

    def watch(self, file: LockedFile, node: int, count: int) -> None:
        """So many more requests have made the fast path report this node's closes."""
        self._by_node[node] = file.number
        file.watches[node] += count

    def track(self, file: LockedFile, fh: int) -> None:
        self._handles_of[file.number].append(fh)
        self._by_handle[fh] = file.number

    def enter(self, number: int) -> LockedFile:
        if (file := self._files.get(number)) is None:
            file = self._files[number] = LockedFile(number, self._log)
            for owner, fh in self.fast_path.claim_locks(number):
                file.table.set(Lock(owner, fcntl.F_RDLCK, 0, END, True, 0, fh, is_local=True))
                self.track(file, fh)
            if file.table.held:
                file.checkpoint()
            for lock in file.table.held:
                self._log.forget_fast_lock(lock.owner)
        file.users += 1
        return file

    def leave(self, file: LockedFile) -> None:
        file.users -= 1
        if not file.users and not file.table.held:
            del self._files[file.number]
            self._log.forget_locks(file.number)
            self.fast_path.unclaim_locks(file.number)
            for fh in self._handles_of.pop(file.number, ()):
                self._by_handle.pop(fh, None)
            for node, count in file.watches.items():
                self._by_node.pop(node, None)
                self.fast_path.unwatch_closes(node, count)
