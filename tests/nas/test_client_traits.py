"""What real clients do that a local disk does not."""

import os
import subprocess
import time
from pathlib import Path

import pytest
from exports import (
    attach,
    counted,
    detach,
    make_clients_forget,
    new_folder,
    outage,
    read_bytes,
    sudo,
)
from files import BIG, CONTENTS, INNER, MIB, SMALL, noise, opened, read_afresh, read_all, same
from people import ROOT
from stage import CACHED

from rig.jobs import Job, outcome
from rig.mounts import wait_until


@pytest.mark.basic
@pytest.mark.on(protocols=["smb"])
def test_cp_knows_two_spellings_for_one_file(site):
    copy = ["cp", site.seen / "small", site.seen / "SMALL"]
    done = subprocess.run(copy, capture_output=True, text=True, timeout=60)
    assert "are the same file" in done.stderr
    assert same(read_afresh(site.other / "small"), SMALL)


@pytest.mark.on(protocols=["smb"])
def test_a_write_through_one_spelling_shows_through_the_other(site):
    site.warm("small")
    assert same(read_afresh(site.seen / "SMALL"), SMALL)
    (site.seen / "SMALL").write_bytes(b"new")
    assert same(read_afresh(site.seen / "small"), b"new")


@pytest.mark.basic
@pytest.mark.parametrize("synced", [False, True], ids=["buffered", "synced"])
def test_a_writer_reads_its_own_bytes_however_late_the_server_stamps_them(site, synced):
    with opened(site.seen / "new", os.O_RDWR | os.O_CREAT) as fd:
        for count in (1, 2, 3):
            os.write(fd, INNER)
            if synced:
                os.fsync(fd)
            time.sleep(1.3)
            assert same(read_all(fd), INNER * count)


def test_a_reader_outlives_the_stamp_that_follows_our_own_close(site):
    (site.seen / "new").write_bytes(BIG)
    with opened(site.seen / "new") as fd:
        site.outlast_caches()
        (site.seen / "new").stat()
        assert same(read_all(fd), BIG)


@pytest.mark.on(protocols=["nfs4"], mounters=CACHED)
@pytest.mark.parametrize("size", [20_000, 100_000, 3 * MIB])
def test_a_delegation_hides_no_rewrite_through_another_mount_of_this_machine(site, size):
    """The server recalls none for that. So the client keeps its pages, even when a forced `stat`
    has brought the new times, and an open asks nobody.
    """
    site.put({"data": (old := noise("old", size))})
    site, sibling = site.anew(), site.stage.client(site.stack) / site.real.name
    assert same((site.source / "data").read_bytes(), old)
    with open(sibling / "data", "r+b") as file:
        file.write(new := noise("new", size))
    site.outlast_caches()
    assert same((site.seen / "data").read_bytes(), new)


@pytest.mark.on(protocols=["nfs4"], mounters=["alice"])
@pytest.mark.logs("source: not answering$")
@pytest.mark.parametrize(
    "size, case",
    [(100_000, "alone"), (20_000, "alone"), (20_000, "held open"), (20_000, "held open, noatime")],
)
def test_a_rewrite_during_the_fetch_of_a_small_file_is_noticed(site, size, case):
    """The stamps come with the CLOSE. The client sends none while another program has it open."""
    site.put({"data": noise("old", size)})
    site = site.anew("--ttl=inf", options=["noatime"] * case.endswith("noatime"))
    if case != "alone":
        site.stack.enter_context(opened(site.source / "data", os.O_RDONLY | os.O_DIRECT))
    before = read_bytes(site.protocol)
    with outage("tcp sport 2049 meta length > 4000"):
        reader = site.stack.enter_context(Job(Path.read_bytes, site.seen / "data"))
        wait_until(lambda: read_bytes(site.protocol) > before, "the reply to the read")
        with open(site.real / "data", "r+b") as file:
            file.write(new := noise("new", size + 1000))
    assert same(reader.result(), new)


@pytest.mark.on(mounters=CACHED)
def test_a_mount_beneath_the_source_comes_back_with_a_new_device_number(site):
    top = new_folder("/mnt")
    place = attach(site.protocol, new_folder(top))
    site.stack.callback(detach, place)
    mount = site.stage.cachefs(site.stack, top, "--ttl=1")
    seen = mount.path / place.name / site.real.name
    assert same(read_afresh(seen / "big"), BIG)
    device = place.stat().st_dev
    working_folder = site.stack.enter_context(opened(seen / "sub", os.O_PATH))

    detach(place)
    taker = new_folder("/mnt")
    sudo("mount", "-t", "tmpfs", "taker", taker)
    site.stack.callback(detach, taker)
    attach(site.protocol, place)
    assert place.stat().st_dev != device
    site.outlast_caches()
    with counted(site.protocol) as traffic:
        assert same(read_afresh(seen / "big"), BIG)
    assert traffic.read_bytes == 0
    assert os.stat("inner", dir_fd=working_folder).st_size == len(INNER)


@pytest.mark.on(mounters=CACHED)
def test_an_idle_mount_beneath_the_source_can_expire(site):
    top = new_folder("/mnt")
    place = attach(site.protocol, new_folder(top))
    mount = site.stage.cachefs(site.stack, top, "--ttl=1")
    assert same(read_afresh(mount.path / place.name / site.real.name / "big"), BIG)
    wait_until(lambda: ROOT.call(subprocess.call, ["umount", "-q", place]) == 0, "the unmount")


@pytest.mark.on(mounters=CACHED)
@pytest.mark.logs("was mounted over")
def test_no_checkpoint_lands_beneath_a_nas_that_is_mounted_late(site):
    place = new_folder("/mnt")
    ROOT.call(place.chmod, 0o777)
    bare = site.stack.enter_context(opened(place))
    mount = site.stage.cachefs(site.stack, place)
    attach(site.protocol, place)
    site.stack.callback(detach, place)
    assert outcome((mount / "checkpoint").write_bytes, SMALL) == "ENODEV"
    assert os.listdir(bare) == []
    site.stage.admin.call(mount.remount)
    (mount / site.real.name / "checkpoint").write_bytes(SMALL)
    assert same((site.real / "checkpoint").read_bytes(), SMALL)


@pytest.mark.on(protocols=["smb"], mounters=CACHED)
def test_the_cache_stays_warm_when_the_client_makes_up_inode_numbers(site):
    site = site.anew("--ttl=1", options=["noserverino"])
    site.warm(*CONTENTS)
    site.outlast_caches()
    make_clients_forget()
    for name, data in CONTENTS.items():
        assert site.is_warm(name, data)
