"""A cache that nobody has mounted: measuring it, and taking room back from it. All calls block."""

import contextlib
import errno
import operator
import os
import time
from collections.abc import Iterator
from pathlib import Path

from cachefs.cache import copies
from cachefs.cache.disk import Disk
from cachefs.cache.evictor import Evictor
from cachefs.cache.folder import DISKS, FOLDER, SETTINGS
from cachefs.cache.records import Records
from cachefs.cache.roster import Note, Roster
from cachefs.cache.spread import open_dormant
from cachefs.cache.store import Store
from cachefs.cache.sweep import Sweep
from cachefs.errors import CACHE_DISK_FAULTS, UserError, tolerate
from cachefs.native.index import UnmountedIndex

_SLICE_SECONDS = 0.5


def rename(roster: Roster, note: Note, folder: Path) -> None:
    """Raises UserError if the cache is in use, or there is something at the new name."""
    with contextlib.closing(Store(Path(note.folder))):
        if os.path.lexists(folder):
            raise UserError(f"{folder} exists")
        os.rename(note.folder, folder)
        roster.write(note._replace(folder=str(folder)))
        roster.remove(note.folder)


@contextlib.contextmanager
def opened(folder: str) -> Iterator[Records]:
    """Raises UserError if the cache is in use, or of a newer format."""
    with contextlib.closing(open_dormant(Path(folder))) as store:
        store.announce_closing()
        index = UnmountedIndex()
        records = Records(store, Disk(index), index, operator.eq)
        with contextlib.closing(records.ledger):
            yield records


def trim(roster: Roster, note: Note, size: int) -> Note:
    """Free about `size` bytes of its stalest files, but no pinned one, and renew its note."""
    with opened(note.folder) as records:
        sweep = Sweep(records)
        if not note.written_at:
            source, used_at = _source_of(records), os.fstat(records.store.data).st_mtime
            note = note._replace(source=os.fsdecode(source), written_at=used_at)
        # A crash leaves files that have no row in the newest shards, which the sweep takes first.
        records.run_now(lambda: sweep.go_on(0 if note.is_closed else 2))
        goal, evictor = records.freed + size, Evictor(records, time.time)
        records.run_now(lambda: evictor.make_way(_SLICE_SECONDS, lambda: records.freed < goal))
        records.ledger.commit()
        overhead = records.ledger.size + sweep.shard_bytes
        used = records.charged + overhead
        firm = records.ledger.totals().pinned + overhead
        note = note._replace(is_closed=True, allowance=used, used=used, firm=firm, wants=0)
        roster.write(note)
    return note


def _source_of(records: Records) -> bytes:
    """The ledger has a note under its name."""
    row = next(records.ledger.under(b"/"), None)
    folders = map(bytes, Path(os.fsdecode(row.path)).parents) if row else ()
    return next(filter(records.ledger.note, folders), b"")


def remove(folder: str) -> None:
    """Delete the files that have our names, and the store if that leaves it empty."""
    with contextlib.closing(Store(Path(folder))) as store:
        store.announce_closing()
        if disks := copies.read_known(Path(folder)):
            for disk, known in disks.items():
                _remove_member(disk, known)
            for link in (store.path / "data").iterdir():
                link.unlink()
        _delete(store)


def _remove_member(disk: Path, known: copies.Known) -> None:
    """Not if another cache has taken it over."""
    if (disk / FOLDER).exists():
        with contextlib.closing(Store(disk)) as store:
            if copies.stamps_of(store) == known.stamps:
                _delete(store)


def _delete(store: Store) -> None:
    for shard in store.shards():
        store.empty_shard(shard)
    ledgers = "ledger.db", "ledger.db-journal", "ledger.new", copies.SNAPSHOT
    for name in (*ledgers, "pins.json", "pins.new", SETTINGS, DISKS, "format"):
        (store.path / name).unlink(missing_ok=True)
    with tolerate(CACHE_DISK_FAULTS | {errno.ENOTEMPTY, errno.EEXIST, errno.EBUSY}):
        (store.path / "data").rmdir()
        store.path.rmdir()
