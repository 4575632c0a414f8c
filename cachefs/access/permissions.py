"""What a caller may do even with cached data.

Only making the same call on the source, as that caller, shows every rule that the server has. On a
shared mount that is done for each user once a TTL. On a mount of one user, a cached version or a
listing is itself the source's word that this user may read it.
"""

import errno
import functools
import os
import stat
from collections.abc import Awaitable, Callable

import trio

from cachefs.access.cache import AccessCache
from cachefs.errors import os_error
from cachefs.file.files import Files
from cachefs.file.open_file import OpenFile
from cachefs.inodes.inodes import Inodes
from cachefs.inodes.node import Directory, Node
from cachefs.inodes.states import State
from cachefs.model import NEVER, Attrs, Caller, Who, may_read, may_write
from cachefs.source.source import Source
from cachefs.source.targets import Target
from cachefs.system import callers
from cachefs.system.modes import mode_allows, mode_decides
from cachefs.system.threads import in_thread

_EXECUTE = 0x20  # the kernel's own flag on the open behind execve
_RIGHTS_FLAGS = os.O_ACCMODE | os.O_APPEND | _EXECUTE
# Older kernels hide a thread's call for as long as it is in execve, which may be waiting for us.
_CALL_SECONDS = 1.0


class Permissions:
    """Decides when the source must be asked about a right, and asks it."""

    def __init__(self, inodes: Inodes, files: Files, cache: AccessCache, source: Source) -> None:
        self._table, self._paths, self._expiry = inodes.table, inodes.paths, inodes.expiry
        self._files, self._cache, self._source = files, cache, source

    async def check_open(self, node: Node, flags: int, caller: Caller) -> float:
        """Returns when the source said that the caller may read it; NEVER if it did not."""
        names = self._table.names(node)
        if names and node.state is State.VIRTUAL:
            await self.check_may_create(names[0][0], caller)
            return NEVER
        flags &= _RIGHTS_FLAGS
        check = functools.partial(self._check_open, node, flags, caller)
        if not names:  # it can be opened through /proc, by anybody who could look it up
            await check()
        # The kernel does not say by which of a file's hard links the caller came.
        for at in names:
            if at != names[0]:
                self._table.prefer_name(node, at)
                self._expiry.expire(node)
            key = "open", self._table.path(*at), flags, node.attrs.version
            try:
                await self._cache.get(caller.who, key, check)
                return NEVER if flags else self._cache.asked(caller.who, key)
            except PermissionError:
                if at == names[-1]:
                    raise
        return NEVER

    async def check_mounters_open(self, file: OpenFile, flags: int, caller: Caller) -> None:
        """What an open that is served from the cache or from memory would not find out."""
        node, attrs = file.node, file.attrs
        if node.state is State.VIRTUAL:
            return
        if flags & _EXECUTE and not (mode_decides(attrs) and mode_allows(attrs, os.X_OK)):
            await self.check_access(node, os.X_OK, caller)
        if may_write(flags) and not mode_allows(attrs, os.W_OK):
            await self.check_open(node, flags, caller)
        if may_read(flags) and file.copy.right_is_in_doubt:
            check = functools.partial(self._check_open, node, os.O_RDONLY, caller)
            if await self._ask_unless_away(check, attrs, os.R_OK) and file.attrs == attrs:
                file.copy.set_right(is_sure=True)

    async def check_mounters_list(self, folder: Directory, is_listed: bool, caller: Caller) -> None:
        if not (mode_allows(folder.attrs, os.R_OK) and (is_listed or mode_decides(folder.attrs))):
            await self.check_access(folder, os.R_OK, caller)

    async def check_list(self, folder: Directory, caller: Caller) -> None:
        async def check() -> None:
            will_ask = not self._expiry.covers(folder)
            await self._paths.reach(
                folder, lambda at: self._source.check_list(caller.who, at, will_ask), caller.insists
            )

        await self._cache.get(caller.who, ("list", self._table.path(folder), folder.id), check)

    async def check_access(self, node: Node, mask: int, caller: Caller) -> None:
        async def check() -> None:
            await self._files.reach(
                node, lambda at: self._source.check_access(caller.who, at, mask), caller.insists
            )

        def ask() -> Awaitable[None]:
            return self._cache.get(caller.who, key, check)

        if not mask or node.state is State.VIRTUAL:
            return
        attrs = node.attrs
        key = "access", self._table.path(node), mask, attrs.version, attrs.mode
        if caller.who:
            await ask()
        elif mask & os.W_OK or attrs.uid != os.geteuid() or not mode_allows(attrs, mask):
            await self._ask_unless_away(ask, attrs, mask)

    async def check_endpoint(self, node: Node, tid: int, caller: Caller) -> None:
        """The kernel opens a FIFO or connects to a socket by itself. We see only the lookup.

        Any descriptor can be opened again through /proc, so it takes every right that could use.
        """
        may_open = True
        with trio.move_on_after(_CALL_SECONDS):
            may_open = await in_thread(callers.may_open, tid, may_leave=True)
        if may_open:
            mask = os.W_OK if stat.S_ISSOCK(node.attrs.mode) else os.R_OK | os.W_OK
            await self.check_access(node, mask, caller)

    async def check_may_create(self, folder: Directory, caller: Caller) -> None:
        """For a file that stays in memory, which a read-only source need not refuse."""
        try:
            await self.check_access(folder, os.W_OK, caller)
        except OSError as error:
            if error.errno != errno.EROFS:
                raise

    async def _ask_unless_away(
        self, check: Callable[[], Awaitable[None]], attrs: Attrs, mask: int
    ) -> bool:
        """Returns whether the source has decided. While it is away, the mode does."""
        has_answered = await self._source.link.unless_away(check)
        if not has_answered and not mode_allows(attrs, mask):
            raise os_error(errno.EACCES)
        return has_answered

    async def _check_open(self, node: Node, flags: int, caller: Caller) -> None:
        asked, check = trio.current_time(), functools.partial(self._open, caller.who, flags)
        # The right to another version is no right to the one that we hold.
        self._files.observe(node, await self._files.reach(node, check, caller.insists), asked)

    async def _open(self, who: Who, flags: int, target: Target) -> Attrs:
        try:
            if flags & _EXECUTE:
                await self._source.check_access(who, target, os.X_OK)
            return await self._source.check_open(who, target, flags & ~_EXECUTE)
        except OSError as error:
            # Some readers open for writing all the same. Any write meets this error again.
            if error.errno != errno.EROFS:
                raise
            return await self._source.check_open(who, target, os.O_RDONLY)
