"""The moments at which a file format may need something of its own."""

from cachefs.file.handles import Handle
from cachefs.file.open_file import OpenFile
from cachefs.inodes.node import Name, Node
from cachefs.model import Bytes, Caller, Who


class Quirk:
    """One format's special cases. It overrides what it needs."""

    async def before_create(self, at: Name, flags: int, caller: Caller) -> Node | None:
        """A node to open in place of a new file on the source."""
        return None

    def after_create(self, at: Name, node: Node, flags: int) -> None:
        pass

    async def before_open(self, file: OpenFile, flags: int, caller: Caller) -> None:
        pass

    async def opens_to_write_in_vain(self, node: Node, who: Who) -> bool:
        """Whether an open for writing should succeed on a read-only source."""
        return False

    async def before_write(self, handle: Handle) -> None:
        """Also before fsync, but not before the kernel writes mapped pages back."""

    async def before_store(self, handle: Handle, data: Bytes) -> None:
        """Before any write reaches the source, also one of mapped pages. It may refuse it."""

    async def before_close(self, handle: Handle) -> None:
        pass

    async def after_close(self, handle: Handle, thread: int) -> None:
        """Before `close` returns, and only if the file has locks."""
