import math

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from cachefs import units

G = 1 << 30


@pytest.mark.parametrize(
    ("text", "expected"),
    [("50G", 50 * G), ("50GB", 50 * G), (" 50 GiB ", 50 * G), ("1.5t", 1536 * G), ("80 %", 800)],
)
def test_sizes_as_typed(text, expected):
    assert units.parse_size(text).of(1000) == expected


@pytest.mark.parametrize(
    ("text", "expected"),
    [("30", 30), ("30s", 30), ("5M", 300), ("1.5 hours", 5400), ("250ms", 0.25), ("INF", math.inf)],
)
def test_times_as_typed(text, expected):
    assert units.parse_seconds(text) == expected


@pytest.mark.parametrize("text", ["", "-1G", "101%", "1,5G", "nan", "1e3", "G", "9999P"])
def test_what_is_no_size_is_refused(text):
    with pytest.raises(ValueError, match="is not a size"):
        units.parse_size(text)


@settings(derandomize=True, database=None, deadline=None)
@given(st.integers(0, 1 << 59))
def test_a_shown_size_reads_back_to_within_its_rounding(size):
    assert units.parse_size(units.show_size(size)).fixed == pytest.approx(size, rel=0.05)
