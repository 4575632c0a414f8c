"""The daemon's log: quiet, bounded, and each fault named once."""

import contextlib
import logging
import logging.handlers
import os
import queue
import time
from collections.abc import Iterator
from pathlib import Path

from cachetools import TTLCache

from cachefs.background import wait_briefly
from cachefs.errors import SOURCE_FAULTS, explain

log = logging.getLogger("cachefs")

_MAX_FILE_BYTES = 1 << 20
_REPEAT_SECONDS = 600
_CALM_SECONDS = 2.0  # a fault that comes back sooner has not ended
_FINISH_SECONDS = 2.0
_MAX_WAITING_LINES = 4096
_writer: logging.handlers.QueueListener | None = None
_recent: TTLCache[str, bool] = TTLCache(4096, _REPEAT_SECONDS)


def fault(path: bytes, cause: str) -> None:
    """Log a fault, unless the same one was logged a short while ago."""
    message = f"{os.fsdecode(path)!r}: {cause}"
    if message not in _recent:
        _recent[message] = True
        log.warning("%s", message)


@contextlib.contextmanager
def chore(what: str) -> Iterator[None]:
    """Work whose error has no caller to go to.

    A fault of the source or the disk ends it quietly: the next request meets that itself. Any
    other errno is logged. It may be a server's whim, which must not end the daemon.
    """
    try:
        yield
    except OSError as error:
        if error.errno not in SOURCE_FAULTS:
            fault(b"source", f"{what} met an unexpected error: {explain(error)}")


class Spell:
    """A fault that lasts: each time, one line as it begins and one as it ends."""

    def __init__(self, path: bytes, subject: str = "") -> None:
        self._about = f"{os.fsdecode(path)!r}: {subject}"
        self._causes: set[str] = set()
        self._began = self._last_seen = 0.0

    def note(self, cause: str | None) -> None:
        now = time.monotonic()
        if cause:
            self._began, self._last_seen = self._began if self._causes else now, now
            if cause not in self._causes:
                self._causes.add(cause)
                log.warning("%s%s", self._about, cause)
        elif self._causes and now - self._last_seen > _CALM_SECONDS:
            self._causes.clear()
            log.info("%srecovered after %.0f s", self._about, self._last_seen - self._began)


def finish() -> None:
    """Before the process ends: give the last lines a moment to reach the disk."""
    if _writer:
        with contextlib.suppress(RuntimeError):
            wait_briefly(_FINISH_SECONDS, _writer.stop)


def start(file: Path | None, to_stderr: bool) -> None:
    """A thread does the writing, since the log may lie on a disk that hangs."""
    global _writer
    handlers: list[logging.Handler] = [logging.StreamHandler()] if to_stderr else []
    if file:
        handlers.append(
            logging.handlers.RotatingFileHandler(
                file, maxBytes=_MAX_FILE_BYTES, backupCount=1, encoding="utf-8"
            )
        )
    # A full disk under the log must not add noise of its own.
    logging.raiseExceptions = False
    lines: queue.Queue[logging.LogRecord] = queue.Queue(_MAX_WAITING_LINES)
    logging.basicConfig(
        level=logging.WARNING,
        format="%(asctime)s %(levelname)s %(message)s",
        handlers=[logging.handlers.QueueHandler(lines)],
    )
    log.setLevel(logging.INFO)
    _writer = logging.handlers.QueueListener(lines, *handlers)
    _writer.start()
