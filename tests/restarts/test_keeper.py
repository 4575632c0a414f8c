"""The keeper, and `cachefs restart`."""

import errno
import os
import signal
import subprocess
import sys
import time

import pytest

from rig.jobs import Job, apart, outcome
from rig.mounts import CACHEFS, GOES_IDLE_SECONDS, MIB, Mount, is_running, settle, wait_until


def keepers_of(mounted):
    return set(mounted.processes()) - {mounted.status()["pid"]}


def test_restart_runs_the_installed_code_with_new_settings(mount, slow, source, installed):
    (source / "shard").write_bytes(os.urandom(3 * MIB))
    settle(source)
    mounted = mount(source=(nas := slow()).path, cwd=installed.parent)
    mounted.run("warm", mounted.path)
    before = mounted.status()
    with open(installed / "version.py", "a") as file:
        file.write('VERSION = "99.1"\n')
    after = mounted.restart("--cache-size", "9M", "--ttl", "1m", "--bandwidth", "50M")
    assert after["pid"] != before["pid"] and not is_running(before["pid"])
    assert (before["restarts"], after["restarts"], after["version"]) == (0, 1, "99.1")
    assert (after["capacity_bytes"], after["source_bytes"]) == (9 * MIB, 3 * MIB)
    nas.reset()
    same = (mounted / "shard").read_bytes() == (source / "shard").read_bytes()
    assert same and nas.counters().read_bytes == 0
    assert mounted.restart()["capacity_bytes"] == 9 * MIB


@pytest.mark.parametrize(
    ("file", "line", "reason"),
    [
        ("vfs/vfs.py", "import a_missing_library", "a_missing_library"),
        ("vfs/vfs.py", "Vfs.__init__ = lambda *parts: 1 / 0", "division by zero"),
        ("journal.py", "HANDOVER = OLDEST_HANDOVER = 1000", "cannot read hand-over"),
    ],
)
def test_code_that_cannot_start_leaves_the_old_daemon_serving(mount, installed, file, line, reason):
    mounted = mount(cwd=installed.parent)
    with open(installed / file, "a") as code:
        print(line, file=code)
    refused = mounted.run("restart", mounted.path, check=False, cwd=None)
    assert refused.returncode == 1 and reason in refused.stderr
    assert mounted.status()["pid"] == mounted.pid
    (mounted / "file").write_text("still here")


def test_a_daemon_that_cannot_start_is_given_up_and_the_log_says_why(mount, installed):
    mounted = mount(cwd=installed.parent, expect="the mount is dead.*a_missing_library")
    with open(installed / "vfs/vfs.py", "a") as code:
        print("import a_missing_library", file=code)
    os.kill(mounted.pid, signal.SIGKILL)
    assert apart(outcome, os.listdir, mounted.path) in ("ENOTCONN", "ECONNABORTED")
    wait_until(lambda: not mounted.processes(), "the keeper to end")
    assert len(mounted.warnings()) == 1
    with pytest.raises(OSError) as failure:
        os.listdir(mounted.path)
    assert failure.value.errno == errno.ENOTCONN


def test_a_daemon_that_hangs_is_replaced_and_one_whose_source_hangs_is_not(mount, slow, source):
    (source / "file").write_text("text")
    nas = slow()
    stuck, waiting = mount(expect="it hung"), mount(source=nas.path, expect="not answering")
    nas.hang()
    with Job((waiting / "file").read_text) as reader:
        time.sleep(2)  # so the source has hung for longer than the daemon will
        os.kill(stuck.pid, signal.SIGSTOP)
        assert apart((stuck / "file").read_text) == "text"
        assert (stuck.status()["restarts"], waiting.status()["restarts"]) == (1, 0)
        nas.heal()
        assert reader.result() == "text"


@pytest.mark.long
def test_an_idle_daemon_is_replaced_if_it_dies_or_hangs_and_else_left_alone(mount, source):
    (source / "file").write_text("text")
    killed, stuck, sound = mount(expect="took over"), mount(expect="it hung"), mount()
    signals = {killed.pid: signal.SIGKILL, stuck.pid: signal.SIGSTOP}
    time.sleep(GOES_IDLE_SECONDS)
    for pid, number in signals.items():
        os.kill(pid, number)
    for mounted, restarts in (killed, 1), (stuck, 1), (sound, 0):
        assert apart((mounted / "file").read_text) == "text"
        assert mounted.status()["restarts"] == restarts


def test_a_keeper_that_dies_is_replaced_by_one_that_holds_everything(mount, source):
    mounted = mount(expect="keeper|took over")
    with open(mounted / "gone", "w+b", buffering=0) as file:
        (mounted / "gone").unlink()
        for text in (b"one", b"two"):
            os.kill(dead := keepers_of(mounted).pop(), signal.SIGKILL)
            file.write(text)
            wait_until(lambda dead=dead: set(mounted.status()["keepers"]) - {dead}, "a new keeper")
            mounted.crash()
        os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
        assert os.pread(file.fileno(), 9, 0) == b"onetwo"
    mounted.stop()
    wait_until(lambda: not mounted.processes(), "the keeper to end")


def test_a_second_keeper_takes_over_when_the_first_dies_with_the_daemon(mount, source):
    mounted = mount(expect="took over")
    first = mounted.processes()
    code = "import sys; from cachefs.cli import launch; from cachefs.control import client; "
    code += "launch.add_keeper(client.Locator().mountpoint(sys.argv[1]))"
    with open(mounted / "log", "ab", buffering=0) as file:
        for _ in range(2):
            subprocess.run([sys.executable, "-c", code, mounted.path], check=True, timeout=60)
        wait_until(lambda: len(mounted.status()["keepers"]) == 3, "two more keepers")
        for pid in first:
            os.kill(pid, signal.SIGKILL)
        file.write(b"goes on")
    assert (mounted.adopt().status()["restarts"], len(mounted.processes())) == (1, 3)
    assert (source / "log").read_bytes() == b"goes on"


@pytest.mark.parametrize("ending", ["unmount", "keeper", "daemon"])
def test_a_foreground_mount_outlives_a_kill_and_leaves_no_process(
    privileges, work, source, stack, ending
):
    mounted = Mount(source, work / "mount", work / "cache")
    places = "--cache-dir", mounted.cache, "--log-file", mounted.log
    command = [*CACHEFS, "mount", source, mounted.path, "--foreground", *places]
    keeper = stack.enter_context(subprocess.Popen(command))
    stack.callback(mounted.destroy)
    wait_until(lambda: os.path.ismount(mounted.path), "the mount")
    wait_until(lambda: not mounted.run("status", mounted.path, check=False).returncode, "status")
    mounted.adopt().crash()
    assert keepers_of(mounted) == {keeper.pid}
    if ending == "unmount":
        mounted.run("unmount", mounted.path)
    else:
        os.kill(keeper.pid if ending == "keeper" else mounted.pid, signal.SIGTERM)
    assert keeper.wait(30) == 0
    assert (mounted.processes(), os.path.ismount(mounted.path)) == ([], False)


def test_the_cache_folder_stays_locked_between_two_daemons(mount, source, work):
    mounted = mount(expect="took over")
    os.kill(keeper := keepers_of(mounted).pop(), signal.SIGSTOP)
    try:
        os.kill(mounted.pid, signal.SIGKILL)
        places = "--cache-dir", mounted.cache, "--log-file", work / "second.log"
        assert "in use" in mounted.run("mount", source, work / "2", *places, check=False).stderr
    finally:
        os.kill(keeper, signal.SIGCONT)
    assert mounted.adopt().status()["restarts"] == 1
