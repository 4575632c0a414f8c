"""Files that may be in the middle of somebody's write.

A fetch during that write could get mixed bytes under the final stamps. So such a node is live: it
shows what the source shows and stores nothing, until the file has been left alone for a while.
"""

import math
import stat
import time

import trio

from cachefs.fs.nodes import BYPASS, LIVE, NEVER, OUTDATED, Node
from cachefs.fs.open_files import OpenFiles
from cachefs.model import SETTLE_SECONDS, Attrs


class LiveNodes:
    def __init__(self, files: OpenFiles) -> None:
        self._files = files
        self._settles_at: dict[int, float] = {}

    def is_due(self, node: Node) -> bool:
        """Whether it will have settled, if the source shows no further change."""
        return trio.current_time() >= self._settles_at.get(node.id, math.inf)

    def seconds_left(self, node: Node) -> float:
        return max(0, self._settles_at.get(node.id, NEVER) - trio.current_time())

    def mark_if_changing(self, node: Node, attrs: Attrs) -> None:
        # A ctime in the future tells nothing, so such a file is watched for the whole time.
        age = max(0, time.time() - attrs.ctime / 1e9)
        if age < SETTLE_SECONDS and stat.S_ISREG(attrs.mode):
            node.flags |= LIVE
            self._settles_at[node.id] = trio.current_time() + SETTLE_SECONDS - age

    def follow(self, node: Node, attrs: Attrs, asked: float) -> None:
        """Take in a live node's attributes. One that changed under a handle stays live for it."""
        if not node.flags & LIVE:
            return  # it settled while this answer was on its way
        file, changed = self._files.by_node.get(node.id), attrs.version != node.attrs.version
        node.packed = attrs.pack()
        if file:
            file.content.attrs = attrs
            file.followed |= changed and file.handles > 0
        if changed:
            node.flags |= OUTDATED
            self._settles_at[node.id] = asked
            self.mark_if_changing(node, attrs)
        settled = asked >= self._settles_at.get(node.id, NEVER) and not node.flags & BYPASS
        if settled and not (file and (file.followed or file.content.changes)):
            self.end(node)

    def end(self, node: Node) -> None:
        if not node.flags & LIVE:
            return
        self.dropped(node)
        node.flags = node.flags & ~LIVE | OUTDATED
        if file := self._files.by_node.get(node.id):
            file.content.live = False
            file.content.load(0)
            file.publish()

    def dropped(self, node: Node) -> None:
        self._settles_at.pop(node.id, None)
