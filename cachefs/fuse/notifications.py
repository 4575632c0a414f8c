"""What the daemon tells the kernel unasked, and the messages to the process that sends it."""

import errno
import struct

from cachefs.native.wire import to_kernel

# The kernel has forgotten the request, the node or the mount, or has another file under the name.
NOT_WANTED = {errno.ENOENT, errno.ENODEV, errno.ENOTCONN, errno.ECONNABORTED, errno.ENOTDIR}
NOT_WANTED |= {errno.ENAMETOOLONG, errno.ENOMEM}

TOKEN_BYTES = 8
ANSWER = struct.Struct(f"={TOKEN_BYTES}si")  # the order's token, and an errno or 0
# A name has at most PATH_MAX bytes, and an order has to fit a socket's default buffer.
MOST_IN_AN_ORDER, MAX_ORDER = 32, 160 << 10

_INVAL_INODE, _INVAL_ENTRY, STORE, _EXPIRE_ONLY = 2, 3, 4, 1


def expire_attrs(node: int) -> bytes:
    return drop_pages(node, -1, 0)


def drop_pages(node: int, offset: int, length: int) -> bytes:
    return to_kernel(_INVAL_INODE, 0, struct.pack("=Qqq", node, offset, length))


def extend(node: int, size: int) -> bytes:
    """The kernel takes a size from a store of the last byte, before it reads that byte.

    The notifier lets that read fail. A real byte could overwrite what a mapping has just written.
    """
    return to_kernel(STORE, 0, struct.pack("=QQI4xx", node, size - 1, 1))


def expire_name(folder: int, name: bytes) -> bytes:
    head = struct.pack("=QII", folder, len(name), _EXPIRE_ONLY)
    return to_kernel(_INVAL_ENTRY, 0, head + name + b"\0")
