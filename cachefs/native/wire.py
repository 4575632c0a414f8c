"""The parts of the FUSE protocol that Python reads and writes itself, as in linux/fuse.h."""

import struct

IN_HEADER = struct.Struct("=IIQQIIII")  # length, opcode, unique, node, uid, gid, pid, padding
OUT_HEADER = struct.Struct("=IiQ")  # length, error, unique
MAX_WRITE = 1 << 20
MAX_REQUEST = MAX_WRITE + 4096

RELEASE, FLUSH, GETLK, SETLK, SETLKW, INTERRUPT = 18, 25, 31, 32, 33, 36
FALLOCATE, LSEEK, COPY_FILE_RANGE = 43, 46, 47
SETATTR, OPEN, WRITE, RELEASEDIR = 4, 14, 16, 29
# Those of has_ticket in native/src/journal/pending.c.
NAME_CHANGES = frozenset({6, 8, 9, 10, 11, 12, 13, 21, 24, 35, 45})
BARRIER = 0  # the fast path's own: all that it had read before is now with us

LOCK_IN = struct.Struct("=QQQQIII")  # fh, owner, start, end, kind, pid, flags
LOCK_OUT = struct.Struct("=QQII")  # start, end, kind, pid
CLOSE_IN = struct.Struct("=Q8xQ")  # fh, owner
FALLOCATE_IN = struct.Struct("=QQQI")  # fh, offset, length, mode
LSEEK_IN, LSEEK_OUT = struct.Struct("=8xqI"), struct.Struct("=Q")  # offset, whence; offset
COPY_IN = struct.Struct("=8xQ8xQQQ")  # start, the target's fh, offset, length
COPY_TARGET, OPEN_IN = struct.Struct("=16xQ"), struct.Struct("=I")  # its node; the flags
WRITE_OUT = struct.Struct("=I4x")
INTERRUPT_IN = struct.Struct("=Q")
IS_FLOCK = 1


def to_kernel(code: int, unique: int, body: bytes = b"") -> bytes:
    """A reply, whose code is 0 or minus an errno. With a `unique` of 0 it is a notification."""
    return OUT_HEADER.pack(OUT_HEADER.size + len(body), code, unique) + body
