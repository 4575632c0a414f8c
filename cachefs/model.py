"""Plain values that every layer shares."""

import math
import os
import stat
import struct
from collections.abc import Awaitable, Callable
from typing import NamedTuple, Protocol

CHUNK = 1 << 20
NEVER = -math.inf
# A file whose ctime is this recent may be in the middle of somebody's write.
SETTLE_SECONDS = 2.0
# Opens of one file that are at most this far apart are one use.
USE_GAP_SECONDS = 2.0
# Smaller files are faster through the C threads, where the kernel keeps their pages.
PASSTHROUGH_MIN_SIZE = 512 << 10

PACKING = struct.Struct("<QQqqHHIIIIQqq")
# Packed attributes that agree up to here differ in block count, atime and birth at most.
_SIGNIFICANT_BYTES = PACKING.size - 24
size_and_mode = struct.Struct("<8xQ18xH").unpack_from  # of packed attributes
version_of = struct.Struct("<QQqq").unpack_from  # likewise

Bytes = bytes | memoryview
# Names in a folder, with their packed attributes.
Page = list[tuple[bytes, bytes]]


class Attrs(NamedTuple):
    """A file's attributes on the source. Times are in nanoseconds."""

    ino: int  # 0 for a folder whose identity is not known yet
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
    birth: int = 0  # tells a new file from the last one that had its inode number; 0 if unknown

    @property
    def identity(self) -> tuple[int, int]:
        return self.dev, self.ino

    @property
    def version(self) -> tuple[int, ...]:
        return self[:4]

    @property
    def stamps(self) -> tuple[int, ...]:
        """What moves when its bytes change: the size, mtime and ctime."""
        return self[1:4]

    def pack(self) -> bytes:
        return PACKING.pack(*self)

    @classmethod
    def unpack(cls, packed: bytes) -> "Attrs":
        return tuple.__new__(cls, PACKING.unpack(packed))


def agree(one: bytes, other: bytes) -> bool:
    """Whether two sets of packed attributes show no change."""
    return one == other or one[:_SIGNIFICANT_BYTES] == other[:_SIGNIFICANT_BYTES]


class Identity(NamedTuple):
    uid: int
    gid: int
    groups: tuple[int, ...]


# Whose rights a call to the source has. None means the daemon's own.
Who = Identity | None


class Caller(NamedTuple):
    who: Who = None
    # A call by path does not insist at first. If what the kernel took the path for has moved, it
    # gets ESTALE, and the kernel resolves the path anew. Its second try is final.
    insists: bool = True


class Spawn(Protocol):
    """Starts a task in the daemon's nursery. A task that works on a file holds that file."""

    def __call__(self, task: Callable[..., Awaitable[object]], /, *args: object) -> None: ...


def unexamined(ino: int, kind: int) -> bytes:
    """The packed attributes of an entry that was only listed."""
    return Attrs(ino, 0, 0, 0, 0, kind, 0, 0, 0, 0, 0, 0).pack()


_UNEXAMINED = tuple(
    unexamined(0, kind)[8:] for kind in (stat.S_IFREG, stat.S_IFDIR, stat.S_IFLNK, 0)
)


def is_examined(packed: bytes) -> bool:
    return not packed.endswith(_UNEXAMINED)


def may_write(flags: int) -> bool:
    return flags & os.O_ACCMODE != os.O_RDONLY


def may_read(flags: int) -> bool:
    return flags & os.O_ACCMODE != os.O_WRONLY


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
