"""When the kernel drops a file's pages, and which handles go past them.

The kernel copies a write into its page, unlocks the page, and only then sends us the write. If the
page is dropped and read again meanwhile, it holds the old bytes for good. So pages must stay while
a file is being written.
"""

from cachefs.fs.nodes import BYPASS, LIVE, OUTDATED, TAINTED
from cachefs.fs.open_files import OpenFile


def keep_at_open(file: OpenFile, in_cache: bool, other_writers: int) -> bool:
    """Whether an open leaves the pages alone. No await may come between this and the reply."""
    node, content = file.node, file.content
    if node.flags & TAINTED or _follows_source(file, other_writers):
        keep = False
    elif node.flags & OUTDATED:
        keep = bool(other_writers and (content.changes or content.gate.changing))
    else:
        keep = in_cache or other_writers > 0
    if not keep:
        node.flags &= ~(TAINTED | OUTDATED)
    return keep


def are_skipped(file: OpenFile) -> bool:
    """Whether a new handle sends us every read, so that it sees changes made elsewhere.

    Mapping such a handle drops the pages, and so does writing through it.
    """
    return _follows_source(file, file.writers)


def _follows_source(file: OpenFile, writers: int) -> bool:
    flags = file.node.flags
    return file.local is None and bool(flags & BYPASS or (flags & LIVE and not writers))
