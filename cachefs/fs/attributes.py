"""Changing attributes, extended attributes, and the questions that only the source can answer."""

import errno
import os
from collections.abc import Awaitable, Callable, Hashable
from typing import TypeVar

import trio

from cachefs.errors import SOURCE_FAULTS, SourceChanged, os_error, tolerate
from cachefs.file.access import Access
from cachefs.file.handles import Handle
from cachefs.file.io import Io
from cachefs.file.modes import mode_allows
from cachefs.file.node import Directory, Kernel, Node
from cachefs.file.open_file import OpenFiles
from cachefs.file.state import IN_MEMORY, RETIRED, State
from cachefs.fs.answers import Answers
from cachefs.fs.lifetimes import Lifetimes
from cachefs.fs.own_changes import OwnChanges
from cachefs.fs.places import Places
from cachefs.fs.rights import Rights
from cachefs.fs.second_tries import SecondTries
from cachefs.model import NEVER, Caller, Spawn
from cachefs.source.source import Change, Source, Stamps, Target

T = TypeVar("T")

_CAPABILITY = b"security.capability"
_STATFS_SECONDS = 1.0
# Some libraries call statfs at each open, so it waits no longer than this for the source.
_STATFS_PATIENCE_SECONDS = 0.05


class Attributes:
    def __init__(
        self,
        places: Places,
        own_changes: OwnChanges,
        answers: Answers,
        lifetimes: Lifetimes,
        rights: Rights,
        second_tries: SecondTries,
        files: OpenFiles,
        access: Access,
        io: Io,
        source: Source,
        kernel: Kernel,
        spawn: Spawn,
    ) -> None:
        self._places, self._own_changes, self._answers = places, own_changes, answers
        self._rights, self._second_tries, self._files = rights, second_tries, files
        self._access, self._io, self._source = access, io, source
        self._lifetimes, self._kernel, self._spawn = lifetimes, kernel, spawn
        self._statvfs = source.first_statvfs
        self._statvfs_at = NEVER
        self._statvfs_arrived = trio.Event()

    async def truncate(self, node: Node, size: int, handle: Handle | None, caller: Caller) -> None:
        if handle:
            return await self._io.truncate(handle, size)
        self._second_tries.check(node, True, caller)
        with self._files.holding(node) as file:
            if caller.who:
                await self._rights.check_open(file.node, os.O_WRONLY, caller)
            handle = self._io.begin(file, os.O_WRONLY, caller.who)
            try:
                if file.state not in IN_MEMORY:
                    await self._io.writer(handle, insist=caller.insists)
                if file.state in RETIRED:
                    raise SourceChanged
                await self._io.truncate(handle, size)
            finally:
                self._io.abandon(handle)

    async def change(self, node: Node, change: Change, caller: Caller) -> None:
        moves_rights = change[:3] != (None, None, None)
        await self._modify(
            node, lambda at: self._source.set_attrs(caller.who, at, change), moves_rights
        )

    async def set_xattr(self, node: Node, name: bytes, value: bytes | None, caller: Caller) -> None:
        """A value of None removes the attribute."""
        # The kernel removes capabilities before any user's write. If that user may not, the source
        # does so itself at the write. The kernel has refused a program's own call already.
        is_for_a_write = (name, value) == (_CAPABILITY, None)
        with tolerate({errno.EPERM, errno.EACCES, errno.ENODATA} if is_for_a_write else ()):
            await self._modify(
                node, lambda at: self._source.set_xattr(caller.who, at, name, value), True
            )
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

    async def statvfs(self) -> os.statvfs_result:
        if trio.current_time() - self._statvfs_at > _STATFS_SECONDS:
            was_long_ago = trio.current_time() - self._statvfs_at > 10 * _STATFS_SECONDS
            self._statvfs_at, self._statvfs_arrived = float("inf"), trio.Event()
            self._spawn(self._refresh_statvfs)
            if was_long_ago:
                with trio.move_on_after(_STATFS_PATIENCE_SECONDS):
                    await self._statvfs_arrived.wait()
        return self._statvfs

    async def _refresh_statvfs(self) -> None:
        with tolerate(SOURCE_FAULTS):
            self._statvfs = await self._source.statvfs(None)
        self._statvfs_at = trio.current_time()
        self._statvfs_arrived.set()

    async def _ask(
        self, node: Node, caller: Caller, what: Hashable, call: Callable[[Target], Awaitable[T]]
    ) -> T:
        version = None if isinstance(node, Directory) else node.attrs.version
        key, lasts = (
            (what, self._places.path(node), node.id, version),
            self._lifetimes.is_immutable(node),
        )
        return await self._answers.get(
            caller.who, key, lambda: self._access.reach(node, call, True), lasts
        )

    async def _modify(
        self, node: Node, call: Callable[[Target], Awaitable[Stamps]], moves_rights: bool
    ) -> None:
        """fchmod arrives as chmod does and gets no second try, so this insists."""
        if node.state is State.VIRTUAL:
            return
        async with self._own_changes.to(node) as change:
            if moves_rights:
                await self._own_changes.prepare_for_loss(node)
            await change.restamp(await self._access.reach(change.node, call, True))
            if change.node is not node:  # the reply tells the kernel of the twin alone
                self._kernel.expire_attrs(change.node.id)
        if moves_rights:
            self._answers.void()
            if isinstance(node, Directory) and not mode_allows(node.attrs, os.X_OK):
                self._lifetimes.expire_under(node)
