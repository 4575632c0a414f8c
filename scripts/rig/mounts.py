"""Start, question and stop a real cachefs mount through its command line."""

import contextlib
import ctypes
import json
import os
import signal
import subprocess
import sys
import threading
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from cachefs.cli.status import fetch_status
from cachefs.cli.unmount import unmount
from cachefs.control.client import Locator
from cachefs.errors import UserError
from cachefs.system.processes import all_pids

CACHEFS = [sys.executable, "-m", "cachefs"]
GOES_IDLE_SECONDS = 15  # a mount that nobody has used for so long has stopped most of its timers
MIB = 1 << 20
SETTLE_SECONDS = 2.1

_COMMAND_START_SECONDS = 0.1
_COMMAND_SECONDS = 120
_CLONE_NEWNS = 0x20000
_MS_REMOUNT_NOSUID_NODEV = 32 | 2 | 4
_MS_REC_PRIVATE = 0x4000 | 0x40000


def private_namespace() -> None:
    """As root, move to a mount namespace of our own, where a stuck mount harms nobody else."""
    if os.geteuid() != 0:
        return
    libc = ctypes.CDLL(None, use_errno=True)
    if libc.unshare(_CLONE_NEWNS) or libc.mount(None, b"/", None, _MS_REC_PRIVATE, None):
        raise OSError(ctypes.get_errno(), "cannot make a private mount namespace")


def make_kernel_forget(mountpoint: Path) -> None:
    """A remount drops the unused names of one mount, where drop_caches would drop the machine's."""
    libc = ctypes.CDLL(None, use_errno=True)
    if libc.mount(None, bytes(mountpoint), None, _MS_REMOUNT_NOSUID_NODEV, None):
        raise OSError(ctypes.get_errno(), f"cannot remount {mountpoint}")


def cachefs(*args: object, check: bool = True, **options: Any) -> subprocess.CompletedProcess[str]:
    """Run the command line. `options` go to subprocess.run: user, env, input, timeout.

    The option `python` names another interpreter.
    """
    options.setdefault("timeout", _COMMAND_SECONDS)
    done = subprocess.run(
        [options.pop("python", CACHEFS[0]), *CACHEFS[1:], *map(str, args)],
        capture_output=True,
        text=True,
        errors="surrogateescape",
        **options,
    )
    return _checked(done, check)


def _checked(
    done: subprocess.CompletedProcess[str], check: bool
) -> subprocess.CompletedProcess[str]:
    if "Traceback" in done.stderr or (check and done.returncode):
        raise AssertionError(f"{done.args} exited {done.returncode}: {done.stdout}{done.stderr}")
    return done


def report(*args: object, **options: Any) -> Any:
    return json.loads(cachefs(*args, "--json", **options).stdout)


def wait_until(condition: Callable[[], object], what: str, seconds: float = 30) -> None:
    deadline = time.monotonic() + seconds
    while not condition():
        if time.monotonic() > deadline:
            raise AssertionError(f"waited {seconds} s in vain for {what}")
        time.sleep(0.05)


def settle(folder: Path) -> None:
    """Wait until nothing under the folder counts as still changing."""
    newest = max((p.lstat().st_ctime for p in folder.rglob("*") if not p.is_dir()), default=0)
    time.sleep(max(0, newest + SETTLE_SECONDS - time.time()))


def drop_pages(*paths: Path) -> None:
    """Drop the kernel's pages of these files, so that the next read reaches the file system."""
    for path in paths:
        fd = os.open(path, os.O_RDONLY)
        os.posix_fadvise(fd, 0, 0, os.POSIX_FADV_DONTNEED)
        os.close(fd)


def disk_usage(folder: Path) -> int:
    """Allocated bytes under a folder whose files may come and go."""
    total = 0
    for parent, folders, files in os.walk(folder):
        for name in folders + files:
            with contextlib.suppress(FileNotFoundError):
                total += os.lstat(os.path.join(parent, name)).st_blocks * 512
    return total


def _only_names_a_folder(link: Path) -> bool:
    """Whether it is an O_PATH descriptor of a folder, which holds nothing on a server."""
    flags = (link.parent.parent / "fdinfo" / link.name).read_text().split()[3]
    return bool(int(flags, 8) & os.O_PATH) and link.is_dir()


def descriptors_under(pid: int, folder: Path) -> Iterator[Path]:
    """The /proc links of the files that a process holds under a folder, unlinked ones too."""
    for link in Path(f"/proc/{pid}/fd").iterdir():
        with contextlib.suppress(FileNotFoundError):
            if folder in link.readlink().parents and not _only_names_a_folder(link):
                yield link


def count_descriptors(pid: int) -> int:
    """Apart from the daemon's bounded cache of folders."""
    count = 0
    for link in Path(f"/proc/{pid}/fd").iterdir():
        with contextlib.suppress(OSError):
            count += not _only_names_a_folder(link)
    return count


@contextlib.contextmanager
def stopped(pid: int) -> Iterator[None]:
    os.kill(pid, signal.SIGSTOP)
    try:
        yield
    finally:
        os.kill(pid, signal.SIGCONT)


def is_running(pid: int) -> bool:
    """Whether any thread of the process is left."""
    try:
        stat = Path(f"/proc/{pid}/stat").read_text()
        return stat.rpartition(") ")[2][0] != "Z" or len(os.listdir(f"/proc/{pid}/task")) > 1
    except (FileNotFoundError, ProcessLookupError):
        return False


def _is_notifier_of(pid: int, daemon: int | None) -> bool:
    with contextlib.suppress(FileNotFoundError, ProcessLookupError):
        parent = int(Path(f"/proc/{pid}/stat").read_bytes().rpartition(b") ")[2].split()[1])
        return parent == daemon and b"notifier" in Path(f"/proc/{pid}/cmdline").read_bytes()
    return False


def _state_file_of(pid: int) -> int:
    """The inode of the file in memory that a daemon and its keepers share, or 0."""
    with contextlib.suppress(OSError):
        if b"-m\0cachefs." in Path(f"/proc/{pid}/cmdline").read_bytes():
            for link in Path(f"/proc/{pid}/fd").iterdir():
                with contextlib.suppress(FileNotFoundError):
                    if os.readlink(link).startswith("/memfd:cachefs-seat"):
                        return link.stat().st_ino
    return 0


class Mount:
    """One mount. `options` go to every command that it runs, such as user= or env=.

    Without options, `status` and `destroy` run the commands' code in this process, because
    starting Python for them costs more than most tests do.
    """

    # Tests have a quicker way to run the other commands. Benchmarks time real ones.
    quick_start: Callable[[list[str], float], subprocess.CompletedProcess[str]] | None = None

    def __init__(self, source: Path, path: Path, cache: Path, *flags: object, **options: Any):
        self.source, self.path, self.cache = source, path, cache
        self.log = cache.with_name(cache.name + ".log")
        self.flags = flags
        self.options = options
        self.pid: int | None = None
        self.output = ""
        self._state_file = 0

    def __truediv__(self, name: str) -> Path:
        return self.path / name

    def __enter__(self) -> "Mount":
        return self.start()

    def __exit__(self, *_: object) -> None:
        self.destroy()

    def run(
        self, *args: object, check: bool = True, **options: Any
    ) -> subprocess.CompletedProcess[str]:
        if options or not (Mount.quick_start and self._asks_directly()):
            return cachefs(*args, check=check, **self.options | options)
        time.sleep(_COMMAND_START_SECONDS)  # see `status`
        return _checked(Mount.quick_start(list(map(str, args)), _COMMAND_SECONDS), check)

    def report(self, *args: object, **options: Any) -> Any:
        return json.loads(self.run(*args, "--json", **options).stdout)

    def status(self) -> dict[str, Any]:
        if not self._asks_directly():
            return self.report("status", self.path)
        # As for the command: the kernel tells the daemon of a close only after it has returned.
        time.sleep(_COMMAND_START_SECONDS)
        try:
            return fetch_status(Locator().locate(self.path)[0])
        except UserError as error:
            raise AssertionError(f"no status of {self.path}: {error}") from None

    def start(self) -> "Mount":
        with contextlib.suppress(FileExistsError):
            os.mkdir(self.path)
        places = ("--cache-dir", self.cache, "--log-file", self.log, "--min-free", "0")
        self.output = self.run("mount", self.source, self.path, *places, *self.flags).stdout
        return self.adopt()

    def adopt(self) -> "Mount":
        """Learn the processes of the mount that is there."""
        self.pid = self.status()["pid"]
        self._state_file = _state_file_of(self.pid)
        return self

    def stop(self) -> None:
        self.run("unmount", self.path)
        self._await_exit()

    def remount(self) -> None:
        self.stop()
        self.start()

    def kill(self) -> None:
        """kill -9 the daemon and its keepers, which leaves a dead mount."""
        while pids := self.processes():
            for number in (signal.SIGSTOP, signal.SIGKILL):
                for pid in pids:
                    with contextlib.suppress(ProcessLookupError):
                        os.kill(pid, number)
            wait_until(lambda: not any(map(is_running, pids)), "them to exit")
        if self.pid and is_running(self.pid):  # an earlier release has no keeper
            os.kill(self.pid, signal.SIGKILL)
        self._await_exit()

    def crash(self) -> None:
        """kill -9 the daemon alone, and wait until the next one serves."""
        os.kill(dead := self.status()["pid"], signal.SIGKILL)
        while (pid := self.status()["pid"]) == dead:
            time.sleep(0.01)
        self.pid = pid

    def restart(self, *flags: object) -> dict[str, Any]:
        status = self.report("restart", self.path, *flags)
        self.pid = status["pid"]
        return status

    def processes(self) -> list[int]:
        """Its daemon and its keepers."""
        ours = self._state_file
        return [pid for pid in all_pids() if ours and _state_file_of(pid) == ours]

    def notifier(self) -> int:
        """The one that the present daemon has started."""
        (pid,) = (pid for pid in all_pids() if _is_notifier_of(pid, self.pid))
        return pid

    def destroy(self) -> None:
        """Leave no mount and no daemon, whatever state they are in."""
        if self._asks_directly():
            with contextlib.suppress(UserError, OSError):  # the command would exit 1
                unmount.callback(str(self.path), force=True)
        else:
            self.run("unmount", "--force", self.path, check=False)
        self.kill()

    def logged(self) -> list[str]:
        return self.log.read_text(errors="replace").splitlines() if self.log.exists() else []

    def warnings(self) -> list[str]:
        return [line for line in self.logged() if line.split()[2:3] != ["INFO"]]

    def cache_files(self) -> Iterator[Path]:
        if self.pid and is_running(self.pid):
            self.status()  # a small file is stored after its read, and before any command
        return self.cache.rglob("*.chunks")

    def _asks_directly(self) -> bool:
        # /proc/self and /proc/net show the namespaces of the main thread.
        return not self.options and threading.current_thread() is threading.main_thread()

    def _await_exit(self) -> None:
        if pid := self.pid:
            wait_until(lambda: not is_running(pid), "the daemon to exit")
        self.pid = None
