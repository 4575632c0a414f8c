"""Starting keepers and daemons, and telling when one has died."""

import os
import signal
import subprocess
import sys
from typing import Any, NamedTuple

DAEMON_MODULE = "cachefs.cli.serve"  # a running keeper starts it, so the name cannot change
KEEPER_MODULE = "cachefs.recovery.keeper"
SERVICE_MODULE = "cachefs.recovery.keeper.service"
# Both run with these blocked, and a thread takes them, which is how it learns who sent them.
SIGNALS = {signal.SIGTERM, signal.SIGINT, signal.SIGHUP, signal.SIGUSR1, signal.SIGUSR2}
_EXITING = 4  # the kernel's PF_EXITING


class Process(NamedTuple):
    pid: int
    started: int  # tells it from a later one with its pid

    @classmethod
    def of(cls, pid: int) -> "Process":
        return cls(pid, int(fields[19]) if (fields := _stat(pid)) else 0)

    def has_died(self) -> bool:
        """A thread of it may still be in a call on the source, with all of its descriptors."""
        fields = _stat(self.pid)
        return not fields or int(fields[19]) != self.started or bool(int(fields[6]) & _EXITING)


def _stat(pid: int) -> list[bytes]:
    try:
        with open(f"/proc/{pid}/stat", "rb") as file:
            return file.read().rpartition(b") ")[2].split()
    except (FileNotFoundError, ProcessLookupError):
        return []


class Install(NamedTuple):
    """Where the code is. What is installed there may change."""

    python: str
    folder: str  # to start in, since `python -m` finds a checkout there

    @classmethod
    def ours(cls) -> "Install":
        above = os.path.abspath(f"{__file__}/../../../..")  # the folder that holds cachefs/
        return cls(sys.executable, above if os.path.abspath(sys.path[0]) == above else "/")

    def command(self, module: str, *arguments: object) -> list[str]:
        return [self.python, "-m", module, *map(str, arguments)]

    def start(self, module: str, *arguments: object, **options: Any) -> "subprocess.Popen[bytes]":
        command = self.command(module, *arguments)
        return subprocess.Popen(command, cwd=self.folder, stdin=subprocess.DEVNULL, **options)
