"""The servers stop answering, and come back."""

import os
import socket

import h5py
import pytest
from exports import outage
from files import ARRAY, BIG, INNER, SMALL, opened, read_afresh, same
from stage import CACHED

from rig.jobs import Job, apart

pytestmark = [pytest.mark.on(mounters=CACHED), pytest.mark.logs("source: not answering$")]
# On a shared mount no right outlasts the TTL, so an open waits for the server.
ONE_USER = pytest.mark.on(mounters=("root", "alice"))


def sum_of_table(site):
    with h5py.File(site.seen / "table.h5") as table:
        return table["rows"][:].sum()


@pytest.mark.basic
@ONE_USER
def test_warm_files_are_read_while_a_cold_reader_waits(site):
    site.warm("big", "small")
    site.outlast_caches()
    with outage(), Job(read_afresh, site.seen / "sub/inner") as waiter:
        assert same(apart(read_afresh, site.seen / "big", seconds=15), BIG)
        assert same(apart(read_afresh, site.seen / "small", seconds=15), SMALL)
        site.command("status", site.mount.path)
        assert not waiter.ends_within(0)
        assert waiter.kill()
    assert same(apart(read_afresh, site.seen / "sub/inner"), INNER)


@ONE_USER
def test_a_warm_hdf5_file_opens(site):
    read_afresh(site.seen / "table.h5")
    assert sum_of_table(site) == ARRAY.sum()
    site.outlast_caches()
    with outage():
        assert apart(sum_of_table, site, seconds=15) == ARRAY.sum()
    assert same(apart(read_afresh, site.seen / "sub/inner"), INNER)


def test_a_reader_and_a_writer_go_on_when_the_server_is_back(site):
    def save():
        with opened(site.seen / "new", os.O_WRONLY | os.O_CREAT) as fd:
            theirs.send(b"opened")
            theirs.recv(1)
            os.write(fd, SMALL)
            os.fsync(fd)

    ours, theirs = socket.socketpair()
    ours.settimeout(30)
    with ours, theirs, Job(save) as writer:
        ours.recv(6)
        with outage():
            ours.send(b"!")
            reader = site.stack.enter_context(Job(read_afresh, site.seen / "big"))
            assert not reader.ends_within(3)
            assert not writer.ends_within(0)
        assert same(reader.result(), BIG)
        writer.result()
    assert same((site.real / "new").read_bytes(), SMALL)
