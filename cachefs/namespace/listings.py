"""Listing folders. Outside --immutable each listing has the names that the source has now."""

from collections.abc import Iterator

import trio

from cachefs.access.access import Access
from cachefs.config import Config
from cachefs.inodes.inodes import Inodes
from cachefs.inodes.node import ROOT, Directory, Node
from cachefs.model import NEVER, Attrs, Caller, Who
from cachefs.namespace.lookups import Lookups
from cachefs.namespace.scan_ahead import ScanAhead
from cachefs.namespace.scanner import Scan, Scanner
from cachefs.source.source import Source

_OPEN_TO_READ_SECONDS = 0.1  # a check at opendir does for a readdir that follows at once

# The offset after it, its name, and its node or the little that is known without one.
Entry = tuple[int, bytes, Node | Attrs]


class Listing:
    """An open folder. It keeps the names that it has seen, so that offsets stay valid."""

    def __init__(self, folder: Directory, who: Who) -> None:
        self.folder, self.who = folder, who
        self.names: list[bytes] = []
        self.scan: Scan | None = None
        self.has_begun = False
        self.checked = NEVER  # when the folder was last compared with the source's
        self.is_current = False  # whether the table had all of its names then
        # The names that an earlier daemon gave out. They keep their offsets, and the rest follow.
        self.given: set[bytes] | None = None
        self._merged = 0

    def restore(self, names: list[bytes]) -> None:
        self.names, self.given = names, set(names)

    def merge(self, found: list[bytes]) -> None:
        """Take in what a pass over the folder has found so far."""
        if self.given is None:
            self.names = found
        else:
            self.names += [name for name in found[self._merged :] if name not in self.given]
            self._merged = len(found)


class Listings:
    """Decides whether an open folder is served from the table or from a new scan."""

    def __init__(
        self,
        config: Config,
        inodes: Inodes,
        scanner: Scanner,
        scan_ahead: ScanAhead,
        lookups: Lookups,
        access: Access,
        source: Source,
    ) -> None:
        self._paths, self._expiry, self._shared = inodes.paths, inodes.expiry, config.shared
        self._scanner, self._scan_ahead, self._lookups = scanner, scan_ahead, lookups
        self._permissions, self._source = access.permissions, source

    async def open(self, folder: Directory, caller: Caller) -> Listing:
        if self._shared:
            await self._permissions.check_list(folder, caller)
        listing, began = Listing(folder, caller.who), trio.current_time()
        await self._scan_ahead.before_listing(folder, caller.who)
        if not self._shared:
            await self._permissions.check_mounters_list(
                folder, self._expiry.is_listed(folder), caller
            )
        # Only now can the kernel still be told to resolve the path anew.
        await self._check(listing, caller, began)
        return listing

    async def entries(self, listing: Listing, offset: int, rewound: bool) -> Iterator[Entry]:
        """Some entries from an offset on. Use them at once."""
        if rewound:
            listing.given = None
        if rewound or not listing.has_begun:
            await self._begin(listing)
        folder, scan, names = listing.folder, listing.scan, listing.names
        while True:
            while offset >= len(names) and scan and not scan.done:
                await self._scanner.advance(scan)
                self._scan_ahead.after_asking(folder)
                listing.merge(scan.names)
            if offset >= len(names):
                return iter(())
            name = names[offset]
            if scan and name in scan.bare:
                return _known_from(listing, offset)
            caller = Caller(listing.who)
            if name in folder.children or await self._lookups.lookup(folder, name, caller):
                return _known_from(listing, offset)
            offset += 1

    async def _check(self, listing: Listing, caller: Caller, began: float) -> None:
        """Find out, with one call at most, whether the table has the names of when a call began."""
        folder, source = listing.folder, self._source
        is_listed = self._expiry.is_listed(folder)
        version = self._scanner.listed_version(folder)
        listed = folder.listed

        async def compare() -> None:
            found = await self._paths.reach(
                folder, lambda place: source.stat(caller.who, place, True), caller.insists
            )
            listing.is_current = found.version == version and listed == folder.listed

        async def check_place() -> None:
            await self._paths.reach(folder, lambda at: source.check_place(caller.who, at), False)

        was_just_scanned = folder.listed is not None and folder.listed >= began
        listing.is_current = was_just_scanned or (is_listed and self._expiry.covers(folder))
        may_reuse = version is not None and (is_listed or self._scan_ahead.names_suffice(folder))
        if not listing.is_current and may_reuse:
            if not await source.link.unless_away(compare):
                listing.is_current = True  # as far as can be known
        elif not listing.is_current and not caller.insists and folder.id != ROOT:
            await source.link.unless_away(check_place)
        listing.checked = trio.current_time()

    async def _begin(self, listing: Listing) -> None:
        folder, link, now = listing.folder, self._source.link, trio.current_time()
        if listing.has_begun or now - listing.checked > _OPEN_TO_READ_SECONDS:
            await self._check(listing, Caller(listing.who), now)
        listing.has_begun, listing.scan = True, None
        if not listing.is_current or folder.listed in (None, NEVER):
            is_known = folder.listed is not None
            names_only = not is_known and self._source.devices.lists_names_only(folder.attrs.dev)
            scan = Scan(folder, listing.who, names_only and not self._expiry.covers(folder))
            if not is_known or await link.unless_away(lambda: self._scanner.advance(scan)):
                listing.scan = scan
                return listing.merge(scan.names)
        listing.merge(list(folder.children))


def _known_from(listing: Listing, offset: int) -> Iterator[Entry]:
    # Nodes come from the live table: those of the snapshot would undo a write or an unlink.
    names, children = listing.names, listing.folder.children
    bare = listing.scan.bare if listing.scan else {}
    while offset < len(names) and (found := bare.get(names[offset]) or children.get(names[offset])):
        yield offset + 1, names[offset], found
        offset += 1
