"""Asking the source about one name or node, and what to answer while it is away."""

import collections
import contextlib
from collections.abc import Awaitable

import trio

from cachefs.access.cache import AccessCache
from cachefs.cache.cache import Cache
from cachefs.cache.disk import DiskHung
from cachefs.cache.entry import stored_attrs
from cachefs.errors import SourceChanged
from cachefs.file.files import Files
from cachefs.file.open_file import OpenFile
from cachefs.inodes.inodes import Inodes
from cachefs.inodes.node import Directory, Name, Node
from cachefs.inodes.states import FOLLOWS_SOURCE, IN_MEMORY, RETIRED, State
from cachefs.model import NEVER, Attrs, Caller, Who
from cachefs.namespace.dentries import DentryCache
from cachefs.quirks import formats
from cachefs.source.source import Source
from cachefs.source.targets import NameIn

_ROUND_TRIPS = 32
_NEAR_SECONDS = 0.001
# Our own calls also wait for the event loop. A busy one would make any NAS look far.
_PROBES_COUNT_SECONDS = 30.0


class Refresher:
    """Renews what has expired, one call at a time. It owns the measure of what that costs."""

    def __init__(
        self,
        inodes: Inodes,
        files: Files,
        dentries: DentryCache,
        access: AccessCache,
        source: Source,
        cache: Cache,
    ) -> None:
        self._table, self._paths, self._expiry = inodes.table, inodes.paths, inodes.expiry
        self._bypass, self._files, self._dentries = inodes.bypass, files, dentries
        self._access, self._source, self._records = access, source, cache.records
        self._touched_since = inodes.own_changes.touched_since
        self._round_trips = collections.deque[float](maxlen=_ROUND_TRIPS)
        self._probed_at = NEVER
        self.stat_seconds = 0.0  # what a lookup has had to wait for the source lately

    @property
    def is_near(self) -> bool:
        """Whether an open in doubt can wait for a probe. Else files are vouched for ahead."""
        return self.stat_seconds < _NEAR_SECONDS

    def note_probes(self, round_trips: list[float]) -> None:
        self._probed_at = trio.current_time()
        self._note_round_trips(round_trips)

    def fresh(self, folder: Directory, name: bytes, who: Who) -> Node | None:
        """The node of this name, if the source need not be asked."""
        node = folder.children.get(name)
        if node is None or node.state is State.BYPASSED or node.state is State.CHECKING:
            return None
        is_checked = self._expiry.holds(node, node.checked) and (
            (node.parent is folder and node.name == name) or self._expiry.is_immutable(node)
        )
        if not is_checked and node.state is not State.VIRTUAL:
            return None
        return node if self._access.may_look_up((folder, name), who) else None

    async def revalidate(self, node: Node, who: Who) -> None:
        """Bring stale attributes up to date. A file that is gone keeps its own."""
        file, link = self._files.get(node), self._source.link
        node = file.node if file else node
        if file and node.state is State.WRITING:
            await link.unless_away(file.writes.stamp)
        elif self._is_stale(node):
            with self._table.holding(node), contextlib.suppress(SourceChanged, PermissionError):
                await link.unless_away(lambda: self.refresh(node, who))
        if node.state is State.CHECKING:
            await self._files.await_check(node)

    def is_in_doubt(self, node: Node, is_cached: bool) -> bool:
        """Whether an open must ask the server first. One that fetches does so anyway."""
        if node.state in IN_MEMORY or self._expiry.is_vouched(node):
            return False
        return is_cached or not self._expiry.holds(node, node.checked)

    async def clear_doubt(self, node: Node, who: Who) -> None:
        await self.revalidate(node, who)
        if (folder := node.parent) and not self._expiry.is_vouched(node):
            at = folder, node.name
            with self._table.holding(folder), contextlib.suppress(SourceChanged, PermissionError):
                if self._expiry.must_wait(node):
                    await self.refresh_name(at, Caller(who))
                else:
                    await self._source.link.unless_away(lambda: self.refresh_name(at, Caller(who)))

    async def refresh(self, node: Node, who: Who) -> None:
        """Ask the source for a node's attributes now."""
        file, asked = self._files.get(node), trio.current_time()
        if isinstance(node, Directory):
            return await self._refresh_folder(node, Caller(who), sync=False)
        if node.parent and not (node.state in FOLLOWS_SOURCE and file and file.source.any()):
            await self.refresh_name((node.parent, node.name), Caller(who))
            if node.parent:
                return
        if file and self._files.get(node) is file and node.state not in RETIRED:
            await self._refresh_by_descriptor(file)
        if not node.parent and node.checked < asked:
            node.note_checked(asked)
            if node.attrs.nlink and node.state not in RETIRED:  # a newer node may have its name
                found = await self._source.stat(who, self._paths.place(node))
                self._files.observe(node, found, asked)

    async def refresh_name(self, at: Name, caller: Caller, anew: bool = False) -> None:
        folder, name = at
        # A client keeps a folder's names, also missing ones, until it sees the folder change.
        if anew or not self._expiry.is_vouched(folder):
            if self._source.devices.cache_seconds(folder.attrs.dev):
                await self._refresh_folder(folder, caller, sync=True)
        known = folder.children.get(name)
        in_doubt = known is not None and not self._expiry.is_vouched(known)
        sync = in_doubt or (bool(self._bypass) and self._bypass.match(self._table.path(*at)))
        # The SMB client keeps a name for as long as its attributes, whatever the folder shows.
        sync |= anew and self._source.devices.is_smb(folder.attrs.dev)

        def look_up(name: NameIn) -> Awaitable[Attrs | None]:
            return self._source.look_up(caller.who, name, sync)

        while True:
            asked = trio.current_time()
            try:
                attrs = await self._paths.reach_name(at, look_up, caller.insists)
            except PermissionError:
                self._access.note_refused_lookup(at, caller.who)
                raise
            if asked - self._probed_at > _PROBES_COUNT_SECONDS:
                self._note_round_trips([trio.current_time() - asked])
            if attrs:
                taken = self._dentries.observe(at, attrs, asked, sync)
            else:
                taken = self._dentries.observe_missing(at, asked)
            node = folder.children.get(name)
            if in_doubt and node and node.checked > asked > node.vouched:
                continue  # a scan overtook this answer, with one that may be from the cache
            # While a change of ours to the name is under way, the table has what was true before.
            if taken or (attrs and node and self._touched_since(at, asked)):
                return self._access.note_lookup(at, caller.who, asked)
            await trio.sleep(0.002)

    async def last_known(self, at: Name, who: Who) -> tuple[bool, Node | None]:
        """With the source away: whether we know the answer to a lookup, and what it is."""
        folder, name = at
        if not self._access.may_look_up(at, who):
            return False, None
        key, ledger, row = self._paths.key(*at), self._records.ledger, None
        if key and name not in folder.children:
            with contextlib.suppress(DiskHung):
                row = await self._records.call(
                    lambda: ledger.by_path(key) or next(ledger.under(key), None)
                )
        if node := folder.children.get(name):
            return True, node
        # A folder with cached files gets inode number 0, so that the real one can take its place.
        attrs = row and (stored_attrs(row) if row.path == key else folder.attrs._replace(ino=0))
        if not attrs:
            # Any other name may be new, and a job must not take a checkpoint for missing.
            return formats.locked_by(name) in folder.children, None
        node = self._dentries.new_node(at, attrs)
        node.set_times(NEVER, NEVER)
        if isinstance(node, Directory):
            node.expire_attrs()
        return True, node

    def _note_round_trips(self, seconds: list[float]) -> None:
        """The longer ones may have waited for a processor, of which a scan needs even more."""
        self._round_trips += seconds
        self.stat_seconds = sorted(self._round_trips)[len(self._round_trips) // 4]

    def _is_stale(self, node: Node) -> bool:
        if isinstance(node, Directory):
            return not self._expiry.holds(node, node.attrs_checked)
        if node.state is State.STABLE:
            return not self._expiry.holds(node, node.checked)
        return node.state in FOLLOWS_SOURCE

    async def _refresh_by_descriptor(self, file: OpenFile) -> None:
        node, asked = file.node, trio.current_time()
        if descriptor := file.source.any():
            self._files.observe(node, await descriptor.stat(node.state is State.BYPASSED), asked)
            if not node.parent:
                node.note_checked(asked)

    async def _refresh_folder(self, folder: Directory, caller: Caller, sync: bool) -> None:
        asked = trio.current_time()
        sync |= not self._expiry.is_vouched(folder)
        found = await self._paths.reach(
            folder, lambda at: self._source.stat(caller.who, at, sync), caller.insists
        )
        self._files.observe(folder, found, asked)
        folder.vouch(asked, self._expiry.true_at(found.dev, asked, sync))
