"""Creating files."""

import contextlib
import os
import stat

from cachefs.errors import SourceChanged
from cachefs.file.files import Files
from cachefs.inodes.node import Name, Node
from cachefs.model import Caller
from cachefs.namespace.namespace import Namespace
from cachefs.native.creates import Creation
from cachefs.quirks.quirks import Quirks
from cachefs.vfs.bulk import BulkFiles
from cachefs.vfs.opening import Opened, Opener

_ATTEMPTS = 8


class Creator:
    """Makes a file and its first handle, or opens the one that has its name after all."""

    def __init__(
        self, files: Files, namespace: Namespace, opener: Opener, bulk: BulkFiles, quirks: Quirks
    ) -> None:
        self._files, self._namespace = files, namespace
        self._opener, self._bulk, self._quirks = opener, bulk, quirks

    async def create(
        self, at: Name, flags: int, mode: int, umask: int, caller: Caller
    ) -> tuple[Node, Opened]:
        insisting = caller._replace(insists=True)
        if node := await self._quirks.before_create(at, flags, caller):
            return node, await self._opener.open(node, flags, insisting)
        for _ in range(_ATTEMPTS):
            try:
                return await self.create_new(at, flags, mode, umask, caller)
            except FileExistsError:
                if flags & os.O_EXCL:
                    raise
            # Another machine has just made it.
            if node := await self._namespace.lookups.lookup(*at, caller):
                if not stat.S_ISREG(node.attrs.mode):
                    break
                with contextlib.suppress(SourceChanged), self._files.inodes.table.holding(node):
                    return node, await self._opener.open(node, flags, insisting)
        raise SourceChanged

    async def create_new(
        self, at: Name, flags: int, mode: int, umask: int, caller: Caller
    ) -> tuple[Node, Opened]:
        node, descriptor = await self._namespace.mutations.create(at, flags, mode, umask, caller)
        self._quirks.after_create(at, node, flags)
        if fh := self._bulk.take(node, descriptor, flags, caller.who):
            return node, Opened(fh)
        handle = self._files.begin_new(node, descriptor, flags, caller.who)
        await handle.prepare_for_mapping()
        return node, self._opener.hand_over(handle)

    def adopt(self, at: Name, creation: Creation) -> tuple[Node, Opened]:
        """The same for a write-only file that a worker has made."""
        node, descriptor = self._namespace.mutations.adopt(at, creation)
        self._quirks.after_create(at, node, flags := creation.flags)
        if fh := self._bulk.take(node, descriptor, flags, None):
            return node, Opened(fh)
        return node, self._opener.hand_over(self._files.begin_new(node, descriptor, flags, None))
