"""The daemon's log: quiet, bounded, and each fault named once."""

import logging
import logging.handlers
import os
from pathlib import Path

from cachetools import TTLCache

log = logging.getLogger("cachefs")

_MAX_FILE_BYTES = 1 << 20
_REPEAT_SECONDS = 600
_recent: TTLCache[str, bool] = TTLCache(4096, _REPEAT_SECONDS)


def fault(path: bytes, cause: str) -> None:
    """Log a fault, unless the same one was logged a short while ago."""
    message = f"{os.fsdecode(path)!r}: {cause}"
    if message not in _recent:
        _recent[message] = True
        log.warning("%s", message)


def start(file: Path | None, to_stderr: bool) -> None:
    handlers: list[logging.Handler] = [logging.StreamHandler()] if to_stderr else []
    if file:
        handlers.append(
            logging.handlers.RotatingFileHandler(
                file, maxBytes=_MAX_FILE_BYTES, backupCount=1, encoding="utf-8"
            )
        )
    # A full disk under the log must not add noise of its own.
    logging.raiseExceptions = False
    logging.basicConfig(
        level=logging.WARNING, format="%(asctime)s %(levelname)s %(message)s", handlers=handlers
    )
