"""The errors that cross layers. File system errors are plain OSErrors."""

import contextlib
import errno
import os
from collections.abc import Container, Iterator

ENOTSUPP = 524  # the kernel's own EOPNOTSUPP, which NFS lets out


def _errnos(names: str) -> frozenset[int]:
    return frozenset(getattr(errno, name) for name in names.split())


# What a call may meet in a healthy program. Any other errno, such as EBADF, shows a bug.
GONE = _errnos("ENOENT ENOTDIR EISDIR ELOOP ESTALE ENXIO")
REFUSED = _errnos("EACCES EPERM EROFS EKEYEXPIRED EKEYREJECTED EKEYREVOKED ENOKEY")
UNSUPPORTED = _errnos("EOPNOTSUPP ENOSYS") | {ENOTSUPP}
UNREACHABLE = _errnos(
    "ETIMEDOUT ENOTCONN ECONNABORTED ECONNRESET ECONNREFUSED EHOSTDOWN EHOSTUNREACH ENETDOWN "
    "ENETUNREACH"
)
NO_SPACE = _errnos("ENOSPC EDQUOT EFBIG")
EXHAUSTED = _errnos("EMFILE ENFILE ENOMEM ENOBUFS EAGAIN")
# Reading /proc/PID: the process has ended, or is another user's.
PROCESS_UNSEEN = _errnos("ENOENT ESRCH EACCES EPERM")
# Our end of a Unix socket: the other has gone or is behind, or too many descriptors are in flight.
SOCKET_FAULTS = UNREACHABLE | EXHAUSTED | _errnos("EPIPE ETOOMANYREFS")
_DAMAGED = _errnos("EIO EUCLEAN EBADMSG ENODEV ENODATA EREMOTEIO")
CACHE_DISK_FAULTS = GONE | REFUSED | UNREACHABLE | NO_SPACE | EXHAUSTED | _DAMAGED
# A network file system can also be busy, speak its protocol badly, or let out a kernel's errno.
SOURCE_FAULTS = (
    CACHE_DISK_FAULTS
    | UNSUPPORTED
    | _errnos("EBUSY ETXTBSY EINTR ENOLCK EPROTO EREMOTE EPIPE ENAMETOOLONG EOVERFLOW EILSEQ")
    | frozenset(range(512, 532))
)


class UserError(Exception):
    """A failure whose message tells the user all they need. It is shown without a traceback."""


class PathError(UserError):
    """A failure that concerns one path, which the client spells as its user knows it."""

    def __init__(self, path: bytes, reason: str) -> None:
        super().__init__(reason)
        self.path = os.fsdecode(path)


class CacheInUse(UserError):
    """Another mount has the cache folder."""


class SourceChanged(OSError):
    """The source no longer holds what was asked for. The same call cannot succeed later."""

    def __init__(self) -> None:
        super().__init__(errno.ESTALE, "the file changed on the source")


def os_error(code: int) -> OSError:
    return OSError(code, os.strerror(code))


@contextlib.contextmanager
def tolerate(expected: Container[int | None]) -> Iterator[None]:
    """Like `contextlib.suppress`, for the OSErrors with these numbers."""
    try:
        yield
    except OSError as error:
        if error.errno not in expected:
            raise


def cause(error: BaseException) -> str:
    """The reason alone, without the errno and file name that str() adds."""
    return getattr(error, "strerror", None) or str(error)


@contextlib.contextmanager
def about(path: bytes) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise PathError(path, cause(error)) from None


def explain(error: UserError | OSError) -> str:
    """The reason, after the path that it concerns."""
    name = getattr(error, "filename", None)
    if isinstance(name, str | bytes | os.PathLike):
        return f"{os.fsdecode(name)}: {cause(error)}"
    return cause(error)
