"""Work that a reader can do without, since it then reads from the source itself."""

import contextlib
import errno
from collections.abc import Iterator

from cachefs import logs
from cachefs.errors import SOURCE_FAULTS, cause

# These include the cache disk's. The last is for a link that leads out of the source.
_EXPECTED = SOURCE_FAULTS | {errno.EXDEV}


@contextlib.contextmanager
def attempt(path: bytes) -> Iterator[None]:
    """An error that no fault explains is logged: a peer's question must not end this mount."""
    try:
        yield
    except OSError as error:
        if error.errno not in _EXPECTED:
            logs.fault(path, f"unexpected error in a fetch for the group: {cause(error)}")
