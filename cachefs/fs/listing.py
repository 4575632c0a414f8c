"""Listing folders, and revalidating all of a busy folder's names in one go."""

import contextlib
import errno
from collections.abc import Iterator

import trio

from cachefs.errors import os_error
from cachefs.fs.metadata import LOOKUP, Metadata
from cachefs.fs.nodes import NEVER, VIRTUAL, Directory, Node
from cachefs.fs.rights import Rights
from cachefs.model import Attrs, Who, is_examined, join
from cachefs.storage import kept
from cachefs.storage.source_tree import Page

_BATCH = 512
_MIN_LOOKUPS_TO_SCAN = 8
# A lookup keeps a reader waiting and a scan does not. And a slow reader makes few lookups, so
# without this weight it would never earn the scans that make it fast.
_LOOKUP_WEIGHT = 4
_BYTES_A_NAME = 32  # to guess a folder's length from its size
_MAX_SCANS = 8
_LONGEST_WINDOW_SECONDS = 60.0


class Scan:
    """One pass over a folder on the source, a batch at a time."""

    def __init__(self, metadata: Metadata, folder: Directory, who: Who) -> None:
        self._metadata, self._folder, self._who = metadata, folder, who
        self.names: list[bytes] = []
        # Entries that this caller may list but not examine.
        self.closed: dict[bytes, Attrs] = {}
        self.done = False
        self._pages: Iterator[Page] | None = None
        self._started, self._losses = trio.current_time(), folder.losses

    async def advance(self) -> None:
        metadata, folder = self._metadata, self._folder
        path, asked = metadata.tree.path(folder), trio.current_time()
        # A thread that we leave behind keeps the iterator, and the next call starts anew.
        spare, self._pages = [self._pages], None

        def call() -> tuple[Iterator[Page] | None, Page]:
            pages = spare.pop() if spare else None
            if pages is None:
                pages = metadata.source.tree.scan(path)
                if seen := set(self.names):
                    pages = ([entry for entry in page if entry[0] not in seen] for page in pages)
            # Whole pages only: what is left for a later call would be older than its `asked`.
            batch: Page = []
            for page in pages:
                batch += page
                if len(batch) >= _BATCH:
                    return pages, batch
            return None, batch

        self._pages, batch = await metadata.source.ask(self._who, call, path)
        batch = [entry for entry in batch if not kept.is_store(entry[0])]
        self.names += [name for name, _ in batch]
        for name, packed in batch if metadata.shared else metadata.confirm(folder, batch, asked):
            attrs = Attrs.unpack(packed)
            if not is_examined(packed):
                self.closed[name] = attrs
            elif not metadata.observe(folder, name, attrs, asked):
                self._losses = -1
            elif metadata.shared:
                metadata.answers.put(self._who, (LOOKUP, join(path, name)), asked)
        if self._pages is None:
            self._finish()

    def _finish(self) -> None:
        self.done, folder = True, self._folder
        if self.closed:
            return
        if unseen := folder.children.keys() - self.names:
            self.names += [name for name in unseen if folder.children[name].flags & VIRTUAL]
        for name in unseen:
            self._metadata.observe_missing(folder, name, self._started)
        if folder.losses == self._losses:
            folder.listed = self._started


class Listing:
    """An open folder. It keeps the names that it has seen, so that offsets stay valid."""

    def __init__(self, metadata: Metadata, folder: Directory, who: Who) -> None:
        self._metadata, self.folder, self.who = metadata, folder, who
        self._names: list[bytes] = []
        self._scan: Scan | None = None
        self._begun = False

    async def entries(self, offset: int, rewound: bool) -> Iterator[tuple[int, bytes, Node]]:
        """Some entries from an offset on, each with the offset after it. Use them at once."""
        if rewound or not self._begun:
            await self._begin()
        tree, folder = self._metadata.tree, self.folder
        while True:
            while offset >= len(self._names) and self._scan and not self._scan.done:
                await self._scan.advance()
            if offset >= len(self._names):
                return iter(())
            name = self._names[offset]
            if self._scan and (attrs := self._scan.closed.get(name)):
                # No name leads to this node, so the kernel has to ask the source about it.
                return iter([(offset + 1, name, tree.create(attrs))])
            if name in folder.children or await self._metadata.lookup(folder, name, self.who):
                return self._known_from(offset)
            offset += 1

    def _known_from(self, offset: int) -> Iterator[tuple[int, bytes, Node]]:
        # Nodes come from the live table: those of the snapshot would undo a write or an unlink.
        names, children = self._names, self.folder.children
        while offset < len(names) and (node := children.get(names[offset])):
            yield offset + 1, names[offset], node
            offset += 1

    async def _begin(self) -> None:
        metadata, folder = self._metadata, self.folder
        self._begun, self._scan = True, None
        if folder.listed is None or not trio.current_time() - folder.listed < metadata.ttl:
            scan = Scan(metadata, folder, self.who)
            answered = folder.listed is not None and await metadata.answers.briefly(scan.advance)
            if answered or folder.listed is None:
                self._scan, self._names = scan, scan.names
                return
        self._names = list(folder.children)


class _Usage:
    def __init__(self) -> None:
        self.lookups = 0
        self.since = self.scanned = NEVER
        self.scanning = False
        self.scan_seconds = 0.0
        self.length = 0


class Listings:
    def __init__(self, metadata: Metadata, rights: Rights) -> None:
        self._metadata, self._rights = metadata, rights
        self._window = min(metadata.ttl, _LONGEST_WINDOW_SECONDS)
        self._entry_seconds = 30e-6  # what scanning one entry has cost lately
        self._scans = trio.CapacityLimiter(_MAX_SCANS)

    async def open(self, folder: Directory, who: Who) -> Listing:
        if self._metadata.shared:
            await self._rights.check_list(folder, who)
        return Listing(self._metadata, folder, who)

    async def scan(self, folder: Directory, who: Who) -> Scan:
        scan = Scan(self._metadata, folder, who)
        with self._metadata.tree.holding(folder):
            while not scan.done:
                await scan.advance()
        return scan

    def note_lookups(self, folder: Directory, who: Who, count: int = 1) -> None:
        """Scan a folder in the background if that is cheaper than its names' own stats.

        An epoch outlasts the TTL, so each small file would otherwise cost a trip to the source.
        """
        metadata, now = self._metadata, trio.current_time()
        if not isinstance(usage := folder.usage, _Usage):
            usage = folder.usage = _Usage()
        if folder in metadata.tree.unclaimed:
            metadata.tree.unclaimed[folder] = now
        if now - usage.since > self._window:
            usage.lookups, usage.since = 0, now
        usage.lookups += count
        if usage.lookups < _MIN_LOOKUPS_TO_SCAN or usage.scanning:
            return
        # Starting early keeps the names fresh throughout.
        due = self._window - min(usage.scan_seconds + 0.1 * self._window, 0.5 * self._window)
        listed = NEVER if folder.listed is None or metadata.shared else folder.listed
        if now - usage.scanned < due or now - listed < due + (metadata.ttl - self._window):
            return
        length = max(usage.length or folder.attrs.size // _BYTES_A_NAME, len(folder.children))
        if _LOOKUP_WEIGHT * usage.lookups * metadata.stat_seconds > length * self._entry_seconds:
            usage.scanning = True
            metadata.context.nursery.start_soon(self._rescan, folder, usage, who)

    async def _rescan(self, folder: Directory, usage: _Usage, who: Who) -> None:
        try:
            async with self._scans:
                usage.lookups, usage.since = 0, trio.current_time()
                usage.scanned, source = usage.since, self._metadata.source
                with contextlib.suppress(OSError):
                    if source.problem:
                        raise os_error(errno.EAGAIN)
                    usage.length = len((await self.scan(folder, who)).names)
                    usage.scan_seconds = trio.current_time() - usage.scanned
                    if usage.length >= _BATCH:
                        each = (
                            usage.scan_seconds / usage.length / max(1, self._scans.borrowed_tokens)
                        )
                        self._entry_seconds += (each - self._entry_seconds) / 4
        finally:
            usage.scanning = False
