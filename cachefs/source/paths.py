"""Reaching files and folders on the source. All calls block, and no symlink is ever followed."""

import contextlib
import errno
import os
import stat
from collections.abc import Callable, Container, Iterator
from typing import NamedTuple, TypeVar

from cachefs.errors import SOURCE_FAULTS, SourceChanged, os_error, tolerate
from cachefs.journal import FdStore, Journal, Kind, Note
from cachefs.model import Attrs, Who
from cachefs.native.fast_path import examine_names
from cachefs.source.anchors import Anchors, Key
from cachefs.source.devices import Devices
from cachefs.source.overmount import Overmount, is_remount
from cachefs.system import mounts, processes, syscalls

T = TypeVar("T")

# A file may have been swapped for a FIFO or a terminal, whose open would hang or do harm.
SAFE_OPEN = os.O_NONBLOCK | os.O_NOCTTY
ONLY_PATH = os.O_PATH | os.O_NOFOLLOW
ONLY_FOLDER = os.O_PATH | os.O_DIRECTORY
_ROOT = "root"


class Place(NamedTuple):
    """Where a file or folder is thought to be, and how to know it when it is found."""

    anchor: Key | None  # the folder at which `path` starts; None is the source's root
    path: bytes
    attrs: Attrs


class Moved(SourceChanged):
    """Something else is at a place, or nothing. The call has done nothing."""

    def __init__(self, place: Place) -> None:
        super().__init__()
        self.place = place


class Paths:
    """Owns the descriptor of the source's root, which lets the mount cover its path."""

    def __init__(self, path: bytes, most_anchors: int, journal: Journal, fd_store: FdStore) -> None:
        """After a restart this asks the source nothing: it may be away, or covered by the mount."""
        self.path, self._journal, self._fd_store = path, journal, fd_store
        self.anchors = Anchors(most_anchors)
        self._daemon, self.overmount = processes.own_identity(), Overmount(path)
        self._changes = mounts.Changes()  # a node may have thousands of mounts
        self._visible: mounts.MountInfo | None = None  # at the source's path
        if (root := fd_store.inherit(_ROOT)) is None:
            self.root, self.mount = os.open(path, ONLY_FOLDER), mounts.visible(path)
            device = os.fstat(self.root).st_dev
            self.devices = Devices(path, device, self.mount, journal)
            self.first_attrs = self.stat(self.root, sync=True)
            self.first_statvfs = os.statvfs(self.root)
            self._note_root(device)
            return
        mount, device, packed, statvfs = journal.load(Kind.NOTE, Note.SOURCE)
        self.root, self.mount = root, mounts.MountInfo(*mount) if mount else None
        self.devices = Devices(path, device, self.mount, journal)
        self.first_attrs, self.first_statvfs = Attrs.unpack(packed), os.statvfs_result(statvfs)

    def reattach(self) -> None:
        """Follow a source that was mounted anew, but never to the bare folder beneath it."""
        self.overmount.look(self.mount)
        self._changes.if_any(self._read_mounts)
        self.anchors.close_unwanted()
        old, new = self.mount, self._visible
        if not old or not new or new == old or not is_remount(old, new) or self.overmount.problem:
            return
        fd = os.open(self.path, ONLY_FOLDER)
        try:
            self.devices.add_root(device := os.fstat(fd).st_dev, new)
            os.dup2(fd, self.root, inheritable=False)
            self.mount = new
            self.anchors.drop_all()
            self._note_root(device)
        finally:
            os.close(fd)

    def _read_mounts(self) -> None:
        self.devices.forget_unmounted(mounts.table())
        self._visible = mounts.visible(self.path)

    def run_as(self, who: Who, call: Callable[[], T]) -> T:
        if who is None or who == self._daemon:
            return call()
        try:
            syscalls.switch_identity(who)
            return call()
        finally:
            syscalls.switch_identity(self._daemon)

    def stat(self, fd: int, name: bytes = b"", sync: bool = False) -> Attrs:
        """With `sync`, a network file system asks its server."""
        freshness = syscalls.FROM_SERVER if sync else syscalls.AS_CACHED
        return self._numbered(syscalls.stat_at(fd, name, freshness))

    def stat_all(
        self, fd: int, names: list[bytes], sync: bool, expected: Container[int | None]
    ) -> list[bytes | None]:
        """Their packed attributes, or None for an `expected` error. It spares the event loop from
        handing the interpreter's lock over at each call.
        """
        device = syscalls.stat_at(fd, b"", syscalls.AT_HAND).dev
        found = examine_names(fd, tuple(names), device, self.devices.number(device), sync)

        def settle(name: bytes, error: int) -> bytes | None:
            with tolerate(expected):
                if error != errno.EXDEV:
                    raise os_error(error)
                return self.stat(fd, name, sync).pack()
            return None

        pairs = zip(names, found, strict=True)
        return [each if isinstance(each, bytes) else settle(name, each) for name, each in pairs]

    def identify(self, fd: int) -> Attrs:
        """Attributes of which only the identity is sure. This costs no trip to a server."""
        return self._numbered(syscalls.stat_at(fd, b"", syscalls.AT_HAND))

    def check_above(self) -> None:
        """The descriptor skips the folders above the source, which may be closed to a caller."""
        if os.geteuid() != self._daemon.uid:
            with contextlib.suppress(FileNotFoundError):
                os.stat(os.path.dirname(self.path) + b"/.")

    def open_path(self, path: bytes, flags: int) -> int:
        """Whatever is at a path from the root."""
        self.overmount.refuse()
        self.check_above()
        return _open_beneath(self.root, path, flags)

    def open_unchecked(self, place: Place, flags: int) -> int:
        """Whatever is at a place. The caller checks that it is the right file."""
        self.overmount.refuse()
        try:
            if place.anchor is None:
                return self.open_path(place.path, flags)
            if (anchor := self.anchors.copy(place.anchor)) is None:
                raise Moved(place)
            with closing(anchor):
                if flags & os.O_PATH and not place.path:
                    return os.dup(anchor)
                return _open_beneath(anchor, place.path, flags)
        except (FileNotFoundError, IsADirectoryError):
            raise Moved(place) from None

    def check(self, place: Place, found: Attrs) -> Attrs:
        is_root = place.anchor is None and not place.path
        if not is_root and not self.devices.same_file(place.attrs, found):
            raise Moved(place)
        return found

    @contextlib.contextmanager
    def at(self, place: Place, flags: int = ONLY_PATH) -> Iterator[int]:
        """A descriptor of the very file or folder that a place names."""
        if stat.S_ISDIR(place.attrs.mode) and not place.attrs.ino:
            flags |= os.O_DIRECTORY  # which sets an automount off
        fd, found = self.open_unchecked(place, flags), None
        try:
            found = self.check(place, self.identify(fd))
            yield fd
        except OSError as error:
            if place.anchor and error.errno == errno.ESTALE and self._is_dead(place.anchor):
                raise Moved(place) from None
            raise
        finally:
            if found and flags & os.O_PATH and (place.anchor or place.path):
                self.retain(fd, found)
            else:
                os.close(fd)

    @contextlib.contextmanager
    def folder(self, place: Place) -> Iterator[int]:
        if place.anchor is None and not place.path:
            self.overmount.refuse()
            self.check_above()
            yield self.root
        else:
            with self.at(place, ONLY_FOLDER) as fd:
                yield fd

    def retain(self, fd: int, attrs: Attrs) -> None:
        """Close an O_PATH descriptor, or keep it as an anchor.

        Only the root's file system has anchors: they would keep an automount from expiring.
        """
        is_known = attrs.ino and not attrs.dev and self.devices.has_real_inodes(0)
        if stat.S_ISDIR(attrs.mode) and is_known:
            self.anchors.adopt(attrs.identity, fd)
        else:
            os.close(fd)

    @contextlib.contextmanager
    def opened(self, path: bytes, flags: int) -> Iterator[int]:
        with closing(self.open_path(path, flags)) as fd:
            yield fd

    @contextlib.contextmanager
    def parent(self, path: bytes) -> Iterator[tuple[int, bytes]]:
        """The folder that holds a path, and the name in it."""
        folder, _, name = path.rpartition(b"/")
        with self.opened(folder, ONLY_FOLDER) as fd:
            yield fd, name

    def _note_root(self, device: int) -> None:
        self._fd_store.hold(_ROOT, self.root)
        known = self.first_attrs.pack(), tuple(self.first_statvfs)
        mount = self.mount and tuple(self.mount)
        self._journal.save(Kind.NOTE, Note.SOURCE, (mount, device, *known))

    def _is_dead(self, key: Key) -> bool:
        """NFS knows a deleted folder only by ESTALE."""
        try:
            if (anchor := self.anchors.copy(key)) is not None:
                with closing(anchor):
                    self.stat(anchor, sync=True)
                return False
        except OSError as error:
            if error.errno not in SOURCE_FAULTS:
                raise
            self.anchors.drop(key)
        return True

    def _numbered(self, attrs: Attrs) -> Attrs:
        number = self.devices.number(attrs.dev)
        waits = self.devices.is_automounter(number) and stat.S_ISDIR(attrs.mode)
        return Attrs(0 if waits else attrs.ino, *attrs[1:4], number, *attrs[5:])


@contextlib.contextmanager
def closing(fd: int) -> Iterator[int]:
    try:
        yield fd
    finally:
        os.close(fd)


def _open_beneath(folder: int, path: bytes, flags: int) -> int:
    try:
        return syscalls.open_beneath(folder, path, flags)
    except OSError as error:
        if error.errno in (errno.ELOOP, errno.ENOTDIR):
            # What the kernel knows as a folder or file is something else by now.
            raise os_error(errno.ENOENT) from None
        raise
