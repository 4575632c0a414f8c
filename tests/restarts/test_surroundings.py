"""What else a takeover meets: the user's environment, other commands and a source that hangs."""

import importlib.util
import os
import signal
import sys
import sysconfig
from pathlib import Path

import pytest

from core.jobs import Job as Helper
from rig.jobs import Job, apart, together
from rig.mounts import settle, wait_until
from rig.plain_user import OPEN_PYTHON


@pytest.mark.parametrize("variable", ["PYTHONPATH", "LD_LIBRARY_PATH"])
def test_a_search_path_that_leads_into_the_mount_holds_up_no_daemon(mount, source, work, variable):
    (source / "code").mkdir()
    (source / "file").write_text("text")
    paths = filter(None, (f"{work}/data/code", os.environ.get(variable)))
    env = os.environ | {variable: ":".join(paths)}
    mounted = mount(path=work / "data", env=env, expect="took over")
    mounted.options.pop("env")
    os.kill(mounted.pid, signal.SIGKILL)
    assert apart((mounted / "file").read_text, seconds=30) == "text"


def test_two_restarts_at_once_both_succeed(mount):
    mounted = mount()
    together((mounted.restart, "--cache-size", "9M"), (mounted.restart, "--ttl", "1m"))
    assert mounted.adopt().status()["capacity_bytes"] == 9 << 20


def test_a_restart_that_waits_for_the_source_stops_nobody_else(mount, slow, source, stack):
    (source / "warm").write_text("text")
    settle(source)
    mounted = mount("--ttl", "1h", source=(nas := slow()).path, expect="not answering")
    mounted.run("warm", mounted / "warm")
    writer = Helper()
    stack.callback(writer.close)
    writer(os.write, writer(os.open, mounted / "written", os.O_WRONLY | os.O_CREAT), b"text")
    nas.hang("flush")  # as NFS does when a child closes its copy of a written file
    with Job(mounted.restart) as restart:
        wait_until(lambda: nas.counters().faults, "the check of the installed code to start")
        assert apart((mounted / "warm").read_text) == "text"
        assert mounted.status()["restarts"] == 0
        nas.heal()
        mounted.pid = restart.result()["pid"]


def test_an_editable_install_on_the_mount_rules_restarts_out(mount, work):
    folder = work / f"user/lib/python3.{sys.version_info.minor}/site-packages"
    folder.mkdir(parents=True)
    (folder / "project.pth").write_text(f"{work}/data/code\n")
    libraries = f"{os.environ.get('PYTHONPATH', '')}:{sysconfig.get_path('platlib')}"
    package = Path(importlib.util.find_spec("cachefs").origin).parents[1]
    env = os.environ | {"PYTHONUSERBASE": f"{work}/user", "PYTHONPATH": f"{package}:{libraries}"}
    mounted = mount(path=work / "data", env=env, python=OPEN_PYTHON)
    assert "project.pth" in mounted.run("restart", mounted.path, check=False).stderr
