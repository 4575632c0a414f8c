"""What outlives a daemon: records in shared memory, and descriptors that the keepers hold.

The base classes keep nothing, which serves a file system with no mount. docs/formats.md describes
the layout. A change to a record needs a new `HANDOVER`. One before `OLDEST_HANDOVER` is refused.
"""

import enum
import pickle
import struct
from collections.abc import Iterator, Sequence
from typing import Any

HANDOVER, OLDEST_HANDOVER = 5, 2
OPENED = struct.Struct("=QQIII")  # as in native/src/journal/pending.c: request, node, uid, gid, pid
DEVICE = "device"  # the name of the mount's /dev/fuse in the fd store
_PICKLE_PROTOCOL = 4


class Kind(enum.IntEnum):
    # The fast path writes these, as in native/src/journal/journal.h.
    REQUEST = 1
    INTENT = 2
    TICKET = 3
    OPEN_FILE = 4
    OPEN_FOLDER = 5
    NATIVE = 6
    BACKING = 7
    SHARED_FLOCK = 8
    # Python writes these, and most intents.
    NODE = 9
    NUMBERS = 10
    FILE = 11
    LOCAL_BYTES = 12
    HANDLE = 13
    DESCRIPTOR = 14
    LISTED = 15
    LOCKS = 16
    SENT_BACK = 17
    NOTE = 18
    CHANGER = 19
    LOST_LOCKS = 20  # by the serial of their descriptor
    UNKEPT_BYTES = 21  # by node
    CHUNKS = 22  # by node: see native/src/index/chunk_maps.c


class Note(enum.IntEnum):
    """The keys of `Kind.NOTE`."""

    CONNECTION = 1
    SOURCE = 2
    DEVICES = 3
    CLOCKS = 4
    COUNTERS = 5
    CLEAN_RUN = 6
    TTL = 7
    PASSTHROUGH = 8
    NOTIFIER = 9


class Journal:
    """Any thread may call it, and no call waits."""

    generation = 0  # how many daemons came before this one

    def put(self, kind: Kind, key: int, data: bytes | bytearray) -> None:
        pass

    def get(self, kind: Kind, key: int) -> bytes | None:
        return None

    def drop(self, kind: Kind, key: int) -> None:
        pass

    def patch_chunks(self, node: int, file: int, count: int, start: int, states: bytes) -> bool:
        """Change a node's chunk map in place. False if it needs all `count` states."""
        return True

    def drop_chunks(self, node: int) -> None:
        pass

    def keys(self, kind: Kind) -> Sequence[int]:
        return ()

    def inherited_references(self, node: int) -> int:
        """Those that the kernel had when this daemon started."""
        return 0

    def save(self, kind: Kind, key: int, values: object) -> None:
        """Built-in types only, which every later release can read."""
        self.put(kind, key, pickle.dumps(values, _PICKLE_PROTOCOL))

    def load(self, kind: Kind, key: int) -> Any:
        return None if (data := self.get(kind, key)) is None else pickle.loads(data)

    def load_all(self, kind: Kind) -> Iterator[tuple[int, Any]]:
        return ((key, self.load(kind, key)) for key in self.keys(kind))


class FdStore:
    """Any thread may call it."""

    def hold(self, name: str, fd: int) -> None:
        """It must stay open until `let_go`. This never waits."""

    def let_go(self, *names: str) -> None:
        """Blocks until ours are the only copies, so that our closes are the last."""

    def inherit(self, name: str) -> int | None:
        """The descriptor that an earlier daemon had under this name. It stays held."""
        return None

    def drop_unclaimed(self) -> None:
        """Close those that nobody has inherited. Blocks."""
