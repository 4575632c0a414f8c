"""The requests that pyfuse3 has no handlers for. The fast path sends them here, in order."""

import contextlib
import errno
import fcntl
from collections.abc import Iterator
from typing import NamedTuple

import trio
from cachetools import FIFOCache
from pyfuse3 import FUSEError

from cachefs.errors import os_error
from cachefs.file.handles import Handle
from cachefs.fuse import overdue
from cachefs.fuse.guard import Guard, translate
from cachefs.fuse.session import Session
from cachefs.locks.table import Lock
from cachefs.native import wire
from cachefs.vfs.vfs import Vfs


class _Request(NamedTuple):
    opcode: int
    unique: int
    node: int
    pid: int
    body: bytes


@contextlib.contextmanager
def _keeping_enosys() -> Iterator[None]:
    """It turns no kind of lock off in the kernel, and HDF5 goes on after this errno alone."""
    try:
        yield
    except OSError as error:
        if error.errno != errno.ENOSYS:
            raise
        raise FUSEError(errno.ENOSYS) from None


class Extras:
    """Owns those requests while they are under way, so that a signal can end a wait for a lock."""

    def __init__(self, session: Session, vfs: Vfs, guard: Guard) -> None:
        self._socket = trio.socket.from_stdlib_socket(session.extras)
        self._reply, self._timeout = session.reply, session.request_timeout
        self._fast_path, self._guard, self._vfs = session.fast_path, guard, vfs
        self._table, self._ranges, self._locks = vfs.inodes.table, vfs.ranges, vfs.locks
        self._handlers = {
            **dict.fromkeys((wire.GETLK, wire.SETLK, wire.SETLKW), self._lock_in_time),
            wire.FLUSH: self._flush,
            wire.FALLOCATE: self._allocate,
            wire.LSEEK: self._seek,
            wire.COPY_FILE_RANGE: self._copy,
        }
        self._under_way: dict[int, trio.CancelScope] = {}
        # Another thread of the fast path may deliver an interrupt before its request.
        self._interrupted: FIFOCache[int, bool] = FIFOCache(1024)

    async def run(self) -> None:
        async with trio.open_nursery() as nursery:
            while request := await self._socket.recv(4096):
                _, opcode, unique, number, _, _, pid, _ = wire.IN_HEADER.unpack_from(request)
                body = request[wire.IN_HEADER.size :]
                if opcode == wire.BARRIER:
                    self._fast_path.note_barrier(unique)
                elif opcode == wire.INTERRUPT:
                    self._interrupt(*wire.INTERRUPT_IN.unpack_from(body))
                elif opcode == wire.RELEASE:
                    self._locks.handle_closed(number, wire.CLOSE_IN.unpack_from(body)[0])
                else:
                    self._under_way[unique] = trio.CancelScope()
                    nursery.start_soon(self._answer, _Request(opcode, unique, number, pid, body))

    def _interrupt(self, unique: int) -> None:
        if scope := self._under_way.get(unique):
            scope.cancel()
        else:
            self._interrupted[unique] = True

    async def _answer(self, request: _Request) -> None:
        unique, code, body = request.unique, errno.EINTR, b""
        with self._under_way[unique] as scope:
            if self._interrupted.pop(unique, False):
                scope.cancel()
            handler = self._handlers[request.opcode]
            try:
                # Only a wait for a lock expects a signal to end it.
                with trio.CancelScope(shield=request.opcode != wire.SETLKW):
                    code, body = 0, await handler(request)
            except Exception as error:
                code = translate(error).errno
        del self._under_way[unique]
        self._reply(unique, code, body)

    async def _lock_in_time(self, request: _Request) -> bytes:
        """`overdue.watch` would fail the call, and leave its handler to take the lock later."""
        if not self._timeout:
            return await self._lock(request)
        with trio.move_on_after(self._timeout.lock_seconds):
            return await self._lock(request)
        overdue.report(errno.ENOLCK, self._timeout)
        raise os_error(errno.ENOLCK)

    async def _lock(self, request: _Request) -> bytes:
        fh, owner, start, end, kind, pid, flags = wire.LOCK_IN.unpack_from(request.body)
        wanted = Lock(owner, kind, start, end, bool(flags & wire.IS_FLOCK), pid, fh)
        node = self._table.get(request.node)
        if request.opcode == wire.SETLKW:
            with _keeping_enosys():
                await self._locks.set(node, wanted, waits=True)
            return b""
        with self._guard.question(request.pid), _keeping_enosys():
            if request.opcode == wire.SETLK:
                await self._locks.set(node, wanted, waits=False)
                return b""
            rival = await self._locks.find_rival(node, wanted)
        if rival:
            return wire.LOCK_OUT.pack(rival.start, rival.end, rival.kind, rival.pid)
        return wire.LOCK_OUT.pack(0, 0, fcntl.F_UNLCK, 0)

    async def _flush(self, request: _Request) -> bytes:
        fh, owner = wire.CLOSE_IN.unpack_from(request.body)
        try:
            if handle := self._vfs.files.handles.get(fh):
                await self._vfs.io.flush(handle)
                await self._vfs.quirks.after_close(handle, request.pid)
        finally:
            await self._locks.descriptor_closed(request.node, owner)
        return b""

    async def _allocate(self, request: _Request) -> bytes:
        fh, offset, length, mode = wire.FALLOCATE_IN.unpack_from(request.body)
        await self._ranges.allocate(self._handle(fh), mode, offset, length)
        return b""

    async def _seek(self, request: _Request) -> bytes:
        node, where = self._table.get(request.node), wire.LSEEK_IN.unpack_from(request.body)
        with self._guard.question(request.pid):
            return wire.LSEEK_OUT.pack(await self._ranges.seek(node, *where))

    async def _copy(self, request: _Request) -> bytes:
        start, fh, offset, length = wire.COPY_IN.unpack_from(request.body)
        node, target = self._table.get(request.node), self._handle(fh)
        return wire.WRITE_OUT.pack(await self._ranges.copy(node, start, target, offset, length))

    def _handle(self, fh: int) -> Handle:
        if not (handle := self._vfs.files.handles.get(fh)):
            raise os_error(errno.EBADF)
        return handle
