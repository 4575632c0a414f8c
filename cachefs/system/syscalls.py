"""System calls that the os module lacks."""

import ctypes
import errno
import os
import struct
from collections.abc import Iterator

from cachefs.errors import os_error
from cachefs.model import Identity

MS_RDONLY, MS_NOSUID, MS_NODEV, MS_NOEXEC = 1, 2, 4, 8
MNT_FORCE, MNT_DETACH, UMOUNT_NOFOLLOW = 1, 2, 8
RENAME_NOREPLACE, RENAME_EXCHANGE = 1, 2

_libc = ctypes.CDLL(None, use_errno=True)
_long = ctypes.c_long

_OPENAT2, _FACCESSAT2 = _long(437), _long(439)
_RESOLVE_NO_SYMLINKS_BENEATH = 0x04 | 0x08
_AT_EACCESS, _AT_EMPTY_PATH, _AT_STATX_FORCE_SYNC = 0x200, 0x1000, 0x2000
_STATX_BASIC_STATS = 0x7FF
_STATX = struct.Struct("=16xIIIH2xQQQ8xqI4x16xqI4xqI4xIIII")
_CLONE_FS = 0x200
_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD, _M_ARENA_MAX = -1, -3, -8
# setgroups, setresgid and setresuid. glibc's wrappers would change every thread.
_IDENTITY_CALLS = {
    "x86_64": (116, 119, 117),
    "aarch64": (159, 149, 147),
    "riscv64": (159, 149, 147),
    "ppc64le": (81, 169, 164),
}.get(os.uname().machine)


def _checked(result: int) -> int:
    if result < 0:
        raise os_error(ctypes.get_errno())
    return result


def open_beneath(folder: int, path: bytes, flags: int, mode: int = 0) -> int:
    """Open a path under a folder, failing with ELOOP rather than follow any symlink."""
    how = struct.pack("QQQ", flags | os.O_CLOEXEC, mode, _RESOLVE_NO_SYMLINKS_BENEATH)
    return _checked(_libc.syscall(_OPENAT2, _long(folder), path or b".", how, _long(len(how))))


def check_access(fd: int, mask: int) -> None:
    """Raise what access(2) would report for the descriptor, with the effective identity."""
    flags = _long(_AT_EACCESS | _AT_EMPTY_PATH)
    _checked(_libc.syscall(_FACCESSAT2, _long(fd), b"", _long(mask), flags))


def synced_stat(fd: int) -> os.stat_result:
    """fstat that makes a network file system ask its server."""
    buffer = ctypes.create_string_buffer(256)
    flags = _AT_EMPTY_PATH | _AT_STATX_FORCE_SYNC
    _checked(_libc.statx(fd, b"", flags, _STATX_BASIC_STATS, buffer))
    nlink, uid, gid, mode, ino, size, blocks, *rest = _STATX.unpack_from(buffer)
    atime, ctime, mtime = (rest[i] * 10**9 + rest[i + 1] for i in (0, 2, 4))
    return os.stat_result(
        (mode, ino, os.makedev(*rest[8:]), nlink, uid, gid, size, 0, 0, 0),
        {
            "st_atime_ns": atime,
            "st_mtime_ns": mtime,
            "st_ctime_ns": ctime,
            "st_blocks": blocks,
            "st_rdev": os.makedev(*rest[6:8]),
        },
    )


def rename(old_folder: int, old: bytes, new_folder: int, new: bytes, flags: int) -> None:
    _checked(_libc.renameat2(old_folder, old, new_folder, new, flags))


def data_extents(fd: int, size: int, offset: int = 0) -> Iterator[tuple[int, int]]:
    """The ranges that are not holes, of those that start between `offset` and `size`."""
    end = offset
    while end < size:
        try:
            start = os.lseek(fd, end, os.SEEK_DATA)
        except OSError as error:
            if error.errno == errno.ENXIO:
                return
            raise
        if start >= size:
            return
        end = os.lseek(fd, start, os.SEEK_HOLE)
        yield start, end


def mount(source: bytes, target: bytes, kind: str, flags: int, options: str) -> None:
    _checked(_libc.mount(source, target, kind.encode(), ctypes.c_ulong(flags), options.encode()))


def umount(target: bytes, flags: int) -> None:
    _checked(_libc.umount2(target, flags | UMOUNT_NOFOLLOW))


def can_switch_identity() -> bool:
    return _IDENTITY_CALLS is not None


def switch_identity(who: Identity) -> None:
    """Give this thread alone another effective identity. The saved uid stays root."""
    assert _IDENTITY_CALLS
    setgroups, setresgid, setresuid = map(_long, _IDENTITY_CALLS)
    keep = _long(-1)
    groups = (ctypes.c_uint * len(who.groups))(*who.groups)
    _checked(_libc.syscall(setresuid, keep, _long(0), keep))
    _checked(_libc.syscall(setgroups, _long(len(groups)), groups))
    _checked(_libc.syscall(setresgid, keep, _long(who.gid), keep))
    _checked(_libc.syscall(setresuid, keep, _long(who.uid), keep))


def set_thread_umask(mask: int) -> None:
    _checked(_libc.unshare(_CLONE_FS))
    os.umask(mask)


def tune_allocator() -> None:
    """Reuse chunk-sized buffers, where glibc would map each anew or keep some for each thread."""
    _libc.mallopt(_M_ARENA_MAX, 2)
    _libc.mallopt(_M_MMAP_THRESHOLD, 2 << 20)
    _libc.mallopt(_M_TRIM_THRESHOLD, 16 << 20)


def release_memory() -> None:
    _libc.malloc_trim(0)
