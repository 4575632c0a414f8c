"""The errors that cross layers. File system errors are plain OSErrors."""

import errno
import os


class UserError(Exception):
    """A failure whose message tells the user all they need. It is shown without a traceback."""


class SourceChanged(OSError):
    """The source no longer holds the version that was asked for. A retry cannot help."""

    def __init__(self) -> None:
        super().__init__(errno.ESTALE, "the file changed on the source")


def os_error(code: int) -> OSError:
    return OSError(code, os.strerror(code))


def cause(error: BaseException) -> str:
    """The reason alone, without the errno and file name that str() adds."""
    return getattr(error, "strerror", None) or str(error)


def explain(error: UserError | OSError) -> str:
    """The reason, after the path that it concerns."""
    name = getattr(error, "filename", None)
    if isinstance(name, str | bytes | os.PathLike):
        return f"{os.fsdecode(name)}: {cause(error)}"
    return cause(error)
