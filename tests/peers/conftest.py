"""A settled dataset, and nodes in network namespaces that lead nowhere else."""

import contextlib
import random
import re

import pytest
from peerkit import SIZES

from admin.plain_users import as_user, fuse_device, public  # noqa: F401
from rig.cluster import Cluster
from rig.mounts import settle


@pytest.fixture(scope="session")
def dataset(public):  # noqa: F811
    folder = public / "peers-dataset"
    for name, size in SIZES.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(random.Random(ascii(name)).randbytes(size))
    settle(folder)
    return folder


@pytest.fixture
def cluster(work, slow):
    """Call with a number of nodes. A logged warning that `expect` does not match fails."""
    made = []
    with contextlib.ExitStack() as stack:

        def start(count, expect=None):
            (folder := work / f"group{len(made)}" if made else work).mkdir(exist_ok=True)
            made.append((group := stack.enter_context(Cluster(folder, count)), expect))
            return group

        yield start
    for group, expect in made:
        lines = [line for node in group.nodes for line in node.warnings()]
        assert [line for line in lines if not (expect and re.search(expect, line))] == []
        assert [pid for node in group.nodes for pid in node.nginx_pids()] == []


@pytest.fixture
def hosts_file(work, attach):
    """An empty /etc/hosts, which is the only way to resolve a name."""
    (work / "nsswitch").write_text("passwd: files\nhosts: files\n")
    attach("--bind", work / "nsswitch", "/etc/nsswitch.conf")
    (table := work / "hosts").touch()
    attach("--bind", table, "/etc/hosts")
    return table
