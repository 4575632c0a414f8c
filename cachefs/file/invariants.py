"""What must be true of every open file between two requests. The tests have a daemon check it."""

import itertools

from cachefs.cache.rounds import Rounds
from cachefs.file.files import Files
from cachefs.file.open_file import OpenFile
from cachefs.inodes.states import State

_FILES_A_CHECK = 64


class Invariants:
    """Owns whose turn it is, so that a request's cost does not grow with the number of files."""

    def __init__(self, files: Files) -> None:
        self._files = files
        self._rounds, self._checks = Rounds(files.table.by_node), itertools.count()

    def check(self) -> None:
        by_node, handles = self._files.table.by_node, self._files.handles
        for number in self._rounds.take(_FILES_A_CHECK):
            file = by_node[number]
            assert number in [node.id for node in (file.node, *file.aliases)]
            _check(file)
        if next(self._checks) % (1 + len(handles) // _FILES_A_CHECK) == 0:
            assert not any(each.file.is_closed for each in handles), "a handle has lost its file"


def _check(file: OpenFile) -> None:
    state, entry, handles = file.state, file.copy.live, file.handles
    assert file.node.attrs == file.attrs
    assert file.node.lookups > 0, "an open file has lost its own reference"
    assert all(alias.state is State.ALIAS and not alias.parent for alias in file.aliases)
    assert file.users >= handles.count >= max(handles.readers, handles.writers, handles.opening)
    assert state is not State.CHECKING or file.check.is_running
    assert state is not State.WRITING or (file.writes.last_writer and not (entry and entry.row))
    if state in (State.SUPERSEDED, State.DIVERGED):
        assert not file.node.parent and not (entry and entry.row)
    if entry and not file.lock.is_exclusive and not file.check.is_running:
        assert state in (State.STABLE, State.WRITING, State.SUPERSEDED)
        assert entry.attrs == file.attrs
