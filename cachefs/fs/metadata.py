"""Lookups and attributes: when the source must be asked, and what to answer while it is away."""

import contextlib
import stat
from collections.abc import Awaitable, Callable

import trio

from cachefs.cache.disk import DiskHung
from cachefs.cache.entry import stored_attrs
from cachefs.cache.records import Records
from cachefs.config import Config
from cachefs.errors import SourceChanged
from cachefs.file.access import Access
from cachefs.file.changes import Changes
from cachefs.file.node import Directory, Node
from cachefs.file.open_file import OpenFile, OpenFiles
from cachefs.file.state import FOLLOWS_SOURCE, IN_MEMORY, RETIRED, State
from cachefs.file.writing import Writing
from cachefs.fs.absences import Absences
from cachefs.fs.answers import Answers
from cachefs.fs.lifetimes import Lifetimes
from cachefs.fs.nodes import Name, Tree
from cachefs.fs.patterns import Patterns
from cachefs.fs.places import Places
from cachefs.fs.sightings import Sightings
from cachefs.model import NEVER, Attrs, Caller, Who
from cachefs.source import protected
from cachefs.source.paths import Place
from cachefs.source.source import NameIn, Source

FOREVER = float(1 << 30)
# Stale answers should not outlast an outage.
_SHORT_SECONDS = 1.0
LOOKUP = "lookup"


async def _nothing(*_: object) -> None:
    pass


class Metadata:
    def __init__(
        self,
        config: Config,
        tree: Tree,
        places: Places,
        sightings: Sightings,
        answers: Answers,
        lifetimes: Lifetimes,
        absences: Absences,
        files: OpenFiles,
        access: Access,
        changes: Changes,
        writing: Writing,
        source: Source,
        records: Records,
        bypass: Patterns,
    ) -> None:
        self._tree, self._places, self._sightings, self._answers = tree, places, sightings, answers
        self._files, self._access, self._changes, self._writing = files, access, changes, writing
        self._source, self._link, self._records, self._bypass = source, source.link, records, bypass
        self._lifetimes, self._absences = lifetimes, absences
        self._ttl, self._shared = config.ttl, config.shared
        self.stat_seconds = 0.0  # what a single stat has cost lately
        # Whether a name that was never seen may be called missing while the source is away.
        self.may_be_made_here: Callable[[Name], bool] = lambda at: False
        # Either may scan the folder.
        self.before_asking: Callable[[Name, Who], Awaitable[None]] = _nothing
        self.after_miss: Callable[[Directory, Who], Awaitable[None]] = _nothing

    def attrs(self, node: Node) -> Attrs:
        if node.state in IN_MEMORY and (file := self._files.get(node)):
            return file.attrs._replace(size=len(file.local))
        if node.state is not State.STABLE and (file := self._files.get(node)) and file.streak:
            return file.attrs._replace(size=file.streak.end)
        return node.attrs

    def timeouts(self, node: Node) -> tuple[float, float]:
        """How long the kernel may keep the node's name, and its attributes."""
        state, left = node.state, self._time_left(node.checked)
        # A folder's name cannot be taken back from every kernel, so that is only ever lent.
        if node.checked > NEVER and self._lifetimes.is_immutable(node):
            left = min(self._ttl, FOREVER) if isinstance(node, Directory) else FOREVER
        # The kernel's names are common to all users, so on a shared mount it keeps none.
        name = 0 if self._shared or state is State.BYPASSED or self._tree.spellings(node) else left
        if isinstance(node, Directory):
            lasts = node.attrs_checked > NEVER and self._lifetimes.covers(node)
            return name, FOREVER if lasts else self._time_left(node.attrs_checked)
        return name, left if state is State.STABLE else 0

    def fresh(self, folder: Directory, name: bytes, who: Who) -> Node | None:
        """The node of this name, if the source need not be asked."""
        node = folder.children.get(name)
        if node is None or node.state is State.BYPASSED or node.state is State.CHECKING:
            return None
        is_checked = self._lifetimes.holds(node, node.checked) and (
            (node.parent is folder and node.name == name) or self._lifetimes.is_immutable(node)
        )
        if not is_checked and node.state is not State.VIRTUAL:
            return None
        if self._shared and not self._answers.is_fresh(who, self._right_to(folder, name)):
            return None
        return node

    def may_be_in_the_way(self, at: Name, is_busy: bool) -> bool:
        """Whether the kernel's lookup may be for mkdir, O_EXCL or the like, which EEXIST would end.

        FUSE does not say. But from Linux 5.11 such a call has the name looked up even if the kernel
        holds it, which gives it away. Otherwise only files, and folders among many in use, are
        taken from a scan: a trip for each would slow every epoch.
        """
        node = at[0].children.get(at[1])
        if node is None or self._shared or node.state is State.VIRTUAL:
            return False
        if self._lifetimes.is_immutable(node):
            return False
        self._tree.take_back(node)  # which tells for how long the front has lent it
        return node.lent > trio.current_time() or not (is_busy or stat.S_ISREG(node.attrs.mode))

    def lend(self, node: Node, seconds: float) -> None:
        """The kernel gets a reference, and may keep the name this long."""
        node.lookups += 1
        if seconds:
            node.lent = trio.current_time() + seconds
            self._tree.take_back(node)  # so that `may_be_in_the_way` sees an early lookup

    async def lookup(
        self, folder: Directory, name: bytes, caller: Caller, anew: bool = False
    ) -> Node | None:
        """The node of a name, or None. It must be claimed before the next await."""
        if not anew and (node := self.fresh(folder, name, caller.who)):
            return node
        at = folder, name
        if protected.is_store(name) or self._absences.is_missing(at, caller.who):
            return None
        with self._tree.holding(folder):
            while True:
                if not await self._link.unless_away(lambda: self._learn(at, caller, anew)):
                    known, node = await self._recall(at, caller.who)
                    if known:
                        return node
                    await self._refresh_name(at, caller)
                node = folder.children.get(name)
                if not node or node.state is not State.CHECKING:
                    return node
                await self._await_check(node)
                if folder.children.get(name) is node:
                    return node

    async def lookup_for_kernel(self, at: Name, caller: Caller, anew: bool) -> Node | None:
        """mkdir, link and the like get no second try if the lookup of their new name is sent back.

        So in a folder that has moved, a name that is missing both there and under the old path is
        called missing, which is right whichever the caller meant.
        """
        path = self._places.path(*at)
        try:
            return await self.lookup(*at, caller, anew)
        except SourceChanged:
            if caller.insists or await self._source.exists(caller.who, path):
                raise
            if await self.lookup(*at, caller._replace(insists=True), anew):
                raise
            return None

    async def revalidate(self, node: Node, who: Who) -> None:
        """Bring stale attributes up to date. A file that is gone keeps its own."""
        file = self._files.get(node)
        node = file.node if file else node
        if file and node.state is State.WRITING:
            await self._link.unless_away(lambda: self._writing.stamp(file))
        elif self._is_stale(node):
            with self._tree.holding(node), contextlib.suppress(SourceChanged, PermissionError):
                await self._link.unless_away(lambda: self.refresh(node, who))
        if node.state is State.CHECKING:
            await self._await_check(node)

    def is_in_doubt(self, node: Node, is_cached: bool) -> bool:
        """Whether an open must ask the server first. One that fetches does so anyway."""
        if node.state in IN_MEMORY or self._lifetimes.is_vouched(node):
            return False
        return is_cached or not self._lifetimes.holds(node, node.checked)

    async def clear_doubt(self, node: Node, who: Who) -> None:
        await self.revalidate(node, who)
        if (folder := node.parent) and not self._lifetimes.is_vouched(node):
            at = folder, node.name
            with self._tree.holding(folder), contextlib.suppress(SourceChanged, PermissionError):
                await self._link.unless_away(lambda: self._refresh_name(at, Caller(who)))

    def note_opened(self, node: Node, asked: float) -> None:
        self._sightings.note_opened(node, asked)

    async def refresh(self, node: Node, who: Who) -> None:
        """Ask the source for a node's attributes now."""
        file, asked = self._files.get(node), trio.current_time()
        if isinstance(node, Directory):
            return await self._refresh_folder(node, Caller(who), sync=False)
        follows = node.state in FOLLOWS_SOURCE
        if node.parent and not (follows and file and self._access.descriptor(file)):
            await self._refresh_name((node.parent, node.name), Caller(who))
            if node.parent:
                return
        if file and self._files.get(node) is file and node.state not in RETIRED:
            await self._refresh_by_descriptor(file)
        if not node.parent and node.checked < asked:
            node.checked = asked
            if node.attrs.nlink and node.state not in RETIRED:  # a newer node may have its name
                found = await self._source.stat(who, self._places.place(node))
                self._sightings.update(node, found, asked)

    def forget(self, node: Node, count: int) -> None:
        """The kernel drops references to a node, usually because it is short of memory.

        The next epoch will ask for a cached file again, so it stays while its folder is in use.
        """
        self._tree.take_back(node)
        node.lent = NEVER
        is_plain = node.parent and node.state is State.STABLE
        if is_plain and self._records.index.delegation(node.id).file:
            self._tree.forget_later(node, count)
            self._sightings.offer(node)
        else:
            self._tree.forget(node, count)

    def note_right(self, at: Name, who: Who, asked: float) -> None:
        """The source has shown this caller the name."""
        if self._shared:
            self._answers.put(who, self._right_to(*at), asked)

    def shown_at(self, at: Name, who: Who) -> float:
        """When the source last showed this caller the name."""
        return self._answers.asked(who, self._right_to(*at))

    def _right_to(self, folder: Directory, name: bytes) -> tuple[str, bytes]:
        return LOOKUP, self._places.path(folder, name)

    def _is_stale(self, node: Node) -> bool:
        if isinstance(node, Directory):
            return not self._lifetimes.holds(node, node.attrs_checked)
        if node.state is State.STABLE:
            return not self._lifetimes.holds(node, node.checked)
        return node.state in FOLLOWS_SOURCE

    def _time_left(self, checked: float) -> float:
        age = trio.current_time() - checked
        if age < self._ttl and checked > self._lifetimes.doubted_before:
            return min(self._ttl - age, FOREVER)
        return min(self._ttl, _SHORT_SECONDS) if self._link.problem else 0

    async def _await_check(self, node: Node) -> None:
        with self._files.holding(node) as file:
            await self._link.unless_lost(lambda: self._changes.await_check(file))

    async def _refresh_by_descriptor(self, file: OpenFile) -> None:
        node, asked = file.node, trio.current_time()
        if descriptor := self._access.descriptor(file):
            found = await descriptor.stat(node.state is State.BYPASSED)
            self._sightings.update(node, found, asked)
            if not node.parent:
                node.checked = asked

    async def _recall(self, at: Name, who: Who) -> tuple[bool, Node | None]:
        """With the source away: whether we know the answer to a lookup, and what it is."""
        folder, name = at
        if self._shared and not self._answers.is_fresh(who, self._right_to(*at)):
            return False, None
        key, ledger, row = self._places.key(*at), self._records.ledger, None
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
            return self.may_be_made_here(at), None
        node = self._sightings.new_node(at, attrs)
        node.checked = node.vouched = NEVER
        if isinstance(node, Directory):
            node.attrs_checked = NEVER
        return True, node

    async def _learn(self, at: Name, caller: Caller, anew: bool) -> None:
        """Bring a name up to date in the cheapest way."""
        began = trio.current_time()
        await self.before_asking(at, caller.who)
        if (node := self.fresh(*at, caller.who)) and (not anew or node.checked >= began):
            return
        if self._absences.is_missing(at, caller.who):
            return
        asked, losses = trio.current_time(), at[0].losses
        await self._refresh_name(at, caller, anew)
        if at[1] not in at[0].children:
            self._absences.note_missing(at, caller.who, asked, losses)
            await self.after_miss(at[0], caller.who)

    async def _refresh_folder(self, folder: Directory, caller: Caller, sync: bool) -> None:
        asked = trio.current_time()
        sync |= not self._lifetimes.is_vouched(folder)
        found = await self._places.reach(
            folder, lambda at: self._source.stat(caller.who, at, sync), caller.insists
        )
        self._sightings.update(folder, found, asked)
        self._lifetimes.vouch(folder, asked, self._lifetimes.true_at(found.dev, asked, sync))

    async def _refresh_name(self, at: Name, caller: Caller, anew: bool = False) -> None:
        folder, name = at
        # A client keeps a folder's names, also missing ones, until it sees the folder change.
        if anew or not self._lifetimes.is_vouched(folder):
            if self._source.devices.cache_seconds(folder.attrs.dev):
                await self._refresh_folder(folder, caller, sync=True)
        known = folder.children.get(name)
        in_doubt = known is not None and not self._lifetimes.is_vouched(known)
        sync = in_doubt or (bool(self._bypass) and self._bypass.match(self._places.path(*at)))

        def look_up(place: Place) -> Awaitable[Attrs | None]:
            return self._source.look_up(caller.who, NameIn(place, name), sync)

        while True:
            asked = trio.current_time()
            try:
                attrs = await self._places.reach(folder, look_up, caller.insists)
            except PermissionError:
                self._answers.drop(caller.who, self._right_to(*at))
                raise
            self.stat_seconds += (min(trio.current_time() - asked, 0.1) - self.stat_seconds) / 8
            if attrs:
                taken = self._sightings.observe(at, attrs, asked, sync)
            else:
                taken = self._sightings.observe_missing(at, asked)
            node = folder.children.get(name)
            if in_doubt and node and node.checked > asked > node.vouched:
                continue  # a scan overtook this answer, with one that may be from the cache
            # While a change of ours is under way, the table holds what was true before it.
            if taken or (attrs and node):
                return self.note_right(at, caller.who, asked)
            await trio.sleep(0.002)
