"""Opening and creating files on the source."""

import contextlib
import errno
import os
import stat
import time
from collections.abc import Callable, Iterator
from typing import NamedTuple

from cachefs.model import Attrs, Identity, Who
from cachefs.native.creates import Creation
from cachefs.source.clocks import Clocks
from cachefs.source.descriptors import DESCRIPTOR_FLAGS, Descriptor, Descriptors, drop_pages
from cachefs.source.link import Link
from cachefs.source.paths import SAFE_OPEN, Paths, Place
from cachefs.source.source_file import SourceFile
from cachefs.source.targets import NameIn, Target, open_target, path_of
from cachefs.system import syscalls


class Opened(NamedTuple):
    file: SourceFile
    attrs: Attrs  # from the server, after the open


class Inherited(NamedTuple):
    """A descriptor that an earlier daemon had open."""

    file: SourceFile
    identity: tuple[int, int, int]  # with its birth


class Opener:
    """Owns the making of each `SourceFile`: by an open, a create, or from an earlier daemon."""

    def __init__(self, paths: Paths, link: Link, descriptors: Descriptors, clocks: Clocks) -> None:
        self._paths, self._link, self._descriptors, self._clocks = paths, link, descriptors, clocks

    def hold(self, file: SourceFile, attrs: Attrs) -> None:
        """Have a descriptor of this file outlive the daemon."""
        about = (*attrs.identity, attrs.birth), file.name
        file.descriptor.hold((file.flags, file.who and tuple(file.who), *about))

    def inherit(self) -> dict[int, Inherited]:
        """Those that an earlier daemon had held, by serial. The caller closes each."""
        found = {}
        for serial, fd, (flags, who, identity, name) in self._descriptors.inherit():
            descriptor = Descriptor(self._paths, self._descriptors, flags, fd.__int__, serial)
            opener = Identity(*who) if who else None
            file = SourceFile(self._link, self._paths, descriptor, opener, name)
            found[serial] = Inherited(file, identity)
        return found

    async def open(self, who: Who, target: Target, flags: int) -> Opened:
        """It never creates or truncates. Flags of O_PATH give a descriptor for attributes only."""

        def open_file() -> Opened:
            with self._opening(who, target, flags) as file:
                found = self._refresh(file)
                if isinstance(target, Place):
                    self._paths.check(target, found)
                return Opened(file, found)

        return await self._link.ask(who, open_file, path_of(target))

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
                found = self._refresh(file)
                return Opened(file.share(), found) if stat.S_ISREG(found.mode) else None

        return await self._link.ask(who, open_file, path_of(at))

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
                self._clocks.note_change(found, time.monotonic() - started)
                return Opened(file.share(), found)

        return await self._link.change(who, create)

    def adopt(self, path: bytes, creation: Creation) -> Opened:
        """What a worker's `create` came to. It does not block."""
        try:
            self._link.note_change(creation.seconds, creation.error)
            descriptor = Descriptor(
                self._paths, self._descriptors, os.O_WRONLY, creation.fd.__int__
            )
        except OSError:
            if not creation.error:
                self._descriptors.close_soon(creation.fd)
            raise
        file = SourceFile(self._link, self._paths, descriptor, None, path)
        return Opened(file, Attrs.unpack(creation.packed))

    def _refresh(self, file: SourceFile) -> Attrs:
        """The server's attributes. The client's pages must not be older, but mapped ones stay."""

        def refresh(fd: int) -> Attrs:
            found = self._paths.stat(fd, sync=True)
            if self._paths.devices.keeps_old_pages(found.dev):
                drop_pages(fd)
            return found

        return file.run(refresh)

    def _wrap(
        self, who: Who, about: Target | NameIn, flags: int, open_file: Callable[[], int]
    ) -> SourceFile:
        descriptor = Descriptor(self._paths, self._descriptors, flags, open_file)
        name = about.name if isinstance(about, SourceFile) else path_of(about)
        return SourceFile(self._link, self._paths, descriptor, who, name)

    @contextlib.contextmanager
    def _opening(self, who: Who, target: Target, flags: int) -> Iterator[SourceFile]:
        file = self._wrap(who, target, flags, lambda: open_target(self._paths, target, flags))
        try:
            yield file
        except BaseException:
            file.close()
            raise
