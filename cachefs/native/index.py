"""What the C front may answer by itself. This base class is a front that relays everything."""

from typing import NamedTuple

# A handle is a number and these tags, as in native/common.h.
FH_NUMBER = (1 << 32) - 1
FH_NATIVE, FH_READ_ONLY, FH_PASSTHROUGH = 1 << 32, 1 << 33, 1 << 34
FH_BITS = 35

# What a grant allows besides reads, as in native/grants.h.
MAY_OPEN = 1  # answer read-only opens
MAY_PASS = 2  # pass them through
MAY_STAT = 4  # answer for the attributes
MAY_SHARE_LOCK = 8  # answer a request for a shared flock
HELD = 16  # Python has handles, so the cache file stays

MAX_IDENTITIES = 32  # as in native/passes.h


def joined_to(fh: int, native: int) -> int:
    """A write-only handle that keeps a native one open: see `native_part` in native/common.h."""
    return fh | FH_PASSTHROUGH | (native & FH_NUMBER) << FH_BITS if native else fh


def native_part(fh: int) -> int:
    if fh & FH_NATIVE:
        return fh
    return fh >> FH_BITS | FH_NATIVE if fh & FH_PASSTHROUGH else 0


class Delegation(NamedTuple):
    file: int = 0
    opens: int = 0
    passthrough: bool = False


class Counters(NamedTuple):
    hits: int = 0
    hit_bytes: int = 0
    misses: int = 0
    miss_bytes: int = 0
    passthrough_opens: int = 0
    cached_opens: int = 0
    cached_open_bytes: int = 0


_NONE = Delegation()


class Index:
    """Only `open_backing` and `close_unused` wait for the disk. Times are trio's."""

    passthrough = False

    def __init__(self) -> None:
        self._unread: dict[int, int] = {}

    def delegate(
        self, node: int, file: int, packed: bytes, flags: int, until: float, chunks: bytes | None
    ) -> None:
        """Serve a node from a cache file: the ready `chunks`, or all if None.

        `packed` holds its attributes, which are valid `until` then.
        """
        if flags & HELD:
            self._unread.setdefault(node, 0)
        else:
            self._unread.pop(node, None)

    def recall(self, node: int) -> Delegation:
        """End a node's grant, and return how it stood. Its native handles read on."""
        self._unread.pop(node, None)
        return _NONE

    def revoke(self, file: int) -> bool:
        """End every grant on a cache file. Fails while one has handles."""
        return True

    def withdraw(self, file: int) -> None:
        """Send all further opens and reads of a cache file to Python."""

    def note_changing(self, file: int, is_changing: bool) -> None:
        """While we change a cache file, its open seal is no sign of damage. Any thread may call."""

    def doubt_until(self, until: float) -> None:
        """Answer nothing but reads for a node whose attributes are valid no longer than that."""

    def delegation(self, node: int) -> Delegation:
        return _NONE

    def count_fetched(self, node: int, size: int) -> int:
        """Change the bytes that were fetched for a node's handles and not read yet.

        Reading those is no hit, even if the fetch was ahead. Returns how many there were.
        """
        if (before := self._unread.get(node)) is not None:
            self._unread[node] = max(0, before + size)
        return before or 0

    def open(self, node: int, backing: object = None) -> int:
        """Open a native handle, whose reads and release Python never sees. 0 if it cannot.

        A node's first passed-through handle needs a `backing`.
        """
        return 0

    def open_backing(self, file: int) -> object:
        return None

    def close_unused(self) -> None:
        """Close the cache files that the front no longer reads."""

    def node_of(self, fh: int) -> int:
        return 0

    def take_use(self, file: int) -> float:
        """When a native handle last closed, if that was not collected yet; else 0."""
        return 0

    def take_uses(self) -> list[tuple[int, float]] | None:
        """A bounded batch of such files and times, which may be empty. None once all are taken."""
        return None

    def open_files(self) -> list[int]:
        """The cache file of each native handle."""
        return []

    def open_nodes(self) -> list[int]:
        """The nodes that have native handles."""
        return []

    def take_passed(self) -> list[int]:
        """The cache files that were passed through since the last call."""
        return []

    def counters(self) -> Counters:
        return Counters()

    def offer_names(self, folder: int, names: list[tuple[bytes, int]], until: float) -> None:
        """Answer lookups of these names while their nodes' grants allow, and renew those."""

    def take_back_name(self, folder: int, name: bytes) -> tuple[int, float]:
        """End the offer. Returns how many references it gave, and how long the last will hold."""
        return 0, 0

    def lent_nodes(self) -> list[int]:
        """The nodes whose names the kernel may still hold from an offer."""
        return []

    def relay_lookups(self, thread: int) -> None:
        """Answer none for this thread until its next open."""

    def take_busy_folders(self) -> list[tuple[int, int]]:
        """The folders in which lookups were answered since the last call, and about how many."""
        return []

    def require_passes(self) -> None:
        """Before any grant: answer lookups and opens only as the calls below allow."""

    def bind_caller(self, thread: int, uid: int, gid: int, identity: int, until: float) -> None:
        """An identity is a number from 1 to MAX_IDENTITIES."""

    def let_enter(self, identity: int, folder: int, packed: bytes, until: float) -> None:
        """Answer its lookups of this folder's name."""

    def add_reader(self, node: int, identity: int, until: float) -> None:
        """Answer its lookups and opens of this file, while its grant and attributes last."""

    def clear_passes(self) -> None:
        """Undo all of the last three calls."""

    def stall_age(self) -> int:
        return 0

    def keep_off_disk(self, off: bool) -> None:
        """Relay every read and open, also those that now wait for the disk."""
