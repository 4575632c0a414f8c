"""All that is special to LMDB.

Its lock file is shared memory for one machine, which even readers write. So beside a database
its bytes stay in memory, and the source's lock file is left alone. That is a guess. Once a file
is used as LMDB never uses its lock, it is *exposed*: its bytes go to the source.
"""

import contextlib
import os
import stat
import time
from collections.abc import Awaitable

from cachetools import LRUCache

from cachefs.access.access import Access
from cachefs.file.files import Files
from cachefs.file.handles import Handle
from cachefs.file.memory import MOST_BYTES
from cachefs.file.open_file import OpenFile
from cachefs.inodes.node import Name, Node
from cachefs.inodes.states import IN_MEMORY, Event, State
from cachefs.model import Attrs, Caller, Who, may_write
from cachefs.namespace.namespace import Namespace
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
_UNWATCHED = Watch(None, stat_after=False)


def _opens_lock(flags: int) -> bool:
    return flags & (os.O_ACCMODE | os.O_TRUNC | os.O_EXCL | os.O_APPEND) == os.O_RDWR


def _holds_no_data(content: bytes | bytearray) -> bool:
    return content.startswith(_MAGIC) or content.count(0) == len(content)


class Lmdb(Quirk):
    """Decides which files are lock files, and owns that verdict on each version."""

    def __init__(self, files: Files, namespace: Namespace, access: Access, source: Source) -> None:
        self._files, self._paths, self._namespace = files, files.inodes.paths, namespace
        self._permissions, self._source = access.permissions, source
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

    async def before_close(self, handle: Handle) -> None:
        file = handle.file
        if (
            file.memory.is_used
            and file.handles.writers == 1
            and not _holds_no_data(file.memory.data)
        ):
            await self.before_write(handle)

    async def opens_to_write_in_vain(self, node: Node, who: Who) -> bool:
        """LMDB opens its database for writing by default, even to read it."""
        if not stat.S_ISREG(node.attrs.mode) or node.attrs.size < _HEADER_BYTES:
            return False
        with self._files.holding(node) as file, contextlib.suppress(PermissionError):
            file.source.act_as(file.source.who or who)
            header = await file.fetcher.read(0, _HEADER_BYTES)
            return any(header[offset : offset + 4] == _MAGIC for offset in _MAGIC_OFFSETS)
        return False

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
        writer = await self._open_on_source(file, handle)
        try:
            while True:
                sent, done = bytes(file.memory.data), 0
                found = await writer.stat(False)
                await writer.truncate(len(sent), _UNWATCHED)
                while done < len(sent):
                    done += (await writer.write(done, sent[done:], False, _UNWATCHED)).length
                if sent == bytes(file.memory.data):  # mapped pages may arrive meanwhile
                    break
        except BaseException:
            writer.close()
            raise
        handle.attach(writer)
        handle.note_write()
        file.apply(Event.EXPOSED, found._replace(size=len(sent)))
        file.memory.truncate(0)

    async def _open_on_source(self, file: OpenFile, handle: Handle) -> SourceFile:
        node, who, flags = file.node, handle.who, handle.flags & os.O_ACCMODE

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

        if node.state is State.VIRTUAL and node.parent:
            return (await self._paths.reach(node.parent, create, True)).file
        return (await self._paths.reach(node, open_existing, True)).file
