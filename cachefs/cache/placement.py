"""Which of a cache's disks takes a new file, and how much room each has."""

import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from cachefs.cache.member import Member
from cachefs.model import CHUNK
from cachefs.units import Size

_LEAST_BYTES = 4096
_WORTH_FILLING = 16 * CHUNK
_SHUN_SECONDS = 5.0


@dataclass
class Room:
    """What one file system can take before --min-free. Only the event loop changes it."""

    left: int = 0
    shunned_until: float = 0.0
    # What the measure that is under way may or may not show.
    unseen_taken: int = 0
    unseen_freed: int = 0

    def take(self, size: int) -> None:
        self.left -= size
        self.unseen_taken += size

    def note_freed(self, size: int) -> None:
        self.left += size
        self.unseen_freed += size

    def correct(self, spare: int) -> None:
        """Our own count stands as far as the measure agrees with it."""
        self.left = min(max(self.left, spare - self.unseen_taken), spare + self.unseen_freed)

    def note_nothing_to_evict(self) -> None:
        self.shunned_until = time.monotonic() + _SHUN_SECONDS


class Placement:
    """Owns the room of each file system, and each disk's turn. Only the event loop changes them.

    Files are dealt out in proportion to the room that is left, so that all disks work at once, and
    fill up together.
    """

    def __init__(self, members: Sequence[Member], min_free: Size) -> None:
        self._members, self._min_free = members, min_free
        self._rooms = {member.device: Room() for member in members}
        self._credits = [0.0] * len(members)

    def room_of(self, member: Member) -> Room:
        return self._rooms[member.device]

    def spare(self, member: Member) -> int:
        """By its last measure. It is negative if the disk has less than --min-free."""
        if not (space := member.space):
            return 0
        return space.f_bavail * space.f_frsize - self._min_free.of(size_of(member))

    def begin_measures(self, unwritten_in: Callable[[Room], int]) -> None:
        for room in self._rooms.values():
            room.unseen_taken, room.unseen_freed = unwritten_in(room), 0

    def take_measures(self) -> None:
        for member in self._members:
            room = self.room_of(member)
            room.correct(self.spare(member))
            if room.left > _WORTH_FILLING:
                room.shunned_until = 0.0

    def short_rooms(self) -> list[Room]:
        """Those of the file systems that have less than --min-free."""
        short = {m.device: self.spare(m) for m in self._members if not m.loss and self.spare(m) < 0}
        return [self._rooms[device] for device in short if self._rooms[device].left < 0]

    def has_better_than(self, member: Member, size: int) -> bool:
        """Whether a file that has found no room on that disk would on another."""
        usable = [each for each in self._members if self._is_usable(each)]
        is_hopeless = bool(usable) and member not in usable
        return is_hopeless or any(self.room_of(each).left > size for each in usable)

    def choose(self, size: int) -> int:
        size, weights = max(size, _LEAST_BYTES), self._weights(size)
        total = sum(weights.values())
        for number, weight in weights.items():
            self._credits[number] += size * weight / total
        chosen = max(weights, key=self._credits.__getitem__)
        self._credits[chosen] -= size
        return chosen

    def _is_usable(self, member: Member) -> bool:
        is_shunned = self.room_of(member).shunned_until > time.monotonic()
        return not (member.problem or is_shunned or self.spare(member) < -_WORTH_FILLING)

    def _weights(self, size: int) -> dict[int, int]:
        working = {n: member for n, member in enumerate(self._members) if not member.problem}
        rooms = {number: self.room_of(member) for number, member in working.items()}
        if fitting := {number: room.left for number, room in rooms.items() if room.left > size}:
            return fitting
        if roomy := [number for number, room in rooms.items() if room.left > _WORTH_FILLING]:
            return {max(roomy, key=lambda number: rooms[number].left): 1}
        # It will have to evict, which is of no use on a disk that others have filled.
        hopeful = [number for number, member in working.items() if self._is_usable(member)]
        return {number: size_of(working[number]) or 1 for number in hopeful or working} or {0: 1}


def size_of(member: Member) -> int:
    return member.space.f_blocks * member.space.f_frsize if member.space else 0
