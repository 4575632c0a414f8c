"""Opens that are sent back, and why the second try cannot fail in the same way.

An open that gets ESTALE makes the kernel resolve its path anew and try again, once. We send it
back when its node may no longer have the name that the kernel used, or cannot take this kind of
handle. The lookup of the second try then opens the file ahead, and keeps it from passthrough.
"""

import contextlib
import errno
import os
from collections.abc import Awaitable
from typing import NoReturn

import trio

from cachefs.errors import SourceChanged, os_error
from cachefs.file.files import Files
from cachefs.file.open_file import OpenFile
from cachefs.inodes.inodes import Inodes
from cachefs.inodes.node import Name, Node
from cachefs.inodes.states import RETIRED, State
from cachefs.model import Caller, Who, may_read
from cachefs.namespace.dentries import DentryCache
from cachefs.native.index import Index
from cachefs.source.opening import Opened
from cachefs.source.source import Source
from cachefs.source.targets import NameIn

_RETRY_SECONDS = 0.002
_RELEASE_SECONDS = 0.1


def check_current(file: OpenFile, caller: Caller) -> None:
    """A second try that meets a rewrite gets what an open just before it would have."""
    if file.state in RETIRED and not caller.insists:
        raise SourceChanged


class EstaleRetry:
    """Decides which opens are sent back, and prepares their second tries."""

    def __init__(
        self, inodes: Inodes, files: Files, dentries: DentryCache, index: Index, source: Source
    ) -> None:
        self._inodes, self._table, self._paths = inodes, inodes.table, inodes.paths
        self._files, self._dentries, self._index, self._source = files, dentries, index, source
        self._is_misnamed = inodes.invalidator.is_misnamed

    def check(self, node: Node, writes: bool, caller: Caller) -> None:
        """Send back a first try whose path may lead elsewhere by now."""
        if caller.insists:
            if file := self._files.get(node):
                file.retries.note_arrival()
            return
        if not node.parent or node.state in RETIRED or self._is_misnamed(node):
            raise SourceChanged
        # The kernel does not say by which of a file's names the caller came.
        if writes and (self._paths.is_doubted(node) or len(self._table.names(node)) > 1):
            self.send_back(node)

    def check_spelling(self, node: Node, caller: Caller, may_be_by_handle: bool) -> None:
        """Send back a first try that may have come by a spelling which a change has just ended.

        fstat and fchmod arrive as stat and chmod do, and would get no second try.
        """
        if self._is_misnamed(node) and not caller.insists:
            if not (may_be_by_handle and self._files.table.has_handles(node)):
                raise SourceChanged

    def check_fresh(self, node: Node) -> None:
        """For a first try that must see all that was done before, also to the folders above."""
        if not node.parent or node.state in RETIRED or self._paths.is_doubted(node.parent):
            raise SourceChanged

    def send_back(self, node: Node) -> NoReturn:
        self._inodes.expiry.expire(node)
        raise SourceChanged

    async def revive(self, node: Node) -> None:
        """For a second try with no lookup before it, as through a bind mount or /proc.

        The handles that are in its way may have been closed just now: the kernel reports that late.
        """
        with trio.move_on_after(_RELEASE_SECONDS):
            while self._index.delegation(node.id).passthrough:
                await trio.sleep(_RETRY_SECONDS)
        self._files.lifecycle.revive(node)

    def may_join_passthrough(self, node: Node, flags: int, caller: Caller) -> bool:
        """A handle that cannot be mapped needs no node of its own."""
        is_passed_through = self._index.delegation(node.id).passthrough
        return caller.insists and not may_read(flags) and is_passed_through

    def leave_passthrough(self, file: OpenFile, caller: Caller) -> None:
        """The kernel cannot mix another handle with passed-through ones, so it needs an alias."""
        if self._index.delegation(file.node.id).passthrough:
            if not file.node.parent and caller.insists:
                raise os_error(errno.ETXTBSY)
            file.retries.expect()
            raise SourceChanged

    async def prepare(self, at: Name, who: Who, is_opening: bool) -> Node | None:
        """The node for the lookup of a second try, if a regular file has the name.

        Unless an open was sent back, a lookup on the way was, and the call may be any.
        """
        asked, opened, is_gone = trio.current_time(), None, False

        def open_name(name: NameIn) -> Awaitable[Opened | None]:
            return self._source.open_name(who, name, os.O_RDONLY)

        async def open_ahead() -> None:
            nonlocal opened, is_gone
            is_gone = False
            with contextlib.suppress(PermissionError):
                opened = await self._paths.reach_name(at, open_name, True)
                is_gone = opened is None

        while await self._source.link.unless_away(open_ahead):
            if opened:
                self._dentries.observe(at, opened.attrs, asked)
            if not self._lags(at, opened, asked):
                break
            if opened:
                opened.file.close()
            opened = None
            await trio.sleep(_RETRY_SECONDS)
            asked = trio.current_time()
        node = at[0].children.get(at[1])
        with contextlib.closing(opened.file) if opened else contextlib.nullcontext():
            if node is None or type(node) is not Node:
                return None
            if is_gone and node.state is not State.VIRTUAL:
                self._inodes.expiry.expire(node)
                return None
            with self._files.holding(node) as file:
                if opened and not file.source.reader and self._is_at(opened, node):
                    file.source.act_as(file.source.who or who)
                    file.source.offer_reader(opened.file)
                    file.source.adopt(opened.file)
                self._hold(file, is_opening)
                return file.node

    def _lags(self, at: Name, opened: Opened | None, asked: float) -> bool:
        """Whether the table is at odds with an answer, which something has overtaken."""
        node = at[0].children.get(at[1])
        if node is None or node.state is State.VIRTUAL:
            return False
        if opened:
            return not self._is_at(opened, node)
        return self._inodes.own_changes.touched_since(at, asked)

    def _is_at(self, opened: Opened, node: Node) -> bool:
        return self._source.devices.same_file(node.attrs, opened.attrs)

    def _hold(self, file: OpenFile, opens: int) -> None:
        file.retries.expect(opens)
        old, names = file.node, self._table.names(file.node)
        if names and self._index.delegation(old.id).passthrough:
            with contextlib.ExitStack() as stack:
                for folder, _ in names:
                    stack.enter_context(self._table.holding(folder))
                self._paths.remember_path(old)
                successor = self._table.create_successor(old)
                for at in names:
                    self._table.add_name(*at, successor)
                self._files.lifecycle.pass_on(file, successor)
