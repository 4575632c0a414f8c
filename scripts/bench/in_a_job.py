"""Python processes that stand side by side, in a `cachefs run` or in none, and take turns."""

import contextlib
import functools
import shutil
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path

from bench.results import Race
from bench.stage import Stage
from bench.timing import Lap
from rig.running import Interpreter, Running, interpreter

COPY, DIRECT, RUN, NAMESPACE, RCLONE = "local copy", "no cache", "run", "--namespace", "rclone"
FLAGS = {RUN: (), NAMESPACE: ("--namespace",)}


@dataclass
class Reader:
    python: Interpreter
    root: Path
    job: Running | None = None
    cache: Path | None = None

    def lap(self, call: str) -> Lap:
        """`call` is one of job_work.py, which takes the root first."""
        name, _, arguments = call.partition("(")
        answer = self.python(f"astuple(job_work.{name}({str(self.root)!r}, {arguments})")
        assert isinstance(answer, tuple), f"{name} in {self.root} failed with {answer}"
        return Lap(*answer)

    def cache_files(self) -> list[Path]:
        return [path for path in self.cache.rglob("*") if path.is_file()] if self.cache else []


def _options(stage: Stage) -> dict[str, object]:
    """The checkout may be closed to a plain user."""
    code = stage.folder / "code"
    for package in "bench", "rig":
        shutil.copytree(Path(__file__).parents[1] / package, code / package, dirs_exist_ok=True)
    env = dict(stage.as_plain_user["env"], OMP_NUM_THREADS="1")
    return stage.as_plain_user | {"env": env | {"PYTHONPATH": f"{env['PYTHONPATH']}:{code}"}}


def _ready(python: Interpreter) -> Interpreter:
    python("from dataclasses import astuple; from bench import job_work")
    return python


@contextlib.contextmanager
def uncached(stage: Stage, root: Path, **options: object) -> Iterator[Reader]:
    options = _options(stage) | options
    with contextlib.closing(interpreter([options.pop("python"), "-S"], options)) as python:
        yield Reader(_ready(python), root)


@contextlib.contextmanager
def cached(stage: Stage, root: Path, home: str, *flags: str) -> Iterator[Reader]:
    """A plain user's job. Its cache stays in the folder `home`."""
    job = Running(root, stage.folder / home, *flags, **_options(stage))
    with job, contextlib.closing(job.interpreter()) as python:
        yield Reader(_ready(python), root, job, job.cache)


@contextlib.contextmanager
def lined_up(stage: Stage) -> Iterator[dict[str, Reader]]:
    """The source is a plain folder, which is the local copy too. rclone may be missing."""
    with contextlib.ExitStack() as stack:
        readers = {COPY: stack.enter_context(uncached(stage, stage.data))}
        for label, flags in FLAGS.items():
            readers[label] = stack.enter_context(cached(stage, stage.data, "home", *flags))
        if path := stack.enter_context(stage.rclone(stage.data)):
            readers[RCLONE] = stack.enter_context(uncached(stage, path, user=0, group=0))
            readers[RCLONE].cache = stage.folder / "rclone-cache"
        yield readers


def race(
    stage: Stage,
    work: str,
    unit: str,
    readers: Mapping[str, Reader],
    call: str,
    before: Callable[[Reader], object] = lambda reader: None,
    runs: int = 5,
) -> Race:
    def turn(reader: Reader) -> Lap:
        before(reader)
        return reader.lap(call)

    turns = {label: functools.partial(turn, reader) for label, reader in readers.items()}
    return stage.race(work, unit, turns, runs)
