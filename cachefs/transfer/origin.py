"""Getting one version's bytes from the source or a peer."""

from cachefs.cache.cache import Cache
from cachefs.cache.entry import hash_of
from cachefs.errors import SourceChanged
from cachefs.file.comparer import Witness
from cachefs.file.open_file import OpenFile
from cachefs.inodes.states import RETIRED, Event, State
from cachefs.model import CHUNK, relative_to
from cachefs.native import runs
from cachefs.native.runs import Run
from cachefs.source.chunks import Arrival, Changed
from cachefs.source.source import Source
from cachefs.source.source_file import SourceFile


class Origin:
    """Opens one file on the source, and sees to it that what is fetched is of its version."""

    def __init__(self, file: OpenFile, source: Source, cache: Cache) -> None:
        self._file, self._source, self._cache = file, source, cache

    @property
    def is_sparse(self) -> bool:
        """Whether chunks of zeros may be holes. Some sources hide that a vast file is empty."""
        attrs = self._file.attrs
        return attrs.blocks * 512 < attrs.size or attrs.size > self._cache.space.quota.capacity

    async def connect(self, insist: bool = True) -> None:
        file = self._file
        if file.source.reader:
            return
        async with file.lock.shared():
            if found := await file.source.connect(insist):
                await file.check.notice(found)
                await self._find_holes()

    async def fetch(self, run: Run) -> Arrival | None:
        """None to be asked again. The caller shares the file's lock, and no check is running."""
        file = self._file
        epoch, reader = file.copy.epoch, file.source.reader
        if not reader:
            return None
        try:
            if file.state is State.WRITING:
                # Our own writes hide the stamps; the size is all there is to check.
                return await reader.fetch_run(run, None)
            arrival = await self._fetch_version(reader, run)
        except Changed as changed:
            if (arrival := changed.arrival) and not (file.cached and file.cached.held()):
                self.note_witness(run.offset, arrival)
            await file.check.notice(changed.found)
            if file.state in RETIRED:
                raise SourceChanged from None
        except SourceChanged:
            await file.check.wait()
            file.offer(Event.REWRITTEN)
            raise
        return arrival if epoch == file.copy.epoch else None

    def note_witness(self, offset: int, arrival: Arrival) -> None:
        """Of bytes that a reader may get, and that the cache file does not have."""
        size, last = len(arrival.block), len(arrival.digests) - 1
        for index in {0, last}:
            span = offset + index * CHUNK, min(CHUNK, size - index * CHUNK)
            self._file.comparer.note_witness(Witness(*span, arrival.digests[index]))

    async def _fetch_version(self, reader: SourceFile, run: Run) -> Arrival | None:
        file, group, version = self._file, self._cache.group, self._file.attrs
        is_shared = group and file.state is State.STABLE and not file.writes.any
        if not group or not (path := is_shared and relative_to(file.copy.key(), self._source.path)):
            return await reader.fetch_run(run, version)
        if version.size <= CHUNK:
            try:
                data = await group.fetch(reader, path, version, run.offset, run.size)
            except Changed:
                return await reader.fetch_run(run, version)
            (block := runs.new_block(run.size))[:] = data
            arrival = Arrival(block, [hash_of(data)])
        elif received := await group.receive(reader.who, path, version, run.offset, run.size):
            arrival = received
        else:
            return await reader.fetch_run(run, version)
        # The file may have moved on to a version with which nobody compared these bytes.
        await file.check.wait()
        return arrival if file.attrs.stamps == version.stamps else None

    async def _find_holes(self) -> None:
        file = self._file
        attrs, reader = file.attrs, file.source.reader
        is_worth_it = attrs.size > CHUNK and self.is_sparse
        if not reader or not is_worth_it or file.state is not State.STABLE:
            return
        extents = await reader.data_extents(attrs.size)
        if extents is None or (await reader.stat(True)).stamps != attrs.stamps:
            return
        if (entry := file.copy.current()) and await self._cache.space.materialize(entry):
            if entry.attrs.stamps == attrs.stamps:
                entry.mark_holes(extents)
