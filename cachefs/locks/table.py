"""The locks on one file, by the rules of flock(2) and fcntl(2). Pure bookkeeping."""

import fcntl
import itertools
from typing import NamedTuple

END = 2**63 - 1
_STRENGTH = {fcntl.F_UNLCK: 0, fcntl.F_RDLCK: 1, fcntl.F_WRLCK: 2}


class Lock(NamedTuple):
    owner: int  # the kernel's name for a process, or for an open file
    kind: int  # F_RDLCK, F_WRLCK or F_UNLCK
    start: int
    end: int  # the last byte
    is_flock: bool
    pid: int
    fh: int  # of the handle that took it
    is_local: bool = False  # the source does not know of it
    is_sole: bool = False  # on the source it is exclusive, however many share it here
    meets_both: bool = False  # NFS: a flock is a range lock, so each kind is in the other's way

    def overlaps(self, other: "Lock") -> bool:
        same_family = self.is_flock == other.is_flock
        return same_family and self.start <= other.end and other.start <= self.end


class LockTable:
    """Owns the locks that are held."""

    def __init__(self) -> None:
        self.held: list[Lock] = []

    def rival(self, wanted: Lock) -> Lock | None:
        """A lock of another owner that is in the way."""
        for lock in self.held if wanted.kind != fcntl.F_UNLCK else ():
            excludes = fcntl.F_WRLCK in (lock.kind, wanted.kind)
            meets = lock.overlaps(wanted) or (
                wanted.meets_both and lock.is_flock != wanted.is_flock
            )
            if excludes and lock.owner != wanted.owner and meets:
                return lock
        return None

    def set(self, new: Lock) -> None:
        """Replace whatever its owner holds in its range."""
        others = []
        for lock in self.held:
            touches = lock.overlaps(new._replace(start=new.start - 1, end=new.end + 1))
            if lock.owner != new.owner or not touches:
                others.append(lock)
            elif lock.kind == new.kind:
                new = new._replace(start=min(lock.start, new.start), end=max(lock.end, new.end))
            else:
                if lock.start < new.start:
                    others.append(lock._replace(end=new.start - 1))
                if lock.end > new.end:
                    others.append(lock._replace(start=new.end + 1))
        self.held = others if new.kind == fcntl.F_UNLCK else [*others, new]


def steps(held: list[Lock], wanted: list[Lock]) -> tuple[list[Lock], list[Lock]]:
    """What one owner must take, and then give up, to go from these locks to all of those.

    Both lists are of one family, and their own owners do not matter.
    """
    locks = [*held, *wanted]
    edges = sorted({edge for lock in locks for edge in (lock.start, lock.end + 1)})
    stronger, weaker = list[Lock](), list[Lock]()
    for start, after in itertools.pairwise(edges):
        old, new = _strongest(held, start), _strongest(wanted, start)
        if old != new:
            found = stronger if _STRENGTH[new] > _STRENGTH[old] else weaker
            if found and (found[-1].kind, found[-1].end + 1) == (new, start):
                start = found.pop().start
            found.append(Lock(0, new, start, after - 1, locks[0].is_flock, 0, 0))
    return stronger, weaker


def _strongest(locks: list[Lock], byte: int) -> int:
    kinds = (lock.kind for lock in locks if lock.start <= byte <= lock.end)
    return max(kinds, key=_STRENGTH.__getitem__, default=fcntl.F_UNLCK)
