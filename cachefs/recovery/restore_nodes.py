"""Bringing back an earlier daemon's nodes, so that the kernel's ids keep their meaning.

Each comes when it is first asked for, and the rest in the background: there may be millions.
"""

import trio

from cachefs.config import Config
from cachefs.file.files import Files
from cachefs.inodes.node import STATES, Directory, Node
from cachefs.inodes.numbers import Numbers
from cachefs.inodes.states import State
from cachefs.journal import Journal, Kind, Note
from cachefs.model import PACKING, Attrs
from cachefs.recovery.checkpoint import NODE_HEAD

_NAME_AT = NODE_HEAD.size + PACKING.size
_BATCH = 256
# What a state becomes when the daemon that was working on it is gone.
_AFTER_RESTART = {
    State.WRITING: State.STABLE,
    State.CHECKING: State.STABLE,
    State.ALIAS: State.SUPERSEDED,
}


def restore_state(files: Files, node: Node, state: State, has_stale_pages: bool) -> None:
    files.lifecycle.restore(node, _AFTER_RESTART.get(state, state))
    if state is State.SETTLING:
        files.revalidator.resume_settling(node)
    node.note_pages_dropped()
    if has_stale_pages:
        node.note_pages_stale()


class NodeRestorer:
    """Reads the journal's nodes into the inode table."""

    def __init__(self, config: Config, journal: Journal, files: Files) -> None:
        self._config, self._journal, self._files = config, journal, files
        self._table, self._kernel = files.inodes.table, files.inodes.kernel

    def begin(self) -> None:
        """A record is found by its id, so those whose id is not their inode number come now."""
        self._table.begin_restoring(self._restore_with_folders)
        for number, numbers in sorted(self._journal.load_all(Kind.NUMBERS)):
            if node := self._table.known(number):
                self._table.set_numbers(node, Numbers(*numbers))
            else:
                self._journal.drop(Kind.NUMBERS, number)

    async def finish(self) -> None:
        old_ttl, numbers = self._journal.load(Kind.NOTE, Note.TTL), self._journal.keys(Kind.NODE)
        lent, is_stricter = trio.current_time() + old_ttl, self._config.ttl < old_ttl
        await self._note_lent([self._table.root], lent, is_stricter)
        for start in range(0, len(numbers), _BATCH):
            found = map(self._table.known, numbers[start : start + _BATCH])
            await self._note_lent([node for node in found if node], lent, is_stricter)
            await trio.sleep(0.001)
        self._table.end_restoring()
        self._journal.save(Kind.NOTE, Note.TTL, self._config.ttl)

    async def _note_lent(self, nodes: list[Node], lent: float, is_stricter: bool) -> None:
        """The kernel keeps what it was told for as long as the old TTL allowed."""
        names = []
        for node in nodes:
            if node.lookups and not self._config.shared:
                node.lend_until(lent)
            if is_stricter:
                self._kernel.expire_attrs(node.id)
                if node.parent and not isinstance(node, Directory):
                    names.append((node.parent.id, node.name))
        if names:
            await self._kernel.expire_names(names)

    def _restore_with_folders(self, wanted: int) -> Node | None:
        nodes, records, number = self._table.nodes, dict[int, bytes](), wanted
        while number not in nodes and number not in records:
            if not (record := self._journal.get(Kind.NODE, number)):
                break
            records[number] = record
            number = NODE_HEAD.unpack_from(record)[0]
        for number, record in reversed(records.items()):
            self._restore(number, record)
        return nodes.get(wanted)

    def _restore(self, number: int, record: bytes) -> None:
        table, name = self._table, record[_NAME_AT:]
        above, state, is_stale = NODE_HEAD.unpack_from(record)
        folder, attrs = table.nodes.get(above), Attrs.unpack(record[NODE_HEAD.size : _NAME_AT])
        node = table.add(number, attrs, self._journal.inherited_references(number))
        restore_state(self._files, node, STATES[state], is_stale)
        if isinstance(folder, Directory) and name not in folder.children:
            folder.forget_listing()  # the name may be gone by now
            table.add_name(folder, name, node)
            if not node.lookups:
                table.unclaimed.add(folder)
        elif name and (folder or not above):
            table.note_last_seen(node, table.path(folder, name) if folder else name)
