"""Other machines may open an HDF5 file as soon as its writer's `close` has returned."""

import os

from cachefs.cache.entry import HEAD_BYTES
from cachefs.file.handles import Handle
from cachefs.locks.locks import Locks
from cachefs.logs import chore
from cachefs.quirks import formats
from cachefs.quirks.quirk import Quirk
from cachefs.system import processes


class Hdf5(Quirk):
    """Gives a writer's flock up on the source in time.

    The kernel tells of a last close only afterwards. But the library never duplicates its
    descriptor, so a close by the process that took the lock is taken for the last.
    """

    def __init__(self, locks: Locks) -> None:
        self._locks = locks

    async def after_close(self, handle: Handle, thread: int) -> None:
        if handle.flags & os.O_ACCMODE != os.O_RDWR:
            return
        for lock in self._locks.exclusive_flocks(handle):
            if processes.has_thread(lock.pid, thread):
                with handle.file.holding() as file, chore("a look at a locked file"):
                    if formats.of(await file.fetcher.read(0, HEAD_BYTES)) is formats.HDF5:
                        await self._locks.keep_local(file.node, lock)
