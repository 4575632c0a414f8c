"""Plain values that every layer shares."""

import stat
import struct
from typing import NamedTuple

CHUNK = 1 << 20
# A file whose ctime is this recent may be in the middle of somebody's write.
SETTLE_SECONDS = 2.0
# Opens of one file that are at most this far apart are one use.
USE_GAP_SECONDS = 2.0
# Smaller files are faster through the C threads, where the kernel keeps their pages.
PASSTHROUGH_MIN_SIZE = 512 << 10

PACKING = struct.Struct("<QQqqHHIIIIQq")
# Packed attributes that agree up to here differ in block count and atime at most.
SIGNIFICANT_BYTES = PACKING.size - 16


class Attrs(NamedTuple):
    """A file's attributes on the source. Times are in nanoseconds."""

    ino: int
    size: int
    mtime: int
    ctime: int
    dev: int  # numbered within this mount: 0 is the device of the source's root
    mode: int
    nlink: int
    uid: int
    gid: int
    rdev: int
    blocks: int
    atime: int

    @property
    def identity(self) -> tuple[int, int]:
        return self.dev, self.ino

    @property
    def version(self) -> tuple[int, ...]:
        return self[:4]

    def pack(self) -> bytes:
        return PACKING.pack(*self)

    @classmethod
    def unpack(cls, packed: bytes) -> "Attrs":
        return tuple.__new__(cls, PACKING.unpack(packed))


class Identity(NamedTuple):
    uid: int
    gid: int
    groups: tuple[int, ...]


# Whose rights a call to the source has. None means the daemon's own.
Who = Identity | None


def unexamined(ino: int, kind: int) -> bytes:
    """The packed attributes of an entry that was only listed."""
    return Attrs(ino, 0, 0, 0, 0, kind, 0, 0, 0, 0, 0, 0).pack()


_UNEXAMINED = tuple(unexamined(0, kind)[8:] for kind in (stat.S_IFREG, stat.S_IFDIR))


def is_examined(packed: bytes) -> bool:
    return not packed.endswith(_UNEXAMINED)


def chunk_count(size: int) -> int:
    return -(-size // CHUNK)


def join(folder: bytes, name: bytes) -> bytes:
    """Join paths relative to the source, whose root is the empty path."""
    return folder + b"/" + name if folder and name else folder or name


def relative_to(path: bytes, top: bytes) -> bytes | None:
    """`path` as seen from `top`, or None if it is not at or under it."""
    if path == top:
        return b""
    prefix = top if top[-1:] in (b"", b"/") else top + b"/"
    return path[len(prefix) :] if path.startswith(prefix) else None
