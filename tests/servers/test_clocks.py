"""A server whose clock is minutes ahead of the node's, or behind it."""

import mmap
import os
import time

import pytest

from reading.probes import noise, opened, read_afresh
from rig.mounts import MIB, SETTLE_SECONDS

pytestmark = pytest.mark.parametrize("skew", [0, 300, -300], ids=["equal", "ahead", "behind"])
DATA = noise("data", MIB)


def test_new_files_are_cached(machine, skew):
    site = machine("--ttl=0.5", clock_ahead=skew)
    # A write of our own shows the server's time.
    (site.seen / "ours").write_bytes(DATA)
    site.warm("big")
    site.mount.run("warm", site.seen / "sub")
    site.fetched()
    site.warm("ours", "big", "sub/inner")
    assert site.fetched() == 0


def test_a_mount_that_never_writes_caches_a_file_that_it_has_seen_at_rest(machine, skew):
    site = machine("--ttl=0.5", "--read-only", clock_ahead=skew)
    site.warm("big")
    time.sleep(SETTLE_SECONDS)
    site.warm("big")
    site.fetched()
    site.warm("big")
    assert site.fetched() == 0


@pytest.mark.parametrize("clue", ["our write", "a change"])
def test_a_half_written_file_is_not_cached(machine, skew, clue):
    site = machine("--ttl=0", clock_ahead=skew)
    if clue == "our write":
        (site.seen / "ours").write_bytes(b"ours")
    else:
        (site.seen / "big").stat()
    # A mapping stands for one long write: the stamps move first, and the bytes follow.
    with opened(site.real / "big", os.O_RDWR) as fd, mmap.mmap(fd, MIB) as mapping:
        mapping[:] = bytes(MIB)
        stamp = os.fstat(fd).st_ctime
        assert read_afresh(site.seen / "big")[:MIB] == bytes(MIB)
        mapping[:] = DATA
        if time.time() - stamp > SETTLE_SECONDS / 2:
            pytest.skip("the machine is too busy to read within the write")
    time.sleep(SETTLE_SECONDS)
    assert read_afresh(site.seen / "big")[:MIB] == DATA
