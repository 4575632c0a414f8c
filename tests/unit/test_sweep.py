"""The sweep holds the ledger's lock, and each call that blocks must win the interpreter's back."""

import concurrent.futures
import os
import resource

from cachefs.cache.ledger import Row
from cachefs.cache.store import SHARD_BITS
from cachefs.cache.sweep import Sweep
from rig.simulator import Simulator

FILES = range(1, 1000)


def test_beside_a_busy_loop_a_shard_costs_no_wait_for_each_file(tmp_path):
    records = Simulator(tmp_path, 1 << 30).records
    for file in FILES:
        records.store.create(file, 0)
        records.ledger.save(Row(file, b"/%d" % file, 0, 0, 0, 0, 0.0, 0.0))
    records.store.unlink(FILES[0])

    def waits_of_a_sweep():
        Sweep(records).go_on(1)
        return resource.getrusage(resource.RUSAGE_THREAD).ru_nvcsw

    with concurrent.futures.ThreadPoolExecutor(1) as thread:
        waits = thread.submit(waits_of_a_sweep)
        while not waits.done():
            pass
    assert waits.result() < len(FILES)
    assert records.ledger.totals().files == len(FILES) - 1


def test_the_first_turn_counts_what_a_crash_added_to_a_file_in_an_old_shard(tmp_path):
    records = Simulator(tmp_path, 1 << 30).records
    files = [shard << SHARD_BITS for shard in range(1, 20)]
    for file in files:
        records.store.create(file, 8 << 20)
        records.ledger.save(Row(file, b"/%d" % file, 0, 0, 8 << 20, 0, 0.0, 0.0))
    records.store.write(files[0], 0, os.urandom(4 << 20))
    before = records.charged
    Sweep(records).go_on(2)
    assert records.charged - before >= 4 << 20


def test_a_shard_that_is_being_filled_is_seldom_listed_and_yet_swept(tmp_path, monkeypatch):
    records, listings = Simulator(tmp_path, 1 << 30).records, []
    sweep, files_in = Sweep(records), records.store.files_in
    monkeypatch.setattr(records.store, "files_in", lambda n: listings.append(n) or files_in(n))
    for file in range(1, 41):
        records.store.create(file, 0)
        records.ledger.save(Row(file, b"/%d" % file, 0, 0, 0, 0, 0.0, 0.0))
        if file == 20:
            records.store.unlink(1)
        sweep.go_on(1)
    assert len(listings) <= 5
    assert records.ledger.by_id(1) is None


def test_a_new_shard_that_is_deleted_before_its_first_sweep_loses_its_rows(tmp_path):
    records = Simulator(tmp_path, 1 << 30).records
    sweep = Sweep(records)
    records.store.create(1, 0)
    records.ledger.save(Row(1, b"/1", 0, 0, 0, 0, 0.0, 0.0))
    sweep.go_on(1)
    records.store.empty_shard(0)
    sweep.go_on(1)
    assert records.ledger.by_id(1) is None
