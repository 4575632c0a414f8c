"""The threads that wait for the cache disk."""

import threading
from unittest import mock

import pytest
import trio

from cachefs.cache import disk
from cachefs.cache.disk import Disk, DiskHung


def test_the_other_disks_work_again_though_every_thread_is_stuck_on_one(monkeypatch):
    monkeypatch.setattr(disk, "_WATCH_SECONDS", 0.01)
    monkeypatch.setattr(disk, "engine", mock.Mock(disk_age=int))
    mended, entered = threading.Event(), []

    def hang():
        entered.append(None)
        mended.wait()

    async def check():
        disks = Disk(mock.Mock(stall_age=int), has_culprit=lambda: True)

        async def use_the_hung_disk():
            with pytest.raises(DiskHung):
                await disks.run(hang)

        async with trio.open_nursery() as watching:
            async with trio.open_nursery() as callers:
                for _ in range(disk._THREADS):
                    callers.start_soon(use_the_hung_disk)
                while len(entered) < disk._THREADS:
                    await trio.sleep(0.01)
                watching.start_soon(disks.watch)
            while disks.hangs:
                await trio.sleep(0.01)
            watching.cancel_scope.cancel()
        with trio.fail_after(20):
            assert await disks.run(lambda: "read", may_leave=True) == "read"

    try:
        trio.run(check)
    finally:
        mended.set()
