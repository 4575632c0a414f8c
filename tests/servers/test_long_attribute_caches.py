"""A source that is mounted with a long `actimeo`."""

import os
import time

from rig.mounts import settle

TTL = LIMIT = 0.3


def test_a_warm_open_is_not_as_stale_as_the_clients_cache(slow, source, mount, work):
    """FUSE takes no `actimeo`, so the limit is brought below the 60 s that NFS has by default."""
    (work / "sitecustomize.py").write_text(
        f"from cachefs.inodes import expiry\nexpiry._MOST_CLIENT_SECONDS = {LIMIT}\n"
    )
    (source / "config").write_text("old")
    nas = slow(kind="nfs", attr_timeout=3600, no_readdirplus=True)
    mounted = mount("--ttl", TTL, source=nas.path, env=os.environ | {"PYTHONPATH": str(work)})
    settle(source)
    assert [(mounted / "config").read_text() for _ in range(2)] == ["old"] * 2
    (source / "config").write_text("new")
    time.sleep(TTL + LIMIT + 0.1)
    assert (mounted / "config").read_text() == "new"
