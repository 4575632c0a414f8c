"""Readers that check every byte, and ways to damage a cache."""

import contextlib
import errno
import os
import subprocess
import sys
from pathlib import Path

from rig.mounts import MIB, drop_pages, wait_until

BIG = [f"big{number}" for number in range(6)]
SMALL = [f"small{number}" for number in range(6)]
CROWD = [f"crowd{number}" for number in range(150)]
BIG_SIZE = 3 * MIB + 12345
SMALL_SIZE = 20_000


def total_size(names):
    return sum(BIG_SIZE if name in BIG else SMALL_SIZE for name in names)


def check(mount, truth, names):
    """Read whole files past the kernel's pages, and compare them with the truth."""
    for name in names:
        drop_pages(mount / name)
        same = (mount / name).read_bytes() == (truth / name).read_bytes()
        assert same, f"wrong bytes in {name}"


def fetched(mount, nas, truth, names):
    """How many bytes a checked read of the names takes from the source."""
    nas.reset()
    check(mount, truth, names)
    return nas.counters().read_bytes


def await_cached(mount, nas, truth, names):
    wait_until(lambda: fetched(mount, nas, truth, names) == 0, f"{names} to be cached", 60)


def await_problem(mount, which):
    wait_until(lambda: mount.status()[which], f"status to name a {which}")
    return mount.status()[which]


def await_no_problem(mount, which):
    wait_until(lambda: mount.status()[which] is None, f"the {which} to clear")


def cache_file_of(mount, original):
    content = original.read_bytes()
    (found,) = (path for path in mount.cache_files() if path.read_bytes() == content)
    return found


@contextlib.contextmanager
def tampering(path):
    """Open a file for damage that its times do not show."""
    before = path.stat()
    with path.open("r+b") as file:
        yield file
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))


def flip(path, offset):
    with tampering(path) as file:
        (byte,) = os.pread(file.fileno(), 1, offset)
        os.pwrite(file.fileno(), bytes([byte ^ 1]), offset)


def fill_up(folder):
    """Take all the free space, as another program might."""
    hog = folder / "hog"
    with hog.open("wb", buffering=0) as file:
        try:
            while True:
                file.write(bytes(MIB))
        except OSError as error:
            assert error.errno == errno.ENOSPC
    return hog


def free_bytes(folder):
    space = os.statvfs(folder)
    return space.f_bavail * space.f_frsize


class Readers:
    """A process that reads the names at once, so that a stuck read never holds up the test."""

    def __init__(self, mount, truth, names):
        script = Path(__file__).with_name("checking_reader.py")
        self.count = len(names)
        self.process = subprocess.Popen(
            [sys.executable, script, mount.path, truth, *names], stdout=subprocess.PIPE, text=True
        )

    def await_stuck(self):
        """Wait until every reader sleeps in the kernel on an answer from the mount."""

        def stuck():
            assert self.waiting, self.outcomes()
            count = 0
            for task in Path(f"/proc/{self.process.pid}/task").iterdir():
                with contextlib.suppress(FileNotFoundError, ProcessLookupError):
                    place = (task / "wchan").read_text()
                    count += any(word in place for word in ("fuse", "request_wait", "folio"))
            return count >= self.count

        wait_until(stuck, "the readers to wait on the mount")
        return self

    @property
    def waiting(self):
        return self.process.poll() is None

    def outcomes(self, seconds=40):
        return self.process.communicate(timeout=seconds)[0].split()


def read_apart(mount, truth, names):
    """The set of outcomes of reading the names, where a bug could make a reader hang."""
    return set(Readers(mount, truth, names).outcomes())
