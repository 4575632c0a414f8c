"""Whoever gets a lock reads what its last holder wrote."""

from collections.abc import Iterable

import trio

from cachefs.errors import CACHE_DISK_FAULTS, SourceChanged, tolerate
from cachefs.file import formats
from cachefs.file.access import Access
from cachefs.file.changes import Changes
from cachefs.file.comparing import Comparing
from cachefs.file.copies import Copies
from cachefs.file.lifecycle import Lifecycle
from cachefs.file.mirror import Mirror
from cachefs.file.node import Kernel
from cachefs.file.open_file import OpenFile, OpenFiles
from cachefs.file.pages import PageCache
from cachefs.file.state import CACHING, Event
from cachefs.file.writing import Writing
from cachefs.model import PASSTHROUGH_MIN_SIZE, Attrs


class Refreshing:
    def __init__(
        self,
        files: OpenFiles,
        lifecycle: Lifecycle,
        copies: Copies,
        access: Access,
        changes: Changes,
        comparing: Comparing,
        mirror: Mirror,
        writing: Writing,
        pages: PageCache,
        kernel: Kernel,
    ) -> None:
        self._files, self._lifecycle, self._copies, self._access = files, lifecycle, copies, access
        self._changes, self._mirror, self._writing = changes, mirror, writing
        self._comparing, self._pages, self._kernel = comparing, pages, kernel

    async def after_lock(self, file: OpenFile) -> None:
        await self._copies.load(file)
        if not self._access.descriptor(file):
            await self._access.connect(file)
        async with self._writing.restamping(file):
            found = await self._access.stat(file, sync=True)
            await self._changes.await_check(file)
            is_same = file.state in CACHING and found.stamps == file.attrs.stamps
            if is_same and not self._may_hide_a_write(file, found):
                return
            if self._files.is_passed_through(file) or await self._is_mapped(file):
                if is_same and await self._has_the_same_bytes(file):
                    return
                await self._fetch_in_place(file, found)
            else:
                self._changes.follow_source(file, Event.LOCKED, found)
            file.stamped_at = trio.current_time()
        self._kernel.expire_attrs(file.node.id)
        await self._pages.make_current(file)

    async def before_unlock(self, nodes: Iterable[int], with_pages: bool) -> None:
        """Stamps that were learnt later could be the next holder's, and would pass for ours."""
        for node in nodes:
            if known := self._files.by_node.get(node):
                with self._files.holding(known.node) as file:
                    if with_pages:
                        await self._pages.write_back(file)
                    await self._writing.stamp(file)

    async def _has_the_same_bytes(self, file: OpenFile) -> bool:
        if file.cached:
            file.cached.doubt_all()
        return await self._comparing.all_match(file)

    async def _is_mapped(self, file: OpenFile) -> bool:
        """By a passed-through handle that has closed."""
        entry = file.cached
        if not entry or not self._files.may_pass_through or file.state not in CACHING:
            return False
        if entry.attrs.size < PASSTHROUGH_MIN_SIZE or formats.is_written_while_read(entry.head):
            return False
        with tolerate(CACHE_DISK_FAULTS):
            return await self._comparing.is_mapped(file)
        return False

    def _may_hide_a_write(self, file: OpenFile, found: Attrs) -> bool:
        """Two holders can write within one tick of the server's clock."""
        if file.cached and file.cached.is_unconfirmed:
            return True
        return found.size > 0 and (file.was_written or self._changes.is_recent(found))

    async def _fetch_in_place(self, file: OpenFile, found: Attrs) -> None:
        """Passed-through handles can read nothing but the cache file that they have."""
        entry = file.cached
        try:
            if entry:
                await self._access.connect(file)
                await self._mirror.follow(file, min(found.size, file.attrs.size))
                await self._mirror.fetch(file, 0, found.size)
            if not entry or entry is not file.cached:
                raise SourceChanged
        except OSError:
            self._copies.drop(file)
            raise
        entry.doubts.clear()
        file.epoch += 1
        file.witnesses.clear()
        self._lifecycle.apply(file.node, Event.STAMPED, found)
        self._lifecycle.apply(file.node, Event.DISTRUSTED)
