"""A signal to a whole job loses nothing, and a mount that nobody needs still goes away."""

import os
import pty
import shlex
import signal
import subprocess

import pytest
from jobkit import NO_NAMESPACES, PYTHON

from rig.mounts import is_running, report, wait_until

SIGNALS = signal.SIGTERM, signal.SIGINT, signal.SIGHUP, signal.SIGUSR1, signal.SIGUSR2
# It holds nothing in the mount, and saves when it is told to.
TRAINER = """
import os, signal, sys, threading
for number in (1, 2, 10, 12, 15):
    signal.signal(number, signal.SIG_IGN)
if sys.argv[2:]:
    (reader := threading.Thread(target=os.listdir, args=sys.argv[1:2])).start()
    reader.join()
print(os.getpid(), flush=True)
input()
open(sys.argv[1] + "/last.ckpt", "w").write("weights")
"""
MOUNT = "cachefs mount source at --log-file log"


def train(*arguments):
    return shlex.join([*PYTHON, TRAINER, *arguments])


def await_decision(node):
    """The daemon has heard the signal, and has chosen to stay."""
    log = node.work / "log"
    wait_until(lambda: "stays until" in log.read_text() or not node.mounts(), "the daemon to act")
    assert node.mounts()


def daemon(node):
    return report("status", node.work / "at")["pid"]


@pytest.mark.parametrize("number", SIGNALS, ids=lambda number: number.name)
def test_a_trainer_saves_after_the_signal_and_its_trap_unmounts(node, source, number):
    script = f"""trap : TERM INT HUP USR1 USR2; {MOUNT} > /dev/null
        trap 'cachefs status at --json && cachefs unmount at; exit $?' EXIT; {train("at")}"""
    job = node.start("sh", "-c", script)
    job.hear()
    job.signal_all(number)
    await_decision(node)
    assert job.finish("save\n") == 0, job.err
    assert (source / "last.ckpt").read_text() == "weights"
    assert os.listdir(node.work / "at") == []


@pytest.mark.parametrize("flags", ["", "--no-fast-path", "--foreground"])
def test_a_trainer_whose_script_died_saves_and_then_the_mount_goes(node, source, flags):
    script = f"""{MOUNT} {flags} > /dev/null 2>&1 &
        until cachefs status at > /dev/null 2>&1; do sleep 0.2; done; {train("at")}; true"""
    job = node.start("sh", "-c", script)
    job.hear()
    job.signal_all(signal.SIGTERM)
    await_decision(node)
    job.finish("save\n")
    assert (source / "last.ckpt").read_text() == "weights"
    wait_until(node.is_clean, "the mount to go")


def test_another_job_that_has_used_the_mount_keeps_it_even_across_a_restart(node, source):
    first = node.start("sh", "-c", MOUNT)
    assert first.finish() == 0
    second = node.start(*PYTHON, TRAINER, "at", "read first")
    second.hear()
    first.signal_all(signal.SIGTERM)
    await_decision(node)
    (node.work / "log").write_text("")
    os.kill(daemon(node), signal.SIGKILL)
    await_decision(node)
    assert second.finish("save\n") == 0
    assert os.listdir(source) == ["last.ckpt"]
    wait_until(node.is_clean, "the mount to go")


def test_a_script_that_signals_its_own_mount_is_not_waited_for(node):
    script = f"""{MOUNT} > /dev/null; echo x > at/file; echo up; read pid; kill $pid
        while grep -q "$PWD/at " /proc/self/mountinfo; do sleep 0.1; done"""
    job = node.start("sh", "-c", script)
    job.hear()
    assert job.finish(f"{daemon(node)}\n") == 0


def test_mounting_again_takes_back_the_signal(node):
    assert node.start("sh", "-c", MOUNT).finish() == 0
    holder = node.start("sh", "-c", "cd at; echo up; read _")
    holder.hear()
    os.kill(pid := daemon(node), signal.SIGTERM)
    await_decision(node)
    assert node.start("sh", "-c", MOUNT).finish() == 0
    holder.finish("\n")
    with pytest.raises(AssertionError):
        wait_until(lambda: not is_running(pid), "the daemon to leave", seconds=3)


def test_two_scripts_that_mount_the_same_do_not_take_it_from_each_other(node, source):
    script = f"{MOUNT} > /dev/null; echo up; read _; : > at/$0; cachefs unmount at; exit $?"
    jobs = []
    for name in "abc":
        jobs.append(node.start("sh", "-c", script, name))
        jobs[-1].hear()
    wait_until(lambda: len(report("status", node.work / "at")["keepers"]) == 3, "three keepers")
    jobs[0].signal_all(signal.SIGTERM)
    await_decision(node)
    jobs[0].kill_all()
    assert jobs[1].finish("\n") == 1 and f"PID {jobs[2].pid}" in jobs[1].err
    assert jobs[2].finish("\n") == 0, jobs[2].err
    assert sorted(os.listdir(source)) == ["b", "c"]


@pytest.fixture
def terminal():
    screen, far = pty.openpty()
    yield screen, dict.fromkeys(("stdin", "stdout", "stderr"), far) | {"start_new_session": False}
    os.close(far)
    os.close(screen)


def test_an_idle_shell_is_no_user(node, source, terminal):
    screen, options = terminal
    node.start("setsid", "--ctty", "bash", "--norc", **options)
    os.write(screen, f"{MOUNT}; echo x > at/file\n".encode())
    wait_until((source / "file").exists, "the shell to write")
    os.kill(daemon(node), signal.SIGTERM)
    wait_until(lambda: not node.mounts(), "the mount to go")


def test_a_second_ctrl_c_does_not_wait(node, terminal):
    screen, options = terminal
    mount = node.start("setsid", "--ctty", *MOUNT.split(), "--foreground", **options)
    wait_until(node.mounts, "the mount")
    node.start("sh", "-c", "ls at; cd at; echo up; read _").hear()
    os.write(screen, b"\x03")
    await_decision(node)
    with pytest.raises(subprocess.TimeoutExpired):
        mount.wait(2)
    os.write(screen, b"\x03")
    assert mount.wait(60) == 0
    assert not node.mounts()


def test_under_run_the_trainer_saves_and_all_is_cleaned_up(node, source):
    job = node.start_run(source, "--namespace", "--", *PYTHON, TRAINER, source)
    job.hear()
    for number in SIGNALS:
        job.signal_all(number)
    with pytest.raises(subprocess.TimeoutExpired):
        job.wait(2)
    assert job.finish("save\n") == 0, job.err
    assert (source / "last.ckpt").read_text() == "weights"
    assert "wrote 7 B" in job.err and not node.mounts()
    wait_until(node.is_clean, "the mount's processes to end")


@pytest.mark.parametrize("flags", [["--namespace"], ["--at", "at"]], ids=["no-namespaces", "at"])
def test_a_trainer_that_outlives_its_script_saves_to_a_mount_it_never_used(node, source, flags):
    script = shlex.join(
        [*PYTHON, TRAINER.replace("sys.argv[1]", "os.getenv('CACHEFS_MOUNTPOINT')")]
    )
    job = node.start_run(source, *flags, "--", "sh", "-c", f"{script}; true", **NO_NAMESPACES)
    job.hear()
    job.signal_all(signal.SIGTERM)
    assert job.wait(60) == -signal.SIGTERM
    job.finish("save\n")
    assert os.listdir(source) == ["last.ckpt"]
    wait_until(node.is_clean, "the mount to go")


def test_a_job_on_a_hung_source_can_be_ended(node, slow):
    nas = slow()
    job = node.start_run(nas.path, "--", "sh", "-c", "echo up; read _")
    job.hear()
    nas.hang()
    job.terminate()
    try:
        assert job.wait(40) == -signal.SIGTERM
    finally:
        nas.heal()
    wait_until(node.is_clean, "the mount to go")
