"""A settled dataset, and small disks to put a cache on."""

import random
import subprocess

import pytest
from faultkit import BIG, BIG_SIZE, CROWD, SMALL, SMALL_SIZE

from rig.mounts import settle


@pytest.fixture(scope="session")
def dataset(tmp_path_factory):
    """One folder of files that no test changes, so that only the first waits for it to settle."""
    folder = tmp_path_factory.mktemp("dataset")
    for name in BIG + SMALL + CROWD:
        size = BIG_SIZE if name in BIG else SMALL_SIZE
        (folder / name).write_bytes(random.Random(name).randbytes(size))
    settle(folder)
    return folder


@pytest.fixture
def nas(slow, dataset):
    return slow(dataset)


@pytest.fixture
def disk(work):
    """Call with mount(8)'s arguments to get a file system of its own."""
    path = work / "disk"

    def attach(*args):
        path.mkdir()
        subprocess.run(["mount", *args, path], check=True, timeout=30)
        return path

    yield attach
    if path.exists():
        subprocess.run(["umount", "--lazy", path], check=True, timeout=30)


@pytest.fixture
def tmpfs(disk):
    return lambda options: disk("-t", "tmpfs", "-o", options, "tmpfs")


@pytest.fixture
def ext4(disk, work):
    def attach(size):
        image = work / "disk.img"
        subprocess.run(["mkfs.ext4", "-q", "-m0", "-b4096", image, size], check=True, timeout=30)
        return disk("-o", "loop", image)

    return attach
