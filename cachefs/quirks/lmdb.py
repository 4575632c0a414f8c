"""All that is special to LMDB.

Its lock file is shared memory for one machine, which even readers write. So beside a database
its bytes stay in memory, and the source's lock file is left alone. That is a guess. Once a file
is used as LMDB never uses its lock, it is *exposed*: its bytes go to the source.

A writer must know of all other users, and knows only those of its mount. Each user holds byte 0 of
the lock file, shared. So before the database is first written, the mount takes that byte on the
source for itself, and exposes the lock file: whoever has waited for the byte goes on from that.
"""

import contextlib
import errno
import functools
import os
import stat
import struct
import time
import weakref
from collections.abc import Awaitable

import trio
from cachetools import LRUCache

from cachefs import logs
from cachefs.access.access import Access
from cachefs.errors import os_error
from cachefs.file.files import Files
from cachefs.file.handles import Handle
from cachefs.file.memory import MOST_BYTES
from cachefs.file.open_file import OpenFile
from cachefs.inodes.node import ROOT, Directory, Name, Node
from cachefs.inodes.states import IN_MEMORY, Event, State
from cachefs.locks.locks import Locks
from cachefs.locks.table import Lock
from cachefs.model import Attrs, Bytes, Caller, Who, may_read, may_write
from cachefs.namespace.namespace import Namespace
from cachefs.native.writes import Terms
from cachefs.quirks import formats
from cachefs.quirks.quirk import Quirk
from cachefs.source.opening import Opened
from cachefs.source.paths import Place
from cachefs.source.source import Source
from cachefs.source.source_file import SourceFile, Watch
from cachefs.source.targets import NameIn

_HEADER_BYTES = 32
_MAGIC = (0xBEEFC0DE).to_bytes(4, "little")
_MAGIC_OFFSETS = (12, 16, 24)  # the size of a page header: 32-bit, 64-bit, and LMDB 1.0
# From the magic of a 64-bit database's two first pages: its page size, and that page's commit.
_META = struct.Struct("=24xI100xQ")
# In a lock file of version 1 the last commit follows a mutex.
_LOCK_V1, _MUTEX_BYTES = b"\1\0", 48 if os.uname().machine == "aarch64" else 40
_UNWATCHED = Watch(None, stat_after=False)


def _opens_lock(flags: int) -> bool:
    return flags & (os.O_ACCMODE | os.O_TRUNC | os.O_EXCL | os.O_APPEND) == os.O_RDWR


def _holds_no_data(content: bytes | bytearray) -> bool:
    return content.startswith(_MAGIC) or content.count(0) == len(content)


def _magic_offset(header: Bytes) -> int | None:
    return next((at for at in _MAGIC_OFFSETS if header[at : at + 4] == _MAGIC), None)


async def _misses_a_commit(lock: OpenFile, database: SourceFile, magic_at: int) -> bool:
    """Whether one was made outside the mount since its first user here opened the database."""
    if magic_at % 8:
        return False
    first = await database.read(magic_at, _META.size, expected=0, sync=True)
    page_size, commit = _META.unpack(first.ljust(_META.size, b"\0"))
    second = await database.read(page_size + magic_at, _META.size, expected=0, sync=True)
    commits: tuple[int, int] = commit, _META.unpack(second.ljust(_META.size, b"\0"))[1]
    await lock.pages.write_back()
    at = 8 + _MUTEX_BYTES * (lock.memory.data[4:6] == _LOCK_V1)
    return int.from_bytes(lock.memory.data[at : at + 8], "little") < max(commits)


class Lmdb(Quirk):
    """Decides which files are lock files and which handles may write, and owns those verdicts."""

    def __init__(
        self, files: Files, namespace: Namespace, access: Access, locks: Locks, source: Source
    ) -> None:
        self._files, self._paths, self._namespace = files, files.inodes.paths, namespace
        self._permissions, self._locks, self._source = access.permissions, locks, source
        # A mapping's writer may miss the error, and some pages of a commit are worse than none.
        self._refused: weakref.WeakSet[Handle] = weakref.WeakSet()
        # A lock file's handle must not close while another's write works through it.
        self._in_use: weakref.WeakKeyDictionary[Handle, trio.Lock] = weakref.WeakKeyDictionary()
        self._are_locks: LRUCache[tuple[int, ...], bool] = LRUCache(4096)

    async def before_create(self, at: Name, flags: int, caller: Caller) -> Node | None:
        """A node for a lock file that is about to be created, or None for any other file."""
        if not _opens_lock(flags) or not await self._is_beside_database(at, caller):
            return None
        await self._permissions.check_may_create(at[0], caller)
        who, now, mode = caller.who, time.time_ns(), stat.S_IFREG | 0o664
        uid, gid = (who.uid, who.gid) if who else (os.geteuid(), os.getegid())
        node = self._namespace.dentries.new_node(
            at, Attrs(0, 0, now, now, 0, mode, 1, uid, gid, 0, 0, now)
        )
        self._files.lifecycle.apply(node, Event.MADE_VIRTUAL)
        return node

    async def before_open(self, file: OpenFile, flags: int, caller: Caller) -> None:
        """The first opener decides, because all must share the same bytes."""
        node = file.node
        if not _opens_lock(flags) or not node.parent or node.state in IN_MEMORY:
            return
        if not await self._is_beside_database((node.parent, node.name), caller):
            return
        await self._source.link.unless_away(file.writes.stamp)
        is_lock = await self._holds_a_lock(file, caller.who)
        if is_lock and not file.handles.count and not file.handles.any():
            file.offer(Event.MADE_LOCAL)
            if file.state is State.LOCAL:
                file.memory.truncate(0)
                file.memory.truncate(file.attrs.size)

    async def before_write(self, handle: Handle) -> None:
        """Also before fsync. LMDB changes its lock file only through a mapping."""
        file = handle.file
        if file.memory.is_used and may_write(handle.flags):
            async with file.lock.exclusive():
                if file.memory.is_used:
                    await self._expose(file, handle)

    async def before_store(self, handle: Handle, data: Bytes) -> None:
        if may_read(handle.flags) and handle not in self._refused:
            if not await self._keep_others_out(handle, data):
                self._refused.add(handle)
        if handle in self._refused:
            path = self._paths.key_of(self._files.inodes.table.path(handle.file.node))
            logs.fault(path, "refused a write: this LMDB is or was in use outside the mount")
            handle.file.pages.mark_stale()
            raise os_error(errno.EBUSY)

    async def before_close(self, handle: Handle) -> None:
        file = handle.file
        if (
            file.memory.is_used
            and file.handles.writers == 1
            and not _holds_no_data(file.memory.data)
        ):
            await self.before_write(handle)
        while (turn := self._in_use.get(handle)) and turn.locked():
            async with turn:
                pass

    async def opens_to_write_in_vain(self, node: Node, who: Who) -> bool:
        """LMDB opens its database for writing by default, even to read it."""
        if not stat.S_ISREG(node.attrs.mode) or node.attrs.size < _HEADER_BYTES:
            return False
        with self._files.holding(node) as file, contextlib.suppress(PermissionError):
            file.source.act_as(file.source.who or who)
            return _magic_offset(await file.fetcher.read(0, _HEADER_BYTES)) is not None
        return False

    def _find_user(self, data: Node) -> tuple[Handle, Lock] | None:
        """Who holds byte 0 of what would be this database's lock file, unless others are out."""
        folder: Node | None = data.parent
        name, table = data.name, self._files.inodes.table
        if not folder and (path := table.last_seen(data)):  # a newer version has its name
            *steps, name = path.split(b"/")
            folder = table.get(ROOT)
            for step in steps:
                folder = folder.children.get(step) if isinstance(folder, Directory) else None
        if not isinstance(folder, Directory):
            return None
        for node in filter(None, map(folder.children.get, formats.lock_names(name))):
            for lock in self._locks.on_range(node, 0, 0):
                handle = self._files.handles.get(lock.fh)
                if handle and may_write(handle.flags) and not lock.is_sole:
                    return handle, lock
        return None

    async def _keep_others_out(self, writer: Handle, data: Bytes) -> bool:
        """False if another user is in the way."""
        if not self._find_user(writer.file.node):
            return True
        database = writer.file.source.past_locks(await writer.writer())
        magic_at = _magic_offset(await database.read(0, _HEADER_BYTES, expected=0) or data)
        while magic_at and (user := self._find_user(writer.file.node)):
            handle, lock = user
            async with self._in_use.setdefault(handle, trio.Lock()):
                if self._find_user(writer.file.node) != user:
                    continue
                if handle.file.memory.is_used:
                    await self._connect(handle)
                publish = functools.partial(self._publish, handle, database, magic_at)
                if not await self._locks.make_sole(handle, lock, publish):
                    return False
        return True

    async def _publish(self, handle: Handle, database: SourceFile, magic_at: int) -> bool:
        if handle.file.memory.is_used and await _misses_a_commit(handle.file, database, magic_at):
            return False
        await self.before_write(handle)
        return True

    async def _is_beside_database(self, at: Name, caller: Caller) -> bool:
        if not (data_name := formats.locked_by(at[1])):
            return False
        data = await self._namespace.lookups.lookup(at[0], data_name, caller)
        return data is not None and await self.opens_to_write_in_vain(data, caller.who)

    async def _holds_a_lock(self, file: OpenFile, who: Who) -> bool:
        """While the source is away it is taken to, so that a cached database still opens."""
        version = file.attrs.version

        async def look() -> None:
            with contextlib.suppress(PermissionError):
                reader, _ = await self._paths.reach(
                    file.node, lambda place: self._source.open(who, place, os.O_RDONLY), True
                )
                with contextlib.closing(reader):
                    content = await reader.read(0, len(_MAGIC), expected=0)
                    if not any(content):
                        content = await reader.read(0, file.attrs.size, expected=0)
                self._are_locks[version] = _holds_no_data(content)

        if 0 < file.attrs.size <= MOST_BYTES and version not in self._are_locks:
            await self._source.link.unless_away(look)
        return file.attrs.size <= MOST_BYTES and self._are_locks.get(version, True)

    async def _expose(self, file: OpenFile, handle: Handle) -> None:
        await self._connect(handle)
        writer = file.source.past_locks(await handle.writer(appending=False))
        while True:
            sent, done = bytes(file.memory.data), 0
            found = await writer.stat(False)
            await writer.truncate(len(sent), _UNWATCHED)
            while done < len(sent):
                done += (await writer.write(done, sent[done:], Terms(found.pack()))).written
            if sent == bytes(file.memory.data):  # mapped pages may arrive meanwhile
                break
        handle.note_write()
        file.apply(Event.EXPOSED, found._replace(size=len(sent)))
        file.memory.truncate(0)

    async def _connect(self, handle: Handle) -> None:
        """Give a handle of a file in memory its descriptor on the source."""
        node, who, flags = handle.file.node, handle.who, handle.flags & os.O_ACCMODE

        async def create(place: Place) -> Opened:
            at = NameIn(place, node.name)
            try:
                return await self._source.create(who, at, flags, node.attrs.mode, 0)
            except FileExistsError:
                if opened := await self._source.open_name(who, at, flags):
                    return opened
                raise

        def open_existing(place: Place) -> Awaitable[Opened]:
            return self._source.open(who, place, flags)

        if handle.descriptors:
            return
        if node.state is State.VIRTUAL and node.parent:
            opened = await self._paths.reach(node.parent, create, True)
        else:
            opened = await self._paths.reach(node, open_existing, True)
        with contextlib.closing(opened.file):
            if not handle.descriptors:
                handle.attach(opened.file.share())
