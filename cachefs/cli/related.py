"""One cache for the jobs on a folder and those on the folders in it.

The ledger knows files by their absolute paths, so a cache serves any source. A job on /nas/img
takes the mount of /nas if that has a cache, and a first job on /nas takes over that of /nas/img.
"""

import contextlib
import re
import shutil
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from cachefs.cache.folder import is_in_use
from cachefs.cache.roster import Note, Roster
from cachefs.cli import last_use, places
from cachefs.errors import CACHE_DISK_FAULTS, UserError, tolerate


def may_share(flags: dict[str, Any]) -> bool:
    """Kept files lie at the top of their source, and a group's nodes must agree on theirs."""
    return not (flags["protect"] or flags["peers"])


def above(source: Path, flags: dict[str, Any]) -> tuple[Path, Path] | None:
    """For a source with no cache: the nearest folder above it that has one, and that cache."""
    if may_share(flags) and not places.existing_cache(source, flags["cache_dir"]):
        notes = {note.folder: note for _, note in places.notes()}
        for top in source.parents:
            if folder := places.existing_cache(top, flags["cache_dir"]):
                if _suits(notes.get(str(folder), Note(str(folder))), flags):
                    return top, folder
    return None


def take_over_from_below(source: Path, flags: dict[str, Any]) -> None:
    """Give a source with no cache the largest idle one of a folder in it."""
    if may_share(flags) and not places.existing_cache(source, flags["cache_dir"]):
        for roster, note in sorted(_below(source, flags), key=lambda pair: -pair[1].used):
            from cachefs.cache import dormant  # its import would slow every other job

            folder = Path(note.folder).with_name(places.label(source))
            with contextlib.suppress(UserError), tolerate(CACHE_DISK_FAULTS):
                return dormant.rename(roster, note._replace(source=str(source)), folder)


def rebased(globs: Sequence[str], source: Path, top: Path) -> list[str]:
    """Globs that match in `top` just what these match in `source`."""
    prefix = "/" + re.sub(r"([][*?\\])", r"\\\1", str(source.relative_to(top)))
    found = []
    for typed in globs:
        glob = typed.removeprefix("!")
        if Path(glob).is_relative_to(source):
            inner = "/" + (glob[len(str(source)) :].lstrip("/") or "*")
        elif "/" in glob.rstrip("/"):
            inner = "/" + glob.removeprefix("./").lstrip("/")
        else:
            inner = f"/**/{glob}"
        found.append("!" * (glob != typed) + prefix + inner)
    return found


def _below(source: Path, flags: dict[str, Any]) -> Iterator[tuple[Roster, Note]]:
    for roster, note in places.notes():
        below, folder = Path(note.source), Path(note.folder)
        if source in below.parents and source not in folder.parents and len(flags["cache_dir"]) < 2:
            if places.existing_cache(below, flags["cache_dir"]) == folder and _suits(note, flags):
                if not is_in_use(note.folder):
                    yield roster, note


def _suits(note: Note, flags: dict[str, Any]) -> bool:
    """Whether its own jobs could go on sharing it, and this job's limit leaves it whole."""
    last = last_use.load(Path(note.folder))
    if not last or not last.terms or last.protect or last.peers:
        return False
    size = flags["cache_size"]
    return not size or note.used <= size.of(sum(map(_size_of_disk, last.cache_folders)))


def _size_of_disk(folder: Path) -> int:
    with tolerate(CACHE_DISK_FAULTS):
        return shutil.disk_usage(folder).total
    return 0
