"""Changing attributes, extended attributes, and the questions that only the source can answer."""

import contextlib
import errno
import os
import stat
import time
from collections.abc import Callable, Hashable, Iterator
from typing import NamedTuple, TypeVar

import trio

from cachefs.errors import SourceChanged, os_error
from cachefs.fs.handles import Handle, Handles, resize_local
from cachefs.fs.metadata import Metadata
from cachefs.fs.nodes import NEVER, VIRTUAL, Directory, Node
from cachefs.fs.opening import Opener
from cachefs.model import Attrs, Who
from cachefs.storage.source_tree import descriptor_path

T = TypeVar("T")

_ACL = b"system.posix_acl_access"
_STATFS_SECONDS = 1.0
# LMDB calls statfs at each open, so it waits no longer than this for the source.
_STATFS_PATIENCE_SECONDS = 0.05


class Change(NamedTuple):
    mode: int | None = None
    uid: int | None = None
    gid: int | None = None
    atime: int | None = None
    mtime: int | None = None


class Attributes:
    def __init__(self, metadata: Metadata, handles: Handles, opener: Opener) -> None:
        self._metadata, self._handles, self._opener = metadata, handles, opener
        self._files, self._tree, self._source = metadata.files, metadata.tree, metadata.source
        self._statvfs = os.statvfs(self._source.tree.root)
        self._statvfs_at = NEVER
        self._statvfs_arrived = trio.Event()
        self._groups = {os.getegid(), *os.getgroups()}

    async def truncate(self, node: Node, size: int, handle: Handle | None, who: Who) -> None:
        with self._files.using(node) as file:
            if file.local is None and handle and await self._opener.is_new_lock(handle, size):
                await self._keep_local(handle)
            if file.local is not None:
                resize_local(file, size)
            elif node.flags & VIRTUAL:
                pass
            elif handle:
                await file.writing.truncate(await self._handles.writer(handle), handle.who, size)
            else:
                with contextlib.closing(await file.content.open_file(who, os.O_WRONLY)) as writer:
                    await file.writing.truncate(writer, who, size)

    async def change(self, node: Node, change: Change, who: Who) -> None:
        def apply(path: str) -> None:
            # chown clears the set-id bits, so it comes before the mode.
            if change.uid is not None or change.gid is not None:
                os.chown(path, *(-1 if id_ is None else id_ for id_ in (change.uid, change.gid)))
            if change.mode is not None:
                os.chmod(path, stat.S_IMODE(change.mode))
            if change.atime is not None or change.mtime is not None:
                _set_times(path, change.atime, change.mtime)

        await self._modify(node, who, apply)
        if change[:3] != (None, None, None):
            self._metadata.answers.void()

    async def set_xattr(self, node: Node, name: bytes, value: bytes | None, who: Who) -> None:
        """A value of None removes the attribute."""

        def apply(path: str) -> None:
            if value is None:
                os.removexattr(path, name)
            else:
                os.setxattr(path, name, value)

        await self._modify(node, who, apply)
        self._metadata.answers.void()
        self._files.kernel.expire_attrs(node.id)  # an ACL changes the mode

    async def get_xattr(self, node: Node, name: bytes, who: Who) -> bytes:
        absent = name == b"security.capability" or node.flags & VIRTUAL
        if absent or (name == _ACL and self._needs_no_acl(node.attrs)):
            raise os_error(errno.ENODATA)
        return await self._ask(node, who, ("xattr", name), lambda path: os.getxattr(path, name))

    async def list_xattrs(self, node: Node, who: Who) -> list[bytes]:
        if node.flags & VIRTUAL:
            return []
        return list(map(os.fsencode, await self._ask(node, who, "xattrs", os.listxattr)))

    async def statvfs(self) -> os.statvfs_result:
        if trio.current_time() - self._statvfs_at > _STATFS_SECONDS:
            was_long_ago = trio.current_time() - self._statvfs_at > 10 * _STATFS_SECONDS
            self._statvfs_at, self._statvfs_arrived = float("inf"), trio.Event()
            self._metadata.context.nursery.start_soon(self._refresh_statvfs)
            if was_long_ago:
                with trio.move_on_after(_STATFS_PATIENCE_SECONDS):
                    await self._statvfs_arrived.wait()
        return self._statvfs

    async def _refresh_statvfs(self) -> None:
        with contextlib.suppress(OSError):
            self._statvfs = await self._source.ask(
                None, lambda: os.statvfs(self._source.tree.root), b""
            )
        self._statvfs_at = trio.current_time()
        self._statvfs_arrived.set()

    def _needs_no_acl(self, attrs: Attrs) -> bool:
        """On a plain user's mount the kernel asks for the ACL of each file that is not theirs.

        That would cost every small file a trip, so it is skipped where the mode lets them read.
        """
        if os.geteuid() in (0, attrs.uid) or not stat.S_ISREG(attrs.mode):
            return False
        return bool(attrs.mode & (stat.S_IRGRP if attrs.gid in self._groups else stat.S_IROTH))

    async def _ask(self, node: Node, who: Who, what: Hashable, call: Callable[[str], T]) -> T:
        if not node.parent and node is not self._tree.root:
            with self._reach(node) as reach:
                return await self._source.ask(
                    who, lambda: reach(lambda fd: call(descriptor_path(fd))), b""
                )
        path = self._tree.path(node)
        key = what, path, None if isinstance(node, Directory) else node.attrs.version
        return await self._metadata.answers.get(
            who, key, lambda: self._source.tree.at(path, call), path
        )

    @contextlib.contextmanager
    def _reach(self, node: Node) -> Iterator[Callable[[Callable[[int], T]], T]]:
        """Yields a blocking function that makes a call on the node's file, named or not."""
        file, tree = self._files.by_node.get(node.id), self._source.tree
        descriptor = file.any_descriptor if file and not node.parent else None

        def reach(call: Callable[[int], T]) -> T:
            try:
                with (
                    descriptor.borrowed()
                    if descriptor
                    else tree.opened(self._tree.path(node)) as fd
                ):
                    return call(fd)
            except FileNotFoundError:
                raise SourceChanged from None

        with contextlib.closing(descriptor.share()) if descriptor else contextlib.nullcontext():
            yield reach

    async def _modify(self, node: Node, who: Who, apply: Callable[[str], None]) -> None:
        """Change a file's metadata. Its ctime moves, and its cached bytes stay valid."""
        if node.flags & VIRTUAL:
            return
        tree, known = self._source.tree, node.attrs

        def call(fd: int) -> tuple[Attrs, Attrs]:
            before = tree.fstat(fd, sync=True)
            if known.ino and node is not self._tree.root and not tree.same_file(before, known):
                raise SourceChanged
            apply(descriptor_path(fd))
            return before, tree.fstat(fd)

        async with self._metadata.own_change(node) as restamp:
            with self._reach(node) as reach:
                try:
                    restamp(*await self._source.change(who, lambda: reach(call)))
                except SourceChanged:
                    self._metadata.retire(node)
                    raise

    async def _keep_local(self, handle: Handle) -> None:
        file, node = handle.file, handle.file.node
        file.local = bytearray()
        file.publish()
        if handle.created and (folder := node.parent):
            # The empty file was made before anything showed it to be a lock.
            node.flags = VIRTUAL
            path, tree = self._tree.path(node), self._source.tree

            def unlink() -> None:
                self._source.descriptors.await_closes()
                with contextlib.suppress(OSError), tree.parent(path) as (fd, name):
                    os.unlink(name, dir_fd=fd)

            self._handles.detach(handle)
            file.content.close_reader()
            await self._source.change(handle.who, unlink)
            folder.attrs_checked = NEVER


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
