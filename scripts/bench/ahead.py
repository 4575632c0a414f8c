"""An announced order, over four times more data than cache"""

import contextlib
import hashlib
import json
import os
import shutil
import subprocess
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from bench.results import Figure, Result
from bench.stage import BANDWIDTH, Stage, expect
from rig.datasets import HDF5, SmallFiles, records, shuffled
from rig.mounts import MIB
from rig.plain_user import NOBODY, OPEN_PYTHON

ITEM_BYTES = 100_000
NAS_SECONDS = 0.005


class Case(NamedTuple):
    name: str
    size: str | None = "8M"
    flags: tuple[str, ...] = ()
    in_run: bool = False  # under `cachefs run`, and not on a mount
    by_command: bool = False
    of_rows: bool = False
    floor: float | None = 0.85


CASES = [
    Case("files, no order", None, floor=None),
    Case("files, warm --ahead", by_command=True),
    Case("files, cachefs.ahead"),
    Case("files, further ahead than the TTL", "100%", ("--ttl", "1"), by_command=True),
    Case("files, in a run", in_run=True),
    Case("HDF5 rows, no order", None, of_rows=True, floor=None),
    Case("HDF5 rows, cachefs.ahead", of_rows=True),
    Case("HDF5 rows, in a run", of_rows=True, in_run=True),
]


def _files(stage: Stage) -> SmallFiles:
    return SmallFiles(stage.pick(2000, 800), ITEM_BYTES, 200)


def prepare(stage: Stage) -> None:
    files = _files(stage)
    files.write(stage.data / "files")
    HDF5.write(stage.data / HDF5.name, records(files.count, ITEM_BYTES))


@contextlib.contextmanager
def _cached(stage: Stage, case: Case) -> Iterator[tuple[Path, list[object], Path]]:
    """The data's root, what starts a job's command line, and a folder for the job."""
    flags = ["--cache-size", f"{_files(stage).count * ITEM_BYTES // 4 // MIB}M", *case.flags]
    with tempfile.TemporaryDirectory(dir=stage.folder) as home:
        os.chown(home, NOBODY, NOBODY)
        shutil.copy(Path(__file__).with_name("ahead_job.py"), home)
        if case.in_run:
            run = [OPEN_PYTHON, "-m", "cachefs", "run", stage.nas.path, "--quiet", *flags]
            yield stage.nas.path, [*run, "--cache-dir", f"{home}/cache", "--"], Path(home)
        else:
            with stage.cachefs(*flags, plain=True) as mount:
                yield mount.path, [], Path(home)


def _epochs(stage: Stage, case: Case) -> Iterator[tuple[float, float]]:
    """Each is a job of its own. Yields its busy share, and the copies that the NAS sent."""
    files = _files(stage)
    rows = records(files.count, ITEM_BYTES)
    options = {name: value for name, value in stage.as_plain_user.items() if name != "python"}
    with _cached(stage, case) as (root, before, home):
        for seed in range(2 if case.floor else 1):
            stage.say(f"{case.name}, epoch {seed + 1}")
            order, digest = shuffled(files.count, seed), hashlib.sha256()
            for number in order:
                digest.update(rows[number] if case.of_rows else files.content(number))
            task = {
                "order": order
                if case.of_rows
                else [f"{root}/files/{files.name(n)}" for n in order],
                "table": str(root / HDF5.name) if case.of_rows else None,
                "size": case.size,
                "by_command": case.by_command,
            }
            stage.nas.reset()
            command = [*map(str, before), OPEN_PYTHON, "ahead_job.py"]
            said = subprocess.check_output(
                command, input=json.dumps(task), text=True, **options | {"cwd": home}
            )
            expect(said.split()[1] == digest.hexdigest(), root)
            yield float(said.split()[0]), stage.fetched() / (files.count * ITEM_BYTES)


def measure(stage: Stage) -> Iterator[Result]:
    stage.nas.set_link(NAS_SECONDS, BANDWIDTH)
    for case in CASES:
        for number, (busy, sent) in enumerate(_epochs(stage, case), 1):
            name = f"{case.name}, epoch {number}"
            yield Figure(f"{name}: busy", busy, "of the time", at_least=case.floor)
            yield Figure(f"{name}: sent", sent, "copies", at_most=1.05 if case.size else None)
