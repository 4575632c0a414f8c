"""Keeps our notifications from voiding a reply to GETATTR.

The kernel ignores attributes that it asked for before a notification about the same node. A read
that waits for them would then end at the old size, and miss what another machine has appended.
"""

import collections
import contextlib
from collections.abc import Iterator

import trio

from cachefs.inodes.kernel import Kernel
from cachefs.inodes.node import Node

# Nothing tells when the caller has woken up and taken the reply in.
_TAKE_IN_SECONDS = 0.01
_LONGEST_WAIT_SECONDS = 0.05


class AttrReplies:
    """Owns the count of replies that are under way for each node."""

    def __init__(self, kernel: Kernel) -> None:
        self._kernel = kernel
        self._under_way: collections.Counter[int] = collections.Counter()

    @contextlib.contextmanager
    def answering(self, node: Node) -> Iterator[None]:
        self._under_way[node.id] += 1
        try:
            yield
        finally:
            self._under_way[node.id] -= 1
            if not self._under_way[node.id]:
                del self._under_way[node.id]

    def is_under_way(self, node: Node) -> bool:
        return node.id in self._under_way

    def announce(self, node: Node) -> None:
        """It has changed elsewhere. A reply that is under way will say so."""
        if not self.is_under_way(node):
            self._kernel.expire_attrs(node.id)

    async def let_pass(self, node: Node) -> None:
        """Before a notification that must be sent, if a reply was under way."""
        with trio.move_on_after(_LONGEST_WAIT_SECONDS):
            while True:
                is_sent = not self.is_under_way(node)
                await trio.sleep(_TAKE_IN_SECONDS)
                if is_sent:
                    return
