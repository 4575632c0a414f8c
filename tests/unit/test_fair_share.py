"""How the caches of one budget divide its room."""

from hypothesis import given
from hypothesis import strategies as st

from cachefs.cache.fair_share import divide, fair_shares
from cachefs.cache.roster import Note

sizes = st.integers(0, 100)
caches = st.lists(st.tuples(sizes, sizes, sizes), min_size=1, max_size=5).map(
    lambda rows: [
        Note(f"/{number}", allowance=firm + rest, used=firm + rest, firm=firm, wants=wants)
        for number, (firm, rest, wants) in enumerate(rows)
    ]
)


@given(caches, st.integers(0, 1000))
def test_shares_fit_the_total_and_spare_the_pins(notes, total):
    shares = fair_shares(total, notes)
    assert sum(shares.values()) <= max(total, sum(note.firm for note in notes))
    assert all(shares[note.folder] >= note.firm for note in notes)


@given(caches)
def test_a_cache_that_has_grown_meanwhile_owes_nothing_if_all_fit(notes):
    total = sum(max(note.used, note.wants) for note in notes) + 10
    divided = divide(total, notes[0], notes[1:])
    assert min(divided.share, divided.leftover) >= notes[0].used + 10
