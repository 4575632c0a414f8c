"""Making many small files ready at once, at a fraction of the cost of opening each.

It takes only the plain case. Whatever fails or changes meanwhile is left for an ordinary open.
"""

import abc
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from cachefs.cache.catalog import stored_attrs
from cachefs.cache.context import Context
from cachefs.cache.entry import READY, STORED, Entry, hash_of
from cachefs.cache.eviction import Claim
from cachefs.model import Attrs, Who
from cachefs.storage.store import file_name

MAX_FILES = 16
MAX_BYTES = 1 << 20

# A file's bytes, and its inode number, mtime and ctime after they were read.
Read = tuple[bytes, int, int, int]


class WholeFiles(abc.ABC):
    """Blocking calls on paths under a folder's descriptor."""

    @abc.abstractmethod
    def read_files(self, folder: int, files: list[tuple[bytes, int]]) -> list[Read | None]:
        """None for a file that failed, or is not a regular one of this size."""

    @abc.abstractmethod
    def write_files(self, folder: int, files: list[tuple[bytes, bytes]]) -> list[bool]:
        """Whether each new file was written whole."""


@dataclass
class Item:
    """A file of one chunk."""

    path: bytes
    key: bytes  # its path in the ledger
    attrs: Attrs
    is_untouched: Callable[[], bool]  # it is still this version at this path, and not in use
    on_ready: Callable[[int], None]  # gets its cache file


class Batch:
    def __init__(
        self,
        context: Context,
        whole_files: WholeFiles,
        who: Who,
        claim: Claim,
        prepare: Callable[[Entry], None] = lambda entry: None,
    ) -> None:
        """`prepare` sees each new entry before it asks for room."""
        self._context, self._catalog, self._files = context, context.catalog, whole_files
        self._who, self._claim, self._prepare = who, claim, prepare

    async def load(self, items: Sequence[Item], fetch: bool = True) -> None:
        async with self._context.batch_checks:
            absent = await self._take_stored(items)
        if absent and fetch:
            await self._store(await self._fetch(absent))

    async def _take_stored(self, items: Sequence[Item]) -> list[Item]:
        """Make ready what the cache holds. Returns the items that it has never heard of."""
        stored, absent = [], []
        same_version = self._context.source.tree.same_version
        rows = self._catalog.ledger.by_paths([item.key for item in items])
        for item in filter(lambda item: item.is_untouched(), items):
            row = rows.get(item.key)
            if row is None:
                absent.append(item)
            elif (found := stored_attrs(row)) and same_version(found, item.attrs):
                if entry := Entry.from_row(row, item.attrs, self._catalog.run):
                    stored.append((item, entry))
        if unchecked := [(item, entry) for item, entry in stored if entry.count(STORED)]:
            await self._verify(unchecked)
            rows = self._catalog.ledger.by_paths([item.key for item, _ in stored])
        stored = [
            (item, entry)
            for item, entry in stored
            if entry.count(READY) and rows.get(item.key) == entry.row and self._is_free(item, entry)
        ]
        self._catalog.save(*(entry for _, entry in stored))
        for item, entry in stored:
            item.on_ready(entry.id)
        return absent

    def _is_free(self, item: Item, entry: Entry) -> bool:
        is_unused = item.is_untouched() and entry.id not in self._catalog.active
        return is_unused and self._catalog.leases.revoke(entry.id)

    async def _verify(self, stored: list[tuple[Item, Entry]]) -> None:
        files = [(file_name(entry.id).encode(), entry.attrs.size) for _, entry in stored]
        folder = self._catalog.store.data
        reads = await self._context.on_disk(lambda: self._files.read_files(folder, files))
        for (_, entry), read in zip(stored, reads, strict=True):
            if read and hash_of(read[0]) == entry.hashes[0]:
                entry.set(0, READY, entry.hashes[0])

    async def _fetch(self, items: list[Item]) -> list[tuple[Item, bytes]]:
        source, fetched = self._context.source, []
        files = [(item.path, item.attrs.size) for item in items]

        def read() -> list[Read | None]:
            source.tree.check_above()
            return self._files.read_files(source.tree.root, files)

        reads = await source.fetch(self._who, read, b"", sum(size for _, size in files))
        for item, found in zip(items, reads, strict=True):
            if found:
                data, ino, mtime, ctime = found
                attrs = Attrs(ino, len(data), mtime, ctime, *item.attrs[4:])
                if source.tree.same_version(attrs, item.attrs):
                    fetched.append((item, data))
        return fetched

    async def _store(self, fetched: list[tuple[Item, bytes]]) -> None:
        catalog, placed = self._catalog, []
        rows = catalog.ledger.by_paths([item.key for item, _ in fetched])
        for item, data in fetched:
            if item.is_untouched() and item.key not in rows and not catalog.find(item.key):
                self._prepare(entry := catalog.create_first(item.key, item.attrs))
                if self._context.space.admit_whole(entry, self._claim):
                    placed.append((item, data, entry))
                else:
                    catalog.remove(entry)
        files = [(file_name(entry.id).encode(), data) for _, data, entry in placed]
        written = [False] * len(placed)

        def write() -> None:
            catalog.store.make_shards([entry.id for _, _, entry in placed])
            written[:] = self._files.write_files(catalog.store.data, files)

        try:
            if placed:
                await self._context.on_disk(write)
        finally:
            for (item, data, entry), done in zip(placed, written, strict=True):
                if done and item.is_untouched() and not (entry.gone or entry.condemned):
                    entry.exists = True
                    entry.set(0, READY, hash_of(data))
                else:
                    catalog.remove(entry)
            catalog.save(*(entry for _, _, entry in placed))
            for item, _, entry in placed:
                if not entry.gone:
                    catalog.close(entry)
                    item.on_ready(entry.id)
