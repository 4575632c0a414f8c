"""Starting a plain user's jobs, and signalling them as a batch system does."""

import contextlib
import errno
import json
import os
import signal
import subprocess
import uuid
from pathlib import Path

from rig import plain_user, seccomp
from rig.mounts import MIB, cachefs, is_running, wait_until
from rig.plain_user import AS_NOBODY, OPEN_PYTHON

DATA_BYTES = 6 * MIB
PYTHON = [OPEN_PYTHON, "-IS", "-c"]


def cachefs_mounts():
    """Each test process has its own mount namespace."""
    lines = Path("/proc/self/mountinfo").read_text().splitlines()
    return [Path(line.split()[4]) for line in lines if " - fuse.cachefs " in line]


def marked(mark):
    """The processes of a job, its daemons among them, as its cgroup would list them."""
    found = []
    for pid in map(int, filter(str.isdigit, os.listdir("/proc"))):
        with contextlib.suppress(OSError):
            if f"JOB_MARK={mark}\0".encode() in Path(f"/proc/{pid}/environ").read_bytes():
                found.append(pid)
    return found


def _become_a_user_with_no_namespaces():
    seccomp.no_user_namespaces(errno.EPERM)()
    plain_user.become(plain_user.NOBODY)


NO_NAMESPACES = dict.fromkeys(AS_NOBODY) | {"preexec_fn": _become_a_user_with_no_namespaces}


class Job(subprocess.Popen):
    def __init__(self, command, env, **options):
        self.mark = uuid.uuid4().hex
        pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
        super().__init__(
            list(map(str, command)),
            env=env | {"JOB_MARK": self.mark},
            **{"start_new_session": True, "text": True, "bufsize": 1} | pipes | options,
        )

    def hear(self):
        line = self.stdout.readline()
        assert line, self.stderr.read()
        return line.strip()

    def ask(self, line):
        self.stdin.write(line + "\n")
        return self.hear()

    def signal_all(self, number):
        for pid in marked(self.mark):
            with contextlib.suppress(ProcessLookupError):
                os.kill(pid, number)

    def kill_all(self):
        while pids := marked(self.mark):
            self.signal_all(signal.SIGSTOP)  # or one might clean up after another
            self.signal_all(signal.SIGKILL)
            wait_until(lambda: not any(map(is_running, pids)), "the job's processes to die")

    def finish(self, given=None):
        self.out, self.err = self.communicate(given, timeout=120)
        assert "Traceback" not in (self.err or ""), self.err
        return self.returncode


class Node:
    def __init__(self, work, install):
        self.work, self._jobs, self._before = work, [], cachefs_mounts()
        (work / "bin").mkdir()
        self.program = work / "bin/cachefs"
        self.program.write_text(f"#!{OPEN_PYTHON}\nimport cachefs.__main__\n")
        self.program.chmod(0o755)
        self.env = install["env"] | {"PATH": f"{work}/bin:/usr/bin:/bin"}

    def start(self, *command, env=None, **options):
        job = Job(command, self.env | (env or {}), **AS_NOBODY | {"cwd": self.work} | options)
        self._jobs.append(job)
        return job

    def start_run(self, *arguments, **options):
        return self.start(self.program, "run", *arguments, **options)

    def run(self, *arguments, code=0, **options):
        job = self.start_run(*arguments, **options)
        assert job.finish() == code, job.err
        return job

    def summary(self, *arguments, **options):
        path = self.work / "summary.json"
        job = self.run("--summary", path, *arguments, **options)
        return json.loads(path.read_text()) | {"told": job.err}

    def mounts(self):
        return [path for path in cachefs_mounts() if path not in self._before]

    def is_clean(self):
        return not self.mounts() and not any(marked(job.mark) for job in self._jobs)

    def close(self):
        for job in self._jobs:
            job.kill_all()
            with contextlib.suppress(BrokenPipeError), job:
                pass
        for path in self.mounts():
            cachefs("unmount", "--force", path, check=False)
