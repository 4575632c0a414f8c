"""The journal's records of nodes, files, handles and locks. The restore_*.py modules read them."""

import struct
from collections.abc import Sequence
from typing import Any, NamedTuple

from cachefs.cache.entry import Entry
from cachefs.file.handles import Handle
from cachefs.file.open_file import OpenFile
from cachefs.inodes.node import Node, PageState
from cachefs.inodes.numbers import Numbers
from cachefs.inodes.states import IN_MEMORY
from cachefs.journal import Journal, Kind
from cachefs.locks.locked_files import LockedFile
from cachefs.source.source_file import SourceFile

# A node's folder or 0, its state, and whether its pages are stale. Then come its packed attributes,
# and its name or, with no folder, the path at which it was last seen.
NODE_HEAD = struct.Struct("=QB?")


class FileRecord(NamedTuple):
    state: str
    packed: bytes
    aliases: list[int]
    who: Any
    was_written: bool
    has_stale_pages: bool
    is_loaded: bool
    was_cut_off: bool
    cache_file: int  # 0 for none
    chunks: bytes  # only in hand-over 2. Now they have a record of their own.
    is_outdated: bool
    is_unconfirmed: bool
    is_mixed: bool
    is_provisional: bool
    witnesses: Sequence[tuple[int, int, int]] = ()  # from hand-over 5 on


class Checkpoint:
    """Owns the form of those records. The packages below tell it of each change."""

    def __init__(self, journal: Journal) -> None:
        self._journal, self.generation = journal, journal.generation

    def note_node(self, node: Node, last_seen: bytes) -> None:
        node.save(node.pages is PageState.STALE, last_seen)

    def note_numbers(self, node: Node, numbers: Numbers) -> None:
        self._journal.save(Kind.NUMBERS, node.id, tuple(numbers))

    def forget_node(self, node: Node, had_numbers: bool) -> None:
        node.unsave()
        if had_numbers:
            self._journal.drop(Kind.NUMBERS, node.id)

    def note_file(self, file: OpenFile) -> None:
        node, entry, who = file.node, file.cached, file.source.who and tuple(file.source.who)
        record = (
            *(node.state.name, node.packed, [alias.id for alias in file.aliases], who),
            *(file.writes.any, file.pages.are_stale, file.copy.is_loaded, file.check.was_cut_off),
        )
        copy: tuple[object, ...] = (0, b"", False, False, False, False)
        if entry:
            doubts = entry.is_unconfirmed, entry.is_mixed, entry.is_provisional
            copy = entry.id, b"", entry.is_outdated, *doubts
            self._note_chunks(node.id, entry)
        else:
            self._journal.drop_chunks(node.id)
        witnesses = list(map(tuple, file.comparer.witnesses))
        self._journal.save(Kind.FILE, node.id, (*record, *copy, witnesses))

    def note_memory(self, node: Node, data: bytearray) -> None:
        if node.state in IN_MEMORY and data:
            self._journal.put(Kind.LOCAL_BYTES, node.id, data)
        else:
            self._journal.drop(Kind.LOCAL_BYTES, node.id)

    def forget_file(self, node: int) -> None:
        self._journal.drop(Kind.FILE, node)
        self._journal.drop_chunks(node)
        self._journal.drop(Kind.LOCAL_BYTES, node)

    def note_handle(self, handle: Handle) -> None:
        held = [each.descriptor.serial for each in handle.descriptors]
        who = handle.who and tuple(handle.who)
        row = handle.flags, who, handle.is_direct, handle.pending_error, held
        self._journal.save(Kind.HANDLE, handle.number, row)

    def note_deferred_handle(self, number: int, flags: int, writer: SourceFile) -> None:
        row = flags, writer.who and tuple(writer.who), False, 0, [writer.descriptor.serial]
        self._journal.save(Kind.HANDLE, number, row)

    def forget_handle(self, number: int) -> None:
        self._journal.drop(Kind.HANDLE, number)

    def unkept_bytes(self, node: Node) -> int | None:
        count: int | None = self._journal.load(Kind.UNKEPT_BYTES, node.id)
        return count

    def note_unkept_bytes(self, node: Node, count: int | None) -> None:
        self._save_or_drop(Kind.UNKEPT_BYTES, node.id, count)

    def note_locks(self, file: LockedFile) -> None:
        descriptors = [holding.descriptor for holding in file.holdings.values()]
        serials = [each.descriptor.serial if each else 0 for each in descriptors]
        record = list(map(tuple, file.table.held)), serials, list(file.watches)
        self._journal.save(Kind.LOCKS, file.number, record)

    def forget_locks(self, number: int) -> None:
        self._journal.drop(Kind.LOCKS, number)

    def forget_fast_lock(self, owner: int) -> None:
        self._journal.drop(Kind.SHARED_FLOCK, owner)

    def are_lost(self, descriptor: SourceFile) -> bool:
        return bool(self._journal.load(Kind.LOST_LOCKS, descriptor.descriptor.serial))

    def note_lost(self, descriptor: SourceFile, are_lost: bool) -> None:
        self._save_or_drop(Kind.LOST_LOCKS, descriptor.descriptor.serial, are_lost or None)

    def _note_chunks(self, node: int, entry: Entry) -> None:
        patch, count = self._journal.patch_chunks, len(entry.states)
        changed = entry.take_changed()
        if not patch(node, entry.id, count, min(changed.start, count), entry.map_of(changed)):
            patch(node, entry.id, count, 0, entry.map_of(range(count)))

    def _save_or_drop(self, kind: Kind, key: int, value: object) -> None:
        if value is None:
            self._journal.drop(kind, key)
        else:
            self._journal.save(kind, key, value)
