"""Other processes, for what a process owns: locks, a working directory, a hang or a SIGBUS."""

import collections
import contextlib
import errno
import faulthandler
import multiprocessing
import signal

from rig.mounts import wait_until

FORK = multiprocessing.get_context("fork")
PATIENCE = 30


class Job:
    """A process that makes the calls that it is given, and keeps what they leave open."""

    def __init__(self):
        self._pipe, theirs = FORK.Pipe()
        self._process = FORK.Process(target=_serve, args=(theirs,), daemon=True)
        self._process.start()
        self.pid = self._process.pid
        theirs.close()

    def __call__(self, function, *args):
        self.begin(function, *args)
        return self.result()

    def begin(self, function, *args):
        self._doing = f"{function.__name__}{args}"[:200]
        self._pipe.send((function, args))

    def is_done(self, seconds=0):
        return self._pipe.poll(seconds)

    def result(self):
        assert self.is_done(PATIENCE), f"{self._doing} hangs"
        try:
            value, error = self._pipe.recv()
        except EOFError:
            self._process.join()
            cause = signal.Signals(-self._process.exitcode).name
            raise AssertionError(f"{self._doing} died of {cause}") from None
        if error:
            raise error
        return value

    def close(self):
        self._process.kill()
        self._process.join(5)
        self._pipe.close()


def _serve(pipe):
    faulthandler.disable()
    while True:
        function, args = pipe.recv()
        try:
            pipe.send((function(*args), None))
        except Exception as error:
            pipe.send((None, error))


def outcome(function, *args):
    """What a call returns, or the name of its errno."""
    try:
        return function(*args)
    except OSError as error:
        return errno.errorcode[error.errno]


def tally(times, function, *args):
    return collections.Counter(outcome(function, *args) for _ in range(times))


@contextlib.contextmanager
def repeating(function, *args, processes=1):
    """Other processes make this call over and over during the block, and it must never fail."""
    stop, rounds = FORK.RawValue("b"), FORK.RawArray("q", processes)

    def repeat(number):
        while not stop.value:
            function(*args)
            rounds[number] += 1

    others = [FORK.Process(target=repeat, args=(n,), daemon=True) for n in range(processes)]
    try:
        for other in others:
            other.start()
        wait_until(lambda: all(rounds), "the other processes to get going")
        yield
    finally:
        stop.value = True
        for other in others:
            other.join(PATIENCE)
            other.kill()
    assert [other.exitcode for other in others] == [0] * processes
