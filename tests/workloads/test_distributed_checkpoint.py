"""torch.distributed.checkpoint across two nodes."""

import os
import sys
from pathlib import Path

import pytest

from reading.probes import run


@pytest.mark.stacks
def test_two_nodes_load_the_checkpoint_that_they_have_just_saved(mount, slow, source, work):
    nodes = [mount(source=slow(kind="nfs").path).path for _ in range(2)]
    job = Path(__file__).with_name("distributed_checkpoint_job.py")
    env = os.environ | {"GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1"}
    run(sys.executable, job, work / "rendezvous", *nodes, env=env)
    assert sorted(os.listdir(source)) == ["step-0", "step-1", "step-2"]
