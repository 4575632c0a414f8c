"""How to recognise LMDB's files.

Its lock file is shared memory for one machine, which even readers write. So its bytes stay in
the mount, and the source's lock file is never written.
"""

import os

HEADER_BYTES = 32
MAX_LOCK_BYTES = 64 << 20

_MAGIC = (0xBEEFC0DE).to_bytes(4, "little")
_MAGIC_OFFSETS = (12, 16, 24)  # the size of a page header: 32-bit, 64-bit, and LMDB 1.0
_READER_SLOT = 64


def data_name(lock_name: bytes) -> bytes | None:
    """The database that a lock file of this name would belong to."""
    if lock_name == b"lock.mdb":
        return b"data.mdb"
    return lock_name.removesuffix(b"-lock") or None if lock_name.endswith(b"-lock") else None


def is_database(header: bytes | bytearray) -> bool:
    return any(header[offset : offset + 4] == _MAGIC for offset in _MAGIC_OFFSETS)


def opens_lock(flags: int) -> bool:
    """Whether these are the flags with which LMDB opens its lock file."""
    return flags & (os.O_ACCMODE | os.O_TRUNC | os.O_EXCL | os.O_APPEND) == os.O_RDWR


def sizes_lock(size: int) -> bool:
    """Whether LMDB might truncate a new lock file to this size."""
    return 2 * _READER_SLOT <= size <= MAX_LOCK_BYTES and size % _READER_SLOT == 0
