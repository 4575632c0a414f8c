"""An inode, as small as it can be: there can be millions."""

import enum
from collections.abc import Iterator

from cachefs.inodes.missing_names import MissingNames
from cachefs.inodes.states import State
from cachefs.model import NEVER, Attrs

ROOT = 1


class PageState(enum.Enum):
    """What the kernel's page cache holds of a node."""

    NONE = enum.auto()
    CURRENT = enum.auto()
    STALE = enum.auto()


class Node:
    """Owns an inode's attributes, and the times at which the source showed them.

    `InodeTable` alone writes its name and its lookup count, and `Lifecycle` alone sets its state.
    """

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
        self.pages = PageState.NONE

    @property
    def attrs(self) -> Attrs:
        return Attrs.unpack(self.packed)

    def route(self) -> tuple["Node", bytes]:
        """The root, or else the first node above that has no name; and the path from there."""
        node, names = self, []
        while node.parent:
            names.append(node.name)
            node = node.parent
        return node, b"/".join(reversed(names))

    def lineage(self) -> Iterator["Node"]:
        """Itself, and the folders above it."""
        yield (node := self)
        while node.parent:
            yield (node := node.parent)

    def set_attrs(self, attrs: Attrs) -> None:
        self.packed = attrs.pack()

    def set_state(self, state: State) -> None:
        self.state = state

    def note_checked(self, asked: float) -> None:
        self.checked = asked

    def vouch(self, asked: float, true_at: float) -> None:
        """After a node was expired, no answer from the client's cache counts, however late."""
        if true_at > self.vouched and (self.vouched > NEVER or true_at == asked):
            self.vouched = true_at

    def set_times(self, checked: float, vouched: float) -> None:
        self.checked, self.vouched = checked, vouched

    def lend_until(self, time: float) -> None:
        self.lent = time

    def note_pages_used(self) -> None:
        """It may be opened from now on."""
        if self.pages is PageState.NONE:
            self.pages = PageState.CURRENT

    def note_pages_stale(self) -> None:
        if self.pages is not PageState.NONE:
            self.pages = PageState.STALE

    def note_pages_dropped(self) -> None:
        self.pages = PageState.CURRENT


class Directory(Node):
    """A folder. Others keep their facts about it under weak keys, so that those go with it."""

    __slots__ = ("__weakref__", "attrs_checked", "children", "listed", "losses", "missing")

    def __init__(self, number: int, packed: bytes) -> None:
        super().__init__(number, packed)
        self.children: dict[bytes, Node] = {}
        self.attrs_checked = NEVER
        self.listed: float | None = None  # when it was scanned, while `children` holds every name
        self.losses = 0  # counts the children that went without being deleted
        self.missing: MissingNames | None = None

    def note_attrs_checked(self, asked: float) -> None:
        self.attrs_checked = asked

    def expire_attrs(self) -> None:
        self.attrs_checked = NEVER

    def note_listed(self, asked: float) -> None:
        self.listed = asked

    def expire_listing(self) -> None:
        """Its names still do while the source is away."""
        self.listed = None if self.listed is None else NEVER

    def forget_listing(self) -> None:
        self.listed = None

    def note_loss(self) -> None:
        """This voids a scan that is under way."""
        self.losses += 1

    def note_unknown_name(self) -> None:
        """The source may have a name here that `children` lacks."""
        self.forget_listing()
        self.note_loss()

    def missing_names(self) -> MissingNames:
        self.missing = self.missing or MissingNames()
        return self.missing


Name = tuple[Directory, bytes]
