"""An inode, as small as it can be: there can be millions.

Its fields are in C, where the fast path reads them too: native/_native.pyi describes them. Its
attributes and its name lie in its record in the journal, and nowhere else.
"""

import enum
from collections.abc import Iterator

from cachefs.inodes.missing_names import MissingNames
from cachefs.inodes.states import State
from cachefs.model import NEVER, Attrs
from cachefs.native._native import Folder, Inode, NodeSet

ROOT = 1
STATES = tuple(State)  # their places here are in the journal


class PageState(enum.IntEnum):
    """What the kernel's page cache holds of a node."""

    NONE = 0
    CURRENT = 1
    STALE = 2


_PAGE_STATES = tuple(PageState)


class Node(Inode):
    """Owns an inode's attributes, and the times at which the source showed them.

    `InodeTable` alone gives it a name, and `Lifecycle` alone sets its state. The fast path may add
    to `lookups` and move its times forward at any moment, unless its name has been taken back.
    """

    __slots__ = ()
    parent: "Directory | None"

    @property
    def attrs(self) -> Attrs:
        return Attrs.unpack(self.packed)

    @property
    def state(self) -> State:
        """Only a regular file has others than STABLE."""
        return STATES[self._state]

    @property
    def pages(self) -> PageState:
        return _PAGE_STATES[self._pages]

    def route(self) -> tuple["Node", bytes]:
        """The root, or else the first node above that has no name; and the path from there."""
        node, names = self, []
        while folder := node.parent:
            names.append(node.name)
            node = folder
        return node, b"/".join(reversed(names))

    def lineage(self) -> Iterator["Node"]:
        """Itself, and the folders above it."""
        yield (node := self)
        while node.parent:
            yield (node := node.parent)

    def set_attrs(self, attrs: Attrs) -> None:
        self._set_packed(attrs.pack())

    def set_state(self, state: State) -> None:
        self._set_state(STATES.index(state))

    def note_pages_used(self) -> None:
        """It may be opened from now on."""
        if self._pages == PageState.NONE:
            self._set_pages(PageState.CURRENT)

    def note_pages_stale(self) -> None:
        if self._pages != PageState.NONE:
            self._set_pages(PageState.STALE)

    def note_pages_dropped(self) -> None:
        self._set_pages(PageState.CURRENT)


class Directory(Node, Folder):
    """A folder. Others keep their facts about it under weak keys, so that those go with it."""

    __slots__ = ("__weakref__", "listed", "losses", "missing")
    children: "NodeSet[bytes, Node]"

    def __init__(self, number: int, packed: bytes) -> None:
        self.listed: float | None = None  # when it was scanned, while `children` holds every name
        self.losses = 0  # counts the children that went without being deleted
        self.missing: MissingNames | None = None

    def expire_attrs(self) -> None:
        self.note_attrs_checked(NEVER)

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
