"""The source, as named calls. Each takes its caller's identity first, and runs in a thread.

A call on a `Place` raises `Moved`, before it does anything, unless the right file is there.
"""

import contextlib
import errno
import functools
import os
import stat
import time
from collections.abc import Awaitable, Callable, Iterator, Sequence
from typing import Concatenate, NamedTuple, ParamSpec, Protocol, TypeVar

from cachefs.errors import GONE, REFUSED, SOURCE_FAULTS, tolerate
from cachefs.model import Attrs, Identity, Page, Read, Who, join, may_read, relative_to
from cachefs.source import scans
from cachefs.source.clocks import Clocks
from cachefs.source.closer import Closer
from cachefs.source.descriptors import DESCRIPTOR_FLAGS, Descriptor, Descriptors
from cachefs.source.link import Link
from cachefs.source.paths import ONLY_PATH, SAFE_OPEN, Moved, Paths, Place, closing
from cachefs.source.protected import Kept, Protector
from cachefs.source.scans import LISTING, Lister
from cachefs.source.source_file import SourceFile, read_fully
from cachefs.system import mounts, syscalls
from cachefs.system.syscalls import descriptor_path

P = ParamSpec("P")
T = TypeVar("T")

# A file by its place, or by a descriptor if it may have none.
Target = Place | SourceFile
# A file's attributes before and after a change of ours.
Stamps = tuple[Attrs, Attrs]
# Reads (path, size) pairs under a folder. None for one that failed, or has another size or kind.
# A size of 0 only has the file opened.
BatchReader = Callable[[int, list[tuple[bytes, int]]], list[Read | None]]

_SCAN_BATCH = 512
_PASSED_FLAGS = DESCRIPTOR_FLAGS | os.O_DIRECTORY | os.O_DSYNC


class Group(Protocol):
    """Other nodes that cache this source. They are asked only for what it lets the caller read."""

    def owns(self, path: bytes, index: int) -> bool:
        """Whether the list gives this chunk to this node. Any thread may ask."""

    def is_remote(self, path: bytes, index: int) -> bool:
        """Whether a peer would be asked for it now."""

    async def fetch(
        self, reader: SourceFile, path: bytes, version: Attrs, offset: int, size: int
    ) -> bytes:
        """Like the reader's own `fetch`, but the source may have a later version by now."""

    async def read_files(
        self, who: Who, reader: BatchReader, files: Sequence[tuple[bytes, Attrs]]
    ) -> list[bytes | None]:
        """Like `Source.read_versions`."""


class Opened(NamedTuple):
    file: SourceFile
    attrs: Attrs  # from the server, after the open


class Inherited(NamedTuple):
    """A descriptor that an earlier daemon had open."""

    file: SourceFile
    identity: tuple[int, int, int]  # with its birth


class NameIn(NamedTuple):
    folder: Place
    name: bytes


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


class Cursor:
    """How far a listing has come."""

    def __init__(self, names_only: bool = False) -> None:
        self.names_only = names_only
        self.names: list[bytes] = []
        self.done = False
        # A thread that is left behind keeps the iterator, and the next call starts anew.
        self.pages: list[Iterator[Page]] = []


def _about(args: tuple[object, ...]) -> bytes:
    first = args[0] if args else None
    if isinstance(first, NameIn):
        return join(first.folder.path, first.name)
    return first.path if isinstance(first, Place) else b""


def _asks(
    call: Callable[Concatenate["Source", P], T],
) -> Callable[Concatenate["Source", Who, P], Awaitable[T]]:
    """Turns a blocking method that changes nothing into one that waits for a thread."""

    async def ask(self: "Source", who: Who, /, *args: P.args, **options: P.kwargs) -> T:
        run = functools.partial(call, self, *args, **options)
        return await self.link.ask(who, run, _about(args))

    return ask


def _changes(
    call: Callable[Concatenate["Source", P], T],
) -> Callable[Concatenate["Source", Who, P], Awaitable[T]]:
    """Like `_asks`, for a call that runs once and to its end."""

    async def change(self: "Source", who: Who, /, *args: P.args, **options: P.kwargs) -> T:
        return await self.link.change(who, functools.partial(call, self, *args, **options))

    return change


class Source:
    def __init__(
        self,
        paths: Paths,
        link: Link,
        descriptors: Descriptors,
        protector: Protector,
        clocks: Clocks,
        closer: Closer,
        lister: Lister = scans.list_unexamined,
    ) -> None:
        self.link, self.path = link, paths.path
        self.devices, self.anchors = paths.devices, paths.anchors
        self.clocks, self.closer = clocks, closer
        self.group: Group | None = None
        self._paths, self._descriptors = paths, descriptors
        self._protector, self._lister = protector, lister
        self.first_attrs, self.first_statvfs = paths.first_attrs, paths.first_statvfs

    @property
    def mount(self) -> mounts.MountInfo | None:
        return self._paths.mount

    # Looking

    @_asks
    def look_up(self, at: NameIn, sync: bool) -> Attrs | None:
        with self._paths.folder(at.folder) as folder:
            try:
                fd = os.open(at.name, ONLY_PATH, dir_fd=folder)
            except FileNotFoundError:
                return None
            try:
                attrs = self._paths.stat(fd, sync=sync)
            except OSError as error:
                os.close(fd)
                if error.errno == errno.ENOENT:
                    return None
                raise
        self._paths.retain(fd, attrs)
        return attrs

    @_asks
    def ask_server(self, place: Place, names: list[bytes]) -> Page:
        """The server's attributes for those of a folder's names that the caller can reach."""
        page = []
        with self._paths.folder(place) as folder:
            for name in names:
                with contextlib.suppress(FileNotFoundError, PermissionError):
                    page.append((name, self._paths.stat(folder, name, sync=True).pack()))
        return page

    @_asks
    def stat(self, place: Place, sync: bool = False) -> Attrs:
        with self._paths.at(place) as fd:
            return self._paths.stat(fd, sync=sync)

    @_asks
    def stat_paths(self, paths: list[bytes]) -> list[Attrs | None]:
        """A hint of what is at each path from the root: this may follow a symlink on the way."""
        found: list[Attrs | None] = [None] * len(paths)
        for index, path in enumerate(paths):
            with tolerate(GONE | REFUSED | {errno.ENAMETOOLONG}):
                found[index] = self._paths.stat(self._paths.root, path)
        return found

    @_asks
    def exists(self, path: bytes) -> bool:
        """Whether anything may be at a path from the root."""
        try:
            with self._paths.opened(path, ONLY_PATH):
                return True
        except (FileNotFoundError, PermissionError) as error:
            return isinstance(error, PermissionError)

    @_asks
    def check_place(self, place: Place) -> None:
        with self._paths.at(place):
            pass

    @_asks
    def read_link(self, place: Place) -> bytes:
        with self._paths.at(place) as fd:
            return os.readlink(b"", dir_fd=fd)

    @_asks
    def resolve(self, path: bytes, stop_at: list[bytes]) -> bytes:
        """A symlink's absolute target may pass through other folders of this machine."""
        return mounts.resolve(path, stop_at)

    @_asks
    def get_xattr(self, target: Target, name: bytes) -> bytes:
        with self._reach(target) as fd:
            return os.getxattr(descriptor_path(fd), name)

    @_asks
    def list_xattrs(self, target: Target) -> list[bytes]:
        with self._reach(target) as fd:
            return list(map(os.fsencode, os.listxattr(descriptor_path(fd))))

    @_asks
    def check_access(self, target: Target, mask: int) -> None:
        with self._reach(target) as fd:
            syscalls.check_access(fd, mask)

    @_asks
    def check_open(self, target: Target, flags: int) -> Attrs:
        if flags == os.O_RDONLY and isinstance(target, Place):
            if self.devices.checks_rights_on_client(target.attrs.dev):
                with self._paths.at(target) as fd:
                    syscalls.check_access(fd, os.R_OK)
                    return self._paths.stat(fd)
        with closing(self._open_target(target, flags & ~os.O_DSYNC)) as fd:
            found = self._paths.stat(fd)
        return self._paths.check(target, found) if isinstance(target, Place) else found

    @_asks
    def statvfs(self) -> os.statvfs_result:
        return os.statvfs(self._paths.root)

    async def scan(self, who: Who, folder: Place, cursor: Cursor) -> Page:
        """The next entries of a folder."""
        spare, cursor.pages = cursor.pages, []

        def scan() -> tuple[Iterator[Page] | None, Page]:
            pages = spare.pop() if spare else None
            if pages is None:
                lister = None if cursor.names_only else self._lister
                pages = scans.scan(self._paths, lister, folder)
                if seen := set(cursor.names):
                    pages = ([entry for entry in page if entry[0] not in seen] for page in pages)
            # Whole pages only: what is left for a later call would be older than that call.
            batch: Page = []
            for page in pages:
                batch += page
                if len(batch) >= _SCAN_BATCH:
                    return pages, batch
            return None, batch

        pages, batch = await self.link.ask(who, scan, folder.path)
        cursor.pages, cursor.done = [pages] if pages else [], pages is None
        cursor.names += [name for name, _ in batch]
        return batch

    @_asks
    def names_if_changed(self, path: bytes, known: Attrs | None) -> tuple[Attrs, set[bytes] | None]:
        """Whatever folder is at a path, and its names unless it still has the `known` stamps."""
        with self._paths.opened(path, LISTING) as fd:
            found = self._paths.stat(fd)
            if known and known.version == found.version:
                return found, None
            return found, set(map(os.fsencode, os.listdir(fd)))

    @_asks
    def search(self, lost: list[Place]) -> dict[Place, bytes]:
        return scans.search(self._paths, lost)

    @_asks
    def path_of_anchor(self, place: Place) -> bytes | None:
        """Where this machine last saw an anchored folder, if it is still there. Raises ENOENT if
        it was deleted."""
        with self._paths.at(place) as fd:
            if not self._paths.stat(fd, sync=True).nlink:
                raise FileNotFoundError(errno.ENOENT, "it was deleted")
            with tolerate(SOURCE_FAULTS):
                top, seen = (os.readlink(descriptor_path(n)) for n in (self._paths.root, fd))
                if path := relative_to(os.fsencode(seen), os.fsencode(top)):
                    with self._paths.at(Place(None, path, place.attrs)):
                        return path
        return None

    # Opening

    def hold(self, file: SourceFile, attrs: Attrs) -> None:
        """Have a descriptor of this file outlive the daemon."""
        about = (*attrs.identity, attrs.birth), file.name
        file.descriptor.hold((file.flags, file.who and tuple(file.who), *about))

    def inherit(self) -> dict[int, Inherited]:
        """Those that an earlier daemon had held, by serial. The caller closes each."""
        found = {}
        for serial, fd, (flags, who, identity, name) in self._descriptors.inherit():
            descriptor = Descriptor(self._paths, self._descriptors, flags, fd.__int__)
            descriptor.serial, opener = serial, Identity(*who) if who else None
            file = SourceFile(self.link, self._paths, descriptor, opener, name)
            found[serial] = Inherited(file, identity)
        return found

    async def open(self, who: Who, target: Target, flags: int) -> Opened:
        """It never creates or truncates. Flags of O_PATH give a descriptor for attributes only."""

        def open_file() -> Opened:
            with self._opening(who, target, flags) as file:
                found = file.run(lambda fd: self._paths.stat(fd, sync=True))
                if isinstance(target, Place):
                    self._paths.check(target, found)
                return Opened(file, found)

        return await self.link.ask(who, open_file, _about((target,)))

    async def open_and_read(self, who: Who, place: Place) -> tuple[Opened, bytes]:
        """Open a small file and read it, in one trip to a thread."""
        size = place.attrs.size

        def read(fd: int) -> tuple[Attrs, bytes]:
            self._paths.check(place, self._paths.identify(fd))
            data = read_fully(fd, 0, size)
            os.posix_fadvise(fd, 0, 0, os.POSIX_FADV_DONTNEED)
            return self._paths.stat(fd, sync=True), data

        def open_file() -> tuple[Opened, bytes]:
            with self._opening(who, place, os.O_RDONLY) as file:
                found, data = file.run(read)
                return Opened(file, found), data

        return await self.link.fetch(who, open_file, place.path, size)

    async def open_name(self, who: Who, at: NameIn, flags: int) -> Opened | None:
        """Whatever regular file has this name, or None."""

        def open_file() -> Opened | None:
            how = flags & DESCRIPTOR_FLAGS | SAFE_OPEN | os.O_NOFOLLOW
            with self._paths.folder(at.folder) as folder:
                try:
                    file = self._wrap(who, at, how, lambda: os.open(at.name, how, dir_fd=folder))
                except OSError as error:
                    if error.errno in (errno.ENOENT, errno.ELOOP, errno.EISDIR, errno.ENXIO):
                        return None
                    raise
            with contextlib.closing(file):
                found = file.run(lambda fd: self._paths.stat(fd, sync=True))
                return Opened(file.share(), found) if stat.S_ISREG(found.mode) else None

        return await self.link.ask(who, open_file, _about((at,)))

    async def read_versions(
        self, who: Who, reader: BatchReader, files: Sequence[tuple[bytes, Attrs]]
    ) -> list[bytes | None]:
        """The bytes of small files. None for one that fails, or is not this version."""
        sizes = [(path, attrs.size) for path, attrs in files]

        def read() -> list[Read | None]:
            self._paths.check_above()
            return reader(self._paths.root, sizes)

        reads = await self.link.fetch(who, read, b"", sum(size for _, size in sizes))
        return list(map(self._bytes_of, reads, (attrs for _, attrs in files)))

    @_asks
    def may_read(self, reader: BatchReader, files: Sequence[tuple[bytes, Attrs]]) -> list[bool]:
        """Whether each opens for reading, and is this version."""
        self._paths.check_above()
        reads = reader(self._paths.root, [(path, 0) for path, _ in files])
        pairs = zip(reads, files, strict=True)
        return [self._bytes_of(read, attrs) is not None for read, (_, attrs) in pairs]

    # Changing

    async def create(self, who: Who, at: NameIn, flags: int, mode: int, umask: int) -> Opened:
        """Always exclusive: a file that another machine just made must be looked up instead.

        With O_TMPFILE the name is ".", and the file gets none.
        """

        def create() -> Opened:
            syscalls.set_thread_umask(umask)
            started = time.monotonic()
            how = flags & DESCRIPTOR_FLAGS | (flags & os.O_TMPFILE or os.O_CREAT | os.O_EXCL)
            with self._paths.folder(at.folder) as folder:
                file = self._wrap(
                    who, at, how, lambda: os.open(at.name, how, stat.S_IMODE(mode), dir_fd=folder)
                )
            with contextlib.closing(file):
                found = file.run(self._paths.stat)
                self.clocks.note_change(found, time.monotonic() - started)
                return Opened(file.share(), found)

        return await self.link.change(who, create)

    @_changes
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

    @_changes
    def add_link(self, file: Target, at: NameIn) -> Stamps:
        with self._reach(file) as fd, self._paths.folder(at.folder) as folder:
            before = self._paths.stat(fd)
            os.link(descriptor_path(fd), at.name, dst_dir_fd=folder, follow_symlinks=True)
            return before, self._paths.stat(fd, sync=True)

    @_changes
    def remove(self, at: NameIn, is_folder: bool, loss: Loss) -> Stamps | None:
        with (
            self._paths.folder(at.folder) as folder,
            self._losing(folder, at.name, loss, "deleted") as (is_there, stamps),
        ):
            if is_there:
                (os.rmdir if is_folder else os.unlink)(at.name, dir_fd=folder)
        return stamps[0] if stamps else None

    @_changes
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

    @_changes
    def sync_folder(self, place: Place) -> None:
        with self._paths.at(place, LISTING) as fd:
            os.fsync(fd)

    @_changes
    def set_attrs(self, target: Target, change: Change) -> Stamps:
        with self._restamping(target) as (path, stamps):
            # chown clears the set-id bits, so it comes before the mode.
            if change.uid is not None or change.gid is not None:
                os.chown(path, *(-1 if id_ is None else id_ for id_ in (change.uid, change.gid)))
            if change.mode is not None:
                os.chmod(path, stat.S_IMODE(change.mode))
            if change.atime is not None or change.mtime is not None:
                _set_times(path, change.atime, change.mtime)
        return stamps[0]

    @_changes
    def set_xattr(self, target: Target, name: bytes, value: bytes | None) -> Stamps:
        """A value of None removes the attribute."""
        with self._restamping(target) as (path, stamps):
            if value is None:
                os.removexattr(path, name)
            else:
                os.setxattr(path, name, value)
        return stamps[0]

    # Protected files

    @_asks
    def find_kept(self, path: bytes) -> list[Kept]:
        return self._protector.find(path)

    @_changes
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

    @_changes
    def restore(self, kept: Kept, replaces: bool) -> None:
        try:
            self._protector.restore(kept)
        except FileExistsError:
            if not replaces:
                raise
            self._protector.restore_over(kept)

    @_asks
    def prune_kept(self) -> None:
        self._protector.prune_all()

    def _bytes_of(self, read: Read | None, version: Attrs) -> bytes | None:
        found = read and Attrs(read[1], version.size, *read[2:], *version[4:])
        return read[0] if read and found and self.devices.same_version(found, version) else None

    def _reach(self, target: Target) -> contextlib.AbstractContextManager[int]:
        if isinstance(target, Place):
            return self._paths.at(target)
        return target.descriptor.borrowed(os.O_PATH)

    def _open_target(self, target: Target, flags: int) -> int:
        how = os.O_PATH if flags & os.O_PATH else flags & _PASSED_FLAGS | SAFE_OPEN
        if isinstance(target, SourceFile):
            return target.run(lambda fd: os.open(descriptor_path(fd), how), os.O_PATH)
        try:
            return self._paths.open_unchecked(target, how)
        except OSError as error:
            if error.errno == errno.ENXIO:  # a FIFO or socket has taken its name
                raise Moved(target) from None
            raise

    def _wrap(
        self, who: Who, about: Target | NameIn, flags: int, open_file: Callable[[], int]
    ) -> SourceFile:
        descriptor = Descriptor(self._paths, self._descriptors, flags, open_file)
        name = about.name if isinstance(about, SourceFile) else _about((about,))
        return SourceFile(self.link, self._paths, descriptor, who, name)

    @contextlib.contextmanager
    def _opening(self, who: Who, target: Target, flags: int) -> Iterator[SourceFile]:
        file = self._wrap(who, target, flags, lambda: self._open_target(target, flags))
        try:
            yield file
        except BaseException:
            file.close()
            raise

    @contextlib.contextmanager
    def _restamping(self, target: Target) -> Iterator[tuple[str, list[Stamps]]]:
        stamps: list[Stamps] = []
        with self._reach(target) as fd:
            before = self._paths.stat(fd, sync=True)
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
                    stamps.append((before, self._paths.stat(fd, sync=True)))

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
