"""Two ranks, each on its own mount, save checkpoints and load them right after a barrier.

usage: distributed_checkpoint_job.py RENDEZVOUS_FILE FOLDER FOLDER
"""

import os
import sys
from datetime import timedelta
from pathlib import Path

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp


def train(rank, rendezvous, folder):
    options = {"rank": rank, "world_size": 2, "timeout": timedelta(seconds=60)}
    dist.init_process_group("gloo", f"file://{rendezvous}", **options)
    for step in range(3):
        dcp.save({"weights": torch.full((100,), step)}, checkpoint_id=folder / f"step-{step}")
        dist.barrier()
        state = {"weights": torch.full((100,), -1)}
        dcp.load(state, checkpoint_id=max(folder.glob("step-*")))
        assert state["weights"].tolist() == [step] * 100
        dist.barrier()
    dist.destroy_process_group()


if __name__ == "__main__":
    child = os.fork()  # so that torch is imported once
    train(int(not child), sys.argv[1], Path(sys.argv[2 + (not child)]))
    if child:
        sys.exit(os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]))
