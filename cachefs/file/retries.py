"""Keeps a file from passthrough for an open that the kernel is about to try again."""

from typing import TYPE_CHECKING

import trio

from cachefs.model import NEVER

if TYPE_CHECKING:
    from cachefs.file.open_file import OpenFile

_HOLD_SECONDS = 1.0
_AWAIT_SECONDS = 5.0  # on a busy machine the open may come long after its lookup


class Retries:
    """Owns the second tries that one file awaits. vfs/estale_retry.py says why there are any."""

    def __init__(self, file: "OpenFile") -> None:
        self._file = file
        self.awaited = 0  # opens whose lookup has come
        self._held_until = self._awaited_until = NEVER

    @property
    def are_due(self) -> bool:
        return self._held_until > NEVER

    @property
    def allow_passthrough(self) -> bool:
        return trio.current_time() > self._held_until

    def expect(self, opens: int = 0) -> None:
        self.awaited += opens
        self._held_until = trio.current_time() + _HOLD_SECONDS
        self._awaited_until = trio.current_time() + _AWAIT_SECONDS
        self._file.changed()

    def note_arrival(self) -> None:
        self.awaited = max(0, self.awaited - 1)

    def tick(self, now: float) -> None:
        if NEVER < self._held_until < now and not (self.awaited and now < self._awaited_until):
            self._held_until = NEVER
            self._file.changed()
