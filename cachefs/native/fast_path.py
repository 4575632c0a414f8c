"""The threads that read /dev/fuse."""

import itertools
import os
import select
from collections.abc import Iterator

import trio

from cachefs.journal import FdStore
from cachefs.model import Page
from cachefs.native import _native
from cachefs.system.threads import in_thread
from cachefs.system.users import Users

_USERS = "users 1"

# Another descriptor of the same mount. Closing one fails the requests that were read through it.
clone_device = _native.clone_device
start_closer = _native.start_closer
examine_names = _native.examine_names


class FastPath:
    """Owns the threads between /dev/fuse and Python. They relay what the index cannot answer."""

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
        self._barriers: dict[int, trio.Event] = {}
        self._tokens = itertools.count(1)

    def attach(self, device: int, descriptors: int) -> None:
        _native.attach(device, descriptors)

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

    async def catch_up(self) -> None:
        """Wait until all that the threads have read so far has reached Python."""
        self._barriers[token := next(self._tokens)] = passed = trio.Event()
        try:
            await in_thread(_native.send_barrier, token)
            await passed.wait()
        finally:
            del self._barriers[token]

    def note_barrier(self, token: int) -> None:
        if (passed := self._barriers.get(token)) is not None:
            passed.set()


class RequestBell:
    """Owns a bell that rings for the first request after each `arm`."""

    def __init__(self) -> None:
        self._bell = os.eventfd(0, os.EFD_CLOEXEC | os.EFD_NONBLOCK)
        self._watcher = select.poll()
        self._watcher.register(self._bell, select.POLLIN)

    @property
    def has_rung(self) -> bool:
        return bool(self._watcher.poll(0))

    def arm(self) -> None:
        if self.has_rung:
            os.eventfd_read(self._bell)
        _native.ring_at_request(self._bell)

    async def wait(self) -> None:
        await trio.lowlevel.wait_readable(self._bell)


def list_folder(folder: int, device: int, number: int) -> Iterator[tuple[Page, bool]]:
    """A `Lister` that examines every entry on the folder's own device."""
    rest = b""
    while True:
        page, is_plain, rest = _native.list_folder(folder, device, number, rest)
        if not page:
            return
        yield page, is_plain
