"""The source changes or falters behind the mount's back."""

import collections
import contextlib
import errno
import itertools
import os
import time
from concurrent.futures import ThreadPoolExecutor, wait

import h5py
import numpy as np
import pytest

from cachefs.errors import tolerate
from reading.probes import fails_with, forget, noise, opened, read_afresh
from reading.sites import ARRAY
from rig.mounts import MIB, settle, wait_until

TTL = 0.3
FLAGS = ("--ttl", f"{TTL}s")


@pytest.fixture
def at(site, kit):
    return site(kit, *FLAGS)


def outwait_ttl():
    time.sleep(TTL + 0.1)


def rewrite_in_place(path):
    before = path.stat()
    with open(path, "r+b") as file:
        file.write(noise("rewritten", before.st_size))
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))


def replace(path):
    path.with_name("next").write_bytes(noise("replaced", path.stat().st_size))
    path.with_name("next").rename(path)


def truncate(path):
    os.truncate(path, MIB + 5)


@contextlib.contextmanager
def may_fail(path):
    """A passed-through handle that has been given errors gets one at its close too."""
    fd = os.open(path, os.O_RDONLY)
    try:
        yield fd
    finally:
        with tolerate({errno.EIO}):
            os.close(fd)


def check_old_bytes_or_error(fd, old):
    forget(fd)
    for offset in range(0, len(old), MIB // 2):
        try:
            assert os.pread(fd, MIB // 2, offset) == old[offset : offset + MIB // 2]
        except OSError as error:
            assert error.errno in (errno.ESTALE, errno.EIO)


@pytest.mark.parametrize("rested", [False, True], ids=["still changing", "rested"])
def test_a_rewrite_with_the_same_size_and_mtime_shows_after_the_ttl(at, rested):
    names = ("big", "small")
    at.warm(*names, *names)
    for name in names:
        rewrite_in_place(at.real / name)
    outwait_ttl()
    if rested:
        settle(at.real)
    for name in names:
        assert (at.seen / name).read_bytes() == (at.real / name).read_bytes()


@pytest.mark.parametrize("change", [rewrite_in_place, truncate, replace, os.unlink])
def test_a_handle_keeps_its_version_or_fails_and_a_new_open_sees_the_change(site, kit, change):
    at = site(kit, *FLAGS, expect="changed|it is gone from the source")
    names = ("array.npy", "big")
    old = [(kit / name).read_bytes() for name in names]
    at.warm("array.npy")
    # The narrow link keeps the fill from finishing `big` before the change.
    at.nas.set_link(latency=0, bandwidth=8 * MIB)
    with may_fail(at.seen / "array.npy") as cached, opened(at.seen / "big") as partly_cached:
        assert os.pread(partly_cached, 100, 0) == old[1][:100]
        for name in reversed(names):
            change(kit / name)
        at.nas.set_link(latency=0, bandwidth=0)
        check_old_bytes_or_error(partly_cached, old[1])
        outwait_ttl()
        for name in names:
            if change is os.unlink:
                assert not (at.seen / name).exists()
            else:
                at.check(name)
        check_old_bytes_or_error(cached, old[0])
        check_old_bytes_or_error(partly_cached, old[1])


def test_a_cold_open_within_the_ttl_gets_a_replaced_file_whole(site, kit):
    at = site(kit, *FLAGS)
    (at.seen / "big").stat()
    (kit / "sub/inner").rename(kit / "big")
    at.check("big")


def test_hdf5_tells_a_replaced_file_from_the_one_it_has_open(at):
    with h5py.File(at.seen / "table.h5") as old:
        assert np.array_equal(old["rows"], ARRAY)
        with h5py.File(at.real / "next.h5", "w") as table:
            table["rows"] = -ARRAY
        (at.real / "next.h5").rename(at.real / "table.h5")
        outwait_ttl()
        with h5py.File(at.seen / "table.h5") as new:
            assert np.array_equal(new["rows"], -ARRAY)


def test_a_reshaped_tree_shows_after_the_ttl(at):
    at.warm("small", "sub/inner", "db/data.mdb", "big")
    assert "new" not in os.listdir(at.seen)
    assert not (at.seen / "new").exists()
    (at.real / "small").unlink()
    (at.real / "sub").rename(at.real / "small")
    (at.real / "db").rename(at.real / "new")
    (at.real / "db").write_text("now a file")
    (at.real / "big").chmod(0o600)
    outwait_ttl()
    for name in ("small/inner", "new/data.mdb", "db"):
        at.check(name)
    assert not (at.seen / "sub").exists()
    assert (at.seen / "big").stat().st_mode == (at.real / "big").stat().st_mode
    assert sorted(os.listdir(at.seen)) == sorted(os.listdir(at.real))


def test_a_missing_name_is_not_remembered_whatever_the_ttl(mount, source):
    mounted = mount("--ttl", "inf")
    assert os.listdir(mounted.path) == []
    assert not (mounted / "done").exists()
    (source / "done").write_text("yes")
    assert (mounted / "done").read_text() == "yes"


def test_unchanged_names_appear_once_in_a_listing_that_spans_changes(site, stock):
    folder = stock.folder()
    # Long names, so that the listing takes several system calls.
    names = [f"{number:0200}" for number in range(450)]
    for name in names:
        (folder / name).touch()
    at = site(folder, *FLAGS)
    with os.scandir(at.seen) as entries:
        listed = [entry.name for entry in itertools.islice(entries, 20)]
        for name in names[::3]:
            (folder / name).rename(folder / f"new{name}")
        outwait_ttl()
        assert sorted(os.listdir(at.seen)) == sorted(os.listdir(folder))
        listed += [entry.name for entry in entries]
    counts = collections.Counter(listed)
    assert {counts[name] for name in set(names) - set(names[::3])} == {1}


def test_a_still_changing_file_is_served_as_it_is_and_cached_once_it_rests(at):
    log = at.real / "log"
    with open(log, "wb", buffering=0) as writer:
        writer.write(noise(0, 2 * MIB))
        with opened(at.seen / "log") as fd:
            assert os.pread(fd, 100, 0) == noise(0, 2 * MIB)[:100]
            writer.write(b"more")
            assert os.pread(fd, 100, 2 * MIB - 100) == noise(0, 2 * MIB)[-100:]
    outwait_ttl()
    at.check("log")
    assert [entry["cached_bytes"] for entry in at.mount.report("ls", at.seen / "log")] == [0]
    settle(at.real)
    at.check("log")
    at.fetched()
    at.check("log")
    assert at.fetched() == 0


def test_short_reads_of_the_source_never_reach_the_reader(at):
    at.nas.short_reads()
    at.warm("big", "small")
    with h5py.File(at.seen / "table.h5") as table:
        assert np.array_equal(table["rows"], ARRAY)
    assert at.nas.counters().faults > 0
    at.nas.heal()
    at.warm("big", "small")


def test_a_passing_failure_mid_file_is_retried(site, kit):
    at = site(kit, *FLAGS, expect="Input/output error|source")
    # Read-ahead or the fill would use up a set number of failures, so they last until the read
    # has had time to fail. With O_DIRECT the kernel does not try again for the mount.
    at.nas.fail(errno.EIO, ops="read", match="big", offset=2 * MIB)
    with opened(at.seen / "big", os.O_RDONLY | os.O_DIRECT) as fd, ThreadPoolExecutor(1) as pool:
        try:
            read = pool.submit(os.pread, fd, 4096, 2 * MIB)
            wait_until(lambda: at.nas.counters().faults, "the source to fail")
            assert not wait([read], timeout=0.5).done, read.exception()
        finally:
            at.nas.heal()
        assert read.result() == (kit / "big").read_bytes()[2 * MIB :][:4096]
    at.check("big")


def test_a_lasting_failure_mid_file_is_an_error_and_leaves_nothing_wrong(site, kit):
    at = site(kit, *FLAGS, expect="big|source")
    at.nas.fail(errno.EBADMSG, ops="read", match="big", offset=2 * MIB)
    with fails_with(errno.EBADMSG, errno.EIO):
        read_afresh(at.seen / "big")
    at.nas.heal()
    at.check("big")
