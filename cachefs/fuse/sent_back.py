"""The threads whose last call got ESTALE, so that what they ask next is probably its second try.

A second try follows a folder that has moved, as the kernel gives no third. But FUSE does not say
where a call ends, and a later change must not land in such a folder. So a change counts as a second
try only if it fits the request that was sent back, and the lookups since.
"""

import enum
import stat
import time
from dataclasses import dataclass, field

from cachefs.inodes.node import Node
from cachefs.journal import Journal, Kind
from cachefs.native.index import Index

_SECOND_TRY_SECONDS = 5.0
_MOST_PATHS = 2  # of a rename or a link


class Call(enum.Enum):
    """What a request tells of the system call behind it."""

    ON_HANDLE = enum.auto()  # the kernel does not repeat these
    QUERY = enum.auto()  # it changes nothing
    WALK = enum.auto()  # a step on the path of any call
    OPEN = enum.auto()
    CHANGE = enum.auto()
    UNKNOWN = enum.auto()  # an earlier daemon sent it back


@dataclass(slots=True)
class SentBack:
    call: Call
    name: bytes  # that the request was about, if any
    is_opening: bool
    looked_up: int = 0  # the last node that a lookup has given it since
    # The names at which a path has ended since: missing ones, and those of files.
    ends: set[tuple[int, bytes]] = field(default_factory=set)
    until: float = field(default_factory=lambda: time.monotonic() + _SECOND_TRY_SECONDS)

    def fits_names(self, *names: bytes) -> bool:
        """A walk to the folders has a retry of its own, so one of these names was sent back."""
        is_same = self.call in (Call.WALK, Call.CHANGE) and self.name in names
        return is_same or self.call is Call.UNKNOWN

    def fits_create(self, folder: int, name: bytes) -> bool:
        return self.call is not Call.QUERY and self.ends <= {(folder, name)}

    def fits_node(self, node: int, is_open: bool) -> bool:
        """An open has one retry for all its steps. A path through /proc needs no lookup."""
        if self.call is Call.UNKNOWN:
            return True
        if self.call is Call.QUERY or not (is_open or self.call is Call.CHANGE):
            return False
        if self.looked_up == node:
            return len(self.ends) <= 1
        return self.call is not Call.WALK and not self.ends


class SentBacks:
    """Owns what each such thread has asked since. The threads outlive the daemon."""

    def __init__(self, journal: Journal) -> None:
        self._journal = journal
        self._threads: dict[int, SentBack] = {}
        for thread, (is_opening, looked_up, _) in journal.load_all(Kind.SENT_BACK):
            self._set(thread, SentBack(Call.UNKNOWN, b"", is_opening, looked_up))

    def get(self, thread: int) -> SentBack | None:
        if (found := self._threads.get(thread)) and found.until <= time.monotonic():
            self.end(thread)
        return self._threads.get(thread)

    def add(self, thread: int, call: Call, name: bytes) -> None:
        self.end(thread)
        while self._threads and not self.get(next(iter(self._threads))):
            pass
        self._set(thread, SentBack(call, name, call is Call.OPEN))

    def before_lookup(self, thread: int, folder: int, name: bytes) -> SentBack | None:
        """Once all paths of its call have ended, another name begins a new call."""
        if (found := self.get(thread)) and (folder, name) not in found.ends:
            paths = 1 if found.call in (Call.QUERY, Call.OPEN) else _MOST_PATHS
            if len(found.ends) >= paths:
                self.end(thread)
        return self.get(thread)

    def note_lookup(self, thread: int, folder: int, name: bytes, node: Node | None) -> None:
        if found := self.get(thread):
            found.is_opening &= node is not None
            found.looked_up = node.id if node else 0
            goes_on = node and stat.S_IFMT(node.attrs.mode) in (stat.S_IFDIR, stat.S_IFLNK)
            if not goes_on:
                found.ends.add((folder, name))
            self._set(thread, found)

    def end(self, thread: int) -> None:
        """An open or a change that succeeds is its call's last request."""
        if self._threads.pop(thread, None):
            Index.relay_thread(thread, False)
            self._journal.drop(Kind.SENT_BACK, thread)

    def _set(self, thread: int, value: SentBack) -> None:
        self._threads[thread] = value
        Index.relay_thread(thread, True)  # its lookups prepare the second try, and its open ends it
        self._journal.save(Kind.SENT_BACK, thread, (value.is_opening, value.looked_up, value.until))
