"""What the file system asks of the kernel. fuse/session.py does it."""

from typing import Protocol

from cachefs.model import Who


class Kernel(Protocol):
    # Whether a file that skips the page cache can still be mapped (Linux 6.6).
    maps_direct_files: bool
    # Whether a folder's name can be expired without ending the mounts on it (Linux 6.2).
    expires_folders: bool

    def expire_attrs(self, node: int) -> None:
        """Make it ask for a node's attributes again. This never blocks."""

    def drop_idle_pages(self, node: int) -> None:
        """For a node with no handles, where this cannot block."""

    async def drop_pages(self, node: int, offset: int = 0, length: int = 0) -> None:
        """It waits for each page that is being read or written. A length of 0 is to the end."""

    async def extend(self, node: int, size: int) -> None:
        """Make a file at least this long. It waits as a drop does."""

    async def look_up(self, path: bytes, who: Who = None) -> None:
        """Have it ask us for a path in the mount."""

    async def expire_names(self, names: list[tuple[int, bytes]]) -> None:
        """Make it look up these (folder, name) pairs again. No handler may await this."""
