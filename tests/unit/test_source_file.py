"""A source file that nobody closes is closed for them."""

import contextlib
import gc
import os

import pytest

from cachefs.journal import FdStore, Journal
from cachefs.source.descriptors import Descriptor, Descriptors
from cachefs.source.paths import Paths
from rig.mounts import wait_until
from soak.audit import holds_files_under


@contextlib.contextmanager
def collection_after(allocations):
    usual = gc.get_threshold()
    gc.set_threshold(gc.get_count()[0] + allocations)
    try:
        yield
    finally:
        gc.set_threshold(*usual)


@pytest.mark.timeout(60)
def test_an_abandoned_file_may_be_collected_at_any_point_of_another_close(tmp_path):
    (tmp_path / "shard").touch()
    nothing = Journal(), FdStore()
    paths, descriptors = Paths(bytes(tmp_path), 1, *nothing), Descriptors(1000, *nothing)

    def opened():
        return Descriptor(paths, descriptors, 0, lambda: paths.open_path(b"shard", os.O_RDONLY))

    for allocations in range(1, 40):
        gc.collect(0)
        other, cycle = opened(), [opened()]
        cycle.append(cycle)
        del cycle
        with collection_after(allocations):
            other.close()

    gc.collect()
    wait_until(lambda: not holds_files_under(os.getpid(), tmp_path), "every file to close")
    os.close(paths.root)
