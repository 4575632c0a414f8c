"""What the front may answer for each user of a shared mount.

It repeats what the source has told that very identity about that very folder or file, for the TTL.
"""

import trio

from cachefs.file.node import Directory, Node
from cachefs.file.open_file import OpenFiles
from cachefs.file.state import State
from cachefs.fs.nodes import Tree
from cachefs.model import NEVER, Attrs, Identity
from cachefs.native.index import MAX_IDENTITIES, Index

# A request names no groups. For this long, a thread id with its uid and gid stands for them.
_BINDING_SECONDS = 1.0


class Passes:
    """Owns the numbers by which the front knows identities."""

    def __init__(self, tree: Tree, files: OpenFiles, index: Index, ttl: float) -> None:
        self._tree, self._files, self._index, self._ttl = tree, files, index, ttl
        self._numbers: dict[Identity, int] = {}  # the longest unused first
        self._void_before = NEVER

    def note_lookup(self, thread: int, who: Identity, node: Node, asked: float) -> None:
        """The source showed this caller the node's name when it was `asked`."""
        number, folder = self._number(who), node.parent
        until = trio.current_time() + min(self._ttl, _BINDING_SECONDS)
        self._index.bind_caller(thread, who.uid, who.gid, number, until)
        if folder and isinstance(node, Directory) and asked > self._void_before:
            packed = node.attrs._replace(ino=self._tree.shown_number(node)).pack()
            self._index.offer_names(folder.id, [(node.name, node.id)], NEVER)
            self._index.let_enter(number, node.id, packed, min(asked, node.checked) + self._ttl)

    def note_open(self, who: Identity, node: Node, version: Attrs, asked: float) -> None:
        """The source let this caller read that version when it was `asked`."""
        is_plain = node.state is State.STABLE and node.attrs.stamps == version.stamps
        # The kernel does not say by which of a file's names a caller came.
        has_one_name = len(self._tree.names(node)) == 1
        if node.parent and is_plain and has_one_name and asked > self._void_before:
            self._files.last_opener[node.parent.id] = who
            self._index.add_reader(node.id, self._number(who), asked + self._ttl)

    def void(self) -> None:
        """Rights may have changed anywhere."""
        self._void_before = trio.current_time()
        self._index.clear_passes()

    def _number(self, who: Identity) -> int:
        if not (number := self._numbers.pop(who, 0)):
            number = len(self._numbers) + 1
            if number > MAX_IDENTITIES:
                number = self._numbers.pop(next(iter(self._numbers)))
                self._index.clear_passes()
        self._numbers[who] = number
        return number
