"""cachefs ls."""

import itertools
import json
import os
import struct
import sys
from collections.abc import Iterator

import click

from cachefs.cli import output
from cachefs.control import client
from cachefs.control.protocol import Message
from cachefs.system.mounts import MountInfo
from cachefs.units import show_size

_FIGURES = struct.Struct("QQH")  # the size, the cached bytes, and the number of its kind
_MARKS = {"folder": "/", "link": "@"}
_ROW = "{:>10}  {:>10}  {:>4}  {:<11}  {}\n"


class _Listing:
    """Owns a folder's entries, packed, because they must all be there to be sorted."""

    def __init__(self, mount: MountInfo) -> None:
        self._mount, self._folder = mount, ""
        self._packed: list[bytes] = []
        self._kinds: dict[tuple[str, ...], int] = {}  # each is a type, and what pins the file

    def add(self, entries: list[Message]) -> None:
        for entry in entries:
            self._folder, _, name = entry["path"].rpartition("/")
            kind = self._kinds.setdefault((entry["type"], *entry["pinned_by"]), len(self._kinds))
            figures = _FIGURES.pack(entry["size"], entry["cached_bytes"], kind)
            self._packed.append(b"%b\0%b" % (os.fsencode(name), figures))

    def __iter__(self) -> Iterator[Message]:
        """Each name once: after a restart, the next daemon has sent them all again."""
        folder, kinds, last = client.shown(self._mount, self._folder), list(self._kinds), None
        self._packed.sort()
        for packed in self._packed:
            name, _, figures = packed.partition(b"\0")
            if last != (last := name):
                size, cached, kind = _FIGURES.unpack(figures)
                yield {
                    "path": f"{folder.rstrip('/')}/{os.fsdecode(name)}",
                    "type": kinds[kind][0],
                    "size": size,
                    "cached_bytes": cached,
                    "pinned_by": kinds[kind][1:],
                }


@click.command()
@click.argument("path", type=output.PATH, default=".")
@output.json_option
def ls(path: str, as_json: bool) -> None:
    """Show how much of each entry is cached, and what pins it.

    PATH may be under a mount or under its source, during a job or between jobs.

    \b
    Example:
      cachefs ls /mnt/imagenet/train
    """
    from cachefs.cli.finder import Finder

    with Finder() as finder:
        mount, inner = finder.locate(path)
        listing = _Listing(mount)
        listing.add(client.call(mount, "ls", [inner], on_page=listing.add))
    # A table that fits its columns to their texts takes minutes for a large folder.
    lines = _json(listing) if as_json else _table(listing)
    while text := "".join(itertools.islice(lines, 1024)):
        sys.stdout.write(text)


def _json(listing: _Listing) -> Iterator[str]:
    yield "["
    for number, entry in enumerate(listing):
        yield f"{',' * bool(number)}\n  {json.dumps(entry)}"
    yield "\n]\n"


def _table(listing: _Listing) -> Iterator[str]:
    yield _ROW.format("Size", "Cached", "", "Pinned by", "Name")
    for entry in listing:
        is_file, size, cached = entry["type"] == "file", entry["size"], entry["cached_bytes"]
        yield _ROW.format(
            show_size(size) if is_file else "",
            show_size(cached) if is_file or cached else "",
            f"{100 * cached // size}%" if is_file and size else "",
            ", ".join(entry["pinned_by"]),
            output.printable(entry["path"].rpartition("/")[2]) + _MARKS.get(entry["type"], ""),
        )
