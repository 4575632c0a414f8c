"""The entry of a file that was open when the last daemon ended. This blocks, and needs the lock.

The journal says which chunks are ready, and those are trusted as they were a moment ago. Only the
ledger has hashes, and it may be behind. A chunk that it lacks is hashed anew, unless the cache
file's seal is broken: then only a hash from the ledger can vouch for a chunk.
"""

from cachefs.cache import eviction
from cachefs.cache.entry import ABSENT, HEAD_BYTES, HOLE, READY, RESERVED, STORED, WRITTEN, Entry
from cachefs.cache.records import Records
from cachefs.cache.seals import is_sealed
from cachefs.errors import CACHE_DISK_FAULTS, tolerate
from cachefs.model import Attrs


def restore_entry(
    records: Records, file: int, attrs: Attrs, chunks: bytes, is_passed_through: bool
) -> Entry | None:
    """It is claimed. None if the cache file is of no use."""
    with tolerate(CACHE_DISK_FAULTS):
        return _restore(records, file, attrs, chunks, is_passed_through)
    return None


def _restore(
    records: Records, file: int, attrs: Attrs, chunks: bytes, is_passed_through: bool
) -> Entry | None:
    row = records.ledger.by_id(file)
    saved = records.entry_of(row) if row and row.size == attrs.size else None
    entry = Entry(file, row.path if row else b"", attrs, row.priority if row else eviction.NEW)
    stat = records.store.stat(file)
    is_right_size = stat.st_size == attrs.size and len(chunks) == len(entry.states)
    if file in records.claimed or not (is_right_size or is_passed_through):
        return None
    for index, state in enumerate(chunks[: len(entry.states)].ljust(len(entry.states), b"\0")):
        known = saved.states[index] if saved else RESERVED
        if is_passed_through and state < READY:
            state = WRITTEN  # whatever it holds, the kernel reads it
        if state in (READY, STORED) and saved and known in (READY, STORED):
            entry.set(index, state, saved.hashes[index])
        elif state == READY:
            entry.set(index, HOLE if known == HOLE else WRITTEN)
        elif state:
            entry.set(index, RESERVED if state == STORED else state)
    if not is_sealed(stat):
        if not is_passed_through:
            entry.replace(0, len(entry.states), WRITTEN, RESERVED)
            entry.replace(0, len(entry.states), HOLE, ABSENT)
        records.distrust(entry, row)
    if entry.states and entry.states[0] >= STORED:
        with tolerate(CACHE_DISK_FAULTS):
            entry.set_head(records.store.read(file, 0, min(HEAD_BYTES, attrs.size)))
    entry.resume(row, stat.st_blocks * 512)
    records.add_claim(entry)
    return entry
