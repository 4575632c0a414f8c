"""Whether locate's nightly updatedb would walk a mount. It skips NFS and SMB, but not us."""

import os
import re
import shutil
from pathlib import Path

from cachefs.config import FS_TYPE
from cachefs.model import relative_to
from cachefs.system.mounts import MountInfo

SETTINGS = Path("/etc/updatedb.conf")


def crawled(table: list[MountInfo]) -> str | None:
    """What it would crawl, in words."""
    try:
        text = os.fsdecode(SETTINGS.read_bytes())
    except FileNotFoundError:
        if not shutil.which("updatedb"):
            return None
        text = ""
    except (PermissionError, IsADirectoryError):
        return None
    kinds = {kind.lower() for kind in _words(text, "PRUNEFS")}
    if FS_TYPE in kinds:
        return None
    ours = [mount for mount in table if mount.is_ours]
    if not ours:
        return "a new mount of root's"
    names, tops = set(_words(text, "PRUNENAMES")), _words(text, "PRUNEPATHS")
    pruned = [*map(os.fsencode, tops), *(m.path for m in table if m.type.lower() in kinds)]
    return ", ".join(
        os.fsdecode(mount.path)
        for mount in ours
        if not mount.owner  # FUSE keeps root out of a plain user's mount
        and all(relative_to(mount.path, top) is None for top in pruned)
        and names.isdisjoint(os.fsdecode(mount.path).split("/"))
    )


def _words(text: str, name: str) -> list[str]:
    return " ".join(re.findall(rf'^[ \t]*{name}[ \t]*=[ \t]*"([^"]*)"', text, re.MULTILINE)).split()
