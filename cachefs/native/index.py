"""What the fast path may answer without Python.

As in NFSv4, a delegation lets another party answer for a file until it is recalled. Here it names
a node, its cache file and the chunks that are ready. The node itself says for how long.
"""

import enum
import math
import time
from typing import NamedTuple

import trio

from cachefs.model import Identity
from cachefs.native import _native
from cachefs.native.table import SharedTable

# A handle is a number and these tags, as in native/src/common.h.
FH_NUMBER = (1 << 32) - 1
FH_NATIVE, FH_READ_ONLY, FH_PASSTHROUGH = 1 << 32, 1 << 33, 1 << 34
FH_BITS = 35

# What a delegation allows besides reads, as in native/src/index/delegations.h.
MAY_OPEN = 1  # answer read-only opens
MAY_PASS = 2  # pass them through
MAY_STAT = 4  # answer for the attributes
MAY_SHARE_LOCK = 8  # answer a request for a shared flock
HELD = 16  # Python has handles, so the cache file stays

# What the fast path may do with a node, as in native/src/index/node.h.
CURRENT = 1  # rely on its attributes and times
NAMED = 2  # answer lookups of its name, and renew it
LASTING = 4  # take it for immutable

MAX_IDENTITIES = 32  # as in native/src/index/access.h


def joined_to(fh: int, native: int) -> int:
    """A write-only handle that holds a native one open: see native/src/common.h."""
    return fh | FH_PASSTHROUGH | (native & FH_NUMBER) << FH_BITS if native else fh


def native_part(fh: int) -> int:
    if fh & FH_NATIVE:
        return fh
    return fh >> FH_BITS | FH_NATIVE if fh & FH_PASSTHROUGH else 0


class Reach(enum.IntEnum):
    """What a delegation lets the fast path read, as in native/src/index/delegations.h."""

    ALL_CHUNKS = 0
    READY_CHUNKS = 1  # by the node's chunk map in the journal
    NO_CHUNKS = 2


class Delegation(NamedTuple):
    file: int = 0
    opens: int = 0
    passthrough: bool = False


class Counters(NamedTuple):
    hits: int
    hit_bytes: int
    misses: int
    miss_bytes: int
    passthrough_opens: int
    cached_opens: int
    cached_open_bytes: int


def _monotonic(until: float) -> float:
    return until - trio.current_time() + time.monotonic()


class Index:
    """Owns the tables in src/index/: nodes, delegations, and on a shared mount the access cache.

    Only `open_backing` and `close_unused` wait for the disk. Times are trio's.
    """

    _clock_offset = -math.inf
    passthrough = False
    refusal = 0  # the errno with which the kernel refused passthrough

    def __init__(self) -> None:
        self.shared = SharedTable()  # what the preload library may hand out

    def take_use(self, file: int) -> float:
        """When a cache file was last opened without Python, or 0. Each use is told once."""
        return max(_native.take_use(file), self.shared.take_use(file))

    def take_uses(self) -> list[tuple[int, float]] | None:
        """The same for some files. None at the end of a pass over all."""
        ours, shared = _native.take_uses(), self.shared.take_uses()
        return ours if shared is None else [*(ours or ()), *shared]

    def note_passthrough(self, refusal: int) -> None:
        self.refusal, self.passthrough = refusal, not refusal

    def set_terms(self, ttl: float, doubted_before: float, vouch_seconds: float) -> None:
        """How long answers hold. The threads' clock is never ahead of trio's."""
        self._clock_offset = max(self._clock_offset, trio.current_time() - time.monotonic())
        _native.set_terms(ttl, doubted_before, vouch_seconds, self._clock_offset)

    def offer(self, node: _native.Inode, offers: int) -> None:
        node.offer(offers, LASTING)

    def delegate(self, node: int, file: int, packed: bytes, flags: int, reach: Reach) -> None:
        """Serve this version of a node from a cache file."""
        _native.delegate(node, file, packed, flags, reach)

    def recall(self, node: int) -> Delegation:
        """End a node's delegation, and return how it stood. Its native handles read on."""
        return tuple.__new__(Delegation, _native.recall(node))

    def delegation(self, node: int) -> Delegation:
        return tuple.__new__(Delegation, _native.delegation(node))

    def open(self, node: int, backing: object = None) -> int:
        """Open a native handle, whose reads and release Python never sees. 0 if it cannot.

        A node's first passed-through handle needs a `backing`.
        """
        return _native.open(node, backing)

    def count_fetched(self, node: int, size: int) -> int:
        """Change the bytes that were fetched for a node's handles and not read yet.

        Reading those is no hit, even if the fetch was ahead. Returns how many there were.
        """
        return _native.count_fetched(node, size)

    def counters(self) -> Counters:
        return Counters(*_native.counters())

    def bind_caller(self, thread: int, uid: int, gid: int, identity: int, until: float) -> None:
        """An identity is a number from 1 to MAX_IDENTITIES."""
        _native.bind_caller(thread, uid, gid, identity, _monotonic(until))

    def let_enter(self, identity: int, folder: int, until: float) -> None:
        """Answer its lookups of this folder's name."""
        _native.let_enter(identity, folder, _monotonic(until))

    def add_reader(self, node: int, identity: int, until: float) -> None:
        """Answer its lookups and opens of this file, while its delegation and attributes last."""
        _native.add_reader(node, identity, _monotonic(until))

    def last_reader(self, node: int) -> Identity | None:
        """Whom the source last let open a cached file."""
        found = _native.last_reader(node)
        return found and Identity(found[0], found[1], tuple(found[2]))

    # These need no translation. _native.pyi describes them.
    permit_fetch = staticmethod(_native.permit_fetch)
    end_fetch_permit = staticmethod(_native.end_fetch_permit)
    delegate_unchecked = staticmethod(_native.delegate_unchecked)
    revoke = staticmethod(_native.revoke)
    withdraw = staticmethod(_native.withdraw)
    use_folder = staticmethod(_native.use_folder)
    open_backing = staticmethod(_native.open_backing)
    close_unused = staticmethod(_native.close_unused)
    node_of = staticmethod(_native.node_of)
    open_files = staticmethod(_native.open_files)
    open_nodes = staticmethod(_native.open_nodes)
    take_passed = staticmethod(_native.take_passed)
    serve_nodes = staticmethod(_native.serve_nodes)
    relay_thread = staticmethod(_native.relay_thread)
    take_busy_folders = staticmethod(_native.take_busy_folders)
    define_identity = staticmethod(_native.define_identity)
    require_passes = staticmethod(_native.require_passes)
    clear_passes = staticmethod(_native.clear_passes)
    keep_one_copy = staticmethod(_native.keep_one_copy)
    stall_age = staticmethod(_native.stall_age)
    keep_off_disk = staticmethod(_native.keep_off_disk)


class RelayingIndex(Index):
    """For --no-fast-path: it delegates nothing, so the threads relay every request."""

    def delegate(self, node: int, file: int, packed: bytes, flags: int, reach: Reach) -> None:
        if flags & HELD:  # an entry that allows nothing, for `count_fetched`
            super().delegate(node, 0, packed, HELD, Reach.NO_CHUNKS)
        else:
            self.recall(node)

    def open(self, node: int, backing: object = None) -> int:
        return 0

    def offer(self, node: _native.Inode, offers: int) -> None:
        pass


class UnmountedIndex(RelayingIndex):
    """For a cache that nobody has mounted, so that none of its files is in use.

    A daemon may trim such a cache, whose file ids must not be taken for those of its own.
    """

    revoke = staticmethod(lambda file: True)
    withdraw = staticmethod(lambda file: None)
    close_unused = staticmethod(lambda: None)
    take_use = staticmethod(lambda file: 0.0)
    take_uses = staticmethod(lambda: None)
    open_files = take_passed = staticmethod(lambda: list[int]())
