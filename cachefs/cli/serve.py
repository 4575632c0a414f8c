"""python -m cachefs.cli.serve STATE_FILE: the daemon's process, which a keeper starts.

With --check in place of STATE_FILE it only shows that it could take over. A running mount calls
both after an upgrade, so neither may change.
"""

import contextlib
import functools
import gc
import json
import os
import sys
from typing import Any, NoReturn

from cachefs.cli import last_use, stored_config
from cachefs.config import Config
from cachefs.errors import SOURCE_FAULTS, CacheInUse, UserError, cause, explain
from cachefs.journal import HANDOVER, OLDEST_HANDOVER
from cachefs.recovery.keeper import wire
from cachefs.recovery.keeper.state_file import StateFile


def _require_known(handover: int) -> None:
    if not OLDEST_HANDOVER <= handover <= HANDOVER:
        raise UserError(f"this release cannot read hand-over {handover}; unmount, and mount again")


def _check() -> None:
    given = json.load(sys.stdin)
    try:
        _require_known(given["handover"])
        from cachefs import assembly, daemon  # noqa: F401

        assembly.rehearse(stored_config.decode(given["config"], given["settings"]))
    except (UserError, OSError) as error:
        sys.exit(explain(error))
    os._exit(0)


class _Start:
    """Owns the pipe to a `cachefs mount` that waits, and tells it or the terminal how it went."""

    def __init__(self, state_file: StateFile) -> None:
        self._state_file = state_file
        self._terms, self._state = state_file.terms, state_file.state()
        self._held = state_file.descriptors
        self._reply = self._held.pop(wire.REPLY, None)
        for fd in filter(None, (*self._held.values(), self._reply)):
            os.set_inheritable(fd, False)

    def serve(self) -> NoReturn:
        if self._state["daemon"][0] != os.getpid():
            os._exit(1)  # its keeper was killed before it could say so, and another has started one
        try:
            _require_known(self._state["handover"])
            config = stored_config.decode(self._terms["config"], self._state["settings"])
            gc.disable()  # jobs may be waiting, and start-up makes little garbage
            from cachefs import daemon, logs

            try:
                logs.start(config.log_file, self._terms["foreground"])
            except OSError as error:
                if not self._state["generation"]:
                    raise UserError(f"--log-file {config.log_file}: {cause(error)}") from None
                if error.errno not in SOURCE_FAULTS:  # the log may lie on any file system
                    raise
                logs.start(None, self._terms["foreground"])
            os.chdir("/")
            ready = functools.partial(self._ready, config)
            daemon.run(config, self._state_file, self._held, ready, self._failed)
        except UserError as error:
            self._failed(error)
        except Exception as error:
            self._failed(UserError(f"{error}; see `cachefs doctor`"))
        os._exit(1)

    def _ready(self, config: Config, status: dict[str, Any]) -> None:
        if not (self._state["generation"] or config.is_borrowed):
            last_use.save(config)
        if not self._tell(status) and not self._state["generation"]:
            from cachefs.cli import mount

            mount.announce(config, status)

    def _failed(self, error: UserError) -> None:
        self._state_file.update(reason=(reason := str(error)))
        if not self._tell({"error": reason, "cache_in_use": isinstance(error, CacheInUse)}):
            from cachefs.cli import output

            output.complain(reason)

    def _tell(self, message: dict[str, Any]) -> bool:
        """Returns whether `cachefs mount` was waiting in the background."""
        reply, self._reply = self._reply, None
        if reply is not None:
            with contextlib.suppress(BrokenPipeError), open(reply, "w") as pipe:
                json.dump(message, pipe)
        return reply is not None


if __name__ == "__main__":
    _check() if sys.argv[1] == "--check" else _Start(StateFile(int(sys.argv[1]))).serve()
