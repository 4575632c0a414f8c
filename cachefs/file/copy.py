"""Ties a file in use to its cached copy."""

import errno
import os
from typing import TYPE_CHECKING

import trio

from cachefs import logs
from cachefs.cache.cache import Cache
from cachefs.cache.disk import DiskHung
from cachefs.cache.entry import Entry
from cachefs.cache.records import NO_HISTORY
from cachefs.errors import cause
from cachefs.inodes.node import Node
from cachefs.inodes.paths import PathResolver
from cachefs.inodes.states import CACHING, Event, State
from cachefs.model import Attrs, may_read
from cachefs.system.modes import mode_allows, mode_decides

if TYPE_CHECKING:
    from cachefs.file.open_file import OpenFile

# A larger file's chunk table alone would take hundreds of megabytes.
MAX_CACHED_SIZE = 8 << 40


def discard_copy(cache: Cache, paths: PathResolver, node: Node, unless: Attrs | None) -> None:
    """Of a node whose entry is not in memory."""
    if delegated := cache.index.recall(node.id).file:
        cache.catalog.discard_file(delegated)
    for key in paths.keys(node):
        cache.catalog.discard_path(key, unless)


class CachedCopy:
    """Owns which entry a file has, and whether that proves the mounter's right to read it."""

    def __init__(self, file: "OpenFile", cache: Cache, paths: PathResolver) -> None:
        self._file, self._cache, self._catalog, self._paths = file, cache, cache.catalog, paths
        self.entry: Entry | None = None
        self.is_loaded = False  # the database has been asked for its entry
        self.epoch = 0  # rises whenever bytes that were read before may be out of date
        self.may_be_mapped = cache.index.passthrough  # by a passed-through handle that has closed
        self.right_is_in_doubt = False  # it may have ended since the fetch
        self._history = NO_HISTORY
        self._loading: trio.Event | None = None

    @property
    def live(self) -> Entry | None:
        """Its entry, with or without a cache file."""
        return self.entry if self.entry and not self.entry.gone else None

    def key(self) -> bytes:
        """Its path in the cache; empty if no later open can find it."""
        return next(iter(self._paths.keys(self._file.node)), b"")

    def note_entry_change(self) -> None:
        self._file.changed()

    async def load(self) -> None:
        """Ask the database for its entry, once. While the disk hangs it stays unloaded."""
        file = self._file
        while self._loading is not None:
            await self._loading.wait()
        if self.is_loaded:
            return
        if file.state not in CACHING:
            return self.take(None)
        epoch, self._loading = self.epoch, trio.Event()
        # An alias may have been made before the entry was asked for.
        nodes = file.node, *file.aliases
        delegated = max(self._cache.index.delegation(node.id).file for node in nodes)
        try:
            keys = self._paths.keys(file.node)
            entry, history = await self._catalog.load(keys, file.attrs, delegated)
        except DiskHung:
            return
        finally:
            self._loading.set()
            self._loading = None
        if not file.handles.opens_to_read:
            self._history = history
        elif entry:
            self._catalog.resume_use(entry, self._history)
        if epoch == self.epoch and not self.is_loaded:
            if entry and entry.attrs.version == file.attrs.version and entry.attrs != file.attrs:
                entry.set_attrs(file.attrs)  # it may have lost its name meanwhile
            self.take(entry)
        elif entry:
            self._catalog.remove(entry)

    async def check_seal(self) -> None:
        """For a handle whose reads we will not see. Any other read checks the seal itself."""
        if (entry := self._file.cached) and (error := await self._catalog.find_tampering(entry)):
            if entry is self.entry:
                self.drop(error)

    def current(self, written: bool = False) -> Entry | None:
        """Its entry, a new one if it has none. None if it cannot be cached."""
        file = self._file
        entry = self.live
        if is_new := entry is None:
            fits = file.attrs.size <= MAX_CACHED_SIZE
            if not (self.is_loaded and fits and file.state in CACHING):
                return None
            entry = self._catalog.create(self.key(), file.attrs, self._history, written)
            self.take(entry)
            if file.state is State.WRITING:
                self._catalog.begin_writing(entry)
        if entry and (who := file.source.who) and (is_new or not entry.is_complete):
            entry.set_owner(who.uid)
        return self.entry

    def take(self, entry: Entry | None) -> None:
        self.entry, self.is_loaded = entry, True
        if entry:
            entry.hand_to(self)
        self._file.changed()

    def start_empty(self) -> None:
        """For a file that we just made."""
        self._catalog.discard_path(self.key(), self._file.attrs)
        self.take(None)

    def close(self) -> None:
        """Leave its entry to the database, where it can be evicted. The next use loads it again."""
        entry, self.entry, self.is_loaded = self.entry, None, False
        if entry:
            entry.hand_to(None)
            # Should this use go on, the database would count it a second time.
            self._history = entry.priority, entry.third_last_use, entry.prior_use
            self._catalog.close(entry)

    def close_entry_if_idle(self) -> None:
        file = self._file
        if self.entry and not (file.users or file.fetcher.loading or file.handles.native()):
            file.fetcher.pause(keep_buffers=True)
            self.close()
            file.changed()

    def drop(self, error: OSError | None = None) -> None:
        """Give up a copy that failed, or that cannot follow a change."""
        entry, self.entry = self.entry, None
        self.note_new_bytes()
        if not self.is_loaded:
            self.is_loaded = True
            discard_copy(self._cache, self._paths, self._file.node, None)
        if entry and not entry.gone:
            if error:
                logs.fault(entry.path, f"dropped its cached copy: {cause(error)}")
            self._catalog.remove(entry)
        else:
            self._file.changed()

    def outdate(self) -> None:
        if entry := self.live:
            self._catalog.mark_outdated(entry)
        elif not self.is_loaded:
            self._catalog.discard_path(self.key())

    def store_failed(self, entry: Entry, error: OSError) -> None:
        if error.errno != errno.ENOENT:
            self._catalog.report(error)
        elif entry is self.entry:
            self.drop(error)

    def note_new_bytes(self) -> None:
        self.epoch += 1

    def note_mapping(self, is_possible: bool) -> None:
        self.may_be_mapped = is_possible and self._cache.index.passthrough

    async def is_mapped(self) -> bool:
        entry, cache = self._file.cached, self._cache
        return entry is not None and await cache.disk.run(lambda: cache.store.is_mapped(entry.id))

    def doubt_right_for(self, flags: int) -> None:
        """Before an open, which may make a copy of a file that its mode closes to reading."""
        attrs = self._file.attrs
        if not may_read(flags) or mode_decides(attrs):
            self.right_is_in_doubt |= not mode_allows(attrs, os.R_OK)

    def doubt_right_after(self, event: Event, new: Attrs) -> None:
        """A closed file that changes loses its copy, so the source is asked. Not so an open one."""
        old, is_closed_by_mode = self._file.attrs, not mode_allows(new, os.R_OK)
        if mode_decides(new):
            self.right_is_in_doubt = is_closed_by_mode
        elif event is Event.CHANGED_WHILE_OPEN:
            self.right_is_in_doubt = True
        elif (old.mode, old.uid, old.gid) != (new.mode, new.uid, new.gid):
            self.right_is_in_doubt |= is_closed_by_mode

    def set_right(self, is_sure: bool) -> None:
        self.right_is_in_doubt = not is_sure
        self._file.changed()
