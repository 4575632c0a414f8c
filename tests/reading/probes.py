"""Ways to look at files that ordinary Python calls lack."""

import contextlib
import ctypes
import mmap
import os
import random
import stat
import subprocess
import sys

import pytest

from rig.mounts import MIB, descriptors_under, disk_usage

libc = ctypes.CDLL(None, use_errno=True)
libc.mmap.restype = ctypes.c_void_p
libc.mmap.argtypes = [ctypes.c_void_p, ctypes.c_size_t, *[ctypes.c_int] * 3, ctypes.c_long]
libc.munmap.argtypes = [ctypes.c_void_p, ctypes.c_size_t]


def noise(seed, size):
    return random.Random(seed).randbytes(size)


@contextlib.contextmanager
def opened(path, flags=os.O_RDONLY, mode=0o644):
    fd = os.open(path, flags, mode)
    try:
        yield fd
    finally:
        os.close(fd)


def forget(fd):
    """Drop the kernel's pages, with no further open that the cache would count as a use."""
    os.posix_fadvise(fd, 0, 0, os.POSIX_FADV_DONTNEED)


def read_all(fd):
    forget(fd)
    data = bytearray()
    while block := os.pread(fd, MIB, len(data)):
        data += block
    return bytes(data)


def read_afresh(path):
    with opened(path) as fd:
        return read_all(fd)


@contextlib.contextmanager
def mapped_and_closed(path):
    """Yield a function that reads the mapping. Python's mmap would keep a descriptor open."""
    with opened(path) as fd:
        size = os.fstat(fd).st_size
        address = libc.mmap(None, size, mmap.PROT_READ, mmap.MAP_SHARED, fd, 0)
        assert address != ctypes.c_void_p(-1).value, os.strerror(ctypes.get_errno())
    try:
        yield lambda: ctypes.string_at(address, size)
    finally:
        libc.munmap(address, size)


@contextlib.contextmanager
def fails_with(*errnos):
    with pytest.raises(OSError) as caught:
        yield
    assert caught.value.errno in errnos, caught.value


def describe(root, times=True):
    """Names, attributes and contents of a tree, in a form to compare."""
    tree = {}
    for path in root.rglob("*"):
        info = path.lstat()
        facts = {"mode": stat.filemode(info.st_mode), "owner": (info.st_uid, info.st_gid)}
        if stat.S_ISLNK(info.st_mode):
            facts["target"] = os.readlink(path)
        if stat.S_ISREG(info.st_mode):
            facts |= {"size": info.st_size, "links": info.st_nlink, "data": hash(path.read_bytes())}
            facts["xattrs"] = {name: os.getxattr(path, name) for name in os.listxattr(path)}
        if times:
            facts["mtime"] = info.st_mtime_ns
        tree[str(path.relative_to(root))] = facts
    return tree


def cache_usage(mount):
    """Bytes that the cache takes on disk, with unlinked files that the daemon still holds."""
    unlinked = {}
    for link in descriptors_under(mount.pid, mount.cache):
        with contextlib.suppress(FileNotFoundError):
            if not (info := link.stat()).st_nlink:
                unlinked[info.st_ino] = info.st_blocks * 512
    return disk_usage(mount.cache) + sum(unlinked.values())


def check_limit(mount, limit):
    # A walk is not atomic: it can count a file and also the one that then took its room.
    assert any(cache_usage(mount) <= 1.05 * limit for _ in range(3)), cache_usage(mount)


def run(*command, **options):
    """The output of a program that must succeed."""
    done = subprocess.run(
        list(map(str, command)), capture_output=True, text=True, timeout=150, **options
    )
    assert done.returncode == 0, f"exit {done.returncode}: {done.stdout}{done.stderr}"
    return done.stdout


def python(code, *args):
    return run(sys.executable, "-c", code, *args).strip()
