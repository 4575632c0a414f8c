"""The file systems under the source: our numbers for them, and what tells their files apart."""

import math
import stat
import threading
from typing import Any

from cachefs.journal import Journal, Kind, Note
from cachefs.model import Attrs, relative_to
from cachefs.system import mounts
from cachefs.system.mounts import MountInfo

# These neither lock nor copy on a server. They make up inode numbers as they go, so a file has
# another one once the client forgets it.
_NO_FILE_SERVERS = ("fuse.sshfs", "fuse.rclone", "fuse.s3fs")
_SMB = ("cifs", "smb3")
# Elsewhere a birth time can move: SMB clients may set it, and overlayfs copies files up.
_FIXED_BIRTHS = ("ext4", "xfs", "btrfs", "tmpfs", "zfs", "nfs", "nfs4", "lustre", "gpfs", "ceph")
# Their listings bring no attributes, so each entry's cost a call.
_NAMES_ONLY = ("lustre", "gpfs", "beegfs")
# They copy without moving the bytes through this machine, as NFS does from version 4.2.
_COPIERS = (*_SMB, "ceph", "xfs", "btrfs", "zfs")
# Their folders' stamps move with each new name. Those of object stores, for one, do not.
_STAMPED_FOLDERS = (*_FIXED_BIRTHS, "beegfs")
# Their clients hear of each change from the server.
_COHERENT = ("lustre", "gpfs", "ceph")
# How long their clients keep attributes, unless an option of the mount says otherwise.
_CACHE_SECONDS = {"nfs": 60, "nfs4": 60} | dict.fromkeys(_SMB, 1)
_CACHE_OPTIONS = ("actimeo", "acregmax", "acdirmax")
# With these the client takes a lock, but no server hears of it.
_LOCAL_LOCK_OPTIONS = {"nolock", "nobrl", "localflock"} | {
    f"local_lock={kind}" for kind in ("all", "flock", "posix")
}


def _cache_seconds(mount: MountInfo | None) -> float:
    if mount is None:
        return math.inf
    if (kind := mount.type.removeprefix("fuse.")) in _CACHE_SECONDS:
        options = (option.partition("=") for option in mount.options.split(","))
        given = [int(value) for name, _, value in options if name in _CACHE_OPTIONS]
        return max([_CACHE_SECONDS[kind], *given])
    is_local = not mount.is_remote and not mount.type.startswith("fuse")
    return 0 if is_local or kind in _COHERENT else math.inf


class Devices:
    """Owns the numbers. Each belongs to a mount point, so it outlasts an automount's expiry."""

    def __init__(self, top: bytes, device: int, mount: MountInfo | None, journal: Journal) -> None:
        self._top, self._journal = top, journal
        self._lock = threading.Lock()
        self._roots = {device}
        self._numbers = {device: 0}
        self._in_kernel = {0: device}
        self._by_place: dict[bytes | int, int] = {}
        self._made_up: set[int] = set()
        self._fixed_births: set[int] = set()
        self._automounters: set[int] = set()
        self._stamped_reads: set[int] = set()
        self._types: dict[int, str] = {}
        self._cache_seconds: dict[int, float] = {}
        self.longest_cache_seconds = 0.0  # of the clients for which it is known
        self._copiers: set[int] = set()
        self._local_locks: set[int] = set()
        self._learn(0, mount)
        # Nodes that an earlier daemon made have its numbers.
        self._mounts: dict[bytes | int, Any] = journal.load(Kind.NOTE, Note.DEVICES) or {}
        for place, found in self._mounts.items():
            self._learn(self._number_of(place), MountInfo(*found) if found else None)

    def number(self, device: int) -> int:
        if (number := self._numbers.get(device)) is None:
            mount = self._beneath(mounts.table()).get(device)
            with self._lock:
                place = (mount.type.encode() + mount.path) if mount else device
                self._learn(number := self._number_of(place), mount)
                self._mounts[place] = mount and tuple(mount)
                self._journal.save(Kind.NOTE, Note.DEVICES, self._mounts)
                self._numbers[device], self._in_kernel[number] = number, device
        return number

    def in_kernel(self, number: int) -> int | None:
        """The kernel's latest number for one of ours."""
        return self._in_kernel.get(number)

    def add_root(self, device: int, mount: MountInfo) -> None:
        """The source was mounted anew, or with other options: SMB drops `serverino` by itself."""
        with self._lock:
            self._learn(0, mount)
            self._roots.add(device)
            self._numbers[device], self._in_kernel[0] = 0, device

    def forget_unmounted(self, table: list[MountInfo]) -> None:
        """The kernel gives their numbers to the next mounts."""
        with self._lock:
            for device in self._numbers.keys() - self._roots - self._beneath(table).keys():
                del self._numbers[device]

    def is_automounter(self, number: int) -> bool:
        return number in self._automounters

    def has_real_inodes(self, number: int) -> bool:
        return number not in self._made_up

    def lists_names_only(self, number: int) -> bool:
        return self._types.get(number, "").removeprefix("fuse.") in _NAMES_ONLY

    def stamps_folders(self, number: int) -> bool:
        return self._types.get(number, "").removeprefix("fuse.") in _STAMPED_FOLDERS

    def cache_seconds(self, number: int) -> float:
        """How old an answer can be that the client gives without asking its server."""
        return self._cache_seconds.get(number, math.inf)

    def keeps_listings(self, number: int) -> bool:
        """NFS lists from its pages, and then asks for each entry's attributes by itself."""
        return self._types.get(number) in ("nfs", "nfs4")

    def all_locks_reach_a_server(self) -> bool:
        """As far as is known of the file systems met so far."""
        return not self._local_locks

    def is_smb(self, number: int) -> bool:
        return self._types.get(number, "").removeprefix("fuse.") in _SMB

    def is_nfs(self, number: int) -> bool:
        return self._types.get(number, "").removeprefix("fuse.") in ("nfs", "nfs4")

    def opens_hold_names(self, number: int) -> bool:
        """Nobody can replace a file that is open, move its folder, or open it by another name."""
        return self.is_smb(number)

    def mixes_lock_kinds(self, number: int) -> bool:
        """An NFS server knows only range locks, so its client sends a flock as one."""
        return self.is_nfs(number) and number not in self._local_locks

    def checks_rights_on_client(self, number: int) -> bool:
        """NFSv3 has no open, so access(2) tells all that one would, without its trip."""
        return self._types.get(number) == "nfs"

    def reads_bring_stamps(self, number: int) -> bool:
        """NFSv3 asks its server at each open, and each reply to a read has the stamps after it."""
        return number in self._stamped_reads

    def closes_bring_stamps(self, number: int) -> bool:
        """NFSv4 has none in its reply to a read, but asks for them in its CLOSE."""
        return self._types.get(number) == "nfs4"

    def keeps_old_pages(self, number: int) -> bool:
        """Whether its client may show a file's new stamps, and yet read the old bytes.

        An NFSv4 server recalls no delegation for a write through another mount of the same machine.
        """
        return self._types.get(number) == "nfs4"

    def lacks_ctime(self, number: int) -> bool:
        """Samba reports the mtime in its place, which any program can set."""
        return self._types.get(number) in _SMB

    def has_mandatory_locks(self, number: int) -> bool:
        return self.is_smb(number) and number not in self._local_locks

    def copies_by_itself(self, one: Attrs, other: Attrs) -> bool:
        """Elsewhere the source's client would fetch what the cache may hold."""
        return one.dev == other.dev and one.dev in self._copiers

    def same_file(self, one: Attrs, other: Attrs) -> bool:
        """With made-up inode numbers, this holds for any two files of a kind."""
        if stat.S_IFMT(one.mode) != stat.S_IFMT(other.mode):
            return False
        if stat.S_ISDIR(one.mode) and not (one.ino and other.ino):
            return True
        if one.dev != other.dev or (one.ino != other.ino and other.dev not in self._made_up):
            return False
        known = one.birth and other.birth and other.dev in self._fixed_births
        return one.birth == other.birth or not known

    def tells_reuse(self, attrs: Attrs) -> bool:
        """Whether `same_file` would notice that a new file has this one's inode number."""
        return bool(attrs.birth) and attrs.dev in self._fixed_births

    def same_version(self, stored: Attrs, found: Attrs) -> bool:
        """`stored` may come from an earlier mount, which numbered the devices otherwise."""
        same_inode = stored.ino == found.ino or found.dev in self._made_up
        return same_inode and stored.stamps == found.stamps

    def _number_of(self, place: bytes | int) -> int:
        return self._by_place.setdefault(place, len(self._by_place) % 0xFFFF + 1)

    def _beneath(self, table: list[MountInfo]) -> dict[int, MountInfo]:
        return {mounts.device_number(m.device): m for m in table if relative_to(m.path, self._top)}

    def _learn(self, number: int, mount: MountInfo | None) -> None:
        kind, options = (mount.type, mount.options.split(",")) if mount else ("", [])
        self._types[number], self._cache_seconds[number] = kind, _cache_seconds(mount)
        if (seconds := self._cache_seconds[number]) < math.inf:
            self.longest_cache_seconds = max(self.longest_cache_seconds, seconds)
        may_copy = kind.startswith("fuse.") and kind not in _NO_FILE_SERVERS
        if kind in _COPIERS or "vers=4.2" in options or may_copy:
            self._copiers.add(number)
        if kind in _NO_FILE_SERVERS or _LOCAL_LOCK_OPTIONS.intersection(options):
            self._local_locks.add(number)
        if kind in _NO_FILE_SERVERS or (kind in _SMB and "serverino" not in options):
            self._made_up.add(number)
        if kind in _FIXED_BIRTHS:
            self._fixed_births.add(number)
        if kind == "nfs" and "nocto" not in options:
            self._stamped_reads.add(number)
        if kind == "autofs":
            self._automounters.add(number)
