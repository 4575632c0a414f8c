"""Importing torch from the NAS inside a plain user's `cachefs run`"""

import contextlib
from collections.abc import Iterator
from pathlib import Path

from bench import in_a_job
from bench.in_a_job import COPY, DIRECT, FLAGS, race
from bench.results import Result
from bench.stage import ATTR_TIMEOUT, Stage
from rig.slow import SlowSource

LATENCY = 0.0002


def prepare(stage: Stage) -> None:
    """The source is this Python's own environment."""


def measure(stage: Stage) -> Iterator[Result]:
    site = Path(str(stage.as_plain_user["cwd"]), "site-packages")
    package = stage.pick("torch", "numpy")
    options = {"latency": LATENCY, "attr_timeout": ATTR_TIMEOUT, "kind": "nfs"}
    call = f"imported({package!r})"
    with contextlib.ExitStack() as stack:
        nas = stack.enter_context(SlowSource(site, stage.folder / "env", **options))
        readers = {
            label: stack.enter_context(in_a_job.uncached(stage, root))
            for label, root in ((COPY, site), (DIRECT, nas.path))
        }
        for label, flags in FLAGS.items():
            job = in_a_job.cached(stage, nas.path, "imports", *flags)
            readers[label] = stack.enter_context(job)
            readers[label].lap(call)
            readers[label].job.ask("settle", seconds=60)
        work = f"a warm `import {package}` at {LATENCY * 1000:g} ms"
        found = race(stage, work, "imports/h", readers, call, runs=2)
    yield found
    yield from (found.time(label, COPY) for label in (DIRECT, *FLAGS))
