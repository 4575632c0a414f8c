"""Whether the bytes that we hold of a file are still the source's, after its stamps have moved."""

import functools
from typing import TYPE_CHECKING, NamedTuple

from cachefs.cache.cache import Cache
from cachefs.cache.entry import HOLE, STORED, WRITTEN, Entry, hash_of
from cachefs.inodes.states import FOLLOWS_SOURCE
from cachefs.model import CHUNK, chunk_count
from cachefs.source.source_file import SourceFile

if TYPE_CHECKING:
    from cachefs.file.open_file import OpenFile


class Witness(NamedTuple):
    """Bytes that were read from the source and may not be in the cache."""

    offset: int
    size: int
    digest: int

    @classmethod
    def of(cls, offset: int, data: bytes) -> "Witness":
        return cls(offset, len(data), hash_of(data))


class Comparer:
    """Owns the evidence of what handles have read. It takes the doubt off chunks that match."""

    def __init__(self, file: "OpenFile", cache: Cache) -> None:
        self._file, self._cache = file, cache
        self.witnesses: list[Witness] = []  # the next daemon gets these too
        self._was_read = False

    def note_read(self) -> None:
        self._was_read = True

    def note_unread(self) -> None:
        """No handle is left that has read any of it."""
        self._was_read = False
        if self._file.state in FOLLOWS_SOURCE:  # they may be of any version by now
            self.forget_witnesses()

    def note_witness(self, witness: Witness) -> None:
        """It keeps the first and the latest."""
        self.witnesses[1:] = [witness]
        self._file.changed()

    def forget_witnesses(self) -> None:
        if self.witnesses:
            self.witnesses.clear()
            self._file.changed()

    def has_no_evidence(self) -> bool:
        """Whether its handles may have read bytes, and none of them can be compared."""
        file = self._file
        was_read = self._was_read or file.handles.native() > 0
        has_bytes = self.witnesses or (file.cached and file.cached.available())
        return was_read and file.attrs.size > 0 and not has_bytes

    async def ends_match(self) -> bool:
        """Finds most rewrites before a handle has been given any of their bytes."""
        witnesses = set(self.witnesses)
        if entry := self._file.cached:
            held = [index for index, state in enumerate(entry.states) if STORED <= state != HOLE]
            for index in {*held[:1], *held[-1:]}:
                if (data := await self.matching_chunk(entry, index)) is None:
                    return False
                witnesses.discard(Witness.of(index * CHUNK, data))
        for offset, size, digest in witnesses:
            if hash_of(await self._read(offset, size)) != digest:
                return False
        return True

    async def all_match(self) -> bool:
        if not (entry := self._file.cached):
            return True
        await self.confirm_holes(entry)
        doubts, index = entry.doubts, -1
        while (index := doubts.find(1, index + 1)) >= 0 and not entry.gone:
            if entry.states[index] >= STORED:
                if await self.matching_chunk(entry, index) is None:
                    return False
            elif index not in self._file.fetcher.loading:
                entry.confirm(index, doubts)
        return True

    async def matching_chunk(self, entry: Entry, index: int) -> bytes | None:
        """The source's bytes of a chunk that we hold, or None if they differ from ours."""
        doubts, span, cache = entry.doubts, (index * CHUNK, entry.length(index)), self._cache
        if entry.states[index] == HOLE:
            digest = hash_of(bytes(span[1]))
        elif entry.states[index] == WRITTEN:
            digest = await cache.disk.run(functools.partial(cache.store.hash, entry.id, *span))
        else:
            digest = entry.hashes[index]
        if hash_of(data := await self._read(*span)) != digest:
            return None
        entry.confirm(index, doubts)
        return data

    async def confirm_holes(self, entry: Entry) -> None:
        """Those that the source still calls holes need not be read."""
        if not entry.count(HOLE):
            return
        reader = await self._reader()
        doubts, size, start = entry.doubts, entry.attrs.size, 0
        if (extents := await reader.data_extents(size)) is not None:
            for first, end in [*extents, (len(doubts) * CHUNK, 0)]:
                entry.confirm_holes(range(start, first // CHUNK), doubts)
                start = chunk_count(end)

    async def _read(self, offset: int, size: int) -> bytes:
        return await (await self._reader()).read(offset, size, size, sync=True)

    async def _reader(self) -> SourceFile:
        await self._file.source.connect()
        assert self._file.source.reader
        return self._file.source.reader
