"""`build FOLDER` writes HDF5 pairs. `train FOLDER` prints what each of four trainers read."""

import hashlib
import multiprocessing
import sys
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import numpy as np
from returnn.datasets import init_dataset
from returnn.datasets.hdf import SimpleHDFWriter

PAIRS, SEQUENCES, FRAMES, TRAINERS, SUB_EPOCHS = 8, 10, 1000, 4, 2


def pairs(folder):
    return [(f"{folder}/features{n}.hdf", f"{folder}/alignments{n}.hdf") for n in range(PAIRS)]


def build(folder):
    rng = np.random.default_rng(0)
    for number, (features, alignments) in enumerate(pairs(folder)):
        lengths, tags = [FRAMES] * SEQUENCES, [f"{number}-{n}" for n in range(SEQUENCES)]
        with SimpleHDFWriter(features, dim=40, ndim=2) as writer:
            writer.insert_batch(rng.random((SEQUENCES, FRAMES, 40), np.float32), lengths, tags)
        with SimpleHDFWriter(alignments, dim=50, ndim=1) as writer:
            writer.insert_batch(rng.integers(0, 50, (SEQUENCES, FRAMES), np.int32), lengths, tags)


def sub_epoch_dataset(files):
    features, alignments = map(list, zip(*files, strict=True))
    return {
        "class": "MetaDataset",
        "data_map": {"classes": ("alignments", "data"), "data": ("features", "data")},
        "datasets": {
            "alignments": {"class": "HDFDataset", "files": alignments, "seq_ordering": "random"},
            "features": {"class": "HDFDataset", "files": features},
        },
        "seq_order_control_dataset": "alignments",
    }


def train(folder, rank):
    dataset = init_dataset(
        {
            "class": "DistributeFilesDataset",
            "files": pairs(folder),
            "get_sub_epoch_dataset": sub_epoch_dataset,
            "partition_epoch": SUB_EPOCHS,
            "seq_ordering": "random",
            "random_seed_offset": rank,
        }
    )
    digest, count = hashlib.sha256(), 0
    for epoch in range(1, SUB_EPOCHS + 1):
        dataset.init_seq_order(epoch)
        index = 0
        while dataset.is_less_than_num_seqs(index):
            dataset.load_seqs(index, index + 1)
            digest.update(dataset.get_tag(index).encode())
            for key in ("data", "classes"):
                digest.update(dataset.get_data(index, key).tobytes())
            index += 1
        count += index
    dataset.finish_epoch(free_resources=True)
    return f"read {count} {digest.hexdigest()}"


if __name__ == "__main__":
    action, folder = sys.argv[1], Path(sys.argv[2])
    if action == "build":
        build(folder)
    else:
        with ProcessPoolExecutor(TRAINERS, multiprocessing.get_context("fork")) as pool:
            print(*pool.map(train, [folder] * TRAINERS, range(TRAINERS)), sep="\n")
