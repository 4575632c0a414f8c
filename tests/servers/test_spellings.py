"""A share that ignores case: all spellings of a name are one file."""

import contextlib
import os
import subprocess

import pytest

from reading.probes import read_afresh
from rig.jobs import outcome
from rig.mounts import stopped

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


def _kernel_is_told_late(share):
    """It holds the folder's lock during a change, so it forgets other spellings only afterwards."""
    return stopped(share.mount.notifier()) if share.mount else contextlib.nullcontext()


@pytest.mark.parametrize(
    "call",
    [
        os.stat,
        read_afresh,
        lambda path: os.chmod(path, 0o600),
        lambda path: os.truncate(path, 0),
        lambda path: os.link(path, path.with_name("link")),
    ],
    ids=["stat", "read", "chmod", "truncate", "link"],
)
@pytest.mark.parametrize(
    "change", [os.unlink, lambda path: path.rename(path.with_name("moved"))], ids=["rm", "mv"]
)
def test_the_very_next_call_finds_the_other_spelling_gone(share, change, call):
    share.warm("small")
    with _kernel_is_told_late(share):
        change(share.seen / "SMALL")
        assert outcome(call, share.seen / "small") == "ENOENT"


def test_a_log_that_is_rotated_through_another_spelling_is_not_overwritten(share):
    share.warm("small")
    before = (share.real / "small").read_bytes()
    with _kernel_is_told_late(share):
        (share.seen / "SMALL").rename(share.seen / "old")
        assert read_afresh(share.seen / "old") == before
        (share.seen / "small").write_bytes(b"new")
    assert (share.real / "old").read_bytes() == before
    assert (share.real / "small").read_bytes() == b"new"


def test_a_file_that_is_replaced_through_one_spelling_is_new_in_all(share):
    share.warm("small")
    (share.seen / "draft").write_bytes(b"new")
    with _kernel_is_told_late(share):
        (share.seen / "draft").rename(share.seen / "SMALL")
        assert (share.seen / "small").stat().st_size == 3
        assert read_afresh(share.seen / "small") == b"new"


def test_a_handle_outlives_a_move_through_another_spelling(share):
    before = (share.real / "small").read_bytes()
    with (share.seen / "small").open("rb") as held, _kernel_is_told_late(share):
        (share.seen / "SMALL").rename(share.seen / "moved")
        os.fchmod(held.fileno(), 0o600)
        assert os.fstat(held.fileno()).st_size == len(before)
        assert outcome(os.link, share.seen / "small", share.seen / "link") == "ENOENT"
        assert outcome(os.truncate, share.seen / "small", 0) == "ENOENT"
        assert held.read() == before
