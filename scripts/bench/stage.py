"""What a group works with: a source behind a slow link, mounts of it, and checks of its bytes."""

import contextlib
import mmap
import os
import shutil
import subprocess
import tempfile
import time
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import TypeVar

from bench.results import Race
from bench.timing import Lap, Work, timed_together
from rig.datasets import SmallFiles
from rig.mounts import MIB, Mount, wait_until
from rig.plain_user import NOBODY
from rig.slow import SlowSource

MB = 1_000_000
LATENCY = 0.002
BANDWIDTH = 100 * MB
# The shortest time for which an NFS client keeps attributes by default.
ATTR_TIMEOUT = 3.0

T = TypeVar("T")


@contextlib.contextmanager
def served(command: list[str | Path], path: Path, name: str) -> Iterator[None]:
    """Run another FUSE server, which mounts at `path`."""
    with subprocess.Popen(command) as server:
        try:
            wait_until(path.is_mount, f"{name} to mount")
            yield
        finally:
            server.kill()
            subprocess.run(["umount", "-lc", path], capture_output=True)


@dataclass
class Stage:
    folder: Path
    quick: bool
    say: Callable[[str], None]
    as_plain_user: dict[str, object]  # options for a Mount

    def __post_init__(self) -> None:
        self.data = self.folder / "data"
        self.data.mkdir(parents=True)
        self.nas = SlowSource(
            self.data,
            self.folder / "nas",
            latency=LATENCY,
            bandwidth=BANDWIDTH,
            attr_timeout=ATTR_TIMEOUT,
            kind="nfs",
        )

    def pick(self, full: T, quick: T) -> T:
        return quick if self.quick else full

    @contextlib.contextmanager
    def fast_link(self) -> Iterator[None]:
        """For filling and checking caches, where the link's delays would only cost time."""
        self.nas.set_link(0, 0)
        yield
        self.nas.set_link(LATENCY, BANDWIDTH)

    def fetched(self) -> int:
        """The bytes read over the link since its last reset, once background fetches have ended."""
        before = -1
        while before != (now := self.nas.counters().read_bytes):
            before = now
            time.sleep(0.15)
        return now

    @contextlib.contextmanager
    def cachefs(
        self,
        *flags: object,
        source: Path | None = None,
        cache: Path | None = None,
        plain: bool = False,
    ) -> Iterator[Mount]:
        """A mount of the slow source. Unless `cache` is given, its cache starts empty.

        A `plain` one is made by a user who is not root.
        """
        with tempfile.TemporaryDirectory(dir=self.folder) as name:
            home = Path(name)
            home.chmod(0o755)
            places = source or self.nas.path, home / "mount", cache or home / "cache"
            mount = Mount(*places, *flags, **self.as_plain_user if plain else {})
            for folder in (mount.path, mount.cache, mount.cache.parent) if plain else ():
                folder.mkdir(exist_ok=True)
                os.chown(folder, NOBODY, NOBODY)
            try:
                yield mount.start()
                if cache:
                    mount.stop()
            finally:
                mount.destroy()

    @contextlib.contextmanager
    def rclone(self, source: Path | None = None) -> Iterator[Path | None]:
        if not shutil.which("rclone"):
            yield None
            return
        path = self.folder / "rclone"
        path.mkdir(exist_ok=True)
        flags = ["--vfs-cache-mode", "full", "--vfs-fast-fingerprint", "--config", "", "--quiet"]
        cache = ["--cache-dir", self.folder / "rclone-cache"]
        command = ["rclone", "mount", source or self.nas.path, path, *flags, *cache]
        with served(command, path, "rclone"):
            yield path

    def race(
        self, work: str, unit: str, contenders: Mapping[str, Callable[[], Lap]], runs: int = 3
    ) -> Race:
        """Let the contenders take turns, so that a busy spell of the machine hits them all."""
        race = Race(work, unit, {name: [] for name in contenders})
        runs = self.pick(runs, 1)
        for run in range(runs):
            for name, contender in contenders.items():
                self.say(f"{work}: {name}, run {run + 1} of {runs}")
                lap = contender()
                race.runs[name].append(lap.rate)
                if lap.sampled and name not in race.sampled:
                    race.sampled.append(name)
        return race

    def names(self, folder: str = "") -> list[Path]:
        """The source's files, relative to its root."""
        paths = (self.data / folder).rglob("*")
        return sorted(path.relative_to(self.data) for path in paths if path.is_file())

    def compare(self, root: Path, name: Path | str) -> Work:
        """Read a file under `root` beside the original."""
        with open(root / name, "rb") as ours, open(self.data / name, "rb") as original:
            while block := original.read(MIB):
                expect(ours.read(MIB) == block, root / name)
                yield len(block)
            expect(not ours.read(1), root / name)

    def check(self, root: Path, names: Iterable[Path | str]) -> None:
        self.say("checking bytes")
        with self.fast_link():
            for name in names:
                sum(self.compare(root, name))

    def check_tree(self, root: Path, tree: SmallFiles, numbers: range | list[int]) -> None:
        def share(numbers: Iterable[int]) -> Work:
            for number in numbers:
                path = root / tree.name(number)
                expect(path.read_bytes() == tree.content(number), path)
                yield 1

        self.say(f"checking {len(numbers):,} files")
        with self.fast_link():
            timed_together([share(numbers[start::4]) for start in range(4)])


def expect(right: bool, what: object) -> None:
    if not right:
        raise AssertionError(f"wrong bytes from {what}")


def memory(mount: Mount, field: str = "VmRSS") -> int:
    """The daemon's resident bytes: VmRSS now, or VmHWM at their peak."""
    lines = Path(f"/proc/{mount.pid}/status").read_text().splitlines()
    return next(int(line.split()[1]) * 1024 for line in lines if line.startswith(field))


def finish_writeback(folder: Path) -> None:
    """Keep the disk's catching up out of the next timed run."""
    subprocess.run(["sync", "--file-system", os.fspath(folder)], check=True)


def touch_free_memory(size: int) -> None:
    """A virtual machine gives free pages back to its host, and their next use then costs most."""
    with mmap.mmap(-1, size, mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS) as memory:
        memory.madvise(mmap.MADV_HUGEPAGE)
        memory[:: mmap.PAGESIZE] = bytes(-(-size // mmap.PAGESIZE))
