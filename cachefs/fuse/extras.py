"""The requests that pyfuse3 has no handlers for. The front sends them here, in order."""

import errno
import fcntl
import itertools
import os
import socket
from collections.abc import Callable
from typing import NamedTuple

import trio
from cachetools import FIFOCache

from cachefs.errors import os_error
from cachefs.file.handles import Handle
from cachefs.file.lock_table import Lock
from cachefs.fs.vfs import Vfs
from cachefs.fuse import overdue
from cachefs.fuse.guard import Guard, translate
from cachefs.native import wire
from cachefs.native.fast_path import FastPath
from cachefs.system.request_timeout import RequestTimeout

Reply = Callable[[int, int, bytes], None]


class _Request(NamedTuple):
    opcode: int
    unique: int
    node: int
    pid: int
    body: bytes


class Extras:
    def __init__(
        self,
        link: socket.socket,
        reply: Reply,
        front: FastPath,
        vfs: Vfs,
        guard: Guard,
        timeout: RequestTimeout | None,
    ) -> None:
        self._timeout = timeout
        self._socket = trio.socket.from_stdlib_socket(link)
        self._reply, self._front, self._guard = reply, front, guard
        self._vfs, self._tree, self._ranges = vfs, vfs.tree, vfs.file.ranges
        self.claim_locks, self.unclaim_locks = front.claim_locks, front.unclaim_locks
        self.watch_closes, self.unwatch_closes = front.watch_closes, front.unwatch_closes
        self.locks = vfs.make_locks(self)
        self._handlers = {
            **dict.fromkeys((wire.GETLK, wire.SETLK, wire.SETLKW), self._lock_in_time),
            wire.FLUSH: self._flush,
            wire.FALLOCATE: self._allocate,
            wire.LSEEK: self._seek,
            wire.COPY_FILE_RANGE: self._copy,
        }
        self._under_way: dict[int, trio.CancelScope] = {}
        # Another thread of the front may deliver an interrupt before its request.
        self._interrupted: FIFOCache[int, bool] = FIFOCache(1024)
        self._barriers: dict[int, trio.Event] = {}
        self._tokens = itertools.count(1)

    async def catch_up(self) -> None:
        self._barriers[token := next(self._tokens)] = passed = trio.Event()
        try:
            await self._front.send_barrier(token)
            await passed.wait()
        finally:
            del self._barriers[token]

    async def run(self) -> None:
        async with trio.open_nursery() as nursery:
            while request := await self._socket.recv(4096):
                _, opcode, unique, number, _, _, pid, _ = wire.IN_HEADER.unpack_from(request)
                body = request[wire.IN_HEADER.size :]
                if opcode == wire.BARRIER:
                    self._barriers.get(unique, trio.Event()).set()
                elif opcode == wire.INTERRUPT:
                    self._interrupt(*wire.INTERRUPT_IN.unpack_from(body))
                elif opcode == wire.RELEASE:
                    self.locks.handle_closed(number, wire.CLOSE_IN.unpack_from(body)[0])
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
        node = self._tree.get(request.node)
        if request.opcode == wire.SETLKW:
            await self.locks.set(node, wanted, waits=True)
            return b""
        with self._guard.question(request.pid):
            if request.opcode == wire.SETLK:
                await self.locks.set(node, wanted, waits=False)
                return b""
            rival = await self.locks.find_rival(node, wanted)
        if rival:
            return wire.LOCK_OUT.pack(rival.start, rival.end, rival.kind, rival.pid)
        return wire.LOCK_OUT.pack(0, 0, fcntl.F_UNLCK, 0)

    async def _flush(self, request: _Request) -> bytes:
        fh, owner = wire.CLOSE_IN.unpack_from(request.body)
        try:
            if handle := self._vfs.file.handles.get(fh):
                await self._vfs.flush(handle)
                if handle.flags & os.O_ACCMODE == os.O_RDWR:
                    await self.locks.end_hdf5_lock(self._tree.get(request.node), fh, request.pid)
        finally:
            await self.locks.descriptor_closed(request.node, owner)
        return b""

    async def _allocate(self, request: _Request) -> bytes:
        fh, offset, length, mode = wire.FALLOCATE_IN.unpack_from(request.body)
        await self._ranges.allocate(await self._writer(fh), mode, offset, length)
        return b""

    async def _seek(self, request: _Request) -> bytes:
        node, where = self._tree.get(request.node), wire.LSEEK_IN.unpack_from(request.body)
        with self._guard.question(request.pid):
            return wire.LSEEK_OUT.pack(await self._ranges.seek(node, *where))

    async def _copy(self, request: _Request) -> bytes:
        start, fh, offset, length = wire.COPY_IN.unpack_from(request.body)
        node, target = self._tree.get(request.node), await self._writer(fh)
        return wire.WRITE_OUT.pack(await self._ranges.copy(node, start, target, offset, length))

    async def _writer(self, fh: int) -> Handle:
        if not (handle := self._vfs.file.handles.get(fh)):
            raise os_error(errno.EBADF)
        await self._vfs.lmdb.before_write(handle)
        return handle
