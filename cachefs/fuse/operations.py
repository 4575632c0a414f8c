"""pyfuse3's handlers. Each translates a request and hands it to the file system."""

import contextlib
import errno
import os
import stat
from collections.abc import AsyncIterator, Iterator, Sequence

import pyfuse3
import trio
from pyfuse3 import EntryAttributes, FileHandleT, FileInfo, RequestContext

from cachefs import meters
from cachefs.config import Config
from cachefs.errors import os_error
from cachefs.file.handles import Handle
from cachefs.fuse.entries import Entries, bare_entry
from cachefs.fuse.guard import Guard
from cachefs.fuse.lookup import KernelLookups
from cachefs.fuse.sent_back import Call, Request
from cachefs.inodes.node import Node
from cachefs.inodes.states import RETIRED
from cachefs.model import Caller, Spawn, may_write
from cachefs.native.fast_path import FastPath
from cachefs.native.index import FH_BITS
from cachefs.recovery import appends
from cachefs.recovery.intents import Intent
from cachefs.recovery.recovery import Recovery
from cachefs.source.mutations import Change, Special
from cachefs.vfs.attributes import CAPABILITY
from cachefs.vfs.opening import Opened
from cachefs.vfs.vfs import Vfs

_FH = (1 << FH_BITS) - 1  # above this, the fast path has put the caller's pid
_DOTS = 2
# The kernel repeats a read-ahead that failed. The repeat must not wait the whole timeout again.
_REPEAT_SECONDS = 0.2


class Operations(pyfuse3.Operations):
    """Owns nothing but the translation: who is calling, about which node, and the reply's form."""

    supports_dot_lookup = False

    def __init__(
        self,
        config: Config,
        vfs: Vfs,
        recovery: Recovery,
        guard: Guard,
        fast_path: FastPath,
        spawn: Spawn,
    ) -> None:
        super().__init__()
        self._vfs, self._table, self._namespace = vfs, vfs.inodes.table, vfs.namespace
        self._io, self._handles, self._index = vfs.io, vfs.files.handles, vfs.cache.index
        self._change, self._question = guard.change, guard.question
        self._sent_back, self._payload = guard.sent_back, fast_path.take_payload
        self._folders, self._intents = recovery.folders, recovery.intents
        self._guard, self._replay, self._entries = guard, recovery.replay, Entries(vfs)
        self._lookups = KernelLookups(config, vfs, guard, self._entries, spawn)
        self._timed_out: dict[int, float] = {}

    async def lookup(self, parent_inode: int, name: bytes, ctx: RequestContext) -> EntryAttributes:
        return await self._lookups.answer(parent_inode, name, ctx)

    async def forget(self, inode_list: Sequence[tuple[int, int]]) -> None:
        for number, count in inode_list:
            if (node := self._table.known(number)) and node is not self._table.root:
                self._namespace.dentries.forget(node, count)

    async def getattr(self, inode: int, ctx: RequestContext) -> EntryAttributes:
        with self._asking(ctx, Call.QUERY, inode) as caller:
            node = self._table.get(inode)
            with self._vfs.files.attr_replies.answering(node):
                self._vfs.files.lifecycle.revive(node)
                await self._namespace.refresher.revalidate(node, caller.who)
                await self._vfs.open_watch.before_attrs(node)
                await self._vfs.files.until_size_shows(node)
            entry = self._entries.describe(node)
            if self._namespace.links.may_rewrite(entry.st_mode):
                entry.st_size = await self._namespace.links.size(node, caller)
            return entry

    async def setattr(
        self,
        inode: int,
        attr: EntryAttributes,
        fields: pyfuse3.SetattrFields,
        fh: int | None,
        ctx: RequestContext,
    ) -> EntryAttributes:
        with self._changing(ctx, Request(Call.CHANGE_ATTRS, (inode,))) as caller:
            node = self._table.get(inode)
            caller = self._caller_at(node, ctx, caller)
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
            if not fields.update_size:
                await self._vfs.files.until_size_shows(node)
            return self._entries.describe(node)

    async def access(self, inode: int, mode: int, ctx: RequestContext) -> bool:
        with self._asking(ctx, Call.QUERY, inode) as caller:
            if mode == os.X_OK and self._folders.is_open(inode):  # fchdir gets no second try
                caller = caller._replace(insists=True)
            await self._vfs.access.permissions.check_access(self._table.get(inode), mode, caller)
            return True

    async def readlink(self, inode: int, ctx: RequestContext) -> pyfuse3.FileNameT:
        with self._asking(ctx, Call.READLINK, inode) as caller:
            return await self._namespace.links.read(self._table.get(inode), caller)

    async def statfs(self, ctx: RequestContext) -> pyfuse3.StatvfsData:
        found, data = await self._vfs.statfs.get(), pyfuse3.StatvfsData()
        for field in ("bsize", "frsize", "blocks", "bfree", "bavail", "files", "ffree", "namemax"):
            setattr(data, f"f_{field}", getattr(found, f"f_{field}") % 2**64)
        return data

    async def open(self, inode: int, flags: int, ctx: RequestContext) -> FileInfo:
        call = Call.OPEN_TO_WRITE if may_write(flags) or flags & os.O_TRUNC else Call.OPEN_TO_READ
        with self._asking(ctx, call, inode) as caller:
            caller = self._caller_at(node := self._table.get(inode), ctx, caller)
            return self._info(await self._vfs.opener.open(node, flags, caller), ctx)

    async def create(
        self, parent_inode: int, name: bytes, mode: int, flags: int, ctx: RequestContext
    ) -> tuple[FileInfo, EntryAttributes]:
        request = Request(Call.CREATE, (parent_inode,), (name,))
        async with self._once(ctx, request) as (intent, caller):
            at = self._table.directory(parent_inode), name
            how = flags, mode, ctx.umask, caller
            if flags & os.O_TMPFILE == os.O_TMPFILE:  # it leaves no trace, so it can be repeated
                node, opened = await self._vfs.creator.create_new(at, *how)
            else:
                node, opened = await self._replay.create(intent, at, *how)
            entry = await self._entries.claim_file(node)
            self._vfs.bulk.delegate(opened.fh, shown_ino=entry.generation)
            return self._info(opened, ctx), entry

    async def read(self, fh: int, off: int, size: int) -> bytes:
        if self._timed_out and trio.current_time() < self._timed_out.get(fh, 0):
            raise pyfuse3.FUSEError(errno.ETIMEDOUT)
        try:
            with self._question(fh >> FH_BITS):
                if (handle := self._handles.get(fh)) and handle.is_direct:
                    await self._vfs.open_watch.before_direct_read(handle, off, size)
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
            if flags & os.O_APPEND and not from_mapping:
                async with self._intents.of(request) as intent:
                    return await appends.append(self._io, intent, handle, off, data, flags)
            return await self._io.write(handle, off, data, flags, from_mapping)

    async def flush(self, fh: int) -> None:
        with self._change():
            await self._io.flush(self._handle(fh))

    async def fsync(self, fh: int, datasync: bool) -> None:
        with self._change():
            await self._io.sync(self._node_of(fh), self._handles.get(fh), datasync)

    async def release(self, fh: int) -> None:
        with self._change():
            await self._io.release(self._handle(fh))

    async def opendir(self, inode: int, ctx: RequestContext) -> FileHandleT:
        with self._asking(ctx, Call.QUERY, inode) as caller:
            listing = await self._namespace.listings.open(self._table.directory(inode), caller)
            self._sent_back.end(ctx.pid)
            return self._folders.add(listing)

    async def readdir(self, fh: int, start_id: int, token: pyfuse3.ReaddirToken) -> None:
        with self._question(fh >> FH_BITS):
            listing, given = self._folders[fh & _FH], 0
            if start_id == 0:
                self._folders.rewind(fh & _FH)
            entries = await self._namespace.listings.entries(
                listing, max(0, start_id - _DOTS), rewound=start_id == 0
            )
            dots = (b".", listing.folder), (b"..", listing.folder.parent or listing.folder)
            for offset in range(start_id, _DOTS):
                name, folder = dots[offset]
                pyfuse3.readdir_reply(token, name, self._entries.entry(folder), offset + 1)
            for offset, name, node in entries:
                if isinstance(node, Node) and self._vfs.files.hides_size(node):
                    node = node.attrs  # a bare entry has no size
                entry = self._entries.entry(node) if isinstance(node, Node) else bare_entry(node)
                if not pyfuse3.readdir_reply(token, name, entry, offset + _DOTS):
                    break
                given = offset
                if isinstance(node, Node):
                    self._table.lend(node, entry.entry_timeout)
            self._folders.note_given(fh & _FH, given)

    async def releasedir(self, fh: int) -> None:
        self._folders.remove(fh)

    async def fsyncdir(self, fh: int, datasync: bool) -> None:
        with self._change():
            listing = self._folders[fh]
            await self._namespace.mutations.sync_folder(listing.folder, Caller(listing.who))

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
        what = Special(stat.S_IFLNK, ctx.umask, target=self._namespace.links.to_store(target))
        return await self._make(parent_inode, name, ctx, what)

    async def link(
        self, inode: int, new_parent_inode: int, new_name: bytes, ctx: RequestContext
    ) -> EntryAttributes:
        request = Request(Call.CHANGE_NAME, (new_parent_inode, inode), (new_name,))
        async with self._once(ctx, request) as (intent, caller):
            node, at = self._table.get(inode), (self._table.directory(new_parent_inode), new_name)
            return await self._entries.claim_file(await self._replay.link(intent, node, at, caller))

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
        folders = parent_inode_old, parent_inode_new
        request = Request(Call.CHANGE_NAME, folders, (name_old, name_new))
        async with self._once(ctx, request) as (intent, caller):
            old = self._table.directory(parent_inode_old), name_old
            new = self._table.directory(parent_inode_new), name_new
            await self._replay.rename(intent, old, new, flags, caller)

    async def getxattr(self, inode: int, name: bytes, ctx: RequestContext) -> bytes:
        with self._asking(ctx, Call.QUERY, inode) as caller:
            return await self._vfs.attributes.get_xattr(self._table.get(inode), name, caller)

    async def listxattr(self, inode: int, ctx: RequestContext) -> Sequence[pyfuse3.XAttrNameT]:
        with self._asking(ctx, Call.QUERY, inode) as caller:
            return await self._vfs.attributes.list_xattrs(self._table.get(inode), caller)

    async def setxattr(self, inode: int, name: bytes, value: bytes, ctx: RequestContext) -> None:
        request = Request(Call.CHANGE_ATTRS, (inode,))
        async with self._once(ctx, request) as (intent, caller):
            intent.begin()
            await self._vfs.attributes.set_xattr(self._table.get(inode), name, value, caller)

    async def removexattr(self, inode: int, name: bytes, ctx: RequestContext) -> None:
        request = Request(Call.CHANGE_ATTRS, (inode,))
        # The kernel also removes capabilities by itself, ahead of a chown or a truncation.
        async with self._once(ctx, request, ends_call=name != CAPABILITY) as (intent, caller):
            await self._replay.remove_xattr(intent, self._table.get(inode), name, caller)

    async def _make(
        self, parent: int, name: bytes, ctx: RequestContext, what: Special
    ) -> EntryAttributes:
        request = Request(Call.CHANGE_NAME, (parent,), (name,))
        async with self._once(ctx, request) as (intent, caller):
            at = self._table.directory(parent), name
            return self._entries.claim(await self._replay.make(intent, at, what, caller))

    async def _remove(self, parent: int, name: bytes, ctx: RequestContext, is_folder: bool) -> None:
        request = Request(Call.CHANGE_NAME, (parent,), (name,))
        async with self._once(ctx, request) as (intent, caller):
            at = self._table.directory(parent), name
            await self._replay.remove(intent, at, is_folder, caller)

    @contextlib.contextmanager
    def _asking(self, ctx: RequestContext, call: Call, node: int) -> Iterator[Caller]:
        request = Request(call, (node,))
        with self._sent_back.trying(ctx.pid, request) as insists, self._question(ctx.pid):
            yield self._caller_of(request, ctx, insists)

    @contextlib.contextmanager
    def _changing(
        self, ctx: RequestContext, request: Request, ends_call: bool = True
    ) -> Iterator[Caller]:
        with self._sent_back.trying(ctx.pid, request) as insists, self._change():
            yield self._caller_of(request, ctx, insists)
            if ends_call:
                self._sent_back.note_over(ctx.pid)

    @contextlib.asynccontextmanager
    async def _once(
        self, ctx: RequestContext, request: Request, ends_call: bool = True
    ) -> AsyncIterator[tuple[Intent, Caller]]:
        """The first of the request's nodes is the one that the kernel has addressed."""
        with self._changing(ctx, request, ends_call) as caller:
            if caller.insists and len(request.nodes) > 1:
                for folder in self._sent_back.off_the_walk(ctx.pid, request):
                    await self._namespace.mutations.check_unmoved(folder, caller.who)
            ticket = self._intents.request_of(request.nodes[0], ctx.pid)
            async with self._intents.of(ticket) as intent:
                yield intent, caller

    def _caller_of(self, request: Request, ctx: RequestContext, insists: bool) -> Caller:
        """Raises ESTALE if the request may have reached its file by a name that is gone."""
        caller = self._guard.caller(ctx, insists)
        if node := self._table.nodes.get(request.nodes[-1]):  # those before it are folders
            may_be_by_handle = request.call in (Call.QUERY, Call.CHANGE_ATTRS)
            self._vfs.retry.check_spelling(node, caller, may_be_by_handle)
        return caller

    def _caller_at(self, node: Node, ctx: RequestContext, caller: Caller) -> Caller:
        """An earlier call's ESTALE must not let this one write through a name that is gone."""
        again = self._sent_back.get(ctx.pid)
        if caller.insists and again and not again.is_opening and again.looked_up != node.id:
            is_old = node.state in RETIRED or self._vfs.inodes.paths.has_lost_a_name(node)
            return caller._replace(insists=not is_old)
        return caller

    def _handle(self, fh: int) -> Handle:
        if handle := self._handles.get(fh):
            return handle
        raise os_error(errno.EBADF)

    def _node_of(self, fh: int) -> Node:
        handle = self._handles.get(fh)
        return handle.file.node if handle else self._table.get(self._index.node_of(fh))

    def _info(self, opened: Opened, ctx: RequestContext) -> FileInfo:
        self._sent_back.end(ctx.pid)  # an open that succeeds is its call's last request
        # Pages are never dropped by the reply, which could overtake a write: see file/pages.py.
        return FileInfo(fh=opened.fh, keep_cache=True, direct_io=opened.direct)
