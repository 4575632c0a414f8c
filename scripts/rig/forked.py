"""Running the command line in a fork of this process, which has imported it already.

Starting Python for each command would take a fifth of the tests' time.
"""

import gc
import os
import select
import signal
import subprocess
import sys
import threading
import traceback
from typing import NoReturn

from cachefs.cli import launch, main, mount_point, peer_flags, places  # noqa: F401


def run(arguments: list[str], timeout: float | None) -> subprocess.CompletedProcess[str]:
    with _memory_file() as out, _memory_file() as errors:
        if not (pid := os.fork()):
            _become_command(arguments, out.fileno(), errors.fileno())
        ending = os.pidfd_open(pid)
        try:
            (watcher := select.poll()).register(ending)
            if not watcher.poll(timeout and 1000 * timeout):
                raise subprocess.TimeoutExpired(arguments, timeout)
        finally:
            os.close(ending)
            os.kill(pid, signal.SIGKILL)
            status = os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])
        for file in out, errors:
            file.seek(0)
        return subprocess.CompletedProcess(arguments, status, out.read(), errors.read())


def _memory_file():
    return open(os.memfd_create("output"), errors="surrogateescape")


def _become_command(arguments: list[str], out: int, errors: int) -> NoReturn:
    status = 1
    try:
        gc.disable()  # the parent's garbage would close descriptors that are no longer its own
        os.dup2(out, 1)
        os.dup2(errors, 2)
        os.closerange(3, os.sysconf("SC_OPEN_MAX"))
        sys.stdout, sys.stderr, sys.argv = sys.__stdout__, sys.__stderr__, ["cachefs", *arguments]
        # pytest's own hooks would hide the tracebacks of threads and finalizers.
        threading.excepthook, sys.unraisablehook = threading.__excepthook__, sys.__unraisablehook__
        sys.path.insert(0, os.getcwd())  # as with `python -m`
        main.main()
        status = 0
    except SystemExit as end:
        status = end.code or 0
    except BaseException:
        traceback.print_exc()
    finally:
        try:
            sys.stdout.flush()
        finally:
            os._exit(status)
