"""The copies of the ledger and the pins that each disk of a cache keeps. All calls block.

With them each disk is a whole cache folder, so disks can be added, left out, or used alone. A copy
may be old: it is then like a ledger after a crash, which hashes and the sweep put right.
"""

import contextlib
import functools
import json
import os
import shutil
import tempfile
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from pathlib import Path

from cachefs.cache.folder import DISKS, FOLDER
from cachefs.cache.ledger import PINNED, Ledger
from cachefs.cache.member import Member
from cachefs.cache.pins import Pins
from cachefs.cache.placement import size_of
from cachefs.cache.store import SHARD_BITS, Store
from cachefs.errors import CACHE_DISK_FAULTS, UserError, tolerate

FORMAT = 1
SNAPSHOT = "ledger.copy"
_TIMEOUTS = 4  # the ledger of a million files has 250 MB


@dataclass
class Known:
    """What the joint folder remembers of a disk."""

    mount_point: str = "/"
    size: int = 0
    stamps: str = ""  # of its ledger, when we last read or wrote it
    sent: str = ""  # the stamps of ours, when it got its copy
    is_merged: bool = False  # our ledger has its rows


def read_known(home: Path) -> dict[Path, Known]:
    """Empty for the folder of a cache on one disk, and if the list is damaged."""
    try:
        stored = json.loads((home / FOLDER / DISKS).read_bytes())
        if stored["format"] > FORMAT:
            raise UserError(f"the cache in {home} is in a newer format; upgrade cachefs")
        return {Path(folder): Known(**known) for folder, known in stored["disks"].items()}
    except (ValueError, KeyError, TypeError, AttributeError):
        return {}
    except OSError as error:
        if error.errno not in CACHE_DISK_FAULTS:
            raise
        return {}


def stamps_of(store: Store) -> str:
    with contextlib.suppress(FileNotFoundError):
        found = (store.path / "ledger.db").stat()
        return f"{found.st_size} {found.st_mtime_ns}"
    return "none"


class Copies:
    """Owns disks.json, and the copies on the disks."""

    def __init__(self, home: Store, members: Sequence[Member], known: dict[Path, Known]) -> None:
        self._home, self._members = home, members
        self.known = {member.folder: known.get(member.folder, Known()) for member in members}
        self._tried = {m: self.known[m.folder].sent for m in members}

    def merge(self) -> None:
        """Before the ledger is opened: give it the rows of just the disks that are there."""
        stamps = {member: member.vital(stamps_of, "") for member in self._members}
        changed = [m for m in self._members if stamps[m] != self.known[m.folder].stamps]
        new = [m for m in self._members if m in changed or not self.known[m.folder].is_merged]
        shards = {member: set(member.shards()) for member in self._members}
        with contextlib.closing(Ledger(self._home.path)) as ledger:
            new = new if ledger.totals().files else list(self._members)
            old = [member for member in self._members if member not in new]
            ours = set().union(*(shards[member] for member in old))
            for shard in set(ledger.shards()) - ours:
                ledger.write("DELETE FROM files WHERE id BETWEEN ? AND ?", *_ids_of(shard))
            taken, spare = set[int](), max(set().union({0}, *shards.values()))
            for member in (*old, *new):
                numbers = {}
                for shard in sorted(shards[member]):
                    numbers[shard] = (spare := spare + 1) if shard in taken else shard
                    with tolerate(CACHE_DISK_FAULTS):
                        move = functools.partial(member.store.move_shard, shard, numbers[shard])
                        member.call(move, _TIMEOUTS)
                taken.update(numbers.values())
                if member in new and not member.loss:
                    with tolerate(CACHE_DISK_FAULTS):
                        self._take_in(ledger, member, numbers, with_pins=member in changed)
            self._tried |= dict.fromkeys(new, "")
            if any(not member.loss for member in new):
                self._apply_pins(ledger)
        for member in self._members:
            known = self.known[member.folder]
            known.is_merged = not member.loss
            if known.is_merged:
                known.stamps, known.mount_point = stamps[member], member.mount_point
                known.size = size_of(member)
        self.save()

    def snapshot(self) -> None:
        """The ledger must be committed, and stay as it is meanwhile."""
        with tolerate(CACHE_DISK_FAULTS):
            _copy(self._home.path / "ledger.db", self._home.path / SNAPSHOT)

    def send(self, member: Member, name: str = SNAPSHOT) -> None:
        """Give a disk that state of the ledger, unless it has it."""
        with tolerate(CACHE_DISK_FAULTS):
            found = (ledger := self._home.path / name).stat()
            if self._tried[member] != (state := f"{found.st_ino} {found.st_mtime_ns}"):
                self._tried[member], known = state, self.known[member.folder]
                write = functools.partial(self._write, member, ledger)
                known.stamps, known.sent = member.call(write, _TIMEOUTS), state
                self.save()

    def save(self) -> None:
        disks = {str(folder): asdict(known) for folder, known in self.known.items()}
        with tempfile.NamedTemporaryFile("w", dir=self._home.path, delete=False) as file:
            json.dump({"format": FORMAT, "disks": disks}, file)
        os.replace(file.name, self._home.path / DISKS)

    def _write(self, member: Member, ledger: Path) -> str:
        there, pins = member.store.path, self._home.path / "pins.json"
        (there / "ledger.db-journal").unlink(missing_ok=True)
        _copy(ledger, there / "ledger.db")
        if pins.exists():
            _copy(pins, there / pins.name)
        return stamps_of(member.store)

    def _take_in(
        self, ledger: Ledger, member: Member, numbers: dict[int, int], with_pins: bool
    ) -> None:
        """It works on a copy, since the disk may hang, and a crash's journal must be played."""
        with tempfile.TemporaryDirectory(dir=self._home.path) as scratch:
            for name in ("ledger.db", "ledger.db-journal", "pins.json"):
                with contextlib.suppress(FileNotFoundError):
                    copy = functools.partial(_copy, member.store.path / name, Path(scratch, name))
                    member.call(copy, _TIMEOUTS)
            if with_pins and (theirs := Pins(Path(scratch)).paths):
                (pins := Pins(self._home.path)).replace(pins.paths | theirs)
            with contextlib.closing(Ledger(Path(scratch))) as other:
                columns = [row[1] for row in other.read("PRAGMA table_info(files)")][1:]
                query = f"SELECT id + ?, {', '.join(columns)} FROM files WHERE id BETWEEN ? AND ?"
                for shard, number in numbers.items():
                    rows = other.rows(query, number - shard << SHARD_BITS, *_ids_of(shard))
                    for start in range(0, len(rows), 64):
                        some = rows[start : start + 64]
                        rivals = ledger.by_paths([row.path for row in some])
                        if some := [row for row in some if row.path not in rivals]:
                            ledger.save(*some)

    def _apply_pins(self, ledger: Ledger) -> None:
        ledger.write("UPDATE files SET standing = 1 WHERE standing = ?", PINNED)
        for path in Pins(self._home.path).paths:
            ledger.set_priority(path, PINNED)


def _ids_of(shard: int) -> tuple[int, int]:
    return shard << SHARD_BITS, (shard + 1 << SHARD_BITS) - 1


def _copy(file: Path, to: Path) -> None:
    draft = to.with_suffix(".new")
    try:
        shutil.copyfile(file, draft)
        draft.replace(to)
    finally:
        draft.unlink(missing_ok=True)
