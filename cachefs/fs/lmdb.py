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

from cachefs.file.handles import Handle
from cachefs.file.io import MAX_LOCAL_BYTES, Io
from cachefs.file.lifecycle import Lifecycle
from cachefs.file.node import Node
from cachefs.file.open_file import OpenFile, OpenFiles
from cachefs.file.reading import Reading
from cachefs.file.state import IN_MEMORY, Event, State
from cachefs.file.writing import Writing
from cachefs.fs.metadata import Metadata
from cachefs.fs.nodes import Name
from cachefs.fs.places import Places
from cachefs.fs.rights import Rights
from cachefs.fs.sightings import Sightings
from cachefs.model import Attrs, Caller, Who, may_write
from cachefs.source.paths import Place
from cachefs.source.source import NameIn, Opened, Source
from cachefs.source.source_file import SourceFile, Watch

_HEADER_BYTES = 32
_MAGIC = (0xBEEFC0DE).to_bytes(4, "little")
_MAGIC_OFFSETS = (12, 16, 24)  # the size of a page header: 32-bit, 64-bit, and LMDB 1.0
_UNWATCHED = Watch(None, stat_after=False)


def _data_name(lock_name: bytes) -> bytes | None:
    """The database that a lock file of this name would belong to."""
    if lock_name == b"lock.mdb":
        return b"data.mdb"
    return lock_name.removesuffix(b"-lock") or None if lock_name.endswith(b"-lock") else None


def _opens_lock(flags: int) -> bool:
    return flags & (os.O_ACCMODE | os.O_TRUNC | os.O_EXCL | os.O_APPEND) == os.O_RDWR


def _holds_no_data(content: bytes | bytearray) -> bool:
    return content.startswith(_MAGIC) or content.count(0) == len(content)


class Lmdb:
    def __init__(
        self,
        places: Places,
        sightings: Sightings,
        metadata: Metadata,
        rights: Rights,
        files: OpenFiles,
        lifecycle: Lifecycle,
        reading: Reading,
        writing: Writing,
        io: Io,
        source: Source,
    ) -> None:
        self._places, self._sightings, self._metadata = places, sightings, metadata
        self._rights, self._files, self._lifecycle = rights, files, lifecycle
        self._reading, self._writing, self._io, self._source = reading, writing, io, source
        self._are_locks: LRUCache[tuple[int, ...], bool] = LRUCache(4096)  # by version
        metadata.may_be_made_here = lambda at: _data_name(at[1]) in at[0].children

    async def before_create(self, at: Name, flags: int, caller: Caller) -> Node | None:
        """A node for a lock file that is about to be created, or None for any other file."""
        if not _opens_lock(flags) or not await self._is_beside_database(at, caller):
            return None
        await self._rights.check_may_create(at[0], caller)
        who, now, mode = caller.who, time.time_ns(), stat.S_IFREG | 0o664
        uid, gid = (who.uid, who.gid) if who else (os.geteuid(), os.getegid())
        node = self._sightings.new_node(at, Attrs(0, 0, now, now, 0, mode, 1, uid, gid, 0, 0, now))
        self._lifecycle.apply(node, Event.MADE_VIRTUAL)
        return node

    async def before_open(self, file: OpenFile, flags: int, caller: Caller) -> None:
        """The first opener decides, because all must share the same bytes."""
        node = file.node
        if not _opens_lock(flags) or not node.parent or node.state in IN_MEMORY:
            return
        if not await self._is_beside_database((node.parent, node.name), caller):
            return
        await self._source.link.unless_away(lambda: self._writing.stamp(file))
        is_lock = await self._holds_a_lock(file, caller.who)
        if is_lock and not file.handles and not self._files.has_handles(file):
            self._lifecycle.offer(file.node, Event.MADE_LOCAL)
            if file.state is State.LOCAL:
                file.local[:] = bytes(file.attrs.size)

    async def before_write(self, handle: Handle) -> None:
        """Also before fsync. LMDB changes its lock file only through a mapping."""
        file = self._io.file_of(handle)
        if file.state in IN_MEMORY and may_write(handle.flags):
            async with file.gate.change():
                if file.state in IN_MEMORY:
                    await self._expose(file, handle)

    async def before_close(self, handle: Handle) -> None:
        file = self._io.file_of(handle)
        if file.state in IN_MEMORY and file.writers == 1 and not _holds_no_data(file.local):
            await self.before_write(handle)

    async def opens_to_write_in_vain(self, node: Node, who: Who) -> bool:
        """LMDB opens its database for writing by default, even to read it."""
        if not stat.S_ISREG(node.attrs.mode) or node.attrs.size < _HEADER_BYTES:
            return False
        with self._files.holding(node) as file, contextlib.suppress(PermissionError):
            file.who = file.who or who
            header = await self._reading.read(file, 0, _HEADER_BYTES)
            return any(header[offset : offset + 4] == _MAGIC for offset in _MAGIC_OFFSETS)
        return False

    async def _is_beside_database(self, at: Name, caller: Caller) -> bool:
        if not (data_name := _data_name(at[1])):
            return False
        data = await self._metadata.lookup(at[0], data_name, caller)
        return data is not None and await self.opens_to_write_in_vain(data, caller.who)

    async def _holds_a_lock(self, file: OpenFile, who: Who) -> bool:
        """While the source is away it is taken to, so that a cached database still opens."""
        version = file.attrs.version

        async def look() -> None:
            with contextlib.suppress(PermissionError):
                reader, _ = await self._places.reach(
                    file.node, lambda place: self._source.open(who, place, os.O_RDONLY), True
                )
                with contextlib.closing(reader):
                    content = await reader.read(0, len(_MAGIC), expected=0)
                    if not any(content):
                        content = await reader.read(0, file.attrs.size, expected=0)
                self._are_locks[version] = _holds_no_data(content)

        if 0 < file.attrs.size <= MAX_LOCAL_BYTES and version not in self._are_locks:
            await self._source.link.unless_away(look)
        return file.attrs.size <= MAX_LOCAL_BYTES and self._are_locks.get(version, True)

    async def _expose(self, file: OpenFile, handle: Handle) -> None:
        writer = await self._open_on_source(file, handle)
        try:
            while True:
                sent, done = bytes(file.local), 0
                found = await writer.stat(False)
                await writer.truncate(len(sent), _UNWATCHED)
                while done < len(sent):
                    done += (await writer.write(done, sent[done:], False, _UNWATCHED)).length
                if sent == bytes(file.local):  # mapped pages may arrive meanwhile
                    break
        except BaseException:
            writer.close()
            raise
        self._io.attach(handle, writer)
        handle.is_unflushed = True
        self._lifecycle.apply(file.node, Event.EXPOSED, found._replace(size=len(sent)))
        file.local.clear()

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
            return (await self._places.reach(node.parent, create, True)).file
        return (await self._places.reach(node, open_existing, True)).file
