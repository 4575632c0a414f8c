"""pyfuse3's handlers. Each translates a request and hands it to the file system."""

import contextlib
import errno
import os
import stat
from collections.abc import AsyncIterator, Callable, Sequence

import pyfuse3
import trio
from pyfuse3 import EntryAttributes, FileHandleT, FileInfo, RequestContext

from cachefs import meters
from cachefs.errors import SourceChanged, os_error
from cachefs.file.handles import Handle
from cachefs.file.intents import Intent
from cachefs.file.node import Directory, Node
from cachefs.file.state import RETIRED
from cachefs.fs.nodes import Name, natural_number
from cachefs.fs.opening import Opened
from cachefs.fs.vfs import Vfs
from cachefs.fuse.guard import Guard
from cachefs.fuse.open_folders import OpenFolders
from cachefs.fuse.relink import Relinker
from cachefs.journal import Journal
from cachefs.model import Attrs, Caller
from cachefs.native.index import FH_BITS, Index
from cachefs.source.source import Change, Special
from cachefs.system import processes

_BLOCK_SIZE = 128 << 10  # as in serve.c
_FH = (1 << FH_BITS) - 1  # above this, the front has put the caller's pid
_DOTS = 2
_PREPARATIONS = 16  # of a name that keeps being deleted and made again
_UNKNOWN_NUMBER = 0xFFFFFFFF
# The kernel repeats a read-ahead that failed. The repeat must not wait the whole timeout again.
_REPEAT_SECONDS = 0.2

# Turns what a write request carries into its data, its flags, whether a mapping wrote it, and
# the request's id.
Payload = Callable[[bytes], tuple[memoryview, int, bool, int]]


def _bare_entry(attrs: Attrs) -> EntryAttributes:
    """It has no node, so the kernel looks the name up when it needs more. libc skips number 0."""
    entry = EntryAttributes()
    entry.generation, entry.st_mode = natural_number(attrs) or _UNKNOWN_NUMBER, attrs.mode
    return entry


class Operations(pyfuse3.Operations):
    supports_dot_lookup = False

    def __init__(
        self,
        vfs: Vfs,
        index: Index,
        guard: Guard,
        relinker: Relinker,
        payload: Payload,
        journal: Journal,
        shared: bool,
    ) -> None:
        super().__init__()
        self._vfs, self._tree, self._metadata = vfs, vfs.tree, vfs.metadata
        self._io, self._handles, self._index = vfs.file.io, vfs.file.handles, index
        self._change, self._question, self._payload = guard.change, guard.question, payload
        self._sent_back, self._relinker, self._shared = guard.sent_back, relinker, shared
        self.folders, self._intents = OpenFolders(journal), vfs.file.intents
        self._timed_out: dict[int, float] = {}

    async def lookup(self, parent_inode: int, name: bytes, ctx: RequestContext) -> EntryAttributes:
        if doomed := self._vfs.open_watch.take_doomed(name):
            entry = self._claim(doomed)
            entry.st_mode, entry.entry_timeout = stat.S_IFIFO, 0
            return entry
        with self._change(ctx.pid):
            folder, caller = self._tree.directory(parent_inode), self._caller(ctx)
            self._vfs.rescans.note_lookups(folder, caller.who)
            again = self._sent_back.get(ctx.pid) if caller.insists else None
            is_opening = again is not None and again.is_opening
            prepares = again is not None and (is_opening or not self._is_file(again.looked_up))
            is_busy = self._vfs.rescans.is_busy(folder)
            anew = self._metadata.may_be_in_the_way((folder, name), is_busy)
            node = None if is_opening or anew else self._metadata.fresh(folder, name, caller.who)
            node = None if prepares and node and self._is_file(node.id) else node
        if node is None:
            with self._question(ctx.pid):
                node = await self._look_up((folder, name), caller, anew, prepares, is_opening)
        if again:
            self._sent_back.note_lookup(ctx.pid, node.id if node else 0)
        if node is None:
            missing = EntryAttributes()
            missing.entry_timeout = self._vfs.absences.lend((folder, name))
            return missing
        if caller.who and (node.parent, node.name) == (folder, name):
            asked = self._metadata.shown_at((folder, name), caller.who)
            self._vfs.passes.note_lookup(ctx.pid, caller.who, node, asked)
        if caller.who and isinstance(node, Directory):
            self._relinker.allowed(node, caller.who)
        elif caller.who and stat.S_IFMT(node.attrs.mode) in (stat.S_IFIFO, stat.S_IFSOCK):
            with self._question(ctx.pid), self._tree.holding(node):
                await self._vfs.rights.check_endpoint(node, ctx.pid, caller)
                return self._claim(node)
        return self._claim(node)

    async def forget(self, inode_list: Sequence[tuple[int, int]]) -> None:
        for number, count in inode_list:
            if (node := self._tree.known(number)) and node is not self._tree.root:
                self._metadata.forget(node, count)

    async def getattr(self, inode: int, ctx: RequestContext) -> EntryAttributes:
        with self._question(ctx.pid):
            node = self._tree.get(inode)
            with self._vfs.file.attr_replies.answering(node):
                self._vfs.file.lifecycle.revive(node)
                await self._metadata.revalidate(node, (caller := self._caller(ctx)).who)
                await self._vfs.open_watch.before_attrs(node)
            entry = self._describe(node)
            if self._vfs.links.may_rewrite(entry.st_mode):
                entry.st_size = await self._vfs.links.size(node, caller)
            return entry

    async def setattr(
        self,
        inode: int,
        attr: EntryAttributes,
        fields: pyfuse3.SetattrFields,
        fh: int | None,
        ctx: RequestContext,
    ) -> EntryAttributes:
        with self._change(ctx.pid):
            node = self._tree.get(inode)
            caller = self._caller_at(node, ctx)
            if fields.update_size:
                handle = self._handles.get(fh)
                await self._vfs.attributes.truncate(node, attr.st_size, handle, caller)
            change = Change(
                attr.st_mode if fields.update_mode else None,
                attr.st_uid if fields.update_uid else None,
                attr.st_gid if fields.update_gid else None,
                attr.st_atime_ns if fields.update_atime else None,
                # A truncation sets the mtime by itself.
                attr.st_mtime_ns if fields.update_mtime and not fields.update_size else None,
            )
            if change != Change():
                await self._vfs.attributes.change(node, change, caller)
            return self._describe(node)

    async def access(self, inode: int, mode: int, ctx: RequestContext) -> bool:
        with self._question(ctx.pid):
            await self._vfs.rights.check_access(self._tree.get(inode), mode, self._caller(ctx))
            return True

    async def readlink(self, inode: int, ctx: RequestContext) -> pyfuse3.FileNameT:
        with self._question(ctx.pid):
            target = await self._vfs.links.read(self._tree.get(inode), self._caller(ctx))
            return target

    async def statfs(self, ctx: RequestContext) -> pyfuse3.StatvfsData:
        found, data = await self._vfs.attributes.statvfs(), pyfuse3.StatvfsData()
        for field in ("bsize", "frsize", "blocks", "bfree", "bavail", "files", "ffree", "namemax"):
            setattr(data, f"f_{field}", getattr(found, f"f_{field}") % 2**64)
        return data

    async def open(self, inode: int, flags: int, ctx: RequestContext) -> FileInfo:
        with self._question(ctx.pid, is_open=True):
            node = self._tree.get(inode)
            try:
                opened = await self._vfs.opener.open(node, flags, self._caller_at(node, ctx))
            except SourceChanged:
                self._index.relay_lookups(ctx.pid)  # the second try must open the file ahead
                raise
            return self._info(opened, ctx)

    async def create(
        self, parent_inode: int, name: bytes, mode: int, flags: int, ctx: RequestContext
    ) -> tuple[FileInfo, EntryAttributes]:
        async with self._once(parent_inode, ctx) as intent:
            at, caller = (self._tree.directory(parent_inode), name), self._caller(ctx)
            how = flags, mode, ctx.umask, caller
            if flags & os.O_TMPFILE == os.O_TMPFILE:  # it leaves no trace, so it can be repeated
                node, opened = await self._vfs.names.create_nameless(at[0], *how)
            else:
                node, opened = await self._vfs.repeats.create(intent, at, *how)
            return self._info(opened, ctx), self._claim(node)

    async def read(self, fh: int, off: int, size: int) -> bytes:
        if self._timed_out and trio.current_time() < self._timed_out.get(fh, 0):
            raise pyfuse3.FUSEError(errno.ETIMEDOUT)
        try:
            with self._question(fh >> FH_BITS):
                return await self._io.read(self._node_of(fh), off, size)
        except pyfuse3.FUSEError as error:
            if error.errno == errno.ETIMEDOUT:
                now = trio.current_time()
                self._timed_out = {key: end for key, end in self._timed_out.items() if end > now}
                self._timed_out[fh] = now + _REPEAT_SECONDS
            elif error.errno == errno.ESTALE:
                meters.errors.note(errno.ESTALE)
            raise

    async def write(self, fh: int, off: int, buf: bytes) -> int:
        with self._change():
            data, flags, from_mapping, request = self._payload(buf)
            handle = self._handle(fh)
            if not from_mapping:
                await self._vfs.lmdb.before_write(handle)
            if flags & os.O_APPEND and not from_mapping:
                async with self._intents.of(request) as intent:
                    return await self._io.append(handle, off, data, flags, intent)
            return await self._io.write(handle, off, data, flags, from_mapping)

    async def flush(self, fh: int) -> None:
        with self._change():
            await self._vfs.flush(self._handle(fh))

    async def fsync(self, fh: int, datasync: bool) -> None:
        with self._change():
            if handle := self._handles.get(fh):
                await self._vfs.lmdb.before_write(handle)
            await self._io.sync(self._node_of(fh), handle, datasync)

    async def release(self, fh: int) -> None:
        with self._change():
            handle = self._handle(fh)
            try:
                await self._vfs.lmdb.before_close(handle)
            finally:
                self._io.release(handle)

    async def opendir(self, inode: int, ctx: RequestContext) -> FileHandleT:
        with self._question(ctx.pid):
            listing = await self._vfs.listings.open(self._tree.directory(inode), self._caller(ctx))
            self._sent_back.end(ctx.pid)
            return self.folders.add(listing)

    async def readdir(self, fh: int, start_id: int, token: pyfuse3.ReaddirToken) -> None:
        with self._question(fh >> FH_BITS):
            listing, given = self.folders[fh & _FH], 0
            if start_id == 0:
                self.folders.rewind(fh & _FH)
            entries = await self._vfs.listings.entries(
                listing, max(0, start_id - _DOTS), rewound=start_id == 0
            )
            dots = (b".", listing.folder), (b"..", listing.folder.parent or listing.folder)
            for offset in range(start_id, _DOTS):
                name, folder = dots[offset]
                pyfuse3.readdir_reply(token, name, self._entry(folder), offset + 1)
            for offset, name, node in entries:
                entry = self._entry(node) if isinstance(node, Node) else _bare_entry(node)
                if not pyfuse3.readdir_reply(token, name, entry, offset + _DOTS):
                    break
                given = offset
                if isinstance(node, Node):
                    self._metadata.lend(node, entry.entry_timeout)
            self.folders.note_given(fh & _FH, given)

    async def releasedir(self, fh: int) -> None:
        self.folders.remove(fh)

    async def fsyncdir(self, fh: int, datasync: bool) -> None:
        with self._change():
            listing = self.folders[fh]
            await self._vfs.names.sync_folder(listing.folder, Caller(listing.who))

    async def mkdir(
        self, parent_inode: int, name: bytes, mode: int, ctx: RequestContext
    ) -> EntryAttributes:
        what = Special(stat.S_IFDIR | stat.S_IMODE(mode), ctx.umask)
        return await self._make(parent_inode, name, ctx, what)

    async def mknod(
        self, parent_inode: int, name: bytes, mode: int, rdev: int, ctx: RequestContext
    ) -> EntryAttributes:
        return await self._make(parent_inode, name, ctx, Special(mode, ctx.umask, rdev))

    async def symlink(
        self, parent_inode: int, name: bytes, target: bytes, ctx: RequestContext
    ) -> EntryAttributes:
        what = Special(stat.S_IFLNK, ctx.umask, target=self._vfs.links.to_store(target))
        return await self._make(parent_inode, name, ctx, what)

    async def link(
        self, inode: int, new_parent_inode: int, new_name: bytes, ctx: RequestContext
    ) -> EntryAttributes:
        async with self._once(new_parent_inode, ctx) as intent:
            node, at = self._tree.get(inode), (self._tree.directory(new_parent_inode), new_name)
            return self._claim(await self._vfs.repeats.link(intent, node, at, self._caller(ctx)))

    async def unlink(self, parent_inode: int, name: bytes, ctx: RequestContext) -> None:
        await self._remove(parent_inode, name, ctx, is_folder=False)

    async def rmdir(self, parent_inode: int, name: bytes, ctx: RequestContext) -> None:
        await self._remove(parent_inode, name, ctx, is_folder=True)

    async def rename(
        self,
        parent_inode_old: int,
        name_old: bytes,
        parent_inode_new: int,
        name_new: bytes,
        flags: int,
        ctx: RequestContext,
    ) -> None:
        async with self._once(parent_inode_old, ctx) as intent:
            old = self._tree.directory(parent_inode_old), name_old
            new = self._tree.directory(parent_inode_new), name_new
            await self._vfs.repeats.rename(intent, old, new, flags, self._caller(ctx))

    async def getxattr(self, inode: int, name: bytes, ctx: RequestContext) -> bytes:
        with self._question(ctx.pid):
            return await self._vfs.attributes.get_xattr(
                self._tree.get(inode), name, self._caller(ctx)
            )

    async def listxattr(self, inode: int, ctx: RequestContext) -> Sequence[pyfuse3.XAttrNameT]:
        with self._question(ctx.pid):
            names = await self._vfs.attributes.list_xattrs(self._tree.get(inode), self._caller(ctx))
            return names

    async def setxattr(self, inode: int, name: bytes, value: bytes, ctx: RequestContext) -> None:
        async with self._once(inode, ctx) as intent:
            intent.begin()
            await self._vfs.attributes.set_xattr(
                self._tree.get(inode), name, value, self._caller(ctx)
            )

    async def removexattr(self, inode: int, name: bytes, ctx: RequestContext) -> None:
        async with self._once(inode, ctx) as intent:
            node = self._tree.get(inode)
            await self._vfs.repeats.remove_xattr(intent, node, name, self._caller(ctx))

    async def _look_up(
        self, at: Name, caller: Caller, anew: bool, prepares: bool, is_opening: bool
    ) -> Node | None:
        folder, name = at
        try:
            node = await self._metadata.lookup_for_kernel(at, caller, anew)
        except PermissionError:
            if caller.who and isinstance(known := folder.children.get(name), Directory):
                self._relinker.refused(known, caller.who)
            raise
        for _ in range(_PREPARATIONS if prepares else 0):
            if not (node and self._is_file(node.id)):
                break
            with self._tree.holding(folder):
                ready = await self._vfs.second_tries.prepare((folder, name), caller.who, is_opening)
                if ready:
                    return ready
                node = await self._metadata.lookup(folder, name, caller)
        return node

    def _is_file(self, number: int) -> bool:
        return (node := self._tree.nodes.get(number)) is not None and stat.S_ISREG(node.attrs.mode)

    async def _make(
        self, parent: int, name: bytes, ctx: RequestContext, what: Special
    ) -> EntryAttributes:
        async with self._once(parent, ctx) as intent:
            at = self._tree.directory(parent), name
            return self._claim(await self._vfs.repeats.make(intent, at, what, self._caller(ctx)))

    async def _remove(self, parent: int, name: bytes, ctx: RequestContext, is_folder: bool) -> None:
        async with self._once(parent, ctx) as intent:
            at = self._tree.directory(parent), name
            await self._vfs.repeats.remove(intent, at, is_folder, self._caller(ctx))

    @contextlib.asynccontextmanager
    async def _once(self, node: int, ctx: RequestContext) -> AsyncIterator[Intent]:
        with self._change(ctx.pid):
            async with self._intents.of(self._intents.request_of(node, ctx.pid)) as intent:
                yield intent

    def _caller(self, ctx: RequestContext) -> Caller:
        who = processes.identity(ctx.pid, ctx.uid, ctx.gid) if self._shared else None
        return Caller(who, insists=self._sent_back.get(ctx.pid) is not None)

    def _caller_at(self, node: Node, ctx: RequestContext) -> Caller:
        """An earlier call's ESTALE must not let this one write through a name that is gone."""
        caller, again = self._caller(ctx), self._sent_back.get(ctx.pid)
        if again and not again.is_opening and again.looked_up != node.id:
            is_old = node.state in RETIRED or self._vfs.places.has_lost_a_name(node)
            return caller._replace(insists=not is_old)
        return caller

    def _handle(self, fh: int) -> Handle:
        if handle := self._handles.get(fh):
            return handle
        raise os_error(errno.EBADF)

    def _node_of(self, fh: int) -> Node:
        handle = self._handles.get(fh)
        return self._tree.get(handle.node if handle else self._index.node_of(fh))

    def _info(self, opened: Opened, ctx: RequestContext) -> FileInfo:
        self._sent_back.end(ctx.pid)
        # Pages are never dropped by the reply, which could overtake a write: see file/pages.py.
        return FileInfo(fh=opened.fh, keep_cache=True, direct_io=opened.direct)

    def _claim(self, node: Node) -> EntryAttributes:
        entry = self._entry(node)
        self._metadata.lend(node, entry.entry_timeout)
        return entry

    def _entry(self, node: Node) -> EntryAttributes:
        """pyfuse3 takes `st_ino` for the node's id. The front moves the generation there."""
        entry = self._describe(node)
        entry.generation, entry.st_ino = entry.st_ino, node.id
        return entry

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
            _,
        ) = self._metadata.attrs(node)
        entry.st_ino, entry.st_blksize = self._tree.shown_number(node), _BLOCK_SIZE
        entry.entry_timeout, entry.attr_timeout = self._metadata.timeouts(node)
        if self._vfs.open_watch.is_lost(node):
            entry.attr_timeout = 0
        if self._vfs.links.may_rewrite(entry.st_mode):
            entry.attr_timeout = 0  # only getattr finds its size, which a move can change
        return entry
