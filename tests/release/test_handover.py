"""Today's daemon takes a mount over from the first code of each hand-over that it reads."""

import importlib.util
import os
import shutil
import signal
from pathlib import Path

import pytest

from cachefs.journal import HANDOVER, OLDEST_HANDOVER
from release.releases import check_out
from rig import survivors
from rig.jobs import Job, apart
from rig.mounts import wait_until

FIRST_COMMITS = {2: "d664bd2", 3: "b224cd5", 4: "50cd055", 5: "9d3df5d"}


@pytest.mark.parametrize("ending", ["restart", "kill"])
@pytest.mark.parametrize("handover", range(OLDEST_HANDOVER, HANDOVER + 1))
def test_jobs_go_on_through_an_upgrade(mount, source, work, handover, ending):
    (installed := work / "installed").mkdir()
    mounted = mount(cwd=check_out(FIRST_COMMITS[handover], installed), expect="took over")
    today = Path(importlib.util.find_spec("cachefs").origin).parent

    def upgrade():
        shutil.rmtree(installed / "cachefs")
        shutil.copytree(today, installed / "cachefs")
        mounted.restart() if ending == "restart" else os.kill(mounted.pid, signal.SIGKILL)
        wait_until(lambda: mounted.status()["restarts"], "today's daemon")

    (mounted / "busy").mkdir()
    work = mounted / "busy", source / "busy", (source / "over").exists
    with Job(survivors.change_all_the_time, *work) as busy:
        apart(survivors.hold_all, mounted.path, source, upgrade)
        (source / "over").touch()
        busy.result()
    assert "/_native.cpython" in Path(f"/proc/{mounted.adopt().pid}/maps").read_text()
