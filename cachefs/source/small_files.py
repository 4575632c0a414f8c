"""Orders that open, read, check and close small files on the source."""

import os
from collections.abc import Awaitable, Sequence

from cachefs.model import Attrs, Who
from cachefs.native import engine, small_files
from cachefs.native.small_files import (
    ASKS_FOR_STAMPS,
    CHECKS_AT_CLOSE,
    HAS_REAL_INODE,
    READS_DIRECTLY,
    Body,
)
from cachefs.source.link import Link
from cachefs.source.paths import Paths


class SmallReader:
    """Gives those orders. A file that fails, or is another version by now, just does not arrive."""

    def __init__(self, paths: Paths, link: Link, is_shared: bool) -> None:
        self._paths, self._devices, self._link = paths, paths.devices, link
        # A shared mount opens each file again once a TTL, which only a delegation makes free.
        self._needs_delegations = is_shared
        self._uid, self._above = os.geteuid(), os.path.dirname(paths.path) + b"/."

    def body(
        self,
        path: bytes,
        version: Attrs,
        length: int,
        node: int = 0,
        file: int = 0,
        trusts_pages: bool = False,
    ) -> Body:
        """For a file's first `length` bytes. It serves a `node` that is delegated to `file`.

        If a job has just read it on the source, its pages in the client can spare the server.
        """
        traits = self.traits(version.dev)
        if trusts_pages:
            traits &= ~(READS_DIRECTLY | CHECKS_AT_CLOSE)
        return small_files.new_body(path, version.pack(), length, traits, node, file)

    def traits(self, device: int) -> int:
        """How an order reads and checks the files of a device."""
        traits = HAS_REAL_INODE * self._devices.has_real_inodes(device)
        traits |= ASKS_FOR_STAMPS * (not self._devices.reads_bring_stamps(device))
        if not self._needs_delegations:
            traits |= CHECKS_AT_CLOSE * self._devices.closes_bring_stamps(device)
        return traits | READS_DIRECTLY * self._devices.is_nfs(device)

    def start(self, who: Who, bodies: list[Body]) -> None:
        """Nobody awaits this order, so it is not held to --bandwidth."""
        self._submit(who, bodies, is_awaited=False)

    async def read(self, who: Who, bodies: list[Body], size: int) -> None:
        """`size` is that of all of them."""
        got = await self._link.fetch_by_engine(lambda: self._attempt(who, bodies), b"", size)
        self._link.count_read(got - size)

    async def read_versions(
        self, who: Who, files: Sequence[tuple[bytes, Attrs]]
    ) -> list[bytes | None]:
        bodies = [self.body(path, version, version.size) for path, version in files]
        await self.read(who, bodies, sum(version.size for _, version in files))
        return list(map(small_files.bytes_of, bodies))

    async def may_read(self, who: Who, files: Sequence[tuple[bytes, Attrs]]) -> list[bool]:
        """Whether each opens for reading, and is this version as far as its open tells."""
        has_inode = self._devices.has_real_inodes
        bodies = [
            small_files.new_body(path, each.pack(), 0, HAS_REAL_INODE * has_inode(each.dev), 0, 0)
            for path, each in files
        ]
        await self._link.ask_engine(lambda: self._attempt(who, bodies), b"")
        return [small_files.state_of(body) == small_files.ARRIVED for body in bodies]

    def _attempt(self, who: Who, bodies: list[Body]) -> Awaitable[int]:
        self._paths.overmount.refuse()
        return engine.outcome(self._submit(who, bodies, is_awaited=True))

    def _submit(self, who: Who, bodies: list[Body], is_awaited: bool) -> int:
        # The root's descriptor skips the folders above the source, which may be closed to a caller.
        above = self._above if who and who.uid != self._uid else b""
        return small_files.read(who, self._paths.root, above, bodies, is_awaited)
