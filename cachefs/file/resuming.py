"""Takes on the files and handles that an earlier daemon had open. Nothing here asks the source."""

import collections
import functools
from collections.abc import Awaitable, Callable, Mapping
from typing import NamedTuple

import trio

from cachefs.cache.catalog import Catalog
from cachefs.cache.entry import READY
from cachefs.cache.records import Records
from cachefs.cache.resumed import resume_entry
from cachefs.file.access import Access
from cachefs.file.changes import Changes
from cachefs.file.copies import Copies
from cachefs.file.io import Io
from cachefs.file.lifecycle import Lifecycle
from cachefs.file.node import Node
from cachefs.file.open_file import OpenFile, OpenFiles
from cachefs.file.pages import PageCache
from cachefs.file.provisional import Provisional
from cachefs.file.remembering import FileRecord, Remembering
from cachefs.file.state import CACHING, IN_MEMORY, Event, State
from cachefs.journal import Journal, Kind
from cachefs.model import Identity, Who, chunk_count, may_read
from cachefs.native.index import FH_NATIVE, FH_NUMBER, Index
from cachefs.source.source import Inherited

_SECOND_TRY_SECONDS = 1.0


class Left(NamedTuple):
    """What the kernel holds and awaits."""

    handles: dict[int, tuple[int, Who]]  # by fh: its node, and who opened it
    changing: set[int]  # the nodes with a change that is not answered
    opening: set[int]  # those with such an open
    until_alone: Callable[[], Awaitable[None]]  # when no earlier daemon can change the source


class Resuming:
    def __init__(
        self,
        journal: Journal,
        remembering: Remembering,
        files: OpenFiles,
        lifecycle: Lifecycle,
        copies: Copies,
        access: Access,
        changes: Changes,
        pages: PageCache,
        io: Io,
        provisional: Provisional,
        records: Records,
        catalog: Catalog,
        index: Index,
    ) -> None:
        self._journal, self._remembering, self._files = journal, remembering, files
        self._lifecycle, self._copies, self._access = lifecycle, copies, access
        self._changes, self._pages, self._io, self._provisional = changes, pages, io, provisional
        self._records, self._catalog, self._index = records, catalog, index

    def resume(
        self, left: Left, find: Callable[[int], Node | None], held: Mapping[int, Inherited]
    ) -> list[OpenFile]:
        """The front has its native handles already. The caller releases the files. Blocks."""
        journal, files = self._journal, []
        records = {node: FileRecord(*row) for node, row in journal.load_all(Kind.FILE)}
        handles = collections.defaultdict(list)
        for fh, (number, who) in left.handles.items():
            handles[number].append(fh)
            self._files.last_opener[number] = who
        readers = {each.identity: each.file for each in held.values() if may_read(each.file.flags)}
        twins = {twin for record in records.values() for twin in record.twins}
        numbers = {fh & FH_NUMBER for fh in left.handles if not fh & FH_NATIVE}
        for number in set(journal.keys(Kind.HANDLE)) - numbers:
            journal.drop(Kind.HANDLE, number)
        for number in records.keys() | handles.keys():
            if number in twins or not (node := find(number)):
                self._remembering.forget_file(number)
                continue
            record = records.get(number)
            earlier = filter(None, map(find, record.twins)) if record else ()
            files.append(file := self._lifecycle.resume(node, record, list(earlier)))
            if reader := readers.get((*file.attrs.identity, file.attrs.birth)):
                file.reader = reader.share()
                self._access.adopt(file, reader)
            own = [fh for each in (node, *file.twins) for fh in handles.get(each.id, ())]
            self._resume_file(file, record, own, held, left)
        return files

    def _resume_file(
        self,
        file: OpenFile,
        record: FileRecord | None,
        handles: list[int],
        held: Mapping[int, Inherited],
        left: Left,
    ) -> None:
        node, now, state = file.node, trio.current_time(), State[record.state] if record else None
        was_writing = node.id in left.changing or state is State.WRITING
        file.was_read = bool(handles)
        if record:
            file.who = Identity(*record.who) if record.who else file.who
            file.written_at = now if record.was_written else file.written_at
        if file.twins or (file.reader and node.id in left.opening):  # a second try needs both
            file.no_passthrough_until = now + _SECOND_TRY_SECONDS
        if file.state in IN_MEMORY:
            file.local[:] = self._journal.get(Kind.LOCAL_BYTES, node.id) or bytes(file.attrs.size)
        if file.state in CACHING:
            self._resume_copy(file, record, was_writing)
        for fh in handles:
            if not fh & FH_NATIVE:
                self._resume_handle(file, fh & FH_NUMBER, held)
        self._lifecycle.end_resuming(file)
        if not self._files.has_handles(file):
            self._lifecycle.offer(node, Event.CLOSED)
        if record and record.has_stale_pages:
            self._pages.mark_stale(node)
        if was_writing or (record and record.is_provisional):
            self._provisional.note_unwatched_write(file)
        if file.state is State.STABLE and was_writing:
            self._changes.learn_own_writes(file, left.until_alone)
        elif file.state is State.STABLE and state is State.CHECKING:
            self._changes.check_again(file)

    def _resume_copy(self, file: OpenFile, record: FileRecord | None, was_writing: bool) -> None:
        """A file that gets no entry here is loaded later, as after a remount."""
        granted = [self._index.delegation(node.id) for node in (file.node, *file.twins)]
        passed = next((grant.file for grant in granted if grant.passthrough), 0)
        number, chunks = granted[0].file or passed, bytes([READY]) * chunk_count(file.attrs.size)
        if record and record.is_loaded:
            number, chunks = record.cache_file, record.chunks
        # Passed-through readers can have no other copy, so theirs is brought up to date instead.
        if was_writing and not (number and number == passed):
            return self._copies.drop(file)
        resume = functools.partial(
            resume_entry, self._records, number, file.attrs, chunks, number == passed
        )
        if number and (entry := self._records.run_now(resume)):
            self._catalog.adopt(entry)
            if file.state is State.SUPERSEDED or (record and record.is_outdated):
                self._catalog.mark_outdated(entry)
            if record and record.is_unconfirmed:
                self._catalog.mark_unconfirmed(entry)
                entry.is_mixed = record.is_mixed and number != passed
            self._copies.take(file, entry)

    def _resume_handle(self, file: OpenFile, number: int, held: Mapping[int, Inherited]) -> None:
        flags, who, is_direct, error, serials = self._journal.load(Kind.HANDLE, number)
        handle = self._io.begin(file, flags, Identity(*who) if who else None, number)
        handle.is_direct, handle.pending_error = is_direct, error
        for serial in serials:
            if serial in held:
                self._io.attach(handle, held[serial].file.share())
                handle.is_unflushed, handle.carries_mapped_pages = True, may_read(flags)
        self._io.hand_over(handle)
