"""The end of each CREATE that a worker has begun on the source."""

import pyfuse3

from cachefs.fuse.guard import Guard
from cachefs.native import creates
from cachefs.native.creates import Creation, CreationQueue
from cachefs.vfs.vfs import Vfs


class Creations:
    """Does for them what `Operations.create` does once the source has answered."""

    def __init__(self, vfs: Vfs, guard: Guard) -> None:
        self._vfs, self._table, self._guard = vfs, vfs.inodes.table, guard
        self._queue = CreationQueue()

    async def run(self) -> None:
        while True:
            for creation in await self._queue.take():
                try:
                    with self._guard.change():
                        reply = self._finish(creation)
                except pyfuse3.FUSEError as error:
                    creates.fail(creation.request, error.errno)
                else:
                    creates.answer(creation.request, *reply)

    def _finish(self, creation: Creation) -> tuple[int, int, bytes, float, float, int, bool]:
        at = self._table.directory(creation.folder), creation.name
        node, opened = self._vfs.creator.adopt(at, creation)
        seconds = self._vfs.inodes.expiry.kernel_timeouts(node)
        shown_ino = self._table.numbers.shown(node)
        self._table.lend(node, seconds[0])
        self._vfs.bulk.delegate(opened.fh, shown_ino)
        return node.id, shown_ino, node.packed, *seconds, opened.fh, opened.direct
