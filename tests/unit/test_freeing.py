"""A large file is unlinked under the ledger's lock, and freed after it."""

import os

import trio

from cachefs.cache.eviction import Claim
from cachefs.model import Attrs
from rig.mounts import MIB
from rig.simulator import Simulator


def test_room_is_not_given_out_before_the_disk_has_it_back(tmp_path, monkeypatch):
    cache = Simulator(tmp_path, 6 * MIB)
    records, catalog, space = cache.records, cache.catalog, cache.space
    had_room, close = [], os.close

    def note_room(fd):
        if not os.fstat(fd).st_nlink:
            had_room.append(space.quota.fits(5 * MIB))
        close(fd)

    async def store_and_remove():
        entry = catalog.create(b"/shard", Attrs(1, 5 * MIB, *[0] * 10))
        assert all([await space.reserve(entry, index, Claim.OPEN) for index in range(5)])
        catalog.remove(entry)
        monkeypatch.setattr(os, "close", note_room)
        await records.call(lambda: None)

    trio.run(store_and_remove)
    assert (had_room, space.quota.fits(5 * MIB)) == ([False], True)
