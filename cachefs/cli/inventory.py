"""Finds a user's caches, and the files that --protect kept on their sources."""

import contextlib
import errno
import functools
import os
import time
from collections.abc import Iterator, Sequence
from dataclasses import asdict, dataclass, field
from pathlib import Path

from cachefs.background import wait_briefly
from cachefs.cache import copies, dormant
from cachefs.cache.folder import FOLDER, is_mounted
from cachefs.cache.pins import Pins
from cachefs.cache.roster import Note, Roster
from cachefs.cache.spread import Spread
from cachefs.cli import places
from cachefs.config import Config
from cachefs.control import client
from cachefs.control.protocol import Message
from cachefs.errors import GONE, REFUSED, SOURCE_FAULTS, UserError, explain, tolerate
from cachefs.source import protected

_TIMEOUT_SECONDS = 3.0  # for a daemon or a source, which may hang


@dataclass
class Cache:
    """One row of `cachefs caches`. Its fields are the keys of --json."""

    kind: str  # "cache", or "kept" for a folder of kept files
    folder: str
    source: str | None
    used_bytes: int
    last_used: float
    mounted: bool = False
    mountpoint: str | None = None
    pins: int = 0
    kept_files: int = 0
    error: str | None = None
    removed: bool = False
    disks: list[str] = field(default_factory=list)  # its folders, if it has several

    def report(self) -> Message:
        return asdict(self)

    def remove(self) -> None:
        if self.kind == "kept":
            protected.remove_store(self.folder)
        else:
            dormant.remove(self.folder)
            for roster in (rosters := places.rosters()):
                roster.remove(self.folder)
            if any(Path(self.folder).parent == roster.path.parent for roster in rosters):
                # Only a default folder is ours to remove.
                with tolerate(GONE | REFUSED | {errno.ENOTEMPTY, errno.EBUSY}):
                    os.rmdir(self.folder)
        self.removed = True


def all_caches() -> list[Cache]:
    found = list(_caches().values())
    return found + _kept_on({cache.source for cache in found if cache.source})


def named(names: Sequence[str]) -> list[Cache]:
    known = _caches()
    found: dict[str, Cache] = {}
    for name in names:
        path = str(places.resolved(name))
        matches = [
            c for c in known.values() if path in (c.folder, c.source, c.mountpoint, *c.disks)
        ]
        if protected.is_store(os.fsencode(os.path.basename(path))):
            matches = [_kept_in(path)]
        elif not matches and (roster := places.roster()):
            matches = list(filter(None, [_examine(Roster(roster), Note(path))]))
        if not matches:
            raise UserError(f"{name} is not one of your caches, nor the source of one")
        found |= {cache.folder: cache for cache in matches}
    return list(found.values())


def idle_status(config: Config) -> Message:
    """What `status` can tell of a cache that is not mounted. It does not ask the source."""
    written = (
        note.written_at for _, note in places.notes() if note.folder == str(config.cache_dir)
    )
    with dormant.opened(str(config.cache_dir)) as records:
        totals, disk, store = records.ledger.totals(), records.store.space(), records.store
        members = store.members if isinstance(store, Spread) else []
        return {
            "source": str(config.source),
            "mountpoint": None,
            "last_used": max(written, default=0.0),
            "cache_dir": str(config.cache_dir),
            "cache_dirs": list(map(str, config.cache_folders)),
            "settings": config.as_flags(),
            "capacity_bytes": config.cache_size.of(disk.f_blocks * disk.f_frsize),
            "used_bytes": totals.charge + records.ledger.size,
            "cached_bytes": totals.held,
            "cached_files": totals.files,
            "pinned_bytes": totals.pinned,
            "pins": sorted(map(os.fsdecode, records.pins.paths)),
            "disk_problems": [f"{m.folder}: {m.problem}" for m in members if m.problem],
        }


def _caches() -> dict[str, Cache]:
    listed = {note.folder: (roster, note) for roster, note in places.notes()}
    found = {cache.folder: cache for pair in listed.values() if (cache := _examine(*pair))}
    for status in _statuses():
        folder, used = status["cache_dir"], status["used_bytes"]
        found[folder] = Cache("cache", folder, status["source"], used, time.time(), mounted=True)
        found[folder].mountpoint, found[folder].pins = status["mountpoint"], len(status["pins"])
    for cache in found.values():
        cache.disks = list(map(str, copies.read_known(Path(cache.folder))))
    return dict(sorted(found.items(), key=lambda item: -item[1].last_used))


def _statuses() -> Iterator[Message]:
    """They are more recent than the notes."""
    for mount in client.Locator().mounts:
        if mount.owner == os.geteuid():
            with contextlib.suppress(UserError):
                yield client.call(mount, "status", timeout=_TIMEOUT_SECONDS)


def _examine(roster: Roster, note: Note) -> Cache | None:
    """None if the folder holds no cache."""
    mounted, pins, error = False, 0, None
    try:
        mounted = is_mounted(note.folder)
        pins = len(Pins(Path(note.folder, FOLDER)).paths)
        if not mounted and not note.is_closed:
            note = dormant.trim(roster, note, 0)
    except (FileNotFoundError, NotADirectoryError):
        roster.remove(note.folder)
        return None
    except (OSError, UserError) as failure:
        error = explain(failure)
    when = time.time() if mounted else note.written_at
    cache = Cache("cache", note.folder, note.source or None, note.used, when, mounted)
    cache.mountpoint = note.mountpoint if mounted and note.mountpoint else None
    cache.pins, cache.error = pins, error
    return cache


def _kept_in(folder: str) -> Cache:
    files = protected.files_in_store(folder)
    size, changed = sum(file.st_size for file in files), os.stat(folder).st_mtime
    return Cache("kept", folder, os.path.dirname(folder), size, changed, kept_files=len(files))


def _kept_on(sources: set[str]) -> list[Cache]:
    found: list[Cache] = []

    def look(source: str) -> None:
        with tolerate(SOURCE_FAULTS):
            found.append(_kept_in(f"{source}/{protected.PREFIX.decode()}{os.geteuid()}"))

    wait_briefly(_TIMEOUT_SECONDS, *(functools.partial(look, source) for source in sources))
    return sorted((kept for kept in found if kept.kept_files), key=lambda kept: kept.folder)
