"""A user's list of caches: one small note for each, mounted or not. All calls block.

There is no lock, which a suspended job could hold for hours. A note is replaced whole, and only
by whoever holds its cache folder.
"""

import contextlib
import errno
import json
import os
from pathlib import Path
from typing import NamedTuple

import xxhash

FORMAT = 1


class Note(NamedTuple):
    folder: str  # the cache folder
    source: str = ""
    mountpoint: str = ""
    budget: str = ""  # the caches that name the same budget share one limit
    is_closed: bool = False  # its figures are final: no daemon has it, and none died with it
    allowance: int = 0  # the room that it may take without saying so first
    used: int = 0
    firm: int = 0  # the part that is never given up: pins, and the ledger
    wants: int = 0  # all the room that it would like, while it is short
    outranks: float = 0.0  # what it lacks room for may replace files last used before this
    written_at: float = 0.0


_TYPES = tuple(map(type, Note("")))


class Roster:
    """Owns the folder of notes."""

    def __init__(self, path: Path) -> None:
        self.path = path

    def notes(self) -> list[Note]:
        try:
            names = [name for name in os.listdir(self.path) if name.endswith(".json")]
        except FileNotFoundError:
            return []
        return [note for name in names if (note := _read(self.path / name))]

    def write(self, note: Note) -> None:
        file = self._file(note.folder)
        for folder in reversed((self.path, *self.path.parents[:2])):  # a cleaner may have been here
            with contextlib.suppress(FileExistsError):
                folder.mkdir(0o700)
            if folder.lstat().st_uid != os.geteuid():
                raise PermissionError(errno.EPERM, f"{folder} belongs to another user")
        file.with_suffix(".new").write_text(json.dumps({"format": FORMAT} | note._asdict()))
        file.with_suffix(".new").replace(file)

    def remove(self, folder: str) -> None:
        self._file(folder).unlink(missing_ok=True)

    def _file(self, folder: str) -> Path:
        return self.path / f"{xxhash.xxh3_64_hexdigest(os.fsencode(folder))}.json"


def _read(file: Path) -> Note | None:
    try:
        stored = json.loads(file.read_bytes())
        note = Note(*(stored[name] for name in Note._fields))
        is_valid = stored["format"] == FORMAT and tuple(map(type, note)) == _TYPES
    except (FileNotFoundError, ValueError, KeyError, TypeError):
        return None
    return note if is_valid and os.path.isabs(note.folder) else None
