"""`cachefs run` stands between a command and its caller no more than env does."""

import os
import pty
import select
import signal
import subprocess
from pathlib import Path

from jobkit import PYTHON

from rig.mounts import is_running, wait_until

# Names each signal as it comes, so a second copy shows unless it came within microseconds.
LISTENER = """
import os, signal
heard = {1, 2, 3, 10, 12, 15, 28, 35}
signal.pthread_sigmask(signal.SIG_BLOCK, heard)
print(os.getpid(), flush=True)
while True:
    print(int(signal.sigwait(heard)), flush=True)
"""
MARKER = 35  # the highest of them, so it is taken last


def test_the_command_inherits_what_it_would_from_env(node, source):
    ours = "-e ^CACHEFS_ -e ^JOB_MARK -e ^LD_PRELOAD= -e ^ASAN_OPTIONS="
    probe = f"env | grep -v {ours} | sort; ls /proc/$$/fd; umask"
    probe += "; ulimit -n; cat; cat <&7; echo said >&2; exit 42"
    signals = "grep -e SigIgn -e SigBlk /proc/self/status"
    outputs = []
    for wrapper in ("env", f"cachefs run --quiet {source} --"):
        script = f"""umask 027; ulimit -Sn 300; trap '' HUP INT
            env --ignore-signal=CHLD --block-signal=USR1 {wrapper} {signals}
            {wrapper} sh -c 'test -e /proc/$$/fd/0 || echo closed' <&-
            {wrapper} printf '%s|' -o -- --help '' "$(printf '\\377')" | od -c
            exec {wrapper} sh -c '{probe}' 7< /etc/passwd"""
        job = node.start("sh", "-c", script)
        outputs.append((job.finish("typed\n"), job.out, job.err))
    assert outputs[1] == outputs[0]
    assert outputs[0][::2] == (42, "said\n") and "typed" in outputs[0][1]


def test_each_signal_arrives_once_however_it_was_sent(node, source):
    job = node.start_run(source, "--", *PYTHON, LISTENER)
    command = int(job.hear())

    def to_both(number):
        """A batch system that is slow, and comes to the command last."""
        children = Path(f"/proc/{job.pid}/task/{job.pid}/children").read_text().split()
        for pid in (job.pid, *reversed(children)):
            os.kill(int(pid), number)

    for send in (job.send_signal, lambda number: os.killpg(job.pid, number), to_both):
        for number in (signal.SIGTERM, signal.SIGINT, signal.SIGUSR1, signal.SIGTERM):
            send(number)
            assert job.hear() == str(int(number))
            job.send_signal(MARKER)
            assert job.hear() == str(MARKER)

    os.kill(command, signal.SIGSEGV)
    assert job.finish() == -signal.SIGSEGV
    assert node.is_clean()


def test_a_pipe_that_the_command_closes_is_closed(node, source):
    job = node.start_run(source, "--", "sh", "-c", "exec >&-; read _")
    assert job.stdout.read() == ""
    assert job.poll() is None
    assert job.finish("\n") == 0


def test_ctrl_z_and_ctrl_c_work_at_a_terminal(node, source):
    screen, terminal = pty.openpty()
    streams = dict.fromkeys(("stdin", "stdout", "stderr"), terminal)
    shell = "setsid", "--ctty", "bash", "--norc", "-i"
    node.start(*shell, start_new_session=False, **streams)
    os.close(terminal)

    def type_and_await(keys, answer):
        os.write(screen, keys.encode())
        drawn = b""
        while answer.encode() not in drawn:
            assert select.select([screen], [], [], 60)[0], drawn
            drawn += os.read(screen, 4096)

    script = "test -t 0 -a -t 1 && echo is-$((1+1)); while read x; do echo got-$x; done"
    type_and_await(f"cachefs run {source} -- sh -c '{script}'\n", "is-2")
    type_and_await("\x1a", "Stopped")
    type_and_await("fg\nmore\n", "got-more")
    type_and_await("\x03", "cachefs: the cache")
    type_and_await("echo status-$?\n", "status-130")
    assert not node.mounts()
    os.close(screen)


def test_kill_9_takes_the_command_too(node, source):
    job = node.start_run(source, "--", *PYTHON, LISTENER, stderr=subprocess.DEVNULL)
    command = int(job.hear())
    job.kill()
    wait_until(lambda: not is_running(command), "the command to die")
    wait_until(node.is_clean, "the mount to go")
