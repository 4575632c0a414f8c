"""What a file's first bytes or its name tell about how it will be used.

This imports nothing of ours, so that any package may ask it.
"""

from typing import NamedTuple


class Format(NamedTuple):
    magic: bytes = b""
    # It is not passed through: its readers must be able to follow any write.
    is_written_while_read: bool = False
    # It is mapped, and most of its pages are never touched.
    is_read_sparsely: bool = False
    # It cannot run while anybody has it open for writing.
    is_program: bool = False
    # Each open takes a shared flock, which must not cost a trip to the source.
    locks_to_read: bool = False


SQLITE = Format(b"SQLite format 3\0", is_written_while_read=True)
HDF5 = Format(b"\x89HDF\r\n\x1a\n", locks_to_read=True)
ELF = Format(b"\x7fELF", is_read_sparsely=True, is_program=True)
SCRIPT = Format(b"#!", is_program=True)
_KNOWN, _OTHER = (SQLITE, HDF5, ELF, SCRIPT), Format()
_MAGICS = tuple(known.magic for known in _KNOWN)
PROGRAM_MAGICS = tuple(known.magic for known in _KNOWN if known.is_program)


def of(head: bytes) -> Format:
    """`head` is a file's first 16 bytes, or as many as are known."""
    if not head.startswith(_MAGICS):
        return _OTHER
    return next(known for known in _KNOWN if head.startswith(known.magic))


def locked_by(name: bytes) -> bytes | None:
    """The LMDB database that a lock file of this name would belong to."""
    if name == b"lock.mdb":
        return b"data.mdb"
    return name.removesuffix(b"-lock") or None if name.endswith(b"-lock") else None


def lock_names(name: bytes) -> tuple[bytes, ...]:
    """The reverse of `locked_by`."""
    return (b"lock.mdb", b"data.mdb-lock") if name == b"data.mdb" else (name + b"-lock",)
