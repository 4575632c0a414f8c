"""A cache on several disks. All calls block, unless they say otherwise.

Any of the disks may fail, so none holds the ledger. That lies in a *joint folder* among the user's
default caches: a cache folder whose shards are symlinks to shards on the disks. Whatever opens
`data/SHARD/ID.chunks` needs to know no more. A disk that is lost has its links removed.
"""

import contextlib
import errno
import functools
import os
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import TypeVar

import trio

from cachefs import logs
from cachefs.cache import copies
from cachefs.cache.folder import DISKS
from cachefs.cache.member import Member
from cachefs.cache.placement import Placement, Room, size_of
from cachefs.cache.store import SHARD_BITS, Store
from cachefs.errors import CACHE_DISK_FAULTS, EXHAUSTED, UserError, os_error, tolerate
from cachefs.journal import FdStore
from cachefs.system import ticks
from cachefs.system.threads import in_thread
from cachefs.units import Size

T = TypeVar("T")

_WATCH_SECONDS = 0.5
_OF_ONE_DISK = CACHE_DISK_FAULTS - EXHAUSTED  # these must not pass for faults of the whole cache


class Spread(Store):
    """Owns the joint folder, and the links from there to the shards of its members."""

    def __init__(
        self,
        cache_dir: Path,
        disks: Sequence[Path],
        min_free: Size = Size(),  # noqa: B008
        fd_store: FdStore = FdStore(),  # noqa: B008
        is_takeover: bool = False,
    ) -> None:
        super().__init__(cache_dir, fd_store)
        self.members = [Member(folder, number, fd_store) for number, folder in enumerate(disks)]
        self.copies = copies.Copies(self, self.members, copies.read_known(cache_dir))
        self._where: dict[int, Member] = {}
        try:
            self._open(is_takeover)
        except BaseException:
            self._release()
            raise
        self.placement = Placement(self.members, min_free)
        self.placement.take_measures()

    @property
    def disk_count(self) -> int:
        return len(self.members)

    @property
    def problem(self) -> str | None:
        """Why no disk takes files. It does not block."""
        if all(member.problem for member in self.members):
            return "; ".join(f"{member.folder}: {member.problem}" for member in self.members)
        return None

    @property
    def data_on_a_disk(self) -> int:
        return next((member.store.data for member in self.members if not member.loss), self.data)

    def has_hung_disk(self) -> bool:
        """It does not block."""
        return any(member.hangs for member in self.members)

    def member_of(self, file: int) -> Member:
        """It does not block."""
        shard = file >> SHARD_BITS
        return self._where.get(shard) or self.members[shard % len(self.members)]

    def room_of(self, file: int) -> Room:
        """It does not block."""
        return self.placement.room_of(self.member_of(file))

    def neighbours(self, room: Room) -> Callable[[int], bool]:
        """Says whether a file takes from this room."""
        return lambda file: self.room_of(file) is room

    def choose_disk(self, size: int) -> int:
        return self.placement.choose(size)

    async def watch(self) -> None:
        """Each disk is tried in a thread of its own, also while other calls are kept off."""

        async def watch(member: Member) -> None:
            trouble = logs.Spell(bytes(member.folder), "this cache disk takes no files: ")
            while True:
                trouble.note(member.problem)
                await ticks.tick(_WATCH_SECONDS)
                with tolerate(CACHE_DISK_FAULTS):
                    await in_thread(self._check, member, may_leave=True)

        async with trio.open_nursery() as nursery:
            for member in self.members:
                nursery.start_soon(watch, member)

    def close(self) -> None:
        with tolerate(CACHE_DISK_FAULTS):
            (self.path / copies.SNAPSHOT).unlink(missing_ok=True)
        for member in self.members:
            self.copies.send(member, "ledger.db")
        self._release()

    def announce_closing(self) -> None:
        super().announce_closing()
        for member in self.members:
            member.announce_closing()

    def is_intact(self) -> bool:
        return super().is_intact() and (self.path / DISKS).exists()

    def repair(self) -> None:
        super().repair()
        self.copies.save()

    def space(self) -> os.statvfs_result:
        """Of all disks together, in bytes. What --min-free keeps on each is not available."""
        self._measure()
        systems = {member.device: member for member in self.members}.values()
        size = sum(size_of(member) or self.copies.known[member.folder].size for member in systems)
        working = {m.device: m for m in self.members if not m.problem}.values()
        free = sum(max(0, self.placement.spare(member)) for member in working)
        return os.statvfs_result((1, 1, size, free, free, 0, 0, 0, 0, 0))

    def try_storing(self, size: int) -> None:
        for member in self.members:
            member.check(is_urgent=True)

    # What follows is called under the lock of `Records`, which a disk that hangs must not keep.

    def stat(self, file: int) -> os.stat_result:
        with tolerate(_OF_ONE_DISK):
            return self._bounded(super().stat, file)
        raise os_error(errno.ENOENT)

    def unlink(self, file: int) -> None:
        """What a disk refuses to delete, the sweep finds once the disk is well."""
        with tolerate(_OF_ONE_DISK):
            self._bounded(super().unlink, file)

    def detach(self, file: int) -> int:
        with tolerate(_OF_ONE_DISK):
            return self._bounded(super().detach, file)
        raise os_error(errno.ENOENT)

    def is_mapped(self, file: int) -> bool:
        with contextlib.suppress(FileNotFoundError):
            return self._bounded(super().is_mapped, file)
        return False

    def is_locked(self, file: int, start: int, length: int) -> bool:
        return self._bounded(super().is_locked, file, start, length)

    def read(self, file: int, offset: int, size: int) -> bytes:
        return self._bounded(super().read, file, offset, size)

    def read_from_disk(self, file: int, offset: int, size: int) -> bytes:
        return self._bounded(super().read_from_disk, file, offset, size)

    def extents(self, file: int, size: int) -> list[tuple[int, int]]:
        return self._bounded(super().extents, file, size)

    def punch(self, file: int, spans: Sequence[tuple[int, int]]) -> None:
        self._bounded(super().punch, file, spans)

    def renew_seal(self, file: int) -> None:
        self._bounded(super().renew_seal, file)

    def shards(self) -> dict[int, os.stat_result]:
        """It also makes the links that a cleaner has deleted."""
        found, linked = {}, set(os.listdir(self.data))
        for member in self.members:
            for shard, stat in member.shards().items():
                if self._where.setdefault(shard, member) is member:
                    found[shard] = stat
                    if f"{shard:x}" not in linked:
                        self._link(shard, member)
            self._unlink_if_lost(member)
        return found

    def files_in(self, shard: int) -> set[int]:
        return self.member_of(shard << SHARD_BITS).vital(lambda s: s.files_in(shard), set())

    def make_shards(self, files: list[int]) -> None:
        for shard in {file >> SHARD_BITS for file in files}:
            member, first = self.member_of(shard << SHARD_BITS), shard << SHARD_BITS
            if not os.access(f"{shard:x}", os.F_OK, dir_fd=self.data):
                member.call(functools.partial(_make_shard, member, first))
                self._where[shard] = member
                self._link(shard, member)

    def remove_shard(self, shard: int) -> None:
        member = self.member_of(shard << SHARD_BITS)
        with tolerate(CACHE_DISK_FAULTS):
            member.call(lambda: member.store.remove_shard(shard))
            if not member.call(lambda: os.access(f"{shard:x}", os.F_OK, dir_fd=self.data)):
                os.unlink(f"{shard:x}", dir_fd=self.data)

    def _open(self, is_takeover: bool) -> None:
        for member in self.members:
            member.open(self.copies.known[member.folder].mount_point, is_takeover)
        self._measure()
        if not is_takeover:
            if all(member.loss for member in self.members):
                raise UserError(f"no --cache-dir can be used: {self.problem}")
            self.copies.merge()
            for name in os.listdir(self.data):
                os.unlink(name, dir_fd=self.data)
        for name in os.listdir(self.data):
            target = Path(os.readlink(name, dir_fd=self.data))
            for member in self.members:
                if target.parents[2] == member.folder:
                    self._where[int(name, 16)] = member
        self.shards()

    def _release(self) -> None:
        for member in self.members:
            member.close()
        super().close()

    def _measure(self) -> None:
        for member in self.members:
            member.space = member.vital(Store.space, member.space)

    def _check(self, member: Member) -> None:
        self._unlink_if_lost(member)
        member.check()
        self._unlink_if_lost(member)
        self.copies.send(member)

    def _link(self, shard: int, member: Member) -> None:
        with contextlib.suppress(FileExistsError):
            os.symlink(member.store.path / "data" / f"{shard:x}", f"{shard:x}", dir_fd=self.data)

    def _unlink_if_lost(self, member: Member) -> None:
        for name in os.listdir(self.data) if member.loss else ():
            if self._where.get(int(name, 16)) is member:
                with contextlib.suppress(FileNotFoundError):
                    os.unlink(name, dir_fd=self.data)

    def _bounded(self, method: Callable[..., T], file: int, *args: object) -> T:
        return self.member_of(file).call(lambda: method(file, *args))


def _make_shard(member: Member, file: int) -> None:
    member.store.make_shards([file])


def open_dormant(cache_dir: Path) -> Store:
    disks = list(copies.read_known(cache_dir))
    return Spread(cache_dir, disks) if disks else Store(cache_dir)
