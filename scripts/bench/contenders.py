"""Full caches that stand side by side, and whose readers take turns."""

import contextlib
import functools
import os
import subprocess
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TypeVar

from bench.results import Race
from bench.stage import Stage, served
from bench.timing import Lap
from rig.jobs import apart
from rig.mounts import Mount, drop_pages
from rig.plain_user import NOBODY, become

T = TypeVar("T")

DISK, PLAIN, ROOT, SHARED, RCLONE = "disk", "plain user", "root", "shared", "rclone"
BARE = "bare FUSE"


@dataclass
class Contender:
    root: Path
    cache: Path | None = None
    reader: int = NOBODY
    mount: Mount | None = None

    def run(self, work: Callable[[Path], T]) -> T:
        """In a process of the reader's."""

        def as_reader() -> T:
            become(self.reader)
            return work(self.root)

        return apart(as_reader, seconds=3600)

    def cache_files(self) -> list[Path]:
        return [path for path in self.cache.rglob("*") if path.is_file()] if self.cache else []

    def drop_all_pages(self, names: Sequence[Path | str]) -> None:
        self.run(lambda root: drop_pages(*(root / name for name in names)))
        drop_pages(*self.cache_files())


@contextlib.contextmanager
def bare_server(stage: Stage, code: str, *folders: Path) -> Iterator[Path]:
    """A mirror of a folder by one of the C programs here."""
    program, path = stage.folder / "bare-server", stage.folder / "bare"
    flags = subprocess.check_output(["pkg-config", "--cflags", "--libs", "fuse3"], text=True)
    source = Path(__file__).with_name(code)
    subprocess.run(["cc", "-O2", source, "-o", program, *flags.split()], check=True)
    path.mkdir(exist_ok=True)
    with served([program, *folders, path], path, "the bare server"):
        yield path


@contextlib.contextmanager
def lined_up(stage: Stage, *labels: str) -> Iterator[dict[str, Contender]]:
    """The disk and these mounts, with nothing cached yet. rclone is left out if it is missing."""
    found = {DISK: Contender(stage.data)}
    with contextlib.ExitStack() as stack:
        for label in labels:
            if label == BARE:
                found[label] = Contender(
                    stack.enter_context(bare_server(stage, "bare.c", stage.data)), stage.data
                )
            elif label != RCLONE:
                flags = ["--shared"] * (label == SHARED)
                mount = stack.enter_context(stage.cachefs(*flags, plain=label == PLAIN))
                reader = 0 if label == ROOT else NOBODY
                found[label] = Contender(mount.path, mount.cache, reader, mount)
            elif path := stack.enter_context(stage.rclone()):
                found[label] = Contender(path, stage.folder / "rclone-cache", 0)
        yield found


def check(stage: Stage, contenders: dict[str, Contender], names: Sequence[Path | str]) -> None:
    """Read each file beside its original, which also fills the caches."""
    stage.say("checking bytes")
    with stage.fast_link():
        for contender in contenders.values():
            contender.run(lambda root: [sum(stage.compare(root, name)) for name in names])
    os.sync()


def race(
    stage: Stage,
    work: str,
    unit: str,
    contenders: dict[str, Contender],
    lap: Callable[[Path], Lap],
    before: Callable[[Contender], object] = lambda contender: None,
    runs: int = 5,
) -> Race:
    def turn(contender: Contender) -> Lap:
        before(contender)
        return contender.run(lap)

    turns = {label: functools.partial(turn, each) for label, each in contenders.items()}
    return stage.race(work, unit, turns, runs)
