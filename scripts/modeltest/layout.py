"""The tree of a run. Names come from small pools, so that an old name is soon taken again."""

import random

from rig.mounts import MIB

ROOT = "root"
BRANCHES = ("branch0", "branch1")
LEAVES = ("leaf0", "leaf1", "leaf2", "leaf3")
# The only folder that moves to another parent from outside. See Holding.following.
WANDERER = LEAVES[0]
BRANCH_NAMES = ("p", "q", "r")
LEAF_NAMES = ("x", "y", "z")

_SMALL, _PASSED_THROUGH, _CHUNKS = (3000, 5000), (550_000, 650_000), (2 * MIB, 3 * MIB)
_SIZES = {
    "status": _SMALL,
    "s1": _SMALL,
    "s2": _SMALL,
    "m1": _PASSED_THROUGH,
    "m2": _PASSED_THROUGH,
    "big": _CHUNKS,
}
FILE_NAMES = tuple(_SIZES)
MODES = (0o600, 0o640, 0o644, 0o664, 0o700, 0o755)
NEW_MODE = 0o644
# The files add up to about 15 MiB.
CACHE_SIZE = 10 * MIB


def size_for(rng: random.Random, name: str) -> int:
    return rng.randint(*_SIZES[name])


def log_at(seconds: float) -> tuple[str, str]:
    """The file that all take for the log at this time of the run."""
    return LEAVES[int(seconds / 2) % len(LEAVES)], "m2"


def names_in(folder: str) -> tuple[str, ...]:
    if folder == ROOT:
        return BRANCH_NAMES
    return LEAF_NAMES if folder in BRANCHES else FILE_NAMES
