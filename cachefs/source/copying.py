"""Copying a file within the source. All calls block."""

import errno
import os
import stat

from cachefs.errors import REFUSED, UNSUPPORTED, tolerate
from cachefs.system import syscalls

_PIECE = 1 << 20
_NO_SERVER_COPY = UNSUPPORTED | {errno.EXDEV, errno.EINVAL}
# EINVAL: the source does not know the user or group.
_NOT_OURS_TO_SET = REFUSED | UNSUPPORTED | {errno.EINVAL, errno.ENODATA}


def copy_file(original: int, copy: int) -> None:
    """Its bytes and holes, and as many of its attributes as the caller may give a file."""
    found = os.fstat(original)
    is_sparse = found.st_blocks * 512 < found.st_size
    extents = syscalls.data_extents(original, found.st_size) if is_sparse else [(0, found.st_size)]
    for start, end in extents:
        _copy_range(original, copy, start, end)
    os.ftruncate(copy, found.st_size)
    os.fsync(copy)
    names: list[str] = []
    with tolerate(_NOT_OURS_TO_SET):
        names = os.listxattr(original)
    for owner in ((-1, found.st_gid), (found.st_uid, -1)):
        with tolerate(_NOT_OURS_TO_SET):
            os.fchown(copy, *owner)
    for name in names:
        with tolerate(_NOT_OURS_TO_SET):
            os.setxattr(copy, name, os.getxattr(original, name))
    is_owners = os.fstat(copy).st_uid == found.st_uid
    with tolerate(_NOT_OURS_TO_SET):
        os.fchmod(copy, stat.S_IMODE(found.st_mode) if is_owners else found.st_mode & 0o777)
    with tolerate(_NOT_OURS_TO_SET):
        os.utime(copy, ns=(found.st_atime_ns, found.st_mtime_ns))


def _copy_range(original: int, copy: int, start: int, end: int) -> None:
    with tolerate(_NO_SERVER_COPY):
        while start < end and (
            count := os.copy_file_range(original, copy, end - start, start, start)
        ):
            start += count
    while start < end and (data := os.pread(original, min(_PIECE, end - start), start)):
        start += os.pwrite(copy, data, start)
