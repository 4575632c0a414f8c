"""Changes of names, each made once even if the daemon that began it has died.

For such a request the source is looked at first. docs/faults.md says what it cannot tell.
"""

import contextlib
import errno
import os
import stat
from collections.abc import Awaitable

import trio

from cachefs import logs
from cachefs.errors import os_error
from cachefs.inodes.node import Name, Node
from cachefs.model import Attrs, Caller
from cachefs.recovery.intents import Earlier, Intent
from cachefs.source.mutations import Change, Special
from cachefs.source.targets import NameIn
from cachefs.system.syscalls import RENAME_EXCHANGE
from cachefs.vfs.opening import Opened
from cachefs.vfs.vfs import Vfs

# How far a stamp may be from our idea of the server's clock: if it has fractions, and if not.
_SLACK_SECONDS, _COARSE_SLACK_SECONDS = 0.25, 2.25


class Replay:
    """Decides whether an earlier daemon has made a change already, and makes it if not."""

    def __init__(self, vfs: Vfs) -> None:
        self._table, self._paths, self._namespace = (
            vfs.inodes.table,
            vfs.inodes.paths,
            vfs.namespace,
        )
        self._opener, self._creator, self._attributes = vfs.opener, vfs.creator, vfs.attributes
        self._source, self._same = vfs.source, vfs.source.devices.same_file
        self._predecessor_ended = 0.0

    def note_predecessor_ended(self, when: float) -> None:
        """By our clock."""
        self._predecessor_ended = when

    async def create(
        self, intent: Intent, at: Name, flags: int, mode: int, umask: int, caller: Caller
    ) -> tuple[Node, Opened]:
        if node := await self._find_made(intent, at, stat.S_IFREG, caller):
            with self._table.holding(node):
                flags &= ~(os.O_CREAT | os.O_EXCL | os.O_TRUNC)
                opened = await self._open_own(node, flags, caller._replace(insists=True))
                return node, opened
        return await self._creator.create(at, flags, mode, umask, caller)

    async def make(self, intent: Intent, at: Name, what: Special, caller: Caller) -> Node:
        made = await self._find_made(intent, at, stat.S_IFMT(what.mode) or stat.S_IFREG, caller)
        return made or await self._namespace.mutations.make(at, what, caller)

    async def link(self, intent: Intent, node: Node, at: Name, caller: Caller) -> Node:
        if intent.earlier and (found := await self._look(at, caller)):
            if self._same(found, node.attrs) and (linked := at[0].children.get(at[1])):
                return linked
        intent.begin()
        return await self._namespace.mutations.link(node, at, caller)

    async def remove(self, intent: Intent, at: Name, is_folder: bool, caller: Caller) -> None:
        if earlier := intent.earlier:
            found, subject = await self._look(at, caller), earlier.subject
            if not found and at[1] not in at[0].children:
                return
            is_another = found and subject and not self._same(found, subject)
            if earlier.is_done or (found and is_another and _is_since(found, earlier)):
                return
        elif self._table.is_restoring and at[1] not in at[0].children:
            await self._namespace.lookups.lookup(*at, caller)
        self._begin(intent, at)
        await self._namespace.mutations.remove(at, is_folder, caller)

    async def rename(
        self, intent: Intent, old: Name, new: Name, flags: int, caller: Caller
    ) -> None:
        if earlier := intent.earlier:
            before, after = await self._look(old, caller), await self._look(new, caller)
            if _was_renamed(earlier, self._has(earlier, before), self._has(earlier, after), flags):
                return
        if self._table.is_restoring:
            await self._namespace.lookups.lookup(*new, caller)
        if (
            self._table.is_restoring or old[1] not in old[0].children
        ):  # the intent must name its file
            await self._namespace.lookups.lookup(*old, caller)
        self._begin(intent, old)
        await self._namespace.mutations.rename(old, new, flags, caller)

    async def remove_xattr(self, intent: Intent, node: Node, name: bytes, caller: Caller) -> None:
        intent.begin()
        try:
            await self._attributes.set_xattr(node, name, None, caller)
        except OSError as error:
            if not (intent.earlier and error.errno == errno.ENODATA):
                raise

    def _begin(self, intent: Intent, at: Name) -> None:
        node, device = at[0].children.get(at[1]), at[0].attrs.dev
        began = self._source.clocks.now(device) if self._source.clocks.is_known(device) else 0
        intent.begin(began=began, subject=node.attrs if node else None)

    def _has(self, earlier: Earlier, found: Attrs | None) -> bool:
        return bool(found and earlier.subject and self._same(found, earlier.subject))

    async def _find_made(self, intent: Intent, at: Name, kind: int, caller: Caller) -> Node | None:
        """The name was missing just before, so something new and empty of this kind is ours."""
        if (earlier := intent.earlier) and (found := await self._look(at, caller)):
            is_new = _is_since(found, earlier) and (kind != stat.S_IFREG or not found.size)
            if earlier.began and (kind == stat.S_IFREG or found.birth):
                ended = self._predecessor_ended + self._source.clocks.ahead(found.dev)
                is_new &= (found.birth or found.ctime) / 1e9 <= ended + _slack(found)
            if stat.S_IFMT(found.mode) == kind and (earlier.is_done or is_new):
                return at[0].children.get(at[1])
        self._begin(intent, at)
        return None

    async def _open_own(self, node: Node, flags: int, caller: Caller) -> Opened:
        """Who makes a file may open it whatever its mode."""
        with contextlib.suppress(PermissionError):
            return await self._opener.open(node, flags, caller)
        mode = node.attrs.mode
        await self._attributes.change(node, Change(mode | 0o600), caller)
        try:
            return await self._opener.open(node, flags, caller)
        finally:
            await self._attributes.change(node, Change(mode), caller)

    async def _look(self, at: Name, caller: Caller) -> Attrs | None:
        """What the server has under a name. The table follows."""

        def look_up(name: NameIn) -> Awaitable[Attrs | None]:
            return self._source.look_up(caller.who, name, True)

        asked = trio.current_time()
        if found := await self._paths.reach_name(at, look_up, True):
            self._namespace.dentries.observe(at, found, asked)
        else:
            self._namespace.dentries.observe_missing(at, asked)
        return found


def _was_renamed(earlier: Earlier, is_at_old: bool, is_at_new: bool, flags: int) -> bool:
    if earlier.is_done or not earlier.subject:
        return earlier.is_done
    if is_at_old != is_at_new or (is_at_old and not flags & RENAME_EXCHANGE):
        return not is_at_old
    logs.fault(b"source", "the last daemon died in a rename, and its outcome is not known")
    raise os_error(errno.EIO)


def _slack(attrs: Attrs) -> float:
    return _SLACK_SECONDS if attrs.ctime % 10**9 else _COARSE_SLACK_SECONDS


def _is_since(attrs: Attrs, earlier: Earlier) -> bool:
    return attrs.ctime / 1e9 >= earlier.began - _slack(attrs)
