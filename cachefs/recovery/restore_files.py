"""Takes on the files, handles and locks of an earlier daemon. Nothing here asks the source."""

import collections
import functools
import os
import struct
from collections.abc import Awaitable, Callable, Mapping
from typing import NamedTuple

from cachefs.cache.entry import HIDDEN, READY
from cachefs.file.comparer import Witness
from cachefs.file.open_file import OpenFile
from cachefs.inodes.node import Node, PageState
from cachefs.inodes.states import CACHING, RETIRED, Event, State
from cachefs.journal import Kind
from cachefs.locks.table import Lock
from cachefs.model import Attrs, Identity, Who, chunk_count, may_read
from cachefs.native.index import FH_NATIVE, FH_NUMBER, FH_READ_ONLY
from cachefs.native.journal import NativeJournal
from cachefs.recovery.checkpoint import FileRecord
from cachefs.recovery.restore_entries import restore_entry
from cachefs.recovery.restore_nodes import restore_state
from cachefs.source.opening import Inherited
from cachefs.system.modes import mode_allows
from cachefs.vfs.vfs import Vfs

PAIR = struct.Struct("=QQ")
_WITHOUT_HIDDEN = bytes(state & ~HIDDEN for state in range(256))


class Left(NamedTuple):
    """What the kernel holds and awaits."""

    handles: dict[int, tuple[int, Who]]  # by fh: its node, and who opened it
    changing: set[int]  # the nodes with a change that is not answered
    opening: set[int]  # those with such an open
    until_alone: Callable[[], Awaitable[None]]  # when no earlier daemon can change the source


class FileRestorer:
    """Reads the journal's files in, once the fast path has its own handles back."""

    def __init__(self, journal: NativeJournal, vfs: Vfs, left: Left) -> None:
        self._journal, self._files, self._locks = journal, vfs.files, vfs.locks
        self._cache, self._left = vfs.cache, left
        self._held: Mapping[int, Inherited] = vfs.source.inherit()
        descriptors = (each for each in self._held.values() if may_read(each.file.flags))
        self._readers = {each.identity: each.file for each in descriptors}

    def restore(self) -> None:
        """It blocks on the cache disk."""
        files = self._restore_files()
        self._restore_locks()
        for file in files:
            file.release()
        for inherited in self._held.values():
            inherited.file.close()

    def _restore_files(self) -> list[OpenFile]:
        journal, find, files = self._journal, self._files.inodes.table.known, []
        records = {node: FileRecord(*row) for node, row in journal.load_all(Kind.FILE)}
        handles = collections.defaultdict(list)
        for fh, (number, who) in self._left.handles.items():
            handles[number].append(fh)
            self._files.table.note_opener(number, who)
        aliases = {alias for record in records.values() for alias in record.aliases}
        numbers = {fh & FH_NUMBER for fh in self._left.handles if not fh & FH_NATIVE}
        for number in set(journal.keys(Kind.HANDLE)) - numbers:
            journal.drop(Kind.HANDLE, number)
        for number in set(journal.keys(Kind.CHUNKS)) - records.keys():
            journal.drop_chunks(number)
        for number in records.keys() | handles.keys():
            if number in aliases or not (node := find(number)):
                self._files.log.forget_file(number)
                continue
            record = records.get(number)
            earlier = list(filter(None, map(find, record.aliases))) if record else []
            own = [fh for each in (node, *earlier) for fh in handles.get(each.id, ())]
            files.append(self._restore_file(node, record, earlier, own))
        return files

    def _restore_file(
        self, node: Node, record: FileRecord | None, aliases: list[Node], handles: list[int]
    ) -> OpenFile:
        state = State[record.state] if record else None
        is_deferred = not record and any(not fh & (FH_NATIVE | FH_READ_ONLY) for fh in handles)
        was_writing = node.id in self._left.changing or state is State.WRITING or is_deferred
        if record:
            restore_state(self._files, node, State[record.state], False)
            node.set_attrs(Attrs.unpack(record.packed))
        file = self._files.acquire(node)
        with self._files.lifecycle.publishing_once(file):
            self._restore_facts(file, record, aliases)
            if file.state in CACHING:
                self._restore_copy(file, record, was_writing)
            is_passed_through = self._cache.index.delegation(node.id).passthrough
            if file.state is State.SUPERSEDED and is_passed_through and not file.cached:
                self._files.lifecycle.note_left_behind(node)
            for fh in handles:
                file.comparer.note_read()
                if not fh & FH_NATIVE:
                    self._restore_handle(file, fh & FH_NUMBER)
        self._files.inodes.table.checkpoint(node)
        if not file.handles.any():
            file.offer(Event.CLOSED)
        if node.pages is PageState.STALE or (record and record.has_stale_pages):
            file.growth.begin()  # that may be why they were to be dropped
        if was_writing or (record and record.is_provisional):
            file.provisional.note_unwatched_write()
        if file.state is State.STABLE and was_writing:
            file.check.learn_own_writes(self._left.until_alone)
        elif file.state is State.STABLE and state is State.CHECKING:
            file.check.start()
        return file

    def _restore_facts(
        self, file: OpenFile, record: FileRecord | None, aliases: list[Node]
    ) -> None:
        node, attrs = file.node, file.attrs
        file.copy.set_right(is_sure=mode_allows(attrs, os.R_OK))
        if node.state in RETIRED:
            self._files.inodes.paths.take_names(node)
        for alias in aliases:
            self._files.lifecycle.restore_alias(file, alias)
        if reader := self._readers.get((*attrs.identity, attrs.birth)):
            file.source.offer_reader(reader)
            file.source.adopt(reader)
        if record and record.who:
            file.source.act_as(Identity(*record.who))
        if record and record.was_written:
            file.writes.note_now()
        for witness in record.witnesses if record else ():
            file.comparer.note_witness(Witness(*witness))
        if record and record.was_cut_off:
            file.check.note_cut_off()
        if aliases or (reader and node.id in self._left.opening):  # a second try needs both
            file.retries.expect()
        if file.memory.is_used:
            file.memory.write(0, self._journal.get(Kind.LOCAL_BYTES, node.id) or bytes(attrs.size))

    def _restore_copy(self, file: OpenFile, record: FileRecord | None, was_writing: bool) -> None:
        """A file that gets no entry here is loaded later, as after a remount."""
        catalog, records = self._cache.catalog, self._cache.records
        delegations = [self._cache.index.delegation(n.id) for n in (file.node, *file.aliases)]
        passed = next((each.file for each in delegations if each.passthrough), 0)
        number = delegations[0].file or passed
        chunks = bytes([READY]) * chunk_count(file.attrs.size)
        if record and record.is_loaded:
            number, chunks = record.cache_file, record.chunks or self._chunks_of(file.node, record)
        # Passed-through readers can have no other copy, so theirs is brought up to date instead.
        if was_writing and not (number and number == passed):
            return file.copy.drop()
        restore = functools.partial(
            restore_entry, records, number, file.attrs, chunks, number == passed
        )
        if number and (entry := records.run_now(restore)):
            catalog.adopt(entry)
            if file.state is State.SUPERSEDED or (record and record.is_outdated):
                catalog.mark_outdated(entry)
            if record and record.is_unconfirmed:
                catalog.mark_unconfirmed(entry)
                if record.is_mixed and number != passed:
                    entry.mark_mixed()
            file.copy.take(entry)

    def _chunks_of(self, node: Node, record: FileRecord) -> bytes:
        """The map starts with its cache file and its length: see native/src/index/chunk_maps.c."""
        found = self._journal.get(Kind.CHUNKS, node.id) or bytes(PAIR.size)
        file, count = PAIR.unpack_from(found)
        states = found[PAIR.size :][:count] if file == record.cache_file else b""
        return states.translate(_WITHOUT_HIDDEN)

    def _restore_handle(self, file: OpenFile, number: int) -> None:
        flags, who, is_direct, error, serials = self._journal.load(Kind.HANDLE, number)
        handle = self._files.handles.begin(file, flags, Identity(*who) if who else None, number)
        handle.take_on(is_direct, error, [self._held[n].file for n in serials if n in self._held])
        self._files.handles.hand_over(handle, is_direct)

    def _restore_locks(self) -> None:
        """As far as their handles are still open."""
        journal, handles, held = self._journal, self._left.handles, self._held
        for owner in journal.keys(Kind.SHARED_FLOCK):
            number, fh = PAIR.unpack(journal.get(Kind.SHARED_FLOCK, owner) or b"")
            if fh not in handles or not journal.share_lock(number, owner, fh):
                journal.drop(Kind.SHARED_FLOCK, owner)
        for number, (rows, serials, nodes) in journal.load_all(Kind.LOCKS):
            locks = [lock for lock in map(Lock._make, rows) if lock.fh in handles]
            by_kind = zip((False, True), serials, strict=True)
            holders = {is_flock: held[n].file.share() for is_flock, n in by_kind if n in held}
            self._locks.adopt(number, locks, holders, nodes)
