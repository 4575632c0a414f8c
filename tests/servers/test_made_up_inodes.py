"""A client that numbers a file anew each time it meets it, as SMB does with `noserverino`."""

import os
import time

import pytest

from reading.probes import noise, read_afresh
from rig.mounts import make_kernel_forget, wait_until

NAMES = ("big", "small", "sub/inner")
TTL = 0.2


@pytest.fixture
def share(machine):
    share = machine(f"--ttl={TTL}", made_up_inodes=True, kind="sshfs")
    share.warm(*NAMES)
    return share


def renumber(nas):
    def numbers():
        make_kernel_forget(nas.path)
        return {(nas.path / name).stat().st_ino for name in NAMES}

    first = numbers()
    wait_until(lambda: not numbers() & first, "the client to forget the files")
    time.sleep(2 * TTL)


def test_the_cache_stays_warm_when_the_client_forgets(share):
    renumber(share.nas)
    share.fetched()
    share.warm(*NAMES)
    assert share.fetched() == 0


def test_the_cache_stays_warm_when_both_are_mounted_again(share):
    share.mount.stop()
    share.nas.stop()
    share.nas.start()
    share.mount.start()
    share.warm(*NAMES)
    assert share.fetched() == 0


def test_a_replacement_with_the_same_size_and_mtime_is_still_seen(share):
    old = (share.real / "big").stat()
    (share.real / "next").write_bytes(data := noise("next", old.st_size))
    os.utime(share.real / "next", ns=(old.st_atime_ns, old.st_mtime_ns))
    (share.real / "next").replace(share.real / "big")
    renumber(share.nas)
    assert read_afresh(share.seen / "big") == data
