"""What the promises need of the table of transitions, and of the delegation in each state."""

import itertools

import pytest

from cachefs.inodes.states import (
    CACHING,
    FOLLOWS_SOURCE,
    IN_MEMORY,
    RETIRED,
    TRANSITIONS,
    Effect,
    Event,
    Facts,
    State,
    Terms,
    terms_for,
)
from cachefs.native.index import HELD, MAY_OPEN, MAY_PASS, MAY_SHARE_LOCK, MAY_STAT

STEPS = [(old, event, *step) for old, row in TRANSITIONS.items() for event, step in row.items()]
FRESH_STARTS = Event.LOCKED, Event.REVIVED
ALL_FACTS = [Facts(*bits) for bits in itertools.product([False, True], repeat=len(Facts._fields))]
DELEGATIONS = [
    (state, facts, terms)
    for state, facts in itertools.product(State, ALL_FACTS)
    if (terms := terms_for(state, facts))
]


def reachable(start, without=()):
    found, steps = {start}, [step for step in STEPS if step[1] not in without]
    while more := {new for old, _, new, _ in steps if old in found} - found:
        found |= more
    return found


def steps_at(*events):
    """(old state, new state, effects) of each step for these events."""
    steps = [(old, new, effects) for old, event, new, effects in STEPS if event in events]
    assert steps
    return steps


def steps_between(olds, news):
    """(event, effects) of each step from one of these states to one of those."""
    steps = [(event, effects) for old, event, new, effects in STEPS if old in olds and new in news]
    assert steps
    return steps


def delegations_with(flag):
    found = [(state, facts) for state, facts, terms in DELEGATIONS if terms.flags & flag]
    assert found
    return found


def test_every_state_is_reached_and_every_event_and_effect_is_used():
    assert set(TRANSITIONS) == reachable(State.STABLE) == set(State)
    assert {event for _, event, _, _ in STEPS} == set(Event)
    for effect in Effect.__members__.values():
        assert any(effect in effects for *_, effects in STEPS), effect


def test_no_two_states_or_events_share_a_description():
    """An enum would make the second an alias of the first."""
    assert len(State.__members__) == len(State)
    assert len(Event.__members__) == len(Event)


def test_each_state_says_where_its_bytes_come_from():
    groups = CACHING, FOLLOWS_SOURCE, IN_MEMORY, RETIRED - CACHING
    assert [state for state in State if sum(state in group for group in groups) != 1] == []


@pytest.mark.parametrize("state", [state for state in State if state not in RETIRED])
def test_a_file_that_keeps_its_names_can_be_cached_again(state):
    assert State.STABLE in reachable(state)


def test_a_retired_node_stays_so_until_it_gets_a_lock_or_has_no_handles():
    for _, effects in steps_between(set(State) - RETIRED, RETIRED):
        assert Effect.TAKE_NAMES in effects
    assert all(reachable(state, without=FRESH_STARTS) <= RETIRED for state in RETIRED)
    assert all(new in RETIRED for _, _, new, effects in STEPS if Effect.TAKE_NAMES in effects)


def test_a_rewrite_leaves_handles_their_version_and_no_new_open_finds_it():
    for _, new, effects in steps_at(Event.REWRITTEN):
        assert new in RETIRED & CACHING
        assert effects == Effect.OUTDATE_COPY | Effect.TAKE_NAMES


def test_an_old_version_that_is_written_cannot_be_read_as_a_mixture():
    new, effects = TRANSITIONS[State.SUPERSEDED][Event.WROTE]
    assert Effect.DROP_COPY | Effect.DROP_PAGES in effects
    assert not reachable(new, without=FRESH_STARTS) & (CACHING | FOLLOWS_SOURCE)


@pytest.mark.parametrize("event", FRESH_STARTS)
def test_a_lock_or_a_revival_leaves_no_byte_from_before_it(event):
    for old, new, effects in steps_at(event):
        assert new in FOLLOWS_SOURCE and Effect.DROP_PAGES in effects
        assert Effect.DROP_COPY in effects or old not in CACHING


def test_a_change_that_keeps_the_bytes_costs_handles_nothing():
    checking = TRANSITIONS[State.STABLE][Event.CHANGED_WHILE_OPEN]
    assert checking == (State.CHECKING, Effect.NONE)
    assert TRANSITIONS[State.CHECKING][Event.MATCHED] == (State.STABLE, Effect.NONE)


def test_only_a_match_ends_a_check_with_the_copy_trusted():
    trusting = {State.STABLE, State.WRITING}
    assert [event for event, _ in steps_between({State.CHECKING}, trusting)] == [Event.MATCHED]


def test_a_closed_file_that_changed_keeps_its_node_and_none_of_its_bytes():
    for old, new, effects in steps_at(Event.CHANGED_WHILE_CLOSED):
        assert new is old
        assert Effect.DROP_PAGES in effects
        assert old not in CACHING or Effect.DROP_COPY in effects


@pytest.mark.parametrize("event", [Event.CHANGED_WHILE_CLOSED, Event.CHANGED_WHILE_OPEN])
@pytest.mark.parametrize("state", [state for state in State if state in FOLLOWS_SOURCE])
def test_a_file_that_follows_the_source_shows_each_change(state, event):
    new, effects = TRANSITIONS[state][event]
    assert new in FOLLOWS_SOURCE
    assert Effect.DROP_PAGES in effects


def test_a_file_that_starts_to_follow_the_source_leaves_no_old_bytes():
    for _, effects in steps_between(CACHING, FOLLOWS_SOURCE | {State.LOCAL}):
        assert Effect.DROP_COPY | Effect.DROP_PAGES in effects


def test_caching_starts_only_after_a_rest_and_with_fresh_pages():
    assert steps_between(set(State) - CACHING - RETIRED, CACHING) == [
        (Event.RESTED, Effect.DROP_PAGES)
    ]


def test_a_write_that_the_source_took_always_has_a_step():
    """A write waits for a check to end, and goes to the file's newest node."""
    for state in set(State) - IN_MEMORY - {State.CHECKING, State.ALIAS}:
        assert Event.STAMPED in TRANSITIONS[TRANSITIONS[state][Event.WROTE].state], state


def test_our_own_writes_drop_neither_the_copy_nor_the_pages():
    for old, _, effects in steps_at(Event.WROTE, Event.STAMPED):
        assert old in RETIRED or effects == Effect.NONE


def test_only_a_new_name_ends_a_bypass():
    exits = steps_between({State.BYPASSED}, set(State) - {State.BYPASSED} - IN_MEMORY - RETIRED)
    assert [event for event, _ in exits] == [Event.UNBYPASS]


@pytest.mark.parametrize("state", [state for state in State if state in IN_MEMORY])
def test_a_wrong_guess_at_a_lock_file_leads_to_the_source(state):
    assert TRANSITIONS[state][Event.EXPOSED] == (State.FOLLOWING, Effect.NONE)


def test_a_warm_file_needs_no_python():
    assert terms_for(State.STABLE, Facts()) == Terms(MAY_OPEN | MAY_STAT, True)
    large = terms_for(State.STABLE, Facts(suits_passthrough=True))
    assert large == Terms(MAY_OPEN | MAY_STAT | MAY_PASS, True)


def test_a_partly_cached_file_has_a_delegation_only_while_it_is_open():
    assert terms_for(State.STABLE, Facts(is_whole=False)) is None
    held = terms_for(State.STABLE, Facts(is_whole=False, is_held=True))
    assert held == Terms(HELD | MAY_STAT, True)


def test_the_fast_path_only_reads_unless_the_file_is_stable():
    answering = delegations_with(MAY_OPEN | MAY_PASS | MAY_STAT | MAY_SHARE_LOCK)
    assert {state for state, _ in answering} == {State.STABLE}


def test_the_fast_path_opens_only_whole_files_that_python_need_not_see():
    assert all(f.is_whole and not f.needs_python_to_open for _, f in delegations_with(MAY_OPEN))


def test_passthrough_never_starts_beside_a_handle_of_pythons():
    for _, facts in delegations_with(MAY_PASS):
        assert facts.is_whole and facts.suits_passthrough and not facts.is_held


def test_the_fast_path_grants_only_the_locks_that_stay_here():
    assert all(facts.locks_stay_here for _, facts in delegations_with(MAY_SHARE_LOCK))


def test_the_fast_path_reads_only_a_copy_that_is_the_handles_version():
    for state, facts, terms in DELEGATIONS:
        has_version = state in CACHING or state is State.ALIAS
        assert terms.may_read == (has_version and not facts.needs_python_to_read)


def test_an_open_file_keeps_the_delegation_that_pins_it():
    for state, facts in itertools.product(State, ALL_FACTS):
        terms = terms_for(state, facts)
        if facts.is_open_natively or (facts.is_held and state in CACHING):
            assert terms is not None
        assert terms is None or bool(terms.flags & HELD) == facts.is_held
