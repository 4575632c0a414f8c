"""Gives the kernel back its name for a folder. Without one, getcwd fails in that folder.

The kernel drops the name when a lookup of it fails: because the folder has moved, or because one
user of a shared mount was refused. So we look the folder up, as the user who last did.
"""

import os
import subprocess

import trio
from cachetools import LRUCache

from cachefs.errors import EXHAUSTED, GONE, REFUSED, tolerate
from cachefs.file.node import Directory
from cachefs.fs.places import Places
from cachefs.model import Identity, Spawn, Who

_AFTER_REPLY_SECONDS = 0.005


class Relinker:
    def __init__(self, mountpoint: bytes, places: Places, spawn: Spawn) -> None:
        self._mountpoint, self._places, self._spawn = mountpoint, places, spawn
        places.on_folder_found = self._look_up
        self._visitors: LRUCache[int, Identity] = LRUCache(16384)

    def allowed(self, folder: Directory, who: Identity) -> None:
        self._visitors[folder.id] = who

    def refused(self, folder: Directory, who: Identity) -> None:
        if (visitor := self._visitors.pop(folder.id, None)) and visitor != who and folder.parent:
            self._look_up(self._places.path(folder), visitor)

    def _look_up(self, path: bytes, who: Who = None) -> None:
        self._spawn(stat_in_mount, os.path.join(self._mountpoint, path), who)


async def stat_in_mount(path: bytes, who: Who = None) -> None:
    await trio.sleep(_AFTER_REPLY_SECONDS)
    # In another process: a thread of ours that waited on our own mount could never be killed.
    with tolerate(GONE | REFUSED | EXHAUSTED):
        await trio.run_process(
            ["stat", "--", path],
            check=False,
            env={"PATH": os.defpath},
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
            user=who and who.uid,
            group=who and who.gid,
            extra_groups=who and who.groups,
        )
