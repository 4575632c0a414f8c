"""System calls that the os module lacks."""

import contextlib
import ctypes
import errno
import fcntl
import functools
import os
import stat
import struct
from collections.abc import Iterator

from cachefs.errors import UNSUPPORTED, os_error, tolerate
from cachefs.model import Attrs, Identity

MS_RDONLY, MS_NOSUID, MS_NODEV, MS_NOEXEC = 1, 2, 4, 8
MNT_FORCE, MNT_DETACH, UMOUNT_NOFOLLOW = 1, 2, 8
RENAME_NOREPLACE, RENAME_EXCHANGE = 1, 2

# How fresh `stat_at` must be: as the client sees fit, from the server, or whatever is at hand.
AS_CACHED, FROM_SERVER, AT_HAND = 0, 0x2000, 0x4000

_libc = ctypes.CDLL(None, use_errno=True)
_long = ctypes.c_long

_OPENAT2, _FACCESSAT2 = _long(437), _long(439)
_RESOLVE_NO_SYMLINKS_BENEATH = 0x04 | 0x08
_AT_SYMLINK_NOFOLLOW, _AT_EACCESS, _AT_NO_AUTOMOUNT, _AT_EMPTY_PATH = 0x100, 0x200, 0x800, 0x1000
_STATX_BASIC_STATS, _STATX_BTIME, _STATX_ATTR_AUTOMOUNT = 0x7FF, 0x800, 0x1000
_STATX = struct.Struct("=I4xQIIIH2xQQQ8xqI4xqI4xqI4xqI4xIIII")
_StatxBuffer = ctypes.c_char * 256
_MAX_TIME = 2**63 - 1
_MAX_TRANSFER = 0x7FFFF000
_LONGEST_PATH = 4000
_FLOCK = struct.Struct("hhqqi4x")
_CLONE_FS = 0x200
_ACL_USER, _ACL_OWN_GROUP, _ACL_GROUP = 2, 4, 8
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


def _openat2(folder: int, path: bytes, flags: int, mode: int) -> int:
    how = struct.pack("QQQ", flags | os.O_CLOEXEC, mode, _RESOLVE_NO_SYMLINKS_BENEATH)
    return _checked(_libc.syscall(_OPENAT2, _long(folder), path or b".", how, _long(len(how))))


def _exists(call: ctypes.c_long) -> bool:
    """Old kernels answer ENOSYS, and old container profiles EPERM, even to bad arguments."""
    _libc.syscall(call, _long(-1), None, _long(-1), _long(0))
    return ctypes.get_errno() not in (errno.ENOSYS, errno.EPERM)


@functools.cache
def has_openat2() -> bool:
    return _exists(_OPENAT2)


@functools.cache
def _has_faccessat2() -> bool:
    return _exists(_FACCESSAT2)


def open_beneath(folder: int, path: bytes, flags: int, mode: int = 0) -> int:
    """Open a path of any length under a folder, failing rather than follow any symlink."""
    if len(path) <= _LONGEST_PATH and has_openat2():
        return _openat2(folder, path, flags, mode)
    *folders, name = path.split(b"/")
    if b".." in (*folders, name):
        raise os_error(errno.EXDEV)
    at = os.dup(folder)
    try:
        for step in folders:
            above, at = at, os.open(step, os.O_PATH | os.O_DIRECTORY | os.O_NOFOLLOW, dir_fd=at)
            os.close(above)
        return os.open(name or b".", flags | os.O_NOFOLLOW, mode, dir_fd=at)
    finally:
        os.close(at)


def descriptor_path(fd: int) -> str:
    return f"/proc/self/fd/{fd}"


def check_access(fd: int, mask: int) -> None:
    """Raise what access(2) would report for the descriptor, with the effective identity."""
    if _has_faccessat2():
        flags = _long(_AT_EACCESS | _AT_EMPTY_PATH)
        _checked(_libc.syscall(_FACCESSAT2, _long(fd), b"", _long(mask), flags))
    elif (os.getuid(), os.getgid()) == (os.geteuid(), os.getegid()):
        _checked(_libc.access(descriptor_path(fd).encode(), mask))
    else:
        _try_access(fd, mask)


def _try_access(fd: int, mask: int) -> None:
    """access(2) takes the real identity, and a thread with a user's could be killed by that user.

    So try what can be tried, and judge the rest by the ACL or the mode.
    """
    found, path = os.fstat(fd), descriptor_path(fd)
    trials = {
        stat.S_IFREG: {os.R_OK: (path, os.O_RDONLY), os.W_OK: (path, os.O_WRONLY)},
        stat.S_IFDIR: {os.R_OK: (path, os.O_RDONLY), os.X_OK: (f"{path}/.", os.O_PATH)},
    }.get(stat.S_IFMT(found.st_mode), {})
    for right, (tried, flags) in trials.items():
        if mask & right:
            os.close(os.open(tried, flags | os.O_NONBLOCK))
            mask &= ~right
    if mask and not any(mask & rights == mask for rights in _given_rights(path, found)):
        raise os_error(errno.EACCES)
    if not trials:
        # Opening a FIFO would disturb it. The kernel checks the same rights, by the server's own
        # rules, before it finds that an attribute is of no known kind.
        for right, call in (os.R_OK, os.getxattr), (os.W_OK, os.removexattr):
            with tolerate(UNSUPPORTED | {errno.ENODATA, errno.EROFS}):
                if mask & right:
                    call(path, "cachefs.none")


def _given_rights(path: str, found: os.stat_result) -> list[int]:
    """Those of each entry of its POSIX ACL, or else of its mode, that applies to this thread."""
    mode, uid, groups = found.st_mode, os.geteuid(), {os.getegid(), *os.getgroups()}
    if found.st_uid == uid:
        return [mode >> 6]
    acl = [(_ACL_OWN_GROUP, mode >> 3, 0)]
    with tolerate(UNSUPPORTED | {errno.ENODATA}):
        acl = list(struct.iter_unpack("<HHI", os.getxattr(path, "system.posix_acl_access")[4:]))
    ours = [rights for tag, rights, number in acl if (tag, number) == (_ACL_USER, uid)] or [
        rights
        for tag, rights, number in acl
        if {_ACL_OWN_GROUP: found.st_gid, _ACL_GROUP: number}.get(tag) in groups
    ]
    return [rights & mode >> 3 for rights in ours] or [mode]


def stat_at(fd: int, name: bytes = b"", freshness: int = AS_CACHED) -> Attrs:
    """A descriptor's attributes, or those of a name in it. `dev` is the kernel's number.

    A folder that waits for an automount has no identity yet, so its inode number is 0.
    """
    buffer = _StatxBuffer()
    flags = _AT_EMPTY_PATH | _AT_SYMLINK_NOFOLLOW | _AT_NO_AUTOMOUNT | freshness
    _checked(_libc.statx(fd, name, flags, _STATX_BASIC_STATS | _STATX_BTIME, buffer))
    mask, traits, nlink, uid, gid, mode, ino, size, blocks, *rest = _STATX.unpack_from(buffer)
    times = [rest[at] * 10**9 + rest[at + 1] for at in (0, 2, 4, 6)]
    if max(times) > _MAX_TIME or min(times) < -_MAX_TIME:
        times = [max(-_MAX_TIME, min(time, _MAX_TIME)) for time in times]
    atime, birth, ctime, mtime = times
    return Attrs(
        *(0 if traits & _STATX_ATTR_AUTOMOUNT else ino, size, mtime, ctime),
        *(os.makedev(*rest[10:]), mode, nlink, uid, gid, os.makedev(*rest[8:10]), blocks, atime),
        birth if mask & _STATX_BTIME else 0,
    )


def lock_range(fd: int, command: int, kind: int, start: int, length: int) -> tuple[int, int, int]:
    """One of fcntl's lock commands. Returns the kind, start and length that it answers."""
    answer = fcntl.fcntl(fd, command, _FLOCK.pack(kind, os.SEEK_SET, start, length, 0))
    kind, _, start, length, _ = _FLOCK.unpack(answer)
    return kind, start, length


def fallocate(fd: int, mode: int, offset: int, length: int) -> None:
    _checked(_libc.fallocate64(fd, mode, ctypes.c_int64(offset), ctypes.c_int64(length)))


def copy_range(source: int, target: int, length: int, start: int, offset: int) -> int:
    """os.copy_file_range, which not every Python has."""
    places = [ctypes.byref(ctypes.c_int64(place)) for place in (start, offset)]
    count = ctypes.c_size_t(min(length, _MAX_TRANSFER))
    while True:
        with contextlib.suppress(InterruptedError):
            return _checked(_libc.copy_file_range(source, places[0], target, places[1], count, 0))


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


def inotify_init() -> int:
    return _checked(_libc.inotify_init1(os.O_NONBLOCK | os.O_CLOEXEC))


def inotify_add_watch(instance: int, path: bytes, events: int) -> None:
    _checked(_libc.inotify_add_watch(instance, path, events))


def tune_allocator() -> None:
    """Reuse chunk-sized buffers, where glibc would map each anew or keep some for each thread."""
    _libc.mallopt(_M_ARENA_MAX, 2)
    _libc.mallopt(_M_MMAP_THRESHOLD, 2 << 20)
    _libc.mallopt(_M_TRIM_THRESHOLD, 16 << 20)


def release_memory() -> None:
    _libc.malloc_trim(0)
