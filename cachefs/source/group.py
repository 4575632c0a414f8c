"""What the layers below peers/ know of a group of nodes."""

import enum
from collections.abc import Sequence
from typing import NamedTuple, Protocol

from cachefs.model import Attrs, Who
from cachefs.native.small_files import Body
from cachefs.source.chunks import Arrival
from cachefs.source.source_file import SourceFile


class Need(enum.Enum):
    """How much a small file is wanted."""

    NOW = "a job waits for it"
    SOON = "it may wait for others to share its question"
    IF_STORED = "it is a guess, for which no node is to read the source"


class SmallFile(NamedTuple):
    path: bytes
    version: Attrs
    body: Body


class Group(Protocol):
    """Other nodes that cache this source. They are asked only for what it lets the caller read."""

    def owns(self, path: bytes, index: int) -> bool:
        """Whether the list gives this chunk to this node. Any thread may ask."""

    def is_remote(self, path: bytes, index: int) -> bool:
        """Whether a peer would be asked for it now."""

    async def fetch(
        self, reader: SourceFile, path: bytes, version: Attrs, offset: int, size: int
    ) -> bytes:
        """For a file of one chunk. The source may have a later version by now."""

    async def receive(
        self, who: Who, path: bytes, version: Attrs, offset: int, size: int
    ) -> Arrival | None:
        """Bytes within a chunk, or whole chunks of a stripe. None if no peer has sent them all."""

    async def fill(self, who: Who, files: Sequence[SmallFile], need: Need) -> None:
        """Each body arrives or fails, perhaps only afterwards. A second call can hurry it."""
