"""Reading a folder on the source, with the attributes of all its entries."""

import math
from weakref import WeakKeyDictionary

import trio
from cachetools import TTLCache

from cachefs.access.cache import AccessCache
from cachefs.config import Config
from cachefs.errors import SourceChanged
from cachefs.inodes.inodes import Inodes
from cachefs.inodes.node import Directory, Node
from cachefs.inodes.states import State
from cachefs.model import SETTLE_SECONDS, Attrs, Who, is_examined
from cachefs.namespace.dentries import DentryCache
from cachefs.namespace.pin_audit import PinAudit
from cachefs.source.scans import FEW_NAMES, Cursor
from cachefs.source.source import Source

BYTES_A_NAME = 32  # to guess a folder's length from its size
# A few names show that each costs a call. Only many show how many one call brings.
_MANY_NAMES = 128
_JUDGED_SECONDS = 300.0


class Scan:
    """One pass over a folder."""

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


class Scanner:
    """Takes scans into the table, and owns the version that each folder had at its last one.

    It also learns how many names, with their attributes, a scan gets for each call on the server.
    """

    def __init__(
        self,
        config: Config,
        inodes: Inodes,
        dentries: DentryCache,
        access: AccessCache,
        pin_audit: PinAudit,
        source: Source,
    ) -> None:
        self._inodes, self._dentries, self._access = inodes, dentries, access
        self._pin_audit, self._source, self._shared = pin_audit, source, config.shared
        self._versions = WeakKeyDictionary[Directory, tuple[float, tuple[int, ...]]]()
        self._yields: TTLCache[int, float] = TTLCache(math.inf, _JUDGED_SECONDS)  # by device

    def length(self, folder: Directory) -> int:
        """About how many names a scan would bring."""
        guess = folder.attrs.size // BYTES_A_NAME if folder.listed is None else 0
        return max(guess, len(folder.children))

    def names_a_call(self, folder: Directory) -> float:
        """Infinite until a scan has shown it."""
        if self._source.devices.lists_names_only(device := folder.attrs.dev):
            return 1
        return self._yields.get(device, math.inf)

    def costs_a_call_a_name(self, folder: Directory) -> bool:
        return self.names_a_call(folder) < 2

    def listed_version(self, folder: Directory) -> tuple[int, ...] | None:
        """Its version when the table got its names, if any new name would change that."""
        listed, version = self._versions.get(folder, (None, None))
        return version if listed == folder.listed else None

    async def scan(
        self, folder: Directory, who: Who, insists: bool = True, is_optional: bool = False
    ) -> Scan:
        """One that `is_optional` stops as soon as it turns out to cost a call for each name."""
        if self._inodes.table.nodes.get(folder.id) is not folder:  # dropped since it was queued
            raise SourceChanged
        scan = Scan(folder, who, insists=insists)
        with self._inodes.table.holding(folder):
            while not (scan.done or (is_optional and self.costs_a_call_a_name(folder))):
                await self.advance(scan)
        return scan

    async def advance(self, scan: Scan) -> None:
        """Take in the next batch."""
        folder, dentries, asked = scan.folder, self._dentries, trio.current_time()
        page = await self._inodes.paths.reach(
            folder, lambda place: self._source.scan(scan.who, place, scan.cursor), scan.insists
        )
        names_a_call = len(page) / max(1, scan.cursor.waits)
        if len(page) >= (FEW_NAMES if names_a_call < 2 else _MANY_NAMES):
            self._yields[folder.attrs.dev] = names_a_call
        for name, packed in page if self._shared else dentries.confirm(folder, page, asked):
            attrs = Attrs.unpack(packed)
            if not is_examined(packed):
                scan.bare[name] = attrs._replace(dev=folder.attrs.dev)
            elif dentries.observe((folder, name), attrs, asked):
                self._access.note_lookup((folder, name), scan.who, asked)
            else:
                scan.losses = -1
        if scan.done and (scan.cursor.names_only or not scan.bare):
            self._finish(scan)

    async def clear_doubts(self, folder: Directory, nodes: list[Node], who: Who) -> None:
        """Have the server vouch for these files of one folder, in one trip to a thread."""
        if names := [node.name for node in nodes if not self._inodes.expiry.is_vouched(node)]:
            asked = trio.current_time()
            page = await self._inodes.paths.reach(
                folder, lambda place: self._source.ask_server(who, place, names), True
            )
            for name, packed in self._dentries.confirm(folder, page, asked, from_server=True):
                self._dentries.observe((folder, name), Attrs.unpack(packed), asked, True)

    def _finish(self, scan: Scan) -> None:
        folder, listed = scan.folder, set(scan.names)
        has_all = all(map(folder.children.__contains__, listed))
        has_others = not has_all or len(folder.children) > len(listed)
        for name in set(folder.children) - listed if has_others else ():
            if (node := folder.children.get(name)) and node.state is State.VIRTUAL:
                scan.names.append(name)
            self._dentries.observe_missing((folder, name), scan.started)
        if not scan.bare:
            if folder.losses == scan.losses:
                folder.note_listed(scan.started)
                if has_all:
                    self._note_whole(scan)
            self._pin_audit.suspect(folder)

    def _note_whole(self, scan: Scan) -> None:
        folder, attrs, devices = scan.folder, scan.attrs, self._source.devices
        if self._inodes.own_changes.touched_since(attrs.identity, scan.started):
            return
        if self._inodes.expiry.covers(folder) and not devices.is_automounter(folder.attrs.dev):
            folder.missing_names().note_listing(scan.started, scan.who)
        # A change within the same tick of the server's clock would leave the stamps as they are.
        age = self._source.clocks.age(attrs) - (trio.current_time() - scan.started)
        if age >= SETTLE_SECONDS and devices.stamps_folders(attrs.dev):
            self._versions[folder] = scan.started, attrs.version
