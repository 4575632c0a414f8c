"""Ties a file in use to its cached copy."""

import errno

import trio

from cachefs import logs
from cachefs.cache.catalog import Catalog
from cachefs.cache.disk import DiskHung
from cachefs.cache.entry import Entry
from cachefs.errors import cause
from cachefs.file.node import Node, Whereabouts
from cachefs.file.open_file import OpenFile
from cachefs.file.state import CACHING, State
from cachefs.model import Attrs
from cachefs.native.index import Index

# A larger file's chunk table alone would take hundreds of megabytes.
MAX_CACHED_SIZE = 8 << 40


class Copies:
    def __init__(self, catalog: Catalog, index: Index, whereabouts: Whereabouts) -> None:
        self._catalog, self._index, self._whereabouts = catalog, index, whereabouts

    def key(self, node: Node) -> bytes:
        """Its path in the ledger; empty if no later open can find it."""
        return next(iter(self._whereabouts.keys(node)), b"")

    async def load(self, file: OpenFile) -> None:
        """Ask the ledger for its entry, once. While the disk hangs it stays unloaded."""
        while file.loading is not None:
            await file.loading.wait()
        if file.is_loaded:
            return
        if file.state not in CACHING:
            return self.take(file, None)
        node, epoch, file.loading = file.node, file.epoch, trio.Event()
        # A twin may have been made before the entry was asked for.
        granted = max(self._index.delegation(each.id).file for each in (node, *file.twins))
        try:
            entry, history = await self._catalog.load(
                self._whereabouts.keys(node), file.attrs, granted
            )
        except DiskHung:
            return
        finally:
            file.loading.set()
            file.loading = None
        if not file.opens:
            file.history = history
        elif entry:
            entry.third_last_use = file.history[1]
        if epoch == file.epoch and not file.is_loaded:
            if entry and entry.attrs.version == file.attrs.version:
                entry.attrs = file.attrs  # it may have lost its name meanwhile
            self.take(file, entry)
        elif entry:
            self._catalog.remove(entry)

    async def check_seal(self, file: OpenFile) -> None:
        """For a handle whose reads we will not see. Any other read checks the seal itself."""
        if (entry := file.cached) and (error := await self._catalog.find_tampering(entry)):
            if entry is file.entry:
                self.drop(file, error)

    def current(self, file: OpenFile, written: bool = False) -> Entry | None:
        """Its entry, a new one if it has none. None if it cannot be cached."""
        if is_new := file.entry is None or file.entry.gone:
            fits = file.attrs.size <= MAX_CACHED_SIZE
            if not (file.is_loaded and fits and file.state in CACHING):
                return None
            key = self.key(file.node)
            self.take(file, self._catalog.create(key, file.attrs, file.history, written))
            assert file.entry
            file.entry.being_written = file.state is State.WRITING
        if file.who and file.entry and (is_new or not file.entry.is_complete):
            file.entry.owner = file.who.uid
        return file.entry

    def start_empty(self, file: OpenFile) -> None:
        """For a file that we just made."""
        self._catalog.discard_path(self.key(file.node))
        self.take(file, None)

    def close(self, file: OpenFile) -> None:
        """Leave its entry to the ledger, where it can be evicted. The next use loads it again."""
        entry, file.entry, file.is_loaded = file.entry, None, False
        if entry:
            entry.on_change = lambda: None
            # Should this use go on, the ledger would count it a second time.
            file.history = entry.priority, entry.third_last_use, entry.prior_use
            self._catalog.close(entry)

    def drop(self, file: OpenFile, error: OSError | None = None) -> None:
        """Give up a copy that failed, or that cannot follow a change."""
        entry, file.entry = file.entry, None
        file.epoch += 1
        if not file.is_loaded:
            file.is_loaded = True
            self.drop_closed(file.node)
        if entry and not entry.gone:
            if error:
                logs.fault(entry.path, f"dropped its cached copy: {cause(error)}")
            self._catalog.remove(entry)
        else:
            file.changed()

    def drop_closed(self, node: Node, unless: Attrs | None = None) -> None:
        """The same for a node whose entry is not in memory."""
        if granted := self._index.recall(node.id).file:
            self._catalog.discard_file(granted)
        for key in self._whereabouts.keys(node):
            self._catalog.discard_path(key, unless)

    def outdate(self, file: OpenFile) -> None:
        if file.entry and not file.entry.gone:
            self._catalog.mark_outdated(file.entry)
        elif not file.is_loaded:
            self._catalog.discard_path(self.key(file.node))

    def store_failed(self, file: OpenFile, entry: Entry, error: OSError) -> None:
        if error.errno != errno.ENOENT:
            self._catalog.report(error)
        elif entry is file.entry:
            self.drop(file, error)

    def take(self, file: OpenFile, entry: Entry | None) -> None:
        file.entry, file.is_loaded = entry, True
        if entry:
            entry.locate, entry.on_change = lambda: self.key(file.node), file.changed
        file.changed()
