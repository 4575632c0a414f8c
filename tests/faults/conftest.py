"""A settled dataset, and small disks to put a cache on."""

import random
import subprocess

import pytest
from faultkit import BIG, BIG_SIZE, CROWD, SMALL, SMALL_SIZE

from rig.mounts import settle


def write_dataset(folder, names):
    for name in names:
        size = BIG_SIZE if name in BIG else SMALL_SIZE
        (folder / name).write_bytes(random.Random(name).randbytes(size))
    settle(folder)
    return folder


@pytest.fixture(scope="session")
def dataset(tmp_path_factory):
    """One folder of files that no test changes, so that only the first waits for it to settle."""
    return write_dataset(tmp_path_factory.mktemp("dataset"), BIG + SMALL)


@pytest.fixture(scope="session")
def crowded(tmp_path_factory):
    """The same with a crowd of small siblings, any of which the mount may fetch unasked."""
    return write_dataset(tmp_path_factory.mktemp("crowded"), BIG + SMALL + CROWD)


@pytest.fixture
def nas(slow, dataset):
    return slow(dataset)


@pytest.fixture
def tmpfs(attach, work):
    return lambda options: attach("-t", "tmpfs", "-o", options, "tmpfs", work / "disk")


@pytest.fixture
def ext4(attach, work):
    def make(size):
        image = work / "disk.img"
        subprocess.run(["mkfs.ext4", "-q", "-m0", "-b4096", image, size], check=True, timeout=30)
        return attach("-o", "loop", image, work / "disk")

    return make
