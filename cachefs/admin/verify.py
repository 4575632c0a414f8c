"""Hashes what the cache disk holds, and drops the chunks that fail.

`cachefs verify` does so at once, and scrub.py slowly. Files are evicted, trimmed and written
meanwhile, so a chunk that fails is only a suspect. It is read again under the lock of `Records`,
beside its row as it is then: no chunk changes before its row has.
"""

import errno
import functools
import os
from collections.abc import Awaitable, Callable

from cachefs import logs
from cachefs.admin.report import MAX_LISTED, Report
from cachefs.cache.cache import Cache
from cachefs.cache.entry import HOLE, READY, RESERVED, STORED, Entry, hash_of
from cachefs.cache.ledger import Row
from cachefs.errors import tolerate
from cachefs.file.files import Files
from cachefs.inodes.states import Event
from cachefs.model import CHUNK, chunk_count, relative_to

_UNREADABLE = errno.EIO, errno.EUCLEAN, errno.EBADMSG, errno.ENODATA


class Verifier:
    """Checks files against their rows."""

    def __init__(self, files: Files, cache: Cache) -> None:
        self._files, self._records, self._catalog = files, cache.records, cache.catalog
        self.root = files.inodes.paths.key_of(b"")

    async def verify(self, progress: Report) -> Report:
        async def count(size: int) -> None:
            progress["done"] += size

        records = self._records
        self._catalog.save_active()
        total = await records.call(lambda: records.ledger.held_under(self.root))
        progress.update(done=0, total=total)
        files, bad_chunks, bad_files = 0, 0, []
        async for page in records.pages_under(self.root):
            for row in page:
                files += 1
                if bad := await self.check(row, count):
                    bad_chunks += bad
                    bad_files.append(os.fsdecode(relative_to(row.path, self.root) or b""))
        await records.call(records.ledger.commit)
        return {
            "checked_files": files,
            "checked_bytes": progress["done"],
            "bad_chunks": bad_chunks,
            "bad_files": bad_files[:MAX_LISTED],
        }

    async def check(self, row: Row, after_chunk: Callable[[int], Awaitable[None]]) -> int:
        """Returns how many of a file's chunks were bad. `after_chunk` gets each one's length."""
        records, bad = self._records, 0
        if not (entry := await records.call(functools.partial(self._snapshot, row.id))):
            return 0
        # Upkeep sees to a file that a cleaner has deleted.
        with tolerate({errno.ENOENT}):
            for index in await self._chunks_to_read(entry):
                if not await records.disk.run(functools.partial(self._is_right, entry, index)):
                    bad += await self._drop_if_bad(row, index)
                await after_chunk(entry.length(index))
        return bad

    async def _chunks_to_read(self, entry: Entry) -> list[int]:
        """Those with a hash, and the holes in which the disk shows data."""
        chunks = [index for index, state in enumerate(entry.states) if state in (READY, STORED)]
        if entry.count(HOLE):
            extents = functools.partial(self._records.store.extents, entry.id, entry.attrs.size)
            for start, end in await self._records.disk.run(extents):
                span = range(start // CHUNK, min(chunk_count(end), len(entry.states)))
                chunks += [index for index in span if entry.states[index] == HOLE]
        return sorted(set(chunks))

    async def _drop_if_bad(self, row: Row, index: int) -> bool:
        records, catalog = self._records, self._catalog
        failed: list[Entry] = []
        claimed: list[Entry] = []

        def look_again() -> list[Entry]:
            now = self._snapshot(row.id)
            if now and _is_held(now, index) and not self._is_right(now, index):
                failed.append(now)
                if now.id not in records.claimed:
                    records.add_claim(now)
                    claimed.append(now)
            return claimed

        with catalog.reserving([row.path]):
            await records.call_to_claim(look_again)
            for each in claimed:
                catalog.adopt(each)
            entry = catalog.active.get(row.id) if failed else None
            is_bad = entry is not None and _is_same_chunk(entry, failed[0], index)
            if entry and is_bad:
                logs.fault(entry.path, "its cached copy was damaged; dropped the bad part")
                records.index.withdraw(entry.id)
                entry.set(index, RESERVED)
                catalog.recharge(entry)
                catalog.save(entry)
                self._distrust_pages(entry)
            catalog.close(*claimed)
        return is_bad

    def _distrust_pages(self, entry: Entry) -> None:
        nodes = {file.node for file in self._files.table.all() if file.copy.entry is entry}
        if named := self._files.inodes.table.find(relative_to(entry.path, self.root) or b""):
            nodes.add(named)
        for node in nodes:
            with self._files.holding(node):  # or a native handle's pages would stay
                self._files.lifecycle.offer(node, Event.DISTRUSTED)

    # These two block.

    def _snapshot(self, file: int) -> Entry | None:
        row = self._records.ledger.by_id(file)
        return row and self._records.entry_of(row)

    def _is_right(self, entry: Entry, index: int) -> bool:
        size = entry.length(index)
        with tolerate(_UNREADABLE):
            data = self._records.store.read_from_disk(entry.id, index * CHUNK, size)
            if entry.states[index] == HOLE:
                return data == bytes(size)
            return hash_of(data) == entry.hashes[index]
        return False


def _is_held(entry: Entry, index: int) -> bool:
    return index < len(entry.states) and entry.states[index] in (READY, STORED, HOLE)


def _is_same_chunk(entry: Entry, other: Entry, index: int) -> bool:
    return _is_held(entry, index) and entry.hashes[index] == other.hashes[index]
