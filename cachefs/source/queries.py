"""The calls that change nothing on the source and leave nothing open. All block."""

import contextlib
import errno
import os

from cachefs.errors import GONE, REFUSED, SOURCE_FAULTS, tolerate
from cachefs.model import Attrs, Page, relative_to
from cachefs.source.paths import ONLY_PATH, Paths, Place, closing
from cachefs.source.scans import LISTING
from cachefs.source.targets import NameIn, Target, open_target, reach
from cachefs.system import syscalls
from cachefs.system.syscalls import descriptor_path


def look_up(paths: Paths, at: NameIn, sync: bool) -> Attrs | None:
    with paths.folder(at.folder) as folder:
        try:
            fd = os.open(at.name, ONLY_PATH, dir_fd=folder)
        except FileNotFoundError:
            return None
        try:
            attrs = paths.stat(fd, sync=sync)
        except OSError as error:
            os.close(fd)
            if error.errno == errno.ENOENT:
                return None
            raise
    paths.retain(fd, attrs)
    return attrs


def ask_server(paths: Paths, place: Place, names: list[bytes]) -> Page:
    """The server's attributes for those of a folder's names that the caller can reach."""
    with paths.folder(place) as folder:
        found = paths.stat_all(folder, names, True, {errno.ENOENT, errno.EACCES, errno.EPERM})
    return [(name, packed) for name, packed in zip(names, found, strict=True) if packed]


def stat_place(paths: Paths, place: Place, sync: bool = False) -> Attrs:
    with paths.at(place) as fd:
        return paths.stat(fd, sync=sync)


def stat_paths(paths: Paths, wanted: list[bytes], sync: bool = False) -> list[Attrs | None]:
    """A hint of what is at each path from the root: this may follow a symlink on the way."""
    found = paths.stat_all(paths.root, wanted, sync, GONE | REFUSED | {errno.ENAMETOOLONG})
    return [Attrs.unpack(packed) if packed else None for packed in found]


def exists(paths: Paths, path: bytes) -> bool:
    """Whether anything may be at a path from the root."""
    try:
        with paths.opened(path, ONLY_PATH):
            return True
    except (FileNotFoundError, PermissionError) as error:
        return isinstance(error, PermissionError)


def check_place(paths: Paths, place: Place) -> None:
    with paths.at(place):
        pass


def read_link(paths: Paths, place: Place) -> bytes:
    with paths.at(place) as fd:
        return os.readlink(b"", dir_fd=fd)


def get_xattr(paths: Paths, target: Target, name: bytes) -> bytes:
    with reach(paths, target) as fd:
        return os.getxattr(descriptor_path(fd), name)


def list_xattrs(paths: Paths, target: Target) -> list[bytes]:
    with reach(paths, target) as fd:
        return list(map(os.fsencode, os.listxattr(descriptor_path(fd))))


def check_access(paths: Paths, target: Target, mask: int) -> None:
    with reach(paths, target) as fd:
        syscalls.check_access(fd, mask)


def check_open(paths: Paths, target: Target, flags: int) -> Attrs:
    if flags == os.O_RDONLY and isinstance(target, Place):
        if paths.devices.checks_rights_on_client(target.attrs.dev):
            with paths.at(target) as fd:
                syscalls.check_access(fd, os.R_OK)
                return paths.stat(fd)
    with closing(open_target(paths, target, flags & ~os.O_DSYNC)) as fd:
        found = paths.stat(fd)
    return paths.check(target, found) if isinstance(target, Place) else found


def check_list(paths: Paths, place: Place, will_ask: bool) -> None:
    """NFS has no open for a folder. Its client judges the right after a call for the stamps,
    which is wasted if the listing `will_ask` for them too.
    """
    if will_ask and paths.devices.is_nfs(place.attrs.dev):
        with contextlib.suppress(PermissionError):  # it may be out of date, so the open decides
            return check_access(paths, place, os.R_OK)
    check_open(paths, place, LISTING)


def statvfs(paths: Paths) -> os.statvfs_result:
    return os.statvfs(paths.root)


def names_if_changed(
    paths: Paths, path: bytes, known: Attrs | None
) -> tuple[Attrs, set[bytes] | None]:
    """Whatever folder is at a path, and its names unless it still has the `known` stamps."""
    with paths.opened(path, LISTING) as fd:
        found = paths.stat(fd)
        if known and known.version == found.version:
            return found, None
        return found, set(map(os.fsencode, os.listdir(fd)))


def path_of_anchor(paths: Paths, place: Place) -> bytes | None:
    """Where this machine last saw an anchored folder, if it is still there. Raises ENOENT if
    it was deleted."""
    with paths.at(place) as fd:
        if not paths.stat(fd, sync=True).nlink:
            raise FileNotFoundError(errno.ENOENT, "it was deleted")
        with tolerate(SOURCE_FAULTS):
            top, seen = (os.readlink(descriptor_path(n)) for n in (paths.root, fd))
            if path := relative_to(os.fsencode(seen), os.fsencode(top)):
                with paths.at(Place(None, path, place.attrs)):
                    return path
    return None
