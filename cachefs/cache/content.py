"""One version of a file while it is in use: its cache entry and its descriptor on the source."""

import contextlib
import errno
import os
import stat
from collections.abc import Callable, Iterator

import trio

from cachefs import logs
from cachefs.cache.context import Context
from cachefs.cache.entry import READY, Entry, hash_of
from cachefs.cache.eviction import Claim
from cachefs.cache.gate import Gate
from cachefs.errors import SourceChanged, cause
from cachefs.model import CHUNK, Attrs, Who
from cachefs.storage.source_file import SourceFile
from cachefs.system import syscalls

# A larger file's chunk table alone would take hundreds of megabytes.
MAX_CACHED_SIZE = 8 << 40


class Content:
    def __init__(
        self,
        context: Context,
        attrs: Attrs,
        locate: Callable[[], bytes],
        publish: Callable[[], None],
        live: bool,
    ) -> None:
        """`locate` gives its path now. `publish` is called when its chunks or attributes change."""
        self.context, self.attrs, self.locate, self.publish = context, attrs, locate, publish
        # Served as the source would serve it: nothing is stored, and no version is promised.
        self.live = live
        self.who: Who = None
        self.entry: Entry | None = None
        self.in_use = True
        self.gate = Gate()
        # The source has moved on, so only what is cached can be read.
        self.stale = False
        # We wrote to it after that, so nothing can.
        self.diverged = False
        # We changed it, and have not asked the source for the new stamps yet.
        self.unstamped = False
        self.changes = 0
        self.changed_at = float("-inf")
        self.reader: SourceFile | None = None
        self._opening = trio.Lock()

    @property
    def is_whole(self) -> bool:
        entry = self.entry
        return entry is not None and not entry.gone and entry.exists and entry.is_whole

    @property
    def is_sparse(self) -> bool:
        """Whether chunks of zeros may be holes. Some sources hide that a vast file is empty."""
        size = self.attrs.size
        return self.attrs.blocks * 512 < size or size > self.context.space.capacity

    def key(self) -> bytes:
        """Its path in the ledger; empty if no later open can find it."""
        try:
            return b"" if self.stale else self.context.key(self.locate())
        except OSError:
            return b""

    def load(self, leased: int) -> None:
        if not self.live:
            self.entry = self.context.catalog.load(self.key(), self.attrs, leased)
        if self.entry:
            self.entry.is_open = self.in_use

    def current_entry(self, written: bool = False) -> Entry | None:
        """Its entry, a new one if it has none. None if it cannot be cached."""
        if self.entry is None or self.entry.gone:
            if self.live or self.diverged or self.attrs.size > MAX_CACHED_SIZE:
                return None
            self.entry = self.context.catalog.create(self.key(), self.attrs, written)
            self.entry.is_open = self.in_use
            self.entry.being_written = self.unstamped
            self.publish()
        return self.entry

    def drop_entry(self, entry: Entry, error: OSError | None = None) -> None:
        """Give up an entry whose file failed, or that cannot follow a change."""
        catalog = self.context.catalog
        if error and not entry.gone:
            logs.fault(entry.path, f"dropped its cached copy: {cause(error)}")
        entry.is_open = False
        if entry is self.entry:
            self.entry = None
            self.publish()
        catalog.remove(entry)

    def store_failed(self, entry: Entry, error: OSError) -> None:
        if error.errno == errno.ENOENT:
            self.drop_entry(entry, error)
        else:
            self.context.catalog.report(error)

    def mark_stale(self) -> None:
        self.stale = True
        if self.entry and not self.entry.gone:
            self.context.catalog.condemn(self.entry)
        self.publish()

    async def open_reader(self, fetch: Claim | None = None) -> SourceFile:
        """Open it on the source, and check that it is still this version.

        With `fetch`, a file of one chunk is stored in the same trip, if there is room.
        """
        if self.reader:
            return self.reader
        async with self._opening, self.gate.fetch():
            if self.reader:
                return self.reader
            entry = self.current_entry() if fetch is not None and self.attrs.size <= CHUNK else None
            with self._noting_change():
                if (
                    fetch is not None
                    and entry
                    and not self.unstamped
                    and self.context.space.admit_whole(entry, fetch)
                ):
                    reader = await self._open_and_store(entry)
                else:
                    reader = await self._open_and_map()
            self.close_reader()
            self.reader = reader
            return reader

    async def open_file(self, who: Who, flags: int) -> SourceFile:
        """Another descriptor on this version, with its caller's rights."""
        source = self.context.source

        def call() -> SourceFile:
            with closed_on_error(lambda: self._open(flags)) as file:
                self.check(file.stat(sync=True))
                return file

        async with self.gate.fetch():
            with self._noting_change():
                return await source.ask(who, call, self.key())

    async def revalidate(self) -> None:
        """Raise if the source no longer has this version."""
        async with self.gate.fetch():
            if reader := self.reader:
                with self._noting_change(), contextlib.closing(reader.share()):
                    source = self.context.source
                    self.check(await source.ask(self.who, lambda: reader.stat(True), self.key()))

    def close_reader(self) -> None:
        if self.reader:
            self.reader.close()
            self.reader = None

    async def read_source(self, offset: int, size: int) -> bytes:
        """These bytes of this version. The caller holds the gate for a fetch."""
        assert self.reader
        reader, expected, source = self.reader.share(), self.attrs, self.context.source

        def read() -> bytes:
            if self.unstamped:
                # Our own writes hide the stamps; the size is all there is to check.
                data = reader.read(offset, size)
                if len(data) < size:
                    raise SourceChanged
                return data
            return reader.read_version(offset, size, expected)

        with self._noting_change(), contextlib.closing(reader):
            return await source.fetch(self.who, read, self.key(), size)

    @contextlib.contextmanager
    def _noting_change(self) -> Iterator[None]:
        try:
            yield
        except SourceChanged:
            self.mark_stale()
            raise

    def _open(self, flags: int = os.O_RDONLY) -> SourceFile:
        source = self.context.source
        return SourceFile(source.tree, source.descriptors, self.locate, flags)

    def check(self, found: Attrs) -> None:
        """Raise unless a file just opened is this one."""
        tree = self.context.source.tree
        if self.live or self.unstamped:
            same = tree.same_file(found, self.attrs)
        else:
            same = tree.same_bytes(found, self.attrs)
        if not same or not stat.S_ISREG(found.mode):
            raise SourceChanged

    async def _open_and_map(self) -> SourceFile:
        size = self.attrs.size
        find_holes = not self.live and size > CHUNK and self.is_sparse

        def call() -> tuple[SourceFile, list[tuple[int, int]] | None]:
            with closed_on_error(self._open) as reader:
                extents = None
                if find_holes:
                    with reader.borrowed() as fd, contextlib.suppress(OSError):
                        extents = list(syscalls.data_extents(fd, size))
                self.check(reader.stat(sync=True))
                return reader, extents

        reader, extents = await self.context.source.ask(self.who, call, self.key())
        if extents is not None and (entry := self.current_entry()):
            if self.context.space.materialize(entry):
                entry.mark_holes(extents)
                self.publish()
        return reader

    async def _open_and_store(self, entry: Entry) -> SourceFile:
        attrs, who, source = self.attrs, self.who, self.context.source

        def read() -> tuple[SourceFile, bytes]:
            with closed_on_error(self._open) as reader:
                try:
                    return reader, reader.read_version(0, attrs.size, attrs)
                except (IsADirectoryError, BlockingIOError):
                    raise SourceChanged from None

        def call() -> tuple[SourceFile, int | OSError]:
            reader, data = source.tree.run_as(who, read)
            try:
                self.context.catalog.store.put(entry.id, data)
            except OSError as error:
                return reader, error
            return reader, hash_of(data)

        try:
            reader, outcome = await source.fetch(None, call, entry.path, attrs.size)
        except BaseException:
            # The thread may yet create the file. With no entry, the sweep will delete it.
            self.drop_entry(entry)
            raise
        if isinstance(outcome, OSError):
            self.store_failed(entry, outcome)
            self.drop_entry(entry)
        elif not entry.gone:
            entry.exists = True
            if entry.states:
                entry.set(0, READY, outcome)
        return reader


@contextlib.contextmanager
def closed_on_error(open_file: Callable[[], SourceFile]) -> Iterator[SourceFile]:
    try:
        file = open_file()
    except (FileNotFoundError, IsADirectoryError):
        raise SourceChanged from None
    try:
        yield file
    except BaseException:
        file.close()
        raise
