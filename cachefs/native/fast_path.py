"""The interfaces that the C code implements."""

import os
import time
from collections.abc import Iterator

import trio

from cachefs.journal import FdStore
from cachefs.model import Page, Read
from cachefs.native import _native
from cachefs.native.index import Counters, Delegation, Index
from cachefs.native.streaks import StreakTerms
from cachefs.system.users import Users

_USERS = "users 1"

start_closer = _native.start_closer


class NativeStreak:
    """A `Streak`."""

    def __init__(self, number: int, terms: StreakTerms) -> None:
        self._number, self.start, self.strayed = number, terms.end, 0
        self.deadline = time.monotonic() + terms.seconds

    @classmethod
    def begin(cls, terms: StreakTerms) -> "NativeStreak | None":
        number = _native.begin_streak(*terms)
        return cls(number, terms) if number >= 0 else None

    @property
    def end(self) -> int:
        return _native.end_of_streak(self._number)

    @property
    def has_written(self) -> bool:
        return self.end > self.start or self.strayed > 0

    def serve(self, fd: int) -> None:
        self.strayed = _native.serve_streak(self._number, fd)

    def stop(self) -> None:
        _native.stop_streak(self._number)

    def take(self) -> list[memoryview]:
        return _native.take_streak(self._number)

    def finish(self, error: int) -> None:
        _native.finish_streak(self._number, error)


class Front:
    """The threads between /dev/fuse and Python."""

    take_payload = staticmethod(_native.take_payload)
    claim_locks = staticmethod(_native.claim_locks)
    unclaim_locks = staticmethod(_native.unclaim_locks)
    watch_closes = staticmethod(_native.watch_closes)
    end_request = staticmethod(_native.end_request)
    unwatch_closes = staticmethod(_native.unwatch_closes)
    try_passthrough = staticmethod(_native.try_passthrough)  # 0, or the errno of its refusal
    stop = staticmethod(_native.stop)

    def __init__(self) -> None:
        self._ended = os.eventfd(0)

    def attach(self, device: int, data: int, descriptors: int) -> None:
        _native.attach(device, data, descriptors)

    def start(self, device: int, pyfuse3: int, extras: int, processors: int) -> None:
        _native.start(device, pyfuse3, extras, self._ended, processors)

    def note_openers(self, fd_store: FdStore) -> Users:
        """From now on it notes there who opens files."""
        if (table := fd_store.inherit(_USERS)) is None:
            fd_store.hold(_USERS, table := _native.new_memory("cachefs-users"))
        users = Users(table)
        _native.note_openers(table)
        return users

    async def wait_until_ended(self) -> None:
        """Returns when the kernel ends the connection. Raises if the threads gave up."""
        await trio.lowlevel.wait_readable(self._ended)
        if code := _native.failure():
            raise RuntimeError(f"requests can no longer be relayed: {os.strerror(code)}")

    async def send_barrier(self, token: int) -> None:
        await trio.to_thread.run_sync(_native.send_barrier, token)


def _monotonic(until: float) -> float:
    return until - trio.current_time() + time.monotonic()


class NativeIndex(Index):
    refusal = 0  # the errno with which the kernel refused passthrough

    def delegate(
        self, node: int, file: int, packed: bytes, flags: int, until: float, chunks: bytes | None
    ) -> None:
        _native.grant(node, file, packed, flags, _monotonic(until), chunks)

    def doubt_until(self, until: float) -> None:
        _native.doubt_until(_monotonic(until))

    def recall(self, node: int) -> Delegation:
        return Delegation(*_native.end(node))

    def delegation(self, node: int) -> Delegation:
        return Delegation(*_native.state(node))

    def open(self, node: int, backing: object = None) -> int:
        return _native.open(node, backing)

    def counters(self) -> Counters:
        return Counters(*_native.counters())

    def offer_names(self, folder: int, names: list[tuple[bytes, int]], until: float) -> None:
        _native.offer_names(folder, names, _monotonic(until))

    def bind_caller(self, thread: int, uid: int, gid: int, identity: int, until: float) -> None:
        _native.bind_caller(thread, uid, gid, identity, _monotonic(until))

    def let_enter(self, identity: int, folder: int, packed: bytes, until: float) -> None:
        _native.let_enter(identity, folder, packed, _monotonic(until))

    def add_reader(self, node: int, identity: int, until: float) -> None:
        _native.add_reader(node, identity, _monotonic(until))

    lent_nodes = staticmethod(_native.lent_nodes)
    relay_lookups = staticmethod(_native.relay_lookups)
    keep_one_copy = staticmethod(_native.keep_one_copy)
    require_passes = staticmethod(_native.require_passes)
    clear_passes = staticmethod(_native.clear_passes)
    revoke = staticmethod(_native.revoke)
    withdraw = staticmethod(_native.withdraw)
    note_changing = staticmethod(_native.note_changing)
    count_fetched = staticmethod(_native.count_fetched)
    open_backing = staticmethod(_native.open_backing)
    close_unused = staticmethod(_native.close_unused)
    node_of = staticmethod(_native.node_of)
    take_use = staticmethod(_native.take_use)
    take_uses = staticmethod(_native.take_uses)
    open_files = staticmethod(_native.open_files)
    open_nodes = staticmethod(_native.open_nodes)
    take_passed = staticmethod(_native.take_passed)
    take_back_name = staticmethod(_native.take_back_name)
    take_busy_folders = staticmethod(_native.take_busy_folders)
    stall_age = staticmethod(_native.stall_age)
    keep_off_disk = staticmethod(_native.keep_off_disk)


class NativeWholeFiles:
    def read_files(self, folder: int, files: list[tuple[bytes, int]]) -> list[Read | None]:
        return _native.read_files(folder, tuple(files))

    def write_files(self, folder: int, files: list[tuple[bytes, bytes]]) -> list[bool]:
        return _native.write_files(folder, tuple(files))


def list_folder(folder: int, device: int, number: int) -> Iterator[Page]:
    """A `Lister` that examines every entry on the folder's own device."""
    while page := _native.list_folder(folder, device, number):
        yield page
