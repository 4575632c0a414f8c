"""What the source shows under a name, taken into the inode table. Nothing here awaits."""

import os
import stat

import trio

from cachefs.cache.cache import Cache
from cachefs.file.files import Files
from cachefs.inodes.inodes import Inodes
from cachefs.inodes.node import Directory, Name, Node
from cachefs.inodes.states import RETIRED, State
from cachefs.model import NEVER, Attrs, Page, Spawn, size_and_mode
from cachefs.namespace.pin_audit import PinAudit
from cachefs.source.devices import Devices
from cachefs.source.mutations import Stamps

Move = tuple[Node, Name, Name]

_OFFERED_KINDS = stat.S_IFREG, stat.S_IFDIR, stat.S_IFLNK


class DentryCache:
    """Decides which node each name leads to, and keeps the cache's paths in step with that."""

    def __init__(
        self,
        inodes: Inodes,
        files: Files,
        cache: Cache,
        devices: Devices,
        pin_audit: PinAudit,
        spawn: Spawn,
    ) -> None:
        self._inodes, self._table, self._paths = inodes, inodes.table, inodes.paths
        self._expiry, self._touched_since = inodes.expiry, inodes.own_changes.touched_since
        self._files, self._catalog, self._index = files, cache.catalog, cache.index
        self._devices, self._pin_audit, self._spawn = devices, pin_audit, spawn

    # What the source shows

    def observe(self, at: Name, attrs: Attrs, asked: float, from_server: bool = False) -> bool:
        """False if a change of ours has outdated the answer."""
        if (table := self._table).is_restoring:
            table.last_with_number(attrs)  # an earlier daemon's node gets its name back
        node = at[0].children.get(at[1])
        if self._touched_since(at, asked):
            return False
        if node and _outdates(node, at, asked):
            return True
        true_at = self._expiry.true_at(attrs.dev, asked, from_server)
        is_new_name = not (node and self._devices.same_file(node.attrs, attrs))
        if is_new_name or not node:
            if self._touched_since(attrs.identity, asked):
                return False
            if not (node or table.last_with_number(attrs)):  # as for most names of a first scan
                self._note_first_seen(at, table.create(attrs), attrs, asked, true_at)
                return True
            with table.holding(at[0]):
                self._lose(at, unless=attrs)
                if not (node := self._arrive(at, attrs)):
                    self._note_first_seen(at, self._create(attrs), attrs, asked, true_at)
                    return True
        table.prefer_name(node, at)
        self._files.revalidator.note_seen_again(node, attrs)
        was_expired = node.checked == NEVER
        node.note_checked(asked)
        node.vouch(asked, true_at)
        self._files.observe(node, attrs, asked)
        if was_expired or is_new_name:
            self._files.match_bypass(node)
        if is_new_name:
            self._doubt_spellings(node)
        self.offer(node)
        return True

    def confirm(
        self, folder: Directory, page: Page, asked: float, from_server: bool = False
    ) -> Page:
        """`observe` in bulk, for what has not changed. Returns the other entries."""
        return folder.renew(page, asked, self._expiry.true_at(folder.attrs.dev, asked, from_server))

    def observe_missing(self, at: Name, asked: float) -> bool:
        if self._touched_since(at, asked):
            return False
        node = at[0].children.get(at[1])
        if node is None:
            self._pin_audit.suspect(at[0])
        elif not _outdates(node, at, asked):
            self._lose(at)
        return True

    def note_opened(self, node: Node, asked: float) -> None:
        """The file was opened on the source by its path, and the server gave its attributes."""
        node.vouch(asked, asked)
        self.offer(node)

    # The kernel and the fast path

    def offer(self, node: Node) -> None:
        """Let the fast path answer lookups of its name, and renew it."""
        if node.parent and stat.S_IFMT(size_and_mode(node.packed)[1]) in _OFFERED_KINDS:
            if not (self._paths.has_lost_a_name(node) or self._table.spellings(node)):
                self._expiry.publish(node, with_name=True)

    def forget(self, node: Node, count: int) -> None:
        """The kernel drops references to a node, usually because it is short of memory.

        The next epoch will ask for a cached file again, so it stays: see inodes/unclaimed.py.
        """
        if node.parent and node.state is State.STABLE and self._index.delegation(node.id).file:
            self._table.unclaimed.note_cached(node.parent)
            self._table.forget_later(node, count)
        else:
            self._table.forget(node, count)

    # What we have changed

    def nameless_node(self, attrs: Attrs) -> Node:
        node = self._create(attrs)
        node.note_checked(trio.current_time())
        self._table.checkpoint(node)
        return node

    def new_node(self, at: Name, attrs: Attrs) -> Node:
        node, now = self._create(attrs), trio.current_time()
        node.set_times(now, now)
        self._name(at, node)
        return node

    def move(self, moves: list[Move]) -> None:
        """One for a rename, and two for an exchange."""
        keys = self._paths.key(*moves[0][1]), self._paths.key(*moves[0][2])
        (self._catalog.exchange if len(moves) == 2 else self._catalog.move)(*keys)
        for _, old, _ in moves:
            self._remove_all_spellings(old)
        for node, _, new in moves:
            if node.state in RETIRED or node in new[0].lineage():
                new[0].forget_listing()
            else:
                self._table.clear_last_seen(node)
                if isinstance(node, Directory):
                    self._table.unlist(node)
                self._table.add_name(*new, node)
            if isinstance(node, Directory):
                self._paths.note_moved_onto(new)
                self._expiry.void_rights()

    def remove(self, at: Name, stamps: Stamps | None) -> Node | None:
        """The source has just taken this name from its file. Returns a node that has none left."""
        node, key = at[0].children.get(at[1]), self._paths.key(*at)
        self._remove_all_spellings(at)
        if node and node.parent and stamps and key:
            self._catalog.move_to_link(key, self._paths.key(node))
        else:
            self._catalog.discard_path(key)
        return node if node and not node.parent else None

    def _name(self, at: Name, node: Node) -> None:
        self._table.add_name(*at, node)
        self._table.unclaimed.add(at[0])
        if isinstance(node, Directory):
            node.note_attrs_checked(trio.current_time())
        self._files.match_bypass(node)

    def _note_first_seen(
        self, at: Name, node: Node, attrs: Attrs, asked: float, true_at: float
    ) -> None:
        self._name(at, node)
        self._files.revalidator.first_seen(node, attrs)
        self._expiry.note_first_seen(node, asked, true_at)
        if stat.S_IFMT(attrs.mode) in _OFFERED_KINDS:  # a new node has had no other name
            self._expiry.publish(node, with_name=True)

    def _remove_all_spellings(self, at: Name) -> None:
        node = at[0].children.get(at[1])
        if node and (others := [other for other in self._table.spellings(node) if other != at]):
            self._inodes.invalidator.take_spellings(node, others)
            for other in others:
                self._catalog.discard_path(self._paths.key(*other))
                self._table.remove_name(*other)
        self._table.remove_name(*at)

    def _doubt_spellings(self, node: Node) -> None:
        """A change through one spelling ends the others, so nobody may remember any."""
        if names := self._table.spellings(node):
            self._table.take_back(node)
            for folder, _ in names:
                folder.forget_listing()
            in_kernel = [(folder.id, name) for folder, name in names]
            self._spawn(self._inodes.kernel.expire_names, in_kernel)

    def _create(self, attrs: Attrs) -> Node:
        earlier = self._table.last_with_number(attrs)
        if not (earlier and self._files.table.has_handles(earlier)):
            return self._table.create(attrs)
        is_same = self._devices.same_file(earlier.attrs, attrs)
        node = self._table.create(attrs, is_same and not self._must_differ_from(earlier, attrs))
        if is_same:
            self._table.share_locks(earlier, node)
        return node

    def _must_differ_from(self, earlier: Node, attrs: Attrs) -> bool:
        """Whether a file's new node needs another `st_ino` than its last, which is in use.

        Nothing else tells `tail -F` that its handle is stuck on an old version. But SQLite
        refuses to write a database whose number has changed, and a lock revives its handle.
        One that has only lost its cache file gets an error at the next change instead.
        """
        if earlier.id in self._files.lifecycle.left_behind and earlier.attrs.stamps == attrs.stamps:
            return False
        handles = file.handles if (file := self._files.get(earlier)) else None
        reads_and_writes = handles and handles.readers + handles.writers > handles.count
        return earlier.state in RETIRED and not reads_and_writes

    def _lose(self, at: Name, unless: Attrs | None = None) -> None:
        if node := at[0].children.get(at[1]):
            if isinstance(node, Directory):
                self._pin_audit.suspect(at[0])
            else:
                self._catalog.note_name_lost(self._paths.key(*at), unless)
            self._paths.lose_name(at)

    def _arrive(self, at: Name, attrs: Attrs) -> Node | None:
        """Give a name to the node that its file has already, if it has one."""
        table = self._table
        node = table.current(attrs) if self._devices.has_real_inodes(attrs.dev) else None
        if node is None:
            return None
        known, is_same = node.attrs, self._devices.same_file(node.attrs, attrs)
        with table.holding(node):
            if isinstance(node, Directory):
                if not is_same or node in at[0].lineage():
                    return None
                # It may be a new folder with a deleted one's number, and so may each file in it.
                if self._devices.lacks_ctime(attrs.dev) and not self._is_a_spelling(at, node):
                    return None
                is_moved = True
            else:
                is_same = is_same and self._is_no_reuse(node, at, attrs)
                is_moved = not is_same or (attrs.nlink == 1 and attrs.stamps != known.stamps)
            for old in table.names(node) if is_moved else ():
                if not isinstance(node, Directory):
                    self._catalog.note_name_lost(self._paths.key(*old))
                self._paths.lose_name(old)
            if not is_same:
                return None
            self._paths.give_name(at, node)
            table.hold(node)
        table.forget_later(node, 1)
        for moved in table.walk(node) if self._inodes.bypass else ():
            self._files.match_bypass(moved)
        if isinstance(node, Directory):
            self._doubt_contents(node, attrs)
        return None if node.state in RETIRED else node

    def _doubt_contents(self, folder: Directory, attrs: Attrs) -> None:
        """Of a folder that has turned up under a new name."""
        if self._expiry.covers(folder):
            for moved in self._table.walk(folder):
                self._expiry.expire_all_of(moved)
        if not self._devices.tells_reuse(attrs):
            folder.forget_listing()
            for child in folder.children.values():
                self._expiry.expire(child)

    def _is_a_spelling(self, at: Name, node: Node) -> bool:
        return _folded(at) in map(_folded, self._table.names(node))

    def _is_no_reuse(self, node: Node, at: Name, attrs: Attrs) -> bool:
        """A new file may have got the inode number of one that was deleted."""
        known, has_handles = node.attrs, self._files.table.has_handles
        if self._devices.lacks_ctime(attrs.dev) and attrs.nlink == 1:
            return self._is_a_spelling(at, node) or has_handles(node)
        if self._devices.tells_reuse(attrs) or known.stamps[:2] == attrs.stamps[:2]:
            return True
        return min(known.nlink, attrs.nlink) > 1 or has_handles(node)


def _folded(at: Name) -> tuple[Directory, str]:
    return at[0], os.fsdecode(at[1]).casefold()


def _outdates(node: Node, at: Name, asked: float) -> bool:
    """Whether we know more of this name than an answer can. `checked` speaks of one name alone."""
    is_newer = node.checked > asked and (node.parent, node.name) == at
    return is_newer or node.state is State.VIRTUAL
