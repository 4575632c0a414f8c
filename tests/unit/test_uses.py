"""How the uses of many files reach the ledger."""

import os
import random
from types import SimpleNamespace

import pytest
import trio

from cachefs.cache.ledger import Ledger, Row
from cachefs.cache.uses import UseCollector
from rig.mounts import descriptors_under


def test_the_ledger_writes_no_file_outside_its_folder(tmp_path):
    """The node's folder for temporary files may be tiny, or on the NAS."""

    def held_elsewhere():
        links = set(descriptors_under(os.getpid(), tmp_path.parents[-1]))
        return links - set(descriptors_under(os.getpid(), tmp_path))

    before, ledger, rng = held_elsewhere(), Ledger(tmp_path), random.Random(1)
    for start in range(1, 20_000, 100):
        numbers = range(start, start + 100)
        ledger.save(*(Row(n, b"/nas/%d" % rng.getrandbits(64), 0, 0, 0, 0, 0, 0) for n in numbers))
    ledger.set_uses({number: (1, 0.0, rng.random()) for number in range(1, 20_000)})
    assert not ledger.failure
    assert held_elsewhere() <= before
    ledger.close()


def test_a_change_of_many_rows_is_committed_at_once(tmp_path):
    """The next such statement would keep a copy of all their pages in memory."""
    ledger, journal = Ledger(tmp_path), tmp_path / "ledger.db-journal"
    for number in range(1, 2000):
        ledger.save(Row(number, b"/nas/old/%d" % number, 0, 0, 0, 0, 0, 0))
    ledger.commit()
    ledger.move(b"/nas/old/1", b"/nas/old/one", None)
    assert journal.stat().st_size
    ledger.move(b"/nas/old", b"/nas/new", None)
    assert not journal.stat().st_size
    ledger.close()


@pytest.mark.parametrize(
    ("opens", "seconds_a_slice", "slices"), [(0, 0.025, 10), (1, 0.025, 1), (0, 0, 1)]
)
def test_uses_get_a_quarter_of_the_time_but_little_beside_a_job(opens, seconds_a_slice, slices):
    calls = []

    async def call(write):
        calls.append(write)
        return seconds_a_slice

    index = SimpleNamespace(
        counters=lambda: SimpleNamespace(cached_opens=opens),
        shared=SimpleNamespace(counts=lambda: SimpleNamespace(lent_opens=0)),
    )
    collector = UseCollector(SimpleNamespace(index=index, call=call))
    assert trio.run(collector.take_turn, 0.95) == bool(seconds_a_slice)
    assert len(calls) == slices
