"""Each recipe of docs/recipes.md, from the page's own text, as a plain user's job."""

import hashlib
import io
import json
import re
import shlex
import shutil
import tarfile
from pathlib import Path

import h5py
import pytest
from PIL import Image

from rig import mpi
from rig.datasets import random_bytes, records
from rig.mounts import settle, wait_until
from rig.plain_user import OPEN_PYTHON

pytestmark = pytest.mark.stacks
TESTS = Path(__file__).parents[1]
PAGE = (TESTS.parent / "docs/recipes.md").read_text()
IMAGES, ROWS = 96, 64
# Nothing may be asked of the Hub, nor told to it.
OFFLINE = {"HF_HUB_OFFLINE": "1", "HF_UPDATE_DOWNLOAD_COUNTS": "0", "HF_HUB_DISABLE_TELEMETRY": "1"}


def blocks(language):
    return re.findall(f"^```{language}\n(.*?)^```", PAGE, re.MULTILINE | re.DOTALL)


IMAGE_FOLDER, WEBDATASET, HUGGING_FACE, MPI, SAMPLER, HDF5_ROWS, LISTED = blocks("python")
RUN, MPIEXEC, WARM_AHEAD = blocks("sh")


def png(seed):
    Image.frombytes("RGB", (8, 8), random_bytes(192, seed)).save(packed := io.BytesIO(), "png")
    return packed.getvalue()


@pytest.fixture(scope="module")
def data(public):
    root = public / "recipes"
    for folder in "shards", *(f"train/{label}" for label in range(12)):
        (root / folder).mkdir(parents=True)
    for number in range(IMAGES):
        (root / f"train/{number % 12}/{number}.png").write_bytes(png(number))
        with tarfile.open(root / f"shards/{number % 4:03}.tar", "a") as shard:
            for kind, content in ("png", png(number)), ("cls", b"%d" % (number % 12)):
                (member := tarfile.TarInfo(f"{number}.{kind}")).size = len(content)
                shard.addfile(member, io.BytesIO(content))
    with h5py.File(root / "rows.h5", "w") as file:
        file["rows"] = records(ROWS, 1000)
    settle(root)
    return root


@pytest.fixture
def nas(slow, data):
    return slow(data)


@pytest.fixture
def start(node, nas):
    """Call with one of the page's command lines, and the text of its train.py."""
    shutil.copy(TESTS / "workloads/recipes_job.py", node.work)
    (node.work / "bin/python").symlink_to(OPEN_PYTHON)
    env = OFFLINE | mpi.environment(node.work / "bin")

    def call(command, script):
        (node.work / "train.py").write_text(script.replace("/nas/data", str(nas.path)))
        words = shlex.split(command.replace("/nas/data", str(nas.path)))
        return node.start(*words, env=env | {"HF_HOME": f"{node.work}/hf", "OMP_NUM_THREADS": "1"})

    return call


def size_of(*folders):
    return sum(path.stat().st_size for each in folders for path in each.rglob("*.*"))


def outcome(*samples):
    digests = sorted(hashlib.sha256(repr(sample).encode()).hexdigest() for sample in samples)
    return f"{len(samples)} {hashlib.sha256(''.join(digests).encode()).hexdigest()}"


MAKE_TEXTS = """
import datasets
rows = datasets.Dataset.from_dict({"text": list(map(str, range(50))), "label": range(50)})
rows.to_parquet("/nas/data/text/0.parquet")
rows.save_to_disk("/nas/data/arrow")
train("made")
"""


@pytest.mark.long
def test_the_loaders_train_on_the_same_samples_and_then_need_no_nas(start, nas, data):
    job = start(RUN, "import recipes_job; recipes_job.serve()")

    def train(code, root=nas.path, pauses=False):
        return job.ask(json.dumps([code.replace("/nas/data", str(root)), pauses]))

    for folder in data / "text", data / "arrow":
        folder.mkdir()
        folder.chmod(0o777)
    assert train(MAKE_TEXTS, data) == outcome(["made"])

    assert train(SAMPLER, pauses=True) == "paused"
    wait_until(lambda: nas.counters().read_bytes >= size_of(data / "train"), "all images")
    assert job.ask("go on") == train(IMAGE_FOLDER, data)

    settle(data)
    counts = {IMAGE_FOLDER: IMAGES, WEBDATASET: IMAGES, HUGGING_FACE: 100, HDF5_ROWS: ROWS}
    for code, count in counts.items():
        direct = train(code, data)
        assert direct.startswith(f"{count} "), direct

        def is_cached(code=code, direct=direct):
            nas.reset()
            assert train(code) == direct
            return not nas.counters().read_bytes

        wait_until(is_cached, "an epoch that reads nothing from the NAS", seconds=120)
    assert job.finish() == 0


def test_mpi_ranks_read_the_shards_and_send_them_to_each_other(start, nas, data):
    shards = [path.read_bytes() for path in sorted((data / "shards").iterdir())]
    job = start(MPIEXEC, f"import recipes_job; recipes_job.run({MPI!r})")
    assert job.finish() == 0, job.err
    assert job.out.strip() == outcome([[shards[0::2], shards[1::2]]])


def test_warm_fetches_a_list_while_the_job_is_at_its_first_file(start, node, nas, data):
    names = sorted(path.relative_to(data) for path in data.glob("train/*/*"))
    (node.work / "order.txt").write_text("".join(f"{nas.path / name}\n" for name in names))
    job = start(WARM_AHEAD, f"import recipes_job; recipes_job.run({LISTED!r}, pauses=True)")
    assert job.hear() == "paused"
    wait_until(lambda: nas.counters().read_bytes >= size_of(data / "train"), "all images")
    assert job.finish("go on\n") == 0
    assert outcome(*([(data / name).read_bytes()] for name in names)) in job.out
    wait_until(node.is_clean, "warm and the mount to go")
