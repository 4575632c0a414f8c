"""Opening files: which read path a handle gets, and what must be fetched or checked first."""

import errno
import os
import stat
import time
from typing import NamedTuple

import trio

from cachefs import logs
from cachefs.cache.eviction import Claim
from cachefs.cache.leases import FH_PASSTHROUGH
from cachefs.errors import SourceChanged, os_error
from cachefs.fs import lmdb, pages
from cachefs.fs.handles import Handle, Handles
from cachefs.fs.metadata import Metadata
from cachefs.fs.nodes import BYPASS, LIVE, OUTDATED, RETIRED, TAINTED, VIRTUAL, Directory, Node
from cachefs.fs.open_files import OpenFile, may_write
from cachefs.fs.prefetch import Prefetcher
from cachefs.fs.rights import Rights
from cachefs.model import CHUNK, Attrs, Who

# A file from an earlier mount is hashed during its open up to this size, which lets that very
# handle be passed through. A larger one is hashed as it is read.
_VERIFY_AT_OPEN_BYTES = 64 * CHUNK


class Opened(NamedTuple):
    fh: int
    keep_pages: bool
    direct: bool = False  # every read and write comes to us


class Opener:
    def __init__(
        self, metadata: Metadata, handles: Handles, prefetcher: Prefetcher, rights: Rights
    ) -> None:
        self._rights = rights
        self._metadata, self._handles, self._prefetcher = metadata, handles, prefetcher
        self._files, self._tree, self._context = metadata.files, metadata.tree, metadata.context
        self._source, self._leases = metadata.source, metadata.context.catalog.leases

    async def open(self, node: Node, flags: int, who: Who) -> Opened:
        """ESTALE makes the kernel look the name up again and retry, once."""
        if flags & os.O_TRUNC and not may_write(flags):
            flags |= os.O_RDWR
        self._check_current(node)
        with self._tree.holding(node):
            is_lock = await self._is_lmdb_lock(node, flags, who)
            if self._metadata.shared:
                await self._rights.check_open(node, flags, who)
                self._files.last_opener[node.id] = who
            if node.flags & LIVE and not is_lock and self._needs_a_look(node):
                await self._metadata.revalidate(node, who)
            self._check_current(node)
            was_open = node.id in self._files.by_node
            with self._files.using(node) as file:
                return await self._open(file, flags, who, is_lock, was_open)

    def register(self, handle: Handle, keep_pages: bool) -> Opened:
        direct = self._files.kernel.maps_direct_files and pages.are_skipped(handle.file)
        return Opened(self._handles.register(handle), keep_pages, direct)

    async def lock_in_memory(
        self, folder: Directory, name: bytes, flags: int, who: Who
    ) -> Node | None:
        """A node for an LMDB lock file that is about to be created, or None for any other file."""
        if not lmdb.opens_lock(flags) or not await self._is_beside_database(folder, name, who):
            return None
        if self._metadata.shared:
            await self._rights.check_may_lock(folder, who)
        now = time.time_ns()
        uid, gid = (who.uid, who.gid) if who else (os.geteuid(), os.getegid())
        mode = stat.S_IFREG | 0o664
        node = self._metadata.new_node(
            folder, name, Attrs(0, 0, now, now, 0, mode, 1, uid, gid, 0, 0, now)
        )
        node.flags = VIRTUAL
        return node

    async def is_new_lock(self, handle: Handle, size: int) -> bool:
        """Whether this truncation is LMDB's, setting up the lock of a database still to be made."""
        node = handle.file.node
        name = lmdb.data_name(node.name)
        if not (name and node.parent and lmdb.opens_lock(handle.flags) and lmdb.sizes_lock(size)):
            return False
        data = await self._metadata.lookup(node.parent, name, handle.who)
        return not handle.file.content.changes and (data is None or not data.attrs.size)

    def _needs_a_look(self, live: Node) -> bool:
        """It may have settled. Or it has a writer, so only a change seen drops its pages."""
        file = self._files.by_node.get(live.id)
        return self._metadata.live.is_due(live) or bool(file and file.writers)

    def _check_current(self, node: Node) -> None:
        if node.flags & RETIRED:
            raise SourceChanged

    async def _open(
        self, file: OpenFile, flags: int, who: Who, is_lock: bool, was_open: bool
    ) -> Opened:
        content, node = file.content, file.node
        content.who = who if flags & os.O_ACCMODE != os.O_WRONLY else content.who or who
        # Pages of a file that left the cache go too, so that what the counters say is so.
        in_cache = was_open or bool(content.entry and content.entry.is_complete)
        if is_lock and file.local is None:
            file.local = bytearray(min(content.attrs.size, lmdb.MAX_LOCK_BYTES))
            node.flags |= TAINTED
        if node.flags & LIVE and not file.writers:
            # Two writers that open at once would each leave the drop to the other.
            node.flags |= OUTDATED
        fetched = 0
        if file.local is None and not may_write(flags):
            fetched = await self._prepare_to_read(file, recheck=was_open)
            self._check_current(node)
        if file.local is None and content.is_whole and not may_write(flags):
            keep_pages = pages.keep_at_open(file, in_cache, file.writers)
            file.publish()
            self._check_current(node)
            if fh := self._leases.open(node.id):
                if fetched and fh & FH_PASSTHROUGH:
                    self._context.count_read(fetched, waited=True)
                elif fetched:
                    file.owe(fetched)
                return Opened(fh, keep_pages)
            # No reply has carried the drop, so the one below must.
            node.flags |= 0 if keep_pages else TAINTED
        handle = self._handles.begin(file, flags, who)
        try:
            self._avoid_passthrough(file, flags)
            if file.local is None and may_write(flags):
                await self._prepare_to_write(handle)
            elif file.local is not None and flags & os.O_TRUNC:
                file.local.clear()
        except BaseException:
            self._handles.end(handle)
            raise
        file.owe(fetched)
        other_writers = file.writers - may_write(flags)
        return self.register(handle, pages.keep_at_open(file, in_cache, other_writers))

    def _avoid_passthrough(self, file: OpenFile, flags: int) -> None:
        """The kernel cannot mix this handle with passed-through ones, so it needs another node."""
        node = file.node
        if not self._leases.state(node.id).passthrough:
            return
        if may_write(flags) and self._files.kernel.is_locked(node.id):
            reason = "refused a writer: a passed-through reader holds a lock (see --no-passthrough)"
            logs.fault(file.content.key(), reason)
            raise os_error(errno.ETXTBSY)
        if node.parent:
            self._files.make_twin(file)
        raise SourceChanged

    async def _prepare_to_read(self, file: OpenFile, recheck: bool) -> int:
        """Returns the file's size if all of it came from the source just now, else 0."""
        content, catalog = file.content, self._context.catalog
        entry, fetched = content.entry, 0
        file.opens += 1
        if entry and not entry.gone:
            catalog.note_use(entry)
        if entry and not entry.gone and entry.exists and entry.is_complete:
            if content.attrs.size <= _VERIFY_AT_OPEN_BYTES:
                await self._prefetcher.load(file, Claim.OPEN)
        elif content.reader and not content.live:
            if recheck:
                await self._metadata.answers.briefly(content.revalidate)
        else:
            self._context.last_miss = trio.current_time()
            await content.open_reader(fetch=Claim.OPEN)
            fetched = content.attrs.size if content.is_whole else 0
        if content.is_whole and content.attrs.size <= CHUNK and file.node.parent:
            self._prefetcher.note_open(file.node.parent, content.who, bool(fetched))
        if not content.is_whole and content.current_entry():
            file.reading.encourage()
        return fetched

    async def _prepare_to_write(self, handle: Handle) -> None:
        file, flags = handle.file, handle.flags
        content = file.content
        if flags & os.O_TRUNC:
            descriptor = await self._handles.writer(handle)
            if file.node.flags & LIVE and not file.node.flags & BYPASS and file.handles == 1:
                # Every byte will be ours, so it does not matter who wrote it a moment ago.
                await self._metadata.refresh_live(file.node, handle.who)
                self._metadata.live.end(file.node)
            with trio.CancelScope(shield=True):
                await file.writing.truncate(descriptor, handle.who, 0)
            return
        try:
            # Many readers open for writing. If they can be served, an outage must not stop them.
            cached = handle.reads and content.entry and content.entry.is_complete
            if cached:
                await self._metadata.answers.briefly(lambda: self._handles.writer(handle))
            else:
                await self._handles.writer(handle)
        except OSError as error:
            # LMDB opens its database for writing by default, even to read it.
            if error.errno != errno.EROFS or not await self._is_database(file.node, handle.who):
                raise
        if handle.reads:
            await self._prepare_to_read(file, recheck=False)

    async def _is_lmdb_lock(self, node: Node, flags: int, who: Who) -> bool:
        if node.flags & VIRTUAL:
            return True
        if not lmdb.opens_lock(flags) or not node.parent:
            return False
        return await self._is_beside_database(node.parent, node.name, who)

    async def _is_beside_database(self, folder: Directory, name: bytes, who: Who) -> bool:
        if not (data_name := lmdb.data_name(name)):
            return False
        data = await self._metadata.lookup(folder, data_name, who)
        return data is not None and await self._is_database(data, who)

    async def _is_database(self, node: Node, who: Who) -> bool:
        if not stat.S_ISREG(node.attrs.mode) or node.attrs.size < lmdb.HEADER_BYTES:
            return False
        with self._files.using(node) as file:
            file.content.who = file.content.who or who
            try:
                return lmdb.is_database(await file.reading.read(0, lmdb.HEADER_BYTES))
            except PermissionError:
                return False
