"""A node's attributes in the form that pyfuse3 sends."""

from pyfuse3 import EntryAttributes

from cachefs.inodes.node import Node
from cachefs.inodes.numbers import natural_number
from cachefs.model import Attrs
from cachefs.vfs.vfs import Vfs

_BLOCK_SIZE = 128 << 10  # as the fast path answers
_UNKNOWN_NUMBER = 0xFFFFFFFF


def bare_entry(attrs: Attrs) -> EntryAttributes:
    """It has no node, so the kernel looks the name up when it needs more. libc skips number 0."""
    entry = EntryAttributes()
    entry.generation, entry.st_mode = natural_number(attrs) or _UNKNOWN_NUMBER, attrs.mode
    return entry


class Entries:
    """Makes those replies, with the timeouts that `Expiry` allows."""

    def __init__(self, vfs: Vfs) -> None:
        self._table, self._expiry, self._files = vfs.inodes.table, vfs.inodes.expiry, vfs.files
        self._open_watch, self._links = vfs.open_watch, vfs.namespace.links

    def claim(self, node: Node) -> EntryAttributes:
        """For a reply that gives the kernel a reference."""
        entry = self.entry(node)
        self._table.lend(node, entry.entry_timeout)
        return entry

    async def claim_file(self, node: Node) -> EntryAttributes:
        """The same for a file that may be open, whose size may have to wait."""
        with self._table.holding(node):
            await self._files.until_size_shows(node)
            return self.claim(node)

    def entry(self, node: Node) -> EntryAttributes:
        """pyfuse3 takes `st_ino` for the node's id. The fast path moves the generation there."""
        entry = self.describe(node)
        entry.generation, entry.st_ino = entry.st_ino, node.id
        return entry

    def describe(self, node: Node) -> EntryAttributes:
        entry, attrs = EntryAttributes(), self._files.visible_attrs(node)
        entry.st_ino, entry.st_blksize = self._table.numbers.shown(node), _BLOCK_SIZE
        entry.st_mode, entry.st_nlink, entry.st_rdev = attrs.mode, attrs.nlink, attrs.rdev
        entry.st_uid, entry.st_gid = attrs.uid, attrs.gid
        entry.st_size, entry.st_blocks = attrs.size, attrs.blocks
        entry.st_atime_ns, entry.st_mtime_ns = attrs.atime, attrs.mtime
        entry.st_ctime_ns = attrs.ctime
        entry.entry_timeout, entry.attr_timeout = self._expiry.kernel_timeouts(node)
        # Only getattr finds a rewritten link's size, which a move can change.
        if self._open_watch.is_lost(node) or self._links.may_rewrite(attrs.mode):
            entry.attr_timeout = 0
        return entry
