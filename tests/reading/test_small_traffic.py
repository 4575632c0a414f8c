"""What small files draw from the source, against what the same job would draw by itself."""

import os
import random

import pytest

from reading.probes import check_limit, noise, opened
from reading.sites import Site
from rig.mounts import MIB, settle, wait_until

FOLDERS, IN_A_FOLDER, SIZE = 3, 200, 40_000
NAMES = [f"{folder}/{n:03}.bin" for folder in range(FOLDERS) for n in range(IN_A_FOLDER)]
HEAD = 4096
# The kernel reads this far ahead of a first read of a page.
HEAD_AS_READ = 16384


def shuffled(names, seed=0):
    return random.Random(seed).sample(names, len(names))


PATTERNS = {
    "the start of each folder": [name for name in NAMES if int(name[2:5]) < 70],
    "a random quarter": shuffled(NAMES)[:150],
    "one rank of two": shuffled(NAMES)[::2],
    "every second file": NAMES[::2],
    "every tenth file": NAMES[::10],
    "a few of each folder": [name for name in NAMES if int(name[2:5]) % 50 < 5],
}


@pytest.fixture(scope="module")
def samples(stock):
    root = stock.folder()
    for name in NAMES:
        (root / name).parent.mkdir(exist_ok=True)
        (root / name).write_bytes(noise(name, SIZE))
    settle(root)
    return root


@pytest.fixture
def cold(mount, slow, samples):
    """Guesses stand on what a mount has seen lately, so each test has its own."""

    def start(*flags):
        nas = slow(samples)
        mounted = mount(*flags, source=nas.path)
        return Site(samples, mounted.path, mounted, nas)

    return start


def read(at, names):
    for name in names:
        assert (at.seen / name).read_bytes() == (at.real / name).read_bytes()


def read_heads(at, names):
    for count, name in enumerate(names):
        with opened(at.seen / name) as fd:
            assert os.read(fd, HEAD) == (at.real / name).read_bytes()[:HEAD]
        if count == 40:
            at.mount.status()  # by which the daemon has seen how these were read


def drawn(at):
    at.mount.status()  # which gives guesses a moment
    return at.fetched()


@pytest.mark.parametrize("pattern", PATTERNS)
def test_guesses_add_at_most_half(cold, pattern):
    at, names = cold(), PATTERNS[pattern]
    read(at, names)
    assert len(names) * SIZE <= drawn(at) <= 1.5 * len(names) * SIZE


def test_guesses_stop_while_none_is_used(cold):
    at, names = cold(), NAMES[:IN_A_FOLDER:6]
    read(at, names[:16])
    wait_until(lambda: at.mount.status()["cached_files"] > 16, "the first guesses")
    read(at, names[16:])
    assert drawn(at) <= (len(names) + 6) * SIZE


@pytest.mark.parametrize("order", [NAMES[:IN_A_FOLDER], shuffled(NAMES[:IN_A_FOLDER])])
def test_a_reader_of_a_whole_folder_finds_files_waiting_and_none_comes_twice(cold, order):
    at = cold()
    read(at, order[:100])
    wait_until(lambda: at.mount.status()["cached_files"] > 110, "siblings to be fetched")
    read(at, order[100:])
    assert drawn(at) == len(order) * SIZE
    status = at.mount.status()
    assert status["source_bytes"] == len(order) * SIZE
    assert status["cached_opens"] > 10


def test_epochs_that_do_not_fit_draw_little_more_than_the_job_and_keep_their_residents(cold):
    limit, size = 8 * MIB, len(NAMES) * SIZE
    at = cold("--cache-size", limit)
    read(at, shuffled(NAMES))
    assert drawn(at) <= 1.2 * size
    read(at, shuffled(NAMES, 1))
    assert drawn(at) <= size - 0.75 * limit
    status = at.mount.status()
    assert status["evictions"] < status["roomless_reads"]
    check_limit(at.mount, limit)


def test_a_new_set_of_small_files_takes_over_a_full_cache(cold):
    at, new = cold("--cache-size=4M"), NAMES[-60:]
    read(at, NAMES[:150])
    for _ in range(3):
        drawn(at)
        read(at, new)
    drawn(at)
    read(at, new)
    assert drawn(at) <= 0.1 * len(new) * SIZE
    # Passes this close together are one use of the few that a slow reader has held open.
    wait_until(lambda: read(at, new) or not drawn(at), "the last files to be taken in")


def test_a_scan_of_headers_fetches_headers_and_is_cached_when_it_comes_back(cold):
    at = cold("--ttl=inf")
    read_heads(at, NAMES)
    assert drawn(at) <= 1.2 * len(NAMES) * HEAD_AS_READ
    read_heads(at, NAMES)
    drawn(at)
    read(at, NAMES)
    assert drawn(at) <= 0.1 * len(NAMES) * SIZE


def test_a_file_is_read_whole_right_after_a_scan_of_headers(cold):
    at = cold()
    read_heads(at, NAMES[:80])
    read(at, NAMES[80:120])
