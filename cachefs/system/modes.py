"""What a file's mode says of the rights of the user who mounted.

The source decides, and may know of ACLs. This only tells when it must be asked about a cached file.
"""

import functools
import os
import stat

from cachefs.model import Attrs
from cachefs.system import processes

_mounter = functools.cache(processes.own_identity)


def mode_decides(attrs: Attrs) -> bool:
    """No ACL overrules the owner's bits, and root may read the cache folder anyway."""
    return _mounter().uid in (0, attrs.uid)


def mode_allows(attrs: Attrs, mask: int) -> bool:
    """`mask` is that of access(2)."""
    uid, gid, groups = _mounter()
    if uid == 0:
        return not mask & os.X_OK or stat.S_ISDIR(attrs.mode) or bool(attrs.mode & 0o111)
    shift = 6 if attrs.uid == uid else 3 if attrs.gid in (gid, *groups) else 0
    return not mask & ~(attrs.mode >> shift)
