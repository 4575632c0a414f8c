"""Store features in SOURCE, then report one epoch over it and two over MOUNT, as JSON."""

import hashlib
import json
import os
import resource
import sys
import time
from pathlib import Path

import numpy as np
import torch
from lhotse import CutSet, Features, LilcomChunkyWriter, MonoCut, SupervisionSegment
from lhotse.dataset import K2SpeechRecognitionDataset, SimpleCutSampler

CUTS, FRAMES, BINS = 300, 100, 80


def build(folder):
    rng, cuts = np.random.default_rng(0), []
    with LilcomChunkyWriter(folder / "features") as writer:
        for name in map(str, range(CUTS)):
            features = Features(
                type="fbank",
                num_frames=FRAMES,
                num_features=BINS,
                frame_shift=0.01,
                sampling_rate=16000,
                start=0,
                duration=1,
                channels=0,
                recording_id=name,
                storage_type=writer.name,
                storage_path=Path(writer.storage_path).name,
                storage_key=writer.write(name, rng.normal(size=(FRAMES, BINS)).astype("f4")),
            )
            spoken = SupervisionSegment(name, name, start=0, duration=1, text=name)
            cuts.append(MonoCut(name, 0, 1, 0, supervisions=[spoken], features=features))
    CutSet.from_cuts(cuts).to_file(folder / "cuts.jsonl.gz")


def epoch(folder):
    cuts = CutSet.from_file(folder / "cuts.jsonl.gz").to_eager().with_features_path_prefix(folder)
    sampler = SimpleCutSampler(cuts, max_cuts=2, shuffle=True)
    loader = torch.utils.data.DataLoader(
        K2SpeechRecognitionDataset(), sampler=sampler, batch_size=None, num_workers=2
    )
    digest, batches = hashlib.sha256(), 0
    for batch in loader:
        digest.update(batch["inputs"].numpy().tobytes())
        batches += 1
    return {"batches": batches, "digest": digest.hexdigest()}


if __name__ == "__main__":
    source, mount = map(Path, sys.argv[1:])
    torch.multiprocessing.set_sharing_strategy("file_descriptor")
    # Fewer than there are batches, so that one descriptor lost for each would end the job.
    resource.setrlimit(resource.RLIMIT_NOFILE, (100, 100))
    build(source)
    aged_at = time.time() + float(os.environ["SETTLE_SECONDS"])
    direct = epoch(source)
    time.sleep(max(0, aged_at - time.time()))
    print(json.dumps([direct, epoch(mount), epoch(mount)]))
