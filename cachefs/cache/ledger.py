"""The ledger: what each cache file holds, in SQLite, so that a million need no memory.

All calls block, and one thread at a time may make them. Nothing is synced: whatever a crash loses
or garbles, hashes and the sweep find.
"""

import contextlib
import itertools
import os
import sqlite3
import tempfile
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from cachefs.cache.store import SHARD_BITS
from cachefs.errors import CACHE_DISK_FAULTS, tolerate

PINNED = 9  # the priority of a file that `cachefs pin` keeps

# The column `standing` holds a row's priority. Without `temp_store`, each statement that fires a
# trigger would copy its pages to a file in /var/tmp.
_SCHEMA = f"""
PRAGMA auto_vacuum = FULL;
PRAGMA locking_mode = EXCLUSIVE;
PRAGMA journal_mode = TRUNCATE;
PRAGMA synchronous = OFF;
PRAGMA cache_size = -2000;
PRAGMA temp_store = MEMORY;
CREATE TABLE IF NOT EXISTS files (
    id INTEGER PRIMARY KEY, path BLOB NOT NULL UNIQUE, charge INTEGER NOT NULL,
    held INTEGER NOT NULL, size INTEGER NOT NULL, standing INTEGER NOT NULL,
    prior_use REAL NOT NULL, last_use REAL NOT NULL,
    attrs BLOB NOT NULL, checked_by INTEGER NOT NULL, chunks BLOB NOT NULL);
CREATE INDEX IF NOT EXISTS by_use ON files (last_use) WHERE standing < {PINNED};
CREATE INDEX IF NOT EXISTS by_standing ON files (standing);
CREATE INDEX IF NOT EXISTS partial ON files (last_use) WHERE held < size;
CREATE TABLE IF NOT EXISTS history (
    key INTEGER PRIMARY KEY, standing INTEGER NOT NULL,
    prior_use REAL NOT NULL, last_use REAL NOT NULL);
CREATE TABLE IF NOT EXISTS notes (name BLOB PRIMARY KEY, value BLOB) WITHOUT ROWID;
CREATE TABLE IF NOT EXISTS totals (id INTEGER PRIMARY KEY, files, charge, held, pinned);
INSERT OR IGNORE INTO totals VALUES (0, 0, 0, 0, 0);
"""
_ADD = "files = files + 1, charge = charge + new.charge, held = held + new.held"
_ADD += f", pinned = pinned + new.held * (new.standing = {PINNED})"
_SUBTRACT = _ADD.replace("+", "-").replace("new.", "old.")
_SCHEMA += f"""
CREATE TRIGGER IF NOT EXISTS added AFTER INSERT ON files BEGIN UPDATE totals SET {_ADD}; END;
CREATE TRIGGER IF NOT EXISTS gone AFTER DELETE ON files BEGIN UPDATE totals SET {_SUBTRACT}; END;
CREATE TRIGGER IF NOT EXISTS changed AFTER UPDATE OF charge, held, standing ON files
WHEN (old.charge, old.held, old.standing = {PINNED})
  != (new.charge, new.held, new.standing = {PINNED})
BEGIN UPDATE totals SET {_SUBTRACT}; UPDATE totals SET {_ADD}; END;
"""
BRIEF = "id, path, charge, held, size, standing, prior_use, last_use"
_UNDER = "(path = ?1 OR (path > ?2 AND path < ?3))"
_COMMIT_EVERY = 1024
# SQLite's PERM, BUSY, LOCKED, NOMEM, READONLY, IOERR, FULL and CANTOPEN
_DISK_CODES = 3, 5, 6, 7, 8, 10, 13, 14
_TYPES = (int, bytes, int, int, int, int, float, float, bytes, int, bytes)


# A file's priority, and the times of its last two uses.
Use = tuple[int, float, float]


class Row(NamedTuple):
    id: int
    path: bytes  # absolute, on the source
    charge: int  # allocated bytes
    held: int  # bytes of file data
    size: int
    priority: int
    prior_use: float
    last_use: float
    attrs: bytes = b""
    checked_by: int = 0  # the run whose hash checks `chunks` reflects
    chunks: bytes = b""


_ROW_MARKS = f"({', '.join('?' * len(Row._fields))})"
_COLUMNS = [{"priority": "standing"}.get(name, name) for name in Row._fields]
_ROW_UPDATE = ", ".join(f"{name} = excluded.{name}" for name in _COLUMNS[1:])


class Totals(NamedTuple):
    files: int = 0
    charge: int = 0
    held: int = 0
    pinned: int = 0


def _is_use(values: tuple[object, ...]) -> bool:
    return tuple(map(type, values)) == (int, float, float)


def _under(path: bytes) -> tuple[bytes, bytes, bytes]:
    folder = path.rstrip(b"/")
    return path, folder + b"/", folder + b"0"  # "0" follows "/"


class Follower:
    """Whoever keeps in step with the rows. This one keeps nothing."""

    def note_saved(self, rows: Iterable[Row]) -> None:
        pass

    def note_deleted(self, file: int) -> None:
        pass

    def note_moved(self, path: bytes) -> None:
        """The rows at and under a path have come from another."""


class Ledger:
    """Owns the database.

    After a failure it takes no more changes, and answers what it can, until `reopen`.
    """

    def __init__(
        self, folder: Path, more_schema: str = "", follower: Follower | None = None
    ) -> None:
        self._follower = follower or Follower()
        self.path = folder / "ledger.db"
        self.failure: str | None = None
        self.size = 0
        self._db: sqlite3.Connection | None = None
        self._corrupt = False
        self._pending = 0
        self._schema = _SCHEMA + more_schema
        self.reopen()
        if self._corrupt:
            self.reopen()

    def reopen(self) -> None:
        """Go back to the last commit, or start empty if the file is garbage."""
        self.close()
        try:
            if self._corrupt:
                for suffix in ("", "-journal"):
                    Path(f"{self.path}{suffix}").unlink(missing_ok=True)
            # The folder's lock keeps others out. SQLite's would stay with a daemon that was killed
            # for as long as one of its threads hangs on the source.
            uri = f"{self.path.as_uri()}?nolock=1"
            self._db = sqlite3.connect(uri, check_same_thread=False, uri=True)
            self._db.executescript(self._schema)
            self.failure, self._corrupt = None, False
        except (sqlite3.Error, OSError, UnicodeError) as error:
            self._fail(error)
        self._measure()

    def close(self) -> None:
        self.commit()
        if self._db:
            with contextlib.suppress(sqlite3.Error):
                self._db.close()
        self._db = None

    def commit(self) -> None:
        if self._db and self._pending and not self.failure:
            try:
                self._db.commit()
            except sqlite3.Error as error:
                self._fail(error)
            self._measure()
        self._pending = 0

    def totals(self) -> Totals:
        rows = self.read("SELECT files, charge, held, pinned FROM totals")
        if rows and all(isinstance(value, int) and value >= 0 for value in rows[0]):
            return Totals(*rows[0])
        if not self.failure:
            self._fail(sqlite3.DatabaseError("its totals are damaged"))
        return Totals()

    def by_id(self, file: int) -> Row | None:
        return next(iter(self.rows("SELECT * FROM files WHERE id = ?", file)), None)

    def by_path(self, path: bytes) -> Row | None:
        return next(iter(self.rows("SELECT * FROM files WHERE path = ?", path)), None)

    def by_paths(self, paths: list[bytes]) -> dict[bytes, Row]:
        query = f"SELECT * FROM files WHERE path IN ({', '.join('?' * len(paths))})"
        return {row.path: row for row in self.rows(query, *paths)}

    def under(self, path: bytes, after: bytes = b"", columns: str = BRIEF) -> Iterator[Row]:
        """The rows at or under a path, in order, by default without their chunks."""
        if not after:
            yield from self.rows(f"SELECT {columns} FROM files WHERE path = ?", path)
        _, start, end = _under(path)
        query = f"SELECT {columns} FROM files WHERE path > ? AND path < ? ORDER BY path LIMIT ?"
        after, count = max(after, start), 1
        while page := self.rows(query, after, end, count):
            yield from page
            after, count = page[-1].path, min(16 * count, 256)

    def in_folder(self, path: bytes, after: bytes = b"") -> Iterator[Row]:
        """The rows of a folder's own files, in order. Only those of one chunk are complete."""
        _, start, end = _under(path)
        columns = f"{BRIEF}, attrs, checked_by, substr(chunks, 1, 32)"
        query = f"SELECT {columns} FROM files WHERE path >= ? AND path < ? ORDER BY path LIMIT ?"
        first, count = max(after + b"\0", start), 1
        while page := self.rows(query, first, end, count):
            yield from (row for row in page if row.path.find(b"/", len(start)) < 0)
            if (slash := page[-1].path.find(b"/", len(start))) < 0:
                first, count = page[-1].path + b"\0", min(16 * count, 256)
            else:
                first, count = _under(page[-1].path[:slash])[2], 1

    def paths_after(self, file: int, count: int) -> list[tuple[int, bytes]]:
        rows = self.read("SELECT id, path FROM files WHERE id > ? ORDER BY id LIMIT ?", file, count)
        return [row for row in rows if isinstance(row[1], bytes)]

    def held_under(self, path: bytes) -> int:
        rows = self.read(f"SELECT total(held) FROM files WHERE {_UNDER}", *_under(path))
        return int(rows[0][0]) if rows else 0

    def stalest(self) -> Iterator[Row]:
        """The rows that are not pinned, from the longest unused on."""
        query = (
            f"SELECT {BRIEF} FROM files INDEXED BY by_use WHERE standing < {PINNED} "
            "AND (last_use, id) > (?, ?) ORDER BY last_use, id LIMIT ?"
        )
        after, count = (-1.0, 0), 1
        while page := self.rows(query, *after, count):
            yield from page
            after, count = (page[-1].last_use, page[-1].id), min(4 * count, 256)

    def with_priority(
        self, priority: int, newest_first: bool, after: int | None = None
    ) -> Iterator[Row]:
        beyond, order, start = ("<", "DESC", 2**62) if newest_first else (">", "ASC", 0)
        after = start if after is None else after
        query = f"SELECT {BRIEF} FROM files WHERE standing = ? AND id {beyond} ?"
        count = 2
        while page := self.rows(f"{query} ORDER BY id {order} LIMIT ?", priority, after, count):
            yield from page
            after, count = page[-1].id, min(4 * count, 256)

    def in_shard(self, shard: int) -> set[int]:
        first, end = shard << SHARD_BITS, shard + 1 << SHARD_BITS
        return set(self._ids("SELECT id FROM files WHERE id >= ? AND id < ?", first, end))

    def partly_cached(self) -> list[int]:
        """From the longest unused on."""
        return self._ids("SELECT id FROM files WHERE held < size ORDER BY last_use")

    def last_id(self) -> int:
        rows = self.read("SELECT max(id) FROM files WHERE id < 1 << 60")
        return max(0, rows[0][0] or 0) if rows else 0

    def shards(self) -> Iterator[int]:
        shard = -1
        query = "SELECT id FROM files WHERE id >= ? ORDER BY id LIMIT 1"
        while rows := self.read(query, shard + 1 << SHARD_BITS):
            if rows[0][0] >> SHARD_BITS <= shard or rows[0][0] >> 60:
                self._fail(sqlite3.DatabaseError("its rows are out of order"))
                return
            yield (shard := rows[0][0] >> SHARD_BITS)

    def save(self, *rows: Row) -> None:
        """A few at once cost less: each statement hands the interpreter lock around."""
        marks = ", ".join([_ROW_MARKS] * len(rows))
        query = f"INSERT INTO files VALUES {marks} ON CONFLICT (id) DO UPDATE SET {_ROW_UPDATE}"
        self._follower.note_saved(rows)
        self._pending += len(rows) - 1
        self.write(query, *itertools.chain(*rows))

    def uses(self, files: list[int]) -> dict[int, Use]:
        marks = ", ".join("?" * len(files))
        query = f"SELECT id, standing, prior_use, last_use FROM files WHERE id IN ({marks})"
        return {row[0]: row[1:] for row in self.read(query, *files) if _is_use(row[1:])}

    def set_uses(self, uses: dict[int, Use]) -> None:
        query = "UPDATE files SET standing = ?, prior_use = ?, last_use = ? WHERE id = ?"
        if self._db and uses and not self.failure:
            try:
                self._db.executemany(query, [(*use, file) for file, use in uses.items()])
            except sqlite3.Error as error:
                self._fail(error)
            self._pending += 1

    def delete(self, file: int) -> None:
        self._follower.note_deleted(file)
        self.write("DELETE FROM files WHERE id = ?", file)

    def move(self, old: bytes, new: bytes, below: int | None) -> None:
        """With `below`, only the rows of a lower id."""
        query = f"UPDATE files SET path = CAST(?4 || substr(path, ?5) AS BLOB) WHERE {_UNDER}"
        self.write(query + " AND (?6 IS NULL OR +id < ?6)", *_under(old), new, len(old) + 1, below)
        self._follower.note_moved(new)

    def set_priority(self, path: bytes, priority: int, only_from: int | None = None) -> None:
        query = f"UPDATE files SET standing = ?4 WHERE {_UNDER} AND (?5 IS NULL OR +standing = ?5)"
        self.write(query, *_under(path), priority, only_from)

    def histories(self, keys: list[int]) -> dict[int, Use]:
        """The priority and the last two uses of files that are no longer cached."""
        marks = ", ".join("?" * len(keys))
        query = f"SELECT key, standing, prior_use, last_use FROM history WHERE key IN ({marks})"
        return {row[0]: row[1:] for row in self.read(query, *keys) if _is_use(row[1:])}

    def remember(self, uses: dict[int, Use]) -> None:
        marks = ", ".join(["(?, ?, ?, ?)"] * len(uses))
        values = (value for key, use in uses.items() for value in (key, *use))
        self.write(f"INSERT OR REPLACE INTO history VALUES {marks}", *values)

    def trim_history(self, most: int) -> None:
        """Keep about the `most` latest. Keys are hashes, so the first are a fair sample."""
        rows = self.read("SELECT count(*) FROM history")
        if rows and rows[0][0] > most:
            sample = "SELECT last_use FROM (SELECT last_use FROM history LIMIT 1000)"
            skip = int(min(1000, rows[0][0]) * (1 - 0.9 * most / rows[0][0]))
            cutoff = f"({sample} ORDER BY last_use LIMIT 1 OFFSET ?)"
            self.write(f"DELETE FROM history WHERE last_use <= {cutoff}", skip)

    def note(self, name: bytes) -> bytes | None:
        rows = self.read("SELECT value FROM notes WHERE name = ?", name)
        return rows[0][0] if rows and isinstance(rows[0][0], bytes) else None

    def set_note(self, name: bytes, value: bytes) -> None:
        self.write("INSERT OR REPLACE INTO notes VALUES (?, ?)", name, value)

    def rows(self, query: str, *values: object) -> list[Row]:
        rows = self.read(query, *values)
        if not rows or all(tuple(map(type, row)) == _TYPES[: len(row)] for row in rows):
            return [Row(*row) for row in rows]
        self._fail(sqlite3.DatabaseError("a row is damaged"))
        return []

    def read(self, query: str, *values: object) -> Sequence[Any]:
        try:
            return self._db.execute(query, values).fetchall() if self._db else ()
        except (sqlite3.Error, UnicodeError) as error:
            self._fail(error)
            return ()

    def write(self, query: str, *values: object) -> None:
        """A statement keeps a copy in memory of each uncommitted page that it changes."""
        if self._db and not self.failure:
            before = self._db.total_changes
            self.read(query, *values)
            self._pending += 1
            if max(self._pending, self._db.total_changes - before) >= _COMMIT_EVERY:
                self.commit()

    def _ids(self, query: str, *values: object) -> list[int]:
        """As one row, since sqlite3 waits for the interpreter's lock after each."""
        rows = self.read(f"SELECT group_concat(id) FROM ({query})", *values)
        return list(map(int, rows[0][0].split(","))) if rows and rows[0][0] else []

    def _measure(self) -> None:
        with tolerate(CACHE_DISK_FAULTS):
            self.size = self.path.stat().st_size

    def _fail(self, error: Exception) -> None:
        self.failure = self.failure or f"the ledger failed: {error}"
        self._corrupt |= not self._is_of_the_disk(error)

    def _is_of_the_disk(self, error: Exception) -> bool:
        """Any other failure means that the file is garbage."""
        if not isinstance(error, sqlite3.OperationalError):
            return isinstance(error, OSError)
        if (code := getattr(error, "sqlite_errorcode", None)) is None:  # as on Python 3.10
            return not self._is_disk_well()
        return code & 0xFF in _DISK_CODES

    def _is_disk_well(self) -> bool:
        """Whether it could take a change of the ledger now."""
        with tolerate(CACHE_DISK_FAULTS), tempfile.TemporaryFile(dir=self.path.parent) as trial:
            os.posix_fallocate(trial.fileno(), 0, self.path.stat().st_size + (1 << 20))
            return True
        return False
