"""A folder that a job reads through the preload library, and that another machine can change."""

import contextlib
import os
import random
import re

from rig.mounts import MIB, settle, wait_until
from rig.plain_user import NOBODY
from rig.running import Running

TTL = 0.5
SMALL, LARGE = 100_000, 3 * MIB + 5
# What the kernel says of a descriptor, past the library.
_HELPERS = """
def behind(fd):
    with open(f"/proc/self/fdinfo/{fd}") as file:
        info = file.read()
    mount = info.split("mnt_id:")[1].split()[0]
    with open("/proc/self/mountinfo") as file:
        kind = next(line for line in file if line.split()[0] == mount).split(" - ")[1].split()[0]
    return {"fuse.cachefs": "mount", "fuse.slowfs": "source"}.get(kind, "cache")

def opened(name, flags=os.O_RDONLY):
    fd = os.open(name, flags)
    try:
        return behind(fd)
    finally:
        os.close(fd)

def md5(data):
    import hashlib
    return hashlib.md5(data).hexdigest()
"""


def content(size, seed=0):
    return random.Random(seed).randbytes(size)


@contextlib.contextmanager
def running(source, home, nobody, *flags, expect="^$"):
    with Running(source, home, *flags, **nobody) as job:
        yield job
        unexpected = [line for line in job.warnings() if not re.search(expect, line)]
        assert not unexpected, "\n".join(unexpected)
    job.await_unmount()


class Place(contextlib.ExitStack):
    """`seen` is the folder for the job, and `real` is the same on the server."""

    def __init__(self, job, nas, seen):
        super().__init__()
        self.job, self.nas, self.seen = job, nas, seen
        self.real = nas.backing / seen.name
        self._first = None

    def process(self, **variables):
        python = self.job.interpreter(**variables)
        self.callback(python.close)
        python(f"os.chdir({str(self.seen)!r})\n{_HELPERS}")
        return python

    def __call__(self, code):
        self._first = self._first or self.process()
        return self._first(code)

    def put(self, files):
        for name, data in files.items():
            (self.real / name).parent.mkdir(exist_ok=True, parents=True)
            (self.real / name).write_bytes(data)
        self.adopt()

    def adopt(self):
        """Give the job's user all that is there, and let it grow old enough to be cached."""
        for path in self.real.rglob("*"):
            if path.lstat().st_uid != NOBODY:
                os.chown(path, NOBODY, NOBODY, follow_symlinks=False)
        settle(self.real)

    def cache(self, files):
        self.put(files)
        self.job.warm(self.seen)
        self.until_lent(*files)

    def until_lent(self, *names):
        for name in names:
            wait_until(lambda name=name: self(f"opened({name!r})") == "cache", f"a loan of {name}")

    def sh(self, script):
        return self.job.run("sh", "-ec", f"cd {self.seen}; {script}")

    @contextlib.contextmanager
    def reading_nothing(self, at_most=0):
        """By the source's own count. The daemon's work for earlier tests has to end first."""
        self.job.ask("settle", seconds=30)
        before = self.nas.counters().read_bytes
        yield
        assert self.nas.counters().read_bytes - before <= at_most
