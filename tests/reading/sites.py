"""Aged files and mounts that the tests of one module share, as both take seconds to make."""

import collections
import contextlib
import dataclasses
import os
import re
import shutil
import tempfile
from pathlib import Path

import h5py
import lmdb
import numpy as np
import pytest

from reading.probes import noise, read_afresh
from rig.mounts import MIB, Mount, settle, wait_until
from rig.slow import SlowSource

KITS_AHEAD = 16
RECORDS = {b"%05d" % number: noise(number, 3000) for number in range(200)}
ARRAY = np.arange(200_000, dtype=np.int64)


def build_kit(folder):
    """Every file but `small` is large enough to be passed through."""
    (folder / "sub").mkdir()
    (folder / "big").write_bytes(noise("big", 3 * MIB + 123))
    (folder / "small").write_bytes(noise("small", 20_000))
    (folder / "sub/inner").write_bytes(noise("inner", 600_000))
    np.save(folder / "array.npy", ARRAY)
    with h5py.File(folder / "table.h5", "w") as table:
        table["rows"] = ARRAY
    with lmdb.open(str(folder / "db"), sync=False) as env, env.begin(write=True) as txn:
        txn.cursor().putmulti(RECORDS.items())


class Stock:
    """One source tree. Its kits are made ahead of need, so that they age while other tests run."""

    def __init__(self, root, build):
        self.root = root
        self._template = self.folder()
        build(self._template)
        self._kits = collections.deque(self._new_kit() for _ in range(KITS_AHEAD))

    def folder(self):
        path = Path(tempfile.mkdtemp(dir=self.root))
        path.chmod(0o755)
        return path

    def kit(self):
        self._kits.append(self._new_kit())
        settle(self._kits[0])
        return self._kits.popleft()

    def _new_kit(self):
        return shutil.copytree(self._template, self.folder(), dirs_exist_ok=True)


@dataclasses.dataclass
class Site:
    """One folder: `real` is where it lies on the disk, and `seen` is the way to it under test."""

    real: Path
    seen: Path
    mount: Mount | None = None
    nas: SlowSource | None = None

    def warm(self, *names):
        for name in names:
            self.check(name)

    def check(self, name):
        seen, real = read_afresh(self.seen / name), (self.real / name).read_bytes()
        assert len(seen) == len(real), f"{name}: read {len(seen)} bytes of {len(real)}"
        assert seen == real, f"{name}: read {seen.count(0)} zeros, and it has {real.count(0)}"

    def fetched(self):
        """Bytes read from the source since the last call."""
        count = self.nas.counters().read_bytes
        self.nas.reset()
        return count


@contextlib.contextmanager
def stocked(build):
    with tempfile.TemporaryDirectory(prefix="cachefs-stock-") as root:
        Path(root).chmod(0o755)
        yield Stock(Path(root), build)


@pytest.fixture(scope="session")
def stock():
    with stocked(build_kit) as stock:
        yield stock


@pytest.fixture
def kit(stock):
    """A folder of aged files that the test may change."""
    folder = stock.kit()
    yield folder
    shutil.rmtree(folder, ignore_errors=True)


@pytest.fixture(scope="module")
def module_mounts(privileges, stock):
    """Call with flags for the module's one mount of the stock that has them."""
    made = {}
    with contextlib.ExitStack() as stack:

        def get(flags, slow):
            if (flags, slow) not in made:
                work = Path(stack.enter_context(tempfile.TemporaryDirectory("", "cachefs-test-")))
                work.chmod(0o755)
                (work / "nas").mkdir()
                nas = stack.enter_context(SlowSource(stock.root, work / "nas")) if slow else None
                source = nas.path if nas else stock.root
                mount = Mount(source, work / "mount", work / "cache", "--cache-size=1G", *flags)
                stack.callback(mount.destroy)
                made[flags, slow] = mount.start(), nas
            return made[flags, slow]

        yield get


@pytest.fixture
def site_on(stock, module_mounts):
    """Call for a Site on a shared mount. A logged line that `expect` does not match fails."""
    used = []

    def visit(is_plain, folder, *flags, slow=True, expect=None):
        if is_plain:
            return Site(folder, folder)
        mount, nas = module_mounts(flags, slow)
        site = Site(folder, mount.path / folder.relative_to(stock.root), mount, nas)
        used.append((site, len(mount.warnings()), expect))
        wait_until(site.seen.is_dir, "the folder to show")
        # Or a call of this test could pass for the second try of one in the last test.
        os.close(os.open(mount.path, os.O_DIRECTORY))
        if nas:
            nas.reset()
        return site

    yield visit
    for site, _, _ in used:
        print(*site.mount.logged()[-20:], sep="\n")  # pytest shows it if the test has failed
        if site.nas:
            site.nas.heal()
            site.nas.set_link(latency=0, bandwidth=0)
    for site, earlier, expect in used:
        lines = site.mount.warnings()[earlier:]
        unexpected = [line for line in lines if not (expect and re.search(expect, line))]
        assert not unexpected, "\n".join(unexpected)


@pytest.fixture
def site(site_on, is_plain):
    return lambda *args, **options: site_on(is_plain, *args, **options)


@pytest.fixture(params=[True, False], ids=["plain", "cachefs"])
def anywhere(request, site_on):
    """Call for a Site on a mount, and on the plain disk, which proves the test right.

    Names and attributes never expire here, so nothing that the mount missed is put right later.
    """
    return lambda folder, *flags, **options: site_on(
        request.param, folder, "--ttl", "inf", *flags, **{"slow": False} | options
    )
