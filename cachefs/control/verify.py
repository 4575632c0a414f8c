"""cachefs verify: hash every cached chunk again, and drop those that fail."""

import contextlib
import os

from cachefs import logs
from cachefs.cache.catalog import stored_attrs
from cachefs.cache.entry import HOLE, READY, RESERVED, STORED, Entry
from cachefs.control.protocol import Message
from cachefs.control.request import Request
from cachefs.fs.nodes import TAINTED
from cachefs.fs.vfs import Vfs
from cachefs.model import CHUNK, chunk_count, relative_to

_MAX_LISTED = 1000


async def verify(vfs: Vfs, request: Request) -> Message:
    catalog, root = vfs.context.catalog, vfs.context.key(b"")
    for entry in catalog.active.values():
        catalog.save(entry)
    progress = request.progress
    progress.update(done=0, total=catalog.ledger.held_under(root))
    files, bad_chunks, bad_files = 0, 0, []
    for row in catalog.ledger.under(root):
        if not (before := _snapshot(vfs, row.id)):
            continue
        files += 1
        if dropped := _drop(vfs, before, await _find_bad(vfs, before, progress)):
            logs.fault(before.path, "verify found its cached copy damaged")
            bad_chunks += dropped
            bad_files.append(os.fsdecode(relative_to(before.path, root) or b""))
    catalog.ledger.commit()
    return {
        "checked_files": files,
        "checked_bytes": progress["done"],
        "bad_chunks": bad_chunks,
        "bad_files": bad_files[:_MAX_LISTED],
    }


def _snapshot(vfs: Vfs, file: int) -> Entry | None:
    catalog = vfs.context.catalog
    row = catalog.ledger.by_id(file)
    attrs = stored_attrs(row) if row else None
    return Entry.from_row(row, attrs, catalog.run) if row and attrs else None


async def _find_bad(vfs: Vfs, entry: Entry, progress: Message) -> set[int]:
    context, bad = vfs.context, set()
    for index in (i for i, state in enumerate(entry.states) if state in (READY, STORED)):
        try:
            if await context.hash_chunk(entry, index) != entry.hashes[index]:
                bad.add(index)
        except OSError:
            bad.add(index)
        progress["done"] += entry.length(index)
    if entry.count(HOLE):
        with contextlib.suppress(OSError):
            for start, end in context.catalog.store.extents(entry.id, entry.attrs.size):
                span = range(start // CHUNK, min(chunk_count(end), len(entry.states)))
                bad.update(index for index in span if entry.states[index] == HOLE)
    return bad


def _drop(vfs: Vfs, before: Entry, bad: set[int]) -> int:
    """Returns how many chunks were dropped: the file may have changed while it was hashed."""
    catalog = vfs.context.catalog
    entry = (catalog.active.get(before.id) or _snapshot(vfs, before.id)) if bad else None
    if not entry or entry.being_written or entry.attrs.version != before.attrs.version:
        return 0
    for index in bad:
        entry.set(index, RESERVED)
    catalog.recharge(entry)
    catalog.save(entry)
    catalog.leases.withdraw(entry.id)
    if node := vfs.tree.find(relative_to(entry.path, vfs.context.key(b"")) or b""):
        node.flags |= TAINTED
    for file in vfs.files.all():
        if file.content.entry is entry:
            file.node.flags |= TAINTED
            file.publish()
    return len(bad)
