"""Memory under many cold readers"""

from collections.abc import Iterator

from bench.results import Figure, Result
from bench.stage import MB, Stage, memory
from bench.timing import timed_together
from rig.datasets import write_large_files
from rig.mounts import MIB

READERS = 64


def _file_size(stage: Stage) -> int:
    return stage.pick(16, 1) * MIB


def prepare(stage: Stage) -> None:
    write_large_files(stage.data, READERS, _file_size(stage))


def measure(stage: Stage) -> Iterator[Result]:
    with stage.cachefs() as mount:
        yield Figure("the daemon when idle", memory(mount) / MB, "MB")
        stage.say(f"{READERS} cold readers")
        lap = timed_together([stage.compare(mount.path, name) for name in stage.names()])
        peak = memory(mount, "VmHWM") / MB
    yield Figure(f"its peak under {READERS} cold readers", peak, "MB", at_most=300)
    yield Figure("their rate in all", lap.rate / MB, "MB/s")
    yield f"Each reader streams its own file of {_file_size(stage) // MIB} MiB."
