"""What the fast path may answer for each user of a shared mount.

It repeats what the source has told that very identity about that very folder or file, for the TTL.
After that its probes ask the source again, with that identity.
"""

import trio

from cachefs.file.files import Files
from cachefs.inodes.inodes import Inodes
from cachefs.inodes.node import Directory, Node
from cachefs.inodes.states import State
from cachefs.model import NEVER, Attrs, Identity
from cachefs.native.index import MAX_IDENTITIES, Index

# A request names no groups. For this long, a thread id with its uid and gid stands for them.
_BINDING_SECONDS = 1.0


class Passes:
    """Owns the numbers by which the fast path knows identities."""

    def __init__(self, inodes: Inodes, files: Files, index: Index) -> None:
        self._table, self._expiry, self._files = inodes.table, inodes.expiry, files.table
        self._index = index
        self._numbers: dict[Identity, int] = {}  # the longest unused first

    def note_lookup(self, thread: int, who: Identity, node: Node, asked: float) -> None:
        """The source showed this caller the node's name when it was `asked`."""
        number, folder, now = self._number(who), node.parent, trio.current_time()
        until = min(self._expiry.right_end(now), now + _BINDING_SECONDS)
        self._index.bind_caller(thread, who.uid, who.gid, number, until)
        until = self._expiry.right_end(min(asked, node.checked))
        if folder and isinstance(node, Directory) and until > NEVER:
            self._expiry.publish(node, with_name=True)
            self._index.let_enter(number, node.id, until)

    def note_open(self, who: Identity, node: Node, version: Attrs, asked: float) -> None:
        """The source let this caller read that version when it was `asked`."""
        is_plain = node.state is State.STABLE and node.attrs.stamps == version.stamps
        # The kernel does not say by which of a file's names a caller came.
        has_one_name, until = len(self._table.names(node)) == 1, self._expiry.right_end(asked)
        if node.parent and is_plain and has_one_name and until > NEVER:
            self._files.note_opener(node.parent.id, who)
            self._index.add_reader(node.id, self._number(who), until)

    def _number(self, who: Identity) -> int:
        if not (number := self._numbers.pop(who, 0)):
            number = len(self._numbers) + 1
            if number > MAX_IDENTITIES:
                number = self._numbers.pop(next(iter(self._numbers)))
                self._index.clear_passes()
            self._index.define_identity(number, who)
        self._numbers[who] = number
        return number
