"""Blocking calls on the source, by path. No symlink is ever followed."""

import contextlib
import errno
import os
import threading
from collections.abc import Callable, Iterator
from stat import S_IFDIR, S_IFREG
from typing import TypeVar

from cachefs.errors import os_error
from cachefs.model import Attrs, Identity, Who, is_examined, unexamined
from cachefs.system import mounts, syscalls

T = TypeVar("T")
# Names in a folder, with their packed attributes.
Page = list[tuple[bytes, bytes]]
# Lists an open folder, given its st_dev and our number for that. It may leave entries unexamined.
Lister = Callable[[int, int, int], Iterator[Page]]

# A file may have been swapped for a FIFO or a terminal, whose open would hang or do harm.
SAFE_OPEN = os.O_NONBLOCK | os.O_NOCTTY

_MAX_TIME = 2**63 - 1
# These make up inode numbers as they go, so a file has another one after a remount.
_UNSTABLE_INODES = ("fuse.sshfs", "fuse.rclone", "fuse.s3fs")


def _list_unexamined(folder: int, device: int, number: int) -> Iterator[Page]:
    with os.scandir(folder) as entries:
        for entry in entries:
            kind = S_IFDIR if entry.is_dir(follow_symlinks=False) else S_IFREG
            yield [(os.fsencode(entry.name), unexamined(entry.inode(), kind))]


class SourceTree:
    """The source, reached through a descriptor, so that the mount may cover its path."""

    def __init__(self, path: bytes, lister: Lister | None = None) -> None:
        self.path = path
        self._lister = lister or _list_unexamined
        self.root = os.open(path, os.O_PATH | os.O_DIRECTORY)
        self._devices = {os.fstat(self.root).st_dev: 0}
        self._devices_lock = threading.Lock()
        self.mount = mounts.holding(path)
        self._stable_inodes = not (self.mount and self.mount.type in _UNSTABLE_INODES)
        self._daemon = Identity(os.geteuid(), os.getegid(), tuple(os.getgroups()))

    def reattach(self) -> None:
        """Follow a source that was mounted anew, but never to the bare folder beneath it."""
        old, new = self.mount, mounts.holding(self.path)
        if not old or not new or new == old or (new.path, new.type) != (old.path, old.type):
            return
        fd = os.open(self.path, os.O_PATH | os.O_DIRECTORY)
        try:
            with self._devices_lock:
                self._devices[os.fstat(fd).st_dev] = 0
            os.dup2(fd, self.root, inheritable=False)
            self.mount = new
        finally:
            os.close(fd)

    def run_as(self, who: Who, call: Callable[[], T]) -> T:
        if who is None or who == self._daemon:
            return call()
        try:
            syscalls.switch_identity(who)
            return call()
        finally:
            syscalls.switch_identity(self._daemon)

    def same_version(self, one: Attrs, other: Attrs) -> bool:
        return one[1:4] == other[1:4] and self.same_file(one, other)

    def same_bytes(self, found: Attrs, expected: Attrs) -> bool:
        """Like `same_version`, for an open file: losing a name moves the ctime and no byte."""
        if found.nlink < expected.nlink or not expected.nlink:
            found = found._replace(ctime=expected.ctime)
        return self.same_version(found, expected)

    def same_file(self, one: Attrs, other: Attrs) -> bool:
        return one.ino == other.ino or not self._stable_inodes

    def attrs(self, stat: os.stat_result) -> Attrs:
        device = self._number(stat.st_dev)
        times = stat.st_mtime_ns, stat.st_ctime_ns, stat.st_atime_ns
        if max(times) > _MAX_TIME or min(times) < -_MAX_TIME:
            mtime, ctime, atime = (max(-_MAX_TIME, min(time, _MAX_TIME)) for time in times)
        else:
            mtime, ctime, atime = times
        mode, ino, _, nlink, uid, gid, size = stat[:7]
        rdev, blocks = stat.st_rdev, stat.st_blocks
        return Attrs(ino, size, mtime, ctime, device, mode, nlink, uid, gid, rdev, blocks, atime)

    def check_above(self) -> None:
        """The descriptor skips the folders above the source, which may be closed to a caller."""
        if os.geteuid() != self._daemon.uid:
            with contextlib.suppress(FileNotFoundError):
                os.stat(os.path.dirname(self.path) + b"/.")

    def open(self, path: bytes, flags: int, mode: int = 0) -> int:
        self.check_above()
        try:
            return syscalls.open_beneath(self.root, path, flags, mode)
        except OSError as error:
            if error.errno in (errno.ELOOP, errno.ENOTDIR):
                # What the kernel knows as a folder or file is something else by now.
                raise os_error(errno.ENOENT) from None
            raise

    @contextlib.contextmanager
    def opened(self, path: bytes, flags: int = os.O_PATH | os.O_NOFOLLOW) -> Iterator[int]:
        fd = self.open(path, flags)
        try:
            yield fd
        finally:
            os.close(fd)

    @contextlib.contextmanager
    def parent(self, path: bytes) -> Iterator[tuple[int, bytes]]:
        """The folder that holds a path, and the name in it."""
        folder, _, name = path.rpartition(b"/")
        with self.opened(folder, os.O_PATH | os.O_DIRECTORY) as fd:
            yield fd, name

    def fstat(self, fd: int, sync: bool = False) -> Attrs:
        return self.attrs(syscalls.synced_stat(fd) if sync else os.fstat(fd))

    def stat(self, path: bytes, sync: bool = False) -> Attrs:
        if not path:
            return self.fstat(self.root, sync)
        with self.opened(path) as fd:
            return self.fstat(fd, sync)

    def check_access(self, path: bytes, mask: int) -> None:
        with self.opened(path) as fd:
            syscalls.check_access(fd, mask)

    def check_open(self, path: bytes, flags: int) -> Attrs:
        with self.opened(path, flags | SAFE_OPEN) as fd:
            return self.fstat(fd)

    def readlink(self, path: bytes) -> bytes:
        with self.parent(path) as (folder, name):
            return os.readlink(name, dir_fd=folder)

    def at(self, path: bytes, call: Callable[[str], T]) -> T:
        """Make a call that takes no folder descriptor, on the very file at `path`."""
        with self.opened(path) as fd:
            return call(descriptor_path(fd))

    def scan(self, path: bytes) -> Iterator[Page]:
        """A folder's entries. Those that the caller may only list stay unexamined."""
        with self.opened(path, os.O_RDONLY | os.O_DIRECTORY) as fd:
            device = os.fstat(fd).st_dev
            for page in self._lister(fd, device, self._number(device)):
                yield [
                    (name, packed)
                    for name, listed in page
                    if (
                        packed := listed if is_examined(listed) else self._examine(fd, name, listed)
                    )
                ]

    def _examine(self, folder: int, name: bytes, listed: bytes) -> bytes | None:
        try:
            return self.attrs(os.lstat(name, dir_fd=folder)).pack()
        except FileNotFoundError:
            return None
        except PermissionError:
            return listed

    def _number(self, device: int) -> int:
        if (number := self._devices.get(device)) is None:
            with self._devices_lock:
                number = self._devices.setdefault(device, len(self._devices) % 0xFFFF + 1)
        return number


def descriptor_path(fd: int) -> str:
    return f"/proc/self/fd/{fd}"
