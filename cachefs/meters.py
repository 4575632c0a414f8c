"""What the daemon measures of itself: how long calls take, and the errors that jobs get."""

import bisect
import collections
import errno
import os
import time
from collections.abc import Iterable
from typing import Any

BUCKET_SECONDS = (
    *(0.0001, 0.00025, 0.0005, 0.001, 0.0025, 0.005, 0.01, 0.025, 0.05),
    *(0.1, 0.25, 0.5, 1.0, 2.5, 5.0, 10.0, 30.0, 120.0),
)
RECENT_SECONDS = 300
# Programs ask such questions all the time, and expect the answer.
_ORDINARY = {
    *(errno.ENOENT, errno.EEXIST, errno.ENODATA, errno.ENOTDIR, errno.EISDIR, errno.ENOTEMPTY),
    *(errno.EAGAIN, errno.EINTR, errno.EOPNOTSUPP, errno.EINVAL, errno.ERANGE, errno.ENXIO),
    *(errno.EXDEV, errno.ELOOP, errno.EACCES, errno.EPERM, errno.EROFS),
}


class Latencies:
    """prometheus_client has such a class, but its import would slow every mount."""

    def __init__(self) -> None:
        self._counts = [0] * (len(BUCKET_SECONDS) + 1)
        self._seconds = 0.0

    def note(self, seconds: float) -> None:
        self._counts[bisect.bisect_left(BUCKET_SECONDS, seconds)] += 1
        self._seconds += seconds

    def add(self, counts: Iterable[int], seconds: float) -> None:
        self._counts = [sum(pair) for pair in zip(self._counts, counts, strict=False)]
        self._seconds += seconds

    def report(self) -> dict[str, Any]:
        return {"counts": list(self._counts), "seconds": self._seconds}


class Errors:
    """Owns the counts of the errors that jobs got, and the last one that cachefs caused."""

    def __init__(self) -> None:
        self._counts: collections.Counter[int] = collections.Counter()
        self.own = 0  # those that the source would not have given
        self._last_own = -float(RECENT_SECONDS), ""

    def note(self, code: int) -> None:
        self._counts[code] += 1

    def note_own(self, code: int, reason: str) -> None:
        self.own += 1
        self._last_own = time.monotonic(), f'a job got "{os.strerror(code)}" because {reason}'

    @property
    def problem(self) -> str | None:
        when, what = self._last_own
        return what if time.monotonic() - when < RECENT_SECONDS else None

    def report(self, only_failures: bool = False) -> dict[str, int]:
        codes = self._counts.keys() - (_ORDINARY if only_failures else ())
        return {errno.errorcode.get(code, str(code)): self._counts[code] for code in sorted(codes)}


source_calls, requests, errors = Latencies(), Latencies(), Errors()
