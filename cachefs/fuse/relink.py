"""Undoes a side effect of refusing a lookup on a shared mount.

The kernel then drops its name for the folder, for every user. Until somebody looks that name up
again, getcwd fails in it. So we look it up, as the user who last did.
"""

import contextlib
import os
import subprocess

import trio
from cachetools import LRUCache

from cachefs.fs.nodes import Directory
from cachefs.fs.vfs import Vfs
from cachefs.model import Identity

_AFTER_REPLY_SECONDS = 0.005


class Relinker:
    def __init__(self, vfs: Vfs) -> None:
        self._vfs = vfs
        self._visitors: LRUCache[int, Identity] = LRUCache(16384)

    def allowed(self, folder: Directory, who: Identity) -> None:
        self._visitors[folder.id] = who

    def refused(self, folder: Directory, who: Identity) -> None:
        if (visitor := self._visitors.pop(folder.id, None)) and visitor != who and folder.parent:
            path = os.path.join(bytes(self._vfs.config.mountpoint), self._vfs.tree.path(folder))
            self._vfs.context.nursery.start_soon(_look_up, path, visitor)


async def _look_up(path: bytes, who: Identity) -> None:
    await trio.sleep(_AFTER_REPLY_SECONDS)
    # In another process: a thread of ours that waited on our own mount could never be killed.
    with contextlib.suppress(OSError):
        await trio.run_process(
            ["stat", "--", path],
            check=False,
            env={"PATH": os.defpath},
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
            user=who.uid,
            group=who.gid,
            extra_groups=who.groups,
        )
