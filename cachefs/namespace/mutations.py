"""Making, removing and moving names. Each change is on the source before it is in the table."""

import contextlib
import errno
import os
import stat
from collections.abc import AsyncIterator, Awaitable, Iterator

from cachefs.access.access import Access
from cachefs.errors import os_error
from cachefs.file import letting_go
from cachefs.file.files import Files
from cachefs.file.status_changes import changing_status
from cachefs.inodes.inodes import Inodes
from cachefs.inodes.node import Directory, Name, Node
from cachefs.inodes.states import RETIRED, Event, State
from cachefs.model import Attrs, Caller, Who
from cachefs.namespace.dentries import DentryCache, Move
from cachefs.namespace.lookups import Lookups
from cachefs.native.creates import Creation
from cachefs.source import protected
from cachefs.source.link import PASSING
from cachefs.source.mutations import Loss, Special, Stamps
from cachefs.source.opening import Opened
from cachefs.source.source import Source
from cachefs.source.source_file import SourceFile
from cachefs.source.targets import NameIn, Target
from cachefs.system import syscalls

# The source differs from the table, or the change was applied in spite of the error.
_DISAGREEMENTS = PASSING | {errno.ENOENT, errno.EEXIST, errno.EISDIR, errno.ENOTDIR}


class Mutations:
    """Makes each change to names on the source, and then has the table follow."""

    def __init__(
        self,
        inodes: Inodes,
        files: Files,
        dentries: DentryCache,
        lookups: Lookups,
        access: Access,
        source: Source,
    ) -> None:
        self._inodes, self._table, self._paths = inodes, inodes.table, inodes.paths
        self._files, self._dentries, self._lookups = files, dentries, lookups
        self._permissions, self._source = access.permissions, source

    async def create(
        self, at: Name, flags: int, mode: int, umask: int, caller: Caller
    ) -> tuple[Node, SourceFile]:
        """With O_TMPFILE the node has no name, and is reached through its descriptor."""

        def create(name: NameIn) -> Awaitable[Opened]:
            return self._source.create(caller.who, name, flags, mode, umask)

        if flags & os.O_TMPFILE == os.O_TMPFILE:
            descriptor, attrs = await self._paths.change_name((at[0], b"."), create, caller.insists)
            return self._dentries.nameless_node(attrs), descriptor
        with self._changing(at):
            descriptor, attrs = await self._paths.change_name(at, create, caller.insists)
            return self._adopt(at, attrs), descriptor

    def adopt(self, at: Name, creation: Creation) -> tuple[Node, SourceFile]:
        """The rest of a `create` whose call a worker has made."""
        with self._changing(at):
            descriptor, attrs = self._source.adopt(self._table.path(*at), creation)
            return self._adopt(at, attrs), descriptor

    async def make(self, at: Name, what: Special, caller: Caller) -> Node:
        def make(name: NameIn) -> Awaitable[Attrs]:
            return self._source.make(caller.who, name, what)

        insists = caller.insists or stat.S_ISSOCK(what.mode)  # bind gets no second try
        with self._changing(at):
            node = self._adopt(at, await self._paths.change_name(at, make, insists))
        if isinstance(node, Directory):
            node.note_listed(node.checked)
        return node

    async def link(self, node: Node, at: Name, caller: Caller) -> Node:
        if node.state is State.VIRTUAL:
            raise os_error(errno.EPERM)

        def link(file: Target) -> Awaitable[Stamps]:
            return self._paths.change_name(
                at, lambda name: self._source.add_link(caller.who, file, name), caller.insists
            )

        used = self._files.get(node)
        if used and self._source.devices.opens_hold_names(node.attrs.dev):
            await letting_go.let_go([used])
        async with changing_status(self._files, node) as change:
            with self._changing(at):
                file = None if change.node.parent else self._files.get(change.node)
                if file and (unlinked := file.source.any()):
                    with contextlib.closing(unlinked.share()):
                        stamps = await link(unlinked)
                else:
                    self._paths.check_way_to(change.node, caller.insists)
                    stamps = await self._paths.reach(change.node, link, caller.insists)
                if change.node.state not in RETIRED:
                    self._paths.give_name(at, change.node)
            await change.restamp(stamps)
            self._files.match_bypass(change.node)
            return change.node

    async def remove(self, at: Name, is_folder: bool, caller: Caller) -> None:
        node = at[0].children.get(at[1])
        if node and node.state is State.VIRTUAL:
            await self._permissions.check_access(at[0], os.W_OK, caller)
            return self._table.remove_name(*at)
        if is_folder:
            await self._let_go_under(node or at[0])
        async with self._losing_name(at) as (loss, stamps):

            def remove(name: NameIn) -> Awaitable[Stamps | None]:
                return self._source.remove(caller.who, name, is_folder, loss)

            with self._changing(at):
                stamps.append(await self._paths.change_name(at, remove, caller.insists))
                self._forget_name(at, stamps[0])

    async def rename(self, old: Name, new: Name, flags: int, caller: Caller) -> None:
        if flags & ~(syscalls.RENAME_NOREPLACE | syscalls.RENAME_EXCHANGE):
            raise os_error(errno.EINVAL)
        is_exchange = bool(flags & syscalls.RENAME_EXCHANGE)
        async with contextlib.AsyncExitStack() as stack:
            moves: list[Move] = []
            for start, end in [(old, new), (new, old)][: 1 + is_exchange]:
                node = await self._node_to_move(start, caller)
                stack.enter_context(self._table.holding(node))
                moves.append((node, start, end))
                is_folder = isinstance(node, Directory)
                if is_folder and self._source.devices.opens_hold_names(node.attrs.dev):
                    await self._let_go_under(node)
            if is_exchange and moves[0][0] is moves[1][0]:
                return
            if not flags and isinstance(replaced := new[0].children.get(new[1]), Directory):
                await self._let_go_under(replaced)
            changes = {
                node: await stack.enter_async_context(changing_status(self._files, node))
                for node in sorted((move[0] for move in moves), key=lambda node: node.id)
            }
            loss, lost = Loss(), list[Stamps | None]()
            replaces = not is_exchange and new[0].children.get(new[1]) is not moves[0][0]
            if replaces:
                loss, lost = await stack.enter_async_context(self._losing_name(new))

            async def rename(source: NameIn, target: NameIn) -> list[Stamps | None]:
                nodes = [change.node for change in changes.values()]
                with self._inodes.invalidator.crossing_immutable(nodes), self._paths.moving(nodes):
                    stamps = await self._source.rename(
                        caller.who, source, target, flags, Loss() if flags else loss
                    )
                    if replaces:
                        lost.append(stamps[1])
                        self._forget_name(new, stamps[1])
                    self._dentries.move([(changes[node].node, a, b) for node, a, b in moves])
                return stamps

            def to_target(source: NameIn) -> Awaitable[list[Stamps | None]]:
                return self._paths.change_name(new, lambda at: rename(source, at), caller.insists)

            with self._changing(old, new):
                stamps = await self._paths.change_name(old, to_target, caller.insists)
            for (node, _, end), moved in zip(moves, stamps, strict=False):
                if moved and self._source.devices.same_file(moved[1], node.attrs):
                    await changes[node].restamp(moved)
                    for each in self._table.walk(changes[node].node) if self._inodes.bypass else ():
                        self._files.match_bypass(each)
                else:  # another machine had put something else under the old name
                    self._paths.lose_name(end)

    async def check_unmoved(self, folder: Directory, who: Who) -> None:
        """Raises what the first try of a change in it would."""
        await self._paths.reach(folder, lambda at: self._source.check_place(who, at), False)
        self._paths.check_way_to(folder, False)

    async def sync_folder(self, folder: Directory, caller: Caller) -> None:
        await self._paths.reach(folder, lambda at: self._source.sync_folder(caller.who, at), True)

    async def _node_to_move(self, at: Name, caller: Caller) -> Node:
        if (node := await self._lookups.lookup(*at, caller)) is None:
            raise os_error(errno.ENOENT)
        if node.state is State.VIRTUAL:
            raise os_error(errno.EXDEV)  # on this error `mv` copies it instead
        return node

    async def _let_go_under(self, folder: Node) -> None:
        await letting_go.let_go(letting_go.read_under(folder, self._files.table, self._table))

    def _adopt(self, at: Name, attrs: Attrs) -> Node:
        self._paths.lose_name(at)
        return self._dentries.new_node(at, attrs)

    def _forget_name(self, at: Name, stamps: Stamps | None) -> None:
        if not (node := self._dentries.remove(at, stamps)):
            return
        attrs = node.attrs
        if isinstance(node, Directory):
            self._source.anchors.drop(attrs.identity)
        if not stamps or not stamps[1].nlink:
            if stat.S_ISREG(attrs.mode):
                self._files.lifecycle.offer(node, Event.STAMPED, attrs._replace(nlink=0))
            else:
                node.set_attrs(attrs._replace(nlink=0))
        self._files.lifecycle.republish(node)

    @contextlib.contextmanager
    def _changing(self, *names: Name) -> Iterator[None]:
        if any(protected.is_store(name) for _, name in names):
            raise os_error(errno.EPERM)
        folders = {folder for folder, _ in names}
        try:
            with self._inodes.own_changes.under_way(*names, *(f.attrs.identity for f in folders)):
                yield
        except OSError as error:
            for folder, name in names if error.errno in _DISAGREEMENTS else ():
                folder.note_unknown_name()
                if node := folder.children.get(name):
                    self._inodes.expiry.expire(node)
            raise
        finally:
            for folder in folders:
                folder.expire_attrs()

    @contextlib.asynccontextmanager
    async def _losing_name(self, at: Name) -> AsyncIterator[tuple[Loss, list[Stamps | None]]]:
        """For a change that takes a name from its file. The list takes the stamps around it."""
        node, path = at[0].children.get(at[1]), self._table.path(*at)
        protect_as = path if self._inodes.protect.match(path) else None
        stamps: list[Stamps | None] = []
        if node is None or not self._outlives_name(node):
            with self._table.holding(node or at[0]):
                yield Loss(protect_as), stamps
            return
        async with changing_status(self._files, node) as change:
            await change.prepare_for_loss()
            yield Loss(protect_as, watch=True), stamps
            if stamps and stamps[0] and self._source.devices.same_file(stamps[0][1], node.attrs):
                await change.restamp(stamps[0])

    def _outlives_name(self, node: Node) -> bool:
        """Whether it has users or other links."""
        if isinstance(node, Directory):
            return False
        is_used = self._files.get(node) is not None or self._files.table.has_handles(node)
        return is_used or node.attrs.nlink > 1
