import os
import shutil

import h5py
import numpy as np
import pytest

from reading.probes import noise
from reading.samples import EDGE_SIZES, ISLANDS, ODD_NAMES, SHARD, TERABYTE
from reading.sites import kit, module_mounts, site, site_on, stock  # noqa: F401
from rig.mounts import MIB, settle


@pytest.fixture(scope="session")
def library(stock):  # noqa: F811
    """Aged files that no test changes."""
    root = stock.folder()
    for name in ("sizes", "names", "shards", "tree/deep/er", "tree/empty", "parts", "joined"):
        (root / name).mkdir(parents=True)
    for size in EDGE_SIZES:
        (root / f"sizes/{size}").write_bytes(noise(size, size))
    for name in ODD_NAMES:
        (root / "names" / os.fsdecode(name)).write_bytes(name)
    for number in range(40):
        (root / f"shards/{number:02}").write_bytes(noise(number, SHARD))
    (root / "large").write_bytes(noise("large", 24 * MIB))
    with open(root / "huge", "wb") as huge:
        huge.writelines([noise("huge", 1_000_000)] * 200)
    with open(root / "sparse", "wb") as sparse:
        sparse.truncate(TERABYTE)
        for offset in ISLANDS:
            os.pwrite(sparse.fileno(), noise(offset, 8192), offset)
    (root / "linked").write_bytes(noise("linked", 2 * MIB))
    os.link(root / "linked", root / "parts/linked")
    shutil.copy("/bin/bash", root / "bash")
    build_tree(root / "tree")
    build_joined_hdf5(root)
    settle(root)
    return root


def build_tree(tree):
    for name, mode in (("plain", 0o644), ("deep/secret", 0o600), ("deep/er/tool", 0o4755)):
        (tree / name).write_bytes(noise(name, 5000))
        (tree / name).chmod(mode)
    os.chown(tree / "deep/secret", 1234, 5678)
    os.setxattr(tree / "plain", "user.origin", b"\0\xffbytes")
    os.utime(tree / "plain", ns=(1, 1_234_567_890_123_456_789))
    os.utime(tree / "deep/secret", ns=(0, -86_400_000_000_001))
    os.link(tree / "plain", tree / "deep/twin")
    os.mkfifo(tree / "pipe")
    for name, target in (("near", "deep/secret"), ("dangling", "nowhere"), ("loop", "loop")):
        (tree / name).symlink_to(target)


def build_joined_hdf5(root):
    layout = h5py.VirtualLayout((2, 100_000), np.int64)
    for number in range(2):
        with h5py.File(root / f"parts/{number}.h5", "w") as part:
            part["rows"] = np.arange(100_000) + number
        layout[number] = h5py.VirtualSource(f"link{number}.h5", "rows", (100_000,))
    (root / "joined/link0.h5").symlink_to("../parts/0.h5")
    (root / "joined/link1.h5").symlink_to(root / "parts/1.h5")
    with h5py.File(root / "joined/all.h5", "w") as joined:
        joined.create_virtual_dataset("virtual", layout, fillvalue=-1)
        joined["external"] = h5py.ExternalLink("link1.h5", "rows")
