"""python -m cachefs.recovery.keeper.service DOOR [NAME=FD]...: a systemd service's main process.

Before version 250 systemd stops a unit when its main process ends. Keepers and daemons may die
and replace each other, so this process stands above them all, and ends only after the last.
"""

import contextlib
import ctypes
import os
import signal
import sys

from cachefs.recovery.keeper import wire
from cachefs.recovery.keeper.processes import KEEPER_MODULE, SIGNALS
from cachefs.recovery.keeper.state_file import Phase, StateFile, daemon_of

_PR_SET_CHILD_SUBREAPER = 36
_RETRY_SECONDS = 0.1


def run(door: str, held: dict[str, int]) -> int:
    """Returns the mount's exit status."""
    # Orphans become our children, and not init's.
    ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, ctypes.c_ulong(1))
    state_file = StateFile(held[wire.STATE_FILE])
    state_file.install.start(
        KEEPER_MODULE, door, *wire.arguments(held), pass_fds=list(held.values())
    )
    os.close(held[wire.DOOR])
    os.chdir("/")
    awaited, unsent = {*SIGNALS, signal.SIGCHLD}, set[int]()
    signal.pthread_sigmask(signal.SIG_BLOCK, awaited)
    while _has_children():
        caught = (
            signal.sigtimedwait(awaited, _RETRY_SECONDS) if unsent else signal.sigwaitinfo(awaited)
        )
        if caught and caught.si_signo != signal.SIGCHLD:
            unsent.add(caught.si_signo)
        if unsent and (daemon := daemon_of(state_file.state())) and not daemon.has_died():
            with contextlib.suppress(ProcessLookupError):
                for number in unsent:
                    os.kill(daemon.pid, number)
                unsent.clear()
    state = state_file.state()
    return int(state["status"]) if state["phase"] == Phase.ENDED else 1


def _has_children() -> bool:
    try:
        while os.waitpid(-1, os.WNOHANG)[0]:
            pass
    except ChildProcessError:
        return False
    return True


if __name__ == "__main__":
    os._exit(run(sys.argv[1], wire.descriptors(sys.argv[2:])))
