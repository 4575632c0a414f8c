"""The calls that change names and attributes on the source. All block."""

import contextlib
import os
import stat
import time
from collections.abc import Iterator
from typing import NamedTuple

from cachefs.errors import SOURCE_FAULTS, tolerate
from cachefs.model import Attrs, may_read
from cachefs.source.descriptors import Descriptors
from cachefs.source.paths import ONLY_PATH, Paths, Place, closing
from cachefs.source.protected import Kept, Protector
from cachefs.source.scans import LISTING
from cachefs.source.source_file import SourceFile
from cachefs.source.targets import NameIn, Target, reach
from cachefs.system import syscalls
from cachefs.system.syscalls import descriptor_path

# A file's attributes before and after a change of ours.
Stamps = tuple[Attrs, Attrs]


class Special(NamedTuple):
    """A folder, symlink, device or the like that is to be made."""

    mode: int
    umask: int
    device: int = 0
    target: bytes = b""


class Change(NamedTuple):
    mode: int | None = None
    uid: int | None = None
    gid: int | None = None
    atime: int | None = None
    mtime: int | None = None


class Loss(NamedTuple):
    """What to do for the file that a removal or rename takes a name from."""

    protect_as: bytes | None = None  # keep it, under this path
    watch: bool = False  # it lives on, so its stamps matter


class Mutations:
    """Owns the steps of each change, among them keeping a protected file that it would destroy."""

    def __init__(self, paths: Paths, descriptors: Descriptors, protector: Protector) -> None:
        self._paths, self._descriptors, self._protector = paths, descriptors, protector

    def make(self, at: NameIn, what: Special) -> Attrs:
        syscalls.set_thread_umask(what.umask)
        with self._paths.folder(at.folder) as folder:
            if stat.S_ISDIR(what.mode):
                os.mkdir(at.name, stat.S_IMODE(what.mode), dir_fd=folder)
            elif stat.S_ISLNK(what.mode):
                os.symlink(what.target, at.name, dir_fd=folder)
            else:
                os.mknod(at.name, what.mode, what.device, dir_fd=folder)
            return self._paths.stat(folder, at.name)

    def add_link(self, file: Target, at: NameIn) -> Stamps:
        if self._paths.devices.opens_hold_names(at.folder.attrs.dev):
            self._descriptors.await_closes()
        with reach(self._paths, file) as fd, self._paths.folder(at.folder) as folder:
            before = self._paths.stat(fd)
            os.link(descriptor_path(fd), at.name, dst_dir_fd=folder, follow_symlinks=True)
            return before, self._paths.stat(fd, sync=True)

    def remove(self, at: NameIn, is_folder: bool, loss: Loss) -> Stamps | None:
        with (
            self._paths.folder(at.folder) as folder,
            self._losing(folder, at.name, loss, "deleted") as (is_there, stamps),
        ):
            if is_there:
                (os.rmdir if is_folder else os.unlink)(at.name, dir_fd=folder)
        return stamps[0] if stamps else None

    def rename(self, old: NameIn, new: NameIn, flags: int, loss: Loss) -> list[Stamps | None]:
        """Returns the stamps of what had the old name, and of what had the new one."""
        exchange = flags & syscalls.RENAME_EXCHANGE
        with self._paths.folder(old.folder) as source, self._paths.folder(new.folder) as target:
            ends = [(source, old.name), (target, new.name)]
            before = [self._try_stat(*end) for end in ends[: 1 + bool(exchange)]]
            with self._losing(*ends[1], loss, "replaced") as (_, lost):
                syscalls.rename(*ends[0], *ends[1], flags)
            after = [self._try_stat(*end) for end in ends[::-1][: len(before)]]
        moved = [(b, a) if b and a else None for b, a in zip(before, after, strict=True)]
        return [*moved, *lost, None][:2]

    def sync_folder(self, place: Place) -> None:
        with self._paths.at(place, LISTING) as fd:
            os.fsync(fd)

    def set_attrs(self, target: Target, sync: bool, change: Change) -> Stamps:
        """With `sync`, the stamps from before are the server's."""
        with self._restamping(target, sync) as (path, stamps):
            # chown clears the set-id bits, so it comes before the mode.
            if change.uid is not None or change.gid is not None:
                os.chown(path, *(-1 if id_ is None else id_ for id_ in (change.uid, change.gid)))
            if change.mode is not None:
                os.chmod(path, stat.S_IMODE(change.mode))
            if change.atime is not None or change.mtime is not None:
                _set_times(path, change.atime, change.mtime)
        return stamps[0]

    def set_xattr(self, target: Target, sync: bool, name: bytes, value: bytes | None) -> Stamps:
        """A value of None removes the attribute."""
        with self._restamping(target, sync) as (path, stamps):
            if value is None:
                os.removexattr(path, name)
            else:
                os.setxattr(path, name, value)
        return stamps[0]

    def keep_copy(self, file: SourceFile, path: bytes, start: int) -> int:
        """Keep an open file if it has bytes from `start` on. Returns how many are left unkept."""
        with file.descriptor.borrowed() as fd:
            if (size := self._paths.stat(fd, sync=True).size) <= start:
                return size
            if may_read(file.flags):  # on SMB its locks would keep another descriptor out
                self._protector.keep_copy(fd, path)
            else:
                with closing(os.open(descriptor_path(fd), os.O_RDONLY)) as reader:
                    self._protector.keep_copy(reader, path)
        return 0

    def restore(self, kept: Kept, replaces: bool) -> None:
        try:
            self._protector.restore(kept)
        except FileExistsError:
            if not replaces:
                raise
            self._protector.restore_over(kept)

    @contextlib.contextmanager
    def _restamping(self, target: Target, sync: bool) -> Iterator[tuple[str, list[Stamps]]]:
        stamps: list[Stamps] = []
        with reach(self._paths, target) as fd:
            before = self._paths.stat(fd, sync=sync)
            yield descriptor_path(fd), stamps
            stamps.append((before, self._paths.stat(fd)))

    @contextlib.contextmanager
    def _losing(
        self, folder: int, name: bytes, loss: Loss, reason: str
    ) -> Iterator[tuple[bool, list[Stamps]]]:
        """Yields whether the name is still there, and a list that gets the file's stamps."""
        self._descriptors.await_closes()
        stamps: list[Stamps] = []
        with contextlib.ExitStack() as stack:
            fd, before, is_there = -1, None, True
            if loss.watch or loss.protect_as:
                with contextlib.suppress(FileNotFoundError):
                    if loss.watch:
                        fd = stack.enter_context(closing(os.open(name, ONLY_PATH, dir_fd=folder)))
                    before = self._paths.stat(folder, name)
            with contextlib.ExitStack() as keeping:
                if loss.protect_as and before and stat.S_ISREG(before.mode):
                    kept = self._protector.keeping(folder, loss.protect_as, reason)
                    is_there = keeping.enter_context(kept)
                yield is_there, stamps
            if loss.watch and before:
                with tolerate(SOURCE_FAULTS):
                    after = self._paths.stat(fd, sync=True)
                    # NFS gives a file that we hold a hidden name, until the last close.
                    if self._paths.devices.is_nfs(after.dev) and not loss.protect_as:
                        after = after._replace(nlink=0) if before.nlink == 1 else after
                    stamps.append((before, after))

    def _try_stat(self, folder: int, name: bytes) -> Attrs | None:
        with tolerate(SOURCE_FAULTS):
            return self._paths.stat(folder, name, sync=True)
        return None


def _set_times(path: str, atime: int | None, mtime: int | None) -> None:
    # pyfuse3 turns "now" into a time. Whoever may write may set "now", but only the owner a time.
    is_now = atime == mtime and abs(time.time_ns() - (mtime or 0)) < 5 * 10**8
    if atime is None or mtime is None:
        old = os.stat(path)
        atime = old.st_atime_ns if atime is None else atime
        mtime = old.st_mtime_ns if mtime is None else mtime
    try:
        os.utime(path, ns=(atime, mtime))
    except PermissionError:
        if not is_now:
            raise
        os.utime(path)
