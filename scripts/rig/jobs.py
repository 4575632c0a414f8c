"""Calls in processes of their own, which may hang, hold locks or be killed."""

import contextlib
import errno
import faulthandler
import multiprocessing
import traceback


def outcome(function, *args, **options):
    """The call's result, or the name of its errno."""
    try:
        return function(*args, **options)
    except OSError as error:
        return errno.errorcode.get(error.errno, repr(error))


class Job(contextlib.AbstractContextManager):
    """A call in a forked process, which is killed at the end of the `with` block."""

    def __init__(self, function, *args):
        forking = multiprocessing.get_context("fork")
        self._answers, sender = forking.Pipe(duplex=False)

        def work():
            faulthandler.disable()
            try:
                sender.send((function(*args), None))
            except BaseException as error:
                told = error if isinstance(error, OSError) else Exception(traceback.format_exc())
                sender.send((None, told))

        self.process = forking.Process(target=work)
        with sender:
            self.process.start()

    def __exit__(self, *_):
        self.kill()
        self._answers.close()

    def kill(self):
        """Returns whether the process ended."""
        self.process.kill()
        self.process.join(10)
        return self.process.exitcode is not None

    def ends_within(self, seconds):
        return self._answers.poll(seconds)

    def result(self, seconds=120):
        assert self.ends_within(seconds), f"the job still waits after {seconds} s"
        try:
            value, error = self._answers.recv()
        except EOFError:
            self.process.join(10)
            raise AssertionError(f"the job died with status {self.process.exitcode}") from None
        if error:
            raise error
        return value


def apart(function, *args, seconds=120):
    with Job(function, *args) as job:
        return job.result(seconds)


def together(*calls, seconds=150):
    """Run each (function, *args) in its own process, all at once. Returns their results."""
    with contextlib.ExitStack() as stack:
        jobs = [stack.enter_context(Job(*call)) for call in calls]
        return [job.result(seconds) for job in jobs]
