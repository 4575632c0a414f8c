"""Changing attributes, and extended attributes."""

import errno
import functools
import os
import stat
from collections.abc import Awaitable, Callable, Hashable
from typing import TypeVar

from cachefs.access.access import Access
from cachefs.errors import SourceChanged, os_error, tolerate
from cachefs.file.files import Files
from cachefs.file.handles import Handle
from cachefs.file.status_changes import changing_status
from cachefs.inodes.inodes import Inodes
from cachefs.inodes.node import Directory, Node
from cachefs.inodes.states import RETIRED, State
from cachefs.model import Caller
from cachefs.source.mutations import Change, Stamps
from cachefs.source.source import Source
from cachefs.source.targets import Target
from cachefs.system.modes import mode_allows
from cachefs.vfs.estale_retry import EstaleRetry

T = TypeVar("T")

CAPABILITY = b"security.capability"


class Attributes:
    """Takes each of those calls to the source, and outdates what it changes."""

    def __init__(
        self, inodes: Inodes, files: Files, access: Access, retry: EstaleRetry, source: Source
    ) -> None:
        self._inodes, self._kernel, self._files = inodes, inodes.kernel, files
        self._access, self._retry, self._source = access, retry, source

    async def truncate(self, node: Node, size: int, handle: Handle | None, caller: Caller) -> None:
        if handle:
            return await handle.truncate(size)
        self._retry.check(node, True, caller)
        with self._files.holding(node) as file:
            if caller.who:
                await self._access.permissions.check_open(file.node, os.O_WRONLY, caller)
            handle = self._files.handles.begin(file, os.O_WRONLY, caller.who)
            try:
                if not file.memory.is_used:
                    await handle.writer(insist=caller.insists)
                if file.state in RETIRED:
                    raise SourceChanged
                await handle.truncate(size)
            finally:
                self._files.handles.abandon(handle)

    async def change(self, node: Node, change: Change, caller: Caller) -> None:
        moves_rights = change[:3] != (None, None, None)
        call = functools.partial(self._source.set_attrs, caller.who, change=change)
        await self._modify(node, caller, call, moves_rights)

    async def set_xattr(self, node: Node, name: bytes, value: bytes | None, caller: Caller) -> None:
        """A value of None removes the attribute."""
        # The kernel removes capabilities before any user's write. If that user may not, the source
        # does so itself at the write. The kernel has refused a program's own call already.
        is_for_a_write = (name, value) == (CAPABILITY, None)
        with tolerate({errno.EPERM, errno.EACCES, errno.ENODATA} if is_for_a_write else ()):
            call = functools.partial(self._source.set_xattr, caller.who, name=name, value=value)
            await self._modify(node, caller, call, True)
        self._kernel.expire_attrs(node.id)  # an ACL changes the mode

    async def get_xattr(self, node: Node, name: bytes, caller: Caller) -> bytes:
        if node.state is State.VIRTUAL:
            raise os_error(errno.ENODATA)
        return await self._ask(
            node, caller, ("xattr", name), lambda at: self._source.get_xattr(caller.who, at, name)
        )

    async def list_xattrs(self, node: Node, caller: Caller) -> list[bytes]:
        if node.state is State.VIRTUAL:
            return []
        return await self._ask(
            node, caller, "xattrs", lambda at: self._source.list_xattrs(caller.who, at)
        )

    async def _ask(
        self, node: Node, caller: Caller, what: Hashable, call: Callable[[Target], Awaitable[T]]
    ) -> T:
        version = None if isinstance(node, Directory) else node.attrs.version
        key = what, self._inodes.table.path(node), node.id, version
        lasts = self._inodes.expiry.is_immutable(node)
        return await self._access.cache.get(
            caller.who, key, lambda: self._files.reach(node, call, True), lasts
        )

    async def _modify(
        self,
        node: Node,
        caller: Caller,
        call: Callable[[Target, bool], Awaitable[Stamps]],
        moves_rights: bool,
    ) -> None:
        """fchmod arrives as chmod does and gets no second try, so this insists if it may be one."""
        hides_opens = stat.S_IFMT(node.attrs.mode) in (stat.S_IFDIR, stat.S_IFIFO)
        may_be_open = hides_opens or self._files.table.has_handles(node)
        insists = caller.insists or may_be_open
        if node.state is State.VIRTUAL:
            return
        async with changing_status(self._files, node) as change:
            if moves_rights:
                await change.prepare_for_loss()
            sync = change.decide_on_a_check()

            def checked(at: Target) -> Awaitable[Stamps]:
                self._inodes.paths.check_way_to(change.node.parent, insists)
                return call(at, sync)

            await change.restamp(await self._files.reach(change.node, checked, insists))
            if change.node is not node:  # the reply tells the kernel of the alias alone
                self._kernel.expire_attrs(change.node.id)
        if moves_rights:
            self._inodes.expiry.void_rights()
            if isinstance(node, Directory) and not mode_allows(node.attrs, os.X_OK):
                self._inodes.invalidator.expire_under(node)
