"""A million new files can keep a healthy cache disk busy for so long that it counts as hung."""

import trio
import trio.testing

from cachefs.admin.warm import Warmer
from cachefs.cache.eviction import Claim
from cachefs.file import revalidator
from unit.test_vfs_model import Unmounted


def test_a_warm_waits_for_a_cache_disk_that_stalls(tmp_path, monkeypatch):
    monkeypatch.setattr(revalidator, "SETTLE_SECONDS", 0)
    parts = Unmounted(tmp_path)
    for number in range(50):
        (parts.config.source / str(number)).write_bytes(b"data")

    async def recover():
        await trio.testing.wait_all_tasks_blocked()
        parts.cache.disk.hangs = False

    async def run():
        async with trio.open_nursery() as nursery:
            warmer = Warmer(parts.vfs(nursery))
            async with warmer.planned([b""], None, {}) as plan:
                parts.cache.disk.hangs = True
                nursery.start_soon(recover)
                report = await warmer.fetch(plan, Claim.MODEST)
            assert (report["cached_bytes"], report["errors"]) == (50 * 4, [])
            nursery.cancel_scope.cancel()

    trio.run(run)
