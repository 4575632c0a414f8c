"""A mount beneath the source that expires, and comes back with another device number."""

import os
import subprocess
import time

import pytest

from reading.probes import opened, read_afresh
from rig.mounts import wait_until

TTL = 0.2


@pytest.fixture
def place(source, kit, slow, attach):
    """Where a client of the kit is mounted, over a tmpfs that takes it along at the test's end."""
    place = attach("-t", "tmpfs", "tmpfs", source) / "auto"
    place.mkdir()
    bind(slow(kit), place)
    return place


def bind(nas, place):
    subprocess.run(["mount", "--bind", nas.path, place], check=True, timeout=30)


def replace(place, nas):
    device = place.stat().st_dev
    subprocess.run(["umount", "--lazy", place], check=True, timeout=30)
    bind(nas, place)
    assert place.stat().st_dev != device
    time.sleep(2 * TTL)


def test_its_files_stay_warm(place, kit, slow, mount):
    seen, names = mount(f"--ttl={TTL}") / "auto", ("big", "small", "sub/inner")
    for name in names:
        read_afresh(seen / name)
    replace(place, second := slow(kit))
    for name in names:
        assert read_afresh(seen / name) == (kit / name).read_bytes()
    assert second.counters().read_bytes == 0


def test_a_job_goes_on_in_its_working_folder(place, kit, slow, mount):
    with opened(mount(f"--ttl={TTL}") / "auto/sub", os.O_PATH) as folder:
        replace(place, slow(kit))
        assert os.stat("inner", dir_fd=folder).st_size == (kit / "sub/inner").stat().st_size
        os.mkdir("made", dir_fd=folder)
    assert (kit / "sub/made").is_dir()


def test_the_daemon_lets_an_idle_one_expire(place, mount):
    seen = mount(f"--ttl={TTL}") / "auto"
    assert os.listdir(seen / "sub") == ["inner"]
    read_afresh(seen / "sub/inner")
    wait_until(lambda: subprocess.call(["umount", "--quiet", place]) == 0, "the unmount")
