"""A share that ignores case: all spellings of a name are one file."""

import os
import subprocess

import pytest

from reading.probes import read_afresh
from rig.jobs import outcome

pytestmark = pytest.mark.also_plain


@pytest.fixture
def share(machine):
    return machine("--ttl=inf", ignore_case=True)


def test_cp_knows_two_spellings_for_one_file(share):
    before = (share.real / "small").read_bytes()
    copy = ["cp", share.seen / "small", share.seen / "SMALL"]
    done = subprocess.run(copy, capture_output=True, text=True, timeout=60)
    assert len((share.real / "small").read_bytes()) == len(before)
    assert "are the same file" in done.stderr


@pytest.mark.parametrize("name", ["BIG", "SUB/inner"])
def test_a_write_through_one_spelling_shows_through_the_other(share, name):
    share.warm(name.lower())
    assert read_afresh(share.seen / name) == (share.real / name.lower()).read_bytes()
    (share.seen / name).write_bytes(b"new")
    assert (share.seen / name.lower()).stat().st_size == 3
    assert read_afresh(share.seen / name.lower()) == b"new"


def test_a_name_that_goes_through_one_spelling_is_gone_in_all(share):
    share.warm("small")
    assert "small" in os.listdir(share.seen)
    (share.seen / "SMALL").unlink()
    assert sorted(os.listdir(share.seen)) == sorted(os.listdir(share.real))
    assert outcome(os.stat, share.seen / "small") == "ENOENT"
