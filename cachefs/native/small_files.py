"""Small files on their way, as in src/transfer/small_files.h, and the opens that wait for them."""

import array
import os
from typing import NamedTuple, NewType

import trio

from cachefs.native import _native, engine

# It holds one file's bytes, for as long as Python or an order refers to it.
Body = NewType("Body", object)

MOST_COLD_FETCHES = 512
WAITING, READING, ARRIVED, FAILED = range(4)
HAS_REAL_INODE, ASKS_FOR_STAMPS, READS_DIRECTLY, CHECKS_AT_CLOSE = 1, 2, 4, 8

new_body = _native.new_small_file
end = _native.end_small_file
state_of = _native.small_file_state
use_of = _native.small_file_use
bytes_of = _native.small_file_bytes
fill = _native.fill_small_file
read = _native.read_small_files
add_open = _native.add_small_open
send_opens_on = _native.send_small_opens_on
send_open_on = _native.send_open_on
keep_open_log = _native.keep_open_log
take_open_log = _native.take_open_log

# An errno or 0, and the hash and the first bytes of the file.
Outcome = tuple[int, int, bytes]
# The request, its node, and its caller's pid, uid and gid.
ColdOpen = tuple[int, int, int, int, int]
# Its body, node, cache file, path and packed attributes, and when it began.
ColdFetch = tuple[Body, int, int, bytes, bytes, float]


class Totals(NamedTuple):
    """Since they were last taken. The first two are of the reads that nobody awaited."""

    fetched_bytes: int
    fetch_seconds: float
    opens: int
    open_bytes: int


def take_totals() -> Totals:
    return Totals(*_native.take_small_totals())


def receive(socket: int, bodies: list[Body], digests: list[int]) -> list[int]:
    """Each arrives with the socket's next bytes, or fails. It blocks.

    Returns 0 or an errno for each. EBADMSG is for another hash, and any other ends the stream.
    """
    return _native.receive_small_files(socket, bodies, array.array("Q", digests).tobytes())


async def store(bodies: list[Body]) -> list[Outcome]:
    """Make their cache files. Raises `DiskHung`."""
    outcomes: list[Outcome] = await engine.outcome(_native.store_small_files(bodies))
    return outcomes


async def hash_stored(bodies: list[Body]) -> list[Outcome]:
    """Read their cache files, which must be sealed and of their size. Raises `DiskHung`."""
    outcomes: list[Outcome] = await engine.outcome(_native.hash_small_files(bodies))
    return outcomes


class ColdOpenQueue:
    """Owns the list of src/fuse/cold_opens.c. Whoever takes an open adds or sends it on."""

    def __init__(self) -> None:
        self._bell = _native.start_cold_opens()

    async def take(self) -> list[ColdOpen]:
        await trio.lowlevel.wait_readable(self._bell)
        return _native.take_cold_opens()


class ColdFetchQueue:
    """Owns the bell of src/fuse/cold_fetches.c, whose header describes these calls."""

    add_id = staticmethod(_native.add_fetch_id)
    allow = staticmethod(_native.allow_fetches)
    take = staticmethod(_native.take_cold_fetches)

    def __init__(self, source_root: int) -> None:
        self._bell = _native.start_cold_fetches(source_root)

    async def wait(self) -> None:
        await trio.lowlevel.wait_readable(self._bell)
        os.eventfd_read(self._bell)
