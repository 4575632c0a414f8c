"""The journal in shared memory, and what the fast path offers a daemon that takes over."""

from collections.abc import Sequence

from cachefs.errors import UserError
from cachefs.journal import FdStore, Journal, Kind
from cachefs.native import _native

_NAME = "journal"


class NativeJournal(Journal):
    """Owns the shared memory, which the fd store keeps for the next daemon."""

    put = staticmethod(_native.put_record)
    get = staticmethod(_native.get_record)
    drop = staticmethod(_native.drop_record)
    patch_chunks = staticmethod(_native.patch_chunks)
    drop_chunks = staticmethod(_native.drop_chunks)
    inherited_references = staticmethod(_native.inherited_references)
    adopt_handle = staticmethod(_native.adopt_handle)
    close_backing = staticmethod(_native.close_backing)
    share_lock = staticmethod(_native.share_lock)
    replay = staticmethod(_native.replay)

    def __init__(self, generation: int, fd_store: FdStore) -> None:
        self.generation = generation
        if (memory := fd_store.inherit(_NAME)) is None:
            fd_store.hold(_NAME, memory := _native.new_memory("cachefs-journal"))
        self.last_backing, has_gaps = _native.open_journal(memory)
        if has_gaps:
            raise UserError("the journal is incomplete, because the last daemon ran out of memory")

    def keys(self, kind: Kind) -> Sequence[int]:
        return memoryview(_native.record_keys(kind)).cast("Q")
