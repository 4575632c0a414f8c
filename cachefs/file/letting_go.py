"""Closing files on the source that a job has closed, before a change that they would hinder.

NFS keeps an unlinked file in its folder while it is open. SMB moves no folder that has an open file
in it, and opens a file by only one of its names at a time.
"""

from typing import TYPE_CHECKING

import trio

from cachefs.inodes.node import Node
from cachefs.inodes.table import InodeTable
from cachefs.model import relative_to

if TYPE_CHECKING:
    from cachefs.file.open_file import OpenFile
    from cachefs.file.table import FileTable

# The kernel reports a close only once its own read-ahead in that file has been answered.
_RELEASE_SECONDS, _LOOK_SECONDS = 0.1, 0.002


def read_under(folder: Node, files: "FileTable", table: InodeTable) -> list["OpenFile"]:
    """The files that may be open on the source by a name at or under this folder."""
    top = table.path(folder)

    def is_under(file: "OpenFile") -> bool:
        if not file.node.parent and file.source.is_unused():
            return True  # it may have been anywhere
        opened_as = [file.source.reader.name] if file.source.reader else []
        paths = table.path(file.node), *opened_as
        return any(relative_to(path, top) is not None for path in paths)

    connected = {f for f in files.by_node.values() if f.source.reader or f.fetcher.loading}
    return list(filter(is_under, connected))


async def let_go(files: list["OpenFile"]) -> None:
    """Those that a job still has open stay so, as they would without cachefs."""
    async with trio.open_nursery() as nursery:
        for file in files:
            nursery.start_soon(_let_go, file)


async def disconnect(file: "OpenFile") -> None:
    """Unless it is in use. Its loads finish: a cancelled one keeps the descriptor just as long."""
    if file.source.is_unused():
        file.fetcher.pause()
        await file.fetcher.until_loaded(file.fetcher.loading)
    if file.source.is_unused():
        file.source.close_reader()


async def _let_go(file: "OpenFile") -> None:
    if file.handles.any_read_only():
        await file.fetcher.until_loaded(file.fetcher.loading)
        with trio.move_on_after(_RELEASE_SECONDS):
            while not file.source.is_unused():
                await trio.sleep(_LOOK_SECONDS)
    await disconnect(file)
