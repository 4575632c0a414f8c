"""A server that moves the mtime some time after our own write, as SMB does."""

import os
import time

import pytest

from reading.probes import noise, opened, read_all
from rig.mounts import wait_until

pytestmark = pytest.mark.also_plain
RECORD = noise("record", 600_000)


@pytest.fixture
def late(machine):
    return machine("--ttl=0.5", stamp_delay=0.3)


def outlast_the_stamps(site):
    wait_until(lambda: (seen := site.nas.counters()).late_stamps == seen.writes, "the stamps")
    time.sleep(1.1)


@pytest.mark.parametrize("name", ["new", "big"])
def test_a_writer_reads_its_own_bytes(late, name):
    rest = (late.real / name).read_bytes()[2 * len(RECORD) :] if name == "big" else b""
    with opened(late.seen / name, os.O_RDWR | os.O_CREAT) as fd:
        os.write(fd, RECORD)
        outlast_the_stamps(late)
        os.write(fd, RECORD)
        assert read_all(fd) == RECORD * 2 + rest


def test_a_reader_outlives_the_stamp_that_follows_our_close(late):
    with opened(late.seen / "big", os.O_WRONLY) as fd:
        os.write(fd, RECORD)
    with opened(late.seen / "big") as fd:
        outlast_the_stamps(late)
        (late.seen / "big").stat()
        assert read_all(fd) == (late.real / "big").read_bytes()
