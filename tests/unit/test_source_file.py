"""Source files are closed in the background, also those that nobody closes."""

import contextlib
import gc
import os
import threading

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


@pytest.mark.timeout(60)
def test_a_close_that_gets_no_thread_of_its_own_is_awaited_too(monkeypatch):
    descriptors, real_close = Descriptors(1000, Journal(), FdStore()), os.close
    first, second = (descriptors.add(lambda: os.open("/", os.O_RDONLY)) for _ in range(2))
    may_close, closed = {first: threading.Event(), second: threading.Event()}, []

    def slow_close(fd):
        if fd in may_close:
            may_close[fd].wait()
            closed.append(fd)
        real_close(fd)

    def refuse(thread):
        raise RuntimeError("can't start new thread")

    with monkeypatch.context() as patch:
        patch.setattr(os, "close", slow_close)
        with monkeypatch.context() as at_the_limit:
            at_the_limit.setattr(threading.Thread, "start", refuse)
            descriptors.close_soon(first)
            descriptors.close_soon(second)
        may_close[first].set()
        threading.Timer(0.2, may_close[second].set).start()
        descriptors.await_closes()
        assert closed == [first, second]
