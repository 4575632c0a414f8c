"""A node, and what this layer needs of the tree above it and of the kernel."""

import enum
from collections.abc import Awaitable, Callable
from typing import Protocol, TypeVar

from cachefs.file.state import State
from cachefs.model import NEVER, Attrs
from cachefs.native.streaks import Streak, StreakTerms
from cachefs.source.paths import Place

T = TypeVar("T")


class Pages(enum.Enum):
    """What the kernel's page cache holds of a node."""

    NONE = enum.auto()
    CURRENT = enum.auto()
    STALE = enum.auto()


class Node:
    """What the kernel knows as an inode. There can be millions, so it is as small as it can be."""

    __slots__ = (
        *("checked", "id", "lent", "lookups", "name", "packed", "pages", "parent", "state"),
        "vouched",
    )

    def __init__(self, number: int, packed: bytes) -> None:
        self.id = number
        self.packed = packed
        self.parent: Directory | None = None
        self.name = b""
        self.checked = NEVER  # when the source last showed it, under its name if it has one
        # The source's client may answer from its cache. The server had these attributes this late.
        self.vouched = NEVER
        self.lent = NEVER  # until when the kernel may keep its name
        self.lookups = 0  # the kernel's references, and our own
        self.state = State.STABLE  # only a regular file has others
        self.pages = Pages.NONE

    @property
    def attrs(self) -> Attrs:
        return Attrs.unpack(self.packed)


class Directory(Node):
    __slots__ = ("attrs_checked", "children", "listed", "losses", "usage")

    def __init__(self, number: int, packed: bytes) -> None:
        super().__init__(number, packed)
        self.children: dict[bytes, Node] = {}
        self.attrs_checked = NEVER
        self.listed: float | None = None  # when it was scanned, while `children` holds every name
        self.losses = 0  # counts the children that went without being deleted
        self.usage: object = None  # how busy it is; see fs/listing.py


class Whereabouts(Protocol):
    """Where nodes are. The tree knows."""

    def keys(self, node: Node) -> list[bytes]:
        """What the ledger calls each of its names. Empty if no path is known to lead to it."""

    def place(self, node: Node) -> Place: ...

    async def reach(self, node: Node, call: Callable[[Place], Awaitable[T]], insist: bool) -> T:
        """Make a call on its place. Only if told to `insist` is a node that moved followed."""

    def shown_number(self, node: Node) -> int:
        """Its `st_ino`, which a twin shares."""

    def lock_number(self, node: Node) -> int:
        """The `st_ino` of its file's first node."""

    def has_lost_a_name(self, node: Node) -> bool:
        """Lately, and not by a change of ours."""

    def take_names(self, node: Node) -> None: ...

    async def until_names_are_taken(self, node: Node) -> None:
        """From the kernel too, so that the next call by path reaches the file's newer node."""

    def expire_successor(self, node: Node) -> Node | None:
        """The newer node of the same file, if there is one. Its attributes are stale from now."""

    def let_go(self, node: Node, known_at: float) -> None:
        """Drop the reference that an open file had. Answers from before `known_at` are old."""


class Kernel:
    """What the file system asks of the kernel. This base class stands for having no mount."""

    # Whether a file that skips the page cache can still be mapped (Linux 6.6).
    maps_direct_files = False
    # Whether a folder's name can be expired without ending the mounts on it (Linux 6.2).
    expires_folders = False

    def begin_streak(self, terms: StreakTerms) -> Streak | None:
        """None if the front cannot take one."""
        return None

    def expire_attrs(self, node: int) -> None:
        """Make the kernel ask for a node's attributes again. This never blocks."""

    def drop_idle_pages(self, node: int) -> None:
        """For a node with no handles, where this cannot block."""

    async def drop_pages(self, node: int, offset: int = 0, length: int = 0) -> None:
        """It waits for each page that is being read or written. A length of 0 is to the end."""

    async def look_up(self, name: bytes) -> None:
        """Have it ask us for a name in the top folder."""

    async def expire_names(self, names: list[tuple[int, bytes]]) -> None:
        """Make it look up these (folder, name) pairs again. No handler may await this."""
