"""Who may replace whom. Pure rules; evictor.py applies them.

Training reads every file once an epoch, which is LRU's worst case. So the residents stay, as in
MinIO (Mohan et al., VLDB 2021), until a newcomer outranks one. An open newcomer that outranks
nobody displaces the latest arrival, so that a pass over other files churns one spot. For a large
file even that spot costs too much, so it displaces others at its first use only.
"""

import enum

from cachefs.cache.entry import Entry
from cachefs.cache.ledger import PINNED, Row
from cachefs.model import CHUNK, USE_GAP_SECONDS

# A file's priority rises by one with each use, up to PROVEN. The lowest are displaced first.
WRITTEN, PROBATION, NEW, PROVEN = -2, -1, 0, 1
# It holds chunks that another node of the group owns. No use raises it. See replicas.py.
REPLICA = -3
# It was fetched ahead of a job, into a cache that was full. No use raises it. See admin/ahead.py.
PASSING = -4

IDLE_SECONDS = 3600.0
IDLE_INTERVALS = 3

# Eight readers of smaller files keep at most a sixteenth of the cache churning.
_LARGE_SHARE = 128
# Reads of neighbouring chunks overtake each other, so a second pass shows only in a longer file.
_LARGE_FROM = 3 * CHUNK
_REREADS_TO_DISPLACE = 8
_REPLICA_LEAD = 3
_MAX_TRIM_STEP = 16 * CHUNK


class Claim(enum.IntEnum):
    """How far a file may go to get room. Each includes those before it."""

    FREE = 0  # only room that nobody uses
    STALE = 1  # also that of idle files, and of those unused since its `reopened_since`
    REPLICA = 2  # also that of files it outranks, passing ones, those only written, and replicas
    MODEST = 3  # also that of any file whose priority is below NEW
    OPEN = 4  # also that of any file that is not pinned


# The priorities that each claim may displace, in order.
VICTIM_PRIORITIES: dict[Claim, tuple[int, ...]] = {
    Claim.STALE: (),
    Claim.REPLICA: (PASSING, WRITTEN, REPLICA),
    Claim.MODEST: (PASSING, WRITTEN, REPLICA, PROBATION),
    Claim.OPEN: (PASSING, WRITTEN, REPLICA, PROBATION, NEW, PROVEN),
}


def is_newest_first(priority: int) -> bool:
    """The order in which the files of one priority are displaced."""
    return priority not in (PASSING, WRITTEN, PROBATION)


def is_large(size: int, limit: int) -> bool:
    return size > max(_LARGE_FROM, limit // _LARGE_SHARE)


def claim_of(entry: Entry, limit: int, opens: int, rereads: int) -> Claim:
    """The claim of an open file, whose readers have gone back for `rereads` missing chunks."""
    size = entry.attrs.size
    if size > limit:
        may_displace = rereads >= _REREADS_TO_DISPLACE
    elif is_large(size, limit) and entry.prior_use and entry.priority != PINNED:
        may_displace = opens > 1 or rereads >= min(_REREADS_TO_DISPLACE, len(entry.states) // 4)
    else:
        may_displace = True
    return Claim.OPEN if may_displace else Claim.MODEST


def chunks_to_trim(victim: Row, newcomer_size: int, limit: int) -> int:
    """How much of its tail a file gives up at a time. 0 means all of itself."""
    if is_large(victim.held, limit):
        return max(CHUNK, min(limit // _LARGE_SHARE, _MAX_TRIM_STEP)) // CHUNK
    is_far_larger = victim.held > 4 * max(newcomer_size, _MAX_TRIM_STEP)
    return _MAX_TRIM_STEP // CHUNK if is_far_larger else 0


def priority_after_search(entry: Entry, limit: int, outranked: bool, displaced: bool) -> int:
    if entry.priority in (NEW, PASSING) and outranked:
        return PROVEN
    # On probation, the large files that come back can take its room.
    is_first_use = entry.priority == NEW and not entry.prior_use
    if displaced and is_first_use and is_large(entry.attrs.size, limit):
        return PROBATION
    return entry.priority


def is_idle(resident: Row, now: float) -> bool:
    interval = resident.last_use - resident.prior_use if resident.prior_use else 0
    return now - resident.last_use > max(IDLE_SECONDS, IDLE_INTERVALS * interval)


def outranks_before(newcomer: Entry, claim: Claim, now: float) -> float:
    """A replica needs a longer lead: an owner sees no use of a file while its reader holds one."""
    if claim == Claim.STALE:
        return newcomer.reopened_since
    if claim == Claim.REPLICA:
        return now - _REPLICA_LEAD * (now - newcomer.third_last_use)
    return newcomer.third_last_use


def outranks(third_last_use: float, resident: Row, now: float) -> bool:
    """Whether the resident is idle, or a newcomer was used three times since its last use.

    Two uses would not do: in a shuffle, that happens within one epoch all the time.
    """
    return resident.last_use < third_last_use or is_idle(resident, now)


def may_outrank_later(third_last_use: float, resident: Row, now: float) -> bool:
    """Whether a resident that was used after this one could still be outranked."""
    return resident.last_use < max(third_last_use, now - IDLE_SECONDS)


def after_use(
    priority: int, prior_use: float, last_use: float, now: float, is_new: bool = False
) -> tuple[int, float, float]:
    """The same three values after a use at `now`. `is_new` says that the last one is over."""
    # A passing file's fetch and its reading are one use, however far apart.
    if priority == PASSING or (now - last_use <= USE_GAP_SECONDS and not is_new):
        return priority, prior_use, max(now, last_use)
    return priority + (REPLICA < priority < PROVEN), last_use, now


def is_unread(entry: Entry) -> bool:
    """Whether no job on this node has shown a need for it."""
    return entry.priority < NEW
