"""Making, removing and moving names. Each change is on the source before it is in the tree."""

import contextlib
import errno
import os
import stat
from collections.abc import AsyncIterator, Awaitable, Iterator

import trio

from cachefs.cache.catalog import Catalog
from cachefs.errors import SourceChanged, os_error
from cachefs.file.closing import Closing
from cachefs.file.copies import Copies
from cachefs.file.io import Io
from cachefs.file.node import Directory, Node
from cachefs.file.open_file import OpenFiles
from cachefs.file.state import RETIRED, State
from cachefs.fs.answers import Answers
from cachefs.fs.lifetimes import Lifetimes
from cachefs.fs.lmdb import Lmdb
from cachefs.fs.metadata import Metadata
from cachefs.fs.nodes import Name, Tree
from cachefs.fs.opening import Opened, Opener
from cachefs.fs.own_changes import OwnChanges
from cachefs.fs.patterns import Patterns
from cachefs.fs.places import Places
from cachefs.fs.rights import Rights
from cachefs.fs.sightings import Sightings
from cachefs.model import NEVER, Attrs, Caller, may_write
from cachefs.source import protected
from cachefs.source import source as source_calls
from cachefs.source.link import PASSING
from cachefs.source.paths import Place
from cachefs.source.source import Loss, NameIn, Source, Special, Stamps, Target
from cachefs.source.source_file import SourceFile
from cachefs.system import syscalls

# The source differs from the tree, or the change was applied in spite of the error.
_DISAGREEMENTS = PASSING | {errno.ENOENT, errno.EEXIST, errno.EISDIR, errno.ENOTDIR}
_CREATE_ATTEMPTS = 8


class Names:
    def __init__(
        self,
        tree: Tree,
        places: Places,
        sightings: Sightings,
        metadata: Metadata,
        own_changes: OwnChanges,
        answers: Answers,
        lifetimes: Lifetimes,
        rights: Rights,
        opener: Opener,
        lmdb: Lmdb,
        files: OpenFiles,
        copies: Copies,
        closing: Closing,
        io: Io,
        catalog: Catalog,
        source: Source,
        protect: Patterns,
        bypass: Patterns,
    ) -> None:
        self._tree, self._places, self._sightings = tree, places, sightings
        self._metadata, self._own_changes, self._answers = metadata, own_changes, answers
        self._rights, self._opener, self._lmdb, self._files = rights, opener, lmdb, files
        self._copies, self._closing, self._io, self._catalog = copies, closing, io, catalog
        self._source, self._protect, self._bypass = source, protect, bypass
        self._lifetimes = lifetimes

    async def create(
        self, at: Name, flags: int, mode: int, umask: int, caller: Caller
    ) -> tuple[Node, Opened]:
        if node := await self._lmdb.before_create(at, flags, caller):
            return node, await self._opener.open(node, flags, caller._replace(insists=True))
        for _ in range(_CREATE_ATTEMPTS):
            try:
                return await self._create(at, flags, mode, umask, caller)
            except FileExistsError:
                if flags & os.O_EXCL:
                    raise
            # Another machine has just made it.
            if node := await self._metadata.lookup(*at, caller):
                if not stat.S_ISREG(node.attrs.mode):
                    break
                with contextlib.suppress(SourceChanged), self._tree.holding(node):
                    opened = await self._opener.open(node, flags, caller._replace(insists=True))
                    return node, opened
        raise SourceChanged

    async def create_nameless(
        self, folder: Directory, flags: int, mode: int, umask: int, caller: Caller
    ) -> tuple[Node, Opened]:
        """O_TMPFILE. Like an unlinked file, it is reached through its descriptor."""

        def create(place: Place) -> Awaitable[source_calls.Opened]:
            return self._source.create(caller.who, NameIn(place, b"."), flags, mode, umask)

        descriptor, attrs = await self._places.reach(folder, create, caller.insists)
        return await self._open_new(self._sightings.nameless_node(attrs), descriptor, flags, caller)

    async def make(self, at: Name, what: Special, caller: Caller) -> Node:
        def make(place: Place) -> Awaitable[Attrs]:
            return self._source.make(caller.who, NameIn(place, at[1]), what)

        with self._changing(at):
            node = self._adopt(at, await self._places.reach(at[0], make, caller.insists))
        if isinstance(node, Directory):
            node.listed = node.checked
        return node

    async def link(self, node: Node, at: Name, caller: Caller) -> Node:
        if node.state is State.VIRTUAL:
            raise os_error(errno.EPERM)

        def link(file: Target) -> Awaitable[Stamps]:
            def into(place: Place) -> Awaitable[Stamps]:
                return self._source.add_link(caller.who, file, NameIn(place, at[1]))

            return self._places.reach(at[0], into, caller.insists)

        async with self._own_changes.to(node) as change:
            with self._changing(at):
                if unlinked := self._unlinked(change.node):
                    with contextlib.closing(unlinked.share()):
                        stamps = await link(unlinked)
                else:
                    stamps = await self._places.reach(change.node, link, caller.insists)
                if change.node.state not in RETIRED:
                    self._places.give_name(at, change.node)
            await change.restamp(stamps)
            self._sightings.match_bypass(change.node)
            return change.node

    async def remove(self, at: Name, is_folder: bool, caller: Caller) -> None:
        node = at[0].children.get(at[1])
        if node and node.state is State.VIRTUAL:
            await self._rights.check_access(at[0], os.W_OK, caller)
            return self._tree.remove_name(*at)
        if is_folder:
            self._closing.close_idle()  # NFS keeps an unlinked file's name while we have it open
        async with self._losing_name(at) as (loss, stamps):

            def remove(place: Place) -> Awaitable[Stamps | None]:
                return self._source.remove(caller.who, NameIn(place, at[1]), is_folder, loss)

            with self._changing(at):
                stamps.append(await self._places.reach(at[0], remove, caller.insists))
                self._forget_name(at, stamps[0])

    async def rename(self, old: Name, new: Name, flags: int, caller: Caller) -> None:
        if flags & ~(syscalls.RENAME_NOREPLACE | syscalls.RENAME_EXCHANGE):
            raise os_error(errno.EINVAL)
        is_exchange = bool(flags & syscalls.RENAME_EXCHANGE)
        async with contextlib.AsyncExitStack() as stack:
            moves = []
            for start, end in [(old, new), (new, old)][: 1 + is_exchange]:
                if (node := await self._metadata.lookup(*start, caller)) is None:
                    raise os_error(errno.ENOENT)
                if node.state is State.VIRTUAL:
                    raise os_error(errno.EXDEV)  # on this error `mv` copies it instead
                stack.enter_context(self._tree.holding(node))
                moves.append((node, start, end))
            if is_exchange and moves[0][0] is moves[1][0]:
                return
            changes = {
                node: await stack.enter_async_context(self._own_changes.to(node))
                for node in sorted((move[0] for move in moves), key=lambda node: node.id)
            }
            loss, lost = Loss(), list[Stamps | None]()
            replaces = not is_exchange and new[0].children.get(new[1]) is not moves[0][0]
            if replaces:
                loss, lost = await stack.enter_async_context(self._losing_name(new))

            async def rename(source: Place, target: Place) -> list[Stamps | None]:
                ends = NameIn(source, old[1]), NameIn(target, new[1])
                nodes = [change.node for change in changes.values()]
                with self._lifetimes.moving(nodes), self._places.moving(nodes):
                    stamps = await self._source.rename(
                        caller.who, *ends, flags, Loss() if flags else loss
                    )
                    if replaces:
                        lost.append(stamps[1])
                        self._forget_name(new, stamps[1])
                    self._move([(changes[node].node, start, end) for node, start, end in moves])
                return stamps

            def to_target(source: Place) -> Awaitable[list[Stamps | None]]:
                return self._places.reach(new[0], lambda at: rename(source, at), caller.insists)

            with self._changing(old, new):
                stamps = await self._places.reach(old[0], to_target, caller.insists)
            for (node, _, end), moved in zip(moves, stamps, strict=False):
                if moved and self._source.devices.same_file(moved[1], node.attrs):
                    await changes[node].restamp(moved)
                    for each in self._tree.walk(changes[node].node) if self._bypass else ():
                        self._sightings.match_bypass(each)
                else:  # another machine had put something else under the old name
                    self._places.lose_name(end)

    async def sync_folder(self, folder: Directory, caller: Caller) -> None:
        await self._places.reach(folder, lambda at: self._source.sync_folder(caller.who, at), True)

    async def _create(
        self, at: Name, flags: int, mode: int, umask: int, caller: Caller
    ) -> tuple[Node, Opened]:
        def create(place: Place) -> Awaitable[source_calls.Opened]:
            return self._source.create(caller.who, NameIn(place, at[1]), flags, mode, umask)

        with self._changing(at):
            descriptor, attrs = await self._places.reach(at[0], create, caller.insists)
            node = self._adopt(at, attrs)
        return await self._open_new(node, descriptor, flags, caller)

    async def _open_new(
        self, node: Node, descriptor: SourceFile, flags: int, caller: Caller
    ) -> tuple[Node, Opened]:
        with self._files.holding(node) as file:
            file.who, file.stamped_at = caller.who, trio.current_time()
            self._copies.start_empty(file)
            handle = self._io.begin(file, flags, caller.who)
            self._io.attach(handle, descriptor)
            handle.is_unflushed = may_write(flags)
            await self._io.prepare_for_mapping(handle)
            return node, self._opener.hand_over(handle)

    def _unlinked(self, node: Node) -> SourceFile | None:
        """A descriptor of an open file that has no name."""
        file = None if node.parent else self._files.get(node)
        return self._io.any_descriptor(file) if file else None

    def _adopt(self, at: Name, attrs: Attrs) -> Node:
        self._places.lose_name(at)
        return self._sightings.new_node(at, attrs)

    def _move(self, moves: list[tuple[Node, Name, Name]]) -> None:
        keys = self._places.key(*moves[0][1]), self._places.key(*moves[0][2])
        if len(moves) == 2:
            self._catalog.exchange(*keys)
        else:
            self._catalog.move(*keys)
        for _, old, _ in moves:
            self._places.drop_other_spellings(old)
            self._tree.remove_name(*old)
        for node, _, new in moves:
            if node.state in RETIRED or node in self._tree.lineage(new[0]):
                new[0].listed = None
            else:
                self._places.rename(new, node)
            if isinstance(node, Directory):
                self._answers.void()

    def _forget_name(self, at: Name, stamps: Stamps | None) -> None:
        """The source has just taken this name from its file."""
        node, key = at[0].children.get(at[1]), self._places.key(*at)
        self._places.drop_other_spellings(at)
        self._tree.remove_name(*at)
        if node and node.parent and stamps and key:
            self._catalog.move_to_link(key, self._places.key(node))
        else:
            self._catalog.discard_path(key)
        if node and not node.parent:
            self._own_changes.note_deleted(node, is_last_name=not stamps or not stamps[1].nlink)

    @contextlib.contextmanager
    def _changing(self, *names: Name) -> Iterator[None]:
        if any(protected.is_store(name) for _, name in names):
            raise os_error(errno.EPERM)
        tree, folders = self._tree, {folder for folder, _ in names}
        try:
            with tree.changing(*names, *(folder.attrs.identity for folder in folders)):
                yield
        except OSError as error:
            for folder, name in names if error.errno in _DISAGREEMENTS else ():
                folder.listed = None
                folder.losses += 1
                if node := folder.children.get(name):
                    tree.expire(node)
            raise
        finally:
            for folder in folders:
                folder.attrs_checked = NEVER

    @contextlib.asynccontextmanager
    async def _losing_name(self, at: Name) -> AsyncIterator[tuple[Loss, list[Stamps | None]]]:
        """For a change that takes a name from its file. The list takes the stamps around it."""
        node, path = at[0].children.get(at[1]), self._places.path(*at)
        protect_as = path if self._protect.match(path) else None
        stamps: list[Stamps | None] = []
        if node is None or not self._own_changes.outlives_name(node):
            with self._tree.holding(node or at[0]):
                yield Loss(protect_as), stamps
            return
        async with self._own_changes.to(node) as change:
            await self._own_changes.prepare_for_loss(node)
            yield Loss(protect_as, watch=True), stamps
            if stamps and stamps[0] and self._source.devices.same_file(stamps[0][1], node.attrs):
                await change.restamp(stamps[0])
