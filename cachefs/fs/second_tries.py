"""Opens that are sent back, and why the second try cannot fail in the same way.

An open that gets ESTALE makes the kernel resolve its path anew and try again, once. We send it
back when its node may no longer have the name that the kernel used, or cannot take this kind of
handle. The lookup of the second try then opens the file ahead, and keeps it from passthrough.
"""

import contextlib
import errno
import os
from collections.abc import Awaitable

import trio

from cachefs.errors import SourceChanged, os_error
from cachefs.file.access import Access
from cachefs.file.lifecycle import Lifecycle
from cachefs.file.node import Node
from cachefs.file.open_file import OpenFile, OpenFiles
from cachefs.file.state import RETIRED, State
from cachefs.fs.nodes import Name, Tree
from cachefs.fs.places import Places
from cachefs.fs.sightings import Sightings
from cachefs.model import Caller, Who, may_read
from cachefs.native.index import Index
from cachefs.source.paths import Place
from cachefs.source.source import NameIn, Opened, Source

_HOLD_SECONDS = 1.0
_AWAIT_SECONDS = 5.0  # on a busy machine the open may come long after its lookup
_RETRY_SECONDS = 0.002
_RELEASE_SECONDS = 0.1


class SecondTries:
    def __init__(
        self,
        tree: Tree,
        places: Places,
        sightings: Sightings,
        files: OpenFiles,
        lifecycle: Lifecycle,
        access: Access,
        index: Index,
        source: Source,
    ) -> None:
        self._tree, self._places, self._sightings, self._files = tree, places, sightings, files
        self._lifecycle, self._access = lifecycle, access
        self._index, self._source = index, source

    def check(self, node: Node, writes: bool, caller: Caller) -> None:
        """Send back a first try whose path may lead elsewhere by now."""
        if caller.insists:
            if file := self._files.get(node):
                file.awaited_opens = max(0, file.awaited_opens - 1)
            return
        if not node.parent or node.state in RETIRED:
            raise SourceChanged
        # The kernel does not say by which of a file's names the caller came.
        if writes and (self._places.is_doubted(node) or len(self._tree.names(node)) > 1):
            self.doubt_names(node)
            raise SourceChanged

    def doubt_names(self, node: Node) -> None:
        self._tree.expire(node)

    async def revive(self, node: Node) -> None:
        """For a second try with no lookup before it, as through a bind mount or /proc.

        The handles that are in its way may have been closed just now: the kernel reports that late.
        """
        with trio.move_on_after(_RELEASE_SECONDS):
            while self._index.delegation(node.id).passthrough:
                await trio.sleep(_RETRY_SECONDS)
        self._lifecycle.revive(node)

    def may_join_passthrough(self, node: Node, flags: int, caller: Caller) -> bool:
        """A handle that cannot be mapped needs no node of its own."""
        is_passed_through = self._index.delegation(node.id).passthrough
        return caller.insists and not may_read(flags) and is_passed_through

    def leave_passthrough(self, file: OpenFile, caller: Caller) -> None:
        """The kernel cannot mix another handle with passed-through ones, so it needs a twin."""
        if self._index.delegation(file.node.id).passthrough:
            if not file.node.parent and caller.insists:
                raise os_error(errno.ETXTBSY)
            self._keep_from_passthrough(file)
            raise SourceChanged

    async def prepare(self, at: Name, who: Who, is_opening: bool) -> Node | None:
        """The node for the lookup of a second try, if a regular file has the name.

        Unless an open was sent back, a lookup on the way was, and the call may be any.
        """
        asked, opened, is_gone = trio.current_time(), None, False

        def open_name(place: Place) -> Awaitable[Opened | None]:
            return self._source.open_name(who, NameIn(place, at[1]), os.O_RDONLY)

        async def open_ahead() -> None:
            nonlocal opened, is_gone
            is_gone = False
            with contextlib.suppress(PermissionError):
                opened = await self._places.reach(at[0], open_name, True)
                is_gone = opened is None

        while await self._source.link.unless_away(open_ahead) and self._lags(at, opened, asked):
            if opened:
                opened.file.close()
            opened = None
            await trio.sleep(_RETRY_SECONDS)
            asked = trio.current_time()
        if opened:
            self._sightings.observe(at, opened.attrs, asked)
        node = at[0].children.get(at[1])
        with contextlib.closing(opened.file) if opened else contextlib.nullcontext():
            if node is None or type(node) is not Node:
                return None
            if is_gone and node.state is not State.VIRTUAL:
                self._tree.expire(node)
                return None
            with self._files.holding(node) as file:
                if opened and not file.reader and self._is_at(opened, node):
                    file.reader, file.who = opened.file.share(), file.who or who
                    self._access.adopt(file, file.reader)
                file.awaited_opens += is_opening
                self._hold(file)
                return file.node

    def _lags(self, at: Name, opened: Opened | None, asked: float) -> bool:
        """Whether a change of ours, or a later answer, has put the table and this one at odds."""
        node = at[0].children.get(at[1])
        if node is None or (opened and self._is_at(opened, node)):
            return False
        return self._tree.touched_since(at, asked) or (opened is not None and node.checked > asked)

    def _is_at(self, opened: Opened, node: Node) -> bool:
        return self._source.devices.same_file(node.attrs, opened.attrs)

    def _keep_from_passthrough(self, file: OpenFile) -> None:
        file.no_passthrough_until = trio.current_time() + _HOLD_SECONDS
        file.awaited_until = trio.current_time() + _AWAIT_SECONDS
        file.changed()

    def _hold(self, file: OpenFile) -> None:
        self._keep_from_passthrough(file)
        old, names = file.node, self._tree.names(file.node)
        if names and self._index.delegation(old.id).passthrough:
            with contextlib.ExitStack() as stack:
                for folder, _ in names:
                    stack.enter_context(self._tree.holding(folder))
                self._places.remember_path(old)
                twin = self._tree.create_successor(old)
                for at in names:
                    self._tree.add_name(*at, twin)
                self._lifecycle.pass_on(file, twin)
