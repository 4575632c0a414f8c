"""Who owns what: the ring that nginx builds for `hash ... consistent`, point for point.

nginx routes by it. We need it too, to know what is ours and which files can travel together.
"""

import bisect
import itertools
import zlib
from array import array
from collections.abc import Callable, Sequence

import xxhash

from cachefs.source.chunks import STRIPE_CHUNKS

# With nginx's default of 1, the largest share among 64 nodes is a fifth above the mean.
WEIGHT = 4
_POINTS_A_WEIGHT = 160
_MEMBER_BITS = 16


def route_of(path: bytes, index: int) -> bytes:
    """What nginx hashes for a chunk of the file at this path in the source."""
    return b"%016x" % xxhash.xxh3_64_intdigest(path, index // STRIPE_CHUNKS)


class Ring:
    """Owns the hash ring. A member is its place in `names`, whose order changes no owner."""

    def __init__(self, names: Sequence[str]) -> None:
        points = []
        for member, name in enumerate(names):
            host, _, port = name.rpartition(":")
            base, point = zlib.crc32(f"{host}\0{port}".encode()), 0
            for _ in range(WEIGHT * _POINTS_A_WEIGHT):
                point = zlib.crc32(point.to_bytes(4, "little"), base)
                points.append(point << _MEMBER_BITS | member)
        self._points = array("Q", sorted(points))
        self._direct: dict[int, bytes] = {}
        self._candidates = (b"to-%d" % number for number in itertools.count())

    def owner(self, route: bytes, is_usable: Callable[[int], bool] | None = None) -> int:
        """With `is_usable`, which must hold for some member, the next one for which it does."""
        points = self._points
        place = bisect.bisect_left(points, zlib.crc32(route) << _MEMBER_BITS)
        while True:
            member = points[place % len(points)] & (1 << _MEMBER_BITS) - 1
            if not is_usable or is_usable(member):
                return member
            place += 1

    def route_to(self, member: int) -> bytes:
        """A route that this member owns."""
        while member not in self._direct:
            route = next(self._candidates)
            self._direct.setdefault(self.owner(route), route)
        return self._direct[member]
