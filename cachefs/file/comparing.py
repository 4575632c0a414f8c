"""Whether the bytes that we hold of a file are still the source's, after its stamps have moved."""

import functools

from cachefs.cache.disk import Disk
from cachefs.cache.entry import HOLE, STORED, WRITTEN, Entry, hash_of
from cachefs.cache.store import Store
from cachefs.file.access import Access
from cachefs.file.open_file import OpenFile, OpenFiles, Witness
from cachefs.model import CHUNK, chunk_count


def note_witness(file: OpenFile, offset: int, data: bytes) -> None:
    """Keep the hashes of the first and the latest read that the cache may lack."""
    file.witnesses[1:] = []
    file.witnesses.append(Witness(offset, len(data), hash_of(data)))


class Comparing:
    """Reads chunks from the source, and takes the doubt off those that match the cache file."""

    def __init__(self, files: OpenFiles, access: Access, store: Store, disk: Disk) -> None:
        self._files, self._access, self._store, self._disk = files, access, store, disk

    async def is_mapped(self, file: OpenFile) -> bool:
        entry = file.cached
        return entry is not None and await self._disk.run(lambda: self._store.is_mapped(entry.id))

    def has_no_evidence(self, file: OpenFile) -> bool:
        """Whether its handles may have read bytes, and none of them can be compared."""
        was_read = file.was_read or self._files.native_opens(file) > 0
        has_bytes = file.witnesses or (file.cached and file.cached.available())
        return was_read and file.attrs.size > 0 and not has_bytes

    async def ends_match(self, file: OpenFile) -> bool:
        """Finds most rewrites before a handle has been given any of their bytes."""
        witnesses = set(file.witnesses)
        if entry := file.cached:
            held = [index for index, state in enumerate(entry.states) if STORED <= state != HOLE]
            for index in {*held[:1], *held[-1:]}:
                if (data := await self.matching_chunk(file, entry, index)) is None:
                    return False
                witnesses.discard(Witness(index * CHUNK, len(data), hash_of(data)))
        for offset, size, digest in witnesses:
            if hash_of(await self._read(file, offset, size)) != digest:
                return False
        return True

    async def all_match(self, file: OpenFile) -> bool:
        if not (entry := file.cached):
            return True
        await self.confirm_holes(file, entry)
        doubts, index = entry.doubts, -1
        while (index := doubts.find(1, index + 1)) >= 0 and not entry.gone:
            if entry.states[index] >= STORED:
                if await self.matching_chunk(file, entry, index) is None:
                    return False
            elif index not in file.fill.loads:
                entry.confirm(index, doubts)
        return True

    async def matching_chunk(self, file: OpenFile, entry: Entry, index: int) -> bytes | None:
        """The source's bytes of a chunk that we hold, or None if they differ from ours."""
        doubts, span = entry.doubts, (index * CHUNK, entry.length(index))
        if entry.states[index] == HOLE:
            digest = hash_of(bytes(span[1]))
        elif entry.states[index] == WRITTEN:
            digest = await self._disk.run(functools.partial(self._store.hash, entry.id, *span))
        else:
            digest = entry.hashes[index]
        if hash_of(data := await self._read(file, *span)) != digest:
            return None
        entry.confirm(index, doubts)
        return data

    async def confirm_holes(self, file: OpenFile, entry: Entry) -> None:
        """Those that the source still calls holes need not be read."""
        if not entry.count(HOLE):
            return
        await self._access.connect(file)
        assert file.reader
        doubts, size, start = entry.doubts, entry.attrs.size, 0
        if (extents := await file.reader.data_extents(size)) is not None:
            for first, end in [*extents, (len(doubts) * CHUNK, 0)]:
                entry.confirm_holes(range(start, first // CHUNK), doubts)
                start = chunk_count(end)

    async def _read(self, file: OpenFile, offset: int, size: int) -> bytes:
        await self._access.connect(file)
        assert file.reader
        return await file.reader.read(offset, size, size, sync=True)
