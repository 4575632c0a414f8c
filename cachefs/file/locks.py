"""Locks. This node's processes take turns here, and a lock is given once the source allows it.

They are kept by the number that a file first showed, so all of its nodes share them.
"""

import collections
import contextlib
import errno
import fcntl
from collections.abc import Callable, Container, Iterator, Mapping
from typing import Protocol

import trio

from cachefs.cache.entry import HEAD_BYTES, STORED
from cachefs.errors import os_error
from cachefs.file import formats
from cachefs.file.copies import Copies
from cachefs.file.handles import Handles
from cachefs.file.lock_table import END, Lock, LockTable, steps
from cachefs.file.node import Node, Whereabouts
from cachefs.file.open_file import OpenFile, OpenFiles
from cachefs.file.pages import PageCache
from cachefs.file.reading import Reading
from cachefs.file.refreshing import Refreshing
from cachefs.file.source_locks import Holding, SourceLocks
from cachefs.file.state import IN_MEMORY
from cachefs.journal import Journal, Kind
from cachefs.logs import chore
from cachefs.model import NEVER, Spawn, may_write
from cachefs.source.link import Link
from cachefs.source.source import Inherited
from cachefs.system import processes

_LONGEST_CYCLE = 10
# A call that waited on the source would take a thread, and could not be interrupted. So we poll.
_FIRST_POLL_SECONDS, _LAST_POLL_SECONDS = 0.005, 0.5
_LOCK_FILE_BYTES = 4096


class Front(Protocol):
    """The C front keeps the shared flocks that grants allow, until Python claims the file."""

    def claim_locks(self, number: int) -> list[tuple[int, int]]:
        """The owner and the handle of each lock that it kept."""

    def unclaim_locks(self, number: int) -> None: ...

    def watch_closes(self, node: int) -> None: ...

    def unwatch_closes(self, node: int, count: int) -> None:
        """It reports a node's closes until each request that watched it is counted off here."""

    async def catch_up(self) -> None:
        """Wait until each close that has returned to its caller has reached `Locks`."""


class Surroundings(Protocol):
    """The other files that a lock may guard. The tree knows them."""

    def guarding(self) -> contextlib.AbstractContextManager[None]: ...

    async def forget_names_near(self, node: Node) -> None: ...

    async def forget_own_name(self, node: Node) -> None: ...


class _File:
    def __init__(self, number: int, journal: Journal) -> None:
        self.number, self.table, self._journal = number, LockTable(), journal
        self.users = self.waiters = 0
        self.changed = trio.lowlevel.ParkingLot()
        self.watches: collections.Counter[int] = collections.Counter()  # by node
        self.holdings = {is_flock: Holding(self.remember) for is_flock in (False, True)}
        self.from_front: list[int] = []  # handles
        self.turn = trio.Lock()  # to call the source
        self.refused: dict[tuple[int, ...], float] = {}  # when, by the kind and range asked for
        self.guard = contextlib.ExitStack()
        self.ended_unflushed = False  # a read-only handle's close writes back no mapped pages

    def remember(self) -> None:
        """The source holds at least these locks: it is asked before, and told after."""
        descriptors = [holding.descriptor for holding in self.holdings.values()]
        serials = [each.descriptor.serial if each else 0 for each in descriptors]
        record = list(map(tuple, self.table.held)), serials, list(self.watches)
        self._journal.save(Kind.LOCKS, self.number, record)

    def for_source(self, is_flock: bool, *more: Lock) -> list[Lock]:
        locks = (*self.table.held, *more)
        return [lock for lock in locks if lock.is_flock == is_flock and not lock.is_local]


class _Attempt:
    """It runs to its end even if its caller leaves, and then takes nothing."""

    def __init__(self) -> None:
        self.done, self.is_wanted, self.is_taken = trio.Event(), True, False
        self.error: OSError | None = None


class Locks:
    def __init__(
        self,
        front: Front,
        whereabouts: Whereabouts,
        surroundings: Surroundings,
        files: OpenFiles,
        handles: Handles,
        copies: Copies,
        pages: PageCache,
        reading: Reading,
        source: SourceLocks,
        refreshing: Refreshing,
        link: Link,
        source_timeout: float,
        spawn: Spawn,
        journal: Journal,
    ) -> None:
        self._journal = journal
        self._front, self._whereabouts, self._surroundings = front, whereabouts, surroundings
        self._open_files, self._handles, self._copies, self._pages = files, handles, copies, pages
        self._source, self._refreshing, self._link = source, refreshing, link
        self._reading, self._timeout, self._spawn = reading, source_timeout, spawn
        self._files: dict[int, _File] = {}
        # The kernel may forget a node before we hear of its last close, so this is not the tree's.
        self._numbers: dict[int, int] = {}
        self._from_front: dict[int, int] = {}  # the same by handle, for locks that it kept
        self._waits_for: dict[int, int] = {}  # by owner

    def resume(self, handles: Container[int], held: Mapping[int, Inherited]) -> None:
        """Take on an earlier daemon's locks, as far as their handles are still open."""
        for number, (locks, serials, nodes) in self._journal.load_all(Kind.LOCKS):
            file = self._enter(number)
            opened = next(filter(None, map(self._open_files.by_node.get, nodes)), None)
            for node in nodes:
                self._numbers[node], file.watches[node] = number, 1
                self._front.watch_closes(node)
            for lock in (Lock(*lock) for lock in locks):
                if lock.fh in handles:
                    file.table.set(lock)
                    self._keep_track(file, lock.fh)
            for (is_flock, holding), serial in zip(file.holdings.items(), serials, strict=True):
                if serial in held:
                    descriptor, wanted = held[serial].file.share(), file.for_source(is_flock)
                    self._source.resume(holding, descriptor, wanted, is_flock, opened)
            locks = [*file.for_source(False), *file.for_source(True)]
            if opened and any(_guards_other_files(lock, opened) for lock in locks):
                file.guard.enter_context(self._surroundings.guarding())
            file.remember()
            self._tell_source(file)
            self._leave(file)

    def is_locked(self, node: Node) -> bool:
        """Whether a process here holds or awaits a lock that other machines know of."""
        file = self._files.get(self._whereabouts.lock_number(node))
        return file is not None and (
            file.waiters > 0 or any(not lock.is_local for lock in file.table.held)
        )

    async def find_rival(self, node: Node, wanted: Lock) -> Lock | None:
        with self._using(node) as file, self._open_files.holding(node) as opened:
            if file.table.rival(wanted):
                await self._front.catch_up()
            if (rival := file.table.rival(wanted)) or await self._stays_here(opened, wanted):
                return rival
            with trio.move_on_after(self._timeout):
                return await self._source.find_rival(file.holdings[False], wanted, opened)
            raise os_error(errno.ETIMEDOUT)

    async def set(self, node: Node, wanted: Lock, waits: bool) -> None:
        """Take, change or give up a lock."""
        with self._using(node) as file, self._open_files.holding(node) as opened:
            file.watches[node.id] += not wanted.is_flock or wanted.kind == fcntl.F_WRLCK
            own = [lock for lock in file.table.held if lock.owner == wanted.owner]
            own = [lock for lock in own if lock.overlaps(wanted)]
            if not steps(own, [wanted])[0]:
                return await self._weaken(file, opened, wanted, own)
            if wanted.is_flock and own:
                await self._weaken(file, opened, wanted._replace(kind=fcntl.F_UNLCK), own)
            wanted = wanted._replace(is_local=await self._stays_here(opened, wanted))
            file.waiters += not wanted.is_local
            try:
                if not wanted.is_local and self._may_be_replaced_unseen(opened, wanted):
                    await self._surroundings.forget_own_name(opened.node)
                await self._acquire(file, opened, wanted, waits)
            finally:
                file.waiters -= not wanted.is_local

    async def descriptor_closed(self, node: int, owner: int) -> None:
        """Closing any descriptor of a file ends its process's fcntl locks on it."""
        if (number := self._numbers.get(node)) is not None:
            done = self._end(number, lambda lock: lock.owner == owner and not lock.is_flock)
            if done is not None:
                await self._link.unless_lost(done.wait)

    async def end_hdf5_lock(self, node: Node, fh: int, thread: int) -> None:
        """Other machines may open an HDF5 file as soon as its writer's `close` has returned.

        The kernel tells of a last close only afterwards. But the library never duplicates its
        descriptor, so a close by the process that took the lock is taken for the last.
        """
        for lock in self._exclusive_flocks(node, fh):
            if not processes.has_thread(lock.pid, thread):
                continue
            with (
                self._using(node) as file,
                self._open_files.holding(node) as opened,
                chore("a look at a locked file"),
            ):
                head = await self._reading.read(opened, 0, HEAD_BYTES)
                if formats.locks_to_read(head) and lock in file.table.held:
                    self._set(file, lock._replace(is_local=True))
                    await self._link.unless_lost(self._tell_source(file).wait)

    def _exclusive_flocks(self, node: Node, fh: int) -> list[Lock]:
        file = self._files.get(self._whereabouts.lock_number(node))
        locks = file.for_source(is_flock=True) if file else []
        return [lock for lock in locks if (lock.fh, lock.kind) == (fh, fcntl.F_WRLCK)]

    def handle_closed(self, node: int, fh: int) -> None:
        # A lock that the front kept at first may be on a node that has sent us no request.
        if (number := self._numbers.get(node, self._from_front.get(fh))) is not None:
            if file := self._files.get(number):
                file.ended_unflushed |= any(lock.fh == fh for lock in _exclusive(file.table.held))
            self._end(number, lambda lock: lock.fh == fh)

    def _only_reads(self, fh: int) -> bool:
        handle = self._handles.get(fh)
        return not (handle and may_write(handle.flags))

    def _may_be_replaced_unseen(self, opened: OpenFile, wanted: Lock) -> bool:
        """Holders often delete a lock file, and flock(1) opens it read-only, so from the cache."""
        return opened.attrs.size <= _LOCK_FILE_BYTES and self._only_reads(wanted.fh)

    async def _stays_here(self, opened: OpenFile, wanted: Lock) -> bool:
        if opened.state in IN_MEMORY or not self._source.takes_locks(opened):
            return True
        if not (wanted.is_flock and wanted.kind == fcntl.F_RDLCK and self._only_reads(wanted.fh)):
            return False
        await self._copies.load(opened)
        entry = opened.cached
        if entry and not entry.head and entry.states and entry.states[0] >= STORED:
            entry.head = await self._reading.read(opened, 0, HEAD_BYTES)
            opened.changed()
        return entry is not None and formats.locks_to_read(entry.head)

    async def _acquire(self, file: _File, opened: OpenFile, wanted: Lock, waits: bool) -> None:
        if file.table.rival(wanted):
            await self._front.catch_up()
        pause, request = _FIRST_POLL_SECONDS, (wanted.is_flock, *wanted[1:4])
        while True:
            while rival := file.table.rival(wanted):
                if not waits:
                    raise os_error(errno.EAGAIN)
                await self._wait(file, wanted, rival)
            if wanted.is_local:
                return self._set(file, wanted)
            # Of many who wait for the same lock, one asks.
            if not waits or trio.current_time() - file.refused.get(request, NEVER) >= pause / 2:
                file.refused[request] = trio.current_time()
                if await self._ask_source(file, opened, wanted):
                    file.refused.clear()
                    return
            if not waits:
                raise os_error(errno.EAGAIN)
            if not file.table.rival(wanted):
                await trio.sleep(pause)
                pause = min(1.5 * pause, _LAST_POLL_SECONDS)

    async def _ask_source(self, file: _File, opened: OpenFile, wanted: Lock) -> bool:
        attempt = _Attempt()
        file.users += 1
        self._spawn(self._attempt, file, self._open_files.acquire(opened.node), wanted, attempt)
        try:
            with trio.move_on_after(self._timeout):
                await attempt.done.wait()
        finally:
            attempt.is_wanted = False
        if not attempt.done.is_set():
            raise os_error(errno.ETIMEDOUT)
        if attempt.error:
            raise attempt.error
        return attempt.is_taken

    async def _attempt(
        self, file: _File, opened: OpenFile, wanted: Lock, attempt: _Attempt
    ) -> None:
        try:
            async with file.turn:
                try:
                    attempt.is_taken = await self._take(file, opened, wanted, attempt)
                except OSError as error:
                    attempt.error = error.with_traceback(None)
                attempt.done.set()
                await self._narrow(file)
        finally:
            self._open_files.release(opened)
            self._leave(file)

    async def _take(self, file: _File, opened: OpenFile, wanted: Lock, attempt: _Attempt) -> bool:
        if not attempt.is_wanted or file.table.rival(wanted):
            return False
        holding, needed = file.holdings[wanted.is_flock], file.for_source(wanted.is_flock, wanted)
        if not await self._source.widen(holding, needed, opened, self._handles.get(wanted.fh)):
            return False
        with contextlib.ExitStack() as guard:
            if reached_source := self._source.takes_locks(opened):
                await self._refreshing.after_lock(opened)
            # First, or an old listing could tell the kernel again what it has just forgotten.
            if is_guard := reached_source and _guards_other_files(wanted, opened):
                guard.enter_context(self._surroundings.guarding())
            if reached_source:
                await self._surroundings.forget_names_near(opened.node)
            if not attempt.is_wanted or file.table.rival(wanted):
                return False
            self._set(file, wanted._replace(is_local=not reached_source))
            if is_guard:
                file.guard.close()
                file.guard.enter_context(guard.pop_all())
        return True

    async def _weaken(self, file: _File, opened: OpenFile, wanted: Lock, own: list[Lock]) -> None:
        """No signal stops this, and neither does a source that is away."""
        is_local = all(lock.is_local for lock in own)
        with trio.CancelScope(shield=True):
            if not is_local and any(lock.kind == fcntl.F_WRLCK for lock in own):
                await self._link.unless_lost(lambda: self._pages.write_back(opened))
            self._set(file, wanted._replace(is_local=is_local))
            if not is_local:
                await self._link.unless_lost(self._tell_source(file).wait)

    def _end(self, number: int, has_ended: Callable[[Lock], bool]) -> trio.Event | None:
        file = self._enter(number)
        ended = list(filter(has_ended, file.table.held))
        for lock in ended:
            self._set(file, lock._replace(kind=fcntl.F_UNLCK))
        done = None if all(lock.is_local for lock in ended) else self._tell_source(file)
        self._leave(file)
        return done

    def _tell_source(self, file: _File) -> trio.Event:
        async def tell() -> None:
            try:
                async with file.turn:
                    await self._narrow(file)
            finally:
                self._leave(file)
                done.set()

        done = trio.Event()
        file.users += 1
        self._spawn(tell)
        return done

    async def _narrow(self, file: _File) -> None:
        for is_flock, holding in file.holdings.items():
            await self._source.recover(holding)
            needed = file.for_source(is_flock)
            if steps(_exclusive(holding.table.held), _exclusive(needed))[1]:
                with_pages, file.ended_unflushed = file.ended_unflushed, False
                await self._refreshing.before_unlock(list(file.watches), with_pages)
            await self._source.narrow(holding, needed)

    def _set(self, file: _File, lock: Lock) -> None:
        file.table.set(lock)
        file.remember()
        file.changed.unpark_all()
        if not file.table.held:
            file.guard.close()

    async def _wait(self, file: _File, wanted: Lock, rival: Lock) -> None:
        if not wanted.is_flock:
            owner: int | None = rival.owner
            for _ in range(_LONGEST_CYCLE):
                if (owner := self._waits_for.get(owner or 0)) == wanted.owner:
                    raise os_error(errno.EDEADLK)
            self._waits_for[wanted.owner] = rival.owner
        try:
            await file.changed.park()
        finally:
            self._waits_for.pop(wanted.owner, None)

    @contextlib.contextmanager
    def _using(self, node: Node) -> Iterator[_File]:
        self._numbers[node.id] = number = self._whereabouts.lock_number(node)
        file = self._enter(number)
        file.watches[node.id] += 0
        try:
            yield file
        finally:
            self._leave(file)

    def _enter(self, number: int) -> _File:
        if (file := self._files.get(number)) is None:
            file = self._files[number] = _File(number, self._journal)
            for owner, fh in self._front.claim_locks(number):
                file.table.set(Lock(owner, fcntl.F_RDLCK, 0, END, True, 0, fh, is_local=True))
                self._keep_track(file, fh)
            if file.table.held:
                file.remember()
            for lock in file.table.held:
                self._journal.drop(Kind.SHARED_FLOCK, lock.owner)
        file.users += 1
        return file

    def _keep_track(self, file: _File, fh: int) -> None:
        file.from_front.append(fh)
        self._from_front[fh] = file.number

    def _leave(self, file: _File) -> None:
        file.users -= 1
        if not file.users and not file.table.held:
            del self._files[file.number]
            self._journal.drop(Kind.LOCKS, file.number)
            self._front.unclaim_locks(file.number)
            for fh in file.from_front:
                self._from_front.pop(fh, None)
            for watched, count in file.watches.items():
                self._numbers.pop(watched, None)
                self._front.unwatch_closes(watched, count)


def _exclusive(locks: list[Lock]) -> list[Lock]:
    return [lock for lock in locks if lock.kind == fcntl.F_WRLCK]


def _guards_other_files(lock: Lock, file: OpenFile) -> bool:
    """A lock on a range is about the file's own bytes, and so is a shared one on a data file."""
    is_mutex = lock.kind == fcntl.F_WRLCK or file.attrs.size <= _LOCK_FILE_BYTES
    return is_mutex and (lock.start, lock.end) == (0, END)
