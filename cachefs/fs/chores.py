"""Background work that nobody waits for, so that an error has no caller to go to."""

import contextlib
from collections.abc import Iterator

from cachefs import logs
from cachefs.errors import SOURCE_FAULTS, explain


@contextlib.contextmanager
def chore(what: str) -> Iterator[None]:
    """A fault of the source or the disk ends it quietly: the next request meets that itself.

    Any other errno is logged. It may be a server's whim, which must not end the daemon.
    """
    try:
        yield
    except OSError as error:
        if error.errno not in SOURCE_FAULTS:
            logs.fault(b"source", f"{what} met an unexpected error: {explain(error)}")
