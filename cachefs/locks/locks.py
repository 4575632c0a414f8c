"""This node's processes take turns here, and a lock is given once the source allows it."""

import contextlib
import errno
import fcntl
from collections.abc import Awaitable, Callable, Mapping

import trio

from cachefs.cache.entry import HEAD_BYTES, STORED
from cachefs.config import Config
from cachefs.errors import os_error
from cachefs.file.files import Files
from cachefs.file.handles import Handle
from cachefs.file.open_file import OpenFile
from cachefs.inodes.node import Node
from cachefs.locks import refresh
from cachefs.locks.locked_files import LockedFile, LockedFiles, LockLog
from cachefs.locks.on_source import SourceLocks
from cachefs.locks.table import END, Lock, steps
from cachefs.model import NEVER, Spawn, may_write
from cachefs.quirks import formats
from cachefs.source.source import Source
from cachefs.source.source_file import SourceFile

_LONGEST_CYCLE = 10
# A call that waited on the source would take a thread, and could not be interrupted. So we poll.
_FIRST_POLL_SECONDS, _LAST_POLL_SECONDS = 0.005, 0.5
_LOCK_FILE_BYTES = 4096


class _Attempt:
    """It runs to its end even if its caller leaves, and then takes nothing."""

    def __init__(self) -> None:
        self.done, self.is_wanted, self.is_taken = trio.Event(), True, False
        self.error: OSError | None = None


class Locks:
    """Gives, refuses and ends locks, and owns who waits for whom."""

    def __init__(
        self,
        config: Config,
        locked: LockedFiles,
        files: Files,
        source: Source,
        log: LockLog,
        spawn: Spawn,
    ) -> None:
        self._locked, self._files, self._inodes = locked, files, files.inodes
        self._on_source, self._link = SourceLocks(source, log), source.link
        self._devices, self._timeout, self._spawn = source.devices, config.source_timeout, spawn
        self._waits_for: dict[int, int] = {}  # by owner

    async def find_rival(self, node: Node, wanted: Lock) -> Lock | None:
        wanted = wanted._replace(meets_both=self._devices.mixes_lock_kinds(node.attrs.dev))
        with self._locked.using(node) as file, self._files.holding(node) as opened:
            if file.table.rival(wanted):
                await self._locked.fast_path.catch_up()
            if (rival := file.table.rival(wanted)) or await self._stays_here(opened, wanted):
                return rival
            with trio.move_on_after(self._timeout):
                return await self._on_source.find_rival(file.holdings[False], wanted, opened)
            raise os_error(errno.ETIMEDOUT)

    async def set(self, node: Node, wanted: Lock, waits: bool) -> None:
        """Take, change or give up a lock."""
        wanted = wanted._replace(meets_both=self._devices.mixes_lock_kinds(node.attrs.dev))
        with self._locked.using(node) as file, self._files.holding(node) as opened:
            self._locked.watch(file, node.id, not wanted.is_flock or wanted.kind == fcntl.F_WRLCK)
            if any(lock.is_sole for lock in file.on_range(wanted.start, wanted.end)):
                wanted = wanted._replace(is_sole=True)
            own = [lock for lock in file.table.held if lock.owner == wanted.owner]
            own = [lock for lock in own if lock.overlaps(wanted)]
            if not steps(own, [wanted])[0]:
                return await self._weaken(file, opened, wanted, own)
            if wanted.is_flock and own:
                await self._weaken(file, opened, wanted._replace(kind=fcntl.F_UNLCK), own)
            wanted = wanted._replace(is_local=await self._stays_here(opened, wanted))
            with file.awaited(wanted):
                if not wanted.is_local and self._may_be_replaced_unseen(opened, wanted):
                    await self._inodes.invalidator.expire_name(opened.node)
                await self._acquire(file, opened, wanted, waits)

    async def descriptor_closed(self, node: int, owner: int) -> None:
        """Closing any descriptor of a file ends its process's fcntl locks on it."""
        if (number := self._locked.number_of(node)) is not None:
            file = self._locked.enter(number)
            done = self._end(file, lambda lock: lock.owner == owner and not lock.is_flock)
            if done is not None:
                await self._link.unless_lost(done.wait)

    def handle_closed(self, node: int, fh: int) -> None:
        if (number := self._locked.number_of(node, fh)) is not None:
            (file := self._locked.enter(number)).note_closed(fh)
            self._end(file, lambda lock: lock.fh == fh)

    def exclusive_flocks(self, handle: Handle) -> list[Lock]:
        """Those of its own that the source knows of."""
        file = self._locked.get(handle.file.node)
        locks = _exclusive(file.for_source(is_flock=True)) if file else []
        return [lock for lock in locks if self._files.handles.get(lock.fh) is handle]

    async def keep_local(self, node: Node, lock: Lock) -> None:
        """Give a lock up on the source alone."""
        with self._locked.using(node) as file:
            if lock in file.table.held:
                file.set(lock._replace(is_local=True))
                await self._link.unless_lost(self._tell_source(file).wait)

    def on_range(self, node: Node, start: int, end: int) -> list[Lock]:
        return file.on_range(start, end) if (file := self._locked.get(node)) else []

    async def make_sole(
        self, handle: Handle, lock: Lock, prepare: Callable[[], Awaitable[bool]]
    ) -> bool:
        """Keep all but this mount out of a lock's range, until its last holder here has left.

        `prepare` runs once they are out, and may call it off.
        """
        with self._locked.using(handle.file.node) as file, handle.file.holding() as opened:
            async with file.turn:
                try:
                    if not any(each.is_sole for each in file.on_range(lock.start, lock.end)):
                        sole = lock._replace(is_local=False, is_sole=True)
                        is_out = await self._on_source.widen(file, sole, opened, handle)
                        if not (is_out and await prepare()):
                            return False
                    for each in file.on_range(lock.start, lock.end):
                        file.set(each._replace(is_local=False, is_sole=True))
                    return True
                finally:
                    await self._narrow(file)

    def adopt(
        self, number: int, locks: list[Lock], holders: Mapping[bool, SourceFile], nodes: list[int]
    ) -> None:
        """An earlier daemon's locks on one file. Its `holders` are by whether they have flocks."""
        file = self._locked.enter(number)
        opened = next(filter(None, map(self._files.table.by_node.get, nodes)), None)
        for node in nodes:
            self._locked.watch(file, node, 1)
            self._locked.fast_path.watch_closes(node)
        for lock in locks:
            file.table.set(lock)
            self._locked.track(file, lock.fh)
        for is_flock, descriptor in holders.items():
            self._on_source.adopt(file, is_flock, descriptor, opened)
        locks = [*file.for_source(False), *file.for_source(True)]
        if opened and any(_guards_other_files(lock, opened) for lock in locks):
            file.guard.enter_context(self._inodes.expiry.under_lock())
        file.checkpoint()
        self._tell_source(file)
        self._locked.leave(file)

    def _only_reads(self, fh: int) -> bool:
        handle = self._files.handles.get(fh)
        return not (handle and may_write(handle.flags))

    def _may_be_replaced_unseen(self, opened: OpenFile, wanted: Lock) -> bool:
        """Holders often delete a lock file, and flock(1) opens it read-only, so from the cache."""
        return opened.attrs.size <= _LOCK_FILE_BYTES and self._only_reads(wanted.fh)

    async def _stays_here(self, opened: OpenFile, wanted: Lock) -> bool:
        if opened.memory.is_used:
            return True
        if not (wanted.is_flock and wanted.kind == fcntl.F_RDLCK and self._only_reads(wanted.fh)):
            return False
        await opened.copy.load()
        entry = opened.cached
        if entry and not entry.head and entry.states and entry.states[0] >= STORED:
            entry.set_head(await opened.fetcher.read(0, HEAD_BYTES))
            opened.changed()
        return entry is not None and formats.of(entry.head).locks_to_read

    async def _acquire(self, file: LockedFile, opened: OpenFile, wanted: Lock, waits: bool) -> None:
        if file.table.rival(wanted):
            await self._locked.fast_path.catch_up()
        pause, request = _FIRST_POLL_SECONDS, (wanted.is_flock, *wanted[1:4])
        while True:
            while rival := file.table.rival(wanted):
                if not waits:
                    raise os_error(errno.EAGAIN)
                await self._wait(file, wanted, rival)
            if wanted.is_local:
                return file.set(wanted)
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

    async def _ask_source(self, file: LockedFile, opened: OpenFile, wanted: Lock) -> bool:
        attempt = _Attempt()
        self._spawn(self._attempt, self._locked.enter(file.number), opened.hold(), wanted, attempt)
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
        self, file: LockedFile, opened: OpenFile, wanted: Lock, attempt: _Attempt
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
            opened.release()
            self._locked.leave(file)

    async def _take(
        self, file: LockedFile, opened: OpenFile, wanted: Lock, attempt: _Attempt
    ) -> bool:
        if not attempt.is_wanted or file.table.rival(wanted):
            return False
        if not await self._on_source.widen(
            file, wanted, opened, self._files.handles.get(wanted.fh)
        ):
            return False
        with contextlib.ExitStack() as guard:
            await refresh.after_lock(self._files, opened)
            # First, or an old listing could tell the kernel again what it has just forgotten.
            if is_guard := _guards_other_files(wanted, opened):
                guard.enter_context(self._inodes.expiry.under_lock())
            await self._inodes.invalidator.expire_neighbours(opened.node)
            if not attempt.is_wanted or file.table.rival(wanted):
                return False
            file.set(wanted)
            if is_guard:
                file.guard.close()
                file.guard.enter_context(guard.pop_all())
        return True

    async def _weaken(
        self, file: LockedFile, opened: OpenFile, wanted: Lock, own: list[Lock]
    ) -> None:
        """No signal stops this, and neither does a source that is away."""
        is_local = all(lock.is_local for lock in own)
        with trio.CancelScope(shield=True):
            if not is_local and _exclusive(own):
                await self._link.unless_lost(opened.pages.write_back)
            file.set(wanted._replace(is_local=is_local))
            if not is_local:
                await self._link.unless_lost(self._tell_source(file).wait)

    def _end(self, file: LockedFile, has_ended: Callable[[Lock], bool]) -> trio.Event | None:
        """The caller has entered the file, and this leaves it."""
        ended = list(filter(has_ended, file.table.held))
        for lock in ended:
            file.set(lock._replace(kind=fcntl.F_UNLCK))
        done = None if all(lock.is_local for lock in ended) else self._tell_source(file)
        self._locked.leave(file)
        return done

    def _tell_source(self, file: LockedFile) -> trio.Event:
        async def tell() -> None:
            try:
                async with file.turn:
                    await self._narrow(file)
            finally:
                self._locked.leave(file)
                done.set()

        done = trio.Event()
        self._locked.enter(file.number)
        self._spawn(tell)
        return done

    async def _narrow(self, file: LockedFile) -> None:
        for is_flock, holding in file.holdings.items():
            await self._on_source.recover(holding)
            needed = file.for_source(is_flock)
            if steps(_exclusive(holding.table.held), _exclusive(needed))[1]:
                await refresh.before_unlock(self._files, list(file.watches), file.take_unflushed())
            await self._on_source.narrow(holding, needed)

    async def _wait(self, file: LockedFile, wanted: Lock, rival: Lock) -> None:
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


def _exclusive(locks: list[Lock]) -> list[Lock]:
    return [lock for lock in locks if lock.kind == fcntl.F_WRLCK]


def _guards_other_files(lock: Lock, file: OpenFile) -> bool:
    """A lock on a range is about the file's own bytes, and so is a shared one on a data file."""
    is_mutex = lock.kind == fcntl.F_WRLCK or file.attrs.size <= _LOCK_FILE_BYTES
    return is_mutex and (lock.start, lock.end) == (0, END)
