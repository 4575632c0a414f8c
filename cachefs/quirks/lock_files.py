"""git and others lock by creating NAME.lock with O_EXCL, and then read what that guards."""

import contextlib
import os

import trio

from cachefs.inodes.expiry import Expiry
from cachefs.inodes.node import Name, Node
from cachefs.model import Spawn
from cachefs.quirks.quirk import Quirk

_ENDINGS = b".lock", b".lck"
_POLL_SECONDS = 0.05


class LockFiles(Quirk):
    """Puts what is known in doubt while such a file has its name, as a flock does."""

    def __init__(self, expiry: Expiry, spawn: Spawn) -> None:
        self._expiry, self._spawn = expiry, spawn

    def after_create(self, at: Name, node: Node, flags: int) -> None:
        if flags & os.O_EXCL and at[1].lower().endswith(_ENDINGS):
            (held := contextlib.ExitStack()).enter_context(self._expiry.under_lock())
            self._spawn(self._release, held, at, node, self._expiry.right_end(trio.current_time()))

    async def _release(self, held: contextlib.ExitStack, at: Name, node: Node, end: float) -> None:
        """By `end`, all that was known before has expired anyway."""
        with held, trio.move_on_at(end):
            while (node.parent, node.name) == at:
                await trio.sleep(_POLL_SECONDS)
