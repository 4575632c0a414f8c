"""The locks that this node holds on the source. To the source, the whole node is one owner."""

import contextlib
import fcntl
import functools
import os

from cachefs import logs
from cachefs.errors import SOURCE_FAULTS, SourceChanged, tolerate
from cachefs.file.handles import Handle
from cachefs.file.open_file import OpenFile
from cachefs.locks.locked_files import Holding, LockedFile, LockLog
from cachefs.locks.table import END, Lock, steps
from cachefs.model import may_read, may_write
from cachefs.source.source import Source
from cachefs.source.source_file import SourceFile
from cachefs.source.source_lock import InheritedLocks, Step

# The SMB client shares one server handle among descriptors with equal flags, and closing any of
# them ends its locks. No other descriptor of ours has this flag.
_APART = os.O_DSYNC


def _span(lock: Lock) -> tuple[int, int] | None:
    length = 0 if lock.end == END else lock.end - lock.start + 1
    return None if lock.is_flock else (lock.start, length)


def _step(lock: Lock, descriptor: SourceFile) -> Step:
    if lock.kind == fcntl.F_RDLCK and not (lock.is_flock or may_read(descriptor.flags)):
        return Step(fcntl.F_WRLCK, _span(lock))  # the only kind that this descriptor can take
    return Step(lock.kind, _span(lock))


class SourceLocks:
    """Owns each `Holding`. Calls on one must not overlap."""

    def __init__(self, source: Source, log: LockLog) -> None:
        self._devices, self._closer, self._log = source.devices, source.closer, log

    async def widen(
        self, locked: LockedFile, more: Lock, file: OpenFile, handle: Handle | None
    ) -> bool:
        """Hold this lock too. False if another machine is in the way. Then call `narrow`."""
        holding = locked.holdings[more.is_flock]
        stronger, _ = steps(holding.table.held, locked.for_source(more.is_flock, more))
        if self._devices.has_mandatory_locks(file.attrs.dev):
            self._closer.rely_on()
        if stronger and not await self._connect(locked, file, handle, stronger):
            return False
        for step in stronger:
            if not await self._take(holding, step):
                return False
        return True

    async def narrow(self, holding: Holding, wanted: list[Lock]) -> None:
        """Hold no more than these."""
        _, weaker = steps(holding.table.held, wanted)
        # SMB gives up only the locks that lie wholly within the range.
        for step in weaker if wanted else [step._replace(start=0, end=END) for step in weaker[:1]]:
            assert holding.descriptor
            try:
                await self._take(holding, step)
            except OSError as error:
                logs.fault(holding.descriptor.name, f"source: giving up a lock: {error.strerror}")
                holding.table.set(step)
        if not holding.table.held:
            await self._disconnect(holding)

    def adopt(
        self, locked: LockedFile, is_flock: bool, descriptor: SourceFile, file: OpenFile | None
    ) -> None:
        """An earlier daemon's descriptor may hold any lock. Then call `recover` and `narrow`."""
        holding, wanted = locked.holdings[is_flock], locked.for_source(is_flock)
        kind = fcntl.F_WRLCK if is_flock or may_write(descriptor.flags) else fcntl.F_RDLCK
        holding.table.set(Lock(0, kind, 0, END, is_flock, 0, 0))
        if wanted and file and self._devices.has_mandatory_locks(file.attrs.dev):
            taken = [_step(lock, descriptor) for lock in steps([], wanted)[0]]
            are_lost = self._log.are_lost(descriptor)
            on_loss = functools.partial(self._log.note_lost, descriptor, True)
            descriptor.inherit_locks(InheritedLocks(descriptor.name, taken, are_lost, on_loss))
            if not is_flock:
                holding.may_have_lapsed = True
                self._closer.note_inherited()
        self._attach(locked, holding, descriptor, file)

    async def recover(self, holding: Holding) -> None:
        """Take again what has ended with an earlier daemon, whose closer was killed too."""
        if holding.may_have_lapsed:
            assert holding.descriptor
            await self._closer.recover(holding.descriptor.renew_locks)
            holding.may_have_lapsed = False

    async def find_rival(self, holding: Holding, wanted: Lock, file: OpenFile) -> Lock | None:
        """A range lock of another machine that is in the way. This call may overlap others."""
        descriptor = holding.descriptor or await file.source.connected()
        span = _span(wanted)
        assert span
        kind, start, length = await descriptor.find_rival(wanted.kind, span)
        end = start + length - 1 if length else END
        return None if kind == fcntl.F_UNLCK else Lock(0, kind, start, end, False, 0, 0)

    async def _take(self, holding: Holding, step: Lock) -> bool:
        assert holding.descriptor
        if is_taken := await holding.descriptor.lock(_step(step, holding.descriptor)):
            holding.table.set(step)
        return is_taken

    async def _connect(
        self, locked: LockedFile, file: OpenFile, handle: Handle | None, wanted: list[Lock]
    ) -> bool:
        """Get a descriptor that can take these. False if it cannot have those that are held."""
        holding = locked.holdings[is_flock := wanted[0].is_flock]
        old = holding.descriptor
        needs_writer = not is_flock and any(lock.kind == fcntl.F_WRLCK for lock in wanted)
        if old and (may_write(old.flags) or not needs_writer):
            return True
        is_mandatory = self._devices.has_mandatory_locks(file.attrs.dev)
        fresh = Holding()
        fresh.descriptor = await self._open(file, handle, is_flock, is_mandatory)
        fresh.descriptor.descriptor.set_holds_locks(True)
        has_all = False
        try:
            # The old descriptor is read-only, so its locks are shared and can be held twice.
            has_all = all([await self._take(fresh, lock) for lock in holding.table.held])
        finally:
            if not has_all:
                await self.narrow(fresh, [])
        if not has_all:
            return False
        await self.narrow(holding, [])
        holding.table = fresh.table
        self._attach(locked, holding, fresh.descriptor, file)
        return True

    def _attach(
        self, locked: LockedFile, holding: Holding, descriptor: SourceFile, file: OpenFile | None
    ) -> None:
        holding.descriptor = descriptor
        descriptor.descriptor.set_holds_locks(True)
        if file:
            file.source.adopt(descriptor)
        locked.checkpoint()
        if file and self._devices.has_mandatory_locks(file.attrs.dev):
            holding.file = file.hold()
            file.source.use_lock_holder(descriptor)

    async def _open(
        self, file: OpenFile, handle: Handle | None, is_flock: bool, apart: bool
    ) -> SourceFile:
        who, flags = (handle.who, handle.flags) if handle else (file.source.who, os.O_RDONLY)
        flags &= os.O_ACCMODE | os.O_APPEND
        if not is_flock and not may_read(flags):
            # It may have to hold the shared ranges of other handles too.
            both = flags & os.O_APPEND | os.O_RDWR | _APART * apart
            with contextlib.suppress(PermissionError, SourceChanged):
                return (await file.source.open(who, both)).file
        if not apart and not (known := await self._known(file, handle)).descriptor.holds_locks:
            return known.share()
        try:
            return (await file.source.open(who, flags | _APART * apart)).file
        except (PermissionError, FileNotFoundError, SourceChanged):
            known, dev = await self._known(file, handle), file.attrs.dev
            # On these, a descriptor's flock and its range locks would replace each other.
            if known.descriptor.holds_locks and (apart or self._devices.is_nfs(dev)):
                raise
            return known.share()

    async def _known(self, file: OpenFile, handle: Handle | None) -> SourceFile:
        """One that is open already works also if the file has lost its name or its mode."""
        if handle and may_write(handle.flags):
            return file.source.past_locks(await handle.writer())
        await file.source.connect()
        assert file.source.reader
        return file.source.reader

    async def _disconnect(self, holding: Holding) -> None:
        descriptor, file = holding.descriptor, holding.file
        if descriptor is None:
            return
        holding.descriptor = holding.file = None
        descriptor.descriptor.set_holds_locks(False)
        if descriptor.inherited_locks:
            self._log.note_lost(descriptor, False)
        if file is None:
            return descriptor.close()
        file.source.forget_lock_holder(descriptor)
        async with file.lock.exclusive():
            if file.source.reader is descriptor:
                file.source.close_reader()
        with tolerate(SOURCE_FAULTS):
            await file.writes.stamp()  # the last write keeps its descriptor open until then
        file.release()
        await descriptor.close_and_wait()
