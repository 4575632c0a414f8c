"""The folders that the kernel has open. The names that it was given go in the journal."""

import collections
import itertools
from collections.abc import Mapping

from cachefs.journal import Journal, Kind
from cachefs.namespace.listings import Listing

_NUMBER = 0xFFFFFFFF


class OpenFolders:
    """Owns the listings by handle."""

    def __init__(self, journal: Journal) -> None:
        self._journal = journal
        self._listings: dict[int, Listing] = {}
        self._numbers = itertools.count(1)
        self._page_ends: dict[int, list[int]] = collections.defaultdict(list)

    def __getitem__(self, number: int) -> Listing:
        return self._listings[number]

    def is_open(self, folder: int) -> bool:
        return any(listing.folder.id == folder for listing in self._listings.values())

    def add(self, listing: Listing) -> int:
        while (number := next(self._numbers) & _NUMBER) in self._listings:
            pass
        self._listings[number] = listing
        return number

    def remove(self, number: int) -> None:
        del self._listings[number]
        self.rewind(number)

    def rewind(self, number: int) -> None:
        for end in reversed(self._page_ends.pop(number, [])):
            self._journal.drop(Kind.LISTED, number << 32 | end)

    def note_given(self, number: int, end: int) -> None:
        """The kernel is about to get the names before this offset."""
        ends = self._page_ends[number]
        if (start := ends[-1] if ends else 0) < end:
            page = b"/".join(self._listings[number].names[start:end])
            self._journal.put(Kind.LISTED, number << 32 | end, page)
            ends.append(end)

    def restore(self, listings: Mapping[int, Listing]) -> None:
        names: dict[int, list[bytes]] = {number: [] for number in listings}
        for key in sorted(self._journal.keys(Kind.LISTED)):
            if key >> 32 in listings and (page := self._journal.get(Kind.LISTED, key)):
                names[key >> 32] += page.split(b"/")
                self._page_ends[key >> 32].append(key & _NUMBER)
            else:
                self._journal.drop(Kind.LISTED, key)
        for number, listing in listings.items():
            listing.restore(names[number])
        self._listings.update(listings)
