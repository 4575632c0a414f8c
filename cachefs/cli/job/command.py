"""Running the command so that its caller cannot tell that we stand between them."""

import contextlib
import ctypes
import errno
import os
import resource
import signal
import time
from collections.abc import Callable, Collection, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple, NoReturn

from cachefs.cli import output
from cachefs.errors import EXHAUSTED, GONE, REFUSED, cause, explain, tolerate
from cachefs.system import processes

FAILED, CANNOT_RUN, NOT_FOUND = 125, 126, 127  # as env(1) has them

_SIGNALS = signal.valid_signals() - {signal.SIGKILL, signal.SIGSTOP}
_NO_TERMINAL = GONE | REFUSED | {errno.ENOTTY, errno.EIO, errno.ENODEV}
_TERMINAL_STOPS = signal.SIGTSTP, signal.SIGTTIN, signal.SIGTTOU
_SPREAD_SECONDS = 0.25  # a batch system signals the processes of a job one after another
_PR_SET_PDEATHSIG = 1

_libc = ctypes.CDLL(None, use_errno=True)


class Ending(NamedTuple):
    code: int  # negative for a signal
    has_started: bool


class _Witness:
    """A process beside the command, which tells a signal to the whole job from one to us alone.

    The command has had the first kind already, and a second SIGTERM or Ctrl-C often means "do not
    save". The witness blocks all signals, so each stays pending where /proc shows it. It is
    another program, so that `pkill cachefs` misses it as it misses the command.
    """

    def __init__(self) -> None:
        self._seen: set[int] = set()
        self._start()

    def has_seen(self, number: int) -> bool:
        deadline = time.monotonic() + _SPREAD_SECONDS
        while self._pid and number not in self._seen and time.monotonic() < deadline:
            if number in (pending := processes.pending_signals(self._pid)):
                self._seen |= pending
                self.close()
                self._start()
            else:
                time.sleep(0.005)
        seen = number in self._seen
        self._seen.discard(number)
        return seen

    def close(self) -> None:
        os.close(self._lifeline)
        if self._pid:
            os.kill(self._pid, signal.SIGKILL)
            os.waitpid(self._pid, 0)

    def _start(self) -> None:
        reader, self._lifeline = os.pipe()
        streams = [(os.POSIX_SPAWN_DUP2, reader, fd) for fd in range(3)]
        self._pid = 0  # without one, every signal is passed on
        with tolerate(GONE | REFUSED | EXHAUSTED):
            self._pid = os.posix_spawn("/bin/cat", ["cat"], {}, file_actions=streams)
        os.close(reader)


def inherited_descriptors() -> list[int]:
    found = []
    for fd in map(int, os.listdir("/proc/self/fd")):
        with tolerate({errno.EBADF}):  # the listing's own
            found += [fd] * os.get_inheritable(fd)
    return found


def run(
    words: Sequence[str],
    variables: Mapping[str, str],
    prepare: Callable[[], None],
    ignored: Collection[int],
) -> Ending:
    """`prepare` runs in the command's process. All signals stay blocked, for the cleaning up."""
    mask = signal.pthread_sigmask(signal.SIG_BLOCK, _SIGNALS)
    reader, writer = os.pipe()
    parent = os.getpid()
    if (child := os.fork()) == 0:
        code = FAILED
        try:
            prepare()
            _libc.prctl(_PR_SET_PDEATHSIG, ctypes.c_ulong(signal.SIGKILL))
            if os.getppid() == parent:
                _restore(variables, ignored, mask)
                code = _execute(words)
        except OSError as error:
            output.complain(f"cannot put the mount in the source's place: {explain(error)}")
        finally:
            os.write(writer, b"failed")
            os._exit(code)
    os.close(writer)
    _let_go_of_streams()
    with contextlib.closing(_Witness()) as witness, open(reader, "rb") as failure:
        return Ending(_wait(child, witness), not failure.read())


def end_as(ending: Ending) -> NoReturn:
    if (number := -ending.code) > 0:
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        with tolerate({errno.EINVAL}):  # SIGKILL has no handler to reset
            signal.signal(number, signal.SIG_DFL)
        _take(number)
    os._exit(ending.code if number <= 0 else 128 + number)


def _restore(variables: Mapping[str, str], ignored: Collection[int], mask: Collection[int]) -> None:
    """Undo what Python did to this process as it started."""
    given = Path("/proc/self/environ").read_bytes().split(b"\0")
    os.environb.pop(b"LC_CTYPE", None)
    os.environb.update(v.partition(b"=")[::2] for v in given if v.startswith(b"LC_CTYPE="))
    os.environ.update(variables)
    for number in (signal.SIGINT, signal.SIGPIPE, signal.SIGXFSZ, signal.SIGCHLD):
        signal.signal(number, signal.SIG_IGN if number in ignored else signal.SIG_DFL)
    signal.pthread_sigmask(signal.SIG_SETMASK, mask)


def _execute(words: Sequence[str]) -> int:
    """libc's execvp, unlike Python's, gives a script that has no #! line to the shell."""
    arguments = (ctypes.c_char_p * (len(words) + 1))(*map(os.fsencode, words), None)
    _libc.execvp(arguments[0], arguments)
    code = ctypes.get_errno()
    output.complain(f"{words[0]}: {cause(OSError(code, os.strerror(code)))}")
    return NOT_FOUND if code == errno.ENOENT else CANNOT_RUN


def _let_go_of_streams() -> None:
    """A pipe that the command closes must close. We keep stderr, for the summary."""
    null = os.open(os.devnull, os.O_RDWR)
    for fd in set(inherited_descriptors()) - {2}:
        os.dup2(null, fd, inheritable=fd < 2)
    os.close(null)


def _wait(child: int, witness: _Witness) -> int:
    while True:
        number = signal.sigwait(_SIGNALS)
        if number != signal.SIGCHLD:
            if not witness.has_seen(number) or _has_left_our_group(child):
                with contextlib.suppress(PermissionError):
                    os.kill(child, number)
            continue
        pid, status = os.waitpid(child, os.WNOHANG | os.WUNTRACED)
        if pid and not os.WIFSTOPPED(status):
            return os.waitstatus_to_exitcode(status)
        # A shell waits for us to stop. Whoever sent SIGSTOP may continue the command alone.
        if pid and (os.WSTOPSIG(status) in _TERMINAL_STOPS or _is_in_the_foreground()):
            if signal.SIGCONT not in signal.sigpending():
                _take(os.WSTOPSIG(status))


def _has_left_our_group(child: int) -> bool:
    """In our place it would lead the group, and so could not have left it."""
    return os.getpgrp() == os.getpid() != os.getpgid(child)


def _is_in_the_foreground() -> bool:
    with tolerate(_NO_TERMINAL), open("/dev/tty", "rb", buffering=0) as terminal:
        return os.tcgetpgrp(terminal.fileno()) == os.getpgrp()
    return False


def _take(number: int) -> None:
    os.kill(os.getpid(), number)
    signal.pthread_sigmask(signal.SIG_UNBLOCK, [number])
    signal.pthread_sigmask(signal.SIG_BLOCK, [number])
