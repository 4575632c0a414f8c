"""Whose each cached file is, on a shared mount. All calls block, as the ledger's do."""

from collections.abc import Iterator
from typing import NamedTuple

from cachefs.cache.ledger import BRIEF, PINNED, Ledger, Row

UNKNOWN = -1  # it was cached by a mount that was not shared
_FILES_A_QUERY = 500

_ADD = """
INSERT INTO usage SELECT new.uid, 0, 0, 0 WHERE new.uid NOT IN (SELECT uid FROM usage);
UPDATE usage SET files = files + 1, charge = charge + new.charge, held = held + new.held
WHERE uid = new.uid"""
_SUBTRACT = """
UPDATE usage SET files = files - 1, charge = charge - old.charge, held = held - old.held
WHERE uid = old.uid"""
# Triggers keep these true, even under a mount that is not shared.
SCHEMA = f"""
BEGIN;
CREATE TABLE IF NOT EXISTS owners (file INTEGER PRIMARY KEY, uid, charge, held, used_at);
CREATE INDEX IF NOT EXISTS by_owner ON owners (uid, used_at);
CREATE TABLE IF NOT EXISTS usage (uid INTEGER PRIMARY KEY, files, charge, held);
CREATE TRIGGER IF NOT EXISTS owner_added AFTER INSERT ON owners BEGIN {_ADD}; END;
CREATE TRIGGER IF NOT EXISTS owner_gone AFTER DELETE ON owners BEGIN {_SUBTRACT}; END;
CREATE TRIGGER IF NOT EXISTS owner_changed AFTER UPDATE OF uid, charge, held ON owners
WHEN (old.uid, old.charge, old.held) != (new.uid, new.charge, new.held)
BEGIN {_SUBTRACT}; {_ADD}; END;
CREATE TRIGGER IF NOT EXISTS owned_added AFTER INSERT ON files BEGIN
INSERT INTO owners VALUES (new.id, {UNKNOWN}, new.charge, new.held, new.last_use); END;
CREATE TRIGGER IF NOT EXISTS owned_gone AFTER DELETE ON files BEGIN
DELETE FROM owners WHERE file = old.id; END;
CREATE TRIGGER IF NOT EXISTS owned_changed AFTER UPDATE OF charge, held, last_use ON files BEGIN
UPDATE owners SET charge = new.charge, held = new.held, used_at = new.last_use
WHERE file = new.id; END;
INSERT INTO owners SELECT id, {UNKNOWN}, charge, held, last_use FROM files
WHERE NOT EXISTS (SELECT 1 FROM usage);
COMMIT;
"""


class Usage(NamedTuple):
    files: int = 0
    charge: int = 0
    held: int = 0


class Owners:
    """Owns the tables of `SCHEMA`, which the ledger must have been opened with."""

    def __init__(self, ledger: Ledger) -> None:
        self._ledger = ledger

    def assign(self, uid: int, files: list[int]) -> None:
        marks = ", ".join("?" * len(files))
        self._ledger.write(f"UPDATE owners SET uid = ? WHERE file IN ({marks})", uid, *files)

    def of(self, file: int) -> int:
        rows = self._ledger.read("SELECT uid FROM owners WHERE file = ?", file)
        return rows[0][0] if rows and isinstance(rows[0][0], int) else UNKNOWN

    def usage(self) -> dict[int, Usage]:
        rows = self._ledger.read("SELECT uid, files, charge, held FROM usage WHERE files > 0")
        return {row[0]: Usage(*row[1:]) for row in rows if set(map(type, row)) == {int}}

    def charges(self, files: list[int]) -> Iterator[tuple[int, int]]:
        """The owner and the charge of each that has a row."""
        for start in range(0, len(files), _FILES_A_QUERY):
            some = files[start : start + _FILES_A_QUERY]
            query = f"SELECT uid, charge FROM owners WHERE file IN ({', '.join('?' * len(some))})"
            rows = self._ledger.read(query, *some)
            yield from (row for row in rows if set(map(type, row)) == {int})

    def files_of(self, uid: int, stalest_first: bool) -> Iterator[Row]:
        """Those that are not pinned, in the order of their last use."""
        beyond, order, start = (">", "ASC", -1.0) if stalest_first else ("<", "DESC", 1e300)
        columns = ", ".join(f"files.{name}" for name in BRIEF.split(", "))
        query = (
            f"SELECT {columns} FROM owners INDEXED BY by_owner CROSS JOIN files ON id = file "
            f"WHERE uid = ? AND (used_at, file) {beyond} (?, ?) AND standing < {PINNED} "
            f"ORDER BY used_at {order}, file {order} LIMIT ?"
        )
        after, count = (start, 0), 2
        while page := self._ledger.rows(query, uid, *after, count):
            yield from page
            after, count = (page[-1].last_use, page[-1].id), min(4 * count, 256)
