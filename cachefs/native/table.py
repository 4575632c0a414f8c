"""The table that a daemon shares with the preload library. src/table/table.h has its layout."""

import enum
import secrets
from typing import NamedTuple

from cachefs.native import _table

# What the daemon says of a record.
OFFERED, HASHED, IMMUTABLE = 1, 2, 4
# What libraries note on it.
LENT, WRITTEN, MIRRORED, REMOVED, REWRITTEN = 1, 4, 8, 16, 32
# What the daemon says of all of them.
MISSES_USE_MOUNT, OPENS_BY_PATH, TAKES_BYTES, OPENS_HOLD_NAMES = 1, 2, 4, 8

PLACE_BITS = 32  # the offset of a loan's lock is the table's tag, and then its record's place
_TAG_BITS = 29


class Hint(enum.IntEnum):
    WANTED = 0  # the job reads it from the source, and it is not cached
    OPENED_ON_MOUNT = 1
    READ_PAST = 2  # the job reads it from the source, for a reason that no fetch would end
    LEADS_OUTSIDE = 3
    MOVED = 4
    DROPPED = 5
    IN_THE_WAY = 6  # a file that the daemon has open may keep a change of names from working
    ASKED_OF_IMMUTABLE = 7  # it was lent, but only after an open on the source


class Counts(NamedTuple):
    processes: int = 0
    processes_on_source: int = 0
    lent_opens: int = 0
    lent_bytes: int = 0
    check_nanos: int = 0  # what those opens waited for the source, but for immutable files
    own_read_bytes: int = 0  # to hash a cache file, or to pass a small file on
    direct_bytes: int = 0
    cold: int = 0
    written: int = 0
    changing: int = 0
    other: int = 0


class SharedTable:
    """Owns whether the mount has a table: it gets one with its first job. Any thread may call."""

    def __init__(self) -> None:
        self.tag = 0
        self.began = 0  # in nanoseconds on the monotonic clock
        self.mirrored: set[int] = set()  # the files for which `is_mirrored` has held

    def __bool__(self) -> bool:
        return bool(self.tag)

    def create(self, fd: int, devices: tuple[int, int], paths: tuple[bytes, ...]) -> None:
        """`devices` are the source's and the mount's. For `paths`, see _table.pyi."""
        source, as_typed, mountpoint, data = paths
        tag = 1 << _TAG_BITS | secrets.randbits(_TAG_BITS)
        self.tag, self.began = _table.create(fd, tag, *devices, source, as_typed, mountpoint, data)

    def take_over(self, fd: int) -> None:
        self.tag, self.began = _table.take_over(fd)

    def notes(self, file: int) -> int:
        return _table.notes(file) if self.tag else 0

    def is_mirrored(self, file: int) -> bool:
        """Whether a job may hold a cache file that is changing, which must then get no gap."""
        notes = self.notes(file)
        is_withdrawn = notes & LENT and not _table.is_offered(file)
        if is_mirrored := bool(notes & MIRRORED or is_withdrawn):
            self.mirrored.add(file)
        return is_mirrored

    def take_use(self, file: int) -> float:
        return _table.take_use(file) if self.tag else 0.0

    def take_uses(self) -> list[tuple[int, float]] | None:
        return _table.take_uses() if self.tag else None

    def counts(self) -> Counts:
        return Counts(*_table.counters()) if self.tag else Counts()

    def doubt_paths(self) -> None:
        """Each file that is immutable or announced is opened on the source once more."""
        if self.tag:
            _table.doubt_paths()

    # Only once there is a table.
    renew = staticmethod(_table.renew)
    doubt_checks = staticmethod(_table.doubt_checks)
    needs_check = staticmethod(_table.needs_check)
    begin_check = staticmethod(_table.begin_check)
    vouch = staticmethod(_table.vouch)
    offer = staticmethod(_table.offer)
    set_offered = staticmethod(_table.set_offered)
    remove = staticmethod(_table.remove)
    file_at = staticmethod(_table.file_at)
    take_hints = staticmethod(_table.take_hints)
    take_sweep_request = staticmethod(_table.take_sweep_request)
    marks = staticmethod(_table.marks)
    clear_marks = staticmethod(_table.clear_marks)
