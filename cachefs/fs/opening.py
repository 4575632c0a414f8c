"""Opening files: which read path a handle gets, and what must be fetched or checked first."""

import contextlib
import errno
import functools
import os
from typing import NamedTuple

import trio

from cachefs.cache.catalog import Catalog
from cachefs.cache.disk import Disk, DiskHung
from cachefs.cache.eviction import Claim
from cachefs.errors import SourceChanged
from cachefs.file.changes import Changes
from cachefs.file.copies import Copies
from cachefs.file.fetching import Fetching
from cachefs.file.filling import Filling
from cachefs.file.handles import Handle
from cachefs.file.io import Io
from cachefs.file.lifecycle import Lifecycle
from cachefs.file.node import Kernel, Node
from cachefs.file.open_file import OpenFile, OpenFiles
from cachefs.file.pages import PageCache
from cachefs.file.state import CACHING, FOLLOWS_SOURCE, IN_MEMORY, RETIRED, Event, State
from cachefs.file.traffic import Traffic
from cachefs.fs.lmdb import Lmdb
from cachefs.fs.metadata import Metadata
from cachefs.fs.passes import Passes
from cachefs.fs.prefetch import Prefetcher
from cachefs.fs.rights import Rights
from cachefs.fs.second_tries import SecondTries
from cachefs.model import CHUNK, NEVER, Caller, may_read, may_write
from cachefs.native.index import FH_PASSTHROUGH, Index, joined_to
from cachefs.source.link import Link

# A file from an earlier mount is hashed during its open up to this size, which lets that very
# handle be passed through. A larger one is hashed as it is read.
_VERIFY_AT_OPEN_BYTES = 64 * CHUNK


class Opened(NamedTuple):
    fh: int
    direct: bool = False  # every read and write comes to us


class Opener:
    def __init__(
        self,
        metadata: Metadata,
        rights: Rights,
        passes: Passes,
        second_tries: SecondTries,
        lmdb: Lmdb,
        prefetcher: Prefetcher,
        files: OpenFiles,
        lifecycle: Lifecycle,
        copies: Copies,
        changes: Changes,
        fetching: Fetching,
        filling: Filling,
        pages: PageCache,
        io: Io,
        traffic: Traffic,
        catalog: Catalog,
        index: Index,
        disk: Disk,
        link: Link,
        kernel: Kernel,
    ) -> None:
        self._metadata, self._rights, self._second_tries = metadata, rights, second_tries
        self._lmdb, self._prefetcher, self._files = lmdb, prefetcher, files
        self._lifecycle, self._copies, self._changes = lifecycle, copies, changes
        self._fetching, self._filling, self._pages, self._io = fetching, filling, pages, io
        self._traffic, self._catalog, self._index = traffic, catalog, index
        self._disk, self._link, self._kernel, self._passes = disk, link, kernel, passes

    async def open(self, node: Node, flags: int, caller: Caller) -> Opened:
        if flags & os.O_TRUNC and not may_write(flags):
            flags |= os.O_RDWR
        if caller.insists and (node.state in RETIRED or may_write(flags)):
            await self._second_tries.revive(node)
        known = self._files.get(node)
        was_open = known is not None and known.is_loaded
        self._second_tries.check(node, may_write(flags), caller)
        with self._files.holding(node) as file:
            attrs, allowed_at = file.attrs, await self._check_right(node, file, flags, caller)
            opened = await self._open(node, file, flags, caller, was_open)
            if file.attrs.size != attrs.size:
                self._kernel.expire_attrs(node.id)
            if caller.who:
                self._passes.note_open(caller.who, node, attrs, allowed_at)
            return opened

    def hand_over(self, handle: Handle) -> Opened:
        file = self._io.file_of(handle)
        handle.is_direct = self._kernel.maps_direct_files and _skips_pages(file, file.writers)
        return Opened(self._io.hand_over(handle), handle.is_direct)

    async def _check_right(self, node: Node, file: OpenFile, flags: int, caller: Caller) -> float:
        if not caller.who:
            await self._rights.check_mounters_open(file, flags, caller)
            return NEVER
        allowed_at = await self._rights.check_open(file.node, flags, caller)
        self._files.last_opener[node.id] = caller.who
        return allowed_at

    async def _open(
        self, node: Node, file: OpenFile, flags: int, caller: Caller, was_open: bool
    ) -> Opened:
        file.who = caller.who if may_read(flags) else file.who or caller.who
        await self._bring_up_to_date(file, caller)
        # Pages of a file that left the cache go too, so that what the counters say is so.
        if not was_open and not (file.entry and file.entry.is_complete):
            if not file.handles and file.state in CACHING:
                self._pages.mark_stale(file.node)
        await self._lmdb.before_open(file, flags, caller)
        fetched = 0
        if not may_write(flags) and file.state not in IN_MEMORY:
            fetched = await self._prepare_to_read(file, caller, recheck=was_open)
            if not fetched and file.cached and file.cached.is_complete:
                self._traffic.count_cached_open(file.attrs.size)
            if fh := await self._open_natively(node, file, caller):
                if fetched and fh & FH_PASSTHROUGH:
                    self._traffic.count_read(fetched, waited=True)
                elif fetched:
                    self._index.count_fetched(node.id, fetched)
                return Opened(fh)
        joins = self._second_tries.may_join_passthrough(node, flags, caller)
        if file.node is not node and not joins:
            raise SourceChanged
        handle = self._io.begin(file, flags, caller.who)
        try:
            if not joins:
                self._second_tries.leave_passthrough(file, caller)
            await self._prepare_handle(handle, file, caller)
        except BaseException:
            self._io.abandon(handle)
            raise
        if joins:
            handle.is_direct = True
            return Opened(joined_to(self._io.hand_over(handle), self._index.open(node.id)), True)
        self._index.count_fetched(node.id, fetched)
        return self.hand_over(handle)

    async def _bring_up_to_date(self, file: OpenFile, caller: Caller) -> None:
        # It may have rested. Or it has a writer, so only a change that we see drops its pages.
        has_rested = not self._changes.seconds_to_rest(file.node)
        if is_asked := self._metadata.is_in_doubt(file.node, is_cached=False):
            await self._clear_doubt(file, caller)
        elif has_rested or (file.state in FOLLOWS_SOURCE and file.writers):
            await self._metadata.revalidate(file.node, caller.who)
        if self._files.is_passed_through(file):
            await self._copies.check_seal(file)
        await self._copies.load(file)
        if not is_asked and self._metadata.is_in_doubt(file.node, bool(file.cached or file.reader)):
            await self._clear_doubt(file, caller)
        await self._settle_doubts(file)

    async def _clear_doubt(self, file: OpenFile, caller: Caller) -> None:
        await self._metadata.clear_doubt(file.node, caller.who)
        if not caller.insists:
            self._second_tries.check(file.node, False, caller)

    async def _settle_doubts(self, file: OpenFile) -> None:
        if file.check is not None or (file.cached and file.cached.is_unconfirmed):
            await self._link.unless_lost(lambda: self._changes.confirm(file))

    def _check_current(self, file: OpenFile, caller: Caller) -> None:
        """A second try that meets a rewrite gets what an open just before it would have."""
        if file.state in RETIRED and not caller.insists:
            raise SourceChanged

    async def _open_natively(self, node: Node, file: OpenFile, caller: Caller) -> int:
        backing = None
        for _ in range(2):
            self._check_current(file, caller)
            if not file.is_whole or self._disk.hangs:
                break
            await self._pages.make_current(file)
            self._pages.mark_used(file.node)
            file.changed()
            self._check_current(file, caller)
            may_join = file.node is node or self._index.delegation(node.id).passthrough
            if not (may_join and file.is_whole and file.cached):
                break
            if fh := self._index.open(node.id, backing):
                return fh
            if not self._index.passthrough:
                break
            with contextlib.suppress(DiskHung):
                open_backing = functools.partial(self._index.open_backing, file.cached.id)
                backing = await self._disk.run(open_backing)
        return 0

    async def _prepare_handle(self, handle: Handle, file: OpenFile, caller: Caller) -> None:
        flags, writes = handle.flags, may_write(handle.flags)
        if writes and file.state not in IN_MEMORY:
            await self._prepare_to_write(handle, file, caller)
        elif flags & os.O_TRUNC:
            file.local.clear()
        is_direct = self._kernel.maps_direct_files and _skips_pages(file, file.writers)
        if not is_direct:
            if _skips_pages(file, file.writers - writes):
                self._pages.mark_stale(file.node)
            await self._pages.make_current(file)
        self._check_current(file, caller)

    async def _prepare_to_read(self, file: OpenFile, caller: Caller, recheck: bool) -> int:
        """Returns the file's size if all of it came from the source just now, else 0."""
        entry, fetched = file.cached, 0
        file.opens += 1
        if entry:
            self._catalog.note_use(entry, file.opens == 1)
        if entry and entry.is_complete and not self._disk.hangs:
            if not entry.is_whole and file.attrs.size <= _VERIFY_AT_OPEN_BYTES:
                await self._filling.load_all(file, Claim.OPEN)
        elif not file.reader:
            self._traffic.note_wait()
            asked = trio.current_time()
            await self._fetching.connect(file, Claim.OPEN, caller.insists)
            self._metadata.note_opened(file.node, asked)
            fetched = file.attrs.size if file.is_whole else 0
        elif recheck and file.state is State.STABLE and not caller.insists:
            await self._link.unless_away(lambda: self._recheck(file))
        await self._settle_doubts(file)
        if file.is_whole and file.attrs.size <= CHUNK and file.node.parent:
            self._prefetcher.note_open(file.node.parent, file.who, bool(fetched))
        if not file.is_whole and self._copies.current(file):
            self._filling.encourage(file)
        return fetched

    async def _recheck(self, file: OpenFile) -> None:
        """An open that needs the source anyway starts on the version that is there now."""
        async with file.gate.fetch():
            if file.reader:
                found = await file.reader.stat(True)
                await self._changes.notice(file, found)
                if not found.nlink:
                    self._second_tries.doubt_names(file.node)
                    raise SourceChanged

    async def _prepare_to_write(self, handle: Handle, file: OpenFile, caller: Caller) -> None:
        async def open_writer() -> None:
            await self._io.writer(handle, insist=caller.insists)
            await self._io.prepare_for_mapping(handle)

        if handle.flags & os.O_TRUNC:
            await open_writer()
            return await self._empty(handle, file, caller)
        try:
            # Many readers open for writing. If they can be served, an outage must not stop them.
            if may_read(handle.flags) and file.entry and file.entry.is_complete:
                await self._link.unless_away(open_writer)
            else:
                await open_writer()
        except OSError as error:
            is_read_only = error.errno == errno.EROFS
            if not (
                is_read_only and await self._lmdb.opens_to_write_in_vain(file.node, caller.who)
            ):
                raise
        if may_read(handle.flags):
            await self._prepare_to_read(file, caller, recheck=False)

    async def _empty(self, handle: Handle, file: OpenFile, caller: Caller) -> None:
        self._check_current(file, caller)
        # Kernels before 5.18 keep the pages of a file that an open truncates.
        self._pages.mark_stale(file.node)
        await self._pages.make_current(file)
        if file.state is State.SETTLING and file.handles == 1:
            # Every byte will be ours, so it does not matter who wrote it a moment ago.
            self._lifecycle.apply(file.node, Event.RESTED)
        with trio.CancelScope(shield=True):
            await self._io.truncate(handle, 0)


def _skips_pages(file: OpenFile, writers: int) -> bool:
    """Whether a handle must see each change made elsewhere. Beside writers, that takes a drop."""
    return file.state is State.BYPASSED or (file.state in FOLLOWS_SOURCE and not writers)
