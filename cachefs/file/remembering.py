"""The journal's records of files in use and of their handles. resuming.py reads them."""

from typing import Any, NamedTuple

from cachefs.file.handles import Handle, Handles
from cachefs.file.node import Pages
from cachefs.file.open_file import OpenFile
from cachefs.file.state import IN_MEMORY
from cachefs.journal import Journal, Kind


class FileRecord(NamedTuple):
    state: str
    packed: bytes
    twins: list[int]
    who: Any
    was_written: bool
    has_stale_pages: bool
    is_loaded: bool
    cache_file: int  # 0 for none
    chunks: bytes
    is_outdated: bool
    is_unconfirmed: bool
    is_mixed: bool
    is_provisional: bool


class Remembering:
    def __init__(self, journal: Journal, handles: Handles) -> None:
        self._journal, self._handles = journal, handles

    def note_file(self, file: OpenFile) -> None:
        node, entry, who = file.node, file.cached, file.who and tuple(file.who)
        record = (
            *(node.state.name, node.packed, [twin.id for twin in file.twins], who),
            *(file.was_written, node.pages is Pages.STALE or bool(file.drops), file.is_loaded),
        )
        copy: tuple[object, ...] = (0, b"", False, False, False, False)
        if entry:
            doubts = entry.is_unconfirmed, entry.is_mixed, entry.is_provisional
            copy = entry.id, bytes(entry.states), entry.is_outdated, *doubts
        self._journal.save(Kind.FILE, node.id, record + copy)

    def note_local_bytes(self, file: OpenFile) -> None:
        if file.state in IN_MEMORY and file.local:
            self._journal.put(Kind.LOCAL_BYTES, file.node.id, file.local)
        else:
            self._journal.drop(Kind.LOCAL_BYTES, file.node.id)

    def forget_file(self, node: int) -> None:
        self._journal.drop(Kind.FILE, node)
        self._journal.drop(Kind.LOCAL_BYTES, node)

    def note_handle(self, handle: Handle) -> None:
        held = [each.descriptor.serial for each in self._handles.descriptors(handle)]
        who = handle.who and tuple(handle.who)
        row = handle.flags, who, handle.is_direct, handle.pending_error, held
        self._journal.save(Kind.HANDLE, handle.number, row)

    def forget_handle(self, handle: Handle) -> None:
        self._journal.drop(Kind.HANDLE, handle.number)
