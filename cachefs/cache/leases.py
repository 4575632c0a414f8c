"""What the fast path may answer for. This base class is a mount without one."""

from typing import NamedTuple

# A handle is a number and these tags, as in fastpath.h.
FH_NUMBER = (1 << 36) - 1
FH_NATIVE, FH_READ_ONLY, FH_PASSTHROUGH = 1 << 36, 1 << 37, 1 << 38
FH_PID_SHIFT = 40

MAY_OPEN = 1  # answer read-only opens
MAY_PASS = 2  # pass opens through
HELD = 4  # Python has handles, which rules out passthrough
UNSTAMPED = 8  # only the size is sure, so Python answers for the attributes


class LeaseState(NamedTuple):
    file: int = 0
    opens: int = 0
    passthrough: bool = False


class Counters(NamedTuple):
    hits: int = 0
    hit_bytes: int = 0
    misses: int = 0
    miss_bytes: int = 0
    passthrough_opens: int = 0


_NO_LEASE = LeaseState()


class Leases:
    passthrough = False

    def __init__(self) -> None:
        self._debts: dict[int, int] = {}

    def grant(
        self, node: int, file: int, packed: bytes, flags: int, chunks: bytearray | None
    ) -> bool:
        """Serve a node from a cache file: the ready `chunks`, or all if None.

        `packed` holds its attributes. Returns whether the node is passed through now.
        """
        if flags & HELD:
            self._debts.setdefault(node, 0)
        else:
            self._debts.pop(node, None)
        return False

    def revoke(self, file: int) -> bool:
        """End every lease on a cache file. Fails while one has handles."""
        return True

    def withdraw(self, file: int) -> None:
        """Send all further opens and reads of a cache file to Python."""

    def forget(self, node: int) -> None:
        """End a node's lease. If it has handles, they read on and only new opens stop."""
        self._debts.pop(node, None)

    def owe(self, node: int, size: int) -> int:
        """Change the bytes that were fetched for a node's handles and not read yet.

        Reading those is no hit, even if the fetch was ahead. Returns how many there were.
        """
        if (before := self._debts.get(node)) is not None:
            self._debts[node] = max(0, before + size)
        return before or 0

    def state(self, node: int) -> LeaseState:
        return _NO_LEASE

    def open(self, node: int) -> int:
        """Open a native handle, whose reads and release Python never sees. 0 if it cannot."""
        return 0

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

    def take_passed(self) -> list[int]:
        """The cache files that were passed through since the last call."""
        return []

    def counters(self) -> Counters:
        return Counters()

    def offer_names(self, folder: int, names: list[tuple[bytes, int]], seconds: float) -> None:
        """Answer lookups of these names for so long, whenever their nodes' leases have MAY_OPEN."""

    def take_back_name(self, folder: int, name: bytes) -> int:
        """End the offer. Returns how many references it gave the kernel."""
        return 0

    def take_busy_folders(self) -> list[tuple[int, int]]:
        """The folders in which lookups were answered since the last call, and about how many."""
        return []
