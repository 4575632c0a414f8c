"""A plain user's node: a NAS folder, and empty places for caches and mount points."""

import contextlib
import os
import random

import pytest
from jobkit import DATA_BYTES, Node

from admin.plain_users import fuse_device, public  # noqa: F401
from rig import plain_user
from rig.mounts import settle


@pytest.fixture(scope="session")
def dataset(public):  # noqa: F811
    """Files that no test changes, so that only the first waits for them to settle."""
    folder = public / "dataset"
    for part in ("a", "b"):
        (folder / part).mkdir(parents=True)
        (folder / part / "data").write_bytes(random.Random(part).randbytes(DATA_BYTES))
    settle(folder)
    return folder


@pytest.fixture(scope="session")
def install(privileges, public):  # noqa: F811
    (public / "jobs").mkdir()
    with plain_user.open_install(public / "jobs") as options:
        yield options


@pytest.fixture
def node(work, source, local_disk, fuse_device, install):  # noqa: F811
    fuse_device(0o666)
    local_disk("/var/tmp")
    for folder in (work, source):
        os.chown(folder, plain_user.NOBODY, plain_user.NOBODY)
    with contextlib.closing(Node(work, install)) as made:
        yield made
