"""MLPerf Storage's generator, dlio-benchmark: accelerator utilization"""

import importlib.util
import json
import os
import shutil
import subprocess
import tempfile
from collections.abc import Iterator
from pathlib import Path

from bench.results import Race, Result
from bench.stage import BANDWIDTH, LATENCY, Stage
from rig import mpi
from rig.mounts import drop_pages
from rig.plain_user import NOBODY, OPEN_PYTHON

LOCAL, DIRECT, COLD, WARM = "local copy", "no cache", "cold", "warm"
ON_MOUNT = "warm, --namespace"
LINKS = {"fast NAS": (0.0002, 0), "slow NAS": (LATENCY, BANDWIDTH)}
# What differs from DLIO's settings for an H100. ResNet's TFRecords would need TensorFlow.
_RESNET = {
    "framework": "pytorch",
    "reader.data_loader": "pytorch",
    "reader.read_threads": 4,
    "reader.batch_size": 400 // 4,
    "train.computation_time": 0.224 / 2,
}
WORKLOADS = {
    "unet3d": {
        "dataset.num_files_train": 168,
        "dataset.record_length": 146_600_628 // 32,
        "dataset.record_length_stdev": 68_341_808 // 32,
        "dataset.record_length_resize": 2_097_152 // 32,
        "reader.read_threads": 2,
        "train.computation_time": 0.323 / 2,
    },
    "resnet50": _RESNET
    | {
        "dataset.format": "hdf5",
        "dataset.num_files_train": 12,
        "dataset.num_samples_per_file": 250,
        "dataset.generation_buffer_size": 250 * 114_661,
        "reader.read_type": "memory",  # a file stays open
    },
    # As with ImageFolder, and unlike MLPerf.
    "resnet50-unpacked": _RESNET
    | {
        "dataset.format": "npy",
        "dataset.num_files_train": 3000,
        "dataset.num_samples_per_file": 1,
        "reader.sample_shuffle": "seed",
    },
}


def _run(
    stage: Stage, workload: str, root: Path, *before: object, generates: bool = False
) -> float:
    """One epoch of a plain user's. `before` starts the command line."""
    options = dict(stage.as_plain_user)
    del options["python"]
    options["env"] = env = dict(options["env"])
    env["PYTHONPATH"] += f":{stage.folder / 'dlio'}"
    with tempfile.TemporaryDirectory(dir=stage.folder) as output:
        os.chown(output, NOBODY, NOBODY)
        env |= mpi.environment(Path(output))
        settings = WORKLOADS[workload] | {
            "dataset.data_folder": root / workload,
            "workflow.generate_data": generates,
            "workflow.train": not generates,
            "workflow.checkpoint": False,
            "checkpoint.checkpoint_folder": output,
            "checkpoint.model_size": 0,
            "output.folder": output,
            "train.epochs": 1,
        }
        model = workload.partition("-")[0]
        command = [*before, OPEN_PYTHON, "-m", "dlio_benchmark.main", f"workload={model}_h100"]
        command += [f"++workload.{name}={value}" for name, value in settings.items()]
        done = subprocess.run(
            list(map(str, command)), capture_output=True, text=True, **options | {"cwd": output}
        )
        if done.returncode:
            raise AssertionError(f"dlio-benchmark failed: {done.stderr[-2000:]}")
        if generates:
            return 0
        summary = json.loads(Path(output, "summary.json").read_text())
        return summary["metric"]["train_au_mean_percentage"]


def prepare(stage: Stage) -> None:
    installed = Path(importlib.util.find_spec("dlio_benchmark").origin).parents[1]
    shutil.copytree(installed, stage.folder / "dlio")  # where a plain user can read it
    os.chown(stage.data, NOBODY, NOBODY)
    for workload in WORKLOADS:
        _run(stage, workload, stage.data, generates=True)


def _turn(stage: Stage, workload: str) -> dict[str, float]:
    """The local copy and the cache are read from the disk."""

    def from_disk(folder: Path) -> None:
        os.sync()
        drop_pages(*(path for path in folder.rglob("*") if path.is_file()))

    from_disk(stage.data / workload)
    shares = {LOCAL: _run(stage, workload, stage.data)}
    shares[DIRECT] = _run(stage, workload, stage.nas.path)
    with tempfile.TemporaryDirectory(dir=stage.folder) as cache:
        os.chown(cache, NOBODY, NOBODY)
        run = OPEN_PYTHON, "-m", "cachefs", "run", stage.nas.path, "--cache-dir", cache
        for name, flags in {COLD: (), WARM: (), ON_MOUNT: ("--namespace",)}.items():
            from_disk(Path(cache))
            shares[name] = _run(stage, workload, stage.nas.path, *run, *flags, "--")
    return shares


def measure(stage: Stage) -> Iterator[Result]:
    for workload in WORKLOADS:
        for name, link in LINKS.items():
            stage.nas.set_link(*link)
            race = Race(f"{workload}, {name}", "% busy", {})
            for _ in range(stage.pick(2, 1)):
                stage.say(race.work)
                for contender, share in _turn(stage, workload).items():
                    race.runs.setdefault(contender, []).append(share)
            yield race
            yield race.speed(WARM, LOCAL, 0.95)
            yield race.speed(ON_MOUNT, LOCAL, 0.95)
            yield race.speed(COLD, DIRECT, 0.9)
