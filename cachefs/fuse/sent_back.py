"""The threads whose last call got ESTALE, so that what they ask next is probably its second try.

A second try follows a folder that has moved, as the kernel gives no third. But FUSE does not say
where a call ends, and a later change must not land in such a folder. A second try looks up each
name of its path anew. So a request counts as one only if it lies on that walk, and if its kind and
name fit the request that was sent back.
"""

import contextlib
import enum
import errno
import stat
import time
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

from pyfuse3 import FUSEError

from cachefs.inodes.inodes import Inodes
from cachefs.inodes.node import ROOT, Directory, Node
from cachefs.journal import Journal, Kind
from cachefs.native.index import Index

_SECOND_TRY_SECONDS = 5.0


class Call(enum.Enum):
    """What a request tells of the system call behind it."""

    LOOKUP = enum.auto()
    READLINK = enum.auto()
    QUERY = enum.auto()
    OPEN_TO_READ = enum.auto()
    OPEN_TO_WRITE = enum.auto()
    CREATE = enum.auto()
    CHANGE_NAME = enum.auto()
    CHANGE_ATTRS = enum.auto()


_STEPS = Call.LOOKUP, Call.READLINK  # on the path of any call
_OPENS = Call.OPEN_TO_READ, Call.OPEN_TO_WRITE


class Request(NamedTuple):
    """One that the kernel repeats after ESTALE. It does not repeat calls on a handle."""

    call: Call
    nodes: tuple[int, ...]  # for a name, its folder
    names: tuple[bytes, ...] = ()


@dataclass(slots=True)
class SentBack:
    first: Request | None  # None if an earlier daemon sent it back
    is_opening: bool
    looked_up: int = 0  # the last node that a lookup has given it since
    # The nodes above the first request, and those that the walk has reached from them since.
    walked: set[int] = field(default_factory=set)
    may_start_anywhere: bool = False  # the first request's node does not tell its path
    moved: set[int] = field(default_factory=set)  # the folders above it that had left their names
    # The names at which a path has ended since: missing ones, and those of files.
    ends: set[tuple[int, bytes]] = field(default_factory=set)
    is_over: bool = False  # so only its lookups in the `moved` folders still follow those
    until: float = field(default_factory=lambda: time.monotonic() + _SECOND_TRY_SECONDS)

    def is_past_its_paths(self, folder: int, name: bytes) -> bool:
        """A rename and a link have two."""
        may_have_two = not self.first or self.first.call in (Call.LOOKUP, Call.CHANGE_NAME)
        return (folder, name) not in self.ends and len(self.ends) > may_have_two

    def fits(self, request: Request) -> bool:
        """An open has one retry for all its steps. For any other call, the walk has its own."""
        if not (first := self.first):
            return True
        is_an_opens = first.call in (*_STEPS, *_OPENS, Call.CREATE)
        match request.call:
            case Call.CHANGE_NAME:
                has_the_name = not set(first.names).isdisjoint(request.names)
                return has_the_name and first.call in (Call.LOOKUP, Call.CHANGE_NAME)
            case Call.CREATE:
                return is_an_opens and self.ends <= {(request.nodes[0], request.names[0])}
            case Call.OPEN_TO_WRITE:
                return is_an_opens and self._ends_at(request.nodes[0], first)
            case Call.CHANGE_ATTRS:
                return first.call is Call.CHANGE_ATTRS and self._ends_at(request.nodes[0], first)
        return True

    def _ends_at(self, node: int, first: Request) -> bool:
        """A path through /proc or a bind mount needs no lookup."""
        if self.looked_up == node:
            return len(self.ends) <= 1
        return not self.ends and node in first.nodes


class SentBacks:
    """Owns what each such thread has asked since. The threads outlive the daemon."""

    def __init__(self, journal: Journal, inodes: Inodes) -> None:
        self._journal, self._nodes, self._paths = journal, inodes.table.nodes, inodes.paths
        self._threads: dict[int, SentBack] = {}
        for thread, (is_opening, looked_up, _) in journal.load_all(Kind.SENT_BACK):
            self._set(thread, SentBack(None, is_opening, looked_up, may_start_anywhere=True))

    def get(self, thread: int) -> SentBack | None:
        """Unless its call is known to be over."""
        return found if (found := self._threads.get(thread)) and not found.is_over else None

    @contextlib.contextmanager
    def trying(self, thread: int, request: Request) -> Iterator[bool]:
        """Yields whether the request may be part of a second try, and notes if it is sent back."""
        node = self._nodes.get(request.nodes[0])
        folder = node if isinstance(node, Directory) else node and node.parent
        try:
            yield thread in self._threads and self._is_second_try(thread, request)
        except FUSEError as error:
            if error.errno == errno.ESTALE:
                self._add(thread, request, folder)
            raise

    def off_the_walk(self, thread: int, request: Request) -> list[Directory]:
        """The folders of a supposed second try that it has not reached anew.

        It may be another call with two paths, of which the last call had only one.
        """
        found, folders = self._threads[thread], []
        for node in filter(None, map(self._nodes.get, request.nodes)) if found.first else ():
            if node.id not in found.walked and found.moved.isdisjoint(n.id for n in node.lineage()):
                folders.append(node if isinstance(node, Directory) else node.parent)
        return list(filter(None, folders))

    def note_lookup(
        self, thread: int, at: tuple[int, bytes], node: Node | None, fits: bool
    ) -> None:
        if found := self.get(thread):
            found.is_opening &= node is not None
            found.looked_up = node.id if node else 0
            if node and fits:
                found.walked.add(node.id)
            if not (node and stat.S_IFMT(node.attrs.mode) in (stat.S_IFDIR, stat.S_IFLNK)):
                found.ends.add(at)
            self._set(thread, found)

    def note_over(self, thread: int) -> None:
        """mkdir and the like get no second try for the lookup of their name.

        So the thread's lookups go on following the folders that were known to have moved.
        """
        if (found := self._threads.get(thread)) and found.moved:
            found.is_over = True
            self._journal.drop(Kind.SENT_BACK, thread)
        else:
            self.end(thread)

    def end(self, thread: int) -> None:
        if self._threads.pop(thread, None):
            Index.relay_thread(thread, False)
            self._journal.drop(Kind.SENT_BACK, thread)

    def expire(self) -> None:
        now = time.monotonic()
        for thread in [thread for thread, each in self._threads.items() if each.until <= now]:
            self.end(thread)

    def _is_second_try(self, thread: int, request: Request) -> bool:
        found, is_lookup = self._threads[thread], request.call is Call.LOOKUP
        if is_lookup and found.is_past_its_paths(request.nodes[0], request.names[0]):
            self.note_over(thread)
            found.is_over = True
        is_in_moved = any(node.id in found.moved for node in self._above(request))
        if found.is_over:
            return is_lookup and is_in_moved
        may_start = found.may_start_anywhere and (is_lookup or not found.first)
        is_on_the_walk = may_start or not found.walked.isdisjoint(request.nodes)
        return (is_in_moved or is_on_the_walk) and found.fits(request)

    def _add(self, thread: int, request: Request, folder: Node | None) -> None:
        """`folder` is the first node's from before the request, which may have taken its name."""
        above = [*self._above(request), *(folder.lineage() if folder else ())]
        self._set(thread, found := SentBack(request, request.call in _OPENS))
        found.walked = {ROOT, *request.nodes, *(node.id for node in above)}
        found.moved = {node.id for node in above if self._has_moved(node)}
        # A file may have other names.
        found.may_start_anywhere = not folder or request.call in (*_OPENS, Call.CHANGE_ATTRS)

    def _above(self, request: Request) -> Iterator[Node]:
        for node in filter(None, map(self._nodes.get, request.nodes)):
            yield from node.lineage()

    def _has_moved(self, node: Node) -> bool:
        is_lost = not node.parent and node.id != ROOT
        return isinstance(node, Directory) and (is_lost or self._paths.has_lost_a_name(node))

    def _set(self, thread: int, value: SentBack) -> None:
        self._threads[thread] = value
        Index.relay_thread(thread, True)  # its lookups prepare the second try, and its open ends it
        self._journal.save(Kind.SENT_BACK, thread, (value.is_opening, value.looked_up, value.until))
