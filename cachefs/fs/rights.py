"""What a caller may do on a shared mount, even with cached data.

Only making the same call on the source, as that caller, shows every rule that the server has.
"""

import contextlib
import errno
import os

import trio

from cachefs.errors import SourceChanged
from cachefs.fs.metadata import Metadata
from cachefs.fs.nodes import LIVE, VIRTUAL, Directory, Node
from cachefs.model import Who
from cachefs.storage.source_tree import descriptor_path

_EXECUTE = 0x20  # the kernel's own flag on the open behind execve


class Rights:
    def __init__(self, metadata: Metadata) -> None:
        self._metadata, self._answers = metadata, metadata.answers
        self._tree, self._paths = metadata.tree, metadata.source.tree

    async def check_open(self, node: Node, flags: int, who: Who) -> None:
        if not (names := self._tree.names(node)):
            return await self._check_reopen(node, flags, who)
        if node.flags & VIRTUAL:
            return await self.check_may_lock(names[0][0], who)
        # The kernel does not say by which of a file's hard links the caller came.
        for at in names:
            try:
                await self._check_open_at(node, self._tree.path(*at), flags, who)
                return self._tree.prefer_name(node, at)
            except PermissionError:
                if at == names[-1]:
                    raise
            except SourceChanged:
                self._metadata.retire(node)
                raise

    async def check_list(self, folder: Directory, who: Who) -> None:
        path, flags = self._tree.path(folder), os.O_RDONLY | os.O_DIRECTORY
        await self._answers.get(
            who, ("list", path), lambda: self._paths.check_open(path, flags), path
        )

    async def check_access(self, node: Node, mask: int, who: Who) -> None:
        if mask and not node.flags & VIRTUAL:
            path = self._tree.path(node)
            key = "access", path, mask, node.packed
            await self._answers.get(who, key, lambda: self._paths.check_access(path, mask), path)

    async def check_may_lock(self, folder: Directory, who: Who) -> None:
        """For an LMDB lock file that the source lacks: the caller must be free to make one."""
        try:
            await self.check_access(folder, os.W_OK, who)
        except OSError as error:
            if error.errno != errno.EROFS:
                raise

    async def _check_open_at(self, node: Node, path: bytes, flags: int, who: Who) -> None:
        mode, execute, attrs = flags & (os.O_ACCMODE | os.O_APPEND), flags & _EXECUTE, node.attrs
        asked = trio.current_time()

        def check() -> None:
            try:
                if execute:
                    self._paths.check_access(path, os.X_OK)
                found = self._paths.check_open(path, mode)
            except FileNotFoundError:
                raise SourceChanged from None
            except OSError as error:
                # LMDB may open for writing all the same. Any write meets this error again.
                if error.errno != errno.EROFS:
                    raise
                found = self._paths.check_open(path, os.O_RDONLY)
            # The right to another version is no right to the one that we hold.
            if not self._paths.same_file(found, attrs) or (
                not self._paths.same_version(found, node.attrs)
                and not self._is_in_flux(node, asked)
            ):
                raise SourceChanged

        await self._answers.get(who, ("open", path, mode, execute, attrs.version), check, path)

    def _is_in_flux(self, node: Node, asked: float) -> bool:
        """Whether its stamps on the source may differ from ours, though it is the same version."""
        return bool(node.flags & LIVE) or self._metadata.is_ours_newer(node, node.attrs, asked)

    async def _check_reopen(self, node: Node, flags: int, who: Who) -> None:
        """An unlinked file can be opened through /proc, by anybody who could look it up."""
        file = self._metadata.files.by_node.get(node.id)
        if not file or not (descriptor := file.any_descriptor):
            raise SourceChanged

        def check() -> None:
            with descriptor.borrowed() as fd:
                os.close(os.open(descriptor_path(fd), flags & os.O_ACCMODE))

        with contextlib.closing(descriptor.share()):
            await self._metadata.source.ask(who, check, b"")
