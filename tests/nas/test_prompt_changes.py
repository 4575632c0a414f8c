"""Changes that must show at once, though the client keeps names and attributes for a minute."""

import os
import time

import pytest
from exports import NFS
from files import SMALL, comes_to, names, noise, read_afresh, same
from stage import CACHED

from rig.locks import flock, held

pytestmark = pytest.mark.on(mounters=CACHED)
NEXT = noise("next", len(SMALL))


def with_a_long_memory(site):
    plain_listings = ["nordirplus"] if site.protocol in NFS else []
    site = site.anew("--ttl=1h", options=["actimeo=60", *plain_listings])
    site.warm("small", "sub/inner")
    (site.source / "small").stat()
    return site


def test_a_listing_under_a_lock_vouches_for_no_file(site):
    site = with_a_long_memory(site)
    with held(flock, site.other / "big"):
        (site.other / "small").write_bytes(NEXT)
    with held(flock, site.seen / "big"):
        assert "small" in names(site.seen)
        assert same(read_afresh(site.seen / "small"), NEXT)


def test_a_look_at_its_neighbours_under_a_lock_vouches_for_no_file(site):
    neighbours = [f"note{number}" for number in range(30)]
    site.put(dict.fromkeys(neighbours, b""))
    site = with_a_long_memory(site)
    with held(flock, site.other / "big"):
        (site.other / "small").write_bytes(NEXT)
    with held(flock, site.seen / "big"):
        for name in neighbours:
            (site.seen / name).stat()
        time.sleep(1)  # for the scan that a busy folder gets
        assert same(read_afresh(site.seen / "small"), NEXT)


def test_a_job_sees_what_was_done_before_it_started(site):
    site = with_a_long_memory(site)
    assert not (site.seen / "new").exists()
    time.sleep(2.5)  # the SMB client closes late, and until then a deleted file keeps its name
    (site.other / "new").write_bytes(b"new")
    (site.other / "small.tmp").write_bytes(NEXT)
    (site.other / "small.tmp").replace(site.other / "small")
    (site.other / "sub/inner").unlink()
    (site.other / "sub").rmdir()
    site.stage.admin.call(site.mount.start)
    assert (site.seen / "new").read_bytes() == b"new"
    assert same(read_afresh(site.seen / "small"), NEXT)
    assert not (site.seen / "sub").exists()


def test_a_name_is_missing_no_longer_than_on_the_source(site):
    """As when ranks look for a checkpoint, one saves it, and all load it after a barrier."""
    site = site.anew("--ttl=1h", options=["actimeo=1"])
    assert "saved" not in names(site.seen)
    assert not (site.seen / "saved").exists()
    (site.other / "saved").write_bytes(NEXT)
    assert comes_to(True, (site.source / "saved").exists)
    assert same(read_afresh(site.seen / "saved"), NEXT)


def test_a_listing_has_a_name_that_was_just_made(site):
    site = with_a_long_memory(site)
    assert "new" not in names(site.seen)
    (site.other / "new").write_bytes(b"new")
    assert "new" in names(site.seen)
    assert (site.seen / "new").read_bytes() == b"new"


@pytest.mark.on(mounters=("root", "alice"))
def test_a_folder_that_was_renamed_away_is_made_anew(site):
    site = with_a_long_memory(site)
    (site.other / "sub").rename(site.other / "old")
    os.makedirs(site.seen / "sub", exist_ok=True)
    (site.seen / "sub/result").write_bytes(b"result")
    assert names(site.real / "sub") == ["result"]
