"""scripts/stress, briefly, and the checks that it rests on."""

import os
import re
import subprocess
import sys
from collections import Counter
from pathlib import Path

import pytest

from rig.mounts import MIB
from soak.audit import Footprint, holds_files_under, judge_growth
from soak.board import Board, Failure
from soak.content import CLIPS, populate
from soak.jobs import Reader, Writer
from soak.run import plan

STRESS = Path(__file__).parents[2] / "scripts/stress"


@pytest.mark.long
def test_a_short_stress_run_passes(privileges):
    command = [sys.executable, STRESS, "--seconds", "15", "--seed", "1"]
    done = subprocess.run(command, capture_output=True, text=True, timeout=170)
    assert done.returncode == 0, done.stdout + done.stderr
    for what in (
        "kill -9s of",
        "bytes checked",
        "bytes written",
        "outside changes",
        "space audits",
    ):
        assert re.search(rf"[1-9][\d,]* +{what}", done.stdout), done.stdout

    # A kill is counted only for a real daemon, and the run goes on only once the next one serves.
    lines = re.findall(r"^ *(\d+)  (.+)$", done.stdout, re.MULTILINE)
    counts = Counter({what: int(count) for count, what in lines})
    rounds, kills = plan(15)
    assert counts["kill -9s of the daemon"] + counts["restarts"] == rounds * kills
    assert counts["kill -9s of daemon and keeper"] == 1


def test_half_an_hour_of_stress_is_planned_with_200_kills():
    """The short run above shows that a run makes every kill of its plan."""
    rounds, kills = plan(1800)
    assert rounds * kills >= 200


def test_the_stress_run_tells_growth_from_a_passing_swell():
    judge_growth([Footprint(20, threads, 50 * MIB) for threads in (9, 9, 60, 9, 60, 9)])
    with pytest.raises(Failure, match="descriptors"):
        judge_growth([Footprint(20 + 2 * sample, 9, 50 * MIB) for sample in range(9)])


def test_the_stress_run_sees_one_file_left_open(tmp_path):
    with (tmp_path / "shard").open("wb"):
        assert holds_files_under(os.getpid(), tmp_path)
    assert not holds_files_under(os.getpid(), tmp_path)


def test_the_stress_jobs_notice_a_wrong_byte_and_a_lost_write(tmp_path):
    seen, stored = tmp_path / "seen", tmp_path / "stored"
    for folder in (seen, stored):
        populate(folder)
        (folder / "output/job").touch()
    reader, writer = (kind("job", 1, Board(), seen, stored) for kind in (Reader, Writer))

    reader.small_file_batches()
    for name in CLIPS:
        data = bytearray((seen / name).read_bytes())
        data[-1] ^= 1
        (seen / name).write_bytes(data)
    with pytest.raises(Failure, match="clips"):
        reader.small_file_batches()
    with pytest.raises(Failure, match="on the source"):
        writer.appends()
