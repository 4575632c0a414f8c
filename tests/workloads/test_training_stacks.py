"""Real training stacks give the same result on the mount as on the source."""

import json
import os
import shutil
import subprocess
import sys
import time
from pathlib import Path

import pytest

from reading.probes import check_limit, python, run
from rig.datasets import HDF5, LMDB, records
from rig.mounts import MIB, SETTLE_SECONDS, settle, wait_until

pytestmark = pytest.mark.stacks


def job(name, *args, **options):
    return run(sys.executable, Path(__file__).with_name(f"{name}_job.py"), *args, **options)


def returnn_readings(folder):
    return [line for line in job("returnn", "train", folder).splitlines() if line[:5] == "read "]


@pytest.fixture(scope="module")
def hdf_pairs(stock):
    folder = stock.folder()
    job("returnn", "build", folder)
    readings = returnn_readings(folder)
    assert [line.split()[1] for line in readings] == ["80"] * 4
    settle(folder)
    return folder, readings


def test_four_returnn_trainers_share_a_cache_smaller_than_their_data(hdf_pairs, mount):
    folder, direct = hdf_pairs
    assert sum(path.stat().st_size for path in folder.iterdir()) > 12 * MIB
    mounted = mount("--cache-size", "6M", source=folder)
    assert returnn_readings(mounted.path) == direct
    check_limit(mounted, 6 * MIB)
    assert mounted.status()["hits"] > 0


def test_lhotse_features_pass_through_dataloader_workers(site, stock):
    at = site(stock.folder())
    env = os.environ | {"SETTLE_SECONDS": str(SETTLE_SECONDS)}
    direct, cold, warm = json.loads(job("lhotse", at.real, at.seen, env=env))
    assert direct["batches"] == 150
    assert cold == warm == direct
    assert at.fetched() == sum(path.stat().st_size for path in at.real.iterdir())
    wait_until(lambda: at.mount.status()["open_handles"] == 0, "the job's handles to close")


def test_torch_and_safetensors_checkpoints_save_and_load_mapped(site, stock, work):
    at = site(stock.folder())
    direct, mounted = job("checkpoint", work, at.seen).split()
    assert mounted == direct
    for name in ("model.pt", "model.safetensors"):
        assert (at.real / name).read_bytes() == (work / name).read_bytes()


def test_a_trainer_gives_the_same_results_through_kills_and_a_restart(mount, source, work):
    for kind in HDF5, LMDB:
        kind.write(source / kind.name, records(256, 16_384))
    shutil.copytree(source, work / "plain")
    settle(source)
    mounted = mount("--cache-size", "7M", expect="took over")
    command = [sys.executable, Path(__file__).with_name("trainer_job.py"), mounted.path]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "bufsize": 0}
    with subprocess.Popen(command, **pipes) as trainer:
        first = trainer.stdout.readline()
        for number in range(8):
            mounted.restart() if number == 4 else mounted.crash()
            time.sleep(0.1)
        digests = (first + trainer.communicate(timeout=100)[0]).decode().split()
    assert trainer.returncode == 0 and len(digests) > 1
    undisturbed = job("trainer", work / "plain", env=os.environ | {"EPOCHS": str(len(digests))})
    assert digests == undisturbed.split()


def test_parquet_and_arrow_files_are_written_and_read_back(site, stock, work):
    at = site(stock.folder())
    code = """if True:
        import sys
        import pyarrow as pa, pyarrow.feather as feather, pyarrow.parquet as parquet
        table = pa.table({"id": range(100_000), "text": [f"row {n}" for n in range(100_000)]})
        for folder in sys.argv[1:]:
            parquet.write_table(table, f"{folder}/table.parquet", row_group_size=10_000)
            feather.write_feather(table, f"{folder}/table.arrow", compression="uncompressed")
            with pa.memory_map(f"{folder}/table.arrow") as file:
                mapped = pa.ipc.open_file(file).read_all()
            print(mapped.equals(table), parquet.read_table(f"{folder}/table.parquet").equals(table))
    """
    assert python(code, work, at.seen).split() == ["True"] * 4
    for name in ("table.parquet", "table.arrow"):
        assert (at.real / name).read_bytes() == (work / name).read_bytes()
