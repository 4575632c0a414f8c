"""Letting the fast path fetch small files at their opens, with no word to Python until afterwards.

It needs three things ahead: a permit for each file that is known not to be cached, ids for their
cache files, and memory. See native/src/fuse/cold_fetches.c.
"""

from cachefs.config import Config
from cachefs.file.files import Files
from cachefs.inodes.node import Node, PageState
from cachefs.model import Attrs
from cachefs.native.small_files import MOST_COLD_FETCHES, ColdFetch, ColdFetchQueue

_IDS_A_DISK = 8  # in a row, where there are several


class Permits:
    """Owns the ids of small files that have no cache file yet, also those that it has lent."""

    def __init__(self, config: Config, files: Files) -> None:
        # These need Python for each fetch: for the caller's identity, the owner, or a turn.
        self.are_used = config.fast_path and not (config.shared or config.peers or config.bandwidth)
        self._index, self._catalog = files.cache.index, files.cache.catalog
        self._kernel, self._traits = files.inodes.kernel, files.source.small.traits
        self._queue = ColdFetchQueue(files.source.root) if self.are_used else None
        self._spare_ids: list[int] = []  # that never had a file, and that nobody will ask for
        self._lent = self._size = 0

    def give(self, node: Node, attrs: Attrs) -> None:
        """For a small file that is not cached and not in use."""
        index = self._index
        if not self.are_used:
            return
        if node.pages is not PageState.NONE:
            index.end_fetch_permit(node.id)
            if any(index.delegation(node.id)):
                return
            self.drop_pages(node)
        index.permit_fetch(node.id, self._traits(attrs.dev))
        self._size = attrs.size + 1

    def drop_pages(self, node: Node) -> None:
        """Those of a file that left the cache go too, so that what the counters say is so."""
        if node.pages is not PageState.NONE:
            self._kernel.drop_idle_pages(node.id)
        node.note_pages_dropped()

    def allow(self, memory: int) -> None:
        """The fast path may fetch this much more."""
        if not (self._queue and self._size):
            return
        self._queue.allow(memory)
        while memory > 0 and self._lent < MOST_COLD_FETCHES:
            if not self._spare_ids:
                ids = self._catalog.ids.take(_IDS_A_DISK, _IDS_A_DISK * self._size)
                self._spare_ids += reversed(ids)
            self._queue.add_id(self.new_id(self._size))
            self._lent += 1

    def take_fetches(self, is_watching: bool) -> list[ColdFetch]:
        """Unless the caller `is_watching`, `wait` returns at the next one."""
        fetches = self._queue.take(is_watching) if self._queue else []
        self._lent -= len(fetches)
        return fetches

    async def wait(self) -> None:
        assert self._queue
        await self._queue.wait()

    def new_id(self, size: int) -> int:
        """Whoever asks the catalog for it waits, until its arrival has ended."""
        spare = self._spare_ids
        file = spare.pop() if spare else self._catalog.ids.take(1, size)[0]
        self._catalog.arrivals.expect(file)
        return file

    def recycle(self, file: int) -> None:
        self._spare_ids.append(file)
