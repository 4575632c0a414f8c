"""What the source shows under a name, taken into the tree. Nothing here awaits."""

import os
import stat

import trio

from cachefs.cache.catalog import Catalog
from cachefs.file.changes import Changes
from cachefs.file.lifecycle import Lifecycle
from cachefs.file.node import Directory, Node
from cachefs.file.open_file import OpenFiles
from cachefs.file.state import RETIRED, Event, State
from cachefs.fs.lifetimes import Lifetimes
from cachefs.fs.nodes import Name, Tree
from cachefs.fs.patterns import Patterns
from cachefs.fs.pin_audit import PinAudit
from cachefs.fs.places import Places
from cachefs.model import NEVER, Attrs, Page, agree
from cachefs.native.index import Index
from cachefs.source.devices import Devices


class Sightings:
    def __init__(
        self,
        tree: Tree,
        places: Places,
        files: OpenFiles,
        lifecycle: Lifecycle,
        changes: Changes,
        catalog: Catalog,
        pin_audit: PinAudit,
        index: Index,
        devices: Devices,
        bypass: Patterns,
        lifetimes: Lifetimes,
    ) -> None:
        self._tree, self._places, self._files = tree, places, files
        self._lifecycle, self._changes, self._catalog = lifecycle, changes, catalog
        self._pin_audit, self._index, self._devices = pin_audit, index, devices
        self._bypass, self._lifetimes = bypass, lifetimes

    def observe(self, at: Name, attrs: Attrs, asked: float, from_server: bool = False) -> bool:
        """False if a change of ours has outdated the answer."""
        if (tree := self._tree).recall:
            tree.last_with_number(attrs)  # an earlier daemon's node gets its name back
        node = at[0].children.get(at[1])
        if tree.touched_since(at, asked):
            return False
        if node and _outdates(node, at, asked):
            return True
        true_at = self._lifetimes.true_at(attrs.dev, asked, from_server)
        is_new_name = not (node and self._devices.same_file(node.attrs, attrs))
        if is_new_name or not node:
            if tree.touched_since(attrs.identity, asked):
                return False
            with tree.holding(at[0]):
                self._lose(at, unless=attrs)
                if not (node := self._arrive(at, attrs)):
                    self._changes.first_seen(node := self.new_node(at, attrs))
                    node.checked = asked
                    self._lifetimes.vouch_for_new(node, asked, true_at)
                    return True
        tree.prefer_name(node, at)
        self._changes.note_seen_again(node, attrs)
        was_expired, node.checked = node.checked == NEVER, asked
        self._lifetimes.vouch(node, asked, true_at)
        self.update(node, attrs, asked)
        if was_expired or is_new_name:
            self.match_bypass(node)
        if is_new_name:
            self._places.doubt_spellings(node)
        self.offer(node)
        return True

    def update(self, node: Node, attrs: Attrs, asked: float) -> None:
        """Give a node newer attributes."""
        if self._tree.touched_since(attrs.identity, asked):
            return
        if isinstance(node, Directory):
            if asked >= node.attrs_checked:
                node.packed, node.attrs_checked = attrs.pack(), asked
        elif not stat.S_ISREG(attrs.mode):
            node.packed = attrs.pack()
        else:
            if node.state is State.SETTLING:
                self.match_bypass(node)
            self._changes.observe(node, attrs, asked)

    def confirm(
        self, folder: Directory, page: Page, asked: float, from_server: bool = False
    ) -> Page:
        """`observe` in bulk, for files that have not changed. Returns the other entries."""
        find, touched_since, stable = folder.children.get, self._tree.touched_since, State.STABLE
        lifetimes = self._lifetimes
        offers, others, is_immutable = [], [], lifetimes.covers(folder)
        true_at = lifetimes.true_at(folder.attrs.dev, asked, from_server)
        for entry in page:
            node = find(entry[0])
            if (
                type(node) is Node
                and node.state is stable
                and node.parent is folder
                and (not is_immutable or lifetimes.is_immutable(node))
                and node.checked <= asked
                and (node.checked > NEVER or not self._bypass)
                and agree(node.packed, entry[1])
                and not touched_since((folder, entry[0]), asked)
            ):
                node.checked = asked
                lifetimes.vouch(node, asked, true_at)
                if lifetimes.is_vouched(node):
                    offers.append((node.name, node.id))
            else:
                others.append(entry)
        self._index.offer_names(folder.id, offers, asked + lifetimes.vouched_seconds(folder))
        return others

    def note_opened(self, node: Node, asked: float) -> None:
        """The file was opened on the source by its path, and the server gave its attributes."""
        self._lifetimes.vouch(node, asked, asked)
        self.offer(node)

    def observe_missing(self, at: Name, asked: float) -> bool:
        if self._tree.touched_since(at, asked):
            return False
        node = at[0].children.get(at[1])
        if node is None:
            self._pin_audit.note_missing(at)
        elif not _outdates(node, at, asked):
            self._lose(at)
        return True

    def offer(self, node: Node) -> None:
        """Let the front answer lookups of a file's name for what is left of its TTL."""
        if type(node) is Node and node.parent and node.checked > NEVER:
            if self._places.has_lost_a_name(node) or self._tree.spellings(node):
                return
            until = node.checked + self._lifetimes.grant_seconds(node)
            self._index.offer_names(node.parent.id, [(node.name, node.id)], until)
            if node.lent > trio.current_time():  # that has renewed its grant: see `Metadata.lend`
                self._tree.take_back(node)

    def nameless_node(self, attrs: Attrs) -> Node:
        node = self._create(attrs)
        node.checked = trio.current_time()
        self._tree.on_change(node)
        return node

    def new_node(self, at: Name, attrs: Attrs) -> Node:
        node = self._create(attrs)
        self._tree.add_name(*at, node)
        self._tree.unclaimed[at[0]] = node.checked = node.vouched = trio.current_time()
        if isinstance(node, Directory):
            node.attrs_checked = node.checked
        self.match_bypass(node)
        return node

    def match_bypass(self, node: Node) -> None:
        """After a file has got a name."""
        if self._bypass and node.parent and stat.S_ISREG(node.attrs.mode):
            paths = (self._places.path(*at) for at in self._tree.names(node))
            matches = any(map(self._bypass.match, paths))
            if matches != (node.state is State.BYPASSED):
                with self._files.holding(node) as file:
                    if matches and self._files.is_passed_through(file):
                        # Its readers need its cache file. Until they go, each use asks the source.
                        self._tree.expire(node)
                        file.changed()
                    else:
                        self._lifecycle.offer(node, Event.BYPASS if matches else Event.UNBYPASS)

    def _create(self, attrs: Attrs) -> Node:
        earlier = self._tree.last_with_number(attrs)
        node = self._tree.create(attrs, not (earlier and self._must_differ_from(earlier, attrs)))
        if earlier and self._devices.same_file(earlier.attrs, attrs) and self._is_in_use(earlier):
            self._tree.share_locks(earlier, node)
        return node

    def _must_differ_from(self, earlier: Node, attrs: Attrs) -> bool:
        """Whether a new node needs another `st_ino` than the last one with its inode number.

        Nothing else tells `tail -F` that its handle is stuck on an old version. But SQLite
        refuses to write a database whose number has changed, and a lock revives its handle.
        """
        if not self._is_in_use(earlier):
            return False
        if not self._devices.same_file(earlier.attrs, attrs):
            return True
        file = self._files.get(earlier)
        reads_and_writes = file is not None and file.readers + file.writers > file.handles
        return earlier.state in RETIRED and not reads_and_writes

    def _is_in_use(self, node: Node) -> bool:
        file = self._files.get(node)
        return self._files.has_handles(file) if file else self._index.delegation(node.id).opens > 0

    def _lose(self, at: Name, unless: Attrs | None = None) -> None:
        if node := at[0].children.get(at[1]):
            if isinstance(node, Directory):
                self._pin_audit.note_missing(at)
            else:
                self._catalog.note_name_lost(self._places.key(*at), unless)
            self._places.lose_name(at)

    def _arrive(self, at: Name, attrs: Attrs) -> Node | None:
        """Give a name to the node that its file has already, if it has one."""
        node = self._tree.current(attrs) if self._devices.has_real_inodes(attrs.dev) else None
        if node is None:
            return None
        known = node.attrs
        with self._tree.holding(node):
            if isinstance(node, Directory):
                is_same = self._devices.same_file(known, attrs)
                if not is_same or node in self._tree.lineage(at[0]):
                    return None
                is_moved = True
            else:
                is_same = self._devices.same_file(known, attrs) and self._is_no_reuse(
                    node, at, attrs
                )
                is_moved = not is_same or (attrs.nlink == 1 and attrs.stamps != known.stamps)
            for old in self._tree.names(node) if is_moved else ():
                if not isinstance(node, Directory):
                    self._catalog.note_name_lost(self._places.key(*old))
                self._places.lose_name(old)
            if not is_same:
                return None
            self._places.give_name(at, node)
            node.lookups += 1
        self._tree.forget_later(node, 1)
        for moved in self._tree.walk(node) if self._bypass else ():
            self.match_bypass(moved)
        if node.state in RETIRED:
            return None
        if isinstance(node, Directory) and self._lifetimes.covers(node):
            for moved in self._tree.walk(node):  # what is known of them may be stale
                self._tree.expire_all_of(moved)
        if isinstance(node, Directory) and not self._devices.tells_reuse(attrs):
            node.listed = None
            for child in node.children.values():
                self._tree.expire(child)
        return node

    def _is_no_reuse(self, node: Node, at: Name, attrs: Attrs) -> bool:
        """A new file may have got the inode number of one that was deleted."""
        known = node.attrs
        if self._devices.lacks_ctime(attrs.dev) and attrs.nlink == 1:
            spelling = at[0], os.fsdecode(at[1]).casefold()
            names = [
                (folder, os.fsdecode(name).casefold()) for folder, name in self._tree.names(node)
            ]
            return spelling in names or self._is_in_use(node)
        if self._devices.tells_reuse(attrs) or known.stamps[:2] == attrs.stamps[:2]:
            return True
        return min(known.nlink, attrs.nlink) > 1 or self._is_in_use(node)


def _outdates(node: Node, at: Name, asked: float) -> bool:
    """Whether we know more of this name than an answer can. `checked` speaks of one name alone."""
    is_newer = node.checked > asked and (node.parent, node.name) == at
    return is_newer or node.state is State.VIRTUAL
