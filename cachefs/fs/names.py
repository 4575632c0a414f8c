"""Making, removing and moving names. Each change is on the source before it is in the tree."""

import contextlib
import errno
import os
import stat
from collections.abc import AsyncIterator, Callable, Iterator
from typing import TypeVar

import trio

from cachefs.errors import SourceChanged, os_error
from cachefs.fs.handles import Handles
from cachefs.fs.metadata import Metadata, Restamp
from cachefs.fs.nodes import NEVER, RETIRED, VIRTUAL, Directory, Node
from cachefs.fs.open_files import may_write
from cachefs.fs.opening import Opened, Opener
from cachefs.fs.patterns import Patterns
from cachefs.model import Attrs, Who
from cachefs.storage import kept
from cachefs.storage.source import PASSING
from cachefs.storage.source_file import SourceFile
from cachefs.system import syscalls

T = TypeVar("T")
Name = tuple[Directory, bytes]


class Names:
    def __init__(
        self,
        metadata: Metadata,
        handles: Handles,
        opener: Opener,
        protect: Patterns,
        keeper: kept.Keeper,
    ) -> None:
        self._metadata, self._handles, self._opener = metadata, handles, opener
        self._protect, self._keeper = protect, keeper
        self._tree, self._files, self._context = metadata.tree, metadata.files, metadata.context
        self._source, self._paths = metadata.source, metadata.source.tree

    async def create(
        self, at: Name, flags: int, mode: int, umask: int, who: Who
    ) -> tuple[Node, Opened]:
        if node := await self._opener.lock_in_memory(*at, flags, who):
            return node, await self._opener.open(node, flags, who)
        path = self._tree.path(*at)

        def call() -> tuple[SourceFile, Attrs]:
            syscalls.set_thread_umask(umask)
            # Always exclusive: a file that another machine just made must be looked up instead.
            how = flags & (os.O_ACCMODE | os.O_APPEND) | os.O_CREAT | os.O_EXCL
            descriptors = self._source.descriptors
            made = SourceFile(self._paths, descriptors, lambda: path, how, stat.S_IMODE(mode))
            return made, made.stat(sync=False)

        try:
            async with self._changing(at):
                descriptor, attrs = await self._source.change(who, call)
                node = self._adopt(at, attrs)
        except FileExistsError:
            raise os_error(errno.EEXIST if flags & os.O_EXCL else errno.ESTALE) from None
        with self._files.using(node) as file:
            descriptor.locate, file.content.who = file.content.locate, who
            handle = self._handles.begin(file, flags, who)
            handle.created, file.content.changed_at = True, trio.current_time()
            self._handles.attach(handle, descriptor)
            if may_write(flags):
                file.unflushed.append(descriptor)
            return node, self._opener.register(handle, keep_pages=False)

    async def make(
        self, at: Name, umask: int, who: Who, make: Callable[[int, bytes], None]
    ) -> Node:
        """Make a folder, a link or a special file with `make(folder descriptor, name)`."""

        def call() -> Attrs:
            syscalls.set_thread_umask(umask)
            with self._paths.parent(self._tree.path(*at)) as (folder, name):
                make(folder, name)
                return self._paths.attrs(os.lstat(name, dir_fd=folder))

        async with self._changing(at):
            node = self._adopt(at, await self._source.change(who, call))
        if isinstance(node, Directory):
            node.listed = node.checked
        return node

    async def link(self, node: Node, at: Name, who: Who) -> None:
        if node.flags & VIRTUAL:
            raise os_error(errno.EPERM)

        def call() -> tuple[Attrs, Attrs]:
            with (
                self._paths.parent(self._tree.path(node)) as (old_folder, old),
                self._paths.parent(self._tree.path(*at)) as (new_folder, new),
            ):
                before = self._paths.attrs(os.lstat(old, dir_fd=old_folder))
                if not self._paths.same_file(before, node.attrs):
                    raise SourceChanged
                os.link(
                    old, new, src_dir_fd=old_folder, dst_dir_fd=new_folder, follow_symlinks=False
                )
            return before, self._paths.stat(self._tree.path(*at), sync=True)

        async with self._metadata.own_change(node) as restamp, self._changing(at):
            try:
                before, after = await self._source.change(who, call)
            except SourceChanged:
                self._metadata.retire(node)
                raise
            self._tree.add_name(*at, node)
            restamp(before, after)

    async def remove(self, at: Name, is_folder: bool, who: Who) -> None:
        node = at[0].children.get(at[1])
        is_virtual = bool(node and node.flags & VIRTUAL)

        def call() -> None:
            path = self._tree.path(*at)
            with (
                self._keeping(path, "deleted") as is_there,
                self._paths.parent(path) as (folder, name),
            ):
                if is_folder:
                    os.rmdir(name, dir_fd=folder)
                elif is_virtual:
                    self._paths.check_access(self._tree.path(at[0]), os.W_OK)
                elif is_there:
                    os.unlink(name, dir_fd=folder)

        async with self._changing(at), self._losing_name(at) as watching:
            await self._source.change(who, lambda: watching(call))

    async def rename(self, old: Name, new: Name, flags: int, who: Who) -> None:
        if flags & ~(syscalls.RENAME_NOREPLACE | syscalls.RENAME_EXCHANGE):
            raise os_error(errno.EINVAL)
        node = await self._metadata.lookup(*old, who)
        if node is None:
            raise os_error(errno.ENOENT)
        if node.flags & VIRTUAL:
            # It is not on the source. On this error `mv` copies it instead.
            raise os_error(errno.EXDEV)
        exchange = flags & syscalls.RENAME_EXCHANGE
        moves = [(node, old, new)]
        async with contextlib.AsyncExitStack() as stack:
            stack.enter_context(self._tree.holding(node))
            if exchange and (other := await self._metadata.lookup(*new, who)):
                stack.enter_context(self._tree.holding(other))
                moves.append((other, new, old))
            await stack.enter_async_context(self._changing(old, new))
            if any(isinstance(moved, Directory) for moved, _, _ in moves):
                stack.enter_context(self._moving_folder())
            restamps = [
                await stack.enter_async_context(self._metadata.own_change(m[0])) for m in moves
            ]
            paths = self._tree.path(*old), self._tree.path(*new)

            def call() -> list[tuple[Attrs | None, Attrs | None]]:
                before = [self._try_stat(path) for path in paths[: len(moves)]]
                self._rename_on_source(*paths, flags)
                return list(zip(before, map(self._try_stat, paths[::-1]), strict=False))

            if exchange or new[0].children.get(new[1]) is node:
                stamps = await self._source.change(who, call)
            else:
                async with self._losing_name(new) as watching:
                    stamps = await self._source.change(who, lambda: watching(call))
            self._move(moves, paths)
            for (moved, _, _), restamp, (before, after) in zip(
                moves, restamps, stamps, strict=True
            ):
                self._after_move(moved, restamp, before, after)

    async def sync_folder(self, folder: Directory, who: Who) -> None:
        def call() -> None:
            with self._paths.opened(self._tree.path(folder), os.O_RDONLY | os.O_DIRECTORY) as fd:
                os.fsync(fd)

        await self._source.change(who, call)

    def _rename_on_source(self, old: bytes, new: bytes, flags: int) -> None:
        with (
            self._paths.parent(old) as source,
            self._paths.parent(new) as target,
            contextlib.nullcontext() if flags else self._keeping(new, "replaced"),
        ):
            syscalls.rename(*source, *target, flags)

    def _move(self, moves: list[tuple[Node, Name, Name]], paths: tuple[bytes, bytes]) -> None:
        old_key, new_key = map(self._context.key, paths)
        catalog = self._context.catalog
        folders = any(isinstance(node, Directory) for node, _, _ in moves)
        if len(moves) == 2:
            aside = old_key + b"\0"
            catalog.move(old_key, aside, folders)
            catalog.move(new_key, old_key, folders)
            catalog.move(aside, new_key, folders)
        else:
            catalog.move(old_key, new_key, folders)
        for _, old, _ in moves:
            self._tree.remove_name(*old)
        for node, _, new in moves:
            if not node.flags & RETIRED:
                self._tree.add_name(*new, node)
            else:
                new[0].listed = None
        if folders:
            self._metadata.answers.void()

    def _after_move(
        self, node: Node, restamp: Restamp, before: Attrs | None, after: Attrs | None
    ) -> None:
        if not (before and after and self._paths.same_file(after, node.attrs)):
            self._metadata.retire(node)
            return
        restamp(before, after)
        if self._metadata.bypass:
            names = []
            for moved in filter(self._metadata.is_wrongly_bypassed, self._tree.walk(node)):
                names += [(folder.id, name) for folder, name in self._tree.names(moved)]
                self._metadata.retire(moved)
            self._context.nursery.start_soon(self._files.kernel.expire_names, names)

    def _try_stat(self, path: bytes) -> Attrs | None:
        try:
            return self._paths.stat(path, sync=True)
        except OSError:
            return None

    def _keeping(self, path: bytes, reason: str) -> contextlib.AbstractContextManager[bool]:
        if self._protect.match(path):
            with contextlib.suppress(FileNotFoundError):
                if stat.S_ISREG(self._paths.stat(path).mode):
                    return self._keeper.keeping(path, reason)
        return contextlib.nullcontext(True)

    def _adopt(self, at: Name, attrs: Attrs) -> Node:
        if old := at[0].children.get(at[1]):
            self._metadata.retire(old)
        return self._metadata.new_node(*at, attrs)

    @contextlib.contextmanager
    def _moving_folder(self) -> Iterator[None]:
        self._tree.folders_moving += 1
        try:
            yield
        finally:
            self._tree.folders_moving -= 1
            self._tree.folder_moves += 1

    @contextlib.asynccontextmanager
    async def _changing(self, *names: Name) -> AsyncIterator[None]:
        tree, moves = self._tree, self._tree.folder_moves
        if any(kept.is_store(name) for _, name in names):
            raise os_error(errno.EPERM)
        folders = {folder for folder, _ in names}
        try:
            with tree.changing(*names, *(folder.attrs.identity for folder in folders)):
                yield
        except OSError as error:
            # The source differs from the tree, or the change was applied in spite of the error.
            for folder, name in names:
                if error.errno in (
                    errno.ENOENT,
                    errno.EEXIST,
                    errno.EISDIR,
                    errno.ENOTDIR,
                    *PASSING,
                ):
                    folder.listed = None
                    if node := folder.children.get(name):
                        tree.expire(node)
            if error.errno == errno.ENOENT and (tree.folders_moving or moves != tree.folder_moves):
                # A folder above was renamed under our feet. The kernel will try again.
                while tree.folders_moving:
                    await trio.sleep(0.002)
                raise os_error(errno.ESTALE) from None
            raise
        finally:
            for folder in folders:
                folder.attrs_checked = NEVER

    @contextlib.asynccontextmanager
    async def _losing_name(self, at: Name) -> AsyncIterator[Callable[[Callable[[], T]], T]]:
        """For a change that takes a name from its file. Yields a blocking wrapper for it."""
        node, path = at[0].children.get(at[1]), self._tree.path(*at)
        survives = node is not None and type(node) is Node and node.attrs.nlink > 1
        stamps: list[Attrs] = []

        def watching(call: Callable[[], T]) -> T:
            self._source.descriptors.await_closes()
            if not survives:
                return call()
            with self._paths.opened(path) as fd:
                before, result = self._paths.fstat(fd), call()
                with contextlib.suppress(OSError):
                    stamps[:] = before, self._paths.fstat(fd, sync=True)
                return result

        catalog, key = self._context.catalog, self._context.key(path)
        if node is None:
            yield watching
            catalog.discard_path(key)
            return
        async with self._metadata.own_change(node) as restamp:
            if (
                (file := self._files.by_node.get(node.id))
                and not file.handles
                and not file.native_opens()
            ):
                file.content.close_reader()
            yield watching
            self._tree.remove_name(*at)
            if not (stamps and node.parent):
                catalog.discard_path(key)
            elif catalog.find(key) or catalog.ledger.by_path(key):
                catalog.move(key, self._context.key(self._tree.path(node)), False)
            if stamps:
                restamp(*stamps)
            else:
                restamp(None, node.attrs._replace(nlink=0))
