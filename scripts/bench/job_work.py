"""What the readers of in_a_job.py do. Each takes the root of its data, and returns a Lap."""

import itertools
import math
import mmap
import os
import shutil
import subprocess
import sys
import time
import zlib
from pathlib import Path

from bench.timing import Lap, Work, timed, timed_together
from rig import datasets
from rig.datasets import SmallFiles, shuffled

LARGE, MB, MIB, BLOCK = "large.bin", 10**6, 1 << 20, 4096
BATCH, WORKERS = 64, 2
SAMPLE_SECONDS = 0.5  # of a contender that takes longer


def stream(root: str, laps: int = 1) -> Lap:
    def work() -> Work:
        buffer = mmap.mmap(-1, MIB)  # aligned, since a copy's speed can depend on that fivefold
        for _ in range(laps):
            with open(f"{root}/{LARGE}", "rb", buffering=0) as file:
                while got := file.readinto(buffer):
                    yield got / MB

    return timed(work(), SAMPLE_SECONDS)


def random_reads(root: str) -> Lap:
    def work(blocks: list[int]) -> Work:
        with open(path, "rb", buffering=0) as file:
            for block in blocks:
                yield len(os.pread(file.fileno(), BLOCK, block * BLOCK)) / BLOCK

    path = f"{root}/{LARGE}"
    return timed(work(shuffled(os.path.getsize(path) // BLOCK)), 0.25)


def mapped(root: str) -> Lap:
    def work() -> Work:
        with open(f"{root}/{LARGE}", "rb") as file:
            pages = mmap.mmap(file.fileno(), 0, prot=mmap.PROT_READ)
        with pages:
            for start in range(0, len(pages), MIB):
                yield len(pages[start : start + MIB : BLOCK]) * BLOCK / MB

    return timed(work(), SAMPLE_SECONDS)


def small_files(
    root: str,
    count: int,
    readers: int = 1,
    laps: int = 1,
    seconds: float = math.inf,
    copies: str = "",
) -> Lap:
    """With `copies`, each reader also stores its files in that folder."""

    def work(paths: list[str]) -> Work:
        for path in itertools.chain(*[paths] * laps):
            with open(path, "rb") as file:
                data = file.read()
            if copies:
                with open(f"{copies}/{hash(path):x}", "wb", buffering=0) as copy:
                    copy.write(data)
            yield bool(data)

    paths = [f"{root}/small/{SmallFiles(count, 0).name(number)}" for number in shuffled(count)]
    shares = [work(paths[start::readers]) for start in range(readers)]
    return timed_together(shares) if readers > 1 else timed(shares[0], seconds)


def epoch(root: str, name: str, count: int) -> Lap:
    def work(order: list[int]) -> Work:
        with kind.open(Path(root, kind.name)) as read:
            for number in order:
                yield bool(len(read(number)))

    kind = getattr(datasets, name)
    return timed(work(shuffled(count)), SAMPLE_SECONDS)


def checksum(root: str, names: list[str]) -> Lap:
    """Its amount is that of all these files' bytes."""
    total = 0
    for name in names:
        with open(f"{root}/{name}", "rb") as file:
            while data := file.read(MIB):
                total = zlib.crc32(data, total)
    return Lap(total, 0, 1)


def drop_pages(root: str, names: list[str]) -> Lap:
    """In a process without the library, which would drop those of the cache file instead."""
    code = "import os, sys\nfor name in sys.argv[1:]:\n"
    code += " os.posix_fadvise(fd := os.open(name, 0), 0, 0, os.POSIX_FADV_DONTNEED); os.close(fd)"
    subprocess.run([sys.executable, "-Sc", code, *names], cwd=root, env={}, check=True)
    return Lap(0, 0, 1)


class _Images:
    def __init__(self, root: str, tree: SmallFiles):
        self.root, self.tree = root, tree

    def __getitem__(self, number: int) -> object:
        from bench.images import decode

        with open(f"{self.root}/images/{self.tree.name(number)}", "rb") as file:
            return decode(file)


def images(root: str, count: int, most: int, seed: int) -> Lap:
    """The first `most` of a shuffled epoch."""
    from torch.utils.data import DataLoader

    data = _Images(root, SmallFiles(count, 0, 500))
    data[0]
    loader = DataLoader(data, BATCH, sampler=shuffled(count, seed)[:most], num_workers=WORKERS)
    start = time.monotonic()
    return Lap(sum(map(len, loader)), start, time.monotonic(), most < count)


def checkpoint(root: str, size: int) -> Lap:
    def work() -> Work:
        with open(f"{root}/out/model.tmp", "wb") as file:
            for _ in range(size // MIB):
                yield file.write(block) / MB
        os.replace(f"{root}/out/model.tmp", f"{root}/out/model.pt")

    block = os.urandom(MIB)
    return timed(work())


def untar(root: str, archive: str, count: int) -> Lap:
    os.mkdir(folder := f"{root}/out/{time.monotonic_ns()}")
    start = time.monotonic()
    subprocess.run([shutil.which("tar"), "xf", archive, "-C", folder], check=True)
    return Lap(count, start, time.monotonic())


def imported(root: str, package: str) -> Lap:
    start = time.monotonic()
    command = sys.executable, "-SBc", f"import {package}"
    subprocess.run(command, env=os.environ | {"PYTHONPATH": root}, check=True)
    return Lap(3600, start, time.monotonic())
