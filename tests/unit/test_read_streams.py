"""Telling a reader that goes in order from one that jumps about."""

import random

import pytest
import trio

from cachefs.model import CHUNK
from cachefs.transfer.streams import Streams

READ = CHUNK // 8


def lengths_after(offsets):
    async def read():
        streams = Streams()
        for offset in offsets:
            streams.note_read(offset, READ)
        return sorted(stream.length for stream in streams.all)

    return trio.run(read)


@pytest.mark.parametrize("call", [CHUNK, 2 * CHUNK])
def test_the_reads_of_each_call_may_come_in_any_order(call):
    for seed in range(50):
        rng, starts = random.Random(seed), range(0, 8 * CHUNK, call)
        calls = [rng.sample(range(start, start + call, READ), call // READ) for start in starts]
        assert lengths_after(offset for reads in calls for offset in reads) == [8 * CHUNK], seed


def test_a_reader_that_reaches_anothers_start_takes_none_of_its_stream():
    halves = zip(range(0, 8 * CHUNK, READ), range(8 * CHUNK, 16 * CHUNK, READ), strict=True)
    assert lengths_after(offset for pair in halves for offset in pair) == [8 * CHUNK] * 2


@pytest.mark.parametrize("step", [2 * READ, 3 * READ, 4 * READ, CHUNK])
def test_a_reader_that_skips_is_no_stream(step):
    assert max(lengths_after(range(0, 16 * CHUNK, step))) < CHUNK


def test_rows_that_were_read_while_a_stream_was_far_do_not_lengthen_it():
    rows = [range(row * CHUNK, (row + 1) * CHUNK, READ) for row in (0, 4, 6, 8, 1, 2, 3)]
    assert max(lengths_after(offset for row in rows for offset in row)) == 4 * CHUNK
