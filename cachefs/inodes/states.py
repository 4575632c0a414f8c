"""A regular file's life, as one table, and what the fast path may answer in each state.

Nothing here does any work. file/lifecycle.py applies it, and docs/architecture.md draws it.
"""

import enum
import functools
from typing import NamedTuple

from cachefs.native.index import HELD, MAY_OPEN, MAY_PASS, MAY_SHARE_LOCK, MAY_STAT


class State(enum.Enum):
    STABLE = "one version, which may be cached"
    WRITING = "we changed it, and have not asked the source for its new stamps yet"
    CHECKING = "its stamps moved under open handles, and its bytes are being compared"
    SETTLING = "it changed elsewhere a moment ago, so it is served as the source serves it"
    FOLLOWING = "it is served as the source serves it until its last handle closes"
    BYPASSED = "it matches --bypass"
    SUPERSEDED = "a newer version has its names; its handles read what is cached"
    DIVERGED = "superseded and then written, so no version can be read"
    ALIAS = "its handles are passed through, and another node of the same file has its names"
    LOCAL = "its bytes stay in memory while it is open"
    VIRTUAL = "its bytes stay in memory, and the source does not have it"

    # An enum's own hash is a call in Python, and each open tests several sets.
    __hash__ = object.__hash__


class Event(enum.Enum):
    CHANGED_WHILE_CLOSED = "the source shows other stamps, and it has no handles"
    CHANGED_WHILE_OPEN = "the source shows other stamps, and it has handles"
    LOOKED_RECENT = "its ctime is so recent that a write may be under way"
    RESTED = "it has not changed for a while"
    MATCHED = "the bytes that we hold are still the source's"
    REWRITTEN = "they are not"
    CONTESTED = "they are not, and its handles would rather follow the source than fail"
    LOCKED = "a handle got a lock, and the last holder may have written"
    WROTE = "we wrote to it or truncated it"
    STAMPED = "we learnt attributes that go with the bytes that we hold"
    CLOSED = "its last handle closed"
    BYPASS = "it got a name that matches --bypass"
    UNBYPASS = "it lost that name"
    DISTRUSTED = "the kernel's pages of it may be wrong"
    OUTLIVED = "a handle that cannot be passed through needs another node"
    LEFT_BEHIND = "the cache file that its handles are passed through to no longer follows"
    REVIVED = "its handles have closed, but the kernel still reaches it, as through a bind mount"
    MADE_LOCAL = "it was opened as a lock file"
    MADE_VIRTUAL = "it was created as a lock file"
    EXPOSED = "it turned out to be no lock file"


class Effect(enum.Flag):
    NONE = 0
    DROP_COPY = enum.auto()  # its cache file goes now
    OUTDATE_COPY = enum.auto()  # its cache file goes with its last handle
    DROP_PAGES = enum.auto()
    TAKE_NAMES = enum.auto()
    EXPIRE_SUCCESSOR = enum.auto()  # the node that has its names now must ask the source


class Step(NamedTuple):
    state: State
    effects: Effect = Effect.NONE


S, E = State, Event
_FORGET = Effect.DROP_COPY | Effect.DROP_PAGES
_RETIRE = Effect.OUTDATE_COPY | Effect.TAKE_NAMES

CACHING = frozenset({S.STABLE, S.WRITING, S.CHECKING, S.SUPERSEDED})
FOLLOWS_SOURCE = frozenset({S.SETTLING, S.FOLLOWING, S.BYPASSED})
RETIRED = frozenset({S.SUPERSEDED, S.DIVERGED, S.ALIAS})
IN_MEMORY = frozenset({S.LOCAL, S.VIRTUAL})
_MAY_BE_PASSED_THROUGH = CACHING | RETIRED

TRANSITIONS: dict[State, dict[Event, Step]] = {
    S.STABLE: {
        E.CHANGED_WHILE_CLOSED: Step(S.STABLE, _FORGET),
        E.CHANGED_WHILE_OPEN: Step(S.CHECKING),
        E.LOOKED_RECENT: Step(S.SETTLING, _FORGET),
        E.REWRITTEN: Step(S.SUPERSEDED, _RETIRE),
        E.CONTESTED: Step(S.FOLLOWING, _FORGET),
        E.LOCKED: Step(S.FOLLOWING, _FORGET),
        E.WROTE: Step(S.WRITING),
        E.STAMPED: Step(S.STABLE),
        E.BYPASS: Step(S.BYPASSED, _FORGET),
        E.DISTRUSTED: Step(S.STABLE, Effect.DROP_PAGES),
        E.OUTLIVED: Step(S.ALIAS, Effect.TAKE_NAMES),
        E.LEFT_BEHIND: Step(S.SUPERSEDED, _RETIRE),
        E.MADE_LOCAL: Step(S.LOCAL, _FORGET),
        E.MADE_VIRTUAL: Step(S.VIRTUAL),
    },
    S.WRITING: {
        E.REWRITTEN: Step(S.SUPERSEDED, _RETIRE),
        E.WROTE: Step(S.WRITING),
        E.STAMPED: Step(S.STABLE),
        E.BYPASS: Step(S.BYPASSED, _FORGET),
        E.DISTRUSTED: Step(S.WRITING, Effect.DROP_PAGES),
        E.OUTLIVED: Step(S.ALIAS, Effect.TAKE_NAMES),
        E.LEFT_BEHIND: Step(S.SUPERSEDED, _RETIRE),
    },
    S.CHECKING: {
        E.MATCHED: Step(S.STABLE),
        E.REWRITTEN: Step(S.SUPERSEDED, _RETIRE),
        E.CONTESTED: Step(S.FOLLOWING, _FORGET),
        E.BYPASS: Step(S.BYPASSED, _FORGET),
        E.DISTRUSTED: Step(S.CHECKING, Effect.DROP_PAGES),
        E.OUTLIVED: Step(S.ALIAS, Effect.TAKE_NAMES),
        E.LEFT_BEHIND: Step(S.SUPERSEDED, _RETIRE),
    },
    S.SETTLING: {
        E.CHANGED_WHILE_CLOSED: Step(S.SETTLING, Effect.DROP_PAGES),
        E.CHANGED_WHILE_OPEN: Step(S.FOLLOWING, Effect.DROP_PAGES),
        E.RESTED: Step(S.STABLE, Effect.DROP_PAGES),
        E.LOCKED: Step(S.FOLLOWING, Effect.DROP_PAGES),
        E.WROTE: Step(S.FOLLOWING),
        E.STAMPED: Step(S.SETTLING),
        E.BYPASS: Step(S.BYPASSED),
        E.DISTRUSTED: Step(S.SETTLING, Effect.DROP_PAGES),
        E.MADE_LOCAL: Step(S.LOCAL, Effect.DROP_PAGES),
    },
    S.FOLLOWING: {
        E.CHANGED_WHILE_CLOSED: Step(S.FOLLOWING, Effect.DROP_PAGES),
        E.CHANGED_WHILE_OPEN: Step(S.FOLLOWING, Effect.DROP_PAGES),
        E.WROTE: Step(S.FOLLOWING),
        E.STAMPED: Step(S.FOLLOWING),
        E.LOCKED: Step(S.FOLLOWING, Effect.DROP_PAGES),
        E.CLOSED: Step(S.SETTLING),
        E.BYPASS: Step(S.BYPASSED),
        E.DISTRUSTED: Step(S.FOLLOWING, Effect.DROP_PAGES),
    },
    S.BYPASSED: {
        E.CHANGED_WHILE_CLOSED: Step(S.BYPASSED, Effect.DROP_PAGES),
        E.CHANGED_WHILE_OPEN: Step(S.BYPASSED, Effect.DROP_PAGES),
        E.WROTE: Step(S.BYPASSED),
        E.STAMPED: Step(S.BYPASSED),
        E.LOCKED: Step(S.BYPASSED, Effect.DROP_PAGES),
        E.UNBYPASS: Step(S.FOLLOWING),
        E.DISTRUSTED: Step(S.BYPASSED, Effect.DROP_PAGES),
        E.MADE_LOCAL: Step(S.LOCAL, Effect.DROP_PAGES),
    },
    S.SUPERSEDED: {
        E.LOCKED: Step(S.FOLLOWING, _FORGET),
        E.REVIVED: Step(S.SETTLING, _FORGET),
        E.WROTE: Step(S.DIVERGED, _FORGET | Effect.EXPIRE_SUCCESSOR),
        E.STAMPED: Step(S.SUPERSEDED),
        E.DISTRUSTED: Step(S.SUPERSEDED, Effect.DROP_PAGES),
    },
    S.DIVERGED: {
        E.LOCKED: Step(S.FOLLOWING, Effect.DROP_PAGES),
        E.REVIVED: Step(S.SETTLING, Effect.DROP_PAGES),
        E.WROTE: Step(S.DIVERGED, Effect.EXPIRE_SUCCESSOR),
        E.STAMPED: Step(S.DIVERGED),
    },
    S.ALIAS: {
        E.LEFT_BEHIND: Step(S.SUPERSEDED),
    },
    S.LOCAL: {
        E.STAMPED: Step(S.LOCAL),
        E.CLOSED: Step(S.SETTLING, Effect.DROP_PAGES),
        E.EXPOSED: Step(S.FOLLOWING),
    },
    S.VIRTUAL: {
        E.CLOSED: Step(S.VIRTUAL, Effect.DROP_PAGES),
        E.EXPOSED: Step(S.FOLLOWING),
    },
}


def ends_caching(state: State, event: Event) -> bool:
    """A node that is passed through cannot take such a step. It is `LEFT_BEHIND` instead."""
    steps = TRANSITIONS[state]
    return E.LEFT_BEHIND in steps and steps[event].state not in _MAY_BE_PASSED_THROUGH


class Facts(NamedTuple):
    """What a delegation depends on besides the state."""

    is_whole: bool = True  # its cache file has every chunk
    is_held: bool = False  # Python has handles
    is_open_natively: bool = False
    needs_python_to_open: bool = False  # it has a writer, stale pages, or no name
    needs_python_to_read: bool = False
    suits_passthrough: bool = False
    locks_stay_here: bool = False


class Terms(NamedTuple):
    """Of a delegation."""

    flags: int
    may_read: bool  # the chunks that are ready


@functools.cache
def terms_for(state: State, facts: Facts) -> Terms | None:
    """None means that the fast path answers nothing."""
    caches = state in CACHING or state is S.ALIAS
    if not (facts.is_open_natively or (caches and (facts.is_whole or facts.is_held))):
        return None
    flags = HELD * facts.is_held
    if state is S.STABLE:
        flags |= MAY_STAT | MAY_SHARE_LOCK * facts.locks_stay_here
        if facts.is_whole and not facts.needs_python_to_open:
            flags |= MAY_OPEN
        if facts.is_whole and facts.suits_passthrough and not facts.is_held:
            flags |= MAY_PASS
    return Terms(flags, caches and not facts.needs_python_to_read)
