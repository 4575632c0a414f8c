"""The mounts that this machine is set up to have: by fstab, systemd's units and autofs's maps."""

import glob
import os
import re
from collections.abc import Iterator
from typing import NamedTuple

from cachefs.config import FS_TYPE
from cachefs.errors import GONE, REFUSED, tolerate
from cachefs.model import relative_to
from cachefs.system import mounts

_FSTAB = b"/etc/fstab"
_UNITS = [b"/%b/systemd/system/*.mount" % top for top in b"etc run usr/local/lib usr/lib".split()]
_MASTER_MAPS = b"/etc/auto.master", b"/etc/autofs/auto.master", b"/etc/auto.master.d/*.autofs"
_DIRECT = b"/-"


class Expected(NamedTuple):
    path: bytes
    named_in: bytes

    def __str__(self) -> str:
        path, file = map(os.fsdecode, self)
        return f"nothing is mounted on {path}, which {file} names"


def missing(path: bytes) -> Expected | None:
    """A mount that should hold a path, which is absolute and free of symlinks, and is not there."""
    table = mounts.table()
    holder = mounts.holding(path, table)
    may_hang = [mount.path for mount in table if mount.is_remote or mount.type == "autofs"]
    for spelling, file in (*_of_fstab(), *_of_systemd(), *_of_autofs()):
        if spelling.startswith(b"/"):
            point = os.path.normpath(mounts.resolve(spelling, may_hang))
            is_around = relative_to(path, point) is not None
            if is_around and len(point) > len(holder.path if holder else b"/"):
                return Expected(point, file)
    return None


def _read(file: bytes) -> bytes:
    with tolerate(GONE | REFUSED), open(file, "rb") as opened:
        return opened.read()
    return b""


def _rows(file: bytes) -> list[list[bytes]]:
    rows = map(bytes.split, _read(file).splitlines())
    return [row for row in rows if len(row) > 1 and not row[0].startswith(b"#")]


def _of_fstab() -> Iterator[Expected]:
    for _, point, *rest in _rows(_FSTAB):
        if rest[:1] != [FS_TYPE.encode()]:  # ours may cover its own source
            yield Expected(mounts.unescape(point), _FSTAB)


def _of_systemd() -> Iterator[Expected]:
    for unit in (file for pattern in _UNITS for file in glob.glob(pattern)):
        found = re.findall(rb"^\s*(Where|Type)[ \t]*=[ \t]*(.*?)\s*$", _read(unit), re.MULTILINE)
        settings = dict(found)
        # Distributions ship units for /tmp and the kernel's file systems, and leave some off.
        is_shipped = unit.startswith(b"/usr/lib/") and not _is_remote(settings.get(b"Type", b""))
        if not is_shipped and settings.get(b"Type") != FS_TYPE.encode():
            yield Expected(settings.get(b"Where", b""), unit)


def _is_remote(kind: bytes) -> bool:
    return os.fsdecode(kind).startswith(mounts.NETWORK_TYPES)


def _of_autofs() -> Iterator[Expected]:
    """These are missing only while autofs is off. It mounts the rest when they are opened."""
    for master in (file for pattern in _MASTER_MAPS for file in glob.glob(pattern)):
        for point, name, *_ in _rows(master):
            if point != _DIRECT:
                yield Expected(point, master)
            else:
                file = os.path.join(b"/etc", name.removeprefix(b"file:"))
                yield from (Expected(row[0], file) for row in _rows(file))
