"""What must be checked or fetched before an open returns."""

import contextlib
import functools

import trio

from cachefs.cache.cache import Cache
from cachefs.cache.disk import DiskHung
from cachefs.cache.eviction import Claim
from cachefs.file.open_file import OpenFile
from cachefs.inodes.node import Node
from cachefs.inodes.states import FOLLOWS_SOURCE, State
from cachefs.model import CHUNK, Caller
from cachefs.namespace.namespace import Namespace
from cachefs.native.index import FH_PASSTHROUGH
from cachefs.source.link import Link
from cachefs.transfer.siblings import Siblings
from cachefs.transfer.traffic import Traffic
from cachefs.vfs.estale_retry import EstaleRetry, check_current

# A file from an earlier mount is hashed during its open up to this size, which lets that very
# handle be passed through. A larger one is hashed as it is read.
_VERIFY_AT_OPEN_BYTES = 64 * CHUNK


class Preparer:
    """Makes a file's version sure and its first bytes ready, for `Opener`."""

    def __init__(
        self,
        namespace: Namespace,
        retry: EstaleRetry,
        siblings: Siblings,
        traffic: Traffic,
        cache: Cache,
        link: Link,
    ) -> None:
        self._refresher, self._dentries = namespace.refresher, namespace.dentries
        self._retry, self._siblings, self._traffic = retry, siblings, traffic
        self._cache, self._link = cache, link

    async def bring_up_to_date(self, file: OpenFile, caller: Caller) -> None:
        refresher = self._refresher
        # It may have rested. Or it has a writer, so only a change that we see drops its pages.
        may_differ = file.check.has_rested or (
            file.state in FOLLOWS_SOURCE and file.handles.writers
        )
        if is_asked := refresher.is_in_doubt(file.node, is_cached=False):
            await self._clear_doubt(file, caller)
        elif may_differ:
            await refresher.revalidate(file.node, caller.who)
        if file.handles.are_passed_through():
            await file.copy.check_seal()
        await file.copy.load()
        is_cached = bool(file.cached or file.source.reader)
        if not is_asked and refresher.is_in_doubt(file.node, is_cached):
            await self._clear_doubt(file, caller)
        await self._settle_doubts(file)

    async def prepare_to_read(self, file: OpenFile, caller: Caller, recheck: bool) -> int:
        """Returns the file's size if all of it came from the source just now, else 0."""
        entry, fetched = file.cached, 0
        file.handles.note_open_to_read()
        if entry:
            self._cache.catalog.note_use(entry, file.handles.opens_to_read == 1)
        if entry and entry.is_complete and not self._cache.disk.hangs:
            if not entry.is_whole and file.attrs.size <= _VERIFY_AT_OPEN_BYTES:
                await file.fetcher.load_all(Claim.OPEN)
        elif not file.source.reader:
            self._traffic.note_wait()
            asked = trio.current_time()
            await file.fetcher.connect(Claim.OPEN, caller.insists)
            self._dentries.note_opened(file.node, asked)
            fetched = file.attrs.size if file.is_whole else 0
        elif recheck and file.state in (State.STABLE, *FOLLOWS_SOURCE) and not caller.insists:
            await self._link.unless_away(lambda: self._recheck(file))
        await self._settle_doubts(file)
        is_small = file.attrs.size <= CHUNK and file.is_whole
        if is_small and file.node.parent and not (fetched or caller.who):
            self._siblings.note_open(file.node.parent, was_stored=True)
        if not file.is_whole and file.copy.current():
            file.fetcher.read_ahead()
        return fetched

    async def open_natively(self, node: Node, file: OpenFile, caller: Caller, fetched: int) -> int:
        """Count a read-only open, and return a handle of the fast path if it can have one."""
        if not fetched and file.cached and file.cached.is_complete:
            self._traffic.count_cached_open(file.attrs.size)
        else:
            self._traffic.count_cold_opens(1, file.attrs.size)
        fh = await self._try_natively(node, file, caller)
        if fetched and fh & FH_PASSTHROUGH:
            self._traffic.count_read(fetched, waited=True)
        elif fetched and fh:
            self._cache.index.count_fetched(node.id, fetched)
        return fh

    async def _try_natively(self, node: Node, file: OpenFile, caller: Caller) -> int:
        index, disk, backing = self._cache.index, self._cache.disk, None
        for _ in range(2):
            check_current(file, caller)
            if not file.is_whole or disk.hangs:
                break
            await file.pages.make_current()
            file.node.note_pages_used()
            file.changed()
            check_current(file, caller)
            may_join = file.node is node or index.delegation(node.id).passthrough
            if not (may_join and file.is_whole and file.cached):
                break
            if (fh := index.open(node.id, backing)) or not index.passthrough:
                return fh
            with contextlib.suppress(DiskHung):
                backing = await disk.run(functools.partial(index.open_backing, file.cached.id))
        return 0

    async def _clear_doubt(self, file: OpenFile, caller: Caller) -> None:
        await self._refresher.clear_doubt(file.node, caller.who)
        if not caller.insists:
            self._retry.check_fresh(file.node)

    async def _settle_doubts(self, file: OpenFile) -> None:
        if file.check.is_running or (file.cached and file.cached.is_unconfirmed):
            await self._link.unless_lost(file.check.confirm)

    async def _recheck(self, file: OpenFile) -> None:
        """An open that needs the source anyway starts on the version that is there now."""
        async with file.lock.shared():
            if reader := file.source.reader:
                await file.check.notice(found := await reader.stat(True))
                if not found.nlink:
                    self._retry.send_back(file.node)
