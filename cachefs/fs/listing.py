"""Listing folders. Outside --immutable each listing has the names that the source has now."""

from collections.abc import Awaitable, Callable, Iterator

import trio

from cachefs.config import Config
from cachefs.file.node import Directory, Node
from cachefs.file.state import State
from cachefs.fs.absences import Absences
from cachefs.fs.lifetimes import Lifetimes
from cachefs.fs.metadata import Metadata
from cachefs.fs.nodes import Tree
from cachefs.fs.pin_audit import PinAudit
from cachefs.fs.places import Places
from cachefs.fs.rights import Rights
from cachefs.fs.sightings import Sightings
from cachefs.model import NEVER, SETTLE_SECONDS, Attrs, Caller, Who, is_examined
from cachefs.source.source import Cursor, Source

_OPEN_TO_READ_SECONDS = 0.1  # a check at opendir does for a readdir that follows at once
BYTES_A_NAME = 32  # to guess a folder's length from its size

# The offset after it, its name, and its node or the little that is known without one.
Entry = tuple[int, bytes, Node | Attrs]


class Scan:
    """One pass over a folder on the source."""

    def __init__(
        self, folder: Directory, who: Who, names_only: bool = False, insists: bool = True
    ) -> None:
        self.folder, self.who, self.cursor = folder, who, Cursor(names_only)
        self.names = self.cursor.names
        # Entries of which only the name, kind and inode number are known.
        self.bare: dict[bytes, Attrs] = {}
        self.started, self.losses = trio.current_time(), folder.losses
        self.attrs, self.insists = folder.attrs, insists

    @property
    def done(self) -> bool:
        return self.cursor.done


class Listing:
    """An open folder. It keeps the names that it has seen, so that offsets stay valid."""

    def __init__(self, folder: Directory, who: Who) -> None:
        self.folder, self.who = folder, who
        self.names: list[bytes] = []
        self.scan: Scan | None = None
        self.has_begun = False
        self.checked = NEVER  # when the folder was last compared with the source's
        self.is_current = False  # whether the tree had all of its names then
        # The names that an earlier daemon gave out. They keep their offsets, and the rest follow.
        self.given: set[bytes] | None = None
        self._merged = 0

    def merge(self, found: list[bytes]) -> None:
        """Take in what a pass over the folder has found so far."""
        if self.given is None:
            self.names = found
        else:
            self.names += [name for name in found[self._merged :] if name not in self.given]
            self._merged = len(found)


async def _nothing(*_: object) -> None:
    pass


class Listings:
    def __init__(
        self,
        config: Config,
        tree: Tree,
        places: Places,
        sightings: Sightings,
        metadata: Metadata,
        lifetimes: Lifetimes,
        absences: Absences,
        rights: Rights,
        pin_audit: PinAudit,
        source: Source,
    ) -> None:
        self._tree, self._places, self._sightings = tree, places, sightings
        self._metadata, self._rights, self._pin_audit = metadata, rights, pin_audit
        self._lifetimes, self._absences = lifetimes, absences
        self._source, self._shared = source, config.shared
        # When each folder was scanned, and its version then, if any new name would change that.
        self._versions: dict[Directory, tuple[float, tuple[int, ...]]] = {}
        self.before_listing: Callable[[Directory, Who], Awaitable[None]] = _nothing  # it may scan

    def likely_length(self, folder: Directory) -> int:
        if folder.listed is not None:
            return len(folder.children)
        return max(len(folder.children), folder.attrs.size // BYTES_A_NAME)

    async def open(self, folder: Directory, caller: Caller) -> Listing:
        if self._shared:
            await self._rights.check_list(folder, caller)
        listing, began = Listing(folder, caller.who), trio.current_time()
        await self.before_listing(folder, caller.who)
        if not self._shared:
            await self._rights.check_mounters_list(
                folder, self._lifetimes.is_listed(folder), caller
            )
        # Only now can the kernel still be told to resolve the path anew.
        await self._check(listing, caller, began)
        return listing

    def dropped(self, folder: Directory) -> None:
        self._versions.pop(folder, None)

    async def entries(self, listing: Listing, offset: int, rewound: bool) -> Iterator[Entry]:
        """Some entries from an offset on. Use them at once."""
        if rewound:
            listing.given = None
        if rewound or not listing.has_begun:
            await self._begin(listing)
        folder, scan, names = listing.folder, listing.scan, listing.names
        while True:
            while offset >= len(names) and scan and not scan.done:
                await self.advance(scan)
                listing.merge(scan.names)
            if offset >= len(names):
                return iter(())
            name = names[offset]
            if scan and name in scan.bare:
                return _known_from(listing, offset)
            caller = Caller(listing.who)
            if name in folder.children or await self._metadata.lookup(folder, name, caller):
                return _known_from(listing, offset)
            offset += 1

    async def scan(self, folder: Directory, who: Who, insists: bool = True) -> Scan:
        scan = Scan(folder, who, insists=insists)
        with self._tree.holding(folder):
            while not scan.done:
                await self.advance(scan)
        return scan

    async def advance(self, scan: Scan) -> None:
        """Take in the next batch."""
        folder, sightings, asked = scan.folder, self._sightings, trio.current_time()
        page = await self._places.reach(
            folder, lambda place: self._source.scan(scan.who, place, scan.cursor), scan.insists
        )
        for name, packed in page if self._shared else sightings.confirm(folder, page, asked):
            attrs = Attrs.unpack(packed)
            if not is_examined(packed):
                scan.bare[name] = attrs._replace(dev=folder.attrs.dev)
            elif sightings.observe((folder, name), attrs, asked):
                self._metadata.note_right((folder, name), scan.who, asked)
            else:
                scan.losses = -1
        if scan.done and (scan.cursor.names_only or not scan.bare):
            self._finish(scan)

    async def clear_doubts(self, folder: Directory, nodes: list[Node], who: Who) -> None:
        """Have the server vouch for these files of one folder, in one trip to a thread."""
        if names := [node.name for node in nodes if self.is_in_doubt(node)]:
            asked = trio.current_time()
            page = await self._places.reach(
                folder, lambda place: self._source.ask_server(who, place, names), True
            )
            for name, packed in self._sightings.confirm(folder, page, asked, from_server=True):
                self._sightings.observe((folder, name), Attrs.unpack(packed), asked, True)

    def is_in_doubt(self, node: Node) -> bool:
        return not self._lifetimes.is_vouched(node)

    def _finish(self, scan: Scan) -> None:
        folder = scan.folder
        for name in folder.children.keys() - scan.names:
            if (node := folder.children.get(name)) and node.state is State.VIRTUAL:
                scan.names.append(name)
            self._sightings.observe_missing((folder, name), scan.started)
        if not scan.bare:
            if folder.losses == scan.losses:
                folder.listed = scan.started
                if all(map(folder.children.__contains__, scan.names)):
                    self._note_whole(scan)
            self._pin_audit.note_listed(folder)

    def _note_whole(self, scan: Scan) -> None:
        folder, attrs = scan.folder, scan.attrs
        if self._tree.touched_since(attrs.identity, scan.started):
            return
        self._absences.note_listed(folder, scan.who, scan.started)
        # A change within the same tick of the server's clock would leave the stamps as they are.
        age = self._source.clocks.age(attrs) - (trio.current_time() - scan.started)
        if age >= SETTLE_SECONDS and self._source.devices.stamps_folders(attrs.dev):
            self._versions[folder] = scan.started, attrs.version

    async def _check(self, listing: Listing, caller: Caller, began: float) -> None:
        """Find out, with one call at most, whether the tree has the names of when a call began."""
        folder, source = listing.folder, self._source
        is_listed = self._lifetimes.is_listed(folder)
        listed, version = self._versions.get(folder, (NEVER, None))

        async def compare() -> None:
            found = await self._places.reach(
                folder, lambda place: source.stat(caller.who, place, True), caller.insists
            )
            listing.is_current = found.version == version and listed == folder.listed

        async def check_place() -> None:
            await self._places.reach(folder, lambda at: source.check_place(caller.who, at), False)

        was_just_scanned = folder.listed is not None and folder.listed >= began
        listing.is_current = was_just_scanned or (is_listed and self._lifetimes.covers(folder))
        if not listing.is_current and is_listed and listed == folder.listed:
            if not await source.link.unless_away(compare):
                listing.is_current = True  # as far as can be known
        elif not listing.is_current and not caller.insists and folder is not self._tree.root:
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
            scan = Scan(folder, listing.who, names_only and not self._lifetimes.covers(folder))
            if not is_known or await link.unless_away(lambda: self.advance(scan)):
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
