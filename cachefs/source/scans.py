"""Listing folders on the source. All calls block."""

import operator
import os
import resource
import time
from collections.abc import Callable, Iterator
from stat import S_IFDIR, S_IFLNK, S_IFREG

from cachefs.model import Page, Who, is_examined, unexamined
from cachefs.source import protected
from cachefs.source.link import Link
from cachefs.source.paths import ONLY_FOLDER, Paths, Place
from cachefs.system import syscalls

# Lists an open folder, given its st_dev and our number for that. It may leave entries unexamined.
# It also says whether each page is plain: it has none of those, and no name with a leading dot.
Lister = Callable[[int, int, int], Iterator[tuple[Page, bool]]]
Pages = Iterator[tuple[Page, int]]

LISTING = os.O_RDONLY | os.O_DIRECTORY
_BATCH = 512
# A request waits for each batch. A few names are enough to show that each costs a call.
_BATCH_SECONDS, FEW_NAMES = 1.0, 16


def list_unexamined(folder: int, device: int, number: int) -> Iterator[tuple[Page, bool]]:
    with os.scandir(folder) as entries:
        for entry in entries:
            yield [(os.fsencode(entry.name), unexamined(entry.inode(), _kind(entry)))], False


def _kind(entry: os.DirEntry[str]) -> int:
    """0 for a FIFO, a socket or a device."""
    if entry.is_symlink():
        return S_IFLNK
    return S_IFDIR if entry.is_dir() else S_IFREG if entry.is_file() else 0


def _waits() -> int:
    """How often this thread has given up its processor, as it does for each call to a server."""
    return resource.getrusage(resource.RUSAGE_THREAD).ru_nvcsw


def scan(paths: Paths, lister: Lister | None, folder: Place) -> Pages:
    """A folder's entries, page by page, and how often the lister had to wait for each.

    Those that the caller may only list stay unexamined. With no `lister`, all do.
    """

    def examine(name: bytes, listed: bytes) -> bytes | None:
        try:
            return listed if names_only or is_examined(listed) else paths.stat(fd, name).pack()
        except FileNotFoundError:
            return None
        except PermissionError:
            return listed

    def examine_all(page: Page) -> Page:
        shown = (entry for entry in page if not protected.is_store(entry[0]))
        return [(name, packed) for name, listed in shown if (packed := examine(name, listed))]

    names_only = lister is None
    with paths.at(folder, ONLY_FOLDER) as found:
        fd = os.open(syscalls.descriptor_path(found), LISTING)
    try:
        device = syscalls.stat_at(fd, b"", syscalls.AT_HAND).dev
        number = paths.devices.number(device)
        if lister is None or paths.devices.is_automounter(number):
            lister = list_unexamined
        elif paths.devices.keeps_listings(number):
            os.posix_fadvise(fd, 0, 0, os.POSIX_FADV_DONTNEED)
        before = _waits()
        for page, is_plain in lister(fd, device, number):
            waits = 0 if lister is list_unexamined else _waits() - before
            yield page if is_plain else examine_all(page), waits
            before = _waits()
    finally:
        os.close(fd)


class Cursor:
    """Owns how far a listing has come."""

    def __init__(self, names_only: bool = False) -> None:
        self.names_only = names_only
        self.names: list[bytes] = []
        self.done = False
        self.waits = 0  # for the last batch
        # A thread that is left behind keeps the iterator, and the next call starts anew.
        self._pages: list[Pages] = []

    async def advance(self, link: Link, who: Who, start: Callable[[], Pages], about: bytes) -> Page:
        """The next entries. This alone does not block."""
        spare, self._pages = self._pages, []

        def read() -> tuple[Pages | None, Page, int]:
            pages = spare.pop() if spare else None
            if pages is None:
                pages = start()
                if seen := set(self.names):
                    pages = (([e for e in page if e[0] not in seen], 0) for page, _ in pages)
            # Whole pages only: what is left for a later call would be older than that call.
            batch, waits, deadline = Page(), 0, time.monotonic() + _BATCH_SECONDS
            for page, page_waits in pages:
                batch += page
                waits += page_waits
                if len(batch) >= (_BATCH if time.monotonic() < deadline else FEW_NAMES):
                    return pages, batch, waits
            return None, batch, waits

        pages, batch, self.waits = await link.ask(who, read, about)
        self._pages, self.done = [pages] if pages else [], pages is None
        self.names += map(operator.itemgetter(0), batch)
        return batch
