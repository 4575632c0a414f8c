"""The package, put together."""

from cachefs.access.access import Access
from cachefs.file.files import Files
from cachefs.file.handles import Handle
from cachefs.file.open_file import OpenFile
from cachefs.inodes.node import Name, Node
from cachefs.locks.locks import Locks
from cachefs.model import Bytes, Caller, Who
from cachefs.namespace.namespace import Namespace
from cachefs.quirks.hdf5 import Hdf5
from cachefs.quirks.lmdb import Lmdb
from cachefs.quirks.lock_files import LockFiles
from cachefs.quirks.quirk import Quirk
from cachefs.source.source import Source


class Quirks(Quirk):
    """Gives each format its turn."""

    def __init__(
        self, files: Files, namespace: Namespace, access: Access, locks: Locks, source: Source
    ) -> None:
        self._all: list[Quirk] = [
            Lmdb(files, namespace, access, locks, source),
            Hdf5(locks),
            LockFiles(files.inodes.expiry, files.spawn),
        ]

    async def before_create(self, at: Name, flags: int, caller: Caller) -> Node | None:
        for quirk in self._all:
            if node := await quirk.before_create(at, flags, caller):
                return node
        return None

    def after_create(self, at: Name, node: Node, flags: int) -> None:
        for quirk in self._all:
            quirk.after_create(at, node, flags)

    async def before_open(self, file: OpenFile, flags: int, caller: Caller) -> None:
        for quirk in self._all:
            await quirk.before_open(file, flags, caller)

    async def opens_to_write_in_vain(self, node: Node, who: Who) -> bool:
        return any([await quirk.opens_to_write_in_vain(node, who) for quirk in self._all])

    async def before_write(self, handle: Handle) -> None:
        for quirk in self._all:
            await quirk.before_write(handle)

    async def before_store(self, handle: Handle, data: Bytes) -> None:
        for quirk in self._all:
            await quirk.before_store(handle, data)

    async def before_close(self, handle: Handle) -> None:
        for quirk in self._all:
            await quirk.before_close(handle)

    async def after_close(self, handle: Handle, thread: int) -> None:
        for quirk in self._all:
            await quirk.after_close(handle, thread)
