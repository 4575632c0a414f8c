"""pyfuse3's handlers. Each translates a request and hands it to the file system."""

import errno
import itertools
import os
from collections.abc import Callable, Sequence
from typing import cast

import pyfuse3
import trio
from pyfuse3 import EntryAttributes, FileHandleT, FileInfo, RequestContext

from cachefs.cache.leases import FH_PID_SHIFT
from cachefs.fs.attributes import Change
from cachefs.fs.listing import Listing
from cachefs.fs.nodes import Directory, Node
from cachefs.fs.opening import Opened
from cachefs.fs.vfs import Vfs
from cachefs.fuse.guard import Guard
from cachefs.fuse.relink import Relinker
from cachefs.model import Who
from cachefs.system import processes

_BLOCK_SIZE = 128 << 10  # as in serve.c
_FH = (1 << FH_PID_SHIFT) - 1
_DOTS = 2
# The kernel repeats a read-ahead that failed. The repeat must not wait the whole timeout again.
_REPEAT_SECONDS = 0.2


class Operations(pyfuse3.Operations):
    supports_dot_lookup = False

    def __init__(self, vfs: Vfs, guard: Guard, payload: Callable[[bytes], bytes]) -> None:
        """`payload` turns what a write request carries into its data."""
        super().__init__()
        self._vfs, self._tree, self._metadata = vfs, vfs.tree, vfs.metadata
        self._change, self._question, self._payload = guard.change, guard.question, payload
        self._shared = vfs.config.shared
        self._relinker = Relinker(vfs)
        self._listings: dict[int, Listing] = {}
        self._listing_numbers = itertools.count(1)
        self._timed_out: dict[int, float] = {}

    async def lookup(self, parent_inode: int, name: bytes, ctx: RequestContext) -> EntryAttributes:
        with self._change():
            folder, who = self._tree.directory(parent_inode), self._who(ctx)
            self._vfs.listings.note_lookups(folder, who)
            node = self._metadata.fresh(folder, name, who)
        if node is None:
            with self._question(ctx.pid):
                try:
                    node = await self._metadata.lookup(folder, name, who)
                except PermissionError:
                    if who and isinstance(known := folder.children.get(name), Directory):
                        self._relinker.refused(known, who)
                    raise
        if node is None:
            missing = EntryAttributes()
            missing.entry_timeout = self._metadata.missing_timeout
            return missing
        if who and isinstance(node, Directory):
            self._relinker.allowed(node, who)
        return self._claim(node)

    async def forget(self, inode_list: Sequence[tuple[int, int]]) -> None:
        for number, count in inode_list:
            if (node := self._tree.nodes.get(number)) and node is not self._tree.root:
                self._metadata.forget(node, count)

    async def getattr(self, inode: int, ctx: RequestContext) -> EntryAttributes:
        with self._question(ctx.pid):
            node = self._tree.get(inode)
            await self._metadata.revalidate(node, self._who(ctx))
            return self._describe(node)

    async def setattr(
        self,
        inode: int,
        attr: EntryAttributes,
        fields: pyfuse3.SetattrFields,
        fh: int | None,
        ctx: RequestContext,
    ) -> EntryAttributes:
        with self._change():
            node, who = self._tree.get(inode), self._who(ctx)
            if fields.update_size:
                handle = self._vfs.handles.get(fh)
                if who and not handle:
                    await self._vfs.rights.check_open(node, os.O_WRONLY, who)
                await self._vfs.attributes.truncate(node, attr.st_size, handle, who)
            change = Change(
                attr.st_mode if fields.update_mode else None,
                attr.st_uid if fields.update_uid else None,
                attr.st_gid if fields.update_gid else None,
                attr.st_atime_ns if fields.update_atime else None,
                # A truncation sets the mtime by itself.
                attr.st_mtime_ns if fields.update_mtime and not fields.update_size else None,
            )
            if change != Change():
                await self._vfs.attributes.change(node, change, who)
            return self._describe(node)

    async def access(self, inode: int, mode: int, ctx: RequestContext) -> bool:
        with self._question(ctx.pid):
            await self._vfs.rights.check_access(self._tree.get(inode), mode, self._who(ctx))
            return True

    async def readlink(self, inode: int, ctx: RequestContext) -> pyfuse3.FileNameT:
        with self._question(ctx.pid):
            target = await self._vfs.links.read(self._tree.get(inode), self._who(ctx))
            return target

    async def statfs(self, ctx: RequestContext) -> pyfuse3.StatvfsData:
        found, data = await self._vfs.attributes.statvfs(), pyfuse3.StatvfsData()
        for field in ("bsize", "frsize", "blocks", "bfree", "bavail", "files", "ffree", "namemax"):
            setattr(data, f"f_{field}", getattr(found, f"f_{field}") % 2**64)
        return data

    async def open(self, inode: int, flags: int, ctx: RequestContext) -> FileInfo:
        with self._question(ctx.pid):
            return _info(await self._vfs.opener.open(self._tree.get(inode), flags, self._who(ctx)))

    async def create(
        self, parent_inode: int, name: bytes, mode: int, flags: int, ctx: RequestContext
    ) -> tuple[FileInfo, EntryAttributes]:
        with self._change():
            at = self._tree.directory(parent_inode), name
            node, opened = await self._vfs.names.create(at, flags, mode, ctx.umask, self._who(ctx))
            return _info(opened), self._claim(node)

    async def read(self, fh: int, off: int, size: int) -> bytes:
        if self._timed_out and trio.current_time() < self._timed_out.get(fh, 0):
            raise pyfuse3.FUSEError(errno.ETIMEDOUT)
        try:
            with self._question(fh >> FH_PID_SHIFT):
                return cast("bytes", await self._vfs.handles.read(fh & _FH, off, size))
        except pyfuse3.FUSEError as error:
            if error.errno == errno.ETIMEDOUT:
                now = trio.current_time()
                self._timed_out = {key: end for key, end in self._timed_out.items() if end > now}
                self._timed_out[fh] = now + _REPEAT_SECONDS
            raise

    async def write(self, fh: int, off: int, buf: bytes) -> int:
        with self._change():
            return await self._vfs.handles.write(fh, off, self._payload(buf))

    async def flush(self, fh: int) -> None:
        with self._change():
            await self._vfs.handles.flush(fh)

    async def fsync(self, fh: int, datasync: bool) -> None:
        with self._change():
            await self._vfs.handles.fsync(fh, datasync)

    async def release(self, fh: int) -> None:
        with self._change():
            self._vfs.handles.release(fh)

    async def opendir(self, inode: int, ctx: RequestContext) -> FileHandleT:
        with self._question(ctx.pid):
            listing = await self._vfs.listings.open(self._tree.directory(inode), self._who(ctx))
            self._listings[number := next(self._listing_numbers) & _FH] = listing
            return number

    async def readdir(self, fh: int, start_id: int, token: pyfuse3.ReaddirToken) -> None:
        def reply(name: bytes, node: Node, offset: int) -> bool:
            return pyfuse3.readdir_reply(token, name, self._describe(node), offset)

        with self._question(fh >> FH_PID_SHIFT):
            listing = self._listings[fh & _FH]
            entries = await listing.entries(max(0, start_id - _DOTS), rewound=start_id == 0)
            dots = (b".", listing.folder), (b"..", listing.folder.parent or listing.folder)
            for offset in range(start_id, _DOTS):
                reply(*dots[offset], offset + 1)
            for offset, name, node in entries:
                if not reply(name, node, offset + _DOTS):
                    break
                node.lookups += 1

    async def releasedir(self, fh: int) -> None:
        del self._listings[fh]

    async def fsyncdir(self, fh: int, datasync: bool) -> None:
        with self._change():
            await self._vfs.names.sync_folder(self._listings[fh].folder, self._listings[fh].who)

    async def mkdir(
        self, parent_inode: int, name: bytes, mode: int, ctx: RequestContext
    ) -> EntryAttributes:
        return await self._make(
            parent_inode, name, ctx, lambda fd, new: os.mkdir(new, mode & 0o7777, dir_fd=fd)
        )

    async def mknod(
        self, parent_inode: int, name: bytes, mode: int, rdev: int, ctx: RequestContext
    ) -> EntryAttributes:
        return await self._make(
            parent_inode, name, ctx, lambda fd, new: os.mknod(new, mode, rdev, dir_fd=fd)
        )

    async def symlink(
        self, parent_inode: int, name: bytes, target: bytes, ctx: RequestContext
    ) -> EntryAttributes:
        return await self._make(
            parent_inode, name, ctx, lambda fd, new: os.symlink(target, new, dir_fd=fd)
        )

    async def link(
        self, inode: int, new_parent_inode: int, new_name: bytes, ctx: RequestContext
    ) -> EntryAttributes:
        with self._change():
            node, at = self._tree.get(inode), (self._tree.directory(new_parent_inode), new_name)
            await self._vfs.names.link(node, at, self._who(ctx))
            return self._claim(node)

    async def unlink(self, parent_inode: int, name: bytes, ctx: RequestContext) -> None:
        with self._change():
            await self._vfs.names.remove(
                (self._tree.directory(parent_inode), name), False, self._who(ctx)
            )

    async def rmdir(self, parent_inode: int, name: bytes, ctx: RequestContext) -> None:
        with self._change():
            await self._vfs.names.remove(
                (self._tree.directory(parent_inode), name), True, self._who(ctx)
            )

    async def rename(
        self,
        parent_inode_old: int,
        name_old: bytes,
        parent_inode_new: int,
        name_new: bytes,
        flags: int,
        ctx: RequestContext,
    ) -> None:
        with self._change():
            old = self._tree.directory(parent_inode_old), name_old
            new = self._tree.directory(parent_inode_new), name_new
            await self._vfs.names.rename(old, new, flags, self._who(ctx))

    async def getxattr(self, inode: int, name: bytes, ctx: RequestContext) -> bytes:
        with self._question(ctx.pid):
            return await self._vfs.attributes.get_xattr(self._tree.get(inode), name, self._who(ctx))

    async def listxattr(self, inode: int, ctx: RequestContext) -> Sequence[pyfuse3.XAttrNameT]:
        with self._question(ctx.pid):
            names = await self._vfs.attributes.list_xattrs(self._tree.get(inode), self._who(ctx))
            return names

    async def setxattr(self, inode: int, name: bytes, value: bytes, ctx: RequestContext) -> None:
        with self._change():
            await self._vfs.attributes.set_xattr(self._tree.get(inode), name, value, self._who(ctx))

    async def removexattr(self, inode: int, name: bytes, ctx: RequestContext) -> None:
        with self._change():
            await self._vfs.attributes.set_xattr(self._tree.get(inode), name, None, self._who(ctx))

    async def _make(
        self, parent: int, name: bytes, ctx: RequestContext, make: Callable[[int, bytes], None]
    ) -> EntryAttributes:
        with self._change():
            at = self._tree.directory(parent), name
            return self._claim(await self._vfs.names.make(at, ctx.umask, self._who(ctx), make))

    def _who(self, ctx: RequestContext) -> Who:
        return processes.identity(ctx.pid, ctx.uid, ctx.gid) if self._shared else None

    def _claim(self, node: Node) -> EntryAttributes:
        node.lookups += 1
        return self._describe(node)

    def _describe(self, node: Node) -> EntryAttributes:
        entry = EntryAttributes()
        (
            _,
            entry.st_size,
            entry.st_mtime_ns,
            entry.st_ctime_ns,
            _,
            entry.st_mode,
            entry.st_nlink,
            entry.st_uid,
            entry.st_gid,
            entry.st_rdev,
            entry.st_blocks,
            entry.st_atime_ns,
        ) = self._vfs.files.attrs(node)
        entry.st_ino, entry.st_blksize = node.id, _BLOCK_SIZE
        entry.entry_timeout, entry.attr_timeout = self._metadata.timeouts(node)
        return entry


def _info(opened: Opened) -> FileInfo:
    return FileInfo(fh=opened.fh, keep_cache=opened.keep_pages, direct_io=opened.direct)
