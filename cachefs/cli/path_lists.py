"""Reading a list of paths, of any length, in bounded memory."""

import codecs
import itertools
import os
from collections.abc import Iterator

import xxhash

from cachefs.errors import UserError

MAX_LINE_BYTES = 4096
# A manifest may name one shard for each of its samples. This many paths take about 80 MB.
_REMEMBERED = 1_000_000


def read(name: str) -> Iterator[str]:
    """Each path once, unless its repeats lie more than `_REMEMBERED` other paths apart."""
    recent, older = set[int](), set[int]()
    for path in _paths(name):
        if (digest := xxhash.xxh3_128_intdigest(path)) not in recent:
            if len(recent) >= _REMEMBERED:
                recent, older = set(), recent
            recent.add(digest)
            if digest not in older:
                yield os.fsdecode(path)
    if not recent:
        raise UserError(f"{name} lists no paths")


def read_in_order(name: str) -> Iterator[str]:
    """With its repeats, which may be those of the next epoch."""
    path = None
    for path, _ in itertools.groupby(_paths(name)):
        yield os.fsdecode(path)
    if path is None:
        raise UserError(f"{name} lists no paths")


def _paths(name: str) -> Iterator[bytes]:
    # Paths are bytes, whatever the locale. Latin-1 keeps them, and text mode knows all line ends.
    with open(0 if name == "-" else os.path.expanduser(name), encoding="latin-1") as file:
        for number, text in enumerate(iter(lambda: file.readline(MAX_LINE_BYTES + 1), ""), 1):
            line = text.encode("latin-1").removesuffix(b"\n")
            if b"\0" in line:
                raise UserError(f"{name} is not a list of paths in UTF-8: it holds NUL bytes")
            if len(line) > MAX_LINE_BYTES:
                raise UserError(f"line {number} of {name} is too long: at most 4096 bytes")
            if path := line.removeprefix(codecs.BOM_UTF8).strip():
                yield path
