"""Fixtures for tests through real mounts."""

import contextlib
import os
import re
import shutil
import signal
import subprocess
import tempfile
from pathlib import Path

import pytest

from rig import forked
from rig.mounts import Mount, private_namespace
from rig.slow import SlowSource

pytest_plugins = ["privileges", "longest_first"]

# Threads cannot change namespace, so this comes before anything starts one.
private_namespace()
# A shell starts background jobs with SIGINT ignored, and what the tests run would inherit that.
signal.signal(signal.SIGINT, signal.default_int_handler)
os.environ["CACHEFS_CHECK_INVARIANTS"] = "1"
Mount.quick_start = forked.run
# The idle threads of NumPy and PyTorch spin, on processors that the other workers need.
os.environ["OMP_NUM_THREADS"] = "1"
UMASK = 0o022  # other users must be able to read what the tests make
os.umask(UMASK)


def pytest_generate_tests(metafunc):
    if "is_plain" in metafunc.fixturenames and metafunc.definition.get_closest_marker("also_plain"):
        metafunc.parametrize("is_plain", [True, False], ids=["plain", "cachefs"])


@pytest.fixture(autouse=True)
def same_umask():
    """A test that changed it would fail whichever tests its worker runs next."""
    yield
    assert os.umask(UMASK) == UMASK


@pytest.fixture
def is_plain():
    """Whether this run leaves cachefs out. A test marked `also_plain` runs both ways."""
    return False


@pytest.fixture
def work():
    """A scratch folder that other users can enter, unlike tmp_path."""
    path = Path(tempfile.mkdtemp(prefix="cachefs-test-"))
    path.chmod(0o755)
    yield path
    shutil.rmtree(path, ignore_errors=True)


@pytest.fixture
def attach(privileges, work):
    """Call with mount(8)'s arguments to mount something for this test only. Returns the place."""
    with contextlib.ExitStack() as stack:

        def call(*args):
            place = Path(args[-1])
            if not place.exists():
                place.mkdir()
            subprocess.run(["mount", *args], check=True, timeout=30)
            stack.callback(subprocess.run, ["umount", "--lazy", place], check=True, timeout=30)
            return place

        yield call


@pytest.fixture
def local_disk(attach, work):
    """Call to mount an empty ext4 disk. A default cache would pass over a tmpfs."""

    def make(place, size="256M", mode=0o1777):
        image = Path(tempfile.mkdtemp(dir=work), "disk.img")
        mkfs = ["mkfs.ext4", "-q", "-m0", "-b4096", "-O^has_journal,^resize_inode", image, size]
        subprocess.run(mkfs, check=True, timeout=30, stdout=subprocess.DEVNULL)
        (attach("-o", "loop", image, place) / "lost+found").rmdir()
        Path(place).chmod(mode)
        return Path(place)

    return make


@pytest.fixture
def source(work):
    path = work / "source"
    path.mkdir()
    return path


@pytest.fixture
def slow(privileges, work, source):
    """Call with SlowSource's options to serve `source` as a NAS would, at `.path`."""
    with contextlib.ExitStack() as stack:

        def start(backing=source, **options):
            path = Path(tempfile.mkdtemp(prefix="nas-", dir=work))
            return stack.enter_context(SlowSource(backing, path, **options))

        yield start


@pytest.fixture
def mount(work, source, slow):
    """Call with flags to mount `source`. A logged line that `expect` does not match fails."""
    mounts = []

    def start(*flags, source=source, path=None, cache=None, expect=None, **options):
        number = len(mounts)
        path, cache = path or work / f"mount{number}", cache or work / f"cache{number}"
        made = Mount(source, path, cache, *flags, **options)
        made.log = work / f"log{number}" if "user" not in options else made.log
        mounts.append((made, expect))
        return made.start()

    yield start
    for made, _ in reversed(mounts):
        made.destroy()
        print(*made.logged(), sep="\n")  # pytest shows it if the test has failed
    for made, expect in mounts:
        assert [line for line in made.warnings() if not (expect and re.search(expect, line))] == []
