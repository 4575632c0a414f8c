"""The parts of this layer, put together."""

from collections.abc import Callable

from cachefs.cache.catalog import Catalog
from cachefs.cache.records import Records
from cachefs.cache.replicas import Replicas
from cachefs.cache.space import Space
from cachefs.config import Config
from cachefs.file.access import Access
from cachefs.file.attr_replies import AttrReplies
from cachefs.file.changes import Changes
from cachefs.file.closing import Closing
from cachefs.file.comparing import Comparing
from cachefs.file.copies import Copies
from cachefs.file.early_close import EarlyClose
from cachefs.file.fetching import Fetching
from cachefs.file.filling import Filling
from cachefs.file.handles import Handles
from cachefs.file.intents import Intents
from cachefs.file.io import Io
from cachefs.file.lifecycle import Lifecycle
from cachefs.file.mirror import Mirror
from cachefs.file.node import Kernel, Node, Whereabouts
from cachefs.file.one_copy import OneCopy
from cachefs.file.open_file import OpenFiles
from cachefs.file.overwrites import Overwrites
from cachefs.file.pages import PageCache
from cachefs.file.provisional import Provisional
from cachefs.file.ranges import Ranges
from cachefs.file.reading import Reading
from cachefs.file.refreshing import Refreshing
from cachefs.file.remembering import Remembering
from cachefs.file.resuming import Resuming
from cachefs.file.source_locks import SourceLocks
from cachefs.file.streaks import Streaks
from cachefs.file.streaming import Streaming
from cachefs.file.traffic import Traffic
from cachefs.file.writing import Writing
from cachefs.model import Spawn
from cachefs.source.source import Source


class FileParts:
    """Only fs/vfs.py sees this. It gives each of its own parts those that it uses."""

    def __init__(
        self,
        config: Config,
        source: Source,
        records: Records,
        catalog: Catalog,
        space: Space,
        whereabouts: Whereabouts,
        kernel: Kernel,
        spawn: Spawn,
        protected_path: Callable[[Node], bytes | None],
    ) -> None:
        index, store, disk = records.index, records.store, records.disk
        self.traffic, self.handles = Traffic(), Handles()
        journal = records.journal
        self.intents, remembering = Intents(journal), Remembering(journal, self.handles)
        self.files = files = OpenFiles(index)
        self.copies = copies = Copies(catalog, index, whereabouts)
        self.attr_replies = AttrReplies(kernel)
        self.pages = pages = PageCache(kernel, self.attr_replies, files, spawn)
        self.lifecycle = lifecycle = Lifecycle(
            files, copies, pages, index, whereabouts, kernel, config.delegation_seconds, remembering
        )
        self.access = access = Access(source, whereabouts, files)
        mirror = Mirror(files, access, copies, catalog, space, store, disk, spawn)
        comparing = Comparing(files, access, store, disk)
        self.changes = changes = Changes(
            *(files, lifecycle, copies, access, comparing, mirror),
            *(pages, catalog, index, source.clocks, self.attr_replies, spawn),
        )
        self.replicas = replicas = Replicas(source, catalog, space)
        self.fetching = Fetching(
            access, changes, lifecycle, copies, catalog, space, replicas, source, store, disk
        )
        one_copy = OneCopy(index, store, spawn)
        self.filling = Filling(
            *(self.fetching, changes, Streaming(changes), one_copy, copies, self.traffic),
            *(space, replicas, index, disk, spawn),
        )
        self.reading = Reading(
            self.fetching, self.filling, copies, index, store, disk, self.traffic, spawn
        )
        provisional = Provisional(
            files,
            lifecycle,
            copies,
            access,
            comparing,
            mirror,
            catalog,
            config.delegation_seconds,
            spawn,
        )
        self.writing = Writing(
            files, lifecycle, changes, copies, mirror, provisional, catalog, store, disk
        )
        self.closing = Closing(
            *(files, lifecycle, copies, self.filling, self.reading, self.writing),
            *(pages, catalog, whereabouts, spawn, remembering),
        )
        overwrites = Overwrites(source, protected_path, journal)
        early_close = EarlyClose(self.handles, source.devices, spawn)
        self.io = Io(
            *(self.handles, files, lifecycle, access, changes, self.reading, self.writing),
            *(Streaks(files, self.writing, pages, kernel, spawn), self.closing, pages),
            catalog,
            source.link,
            remembering,
            overwrites,
            early_close,
        )
        self.resuming = Resuming(
            *(journal, remembering, files, lifecycle, copies, access, changes, pages, self.io),
            *(provisional, records, catalog, index),
        )
        self.refreshing = Refreshing(
            files,
            lifecycle,
            copies,
            access,
            changes,
            comparing,
            mirror,
            self.writing,
            pages,
            kernel,
        )
        self.source_locks = SourceLocks(
            files, access, self.io, self.writing, source.devices, source.closer, journal
        )
        self.ranges = Ranges(
            *(files, access, changes, copies, self.writing, self.io),
            *(pages, source.devices, source.link, overwrites),
        )
        space.close_idle_entries = self.closing.close_idle_entries
