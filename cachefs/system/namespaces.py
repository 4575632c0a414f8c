"""A mount namespace of one's own, with or without root."""

import ctypes
import errno
import fcntl
import os
from collections.abc import Mapping
from pathlib import Path

from cachefs.errors import cause, os_error
from cachefs.system import fuse_device, syscalls

_CLONE_NEWNS, _CLONE_NEWUSER = 0x20000, 0x10000000
_NS_GET_USERNS = 0xB701
_MS_BIND, _MS_REC, _MS_SLAVE = 0x1000, 0x4000, 0x80000


def current() -> int:
    return os.stat("/proc/self/ns/mnt").st_ino


def cover(folders: Mapping[Path, Path]) -> None:
    """From now on this process and its children see, at each key, the mount that is its value.

    The process must have one thread. The rights that a user namespace gives it end at exec.
    """
    uid, gid, is_plain = os.geteuid(), os.getegid(), not fuse_device.has_sys_admin()
    if ctypes.CDLL(None, use_errno=True).unshare(_CLONE_NEWNS | _CLONE_NEWUSER * is_plain):
        raise os_error(ctypes.get_errno())
    if is_plain:
        Path("/proc/self/setgroups").write_text("deny")
        Path("/proc/self/uid_map").write_text(f"{uid} {uid} 1")
        Path("/proc/self/gid_map").write_text(f"{gid} {gid} 1")
    # What the machine mounts later, such as an automount, still shows. Our mounts do not leak out.
    syscalls.mount(b"", b"/", "", _MS_REC | _MS_SLAVE, "")
    for folder, mount in folders.items():
        syscalls.mount(bytes(mount), bytes(folder), "", _MS_BIND, "")


def make(folders: Mapping[Path, Path]) -> int:
    """A descriptor of a new namespace that has no process yet, in which `cover` was called."""
    (outcome, tell), (wait, release) = os.pipe(), os.pipe()
    if (child := os.fork()) == 0:
        try:
            os.close(release)
            cover(folders)
            os.write(tell, b"0")
            os.read(wait, 1)
        except OSError as error:
            os.write(tell, b"%d" % (error.errno or errno.EIO))
        finally:
            os._exit(0)
    os.close(tell)
    try:
        if code := int(os.read(outcome, 16) or errno.EIO):
            raise os_error(code)
        return os.open(f"/proc/{child}/ns/mnt", os.O_RDONLY)
    finally:
        for fd in (outcome, wait, release):
            os.close(fd)
        os.waitpid(child, 0)


def enter(namespace: int) -> None:
    """Join a plain user's mount namespace, and the user namespace that owns it."""
    owner = fcntl.ioctl(namespace, _NS_GET_USERNS)
    try:
        for fd, kind in ((owner, _CLONE_NEWUSER), (namespace, _CLONE_NEWNS)):
            if ctypes.CDLL(None, use_errno=True).setns(fd, kind):
                raise os_error(ctypes.get_errno())
    finally:
        os.close(owner)


def refusal() -> str | None:
    """Why `cover` would fail. Only a trial tells: Ubuntu gives the namespace, but no rights."""
    reader, writer = os.pipe()
    if (child := os.fork()) == 0:
        try:
            cover({})
        except OSError as error:
            os.write(writer, cause(error).encode())
        finally:
            os._exit(0)
    os.close(writer)
    with open(reader) as pipe:
        reason = pipe.read()
    os.waitpid(child, 0)
    return reason or None
