"""Max-min fair shares of one budget's room. Pure rules; budget.py applies them.

Room that nobody uses goes to whoever comes first. Unmounted caches give theirs up next. After
that, a cache that is short gets up to an equal share, and more only for files that outrank those
of the others, as they would within one cache.
"""

from collections.abc import Sequence
from typing import NamedTuple

from cachefs.cache.roster import Note

_HEADROOM_SHARE = 8
_MIN_HEADROOM = 4 << 20


class FairShare(NamedTuple):
    free: int  # the most that this cache may be allowed now
    share: int  # what it keeps against all comers
    leftover: int  # what it would keep if the others had all that they want
    outranked_before: float  # the last use of a file that must make way for them
    is_contested: bool


def _demand(note: Note) -> int:
    return max(note.used, note.wants)


def fair_shares(total: int, caches: Sequence[Note]) -> dict[str, int]:
    """Equal shares beside the pins. What one cache does not need goes to the others."""
    room, shares = max(0, total - sum(cache.firm for cache in caches)), {}
    by_need = sorted(caches, key=lambda cache: (_demand(cache) - cache.firm, cache.folder))
    for served, cache in enumerate(by_need):
        part = min(max(0, _demand(cache) - cache.firm), room // (len(caches) - served))
        shares[cache.folder], room = cache.firm + part, room - part
    return shares


def divide(total: int, own: Note, mounted: Sequence[Note]) -> FairShare:
    """`total` is the room for the mounted caches, of which `own` is one more."""
    shares = fair_shares(total, [own, *mounted])
    short = [cache for cache in mounted if cache.wants > cache.used]
    taken = sum(max(cache.allowance, shares[cache.folder] * (cache in short)) for cache in mounted)
    unmet = [cache.outranks for cache in short if cache.wants > shares[cache.folder]]
    return FairShare(
        free=total - taken,
        share=shares[own.folder] if shares[own.folder] < own.used else total,
        leftover=total - sum(map(_demand, mounted)) if unmet else total,
        outranked_before=min(unmet, default=0.0),
        is_contested=bool(short),
    )


def allowance_for(own: Note, needed: int, free: int, is_contested: bool) -> int:
    """Some room in hand saves asking for each chunk. It shrinks as the budget fills."""
    spare = 0 if is_contested else max(0, free - needed)
    headroom = max(spare // _HEADROOM_SHARE, min(spare, _MIN_HEADROOM))
    is_near_enough = needed + headroom // 2 <= own.allowance <= needed + 2 * headroom
    return min(free, own.allowance if is_near_enough else needed + headroom)
