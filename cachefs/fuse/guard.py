"""What surrounds every request: errors become an errno, and a wait ends when it is pointless."""

import contextlib
import errno
import math
import time
from collections.abc import Callable, Iterator

import pyfuse3
import trio

from cachefs import logs, meters
from cachefs.config import Config
from cachefs.errors import ENOTSUPP
from cachefs.fuse.sent_back import SentBacks
from cachefs.model import Caller
from cachefs.system import processes, ticks

_WATCH_SECONDS = 0.25
_FIRST_KERNEL_ERRNO = 512


class Guard:
    """Owns the requests that wait for the source."""

    def __init__(
        self, config: Config, sent_back: SentBacks, after_request: Callable[[], None]
    ) -> None:
        self._timeout, self._after_request = config.source_timeout, after_request
        self._shared = config.shared
        self._waiting: dict[trio.CancelScope, int] = {}
        self.sent_back = sent_back

    @contextlib.contextmanager
    def change(self) -> Iterator[None]:
        """For a request that runs to its end. Any other exception would end the whole mount."""
        started = time.monotonic()
        try:
            yield
            self._after_request()
        except Exception as error:
            raise translate(error) from None
        finally:
            meters.requests.note(time.monotonic() - started)

    @contextlib.contextmanager
    def question(self, pid: int) -> Iterator[None]:
        """For a request that ends when its caller is killed, or at --source-timeout.

        No other signal may end it: a stat that meets a SIGCHLD must not fail.
        """
        timeout, started = self._timeout, time.monotonic()
        scope = trio.CancelScope() if timeout == math.inf else trio.move_on_after(timeout)
        self._waiting[scope] = pid
        try:
            with scope:
                yield
                return self._after_request()
        except Exception as error:
            raise translate(error) from None
        finally:
            killed = self._waiting.pop(scope, None) is None
            meters.requests.note(time.monotonic() - started)
        if not killed:
            meters.errors.note(errno.ETIMEDOUT)
            meters.errors.note_own(errno.ETIMEDOUT, "the source took longer than --source-timeout")
        raise pyfuse3.FUSEError(errno.EINTR if killed else errno.ETIMEDOUT)

    def caller(self, ctx: pyfuse3.RequestContext, insists: bool) -> Caller:
        return self.caller_of(ctx.pid, ctx.uid, ctx.gid, insists)

    def caller_of(self, pid: int, uid: int, gid: int, insists: bool = False) -> Caller:
        return Caller(processes.identity(pid, uid, gid) if self._shared else None, insists)

    async def watch(self) -> None:
        while True:
            if earlier := list(self._waiting):
                ticks.stir()
            await ticks.tick(_WATCH_SECONDS)
            self.sent_back.expire()
            for scope in earlier:
                if (pid := self._waiting.get(scope)) and processes.is_killed(pid):
                    del self._waiting[scope]
                    scope.cancel()


def translate(error: Exception) -> pyfuse3.FUSEError:
    code = (translated := _to_fuse(error)).errno
    if code in (errno.EMFILE, errno.ENFILE):
        meters.errors.note_own(code, "the daemon has reached its limit on descriptors")
    # The kernel tries again after most of these. A read, whose error is final, counts its own.
    if code != errno.ESTALE:
        meters.errors.note(code)
    return translated


def _to_fuse(error: Exception) -> pyfuse3.FUSEError:
    if isinstance(error, pyfuse3.FUSEError):
        return error
    if isinstance(error, OSError) and error.errno:
        return pyfuse3.FUSEError(_fit_for_kernel(error.errno))
    logs.log.error("a request failed on a bug in cachefs", exc_info=error)
    meters.errors.note_own(errno.EIO, "of a bug in cachefs")
    return pyfuse3.FUSEError(errno.EIO)


def _fit_for_kernel(code: int) -> int:
    # One ENOSYS would turn the operation off for the life of the mount.
    if code in (errno.ENOSYS, ENOTSUPP):
        return errno.EOPNOTSUPP
    # The kernel would refuse the reply, and its caller would wait for ever.
    if code >= _FIRST_KERNEL_ERRNO:
        logs.fault(b"source", f"a call failed with errno {code}, which its caller got as EIO")
        return errno.EIO
    return code
